"""A bandit, for memory across episodes."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from gymnasium.spaces import Discrete

from gtrxl.envs import TimeStep
from gtrxl.tasks._common import check_int, time_step


@dataclass(frozen=True)
class Bandit:
    """Find the one arm that pays, at one pull an episode; for env.episodes_per_task.

    The best agent tries the arms in turn and keeps the one that paid. So episode i of a task
    earns min(i, arms) / arms on average.
    """

    arms: int = 4

    observation_space: ClassVar[Discrete] = Discrete(1)

    def __post_init__(self) -> None:
        check_int("arms", self.arms, 2)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.arms)

    def reset(self, key: jax.Array) -> tuple[jax.Array, TimeStep]:
        return jax.random.randint(key, (), 0, self.arms, jnp.int32), time_step(jnp.int32(0))

    def step(self, key: jax.Array, arm: jax.Array, action: jax.Array) -> tuple[jax.Array, TimeStep]:
        return arm, time_step(jnp.int32(0), action == arm, terminated=True)
