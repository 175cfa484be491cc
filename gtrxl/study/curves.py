"""How a run is scored from its metrics: at its end, along its curve, and early for pruning."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import StrictBool

from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.metrics import (
    RETURN,
    Metrics,
    is_over_episodes,
    weighted,
    window_means,
    window_scores,
    windows_from_end,
)
from gtrxl.study.schema import Model, Size

RECENT_EPISODES = 20

Scores = dict[float, float]  # by the share of its steps that a run had taken


class Measure(Model):
    """How to score a run. A metric that is a mean over episodes is weighted by their number."""

    metric: str = RETURN
    score: Literal["final", "best"] = "final"
    window: Size | None = None  # steps; by default a tenth of the run
    minimize: StrictBool = False

    @property
    def sign(self) -> int:
        return -1 if self.minimize else 1

    @property
    def noun(self) -> str:
        return "return" if self.metric == RETURN else self.metric

    @property
    def title(self) -> str:
        return f"{self.score.capitalize()} {self.noun}"

    def require_among(self, logged: Collection[str]) -> None:
        if logged and self.metric not in logged:
            raise UsageError(f"no run has logged {self.metric!r}. They have {', '.join(logged)}")

    def __call__(self, metrics: Metrics, ended_only: bool = False) -> float:
        """The score of the last window, or of the best whole one. NaN if there is none.

        With `ended_only`, nothing stands in for a last window in which no episode ended.
        """
        if self.metric not in metrics:
            return np.nan
        steps = metrics["global_step"]
        if self.score == "final":
            windows = windows_from_end(steps, self.window)
        else:
            windows = (steps - 1) // self.window if self.window else (10 * steps - 1) // steps[-1]
        means = window_means(metrics, self.metric, windows)
        stands_in = is_over_episodes(self.metric) and not ended_only
        scores = window_scores(metrics, self.metric, windows) if stands_in else means
        if self.score == "final":
            return float(scores[-1])
        if self.window and steps[-1] % self.window:  # the last one is not whole
            means, scores = means[:-1], scores[:-1]
        scores = np.r_[means[:-1], scores[-1:]]
        return float(max(scores[~np.isnan(scores)], key=lambda x: self.sign * x, default=np.nan))

    def worst(self, metrics: Metrics) -> float:
        """The worst mean in any tenth of the run, which as a rule is the untrained agent's."""
        opposite = {"score": "best", "window": None, "minimize": not self.minimize}
        return self.model_copy(update=opposite)(metrics, ended_only=True)

    def curve(self, metrics: Metrics, edges: np.ndarray) -> np.ndarray:
        """The score between each edge and the one before. Outside the run, it is NaN."""
        steps = metrics["global_step"]
        windows = np.searchsorted(edges, steps)
        scores = np.r_[np.nan, window_scores(metrics, self.metric, windows)]
        latest = np.searchsorted(np.unique(windows), np.arange(len(edges)), side="right")
        return np.where(np.r_[0, edges[:-1]] < steps[-1], scores[latest], np.nan)

    def time_to(self, metrics: Metrics, threshold: float) -> tuple[float, float]:
        """The steps and seconds until the metric reached `threshold`, or infinities.

        So that one lucky episode does not count, a mean over episodes is taken over the fewest
        latest updates that hold `RECENT_EPISODES`. A survivor's rising return so far counts too.
        """
        if self.metric in metrics:
            weights, sums = (np.r_[0, x.cumsum()] for x in weighted(metrics, self.metric))
            least = RECENT_EPISODES if is_over_episodes(self.metric) else 1
            starts = np.searchsorted(weights, weights[1:] - least, side="right") - 1
            counts = np.where(starts >= 0, weights[1:] - weights[starts], np.nan)
            recent = self.sign * (sums[1:] - sums[starts]) / counts
            so_far = self.sign * window_scores(metrics, self.metric, metrics["global_step"])
            surviving = (np.diff(weights) == 0) & (np.diff(so_far, prepend=np.nan) > 0)
            margins = np.where(surviving, so_far, recent) - self.sign * threshold
            for first in np.flatnonzero(margins >= -1e-9 * abs(threshold)):
                return float(metrics["global_step"][first]), float(metrics["time/elapsed"][first])
        return np.inf, np.inf


@dataclass(frozen=True)
class Pruning:
    """The median rule. It is fixed before a sample starts, so a worker applies it on its own."""

    measure: Measure
    medians: Scores  # of the finished samples at each share that is scored early, or NaN

    def scores(self, config: Config, runs: Sequence[Metrics]) -> Scores:
        """The runs' mean score at each share that all have reached, until it falls behind."""
        scores: Scores = {}
        for share in (*self.medians, 1):
            steps = steps_at(config, share)
            if self.is_behind(scores) or any(last_step(run) < steps for run in runs):
                break
            so_far = [{k: x[run["global_step"] <= steps] for k, x in run.items()} for run in runs]
            scores[share] = float(np.mean([self.measure(run, share < 1) for run in so_far]))
        return scores

    def is_behind(self, scores: Scores) -> bool:
        """Whether even the best score so far is worse than the median at the latest share."""
        if (share := max(scores, default=1)) == 1 or math.isnan(scores[share]):
            return False
        best = np.nanmax([self.measure.sign * score for score in scores.values()])
        return bool(best < self.measure.sign * self.medians[share])


def steps_at(config: Config, share: float) -> int:
    return math.ceil(share * config.num_updates) * config.batch_size


def steps_per_second(metrics: Metrics) -> float:
    """The median over updates after the first, which leaves compilation out."""
    steps, seconds = np.diff(metrics["global_step"]), np.diff(metrics["time/elapsed"])
    timed = seconds > 0
    return float(np.median(steps[timed] / seconds[timed])) if timed.any() else np.nan


def last_step(metrics: Metrics) -> int:
    return int(metrics.get("global_step", [0])[-1])
