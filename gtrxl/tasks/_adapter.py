"""A built-in task as a Gymnasium environment."""

from copy import deepcopy
from functools import cached_property
from typing import Any

import gymnasium
import jax
import numpy as np

from gtrxl.compiled import SharedJit
from gtrxl.envs import JaxEnv, TimeStep


def _to_host(step: TimeStep) -> TimeStep:
    """Scalars become Python numbers, and arrays become NumPy arrays that the caller owns."""
    return jax.tree.map(lambda x: np.array(x) if x.ndim else x.item(), step)


class GymnasiumAdapter(gymnasium.Env[Any, Any]):
    """Holds the state of one `JaxEnv`. All randomness comes from `np_random`."""

    def __init__(self, task: JaxEnv) -> None:
        self.jax_env = task  # the trainer runs this in a scan, where no wrapper is in the way
        # Copies, since a space keeps the generator that it samples with.
        self.observation_space = deepcopy(task.observation_space)
        self.action_space = deepcopy(task.action_space)
        self._state: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if not isinstance(x, SharedJit)}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state, step = self._reset(self._next_seed())
        step = _to_host(step)
        return step.obs, dict(step.info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        self._state, step = self._step(self._next_seed(), self._state, self._check(action))
        obs, reward, terminated, truncated, info = _to_host(step)
        return obs, reward, terminated, truncated, dict(info)

    @cached_property
    def _reset(self) -> SharedJit:
        return SharedJit(lambda seed: self.jax_env.reset(jax.random.key(seed)))

    @cached_property
    def _step(self) -> SharedJit:
        return SharedJit(lambda seed, *args: self.jax_env.step(jax.random.key(seed), *args))

    def _next_seed(self) -> np.uint32:
        return self.np_random.integers(2**32, dtype=np.uint32)

    def _check(self, action: Any) -> np.ndarray:
        space, array = self.action_space, np.asarray(action)
        if isinstance(space, gymnasium.spaces.Box):  # The task clips to the bounds.
            valid = array.shape == space.shape and not np.isnan(array).any()
        else:
            valid = array in space
        if not valid:
            raise ValueError(f"action {action!r} is not in {space}")
        return array.astype(space.dtype)
