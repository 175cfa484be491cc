"""Pictures. Each function returns a matplotlib figure, to show in a cell or to `savefig`.

Those with one panel also take `ax=`, to draw in a figure of your own.
"""

from gtrxl.viz.curves import LiveCurve, plot_curve, plot_probe
from gtrxl.viz.inside import plot_attention, plot_attention_by_lag, plot_gates
from gtrxl.viz.sequences import plot_sequences
from gtrxl.viz.skills import plot_skills
from gtrxl.viz.state import plot_state_probe

__all__ = [
    "LiveCurve",
    "plot_attention",
    "plot_attention_by_lag",
    "plot_curve",
    "plot_gates",
    "plot_probe",
    "plot_sequences",
    "plot_skills",
    "plot_state_probe",
]
