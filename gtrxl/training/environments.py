"""The environments of a run: of each task, at each stage, for training and for evaluation."""

import math
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from gtrxl.agents.model import Model
from gtrxl.agents.rollout import Actor, Columns, play
from gtrxl.compiled import RUN_ONCE, SharedJit
from gtrxl.config.environment import EvalEnvConfig
from gtrxl.config.schema import Config
from gtrxl.data.views import Views
from gtrxl.envs import Spec
from gtrxl.envs.factory import EnvFactory, EnvLike, open_as
from gtrxl.envs.mixture import Mixture, owners, share_out
from gtrxl.envs.vector import VectorEnv
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.storage.metrics import STAGE

Factories = dict[str, EnvFactory]  # by the name of the task, which a lone one lacks


def block_of(config: Config) -> list[int]:
    """The rows of each task in the smallest block that repeats through the batch."""
    mix, size = config.env.mix, config.rollout.num_envs
    if len(mix) > size:
        raise UsageError(f"env.mix has {len(mix)} tasks, but rollout.num_envs is only {size}")
    counts = share_out([mix[name].share for name in sorted(mix)] or [1], size)
    return [count // math.gcd(*counts) for count in counts]


class Environments:
    """A trainer's source of rollouts. All are checked at once. `env` stands for `env.id`."""

    def __init__(self, config: Config, env: EnvLike | None):
        self.config, self.block, self._opened = config, block_of(config), list[Any]()
        curriculum, tasks = config.env.curriculum, partial(config.env.tasks, env)
        if env is not None and all(task[0] is not env for task in tasks().values()):
            raise UsageError("env= is passed, but each task of env.mix has an id of its own")
        if len({*map(repr, curriculum.values)}) > 1 and all(
            tasks(stage) == tasks() for stage in range(len(curriculum.values))
        ):
            raise UsageError(f"env.curriculum moves {curriculum.argument} in no task of env.mix")
        self.stages = [
            self._open("env", tasks(stage), stage if curriculum.values else None)
            for stage in range(len(curriculum.values) or 1)
        ]
        self.scores = {name: factory.scores for name, factory in self.stages[0].items()}
        self.stage, first = 0, self.stages[0].values()
        self.pure = all(factory.jax_env is not None for factory in first)
        for factory, count in zip(first, self._counts(config.rollout.num_envs), strict=True):
            factory.require(count // jax.process_count(), config.env.async_workers)
        if not config.eval.every and config.eval.env != EvalEnvConfig():
            raise UsageError("eval.env is set, but eval.every is 0, so nothing would be evaluated")
        self.evaluation = self._open("eval.env", config.eval.env.tasks(config.env, env))

    @property
    def spec(self) -> Spec:
        return self._opened[0][1].spec

    def rows(self, size: int) -> dict[str, np.ndarray]:
        """Of each task of a mixture, in a batch of this size."""
        names = enumerate(sorted(self.config.env.mix))
        return {name: np.flatnonzero(owners(self.block, size) == i) for i, name in names}

    def check(self, views: Views) -> None:
        """Refuse views that this cannot serve."""

    def enter(self, stage: int) -> None:
        self.stage = stage
        if "_vector" in vars(self):
            vars(self).pop("_vector").close()

    def reset(self, seeds: Any) -> tuple[Any, Any]:
        return (
            SharedJit(self._vector.reset, options=RUN_ONCE)(seeds)
            if self.pure
            else self._vector.reset(np.asarray(seeds))
        )

    def play(
        self, model: Model, variables: PyTree, actor: Actor, **how: Any
    ) -> tuple[Actor, Columns]:
        return play(model, variables, actor, self._vector, self.config.rollout.num_steps, **how)

    def logged(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """An update's metrics, as they are to be reported."""
        return metrics | (
            {STAGE: np.int32(self.stage)} if self.config.env.curriculum.values else {}
        )

    @cached_property
    def _vector(self) -> VectorEnv:
        parts, config = [], self.config
        size = config.rollout.num_envs // (1 if self.pure else jax.process_count())
        with ExitStack() as stack:
            each = zip(self.stages[self.stage].values(), self._counts(size), strict=True)
            for i, (factory, count) in enumerate(each):
                parts.append(factory.vector(count, config.env.async_workers, config.seed + i))
                stack.callback(parts[-1].close)
            stack.pop_all()
        return parts[0] if len(parts) == 1 else Mixture(parts, self.block)

    def close(self) -> None:
        self.enter(self.stage)
        for _, factory in self._opened:
            factory.close()

    def _counts(self, size: int) -> list[int]:
        return [count * size // sum(self.block) for count in self.block]

    def _open(self, section: str, tasks: dict[str, Any], stage: int | None = None) -> Factories:
        factories = {}
        for name, task in tasks.items():
            where = [f"{section}.mix.{name}" if name else section] * bool(name or section != "env")
            where += [] if stage is None else [f"stage {stage} of env.curriculum"]
            try:
                factories[name] = self._open_one(task, trains=section == "env")
            except UsageError as error:
                if where:
                    raise UsageError(f"{', '.join(where)}: {error}") from error
                raise
        return factories

    def _open_one(self, task: tuple[Any, dict[str, Any]], trains: bool) -> EnvFactory:
        if task[0] is None:
            raise UsageError("there is no environment: set env.id, or pass env=")
        if found := next((factory for known, factory in self._opened if known == task), None):
            return found
        self._opened.append((task, factory := open_as(self.config.env, *task)))
        self.spec.require(factory.spec)
        if trains:
            factory.require_privileged(self.config.env.privileged)
            factory.spec.require(self.spec)
            if (theirs := factory.spec.privileged_space) != (ours := self.spec.privileged_space):
                raise UsageError(f"its privileged state is {theirs}, but another task's is {ours}")
        return factory
