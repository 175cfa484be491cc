"""The one interface to a batch of environments."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from gtrxl.envs.spec import Spec


class Observation(NamedTuple):
    """What B rows are about to act on."""

    obs: Any
    mask: Any  # [B, options], or None
    reward: Any  # [B], of the step before
    episode_start: Any  # [B]
    privileged: Any = None  # by key: what the actor never gets


class Episodes(NamedTuple):
    """Where episodes ended, and their returns and lengths so far; NaN and 0 where unknown.

    In a mixture, the length is -1 in the rows of a task that keeps no count.
    """

    ended: Any
    total: Any
    length: Any


class Transition(NamedTuple):
    """What a step of B rows led to, before any reset."""

    next_obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Mapping[str, Any]  # numbers [B]: the latest in the episode, or NaN
    recorded: Episodes | None = None  # the environment's own count, at every step or at none
    idle: Any = None  # [B]: the row only reset or waited. It reads as an episode of one step
    next_privileged: Any = None


class VectorEnv(Protocol):
    """Resets an environment within the step that ends its episode, or else marks a step `idle`."""

    @property
    def spec(self) -> Spec: ...

    @property
    def pure(self) -> bool:
        """Whether `reset` and `step` can be compiled."""

    def reset(self, seeds: Any) -> tuple[Any, Observation]:
        """From one uint32 seed for each row to the state and the first observation."""

    def step(self, state: Any, action: Any) -> tuple[Any, Observation, Transition]: ...

    def close(self) -> None: ...
