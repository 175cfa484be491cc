"""Pictures of a trace: what attention reads, and how open the gates are."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gtrxl.errors import UsageError
from gtrxl.viz.figure import Figure, panel, styled

if TYPE_CHECKING:
    from gtrxl.agents.trace import Trace


@styled
def plot_attention(trace: "Trace", steps: int = 64) -> Figure:
    """For each layer and head, the weight that each of the first `steps` gives to earlier ones."""
    weights = _recorded(trace.attention)[:steps]
    length, layers, heads, lags = weights.shape
    lag = np.arange(length)[:, None] - np.arange(length)
    figure = Figure(1 + 2.1 * heads, 0.5 + 2.1 * layers)
    grid = figure.subplots(layers, heads, squeeze=False, sharex=True, sharey=True)
    for (layer, head), axes in np.ndenumerate(grid):
        by_key = np.take_along_axis(weights[:, layer, head], lag.clip(0, lags - 1), axis=1)
        image = axes.imshow(
            np.where((lag >= 0) & (lag < lags), by_key, np.nan), clim=_range(weights)
        )
        axes.set_title(f"layer {layer}, head {head}")
    figure.supxlabel("step attended to (white: outside the window)")
    figure.supylabel("step")
    figure.colorbar(image, ax=grid, label="weight", shrink=0.8)
    return figure


@styled
def plot_attention_by_lag(trace: "Trace") -> Figure:
    """Each head's mean weight at each lag, over the steps that can reach that far back."""
    weights = _recorded(trace.attention)
    weights = weights[..., : len(weights)]
    length, layers, heads, lags = weights.shape
    figure = Figure(1 + 3.4 * min(layers, 3), 2.9 * -(-layers // 3))
    for layer in range(layers):
        axes = figure.add_subplot(-(-layers // 3), min(layers, 3), layer + 1)
        means = weights[:, layer].sum(axis=0) / (length - np.arange(lags))
        axes.plot(means.T, marker=".", label=[f"head {head}" for head in range(heads)])
        axes.set(title=f"layer {layer}", xlabel="lag", ylabel="mean weight")
        axes.set_ylim(1.02 * np.array(_range(means)))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure


@styled
def plot_gates(trace: "Trace", *, ax: Axes | None = None) -> Axes:
    """Each gate's mean openness, and the range of the middle 80% of its units and steps."""
    gates = _recorded(trace.gates)
    layers = np.arange(gates.shape[1])
    axes = panel(ax, min(12, 4 + 0.6 * len(layers)), 3.2)
    for i, name in enumerate(("after attention", "after the MLP")):
        at = layers + 0.38 * i - 0.19
        axes.bar(at, gates[:, :, i].mean(axis=(0, 2)), 0.36, label=name)
        axes.vlines(at, *np.quantile(gates[:, :, i], [0.1, 0.9], axis=(0, 2)), color="black")
    axes.set(xticks=layers, xlabel="layer", ylabel="openness", ylim=(0, 1.02))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes


def _range(weights: np.ndarray) -> tuple[float, float]:
    """From 0 to 1, or further under a weighing of one's own."""
    return weights.min(initial=0), weights.max(initial=1)


def _recorded(array: np.ndarray | None) -> np.ndarray:
    if array is None:
        raise UsageError(
            "this trace lacks the attention or gates to draw: its agent's core holds no GTrXL, "
            "or its gate does not call `gtrxl.nn.Gate.openness`"
        )
    return array
