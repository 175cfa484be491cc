"""XLand-MiniGrid, and its ports of MiniGrid."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import xminigrid
from gymnasium.spaces import Discrete, MultiDiscrete
from xminigrid.core.constants import NUM_COLORS, NUM_TILES

from gtrxl.envs.jax_env import TimeStep
from gtrxl.envs.suites import share_out
from gtrxl.errors import UsageError

names = xminigrid.registered_environments


def make(name: str, /, **kwargs: Any) -> "MiniGrid":
    return (XLand if name.startswith("XLand") else MiniGrid)(name, **kwargs)


class MiniGrid:
    """The state is the suite's time step. Each cell is seen as two symbols: tile and colour."""

    def __init__(self, name: str, /, **kwargs: Any):
        (changes,) = share_out(kwargs, vars(xminigrid.make(name)[1]))
        made: Any = xminigrid.make(name, **changes)
        self.env, self.params = made
        shape = self.env.observation_shape(self.params)
        self.observation_space = MultiDiscrete(np.full(shape, [NUM_TILES, NUM_COLORS]), np.uint8)
        self.action_space: Any = Discrete(self.env.num_actions(self.params))

    def reset(self, key: Any) -> tuple[Any, TimeStep]:
        first = self.env.reset(self.params, key)
        return first, TimeStep(first.observation)

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, TimeStep]:
        step = self.env.step(self.params, state, action)
        terminated, info = step.discount == 0, {"success": step.reward > 0}
        truncated = step.last() & ~terminated
        return step, TimeStep(step.observation, step.reward, terminated, truncated, info)


class XLand(MiniGrid):
    """A task is a ruleset of `benchmark`, from between the fractions `rulesets` of its list."""

    def __init__(
        self,
        name: str,
        /,
        benchmark: str | None = None,
        rulesets: Sequence[float] = (0, 1),
        **kwargs: Any,
    ):
        super().__init__(name, **kwargs)
        if benchmark not in (known := xminigrid.registered_benchmarks()):
            raise UsageError(
                f"{name} takes its goals from a benchmark, so env.kwargs.benchmark must be one of "
                f"{', '.join(known)}"
            )
        found = xminigrid.load_benchmark(str(benchmark))
        self.tasks = xminigrid.types.RuleSet(found.goals, found.rules, found.init_tiles)
        self.first, self.last = (round(share * len(self.tasks.goal)) for share in rulesets)
        if not 0 <= self.first < self.last <= len(self.tasks.goal):
            raise ValueError("rulesets must be two rising fractions with a ruleset between them")

    def reset(self, key: Any) -> tuple[Any, TimeStep]:
        task = jax.random.randint(jax.random.fold_in(key, 2**20), (), self.first, self.last)
        return self.restart(key, (task, None))

    def restart(self, key: Any, state: Any) -> tuple[Any, TimeStep]:
        ruleset = jax.tree.map(lambda x: jax.numpy.asarray(x)[state[0]], self.tasks)
        first = self.env.reset(self.params.replace(ruleset=ruleset), key)
        return (state[0], first), TimeStep(first.observation)

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, TimeStep]:
        inner, step = super().step(key, state[1], action)
        return (state[0], inner), step
