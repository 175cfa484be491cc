"""Draw the trials of the popgym_LEVEL studies beside the figures of the POPGym paper.

python experiments/plot_popgym.py
"""

from pathlib import Path

import pandas as pd

from gtrxl.viz.figure import COLORS, Figure, styled

HERE = Path(__file__).parent
LEVELS = ("Easy", "Medium", "Hard")


def read(path: Path) -> pd.DataFrame:
    """Its rows, with each task's family and level."""
    rows = pd.read_csv(path)
    return rows.join(rows["task"].str.extract(f"(?P<family>.*)(?P<level>{'|'.join(LEVELS)})"))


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
    trials = pd.concat(read(HERE / f"studies/popgym_{level.lower()}.csv") for level in LEVELS)
    figure = plot(trials, read(HERE / "results/popgym_paper.csv"))
    figure.savefig(HERE / "results/popgym.png", dpi=130)
