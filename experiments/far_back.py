"""How far beyond its trained length each position scheme holds the cue of MemoryChain.

    python experiments/far_back.py [--seeds 0 1 2] [--longest-from LENGTH] [--out runs/far_back]

Each agent trains at length 100, and from there at 1,000. After each stage it plays longer chains,
with the same weights and a memory that spans them.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contest import table

import gtrxl

ENV = "gtrxl/MemoryChain-v0"
POSITIONS = ("none", "relative", "rotary", "alibi")
STAGES = {100: 150_000, 1_000: 200_000}  # the steps at each length
LENGTHS = (100, 300, 1_000, 3_000, 10_000)
FEW = 4  # episodes. The task has only two, one for each cue, so these show all of a greedy agent


def stages(out: Path, position: str, seed: int) -> Iterator[gtrxl.Agent]:
    before = None
    for length, steps in STAGES.items():
        settings: dict[str, Any] = {"preset": "cue", "env.id": ENV, "seed": seed}
        settings |= {"env.kwargs.length": length, "total_timesteps": steps, "init_from": before}
        settings |= {"core.position": position, "core.memory_length": length}
        settings |= {"rollout.num_steps": length + 1, "inputs.normalize_obs": False}
        if (before := out / f"{position}-{seed}-{length}").exists():
            yield gtrxl.resume(before, progress=False).agent
        else:
            yield gtrxl.train(settings, before, progress=False).agent


def success(agent: gtrxl.Agent, length: int, episodes: int, greedy: bool, memory: int) -> float:
    longer = {"env_kwargs": {"length": length}, "memory_length": memory, "max_steps": length + 1}
    result = gtrxl.evaluate(agent, ENV, episodes, deterministic=greedy, **longer)
    return float((result.returns > 0).mean())


def holds(agent: gtrxl.Agent, length: int) -> bool:
    """Whether its likeliest answer is right for both cues."""
    return success(agent, length, FEW, True, length) == 1


def grid(out: Path, seeds: list[int]) -> None:
    control = next(stages(out, POSITIONS[0], seeds[0]))
    assert 0 < success(control, 100, FEW, True, memory=0) < 1, "the episodes lack one of the cues"
    rows = []
    for position in POSITIONS:
        by_stage = zip(*(stages(out, position, seed) for seed in seeds), strict=True)
        for trained, agents in zip(STAGES, by_stage, strict=True):
            row = [position, f"{trained:,}"]
            for n in LENGTHS:
                row.append(" ".join("✓" if holds(a, n) else "✗" for a in agents if n >= trained))
            rows.append(row)
    print(table(["Positions", "Trained up to", *(f"{n:,}" for n in LENGTHS)], rows))


def longest(out: Path, seeds: list[int], trained: int) -> None:
    """Success without positions, in 100 episodes with sampled actions."""
    for seed in seeds:
        agents = zip(STAGES, stages(out, "none", seed), strict=True)
        agent = next(agent for length, agent in agents if length == trained)
        print(f"seed {seed}: {success(agent, LENGTHS[-1], 100, False, LENGTHS[-1])}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--longest-from", type=int, choices=STAGES, help=longest.__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/far_back"))
    args = parser.parse_args()
    if args.longest_from:
        longest(args.out, args.seeds, args.longest_from)
    else:
        grid(args.out, args.seeds)
