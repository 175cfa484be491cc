"""The one look of every figure. None needs pyplot, and so a display or global state."""

import io
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from matplotlib import cycler, figure, rc_context  # type: ignore[attr-defined]
from matplotlib.axes import Axes
from matplotlib.text import Text

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": "medium",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.prop_cycle": cycler(color=COLORS),
    "figure.labelsize": "medium",
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "text.usetex": False,
}

P = ParamSpec("P")


class Figure(figure.Figure):
    """Shows itself once in a notebook, whatever matplotlib's backend is."""

    def __init__(self, width: float, height: float):
        super().__init__(figsize=(width, height), layout="constrained")

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with rc_context({"pdf.fonttype": 42}):  # publishers refuse Type 3 fonts
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", dpi=100)
        return picture.getvalue()


def panel(ax: Axes | None, width: float, height: float) -> Axes:
    """The user's axes, or those of a new figure."""
    return Figure(width, height).subplots() if ax is None else ax


def styled(draw: Callable[P, Any]) -> Callable[P, Figure]:
    """Draw a figure or its axes in the style, and return the figure.

    A dollar in a name is a dollar, and not the start of a formula. The user's own texts on `ax`
    stay as they are.
    """

    @wraps(draw)
    def in_style(*args: P.args, **kwargs: P.kwargs) -> Figure:
        ax: Any = kwargs.get("ax")
        theirs = {text.get_text() for text in ax.findobj(_is_formula)} if ax else set()
        with rc_context({} if ax else STYLE):
            drawn = draw(*args, **kwargs)
            for text in drawn.findobj(_is_formula):
                text.set_parse_math(text.get_text() in theirs)
        return drawn.figure.figure  # the second, as axes may lie in a subfigure

    return in_style


def _is_formula(artist: Any) -> bool:
    return isinstance(artist, Text) and "$" in artist.get_text() and artist.get_parse_math()
