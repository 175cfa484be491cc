"""Where the user is watching: a notebook, a terminal, or only a log file."""

import sys
from typing import TextIO


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def is_live() -> bool:
    """Whether a line can be redrawn. A log file would keep every version."""
    return in_notebook() or sys.stderr.isatty()


def stream() -> TextIO:
    """Where progress goes. A notebook would paint stderr red."""
    return sys.stdout if in_notebook() else sys.stderr


def say(text: str) -> None:
    print(text, file=stream(), flush=True)
