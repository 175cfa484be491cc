"""Rows of metrics: one for each update."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

Row = dict[str, float]
Metrics = dict[str, np.ndarray]

RETURN, LENGTH = "charts/episodic_return", "charts/episodic_length"
STAGE, HELD_OUT = "charts/stage", "eval/held_out_loss"
_SO_FAR = {RETURN: "charts/running_return", LENGTH: "charts/running_length"}
_OVER_EPISODES = ("charts/episodic_", "charts/return_episode_", "info/")


def mean_where(values: Any, where: Any = True, xp: Any = np) -> Any:
    """The mean of the numbers that are known, NumPy's or JAX's; NaN if none is."""
    known = where & ~xp.isnan(values)
    return xp.where(known, values, 0).sum() / xp.where(known.any(), known.sum(), xp.nan)


def as_arrays(rows: Sequence[Mapping[str, Any]]) -> Metrics:
    """One array for each key, with NaN where a row has no value."""
    keys = dict.fromkeys(key for row in rows for key in row)
    arrays = {key: np.array([row.get(key) for row in rows], float) for key in keys}
    return arrays | {key: arrays[key].astype(int) for key in keys if key == "global_step"}


def is_over_episodes(key: str) -> bool:
    """Whether an update's value is a mean over the episodes that ended in it."""
    return key.startswith(_OVER_EPISODES)


def episodes_of(key: str, logged: Container[str]) -> str:
    """The key that counts the episodes behind `key`: those of its task, in a mixture."""
    own = f"charts/episodes/{key.rpartition('/')[2]}"
    return own if own in logged and key.count("/") > 1 else "charts/episodes"


def weighted(metrics: Metrics, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Each update's weight in a mean over updates, and its value times that weight.

    Each stage of a curriculum is another task, so only the episodes of the latest count.
    """
    known = np.isfinite(values := metrics[key])
    weights = np.where(known, metrics[episodes_of(key, metrics)] if is_over_episodes(key) else 1, 0)
    if STAGE in metrics and is_over_episodes(key):
        weights = weights * (metrics[STAGE] == metrics[STAGE][-1])
    return weights, weights * np.where(known, values, 0)


def window_means(metrics: Metrics, key: str, windows: np.ndarray) -> np.ndarray:
    """The mean in each window, or NaN. `windows` numbers each update's window, in rising order."""
    starts = np.unique(windows, return_index=True)[1]
    counts, sums = (np.add.reduceat(x, starts) for x in weighted(metrics, key))
    return sums / np.where(counts > 0, counts, np.nan)


def window_scores(metrics: Metrics, key: str, windows: np.ndarray) -> np.ndarray:
    """`window_means`, where a window without a value has that of the latest window with one.

    But an agent that has learned to survive ends no episode. So if the unfinished episodes are
    longer already than that window's, or if none ever ends, their return so far counts.
    """
    means = window_means(metrics, key, windows)
    latest = np.maximum.accumulate(np.where(np.isnan(means), 0, np.arange(len(means))))
    if _SO_FAR.get(key) not in metrics:
        return means[latest]
    ends = np.searchsorted(windows, np.unique(windows), side="right") - 1
    longer = metrics[_SO_FAR[LENGTH]][ends] > window_means(metrics, LENGTH, windows)[latest]
    surviving = np.isnan(means) & (longer | np.isnan(means).all())
    return np.where(surviving, metrics[_SO_FAR[key]][ends], means[latest])


def windows_from_end(steps: np.ndarray, length: int | None = None) -> np.ndarray:
    """Each update's window, if the last one ends with the run. By default there are ten."""
    left = steps[-1] - steps
    return -(left // length if length else 10 * left // steps[-1])


def final_return(metrics: Metrics, key: str = RETURN) -> float:
    """The score of the last tenth of the steps: the mean over the episodes that ended there."""
    if key not in metrics:
        return math.nan
    return float(window_scores(metrics, key, windows_from_end(metrics["global_step"]))[-1])
