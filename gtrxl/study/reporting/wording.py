"""A summary as people read it: its table, what its numbers mean, and what to beware of."""

import numpy as np
import pandas as pd

from gtrxl.storage.metrics import is_over_episodes
from gtrxl.study.curves import RECENT_EPISODES, Measure
from gtrxl.study.reporting.stats import BOOTSTRAP_RUNS, ENOUGH_RUNS, MIN_RUNS
from gtrxl.study.reporting.summary import Summary
from gtrxl.study.tables import Record, Table, show

SCALED = (
    "Scores are scaled so that each environment's worst in this study is 0 and its best is 1. "
    "Every environment weighs the same in the interquartile mean (IQM)."
)


def cautions(summary: Summary) -> list[str]:
    """What a reader must know before trusting the table."""
    trials, rows, noun = summary.trials, summary.rows, summary.measure.noun
    notes = []
    if failed := sum(trials.status == "failed"):
        notes.append(
            f"{failed} of {len(trials)} trials failed, and {trials.diverged.sum()} of those "
            f"diverged. A diverged trial counts with the worst {noun} that any run had in its "
            "environment, and ranks last. One that failed in another way has no score."
        )
    if pending := sum(trials.status == "pending"):
        notes.append(f"{pending} of {len(trials)} trials have not finished.")
    if unended := trials.unended.sum():
        notes.append(
            f"In {unended} trial(s) no episode ended in the last window. Their score is that "
            "of the latest episodes that did end; or, if the unfinished ones were longer already, "
            "their return so far."
        )
    if blank := sum(trials.score.isna() & (trials.status == "done")):
        notes.append(
            f"{blank} finished trial(s) have no score: there is no {noun} in the steps that count."
        )
    if few := sum(row["too_few"] for row in rows):
        notes.append(
            f"Too few {summary.unit}s in {few} of {len(rows)} rows: fewer than {ENOUGH_RUNS}. "
            f"With fewer than {MIN_RUNS} there are no intervals."
        )
    others = [row for row in rows if summary.baseline not in (None, row["variant"], row["method"])]
    if unmatched := sum(row["baseline"] is None for row in others):
        notes.append(
            f"{unmatched} row(s) match no single setting of {summary.baseline} in their "
            "environment, so they are not compared. A method's full name can be the baseline."
        )
    return notes


def intervals(rows: list[Record], unit: str) -> str:
    """What kinds of interval these rows have."""
    few, many = f"{MIN_RUNS} to {BOOTSTRAP_RUNS - 1} {unit}s", f"{BOOTSTRAP_RUNS} {unit}s or more"
    kinds = {
        "95% bootstrap": f"With {many}, its interval is a 95% bootstrap interval.",
        "range": f"With {few}, its interval is their range, and not a confidence interval.",
        "rough bootstrap": f"With {few} in an environment, its bootstrap interval is only rough.",
    }
    return "".join(f" {kinds[kind]}" for kind in kinds if kind in {r["interval"] for r in rows})


def caption(summary: Summary) -> str:
    measure, unit = summary.measure, summary.unit
    which = "last" if measure.score == "final" else "best"
    window = f"{measure.window:,} steps" if measure.window else "tenth of the steps"
    text = f"A run's score is its mean {measure.noun} in the {which} {window}"
    text += ", and lower is better." if measure.minimize else "."
    if unit == "sample":
        text += " A sample's score is the mean over its seeds."
    text += f" IQM is the interquartile mean over {unit}s.{intervals(summary.rows, unit)}"
    if summary.baseline is not None:
        text += (
            f" P is the chance that one {unit} beats one of {summary.baseline}; its bootstrap "
            f"interval is only rough with fewer than {BOOTSTRAP_RUNS} {unit}s."
        )
    if summary.threshold is not None:
        by_episodes = is_over_episodes(measure.metric)
        recent = f"last {RECENT_EPISODES} episodes or more" if by_episodes else "metric"
        text += (
            f" Steps and seconds are medians, until the {recent} reached {summary.threshold:g}; "
            "they are blank unless most trials got there."
        )
    return text


def table(rows: list[Record], measure: Measure | None, threshold: float | None = None) -> Table:
    """The rows of `summarize`, or with no `measure` those of `overall`, for people."""
    titles = {"iqm": f"{measure.title if measure else 'Scaled score'}, IQM"}
    titles |= {"mean": "Mean", "median": "Median"}
    envs, kinds = ({row.get(key) for row in rows} - {None} for key in ("env", "interval"))
    lines = []
    for row in rows:
        ended = row["done"] + row["failed"]
        line = {"Environment": row["env"] if len(envs) > 1 else "", "Method": row["method"]}
        line["Done"] = f"{row['done']}/{row['trials']}" + (" (too few)" if row["too_few"] else "")
        line["Diverged"] = f"{row['diverged']}/{ended}" if ended else ""
        decimals = _decimals(row)
        line[titles["iqm"]] = _number(row, "iqm", decimals)
        line["Interval"] = show(row["interval"]) if len(kinds) > 1 else ""
        line |= {titles[key]: _number(row, key, decimals) for key in ("mean", "median")}
        if "baseline" in row:
            line["P(beats baseline)"] = _number(row, "improvement", decimals=2)
        if threshold is not None:
            line[f"Reached {threshold:g}"] = f"{row['reached']}/{ended}" if ended else ""
            line["Steps to it"] = show(row["steps_to_threshold"])
            line["Seconds to it"] = show(row["seconds_to_threshold"])
        line["Parameters"] = show(row.get("num_params"))
        lines.append(line | {"Steps/s": show(row.get("steps_per_second"))})
    header = [title for title in lines[0] if any(line[title] for line in lines)]
    sign = measure.sign if measure else 1
    best = {(i, header.index(titles[key])) for key in titles for i in _best(rows, key, sign)}
    return Table(header, [[show(line[t]) for t in header] for line in lines], frozenset(best))


def _best(rows: list[Record], key: str, sign: int) -> list[int]:
    """The rows that lead their environment, or tie for it, where several methods have a score."""
    scores = pd.Series([sign * row[key] for row in rows])
    rivals = scores.groupby(pd.Series([row.get("env", "") for row in rows]))
    leads = np.isclose(scores, rivals.transform("max"), rtol=1e-9, atol=0)
    return list(scores.index[leads & (rivals.transform("count") > 1)])


def _decimals(row: Record) -> int:
    """Enough for three significant digits of the IQM or its interval. Mean and median follow it."""
    largest = np.nanmax(np.abs([0, row["iqm"], row["iqm_low"], row["iqm_high"]]))
    return max(0, 2 - int(np.floor(np.log10(largest or 1))))


def _number(row: Record, key: str, decimals: int) -> str:
    """With its interval, if it has one."""
    numbers = [row[key], row.get(f"{key}_low", np.nan), row.get(f"{key}_high", np.nan)]
    if np.isnan(row[key]):
        return ""
    value, low, high = (f"{number:z.{decimals}f}" for number in numbers)
    return value if np.isnan(numbers[1]) else f"{value} [{low}, {high}]"
