"""Scores part of the way through a run, and the median rule that stops a sample by them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gtrxl.config.schema import Config
from gtrxl.storage.metrics import Metrics
from gtrxl.study.curves import Measure, last_step

Scores = dict[float, float]  # by the share of its steps that a run had taken


def steps_at(config: Config, share: float) -> int:
    return math.ceil(share * config.num_updates) * config.batch_size


@dataclass(frozen=True)
class Pruning:
    """It is known before a sample starts, so a worker applies it without pausing the run."""

    measure: Measure
    medians: Scores  # of the finished samples at each share that is scored early, or NaN

    def scores(self, config: Config, runs: Sequence[Metrics]) -> Scores:
        """The mean over the runs, as far as all of them got, and until it fell behind."""
        scores: Scores = {}
        for share in (*self.medians, 1):
            steps = steps_at(config, share)
            if self.is_behind(scores) or any(last_step(run) < steps for run in runs):
                break
            so_far = [{k: x[run["global_step"] <= steps] for k, x in run.items()} for run in runs]
            scores[share] = float(np.mean([self.measure(run, share < 1) for run in so_far]))
        return scores

    def is_behind(self, scores: Scores) -> bool:
        """Whether even the best of them is worse than the median at the latest."""
        if (share := max(scores, default=1)) == 1 or math.isnan(scores[share]):
            return False
        best = np.nanmax([self.measure.sign * score for score in scores.values()])
        return bool(best < self.measure.sign * self.medians[share])
