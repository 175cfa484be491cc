"""Tabulate the default's trials on POPGym, and draw them beside the figures of the POPGym paper.

python experiments/plot_popgym.py
"""

from pathlib import Path

import pandas as pd

from gtrxl.viz.figure import COLORS, Figure, styled

HERE = Path(__file__).parent
LEVELS = ("Easy", "Medium", "Hard")
STUDIES = ("easy", "medium", "hard", "more_seeds")
TUNED = {
    "Autoencode": LEVELS,
    "Battleship": ("Easy",),
    "Concentration": ("Easy", "Hard"),
    "CountRecall": LEVELS,
    "MineSweeper": ("Medium",),
    "MultiarmedBandit": ("Easy",),
    "NoisyPositionOnlyCartPole": ("Easy",),
    "NoisyPositionOnlyPendulum": ("Easy",),
    "RepeatPrevious": ("Hard",),
}


def read(path: Path) -> pd.DataFrame:
    """Its rows, with each task's family and level."""
    rows = pd.read_csv(path)
    return rows.join(rows["task"].str.extract(f"(?P<family>.*)(?P<level>{'|'.join(LEVELS)})"))


def summary(trials: pd.DataFrame) -> str:
    """Every seed's final return, and means in which each task counts once."""
    returns = trials.sort_values("seed").groupby(["family", "level"])["final_return"]
    means = returns.mean()
    is_tuned = pd.Series([level in TUNED.get(x, ()) for x, level in means.index], means.index)
    cells = returns.agg(lambda x: ", ".join(x.map("{:.2f}".format)))
    table = cells.mask(is_tuned, cells + " †").unstack()[list(LEVELS)]
    table.loc["**Mean**"] = means.groupby("level").mean().map("**{:.2f}**".format)
    groups = {"tasks": means, "untuned": means[~is_tuned]}
    totals = "; ".join(f"{len(x)} {name}: {x.mean():.3f}" for name, x in groups.items())
    return f"{table.rename_axis('Task').to_markdown()}\n\n{totals}"


@styled
def plot(ours: pd.DataFrame, paper: pd.DataFrame) -> Figure:
    figure = Figure(10, 4.2)
    panels = figure.subplots(1, len(LEVELS), sharey=True)
    for axes, level in zip(panels, LEVELS, strict=True):
        a, b = (rows[rows["level"] == level] for rows in (ours, paper))
        axes.plot(a["best_window"], a["family"], "o", alpha=0.6, mew=0, label="general, each seed")
        axes.plot(b["gru"], b["family"], "x", color=COLORS[6], label="The paper's GRU")
        axes.plot(b["best"], b["family"], "|", color=COLORS[1], ms=13, label="Its best model")
        axes.set(title=level, xlim=(-1.05, 1.05), xlabel="Return in the best window")
        axes.grid()
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    trials = pd.concat(read(HERE / f"studies/popgym_{name}.csv") for name in STUDIES)
    print(summary(trials))
    figure = plot(trials, read(HERE / "results/popgym_paper.csv"))
    figure.savefig(HERE / "results/popgym.png", dpi=130)
