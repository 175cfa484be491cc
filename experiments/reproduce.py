"""Run studies, and write each one's trials, summary and figure beside its file.

    python experiments/reproduce.py popgym_easy general [--workers N] [--out runs]

The runs stay in OUT/NAME, with the full report. Run it again to go on where it stopped.
"""

import argparse
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import ttest_ind

import gtrxl
from gtrxl.storage.folder import read_metrics
from gtrxl.study.curves import Measure
from gtrxl.study.tables import Record, Table, to_csv
from gtrxl.viz.figure import COLORS, Figure, styled

STUDIES = Path(__file__).parent / "studies"
BEST_WINDOW = Measure(score="best", window=65_536)  # as POPGym scores a run
SCORES = {"final_return": "Final return", "best_window": "Best window", "success": "Success"}
SCORES |= {"score": "Score", "first_episode": "First episode", "last_episode": "Last episode"}
SCORES |= {"greedy": "Greedy return", "stage": "Last stage"}
SCORES |= {"probe": "Probe's R²", "untrained_probe": "Untrained R²"}


def measured(row: Record, folder: Path) -> Record:
    """A trial's row, with the scores that its environment's literature uses."""
    if row["status"] != "done":
        return row
    metrics = read_metrics(folder)
    if row["env"].startswith("popgym-"):
        row = row | {"best_window": BEST_WINDOW(metrics)}
    if "info/score" in metrics:
        row = row | {"score": Measure(metric="info/score")(metrics)}
    if "info/success" in metrics:
        row = row | {"success": Measure(metric="info/success")(metrics)}
    if "eval/score" in metrics:
        row = row | {"score": float(metrics["eval/score"][-1])}
    if {"charts/epsilon", "eval/episodic_return"} <= metrics.keys():
        row = row | {"greedy": float(metrics["eval/episodic_return"][-1])}
    if "charts/stage" in metrics:
        row = row | {"stage": float(metrics["charts/stage"][-1])}
    if row["variant"].endswith(" critic"):
        probe = gtrxl.probe_state(gtrxl.load(folder).agent, row["env"])
        means = (np.mean(list(x.values())) for x in (probe.scores, probe.untrained))
        row = row | dict(zip(("probe", "untrained_probe"), means, strict=True))
    if count := sum(key.startswith("charts/return_episode_") for key in metrics):
        first, last = (Measure(metric=f"charts/return_episode_{i}")(metrics) for i in (1, count))
        row = row | {"first_episode": first, "last_episode": last}
    if row["env"].startswith("MiniGrid-"):  # which pays nothing for a failure
        evaluation = gtrxl.evaluate(gtrxl.load(folder).agent, row["env"], 200, deterministic=False)
        row = row | {"success": float(np.mean(evaluation.returns > 0))}
    return row


def every_trial(rows: list[Record]) -> str:
    """A line for each variant on each task, which lists each of its trials' scores."""
    keys = [key for key in SCORES if key in rows[0]]
    names, variants = [key for key in ("task", "variant") if key in rows[0]], defaultdict(list)
    for row in sorted(rows, key=lambda row: row.get("ppo.learning_rate") or 0):
        variants[tuple(row[name] for name in names)].append(row)

    def listed(trials: list[Record], key: str) -> str:
        if all(t["status"] == "done" and np.isnan(t[key]) for t in trials):
            return ""  # not this task's score
        return ", ".join(f"{t[key]:.3f}" if t["status"] == "done" else t["status"] for t in trials)

    lines = [[*name, *(listed(trials, key) for key in keys)] for name, trials in variants.items()]
    return Table([*map(str.capitalize, names), *(SCORES[key] for key in keys)], lines).markdown()


def differences(rows: list[Record]) -> str:
    """Of two variants on each task: the second's mean less the first's, with Welch's interval."""
    lines = []
    for task, trials in pd.DataFrame(rows).groupby("task", sort=False):
        for key in ("final_return", "probe"):
            first, second = (x[key] for _, x in trials.groupby("variant", sort=False))
            low, high = ttest_ind(second, first, equal_var=False).confidence_interval()
            gap = second.mean() - first.mean()
            lines.append([task, SCORES[key], f"{gap:.3g}", f"{low:.3g} to {high:.3g}"])
    return Table(["Task", "Of", "Difference", "95% interval"], lines).markdown()


@styled
def plot_lengths(rows: list[Record]) -> Figure:
    """For tasks named "length N": the mean success, and a dot for each seed."""
    methods: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        methods[row["variant"]][int(row["task"].removeprefix("length "))].append(row["success"])
    figure = Figure(5.2, 3.3)
    axes = figure.subplots()
    for i, (method, scores) in enumerate(methods.items()):
        lengths, seeds = np.array(list(scores)), np.array(list(scores.values()))
        axes.plot(lengths, seeds.mean(1), color=COLORS[i], label=method)
        axes.plot(lengths * 1.015**i, seeds, "o", color=COLORS[i], ms=4, mew=0, alpha=0.7)
    lengths = sorted({length for scores in methods.values() for length in scores})
    title = rows[0]["env"].removeprefix("gtrxl/").partition("-")[0]
    axes.set(xscale="log", ylim=(-0.04, 1.04), xlabel="Length", ylabel="Success", title=title)
    axes.set_xticks(lengths, map(str, lengths))
    axes.minorticks_off()
    axes.axhline(0.5, color="silver", ls=":", label="A guess", zorder=0)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def reproduce(name: str, out: Path, workers: int | None) -> None:
    study = STUDIES / f"{name}.toml"
    results = gtrxl.sweep(study, out, workers=workers)
    report = gtrxl.report(out)
    rows = [measured(row, out / "trials" / row["run"]) for row in results.rows]
    blank = {key: np.nan for row in rows for key in row if key not in ("run", "seconds")}
    rows = [{key: row.get(key, np.nan) for key in blank} for row in rows]
    study.with_suffix(".csv").write_text(to_csv(rows))
    order = "learning rate" if "ppo.learning_rate" in rows[0] else "seed"
    summary = f"Every trial, by {order}:\n\n{every_trial(rows)}"
    if "probe" in rows[0]:
        summary += f"\n{differences(rows)}"
    if len({row["env"] for row in rows}) == 1:
        summary += f"\n{report.paths['summary.md'].read_text()}"
    study.with_suffix(".md").write_text(f"# {name}\n\n{summary}")
    if all(str(row.get("task")).startswith("length ") for row in rows):
        plot_lengths(rows).savefig(study.with_suffix(".png"), dpi=130)
    else:
        figure = report.paths.get("samples.png", report.paths["curves.png"])
        shutil.copyfile(figure, study.with_suffix(".png"))
    print(summary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=sorted(p.stem for p in STUDIES.glob("*.toml")))
    parser.add_argument("--workers", type=int, help="by default one for each core")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args()
    for chosen in args.names:
        reproduce(chosen, args.out / chosen, args.workers)
