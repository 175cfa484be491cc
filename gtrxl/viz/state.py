"""The picture of a probe for privileged state."""

from typing import TYPE_CHECKING

import numpy as np

from gtrxl.viz.figure import Figure, styled

if TYPE_CHECKING:
    from gtrxl.agents.probe import StateProbe

MOST_KEYS, MOST_NUMBERS, MOST_STEPS = 3, 4, 1000  # that are drawn as dots


@styled
def plot_state_probe(probe: "StateProbe") -> Figure:
    """Each key's score beside the untrained network's; and the first few keys' dots."""
    keys, places = list(probe.scores), np.arange(len(probe.scores))
    figure = Figure(3.4 + 3 * len(keys[:MOST_KEYS]), 3.2)
    bars, *panels = figure.subplots(1, 1 + len(keys[:MOST_KEYS]))
    for shift, label, scores in (
        (-0.2, "trained", probe.scores),
        (0.2, "untrained", probe.untrained),
    ):
        drawn = bars.bar(places + shift, np.maximum(list(scores.values()), 0), 0.38, label=label)
        bars.bar_label(drawn, [f"{x:.2f}" for x in scores.values()])
    bars.set(ylabel="held-out R²", ylim=(0, 1.1))
    bars.set_xticks(places, keys)
    bars.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    for key, axes in zip(keys, panels, strict=False):
        shown = np.s_[:: -(-len(probe.truth[key]) // MOST_STEPS), :MOST_NUMBERS]
        axes.axline((0, 0), slope=1, color="silver", zorder=0)
        axes.plot(probe.truth[key][shown], probe.predicted[key][shown], ".", ms=3, alpha=0.5)
        axes.set(title=key, xlabel="true", ylabel="read from the features")
    return figure
