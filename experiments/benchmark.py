"""Training speed, start-up and time to a result, beside other trainers. Run nothing else meanwhile.

    python experiments/benchmark.py [--peers] [--against CHECKOUT] [--cases small long result]

--peers installs memorax and sb3-contrib from PyPI, each in .venv-NAME. --against adds another
checkout of gtrxl, and at the shapes also gives that a device for each core. --also adds any runner
that speaks runners/protocol.py. Each runner's docstring says how its model differs from ours.
"""

import argparse
import json
import os
import platform
import shlex
import subprocess
import venv
from importlib.metadata import version
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from contest import HERE, LIGHT, OURS, SHAPES, contest, race, table
from matplotlib.figure import Figure

Rows = dict[str, dict[str, Any]]
NO_CACHE = "JAX_ENABLE_COMPILATION_CACHE"
COLUMNS = {
    "steps/s": ("steps_per_second", ",.0f"),
    "first update, s": ("first_update_seconds", ".1f"),
    "peak, MB": ("peak_memory_mb", ",.0f"),
}
EPISODES = {"long-20": 20, "long-400": 400}  # the long shape, with episodes of about this length
RECIPE = {"general-popgym": "popgym-RepeatPreviousMedium-v0", "general": "gtrxl/RepeatAfterMe-v0"}
CASES = [*RECIPE, "restart", *SHAPES, *EPISODES, "cores", "result"]
CORES = ["gtrxl", "delta", "mingru", "conv", "lru", "gru", "lstm", "delta+gtrxl"]
GENERAL = f"{SHAPES['small']} --preset general --set env.id="
# An answer is paid at once, so no trainer needs to look further ahead.
SOLVING = f"{SHAPES['small']} --learning-rate 1e-3 --gamma 0"


def peer(name: str) -> str:
    """The command of a peer's runner, in a virtual environment of its own."""
    folder = HERE.parent / f".venv-{name}"
    if not folder.exists():
        venv.create(folder, with_pip=True)
    python, runners = str(folder / "bin/python"), HERE / "runners"
    subprocess.run([python, "-m", "pip", "install", "-qr", runners / f"{name}.txt"], check=True)
    return shlex.join([python, str(runners / f"{name}_runner.py")])


def speed(case: str, commands: dict[str, str], repeats: int) -> Rows:
    long = {name: f"{SHAPES['long']} --episode-length {n}" for name, n in EPISODES.items()}
    recipe = {name: GENERAL + task for name, task in RECIPE.items()}
    flags = (SHAPES | long | recipe | {"cores": SHAPES["small"]})[case]
    rows = contest({name: f"{command} {flags}" for name, command in commands.items()}, repeats)
    lines = [[name, *(format(x[k], f) for k, f in COLUMNS.values())] for name, x in rows.items()]
    print(table([case, *COLUMNS], lines), end="\n\n", flush=True)
    return rows


def restart(commands: dict[str, str]) -> Rows:
    """Seconds to the first update, in a process with an empty cache folder and in the next."""
    rows: Rows = {}
    for (case, task), (name, command) in product(RECIPE.items(), commands.items()):
        with TemporaryDirectory() as folder:
            cached = f"env -u {NO_CACHE} XDG_CACHE_HOME={folder} {command} {GENERAL}{task}"
            times = [contest({name: cached}, 1)[name]["first_update_seconds"] for _ in range(2)]
        rows[f"{case}: {name}"] = dict(zip(("first", "second"), times, strict=True))
    lines = [[name, *(f"{x:.1f}" for x in row.values())] for name, row in rows.items()]
    print(table(["restart", "first process, s", "second, s"], lines), end="\n\n", flush=True)
    return rows


def result(commands: dict[str, str], seeds: int = 3, goal: float = 0.9, limit: int = 180) -> Rows:
    """From launching a process until the episodes of one update average `goal`."""

    def cell(end: dict[str, float]) -> str:
        spent = f"{end['seconds']:.0f} s, {end['steps']:,} steps"
        return spent if end["return"] >= goal else f"only {end['return']:.2f} after {spent}"

    rows: Rows = {name: {} for name in commands}
    for seed in range(seeds):
        for name, command in commands.items():
            rows[name][f"seed {seed}"] = race(f"{command} {SOLVING} --solve {seed}", goal, limit)
    lines = [[name, *map(cell, ends.values())] for name, ends in rows.items()]
    print(table([f"to a return of {goal}", *rows["gtrxl"]], lines), end="\n\n", flush=True)
    return rows


def plot(results: dict[str, Rows], path: Path) -> None:
    figure = Figure(figsize=(4 * len(results), 2.8), layout="constrained")
    grid = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (shape, rows) in zip(grid, results.items(), strict=True):
        colours = ["C0" if name.startswith("gtrxl") else "silver" for name in rows]
        bars = axes.barh(list(rows), [r["steps_per_second"] for r in rows.values()], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
        axes.set(title=shape, xlabel="steps per second")
        axes.margins(x=0.25)
        axes.locator_params("x", nbins=4)
        axes.spines[["top", "right"]].set_visible(False)
    grid[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", "--shapes", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-light", action="store_true", help="leave out the cheaper model")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--also", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--out", type=Path, default=HERE / "results/benchmark")
    args = parser.parse_args()
    os.environ |= {NO_CACHE: "false", "WANDB_MODE": "disabled"}
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # memorax imports wandb

    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    cores, plain = len(os.sched_getaffinity(0)), {"gtrxl": OURS}
    shaped = {} if args.no_light else {"gtrxl, light": f"{OURS} {LIGHT}"}
    if args.against:
        other = f"env {shlex.quote(f'PYTHONPATH={args.against.resolve()}')} {OURS}"
        plain[args.against.name] = other
        shaped[f"{args.against.name}, {cores} devices"] = f"{other} --set num_devices={cores}"
    peers = {}
    if args.peers:
        peers = {"memorax": f"{peer('memorax')} --cache-only", "sb3-contrib (LSTM)": peer("sb3")}
    also = dict(entry.split("=", 1) for entry in args.also)

    results: dict[str, Rows] = {}
    machine = {"cores": cores, "python": platform.python_version(), "jax": version("jax")}
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for case in args.cases:
        if case == "result":
            results[case] = result({"gtrxl": OURS} | peers)
        elif case == "restart":
            results[case] = restart(plain)
        elif case in RECIPE:
            results[case] = speed(case, plain, args.repeats)
        elif case == "cores":
            kinds = {kind: f"{OURS} --set core.kind={kind}" for kind in CORES}
            results[case] = speed(case, kinds, args.repeats)
        else:
            others = also | peers if case in SHAPES else {}
            results[case] = speed(case, plain | shaped | others, args.repeats)
        args.out.with_suffix(".json").write_text(json.dumps(machine | results, indent=1) + "\n")
    if shapes := {case: rows for case, rows in results.items() if case in SHAPES}:
        plot(shapes, args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
