"""Six skills of memory, each a series of questions whose answers are equally likely.

An observation is (key, value, asked), where a key or a value of 0 is none. A right answer pays 1,
and a wrong one so much less that guessing earns 0. `info["score"]` is the mean over the episode's
questions: 0 is the best without memory, and 1 the best possible.

Between questions the mask allows only action 0, and any forbidden action ends the episode. So no
answer can ride in the previous action.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from jax import Array

from gtrxl.envs import TimeStep
from gtrxl.tasks._common import check_int, time_step

NONE, VALUES = -1, 4
# The spaces are at least this large, so that all sizes of all skills have the same network.
KEYS, ACTIONS = 16, 9


class _State(NamedTuple):
    script: Array  # [T, 3]: each step's key, value and answer, or NONE
    time: Array
    score: Array


def _steps(
    keys: Array | int = NONE, values: Array | int = NONE, answers: Array | int = NONE
) -> Array:
    """A piece of a script."""
    return jnp.stack(jnp.broadcast_arrays(*map(jnp.atleast_1d, (keys, values, answers))), axis=1)


def _below(limit: int, noise: Array) -> Array:
    return (noise * limit).astype(jnp.int32)


@dataclass(frozen=True)
class _Skill:
    n: int
    least: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_int("n", self.n, self.least)

    @property
    def num_keys(self) -> int:
        return KEYS

    @property
    def num_answers(self) -> int:
        return VALUES

    @property
    def observation_space(self) -> MultiDiscrete:
        return MultiDiscrete([1 + max(KEYS, self.num_keys), 1 + VALUES, 2])

    @property
    def action_space(self) -> Discrete:
        return Discrete(max(ACTIONS, self.num_answers))

    def script(self, noise: Array) -> Array:
        """An episode, from three rows of `2 n + 48` uniform numbers."""
        raise NotImplementedError

    def share(self, state: _State) -> Array:
        """How much of the score the current question is."""
        return 1 / (state.script[:, 2] != NONE).sum()

    def reset(self, key: Array) -> tuple[_State, TimeStep]:
        script = self.script(jax.random.uniform(key, (3, 2 * self.n + 48), jnp.float32))
        state = _State(script.astype(jnp.int32), jnp.int32(0), jnp.float32(0))
        return state, self._show(state, 0.0, False)

    def step(self, key: Array, state: _State, action: Array) -> tuple[_State, TimeStep]:
        answer, forbidden = state.script[state.time, 2], ~self._allowed(state)[action]
        reward = jnp.where(action == answer, 1, -1 / (self.num_answers - 1)) * (answer != NONE)
        score = (state.score + reward * self.share(state)).astype(jnp.float32)
        last = len(state.script) - 1
        after = _State(state.script, jnp.minimum(state.time + 1, last), score)
        return after, self._show(after, reward, forbidden | (state.time == last))

    def _allowed(self, state: _State) -> Array:
        asked = state.script[state.time, 2] != NONE
        return jnp.arange(self.action_space.n) < jnp.where(asked, self.num_answers, 1)

    def _show(self, state: _State, reward: Array | float, ended: Array | bool) -> TimeStep:
        key, value, answer = state.script[state.time]
        obs = jnp.array([key + 1, value + 1, answer != NONE], jnp.int32)
        step = time_step(obs, reward, ended, score=state.score)
        return step._replace(info={**step.info, "action_mask": self._allowed(state).astype("int8")})


@dataclass(frozen=True)
class Lag(_Skill):
    """Give the value of `n` steps ago. It is asked at every second step."""

    n: int = 16

    def script(self, noise: Array) -> Array:
        t = np.arange(self.n + 47)
        values = _below(VALUES, noise[0, t])
        asked = (t >= self.n) & ((t - self.n) % 2 == 0)
        return _steps(values=values, answers=jnp.where(asked, jnp.roll(values, self.n), NONE))


@dataclass(frozen=True)
class Cue(_Skill):
    """Give the first step's value, after `n` blank steps."""

    n: int = 30

    def script(self, noise: Array) -> Array:
        cue = _below(VALUES, noise[0, 0])
        return jnp.vstack([_steps(values=cue), _steps(jnp.full(self.n, NONE)), _steps(answers=cue)])


@dataclass(frozen=True)
class Association(_Skill):
    """Give the value that followed this key, among `n` pairs.

    Each step shows a key, and the value of the key before. Then each key is asked for once.
    """

    n: int = 8

    @property
    def num_keys(self) -> int:
        return self.n

    def script(self, noise: Array) -> Array:
        values = _below(VALUES, noise[0, : self.n])
        shown, asked = jnp.argsort(noise[1:, : self.n])
        pairs = _steps(jnp.append(shown, NONE), jnp.append(NONE, values[shown]))
        return jnp.vstack([pairs, _steps(asked, answers=values[asked])])


@dataclass(frozen=True)
class Count(_Skill):
    """Say how often each of four keys came in `n` steps: from 0 to n / 4 times."""

    n: int = 16
    least: ClassVar[int] = 4

    @property
    def num_answers(self) -> int:
        return self.n // 4 + 1

    def script(self, noise: Array) -> Array:
        counts, asked = _below(self.num_answers, noise[0, :4]), jnp.arange(4)
        nth, keys = jnp.divmod(jnp.argsort(noise[1, : self.n]), 4)
        shown = _steps(jnp.where(nth < counts[keys], keys, NONE))
        return jnp.vstack([shown, _steps(asked, answers=counts)])


@dataclass(frozen=True)
class Overwrite(_Skill):
    """Give the latest value of one of `n` registers.

    Each is written once. Then, 24 times, one step writes any of them and the next asks for any.
    """

    n: int = 8

    @property
    def num_keys(self) -> int:
        return self.n

    def script(self, noise: Array) -> Array:
        n, t = self.n, np.arange(self.n + 24)
        keys = jnp.where(t < n, t, _below(n, noise[0, t]))
        values, asked = _below(VALUES, noise[1, t]), _below(n, noise[2, :24])
        written = (keys[None] == asked[:, None]) & (t[None] <= t[n:, None])
        latest = jnp.where(written, t[None], 0).max(axis=1)
        writes, questions = _steps(keys, values), _steps(asked, answers=values[latest])
        return jnp.vstack([writes[:n], jnp.stack([writes[n:], questions], axis=1).reshape(-1, 3)])


@dataclass(frozen=True)
class Tracking(_Skill):
    """Say under which of three cups a token is, after `n` swaps.

    A value shows the token's cup, and each key after it swaps the two cups that are not that key.
    No part of the swaps tells anything, so shorter rounds come first, of ..., n / 4 and n / 2
    swaps. They are paid, but only the last round is scored.
    """

    n: int = 8

    @property
    def num_answers(self) -> int:
        return 3

    def share(self, state: _State) -> Array:
        return state.time == len(state.script) - 1

    def script(self, noise: Array) -> Array:
        def move(cup: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            drawn, is_first = step
            cup = jnp.where(is_first | (cup == drawn), drawn, 3 - cup - drawn)
            return cup, cup

        swaps = [self.n >> i for i in reversed(range(int(self.n).bit_length()))]
        first = np.concatenate([np.arange(1 + count) == 0 for count in swaps])
        drawn = _below(3, noise[0, : len(first)])
        _, cups = jax.lax.scan(move, jnp.int32(0), (drawn, jnp.asarray(first)))
        answers = jnp.where(np.roll(first, -1), cups, NONE)
        return _steps(jnp.where(first, NONE, drawn), jnp.where(first, drawn, NONE), answers)
