"""The numbers of a report: a row for each group, a row for each method, and what to beware of."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from gtrxl.storage.metrics import is_over_episodes
from gtrxl.study.curves import RECENT_EPISODES, Measure
from gtrxl.study.reporting import stats
from gtrxl.study.reporting.groups import Group, baseline_for
from gtrxl.study.tables import Record, Table, show


def summarize(
    groups: list[Group], grid_keys: list[str], baseline: str | None, threshold: float | None
) -> list[Record]:
    """A row for each method in each environment."""
    rows = []
    for group in groups:
        row: Record = {"env": group.env, "method": group.method, "variant": group.variant}
        row |= {key: group.trials.row.iloc[0][key] for key in grid_keys}
        row |= _counts([group]) | _averages([group.scores()]) | _compare([group], groups, baseline)
        if threshold is not None:
            row |= _threshold(group, threshold)
        for key in ("num_params", "steps_per_second"):
            row[key] = _median(group.trials[key])
        rows.append(row)
    return rows


def overall(groups: list[Group], baseline: str | None) -> list[Record]:
    """A row for each method that ran in all of several environments, which are its strata.

    Each environment's scores are scaled so that its worst in the study is 0 and its best is 1.
    """
    scales = {}
    for env in dict.fromkeys(group.env for group in groups):
        scores = np.hstack([group.scores() for group in groups if group.env == env])
        worst, best = np.sort(scores)[[0, -1]][:: groups[0].measure.sign] if scores.size else (0, 1)
        scales[env] = worst, (best - worst) or 1.0

    rows = []
    for method in dict.fromkeys(group.method for group in groups):
        ours = [group for group in groups if group.method == method]
        if not 1 < len(ours) == len(scales):
            continue
        scaled = [(g.scores() - scales[g.env][0]) / scales[g.env][1] for g in ours]
        row: Record = {"method": method, "variant": ours[0].variant} | _counts(ours)
        rows.append(row | _averages(scaled) | _compare(ours, groups, baseline))
    return rows


def cautions(groups: list[Group], rows: list[Record], baseline: str | None) -> list[str]:
    """What a reader must know before trusting the table."""
    trials, counts = pd.concat(group.trials for group in groups), _counts(groups)
    notes, noun = [], groups[0].measure.noun
    if counts["failed"]:
        notes.append(
            f"{counts['failed']} of {len(trials)} trials failed, and {counts['diverged']} of those "
            f"diverged. A diverged trial counts with the worst {noun} that any run had in its "
            "environment, and ranks last. The others are left out."
        )
    if counts["pending"]:
        notes.append(f"{counts['pending']} of {len(trials)} trials have not finished.")
    if standing_in := trials.stands_in.sum():
        notes.append(
            f"In {standing_in} trial(s) no episode ended in the last window. Their score is that "
            "of the latest episodes that did end; or, if the unfinished ones were longer already, "
            "their return so far."
        )
    if blank := (trials.score.isna() & (trials.status == "done")).sum():
        notes.append(
            f"{blank} finished trial(s) have no score: there is no {noun} in the steps that count."
        )
    if few := sum(row["too_few"] for row in rows):
        notes.append(
            f"Too few {unit(groups)}s in {few} of {len(rows)} rows: fewer than "
            f"{stats.ENOUGH_RUNS}. With fewer than {stats.MIN_RUNS} there are no intervals."
        )
    others = [row for row in rows if baseline not in (None, row["variant"], row["method"])]
    if unmatched := sum(row["baseline"] is None for row in others):
        notes.append(
            f"{unmatched} row(s) match no single setting of {baseline} in their environment, so "
            "they are not compared. A method's full name can be the baseline."
        )
    return notes


def unit(groups: list[Group]) -> str:
    """What is drawn independently."""
    return "sample" if "sample" in groups[0].trials else "seed"


def intervals(rows: list[Record], unit: str) -> str:
    """What the intervals of these rows are, in words."""
    few = f"With {stats.MIN_RUNS} to {stats.BOOTSTRAP_RUNS - 1} {unit}s"
    kinds = {
        "95% bootstrap": f"With {stats.BOOTSTRAP_RUNS} {unit}s or more, its interval is a 95% "
        "bootstrap interval.",
        "range": f"{few}, its interval is their range, and not a confidence interval.",
        "rough bootstrap": f"{few} in an environment, its bootstrap interval is only rough.",
    }
    return "".join(f" {kinds[kind]}" for kind in kinds if kind in {r["interval"] for r in rows})


def caption(
    groups: list[Group], rows: list[Record], baseline: str | None, threshold: float | None
) -> str:
    measure, each = groups[0].measure, unit(groups)
    window = f"{measure.window:,} steps" if measure.window else "tenth of the steps"
    text = (
        f"A run's score is its mean {measure.noun} in the "
        f"{'last' if measure.score == 'final' else 'best'} {window}"
        f"{', and lower is better' if measure.minimize else ''}."
    )
    if each == "sample":
        text += " A sample's score is the mean over its seeds."
    text += f" IQM is the interquartile mean over {each}s.{intervals(rows, each)}"
    if baseline is not None:
        text += (
            f" P is the chance that one {each} beats one of {baseline}; its bootstrap interval is "
            f"only rough with fewer than {stats.BOOTSTRAP_RUNS} {each}s."
        )
    if threshold is not None:
        by_episodes = is_over_episodes(measure.metric)
        recent = f"last {RECENT_EPISODES} episodes or more" if by_episodes else "metric"
        text += (
            f" Steps and seconds are medians, until the {recent} reached {threshold:g}; they are "
            "blank unless most trials got there."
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
        line[titles["iqm"]] = _number(row, "iqm")
        line["Interval"] = show(row["interval"]) if len(kinds) > 1 else ""
        line |= {titles[key]: _number(row, key) for key in ("mean", "median")}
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


def _number(row: Record, key: str, decimals: int | None = None) -> str:
    """With its interval, if it has one, and to three significant digits of the largest."""
    numbers = [row[key], row.get(f"{key}_low", np.nan), row.get(f"{key}_high", np.nan)]
    if np.isnan(row[key]):
        return ""
    if decimals is None:
        decimals = max(0, 2 - int(np.floor(np.log10(np.nanmax(np.abs(numbers)) or 1.0))))
    value, low, high = (f"{number:z.{decimals}f}" for number in numbers)
    return value if np.isnan(numbers[1]) else f"{value} [{low}, {high}]"


def _averages(strata: stats.Strata) -> Record:
    counts = [len(scores) for scores in strata]
    return _columns("iqm", stats.estimate_iqm(strata)) | {
        "interval": stats.interval_kind(counts),
        "mean": float(np.mean([scores.mean() for scores in strata])) if all(counts) else np.nan,
        "median": stats.median(strata) if all(counts) else np.nan,
    }


def _compare(ours: list[Group], groups: list[Group], baseline: str | None) -> Record:
    if baseline is None:
        return {}
    others = [baseline_for(group, groups, baseline) for group in ours]
    theirs = [other.standings() if other else np.empty(0) for other in others]
    chance = stats.estimate_improvement([group.standings() for group in ours], theirs)
    return {"baseline": others[0].method if others[0] else None} | _columns("improvement", chance)


def _counts(groups: list[Group]) -> Record:
    trials = pd.concat(group.trials for group in groups)
    status = {name: int(sum(trials.status == name)) for name in ("done", "failed", "pending")}
    diverged, ended = int(trials.diverged.sum()), len(trials) - status["pending"]
    return {
        "trials": len(trials),
        **status,
        "diverged": diverged,
        "divergence_rate": diverged / ended if ended else np.nan,
        "too_few": any(len(group.scores()) < stats.ENOUGH_RUNS for group in groups),
    }


def _threshold(group: Group, threshold: float) -> Record:
    """A trial that never got there counts as the slowest, so the median needs most to arrive."""
    ended = group.trials[group.trials.status != "pending"]
    times = [group.measure.time_to(metrics, threshold) for metrics in ended.metrics]
    return {
        "reached": sum(steps < np.inf for steps, _ in times),
        "steps_to_threshold": _median(steps for steps, _ in times),
        "seconds_to_threshold": _median(seconds for _, seconds in times),
    }


def _columns(key: str, estimate: stats.Estimate) -> Record:
    return {key: estimate.value, f"{key}_low": estimate.low, f"{key}_high": estimate.high}


def _median(values: Iterable[float]) -> float:
    median = float(pd.Series(list(values), dtype=float).median())
    return median if np.isfinite(median) else np.nan
