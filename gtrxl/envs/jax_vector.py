"""A JAX environment as a batch, in pure functions that a scan can run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box

from gtrxl import backend
from gtrxl.envs import info as infos
from gtrxl.envs import spaces
from gtrxl.envs.jax_env import JaxEnv, TimeStep, checked
from gtrxl.envs.spec import Spec
from gtrxl.envs.vector import Observation, Transition
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree, blank_out, select


@dataclass(frozen=True)
class JaxVector:
    """Each row has a key of its own, so its episodes do not depend on the other rows."""

    env: JaxEnv
    spec: Spec
    reported: set[str] = field(default_factory=set, compare=False, repr=False)
    pure = True

    def reset(self, seeds: Any) -> tuple[Any, Observation]:
        def one(seed: Any) -> tuple[Any, Observation]:
            key, reset_key = jax.random.split(jax.random.PRNGKey(seed))
            state, (obs, mask, hidden) = self._begin(reset_key)
            return (key, state), Observation(obs, mask, jnp.float32(0), jnp.bool(True), hidden)

        return jax.vmap(one)(seeds)

    def step(self, state: Any, action: Any) -> tuple[Any, Observation, Transition]:
        def one(key: Any, state: Any, action: Any) -> tuple[Any, Any, Any, Transition]:
            key, step_key, reset_key = jax.random.split(key, 3)
            stepped, result = checked("step", self.env.step(step_key, state, action))
            seen = self._seen(result)
            transition = Transition(
                next_obs=seen[0],
                reward=_scalar("the reward", result.reward, jnp.float32),
                terminated=_scalar("terminated", result.terminated, bool),
                truncated=_scalar("truncated", result.truncated, bool),
                info=self._info(result),
                next_privileged=seen[2],
            )
            stepped = jax.tree.map_with_path(_typed_like, stepped, state)
            return key, reset_key, (stepped, seen), transition

        action = spaces.build(self.spec.action_space, _typed_action, action)
        keys, reset_keys, rows, transition = jax.vmap(one)(state[0], state[1], action)
        ended = transition.terminated | transition.truncated
        state, (obs, mask, hidden) = _replace_where(ended, rows, jax.vmap(self._begin), reset_keys)
        return (keys, state), Observation(obs, mask, transition.reward, ended, hidden), transition

    def close(self) -> None:
        pass

    def _begin(self, key: Any) -> tuple[Any, Any]:
        state, first = checked("reset", self.env.reset(key))
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)  # no weak types
        return state, self._seen(first)

    def _info(self, step: TimeStep) -> dict[str, jax.Array]:
        flat = infos.flatten(step.info, self.spec.unlogged, jnp)
        return {key: jnp.float32(x) for key, x in infos.loggable(flat, self.reported).items()}

    def _seen(self, step: TimeStep) -> tuple[Any, Any, Any]:
        """The observation, the mask and the privileged state."""
        whole = spaces.conform(self.spec.whole_observation_space, step.obs, xp=jnp)
        obs, hidden = self.spec.split(whole, self.spec.read_privileged(step.info, jnp))
        return obs, self.spec.find_mask(obs, step.info, jnp), hidden


def _replace_where(ended: Any, rows: PyTree, begin: Callable[[Any], PyTree], keys: Any) -> PyTree:
    """`select(ended, begin(keys), rows)`, at the cost of about as many resets as have ended.

    While many wait, all rows are reset at once; the rest, a few at a time. These are loops because
    under `vmap` a `cond` would run both of its branches. On an accelerator, though, they would
    wait for the host at every step.
    """
    if backend.on_accelerator():
        return select(ended, begin(keys), rows)
    size = len(ended)
    few = math.ceil(size / 64)

    def reset_all(carry: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
        waiting, rows = carry
        fresh = begin(blank_out(waiting, keys))  # on `keys` alone, XLA could hoist it from the loop
        return waiting & False, select(waiting, fresh, rows)

    def reset_few(carry: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
        waiting, rows = carry
        (at,) = jnp.nonzero(waiting, size=few, fill_value=size)  # what is out of range is dropped
        rows = jax.tree.map(lambda x, new: x.at[at].set(new, mode="drop"), rows, begin(keys[at]))
        return waiting.at[at].set(False, mode="drop"), rows

    many = size // 4 if size >= 8 else 0
    carry = jax.lax.while_loop(lambda carry: carry[0].sum() > many, reset_all, (ended, rows))
    return jax.lax.while_loop(lambda c: c[0].any(), reset_few, carry)[1] if many else carry[1]


def _typed_action(leaf: spaces.Leaf, x: Any) -> Any:
    """A Box in its own type, as far as JAX has it. Choices stay int32."""
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    if not isinstance(leaf, Box) or x.dtype == dtype:
        return x
    low, high = (spaces.saturated(bound, dtype)[None] for bound in (leaf.low, leaf.high))
    return jnp.clip(jnp.astype(x, dtype), low, high)


def _typed_like(path: Any, new: Any, old: jax.Array) -> jax.Array:
    """A leaf of the state after a step, with the type and shape that a scan needs."""
    new = jnp.broadcast_to(new, old.shape)
    if new.dtype != old.dtype and not jnp.can_cast(new.dtype, old.dtype, "same_kind"):
        name = f"the environment's state{jax.tree_util.keystr(path)}"
        raise UsageError(f"{name} is {old.dtype} after reset, but {new.dtype} after step")
    return jnp.asarray(new, old.dtype)


def _scalar(name: str, value: Any, dtype: Any) -> jax.Array:
    if jnp.shape(value) != ():
        raise UsageError(f"{name} has shape {jnp.shape(value)}, expected a single value")
    return jnp.asarray(value, dtype)
