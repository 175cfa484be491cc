"""`report`: from a sweep's folder, or from run folders, to tables, figures and a page."""

import base64
import math
import warnings
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Literal

import pandas as pd

from gtrxl.errors import UsageError
from gtrxl.storage.files import PathLike, write_file
from gtrxl.storage.metrics import RETURN
from gtrxl.study.curves import Measure
from gtrxl.study.reporting import wording
from gtrxl.study.reporting.folders import Folders, open_results
from gtrxl.study.reporting.groups import score_trials
from gtrxl.study.reporting.summary import Summary
from gtrxl.study.results import Results
from gtrxl.study.schema import validated
from gtrxl.study.tables import Record, Table, escape_markdown, to_csv

MAX_PANELS = 24

_FIGURES = {
    "curves": ("Learning curves", "The interquartile mean at each step.{intervals}"),
    "scores": (
        "Scores",
        "A dot for each {unit}, or a cross if it diverged, and their IQM.{intervals}",
    ),
    "samples": ("Sensitivity", "Each random sample's score. A flat line needs no tuning."),
}
_OPTIONAL = ("overall.csv", "overall.md", "overall.tex", "samples.png", "samples.pdf")
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 84rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.6rem; margin-bottom: 0 } h2 { font-size: 1.15rem; margin: 2rem 0 .4rem }
p { color: #505050; max-width: 50rem; margin: .4rem 0 }
table { border-collapse: collapse; font-size: .87rem; font-variant-numeric: tabular-nums;
        border-block: 2px solid #1c1c1c; margin: .6rem 0 }
th { border-bottom: 1px solid #1c1c1c; vertical-align: bottom; text-align: left }
th, td { padding: .3rem .6rem }
td[style*=right] { white-space: nowrap } tbody tr:nth-child(even) { background: #f5f6f7 }
ul { background: #fff6e0; border-left: 4px solid #e69f00; padding: .6rem 1rem .6rem 2rem }
"""


@dataclass(frozen=True, repr=False)
class Report:
    """What `report` found and wrote. It displays in a notebook."""

    rows: list[Record]
    """summary.csv: one for each method in each environment."""
    overall: list[Record]
    """overall.csv: one for each method, if the study has several environments."""
    notes: list[str]
    """Failures, too few seeds, and whatever else a reader must know."""
    paths: dict[str, Path]
    """The files written, by name."""
    _text: str
    _html: str

    def to_frame(self) -> pd.DataFrame:
        """`rows`, as a pandas DataFrame."""
        return pd.DataFrame(self.rows)

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        return self._html


def report(
    dir: Folders | Results,
    *,
    baseline: str | None = None,
    threshold: float | None = None,
    metric: str = RETURN,
    score: Literal["final", "best"] = "final",
    window: int | None = None,
    minimize: bool = False,
    out: PathLike | None = None,
) -> Report:
    """Summarise a sweep, finished or not, or some runs, and write the report.

    Args:
        dir: a sweep's folder; or runs, their folders, a folder of them, or a dict of those by name.
        baseline: the variant or method to compare with; by default the first of several variants.
        threshold: a value of the metric. It adds the steps and seconds that it took to reach.
        metric: any logged key.
        score: a run's score is the metric's mean in its "final" window, or in its "best".
        window: its length in steps; by default a tenth of the run.
        minimize: lower is better.
        out: where to write; by default in the sweep's folder, or in report/ beside the first run.
    """
    scoring = {"metric": metric, "score": score, "window": window, "minimize": minimize}
    measure = validated(Measure, scoring)
    if threshold is not None and not math.isfinite(threshold):
        raise UsageError(f"the threshold is {threshold}: expected a finite number")
    with warnings.catch_warnings(record=True) as caught:  # of damage, which the reader must see too
        warnings.simplefilter("always", UserWarning)
        results = open_results(dir)
        summary = Summary(score_trials(results, measure), measure, baseline, threshold)
    damage = list(dict.fromkeys(str(warning.message) for warning in caught))
    for notice in damage:
        warnings.warn(notice, stacklevel=2)
    folder = results.dir if out is None else Path(out).expanduser().absolute()
    try:
        return _write(folder, results, summary, damage)
    except OSError as error:
        raise UsageError(f"cannot write the report in {folder}: {error}") from None


def _write(out: Path, results: Results, summary: Summary, damage: list[str]) -> Report:
    from gtrxl.study.reporting.figures import render

    rows, overall, envs, unit = summary.rows, summary.overall, summary.envs, summary.unit
    notes = wording.cautions(summary) + damage
    if len(envs) > MAX_PANELS:
        notes.append(f"The figures show the first {MAX_PANELS} of {len(envs)} environments.")
    where = envs[0] if len(envs) == 1 else f"{len(envs)} environments"
    html = f"<p>{len(results.rows)} trial(s) in {escape(where)}.</p>\n"
    if notes:
        html += "<ul>" + "".join(f"<li>{escape(note)}</li>" for note in notes) + "</ul>\n"

    table = wording.table(rows, summary.measure, summary.threshold)
    caption = wording.caption(summary)
    html += _section("Summary", caption, table.html())
    files, text = _formats("summary", rows, table, [caption, *notes]), [table.text(), caption]
    if overall:
        table = wording.table(overall, None)
        caption = wording.SCALED + wording.intervals(overall, unit)
        html += _section("Over all environments", caption, table.html())
        files |= _formats("overall", overall, table, [caption, *notes])
        text += [table.text(), caption]
    drawn = [group for group in summary.groups if group.env in envs[:MAX_PANELS]]
    for name, (title, caption) in _FIGURES.items():
        if name != "samples" or unit == "sample":
            files |= render(name, drawn)
            caption = caption.format(unit=unit, intervals=wording.intervals(rows, unit))
            html += _section(title, caption, _image(title, files[f"{name}.png"]))
    if results.failed:
        table = Table.of(results.failed, [*results._manifest.columns, "run", "error"])
        html += _section("Failed trials", "The column run names their folders.", table.html())
    files["report.html"] = _page(escape(out.resolve().name), html).encode(errors="replace")

    for name, data in files.items():
        write_file(out / name, data)
    for name in set(_OPTIONAL) - files.keys():  # of an earlier report
        (out / name).unlink(missing_ok=True)
    paths = {name: out / name for name in files}
    return Report(rows, overall, notes, paths, "\n\n".join(text + notes), html)


def _formats(stem: str, rows: list[Record], table: Table, notes: list[str]) -> dict[str, bytes]:
    notes = [" ".join(note.split()) for note in notes]
    texts = {
        "csv": to_csv(rows),
        "md": table.markdown() + "".join(f"\n{escape_markdown(note)}\n" for note in notes),
        "tex": "".join(f"% {note}\n" for note in notes) + table.latex(),
    }
    return {f"{stem}.{suffix}": text.encode(errors="replace") for suffix, text in texts.items()}


def _section(title: str, caption: str, html: str) -> str:
    return (
        f'<h2>{title}</h2>\n<p>{escape(caption)}</p>\n<div style="overflow-x:auto">{html}</div>\n'
    )


def _image(title: str, png: bytes) -> str:
    width = int.from_bytes(png[16:20]) // 2  # from the PNG's header; 150 dots to the inch
    data = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{title}" width="{width}" style="max-width:100%" src="{data}">'


def _page(title: str, body: str) -> str:
    """HTML that needs no other file and runs no script."""
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style>'
        f"</head>\n<body><h1>{title}</h1>\n{body}</body></html>\n"
    )
