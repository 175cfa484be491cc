"""How the cost of an update varies with layout, environment and size. Run nothing else meanwhile.

python experiments/scaling.py [paths] [growth] [delta] [limits] [imitation]
"""

import os
import subprocess
import sys
import time
import warnings
from tempfile import TemporaryDirectory

import gymnasium
import numpy as np
from contest import OURS, SHAPES, contest, table

SMALL = f"{OURS} {SHAPES['small']}"


def paths() -> None:
    """Both layouts, and a gymnasium environment against what its own stepping would allow."""
    flags = {"packed": "", "padded": "--set rollout.layout=padded"}
    flags["gymnasium"] = "--set env.id=CartPole-v1"
    rows = contest({name: f"{SMALL} {flag}" for name, flag in flags.items()}, repeats=7)
    speed = {name: row["steps_per_second"] for name, row in rows.items()}
    envs, times = gymnasium.make_vec("CartPole-v1", 32, "sync"), []
    envs.reset(seed=0)
    for actions in np.random.default_rng(0).integers(2, size=(7, 128, 32)):
        start = time.perf_counter()
        for action in actions:
            envs.step(action)
        times.append((time.perf_counter() - start) / actions.size)
    speed["allowed by gymnasium"] = 1 / (1 / speed["packed"] + np.median(times))
    print(table(["small shape", "steps/s"], [[name, f"{x:,.0f}"] for name, x in speed.items()]))
    print(f"packed / padded: {speed['packed'] / speed['padded']:.2f}")
    print(f"gymnasium / allowed: {speed['gymnasium'] / speed['allowed by gymnasium']:.2f}\n")


def growth(kind: str = "gtrxl", only: str | None = None) -> None:
    """Ten times the memory, the environments, the steps, and the steps with the sequence length."""
    base = f"--num-envs 8 --num-steps 128 --seq-len 128 --memory-length 256 --set core.kind={kind}"
    changes = {
        "base": ("", 1),
        "memory": ("--memory-length 2560", 1),
        "environments": ("--num-envs 80", 10),
        "steps": ("--num-steps 1280", 10),
        "steps and seq_len": ("--num-steps 1280 --seq-len 1280", 10),
    }
    changes = {name: x for name, x in changes.items() if name == "base" or only in (None, name)}
    rows = contest({name: f"{SMALL} {base} {flags}" for name, (flags, _) in changes.items()}, 3)
    first, lines = rows.pop("base"), []
    for name, row in rows.items():
        slower = changes[name][1] * first["steps_per_second"] / row["steps_per_second"]
        larger = row["peak_memory_mb"] / first["peak_memory_mb"]
        lines.append([name, f"{slower:.1f}", f"{larger:.1f}"])
    print(table(["ten times the", "time", "peak memory"], lines), end="\n\n")


def delta() -> None:
    growth("delta", only="steps and seq_len")


def limits() -> None:
    """A very long memory, and the paper's model on a small batch."""
    cases = {
        "memory 4,096": "--memory-length 4096 --seq-len 1024 --num-steps 1024 --num-envs 8",
        "the paper's model": "--num-layers 12 --embed-dim 512 --num-heads 8 --memory-length 512 "
        "--num-envs 2 --num-steps 32 --num-minibatches 1 --update-epochs 1",
    }
    for name, flags in cases.items():
        row = contest({name: f"{SMALL} {flags}"}, repeats=1)[name]
        print(
            f"{name}: {row['steps_per_second']:,.0f} steps/s, peak {row['peak_memory_mb']:,.0f} MB"
        )


IMITATE = """
import sys, gtrxl
gtrxl.imitate({"total_timesteps": 20_000, "core.num_layers": 1}, sys.argv[1], progress=False)
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024)
"""


def imitation() -> None:
    """Peak memory of imitating a Minari dataset of images, and one of ten times its size."""
    import minari

    seen, done = gymnasium.spaces.Box(0, 255, (32, 32, 3), np.uint8), gymnasium.spaces.Discrete(4)
    episode = minari.data_collector.EpisodeBuffer(
        observations=np.stack([seen.sample() for _ in range(101)]),
        actions=np.zeros(100, int),
        rewards=np.zeros(100),
        terminations=np.arange(100) == 99,
        truncations=np.zeros(100, bool),
    )
    with TemporaryDirectory() as store, warnings.catch_warnings(action="ignore"):
        os.environ |= {"MINARI_DATASETS_PATH": store, "JAX_ENABLE_COMPILATION_CACHE": "false"}
        for count in (400, 4000):
            name, spaces = f"images{count}-v0", {"observation_space": seen, "action_space": done}
            minari.create_dataset_from_buffers(
                name, [episode] * count, jpeg_encoding=False, **spaces
            )
            peak = int(subprocess.check_output([sys.executable, "-c", IMITATE, name]))
            size = count * episode.observations.nbytes / 2**20
            print(f"{count:,} episodes, {size:,.0f} MB: peak {peak:,} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (paths, growth, delta, limits, imitation)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
