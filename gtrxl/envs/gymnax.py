"""gymnax environments as `JaxEnv`s. gymnax itself is not imported."""

import math
from functools import cache, cached_property
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Tuple

from gtrxl.envs import spaces
from gtrxl.envs.foreign import is_gymnax
from gtrxl.envs.jax_env import TimeStep
from gtrxl.errors import UsageError

UNBATCHED = (
    "A gymnax environment must not be batched already: pass it without the wrapper that does so, "
    "and set rollout.num_envs"
)


class Gymnax:
    """`Gymnax(*gymnax.make("CartPole-v1"))`.

    gymnax 1.x tells a truncation from a termination. Earlier versions cannot, so there every
    ending counts as a termination.
    """

    def __init__(self, env: Any, params: Any = None):
        import jax

        self.env, self.params = env, env.default_params if params is None else params
        try:
            first = jax.eval_shape(lambda: env.reset(jax.random.PRNGKey(0), self.params)[0])
        except (TypeError, ValueError) as error:
            raise UsageError(f"its reset fails on one key ({error!s:.200}). {UNBATCHED}") from error
        self.observation_space = to_gymnasium(env.observation_space(self.params), first)
        shape = self.observation_space.shape
        if shape and first.shape[1:] == shape and len(first) > 1:
            raise UsageError(f"its reset gives {len(first)} observations. {UNBATCHED}")
        self.action_space = to_gymnasium(env.action_space(self.params))

    def reset(self, key: Any) -> tuple[Any, TimeStep]:
        obs, state = self.env.reset(key, self.params)
        return state, TimeStep(_shaped(self.observation_space, obs))

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, TimeStep]:
        import jax
        import jax.numpy as jnp

        env = self.env if self._unresetting is None else self._unresetting
        obs, state, reward, *ends, info = env.step(key, state, action, self.params)
        terminated, truncated = ends if len(ends) == 2 else (ends[0], False)
        obs, info = _shaped(self.observation_space, obs), dict(info)
        final = _shaped(self.observation_space, info.pop("final_observation", obs))
        shapes = [jax.tree.map(jnp.shape, x) for x in (obs, final)]
        if self._unresetting is None and shapes[0] == shapes[1]:
            ended = jnp.logical_or(terminated, truncated)
            obs = jax.tree.map(lambda a, b: jnp.where(ended, a, b), final, obs)
        return state, TimeStep(obs, jnp.squeeze(reward), terminated, truncated, info)

    @cached_property
    def _unresetting(self) -> Any:
        return _without_autoreset(self.env)


def _without_autoreset(env: Any) -> Any:
    """A copy of a gymnax 1.x environment and its wrappers that does not reset; else None.

    A wrapper seldom changes `info["final_observation"]` as it does `obs`. In the copy, the final
    observation is `obs`, and so it goes through every wrapper.
    """
    kind: Any = type(env)
    fields = dict(getattr(env, "__dict__", {}))
    bases = [x for x in kind.__mro__ if x.__module__ == "gymnax.environments.environment"]
    inner = {key: _without_autoreset(x) for key, x in fields.items() if is_gymnax(x)}
    if inner := {key: x for key, x in inner.items() if x is not None}:
        fields |= inner
    elif bases and hasattr(bases[0], "is_truncated"):
        kind = _unresetting_class(kind, bases[0])
    else:
        return None
    copy = object.__new__(kind)
    copy.__dict__.update(fields)
    return copy


@cache
def _unresetting_class(kind: type, base: type) -> type:
    """`kind` with another `step` just above gymnax's own, so that one of `kind`'s still runs."""
    import jax

    def step(self: Any, key: Any, state: Any, action: Any, params: Any = None) -> Any:
        params, key = self.default_params if params is None else params, jax.random.split(key)[0]
        obs, state, reward, terminated, info = self.step_env(key, state, action, params)
        ends = {"terminated": terminated, "truncated": self.is_truncated(state, params)}
        return obs, state, reward, *ends.values(), {**info, **ends, "final_observation": obs}

    return type(kind.__name__, (kind, type("Unresetting", (base,), {"step": step})), {})


def _shaped(space: Any, obs: Any) -> Any:
    """Some of gymnax's environments declare axes of size 1 that their observations lack."""
    fits = space.shape is not None and getattr(obs, "size", None) == math.prod(space.shape)
    return obs.reshape(space.shape) if fits else obs


def to_gymnasium(space: Any, value: Any = None) -> Space[Any]:
    """gymnax's space as gymnasium's. `value` has the types of a real element, if one is known."""
    if isinstance(space, Space):
        return space
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Discrete" in kinds:
        return Discrete(int(space.n))
    if "Box" in kinds:
        dtype = np.dtype(getattr(space, "dtype", np.float32))
        # A wrapper that scales pixels often leaves the space as it was.
        if dtype.kind not in "biu" or np.dtype(getattr(value, "dtype", dtype)).kind not in "biu":
            dtype = np.dtype(np.float32)
        shape = tuple(int(n) for n in np.atleast_1d(space.shape))
        low, high = (np.full(shape, spaces.saturated(x, dtype)) for x in (space.low, space.high))
        return Box(low, high, shape, dtype.type)
    if "Dict" in kinds:
        known = value if isinstance(value, dict) else {}
        return Dict({key: to_gymnasium(part, known.get(key)) for key, part in space.spaces.items()})
    if "Tuple" in kinds:
        known = dict(enumerate(value)) if isinstance(value, tuple | list) else {}
        return Tuple(to_gymnasium(part, known.get(i)) for i, part in enumerate(space.spaces))
    raise UsageError(f"gymnax's {type(space).__name__} space is not supported")
