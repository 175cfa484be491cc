"""Play whole episodes with weights that do not change."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from gtrxl.agents.model import Model
from gtrxl.agents.rollout import Actor, Columns, faults, play, split_info
from gtrxl.compiled import SharedJit
from gtrxl.data.views import INFO
from gtrxl.envs.factory import EnvFactory
from gtrxl.envs.spec import raise_faults
from gtrxl.envs.vector import VectorEnv
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.storage.metrics import Row, mean_where

MAX_STEPS = 100_000
SCAN_STEPS = 16  # of a JAX environment, between looks at whether every episode has ended

Episode = tuple[float, int, dict[str, float] | None]  # its return, length and info; None if cut off


@dataclass(frozen=True, repr=False)
class Evaluation:
    """One entry for each episode."""

    returns: np.ndarray
    lengths: np.ndarray
    info: dict[str, np.ndarray]  # the numbers in each episode's last info
    scores: dict[str, float] = field(default_factory=dict)  # of all the episodes together
    cut_off: int = 0  # how many were stopped at max_steps, and count with what they had by then

    def __repr__(self) -> str:
        means = {key: mean_where(x) for key, x in self.info.items()} | self.scores
        extras = "".join(f", {key} {x:.3g}" for key, x in means.items())
        return (
            f"mean return {self.returns.mean():.4g} (deviation {self.returns.std():.3g}), "
            f"mean length {self.lengths.mean():.4g}{extras} over {len(self.returns)} episodes"
            + (f", of which {self.cut_off} were cut off" if self.cut_off else "")
        )


def as_row(result: Evaluation) -> Row:
    """Its means. A key of `info` that could be taken for one of ours goes under eval/info/."""
    ours = {"episodic_return": result.returns, "episodic_length": result.lengths}
    theirs = {
        f"info/{key}" if key in ours or key.startswith("info/") else key: values
        for key, values in result.info.items()
    }
    means = {key: float(mean_where(values)) for key, values in (ours | theirs).items()}
    scores = {key: x for key, x in result.scores.items() if key not in ours}
    return {f"eval/{key}": x for key, x in (means | scores).items()}


def as_rows(results: Mapping[str, Evaluation]) -> Row:
    """The means of each task, under its name, and the mean over tasks of what all have."""
    rows = {name: as_row(result) for name, result in results.items()}
    shared = [key for key in next(iter(rows.values())) if all(key in row for row in rows.values())]
    means = {key: float(np.mean([row[key] for row in rows.values()])) for key in shared}
    return means | {
        f"{key}/{name}": x for name, row in rows.items() if name for key, x in row.items()
    }


class Player:
    """A batch of environments to play in. Close it when done.

    It opens no more of gymnasium's environments than `most`, which is what training had.
    """

    def __init__(self, factory: EnvFactory, num_episodes: int, most: int, workers: bool):
        if num_episodes < 1:
            raise UsageError(f"num_episodes is {num_episodes}, expected at least 1")
        self.num_episodes, self.spec, self.scores = num_episodes, factory.spec, factory.scores
        self.pure = factory.jax_env is not None
        rows = factory.size or min(num_episodes, 128 if self.pure else min(most, 16))
        self.rows = rows + -rows % factory.agents  # of whole games
        self.env = replace(factory, use="evaluation").vector(self.rows, workers)
        self._reset = SharedJit(self.env.reset) if self.pure else self.env.reset
        self._scans: dict[Any, SharedJit] = {}

    def first_episodes(
        self, model: Model, variables: PyTree, seed: int, wave: int, max_steps: int, **how: Any
    ) -> Iterator[tuple[Columns, np.ndarray, np.ndarray]]:
        """Steps from a reset on; which are in their row's first episode; and which end it.

        If one episode is asked for, only the first row that is in play counts. `how` is for
        `Model.act`. Unless it has `extras`, the large columns are left out.
        """
        if seed < 0 or max_steps < 1:
            raise UsageError(
                f"seed is {seed} and max_steps is {max_steps}: expected at least 0, and at least 1"
            )
        numbers = np.random.SeedSequence(seed, spawn_key=[wave]).generate_state(2 + self.rows)
        history = model.jit(Model.blank_history, batch_size=self.rows)()
        carry = model.jit(Model.begin)(variables, history, numbers[:2])
        env_state, observation = self._reset(numbers[2:])
        actor = Actor(env_state, observation, carry)
        going, taken = np.ones((self.rows, 1), bool), 0
        while going.any() and taken < max_steps:
            actor, steps = self._advance(model, variables, actor, how)
            recorded, truncated = steps["recorded"], steps["truncated"]
            ended = recorded.ended if recorded else steps["terminated"] | truncated
            idle = np.zeros_like(ended) if steps["idle"] is None else steps["idle"]
            ended = np.where(idle, truncated, ended)  # a game may end without this agent
            if self.num_episodes == 1 and not taken:
                going[:, 0] = np.arange(self.rows) == idle[:, 0].argmin()
            live = going & (ended.cumsum(axis=1) == ended) & ~idle
            live[:, max_steps - taken :] = False
            yield steps, live, live & ended
            going, taken = going & ~ended.any(axis=1, keepdims=True), taken + ended.shape[1]

    def episodes(
        self,
        agent: Any,
        names: Sequence[str],
        seed: int,
        deterministic: bool,
        max_steps: int,
        extras: tuple[str, ...] = (),
    ) -> Iterator[Columns]:
        """These columns [T, ...] of the episodes that `evaluate` plays, without end."""
        how: Any = {"deterministic": bool(deterministic), "extras": extras}
        for wave in count():
            played = self.first_episodes(agent.model, agent.variables, seed, wave, max_steps, **how)
            parts = [({name: x[name] for name in names}, live) for x, live, _ in played]
            steps, live = jax.tree.map(lambda *xs: np.concatenate(xs, axis=1), *parts)
            for row in np.flatnonzero(live.any(axis=1)):
                yield jax.tree.map(itemgetter((row, live[row])), steps)

    def evaluate(
        self, model: Model, variables: PyTree, seed: int, deterministic: bool, max_steps: int
    ) -> Evaluation:
        """In waves of one episode for each row, so that short episodes are not favoured."""
        episodes: list[Episode] = []
        waves = count()
        while len(episodes) < self.num_episodes:
            how = {"deterministic": bool(deterministic)}
            steps = self.first_episodes(model, variables, seed, next(waves), max_steps, **how)
            episodes += _episodes(steps, self.rows)
        returns, lengths, infos = zip(*episodes[: self.num_episodes], strict=True)
        if cut_off := infos.count(None):
            warnings.warn(
                f"{cut_off} of {len(infos)} episodes were cut off at {max_steps:,} steps, and "
                "count with their returns so far",
                stacklevel=3,
            )
        names = dict.fromkeys(name for each in infos for name in each or ())
        info = {name: np.array([(x or {}).get(name, np.nan) for x in infos]) for name in names}
        means = {name: mean_where(values) for name, values in info.items()}
        scores = {name: float(x) for name, x in self.scores(means).items()} if means else {}
        return Evaluation(np.array(returns), np.array(lengths), info, scores, cut_off)

    def close(self) -> None:
        self.env.close()

    def _advance(
        self, model: Model, variables: PyTree, actor: Actor, how: dict[str, Any]
    ) -> tuple[Actor, Columns]:
        if not self.pure:
            return play(model, variables, actor, self.env, 1, **how)
        if (key := (model, *how.items())) not in self._scans:
            self._scans[key] = SharedJit(partial(_scan, model, env=self.env, how=how))
        actor, *results = self._scans[key](variables, actor)
        steps, found = jax.device_get(results)
        raise_faults(found)
        return actor, steps


def _episodes(played: Iterator[tuple[Columns, Any, Any]], rows: int) -> list[Episode]:
    """The first episode of each row that played one. The environment's own count wins."""
    returns, lengths, infos = np.zeros(rows), np.zeros(rows, int), dict[Any, dict[str, float]]()
    for steps, live, ends in played:
        returns += steps["reward"].sum(axis=1, where=live, dtype=float)
        lengths += live.sum(axis=1)
        if recorded := steps["recorded"]:  # on the host, and so of one step
            known = live & (recorded.length > 0)
            returns[known[:, 0]] = recorded.total[known]
            lengths[known[:, 0]] = recorded.length[known]
        info = split_info(steps)
        for row, t in zip(*np.nonzero(ends), strict=True):
            infos[row] = {name.removeprefix(INFO): float(x[row, t]) for name, x in info.items()}
    return [(returns[row], lengths[row], infos.get(row)) for row in np.flatnonzero(lengths)]


def _scan(
    model: Model, variables: PyTree, actor: Actor, env: VectorEnv, how: dict[str, Any]
) -> tuple[Actor, Columns, dict[str, Any]]:
    actor, steps = play(model, variables, actor, env, SCAN_STEPS, **how)
    left_out = () if "extras" in how else ("obs", "next_obs", "policy", "record")
    return actor, steps | dict.fromkeys(left_out), faults(env.spec, steps)
