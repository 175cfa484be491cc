"""The numbers of a report: a row for each method in each environment, and one over them all."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gtrxl.errors import UsageError
from gtrxl.study.curves import Measure
from gtrxl.study.reporting import stats
from gtrxl.study.reporting.groups import Group
from gtrxl.study.tables import Record


@dataclass
class Summary:
    trials: pd.DataFrame  # of `score_trials`
    measure: Measure
    baseline: str | None
    threshold: float | None

    def __post_init__(self) -> None:
        self.envs, variants = list(self.trials.env.unique()), list(self.trials.variant.unique())
        self.unit = "sample" if "sample" in self.trials else "seed"  # what is drawn independently
        self.groups = [
            Group(str(env), str(variant), str(method), trials, self.measure)
            for env, in_env in self.trials.groupby("env", sort=False)
            for (variant, method), trials in in_env.groupby(["variant", "method"], sort=False)
        ]
        names = dict.fromkeys([*variants, *self.trials.method])
        if self.baseline is None and len(variants) > 1:
            self.baseline = variants[0]
        elif self.baseline not in (None, *names):
            expected = " or ".join(map(repr, names))
            raise UsageError(f"the baseline is {self.baseline!r}: expected {expected}")

    @cached_property
    def rows(self) -> list[Record]:
        """One for each method in each environment."""
        rows = []
        for group in self.groups:
            row: Record = {"env": group.env, "method": group.method, "variant": group.variant}
            row |= group.trials.grid.iloc[0] | self._columns([group], [group.scores()])
            if self.threshold is not None:
                row |= self._time_to(group, self.threshold)
            row |= {key: _median(group.trials[key]) for key in ("num_params", "steps_per_second")}
            rows.append(row)
        return rows

    @cached_property
    def overall(self) -> list[Record]:
        """One for each method that ran in all of several environments, which are its strata."""
        rows = []
        for method in dict.fromkeys(group.method for group in self.groups):
            ours = [group for group in self.groups if group.method == method]
            if 1 < len(ours) == len(self.envs):
                columns = self._columns(ours, [self._scaled(group) for group in ours])
                rows.append({"method": method, "variant": ours[0].variant} | columns)
        return rows

    def _scaled(self, group: Group) -> np.ndarray:
        """Its scores, where the worst in its environment is 0 and the best is 1."""
        rivals = np.hstack([other.scores() for other in self.groups if other.env == group.env])
        worst, best = np.sort(rivals)[[0, -1]][:: self.measure.sign] if rivals.size else (0, 1)
        return (group.scores() - worst) / ((best - worst) or 1.0)

    def _columns(self, groups: list[Group], strata: stats.Strata) -> Record:
        """The counts of one method's trials, its averages, and its comparison with the baseline."""
        trials, sizes = pd.concat(g.trials for g in groups), [len(scores) for scores in strata]
        row: Record = {"trials": len(trials)}
        row |= {name: int(sum(trials.status == name)) for name in ("done", "failed", "pending")}
        row["diverged"], ended = int(trials.diverged.sum()), row["done"] + row["failed"]
        row["divergence_rate"] = row["diverged"] / ended if ended else np.nan
        row["too_few"] = min(sizes) < stats.ENOUGH_RUNS
        row["iqm"], row["iqm_low"], row["iqm_high"] = stats.estimate_iqm(strata)
        row["interval"] = stats.interval_kind(sizes)
        row["mean"] = float(np.mean([x.mean() for x in strata])) if all(sizes) else np.nan
        row["median"] = stats.median(strata) if all(sizes) else np.nan
        if self.baseline is not None:
            others = [self._baseline_for(group) for group in groups]
            theirs = [other.standings() if other else np.empty(0) for other in others]
            chance = stats.estimate_improvement([group.standings() for group in groups], theirs)
            row["baseline"] = others[0].method if others[0] else None
            row["improvement"], row["improvement_low"], row["improvement_high"] = chance
        return row

    def _baseline_for(self, group: Group) -> Group | None:
        """The one group of the baseline to compare with, in the same environment.

        Where the baseline is a variant, it is the one that agrees on the grid keys that both read.
        """

        def is_match(other: Group) -> bool:
            agrees = all(other.settings.get(key, x) == x for key, x in group.settings.items())
            return other.method == self.baseline or (other.variant == self.baseline and agrees)

        matches = [other for other in self.groups if other.env == group.env and is_match(other)]
        return matches[0] if len(matches) == 1 and matches[0] is not group else None

    def _time_to(self, group: Group, threshold: float) -> Record:
        """A trial that never got there counts as the slowest, so a median needs most to arrive."""
        ended = group.trials[group.trials.status != "pending"]
        times = [self.measure.time_to(metrics, threshold) for metrics in ended.metrics]
        return {
            "reached": sum(steps < np.inf for steps, _ in times),
            "steps_to_threshold": _median(steps for steps, _ in times),
            "seconds_to_threshold": _median(seconds for _, seconds in times),
        }


def _median(values: Iterable[float]) -> float:
    median = float(pd.Series(list(values), dtype=float).median())
    return median if np.isfinite(median) else np.nan
