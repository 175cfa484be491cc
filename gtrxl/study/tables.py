"""Tables as text, HTML, Markdown, LaTeX and CSV. Whatever a user named stays text in each."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
from tabulate import tabulate

Record = dict[str, Any]  # one line of a CSV file, by column

_BOLD, _END = "\ue000", "\ue001"  # no name holds them, and they pass through LaTeX's escaping


@dataclass(frozen=True)
class Table:
    """Text in columns, for people to read."""

    header: list[str]
    rows: list[list[str]]
    best: frozenset[tuple[int, int]] = frozenset()  # rows and columns that LaTeX sets in bold

    @classmethod
    def of(cls, rows: Iterable[Mapping[str, Any]], keys: list[str]) -> Self:
        return cls(keys, [[show(row[key]) for key in keys] for row in rows])

    def text(self) -> str:
        return self._render("plain", self.header, self.rows)

    def html(self, limit: int | None = None) -> str:
        hidden = len(self.rows) - len(shown := self.rows[:limit])
        return self._render("html", self.header, shown) + f"<p>and {hidden} more</p>" * bool(hidden)

    def markdown(self) -> str:
        header, *rows = [list(map(escape_markdown, row)) for row in [self.header, *self.rows]]
        return self._render("pipe", header, rows) + "\n"

    def latex(self) -> str:
        """A `tabular` for the booktabs package."""
        rows = [list(row) for row in self.rows]
        for row, column in self.best:
            rows[row][column] = _BOLD + rows[row][column] + _END
        text = self._render("latex_booktabs", self.header, rows)
        text = text.replace(_BOLD, r"\textbf{").replace(_END, "}").replace("|", r"\textbar{}")
        return re.sub(r"(?m)^(?=[\[*])", "{}", text) + "\n"  # not the arguments of \\

    def _render(self, style: str, header: list[str], rows: list[list[str]]) -> str:
        sides = [
            "right" if all(re.match(r"-?\d|$", text) for text in column) else "left"
            for column in zip(*self.rows, strict=True)
        ]
        text = str(tabulate(rows, header, style, colalign=sides, disable_numparse=True))
        return text if style == "plain" else re.sub(r"(?m)(?<=[ >]) +|^ +| +(?=</)", "", text)


def show(value: Any) -> str:
    """A value on one line, with floats to three or more significant digits and NaN as a blank."""
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return " ".join(str(value).split())


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)


def to_csv(rows: Sequence[Record]) -> str:
    """Numbers in full. Text that a spreadsheet would run as a formula gets a leading quote."""

    def safe(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    cells = [{safe(key): safe(value) for key, value in row.items()} for row in rows]
    return pd.DataFrame(cells, dtype=object).to_csv(index=False, lineterminator="\n")
