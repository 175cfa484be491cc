"""The laws of an environment, checked on episodes of random actions."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.spaces import Box

from gtrxl.config.environment import EnvConfig
from gtrxl.envs import JaxEnv, Spec, TimeStep, masks, spaces
from gtrxl.envs.factory import EnvLike, open_as
from gtrxl.envs.foreign import checked_reset, checked_step, is_game
from gtrxl.envs.jax_env import checked
from gtrxl.envs.sandbox import Sandbox
from gtrxl.envs.spec import raise_faults
from gtrxl.errors import UsageError


def check_env(
    env: EnvLike | gymnasium.Env[Any, Any],
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    action_mask_key: str | None = masks.DEFAULT_KEY,
    num_steps: int = 300,
    seed: int = 0,
) -> None:
    """Raise an `AssertionError` that names the first law that `env` breaks, and where.

    - Interface: `reset` and `step` take and return what they should, and the spaces are supported.
    - Observations: each has its space's shape, is finite and lies within the bounds.
    - Rewards: each is one finite number.
    - Ends: `terminated` and `truncated` are one flag each, and a `JaxEnv` does not reset itself.
    - Masks: there is one at every step or at none, and it allows an option of every choice.
    - State: a `JaxEnv`'s has the same structure, shapes and kinds of number at every step.
    - Seeds: the same seed and actions give the same episodes, whatever was played before.

    Args:
        env: a `gymnasium.Env` or a `JaxEnv`, or an id or a function that makes one.
        num_steps: how many are played, twice. The actions obey the masks.
    """
    if num_steps < 1:
        raise ValueError(f"num_steps is {num_steps}, expected at least 1")
    source = (lambda: env) if isinstance(env, gymnasium.Env) else env
    with ExitStack() as stack:
        with _law("interface", "at the first reset"):
            factory = open_as(EnvConfig(action_mask_key=action_mask_key), source, env_kwargs or {})
        stack.enter_context(closing(factory))
        if factory.jax_env is None:
            single = stack.enter_context(closing(factory.lease())).env
            if factory.batched or is_game(single):
                raise UsageError("check_env takes a single environment, not a vector or a game")
        plays = []
        for attempt in range(2):
            with Sandbox(attempt):
                player = _Jax(factory.jax_env) if factory.jax_env else _Gymnasium(single)
                plays.append(list(_play(player, factory.spec, num_steps, seed)))
    for (where, first), (_, second) in zip(*plays, strict=False):
        for name in first:
            if not jax.tree.all(jax.tree.map(np.array_equal, first[name], second[name])):
                raise _broken(
                    "seeds",
                    where,
                    f"{name} was {first[name]!r:.200} and, with the same seed and actions, "
                    f"then {second[name]!r:.200}. {player.on_seeds}",
                )


def _broken(law: str, where: str, what: str) -> AssertionError:
    return AssertionError(f"the environment breaks the {law} law {where}: {what}")


@contextmanager
def _law(name: str, where: str) -> Iterator[None]:
    try:
        yield
    except (UsageError, jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise _broken(name, where, str(error)) from error


class _Gymnasium:
    on_seeds = (
        "Call super().reset(seed=seed), draw only from self.np_random, and let reset clear all "
        "state. A wrapper with running statistics does not: check the environment inside it"
    )

    def __init__(self, env: gymnasium.Env[Any, Any]):
        self.env = env

    def reset(self, seed: int | None) -> TimeStep:
        obs, info = checked_reset(self.env, seed=seed)
        return TimeStep(obs, info=masks.with_method(self.env, info))

    def step(self, action: Any, where: str) -> TimeStep:
        *result, info = checked_step(self.env, action)
        return TimeStep(*result)._replace(info=masks.with_method(self.env, info))


class _Jax:
    on_seeds = "Draw only from the key, and keep all that changes in the state"

    def __init__(self, env: JaxEnv):
        self._reset = jax.jit(lambda key: checked("reset", env.reset(key)))
        self._step = jax.jit(lambda *args: checked("step", env.step(*args)))

    def reset(self, seed: int | None) -> TimeStep:
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.state, step = self._reset(self._key())
        self.length, self.clocks = 0, self._counters()
        self.starts = dict(self.clocks)
        return jax.device_get(step)

    def step(self, action: Any, where: str) -> TimeStep:
        before, (self.state, step) = self.state, self._step(self._key(), self.state, action)
        old, new = _layout(before), _layout(self.state)
        for name in old | new:
            if (was := old.get(name, "absent")) != (became := new.get(name, "absent")):
                raise _broken("state", where, f"state{name} went from {was} to {became}")
        step, now, self.length = jax.device_get(step), self._counters(), self.length + 1
        if self.length > 2 and (np.any(step.terminated) or np.any(step.truncated)):
            for name in self.clocks:
                if now[name] == self.starts[name]:
                    raise _broken(
                        "ends",
                        where,
                        f"the episode ended and state{name} went back to its start. step must "
                        "return the final observation, and leave the reset to the library",
                    )
        self.clocks = {k: now[k] for k, count in self.clocks.items() if now[k] == count + 1}
        return step

    def _key(self) -> np.ndarray:
        return self.rng.integers(2**32, size=2, dtype=np.uint32)

    def _counters(self) -> dict[str, int]:
        """The state's single integers. Those that rise by one at every step are its clocks."""
        parts = ((jax.tree_util.keystr(p), x) for p, x in jax.tree.leaves_with_path(self.state))
        return {name: int(x) for name, x in parts if not x.ndim and _kind(x) == "integer"}


