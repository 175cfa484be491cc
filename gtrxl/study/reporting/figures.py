"""A report's figures, sized for a paper's page."""

import io
import math
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from gtrxl.study.reporting import stats
from gtrxl.study.reporting.groups import Group
from gtrxl.viz.figure import COLORS, Figure, styled

DPI = 300
LABEL_WIDTH = 32
DASHES = ("-", "--", ":", "-.")
DOT: dict[str, Any] = {"marker": "o", "ms": 2.2, "mew": 0}
CROSS: dict[str, Any] = {"marker": "x", "ms": 4, "mew": 0.8}

Styles = dict[str, dict[str, Any]]  # by method
Panel = Callable[[Axes, list[Group], Styles], None]


def render(name: str, groups: list[Group]) -> dict[str, bytes]:
    """`curves`, `scores` or `samples` as PNG and PDF, by file name."""
    figure, png, pdf = _draw(name, groups), io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, bbox_inches="tight")
    figure.savefig(pdf, format="pdf", bbox_inches="tight", metadata={"CreationDate": None})
    return {f"{name}.png": png.getvalue(), f"{name}.pdf": pdf.getvalue()}


@styled
def _draw(name: str, groups: list[Group]) -> Figure:
    """A panel for each environment."""
    panel: Panel = {"curves": _curves, "scores": _scores, "samples": _samples}[name]
    envs = list(dict.fromkeys(group.env for group in groups))
    styles: Styles = {
        method: {"color": COLORS[i % len(COLORS)], "ls": DASHES[i // len(COLORS) % len(DASHES)]}
        for i, method in enumerate(dict.fromkeys(group.method for group in groups))
    }
    columns = 1 if len(envs) == 1 else 2 if len(envs) in (2, 4) else 3
    rows = math.ceil(len(envs) / columns)
    height = 2.6 if columns == 1 else 2.1
    if name == "scores":
        lines = max(len(textwrap.wrap(method, LABEL_WIDTH)) for method in styles)
        height = min(0.7 + (0.09 + 0.15 * lines) * len(styles), 12)
    figure = Figure(4.5 if columns == 1 else 6.75, rows * height)
    for index, env in enumerate(envs):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(textwrap.fill(env.removeprefix("gtrxl/"), (56, 36, 24)[columns - 1]))
        panel(axes, [group for group in groups if group.env == env], styles)
        if index % columns:
            axes.set_ylabel("")
            axes.tick_params(labelleft=name != "scores")
    if name != "scores":
        _legend(figure, styles)
    return figure


def _curves(axes: Axes, groups: list[Group], styles: Styles) -> None:
    for group in groups:
        steps, values = group.curves(groups)
        if len(steps):
            value, low, high = np.array([stats.estimate_iqm([point]) for point in values]).T
            style = styles[group.method]
            axes.fill_between(steps, low, high, color=style["color"], alpha=0.16, lw=0)
            axes.plot(steps, value, marker="o" if len(steps) == 1 else "", **style)
    axes.set(xlabel="Environment steps", ylabel=f"IQM of {groups[0].measure.noun}")
    axes.set_xlim(left=0)
    axes.xaxis.set(major_locator=MaxNLocator(5), major_formatter=EngFormatter(sep=""))
    axes.grid(True)


def _scores(axes: Axes, groups: list[Group], styles: Styles) -> None:
    methods = list(styles)
    for group in groups:
        y, color = methods.index(group.method), styles[group.method]["color"]
        scores = group.scores()
        value, low, high = stats.estimate_iqm([scores])
        axes.fill_betweenx([y - 0.3, y + 0.3], low, high, color=color, alpha=0.3, lw=0)
        axes.plot([value, value], [y - 0.3, y + 0.3], color=color, lw=2, solid_capstyle="butt")
        diverged = group.diverged()
        for shown, mark in ((scores[~diverged], DOT), (scores[diverged], CROSS)):
            axes.plot(shown, np.full(len(shown), y), ls="", color="#222222", alpha=0.7, **mark)
    axes.set_yticks(range(len(methods)), [textwrap.fill(m, LABEL_WIDTH) for m in methods])
    axes.set(xlabel=groups[0].measure.title, ylim=(len(methods) - 0.4, -0.6))
    axes.tick_params(axis="y", length=0)
    axes.grid(True, axis="x")


def _samples(axes: Axes, groups: list[Group], styles: Styles) -> None:
    for group in groups:
        ranked = np.sort(group.scores())[:: -group.measure.sign]
        axes.plot(np.arange(len(ranked)) + 1, ranked, marker="o", ms=2.5, **styles[group.method])
    axes.set(xlabel="Random samples, best first", ylabel=groups[0].measure.title)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(True)


def _legend(figure: Figure, styles: Styles) -> None:
    """Below the panels, as many to a line as fit. The saved area grows to hold it."""
    characters = int(figure.get_figwidth() * 15)
    columns = max(1, min(len(styles), characters // (max(map(len, styles)) + 7)))
    legend = figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        ["method"] * len(styles),
        loc="upper center",
        bbox_to_anchor=(0.53, 0),
        ncols=math.ceil(len(styles) / math.ceil(len(styles) / columns)),
    )
    for text, method in zip(legend.get_texts(), styles, strict=True):
        text.set_text(method)  # given as a label, a name that starts with _ may be left out
