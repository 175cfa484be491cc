"""The passive and active T-mazes of Ni et al. (2023)."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from gymnasium.spaces import Box, Discrete

from gtrxl.envs import TimeStep
from gtrxl.tasks._common import check_int, random_bit, time_step

_MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))  # Right, up, left, down.


class _State(NamedTuple):
    x: jax.Array  # The cue is at 0.
    y: jax.Array  # 0 in the corridor, 1 or -1 in an arm.
    goal: jax.Array  # The `y` of the arm that pays.
    cue_seen: jax.Array
    time: jax.Array


@dataclass(frozen=True)
class TMaze:
    """See a cue, walk a corridor of `length` cells, and turn the way the cue said.

    The agent starts on the cue or, if `active`, one cell to its right. The observation is
    (0, cue) on the first visit to the cue, (0, 0) along the corridor, and (1, y) at its end.
    """

    length: int = 10
    active: bool = False

    observation_space = Box(-1.0, 1.0, (2,))
    action_space: ClassVar[Discrete] = Discrete(len(_MOVES))

    def __post_init__(self) -> None:
        check_int("length", self.length, 1)
        if not isinstance(self.active, bool):
            raise ValueError(f"active must be true or false, got {self.active!r}")

    @property
    def _start(self) -> int:
        return int(self.active)

    @property
    def _junction(self) -> int:
        return self._start + self.length

    def reset(self, key: jax.Array) -> tuple[_State, TimeStep]:
        goal = 2 * random_bit(key) - 1
        state = _State(jnp.int32(self._start), jnp.int32(0), goal, jnp.bool_(False), jnp.int32(0))
        state, obs = self._observe(state)
        return state, time_step(obs, success=False)

    def step(self, key: jax.Array, state: _State, action: jax.Array) -> tuple[_State, TimeStep]:
        dx, dy = jnp.array(_MOVES, jnp.int32)[action]
        x, y, time = state.x + dx, state.y + dy, state.time + 1
        in_corridor = (y == 0) & (x >= 0) & (x <= self._junction)
        in_arm = (x == self._junction) & (jnp.abs(y) == 1)
        x = jnp.where(in_corridor | in_arm, x, state.x)
        y = jnp.where(in_corridor | in_arm, y, state.y)
        state, obs = self._observe(state._replace(x=x, y=y, time=time))

        # The pace is that of walking to the cue and then straight to the junction.
        behind = x < time - self._start
        last = time > self._start + self._junction
        success = last & (y == state.goal)
        reward = jnp.where(last, success, jnp.where(behind, -1 / self.length, 0.0))
        return state, time_step(obs, reward, terminated=last, success=success)

    def _observe(self, state: _State) -> tuple[_State, jax.Array]:
        """Seeing the cue uses it up, so this returns the state too."""
        show_cue = (state.x == 0) & ~state.cue_seen
        signal = jnp.where(show_cue, state.goal, state.y)
        obs = jnp.array([state.x == self._junction, signal], jnp.float32)
        return state._replace(cue_seen=state.cue_seen | show_cue), obs
