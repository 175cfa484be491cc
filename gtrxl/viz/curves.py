"""Learning curves, finished or live, and the memory probe's curve."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, ScalarFormatter

from gtrxl.errors import UsageError
from gtrxl.storage.folder import read_metrics
from gtrxl.storage.metrics import RETURN, Row, as_arrays
from gtrxl.viz.figure import panel, styled

if TYPE_CHECKING:
    from gtrxl.agents.evaluation import MemoryProbe

UNNAMED = ("_child", "_nolegend_")  # as matplotlib labels a line that was given no label


@styled
def plot_curve(runs: Any, key: str = RETURN, *, ax: Axes | None = None) -> Axes:
    """A metric against steps, unsmoothed. Takes a run, its folder or its metrics, or several."""
    axes = panel(ax, 6.4, 3.6)
    for name, run in _named(runs):
        metrics = getattr(run, "metrics", run)
        metrics = metrics if isinstance(metrics, Mapping) else read_metrics(run)
        if key not in metrics:
            has = ", ".join(metrics) or "no update yet"
            raise UsageError(f"{name or 'the run'} has no metric {key!r}; it has {has}")
        known = ~np.isnan(metrics[key])
        marker = "." if known.sum() < 30 else None
        axes.plot(metrics["global_step"][known], metrics[key][known], marker=marker, label=name)
    axes.set(xlabel="environment steps", ylabel=key.removeprefix("charts/").replace("_", " "))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(True)
    if lines := [x for x in axes.lines if not str(x.get_label()).startswith(UNNAMED)]:
        legend = axes.legend(lines, ["run"] * len(lines))
        for text, line in zip(legend.get_texts(), lines, strict=True):
            text.set_text(line.get_label())  # the legend itself leaves out a name like _a
    return axes


def _named(runs: Any) -> list[tuple[str, Any]]:
    """In a list, a run is named by its folder, or else by its place."""
    if isinstance(runs, Mapping) and "global_step" not in runs:
        return [(str(name), run) for name, run in runs.items()]
    if not isinstance(runs, list | tuple):
        return [("", runs)]
    folders = (getattr(x, "run_dir", x) for x in runs)
    names = (str(x) if isinstance(x, str | Path) else f"run {i}" for i, x in enumerate(folders))
    return list(zip(names, runs, strict=True))


class LiveCurve:
    """A callback for `train` that keeps one curve up to date in a notebook's cell."""

    def __init__(self, key: str = RETURN, every_seconds: float = 2.0):
        self.key, self.every_seconds = key, every_seconds
        self._rows: list[Row] = []
        self._shown: Any = None
        self._due = -np.inf

    def __call__(self, metrics: Row, agent: Any) -> None:
        from IPython.display import display

        if self._rows and metrics["global_step"] <= self._rows[-1]["global_step"]:
            self._rows, self._shown, self._due = [], None, -np.inf  # another run
        self._rows.append(metrics)
        last = metrics["global_step"] >= agent.config.num_updates * agent.config.batch_size
        began = time.monotonic()
        if last or began >= self._due:
            figure = plot_curve(as_arrays([{self.key: np.nan} | r for r in self._rows]), self.key)
            if self._shown is None:
                self._shown = display(figure, display_id=True)
            else:
                self._shown.update(figure)
            spent = time.monotonic() - began  # a long curve is drawn less often
            self._due = began + self.every_seconds * max(1, 5 * spent)


@styled
def plot_probe(probe: "MemoryProbe", *, ax: Axes | None = None) -> Axes:
    """Mean return, with two standard errors over episodes, against memory length."""
    axes = panel(ax, 5.6, 3.2)
    errors = 2 * probe.returns.std(axis=1) / np.sqrt(probe.returns.shape[1])
    axes.errorbar(probe.memory_lengths, probe.returns.mean(axis=1), errors, marker="o", capsize=3)
    axes.axvline(probe.needed(), color="grey", linestyle=":", label=f"needs {probe.needed()}")
    axes.set_xscale("symlog", base=2, linthresh=2)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.set(xlabel="memory length at evaluation", ylabel="return", xlim=(-0.3, None))
    axes.legend()
    return axes
