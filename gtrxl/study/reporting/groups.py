"""Each trial's score, and which trials a report takes together."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gtrxl.storage.metrics import RETURN, STAGE, is_over_episodes
from gtrxl.study.curves import Measure, last_step
from gtrxl.study.results import Results
from gtrxl.study.tables import Record

POINTS = 50  # on a learning curve


@dataclass
class Group:
    """The trials of one method in one environment. A method is a variant with its grid values."""

    env: str
    variant: str
    method: str
    trials: pd.DataFrame  # of `score_trials`
    measure: Measure

    @property
    def settings(self) -> dict[str, Any]:
        """The grid values that apply, the environment's aside."""
        return dict(self.trials.settings.iloc[0])

    def scores(self) -> np.ndarray:
        """One for each seed that has one; or for each random sample, as its seeds are related."""
        return self.trials.groupby("draw").score.mean().dropna().to_numpy()

    def diverged(self) -> np.ndarray:
        """Which of `scores` are of a trial that diverged."""
        return self.trials.dropna(subset="score").groupby("draw").diverged.any().to_numpy(bool)

    def standings(self) -> np.ndarray:
        """The scores as they rank: higher is better, and whatever diverged comes last."""
        draws = self.trials.groupby("draw")
        signed = self.measure.sign * draws.score.mean()
        return signed.mask(draws.diverged.any(), -np.inf).dropna().to_numpy()

    def curves(self, rivals: Sequence["Group"] = ()) -> tuple[np.ndarray, np.ndarray]:
        """Steps `[P]` and the metric there `[P, seeds or samples]`, where all have a value.

        If every trial diverged, the steps are those of the longest run among `rivals`.
        """
        trials = self.trials[self.trials.score.notna()]
        trials = trials[trials.diverged | trials.metrics.astype(bool)]
        runs = list(trials.metrics)
        if runs and trials.diverged.all():
            runs += [run for group in rivals for run in group.trials.metrics]
        if not any(runs):
            return np.empty(0), np.empty((0, 0))
        steps = max(runs, key=last_step)["global_step"]
        picked = np.ceil(np.linspace(0, len(steps), POINTS + 1)[1:]).astype(int) - 1
        edges, curves = steps[np.unique(picked)], []
        for _, trial in trials.iterrows():
            curve = self.measure.curve(trial.metrics, edges) if trial.metrics else np.nan
            after = trial.diverged & (edges > last_step(trial.metrics))
            curves.append(np.where(after, trial.score, curve))
        values = pd.DataFrame(curves, trials.draw, edges).dropna(axis=1).groupby("draw").mean()
        return values.columns.to_numpy(), values.to_numpy().T


def score_trials(results: Results, measure: Measure) -> pd.DataFrame:
    """A row for each trial. One that diverged has the worst score seen in its environment.

    Trials with the same `draw` count once together: they are the seeds of one random sample.
    """
    grid = results._manifest.grid_keys
    short = _short_names(
        [key for key in grid if not key.startswith(("env.id", "env.kwargs", "env.mix"))]
    )
    named = len({row["variant"] for row in results.rows}) > 1
    tasks = Counter(task for task, _ in {(row.get("task"), row["env"]) for row in results.rows})
    rows, logged = [], dict[str, None]()
    for index, (row, entry) in enumerate(zip(results.rows, results._manifest.trials, strict=True)):
        settings = {key: row[key] for key in short if row[key] is not None}
        words = [row["variant"]] if named or not settings else []
        method = ", ".join(words + [f"{short[key]}={value}" for key, value in settings.items()])
        env = row["env"]
        if task := row.get("task"):
            env = task if tasks[task] == 1 else f"{task}: {env}"
        if measure.metric.startswith("eval/") and entry.evaluation:
            env = f"{env}, {entry.evaluation}"
        logged |= dict.fromkeys(metrics := results._metrics(row["run"]))
        if STAGE in metrics and is_over_episodes(measure.metric):
            env = f"{env}, ending at stage {metrics[STAGE][-1]:.0f}"
        place = {"env": env, "method": method, "draw": row.get("sample", index)}
        values = {"settings": settings, "grid": {key: row[key] for key in grid}}
        rows.append(row | place | values | _score(row, metrics, measure))
    measure.require_among(logged)
    trials = pd.DataFrame(rows)
    lowest = (measure.sign * trials[["score", "worst"]]).min(axis=1).groupby(trials.env)
    trials["score"] = trials.score.mask(trials.diverged, measure.sign * lowest.transform("min"))
    return trials


def _score(row: Record, metrics: dict[str, np.ndarray], measure: Measure) -> Record:
    done = row["status"] == "done"
    if measure.metric not in metrics or (done and last_step(metrics) != row["steps"]):
        metrics = {}  # none, or cut short by damage
    needed = (
        "global_step",
        "time/elapsed",
        "charts/episod",
        "charts/running_",
        STAGE,
        measure.metric,
    )
    score = measure(metrics) if done else math.nan
    unended = not math.isnan(score) and score != measure(metrics, ended_only=True)
    if done and (measure.metric, measure.score, measure.window) == (RETURN, "final", None):
        score = row["final_return"]  # as recorded, and so safe from damage to the metrics
    metrics = {key: values for key, values in metrics.items() if key.startswith(needed)}
    worst = measure.worst(metrics)
    return {"score": score, "unended": unended, "worst": worst, "metrics": metrics}


def _short_names(keys: list[str]) -> dict[str, str]:
    """Each dotted key's last word, unless another shares it or it says too little."""
    ends = {key: key.rpartition(".")[2] for key in keys}
    counts = Counter([*ends.values(), "weight"])
    return {key: end if counts[end] == 1 else key for key, end in ends.items()}
