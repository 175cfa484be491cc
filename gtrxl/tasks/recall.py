"""Tasks that ask for a bit seen earlier."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box, Discrete

from gtrxl.envs import TimeStep
from gtrxl.tasks._common import check_int, random_bit, time_step


class _History(NamedTuple):
    bits: jax.Array  # The last `delay + 1` observations, oldest first.
    time: jax.Array


class _Cue(NamedTuple):
    bit: jax.Array
    time: jax.Array


def _score(action: jax.Array, answer: jax.Array) -> jax.Array:
    return jnp.where(action == answer, 1.0, -1.0)


@dataclass(frozen=True)
class RepeatAfterMe:
    """Repeat the random bit seen `delay` steps ago.

    A right answer pays 1 and a wrong one -1. Until there is a bit that old, the answer is 0.
    Episodes are truncated after `101 - delay` steps.
    """

    delay: int = 2

    observation_space: ClassVar[Discrete] = Discrete(2)
    action_space: ClassVar[Discrete] = Discrete(2)

    def __post_init__(self) -> None:
        check_int("delay", self.delay, 0, 100)

    def reset(self, key: jax.Array) -> tuple[_History, TimeStep]:
        bit = random_bit(key)
        bits = jnp.append(jnp.zeros(self.delay, jnp.int32), bit)
        return _History(bits, jnp.int32(0)), time_step(bit)

    def step(self, key: jax.Array, state: _History, action: jax.Array) -> tuple[_History, TimeStep]:
        reward = _score(action, state.bits[0])
        bit = random_bit(key)
        state = _History(jnp.append(state.bits[1:], bit), state.time + 1)
        return state, time_step(bit, reward, truncated=state.time >= 101 - self.delay)


@dataclass(frozen=True)
class RepeatInitialObs:
    """Repeat the first observation, a random bit, at each of 100 steps.

    A right answer pays 1 and a wrong one -1. Every later observation is 0.
    """

    observation_space: ClassVar[Discrete] = Discrete(2)
    action_space: ClassVar[Discrete] = Discrete(2)

    def reset(self, key: jax.Array) -> tuple[_Cue, TimeStep]:
        bit = random_bit(key)
        return _Cue(bit, jnp.int32(0)), time_step(bit)

    def step(self, key: jax.Array, state: _Cue, action: jax.Array) -> tuple[_Cue, TimeStep]:
        time = state.time + 1
        step = time_step(jnp.int32(0), _score(action, state.bit), truncated=time >= 100)
        return _Cue(state.bit, time), step


@dataclass(frozen=True)
class MemoryChain:
    """Hold a bit through `length` idle steps, then give it back (bsuite's memory_length).

    The observation is (time left, query, cue). The query says which bit is asked for, so with one
    bit it is always 0. Only the last of the `length + 1` actions counts, for 1 or -1.
    """

    length: int = 10

    observation_space = Box(-1.0, 1.0, (3,))
    action_space: ClassVar[Discrete] = Discrete(2)

    def __post_init__(self) -> None:
        check_int("length", self.length, 1)

    def reset(self, key: jax.Array) -> tuple[_Cue, TimeStep]:
        state = _Cue(random_bit(key), jnp.int32(0))
        return state, time_step(self._observe(state), success=False)

    def step(self, key: jax.Array, state: _Cue, action: jax.Array) -> tuple[_Cue, TimeStep]:
        last = state.time >= self.length
        reward = jnp.where(last, _score(action, state.bit), 0.0)
        # bsuite observes before its clock ticks, so the first observation appears twice.
        step = time_step(self._observe(state), reward, terminated=last, success=reward > 0)
        return _Cue(state.bit, state.time + 1), step

    def _observe(self, state: _Cue) -> jax.Array:
        time_left = (self.length - state.time) / self.length
        cue = jnp.where(state.time == 0, 2 * state.bit - 1, 0)
        return jnp.array([time_left, 0, cue], jnp.float32)
