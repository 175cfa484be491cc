"""`report`: from a sweep's folder, or from run folders, to tables, figures and a page."""

import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pandas as pd

from gtrxl.errors import UsageError
from gtrxl.storage.files import PathLike, write_file
from gtrxl.storage.metrics import RETURN
from gtrxl.study.curves import Measure
from gtrxl.study.reporting import page, summary
from gtrxl.study.reporting.folders import Folders, open_results
from gtrxl.study.reporting.groups import Group, check_baseline, score_trials, split
from gtrxl.study.results import Results
from gtrxl.study.schema import validated
from gtrxl.study.tables import Record, Table, escape_markdown, to_csv

MAX_PANELS = 24

_FIGURES = {
    "curves": ("Learning curves", "The interquartile mean at each step.{intervals}"),
    "scores": ("Scores", "A dot for each {unit}, and their interquartile mean.{intervals}"),
    "samples": ("Sensitivity", "Each random sample's score. A flat line needs no tuning."),
}
_OVERALL = (
    "Scores are scaled so that each environment's worst in this study is 0 and its best is 1. "
    "Every environment weighs the same in the interquartile mean (IQM)."
)
_OPTIONAL = ("overall.csv", "overall.md", "overall.tex", "samples.png", "samples.pdf")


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
        groups = split(score_trials(results, measure), measure)
    damage = list(dict.fromkeys(str(warning.message) for warning in caught))
    for notice in damage:
        warnings.warn(notice, stacklevel=2)
    if baseline is not None:
        check_baseline(baseline, groups)
    elif len({group.variant for group in groups}) > 1:
        baseline = groups[0].variant
    folder = results.dir if out is None else Path(out).expanduser().absolute()
    try:
        return _write(folder, results, groups, baseline, threshold, damage)
    except OSError as error:
        raise UsageError(f"cannot write the report in {folder}: {error}") from None


def _write(
    out: Path,
    results: Results,
    groups: list[Group],
    baseline: str | None,
    threshold: float | None,
    damage: list[str],
) -> Report:
    from gtrxl.study.reporting.figures import render

    manifest, unit = results._manifest, summary.unit(groups)
    rows = summary.summarize(groups, manifest.grid_keys, baseline, threshold)
    overall = summary.overall(groups, baseline)
    notes = summary.cautions(groups, rows, baseline) + damage
    envs = list(dict.fromkeys(group.env for group in groups))
    if len(envs) > MAX_PANELS:
        notes.append(f"The figures show the first {MAX_PANELS} of {len(envs)} environments.")

    where = envs[0] if len(envs) == 1 else f"{len(envs)} environments"
    html = page.paragraph(f"{len(results.rows)} trial(s) in {where}.") + page.bullets(notes)
    caption = summary.caption(groups, rows, baseline, threshold)
    table = summary.table(rows, groups[0].measure, threshold)
    html += page.table("Summary", caption, table)
    files = _formats("summary", rows, table, [caption, *notes])
    text = [table.text(), caption]
    if overall:
        caption, table = _OVERALL + summary.intervals(overall, unit), summary.table(overall, None)
        html += page.table("Over all environments", caption, table)
        files |= _formats("overall", overall, table, [caption, *notes])
        text += [table.text(), caption]
    drawn = [group for group in groups if group.env in envs[:MAX_PANELS]]
    for name, (title, caption) in _FIGURES.items():
        if name != "samples" or manifest.random_keys:
            files |= render(name, drawn)
            caption = caption.format(unit=unit, intervals=summary.intervals(rows, unit))
            html += page.figure(title, caption, files[f"{name}.png"])
    if results.failed:
        failures = Table.of(results.failed, [*results._columns(), "run", "error"])
        html += page.table("Failed trials", "The column run names their folders.", failures)
    files["report.html"] = page.document(out.resolve().name, html).encode(errors="replace")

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
