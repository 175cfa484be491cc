"""The card of `gtrxl skills`."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np

from gtrxl.viz.figure import Figure, styled

if TYPE_CHECKING:
    import pandas as pd


@styled
def plot_skills(scores: "pd.DataFrame") -> Figure:
    """A row for each variant, and a panel for each skill, from the rows of a skills.csv.

    A cell is the mean over seeds. If one has no score, there is no mean.
    """
    variants, skills = list(scores["variant"].unique()), scores.groupby("skill", sort=False)
    widths = [each["size"].nunique() for _, each in skills]
    names = [textwrap.fill(str(name), 40) for name in variants]
    lines = [name.splitlines() for name in names]
    width = 1 + 0.065 * max(len(line) for name in lines for line in name) + 0.42 * sum(widths)
    figure = Figure(
        max(width + 0.25 * len(widths), 4.5), 1.05 + 0.15 * (1 + max(map(len, lines))) * len(names)
    )
    grid = figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, (skill, rows) in zip(grid, skills, strict=True):
        sizes = sorted(rows["size"].unique())
        cells = dict(list(rows.groupby(["variant", "size"])["score"]))
        means = np.full((len(variants), len(sizes)), np.nan)
        for (variant, size), seeds in cells.items():
            y, x = variants.index(variant), sizes.index(size)
            means[y, x] = mean = seeds.mean(skipna=False)
            text = "n/a" if np.isnan(mean) else f"{mean:z.2f}"
            color = "white" if mean > 0.6 else "black"
            axes.text(x, y, text, ha="center", va="center", fontsize=8, color=color)
        axes.imshow(means, "Blues", vmin=0, vmax=1.1, aspect="auto")
        axes.set(title=skill, frame_on=False)
        axes.set_xticks(range(len(sizes)), map(str, sizes))
        axes.tick_params(length=0)
    grid[0].set_yticks(range(len(variants)), names)
    figure.supxlabel("size. A score of 0 is the best without memory, and 1 the best possible")
    return figure
