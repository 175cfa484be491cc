"""Meta-RL (RL²): to the agent, several episodes of one task are one, with a flag at each end."""

import random
import zlib
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Dict, Discrete

from gtrxl.envs import spaces
from gtrxl.envs.foreign import checked_reset, checked_step
from gtrxl.envs.jax_env import JaxEnv, TimeStep, checked
from gtrxl.envs.recorded import RowCount, count_inside
from gtrxl.errors import UsageError

FLAG = "new_episode"  # in the observation: 1 where an episode of the same task has just ended


def return_keys(count: int) -> list[str]:
    """The keys in `info` of each episode's return."""
    return [f"return_episode_{i + 1}" for i in range(count)]


def _flagged_space(space: gymnasium.Space[Any]) -> Dict:
    parts = space.spaces if isinstance(space, Dict) else {"observation": space}
    if FLAG in parts:
        raise UsageError(f"env.episodes_per_task adds {FLAG!r}, which the observation already has")
    return Dict([*parts.items(), (FLAG, Discrete(2))])


def _flagged(space: gymnasium.Space[Any], obs: Any, flag: Any) -> dict[str, Any]:
    nested = isinstance(space, Dict) and isinstance(obs, Mapping)
    return {**(obs if nested else {"observation": obs}), FLAG: flag}


class GymEpisodes(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A task is what a reset draws from one seed. The steps draw afresh in every episode.

    It seeds the global generators too, so use it in a `Sandbox`.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], count: int):
        if not isinstance(env, gymnasium.Env) or isinstance(env, gymnasium.vector.VectorEnv):
            raise UsageError(
                "env.episodes_per_task needs single environments, not a vector or game"
            )
        counter = count_inside(env, by_task=True)
        super().__init__(env if counter else RowCount(env, by_task=True))
        self.counter: Any = counter or self.env
        self.observation_space, self.count = _flagged_space(env.observation_space), count
        self.tasks = np.random.default_rng()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is not None:
            self.tasks = np.random.default_rng(seed)
        self.counter.finish()
        self.task, self.returns = int(self.tasks.integers(2**31)), list[float]()
        return self._begin()

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        obs, reward, terminated, truncated, info = checked_step(self.env, action)
        if terminated or truncated:
            self.returns.append(self.counter.total - sum(self.returns))
            if len(self.returns) < self.count:
                obs, first_info = self._begin()
                return obs, reward, False, False, {**info, **first_info}
            info = {**info, **dict(zip(return_keys(self.count), self.returns, strict=True))}
        return _flagged(self.env.observation_space, obs, 0), reward, terminated, truncated, info

    def _begin(self) -> tuple[Any, Any]:
        self._seed(self.task)
        obs, info = checked_reset(self.env, seed=self.task)
        self._seed(int(self.tasks.integers(2**31)))
        return _flagged(self.env.observation_space, obs, int(bool(self.returns))), info

    def _seed(self, seed: int) -> None:
        """Seeds every generator in place, so that whatever shares one follows."""
        np.random.seed(seed)
        random.seed(seed)
        for path, generator in _generators(self.env, ""):
            own = zlib.crc32(path.encode(), seed)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                generator.seed(own)


def _generators(owner: Any, path: str, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """The random generators that an object holds, itself or through a few others."""
    if isinstance(owner, np.random.Generator | np.random.RandomState | random.Random):
        yield path, owner
    elif depth and not isinstance(owner, (*spaces.SCALAR, type, ModuleType)):
        parts = dict(enumerate(owner[:16])) if isinstance(owner, list | tuple) else owner
        parts = parts if isinstance(parts, dict) else getattr(owner, "__dict__", {})
        for key, part in islice(parts.items(), 256):
            wrapped = key == "env" and isinstance(owner, gymnasium.Wrapper)  # costs no depth
            yield from _generators(part, f"{path}/{key}", depth if wrapped else depth - 1)


class _Task(NamedTuple):
    inner: Any
    starts: Any  # the state, observation and info to begin from: of every episode, or one for all
    episode: Any
    returns: Any


class JaxEpisodes:
    """A task is a reset's key, unless `env.restart(key, state)` draws another start of it."""

    def __init__(self, env: JaxEnv, count: int):
        self.env, self.count, self.action_space = env, count, env.action_space
        self.observation_space = _flagged_space(env.observation_space)

    def reset(self, key: Any) -> tuple[_Task, TimeStep]:
        import jax
        import jax.numpy as jnp

        key, later = jax.random.split(key)
        state, first = checked("reset", self.env.reset(key))

        def start(key: Any) -> Any:
            restart = getattr(self.env, "restart", lambda *_: (state, first))
            begun, step = checked("restart", restart(key, state))
            return begun, step.obs, {k: x for k, x in step.info.items() if not isinstance(x, str)}

        many = self.count - 1 if hasattr(self.env, "restart") else 1
        starts = jax.vmap(start)(jax.random.split(later, many))
        task = _Task(state, starts, jnp.int32(0), jnp.zeros(self.count, jnp.float32))
        return task, TimeStep(_flagged(self.env.observation_space, first.obs, 0), info=first.info)

    def step(self, key: Any, task: _Task, action: Any) -> tuple[_Task, TimeStep]:
        import jax
        import jax.numpy as jnp

        state, step = checked("step", self.env.step(key, task.inner, action))
        returns = task.returns.at[task.episode].add(jnp.float32(step.reward))
        again = jnp.logical_or(step.terminated, step.truncated) & (task.episode < self.count - 1)
        start = jax.tree.map(lambda x: x[jnp.minimum(task.episode, len(x) - 1)], task.starts)
        shared = [key for key in start[2] if key in step.info]  # such as the action mask
        state, obs, info = jax.tree.map(
            lambda a, b: jnp.where(again, a, b),
            (*start[:2], {key: start[2][key] for key in shared}),
            (state, step.obs, {key: step.info[key] for key in shared}),
        )
        return _Task(state, task.starts, task.episode + again, returns), TimeStep(
            _flagged(self.env.observation_space, obs, jnp.int32(again)),
            step.reward,
            jnp.logical_and(step.terminated, ~again),
            jnp.logical_and(step.truncated, ~again),
            {**step.info, **info, **dict(zip(return_keys(self.count), returns, strict=True))},
        )