def _kind(x: Any) -> str:
    kinds = {"integer": np.integer, "float": np.floating}
    return next((k for k, t in kinds.items() if jax.dtypes.issubdtype(x.dtype, t)), str(x.dtype))


def _layout(state: Any) -> dict[str, str]:
    parts = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path): f"{_kind(x)}{list(x.shape)}" for path, x in parts}


def _play(
    player: _Gymnasium | _Jax, spec: Spec, num_steps: int, seed: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where each reset and step was, and what it gave."""
    rng, episode, t, ended, mask = np.random.default_rng(seed), 0, 0, True, None
    while num_steps:
        if ended:
            episode, t, where = episode + 1, 0, f"at the reset of episode {episode + 1}"
            with _law("interface", where):
                step = player.reset(seed if episode == 1 else None)
        else:
            num_steps, t, where = num_steps - 1, t + 1, f"at step {t + 1} of episode {episode}"
            with _law("interface", where):
                step = player.step(_action(spec, mask, rng), where)
        with _law("observations", where):
            obs = _observation(spec, step.obs)
        with _law("rewards", where):
            if not np.isfinite(reward := spaces.one("the reward", step.reward)):
                raise UsageError(f"the reward is {reward}")
        with _law("ends", where):
            ends = {name: _flag(name, getattr(step, name)) for name in ("terminated", "truncated")}
        if not (ended := t > 0 and any(ends.values())):
            with _law("masks", where):
                mask = spec.find_mask(obs, step.info)
                raise_faults(spec.faults(obs, mask=mask))
        yield where, {"the observation": obs, "the reward": reward, **ends, "the mask": mask}


def _observation(spec: Spec, raw: Any) -> Any:
    obs = spaces.conform(spec.raw_observation_space, raw)
    raise_faults(spec.faults(obs))
    for path, leaf, x in spaces.leaves(spec.observation_space, obs, "the observation"):
        if isinstance(leaf, Box):
            low, high = (spaces.saturated(bound, x.dtype) for bound in (leaf.low, leaf.high))
            if (outside := (x < low) | (x > high)).any():
                raise UsageError(f"{path} holds {x[outside][0]}, which lies outside {leaf}")
    return obs


def _flag(name: str, value: Any) -> bool:
    if (flag := spaces.one(name, value)) not in (0, 1):
        raise UsageError(f"{name} is {flag}, neither true nor false")
    return bool(flag)


def _action(spec: Spec, mask: Any, rng: np.random.Generator) -> Any:
    allowed = np.ones(sum(spec.choices), bool) if mask is None else mask
    parts = np.split(allowed, np.cumsum(spec.choices, dtype=int))[:-1]
    discrete = np.array([[rng.choice(np.flatnonzero(part)) for part in parts]], np.int32)
    action = spec.to_env(discrete, rng.uniform(-1, 1, (1, spec.continuous)), np)
    return spaces.unstack(spec.action_space, spec.on_host(action), 1)[0]
