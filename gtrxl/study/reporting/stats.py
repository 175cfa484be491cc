"""Robust scores and their bootstrap intervals.

Scores come in strata, one for each environment, with a run in each row. Runs are resampled
within their stratum, so every resample holds the same mix of environments.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_RUNS = 3  # in every stratum, for there to be an interval at all
ENOUGH_RUNS = 5  # with fewer, a row says "too few"
BOOTSTRAP_RUNS = 6  # with fewer, even their range holds the true median under 95% of the time
RESAMPLES = 4000

Strata = Sequence[np.ndarray]


class Estimate(NamedTuple):
    """A value and its interval, whose ends are NaN where there are too few runs."""

    value: float
    low: float
    high: float


UNKNOWN = Estimate(np.nan, np.nan, np.nan)


def iqm(strata: Strata) -> np.ndarray:
    """The interquartile mean over the last axis, in which every stratum weighs the same.

    What is cut off each end is the share of a quarter of the runs, rounded down.
    """
    counts = np.array([scores.shape[-1] for scores in strata])
    scores = np.concatenate(strata, -1)
    order = scores.argsort()
    weights = np.repeat(counts.mean() / counts, counts)[order]  # they average 1
    low, high, ends = counts.sum() // 4, counts.sum() - counts.sum() // 4, weights.cumsum(-1)
    kept = ends.clip(low, high) - (ends - weights).clip(low, high)
    return (np.take_along_axis(scores, order, -1) * kept).sum(-1) / kept.sum(-1)


def median(strata: Strata) -> float:
    """Of all the runs, with every stratum weighing the same."""
    scores = np.concatenate(strata)
    weights = np.concatenate([np.full(len(stratum), 1 / len(stratum)) for stratum in strata])
    either_side = [0.5 - 1e-9, 0.5 + 1e-9]  # an even split takes the mean of its two sides
    return float(np.quantile(scores, either_side, weights=weights, method="inverted_cdf").mean())


def estimate_iqm(strata: Strata) -> Estimate:
    """The interquartile mean. In one stratum of few runs, its interval is their range."""
    if not all(len(scores) for scores in strata):
        return UNKNOWN
    if interval_kind([len(scores) for scores in strata]) == "range":
        return Estimate(float(iqm(strata)), float(strata[0].min()), float(strata[0].max()))
    rng = np.random.default_rng(0)
    resampled = [rng.choice(scores, (RESAMPLES, len(scores))) for scores in strata]
    return _estimate(iqm(strata), iqm(resampled), strata)


def interval_kind(counts: Sequence[int]) -> str | None:
    """What to call the interval of strata with so many runs."""
    if min(counts) >= BOOTSTRAP_RUNS:
        return "95% bootstrap"
    if min(counts) >= MIN_RUNS:
        return "range" if len(counts) == 1 else "rough bootstrap"
    return None


def estimate_improvement(strata: Strata, baseline: Strata) -> Estimate:
    """The chance that a run beats one of the baseline's, averaged over strata. A tie is half."""
    if not all(len(scores) for scores in (*strata, *baseline)):
        return UNKNOWN
    rng = np.random.default_rng(0)

    def weights(count: int) -> np.ndarray:  # of each run in each resample
        return rng.multinomial(count, np.full(count, 1 / count), RESAMPLES) / count

    values, resampled = [], []
    for ours, theirs in zip(strata, baseline, strict=True):
        wins = (ours[:, None] > theirs[None, :]) + (ours[:, None] == theirs[None, :]) / 2
        values.append(wins.mean())
        resampled.append((weights(len(ours)) @ wins * weights(len(theirs))).sum(-1))
    return _estimate(np.mean(values), np.mean(resampled, 0), [*strata, *baseline])


def _estimate(value: np.ndarray | np.floating, resampled: np.ndarray, strata: Strata) -> Estimate:
    """A percentile interval, widened for small samples.

    The plain one is too narrow in two ways: resampling shrinks the variance by (n - 1) / n, and
    it takes that variance as known. Its quantiles move out by that factor and by Student's t.
    """
    from scipy.special import ndtr, stdtrit

    counts = [len(scores) for scores in strata]
    if (fewest := min(counts)) < MIN_RUNS:
        return Estimate(float(value), np.nan, np.nan)
    tail = ndtr(np.sqrt(fewest / (fewest - 1)) * stdtrit(sum(counts) - len(counts), 0.025))
    low, high = np.quantile(resampled, [tail, 1 - tail])
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))
