"""One copy of an environment as rows of a batch. Workers import this file, so it needs no JAX."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from gtrxl.envs import info as infos
from gtrxl.envs import masks, spaces
from gtrxl.envs.foreign import checked_reset, checked_step, layers
from gtrxl.envs.meta import GymEpisodes
from gtrxl.envs.recorded import RECORDED, count_inside, stats_keys
from gtrxl.envs.sandbox import draw_from
from gtrxl.envs.spec import Spec
from gtrxl.errors import UsageError

WAITING = "gtrxl/waiting"  # in the info of a game's row: its agent is not in play

Seen = tuple[Any, dict[str, Any]]  # an observation and its info
Step = tuple[Any, float, bool, bool, dict[str, Any]]  # as under gymnasium's same-step autoreset


class Rows(ABC):
    """Resets within the step that ends an episode. Use it in a `Sandbox`.

    Each copy has a stream of `np.random` to itself, which `step` must switch to.
    """

    def __init__(self, env: Any, spec: Spec, close: Callable[[], None] = lambda: None):
        self.env, self.close, self.ignored = env, close, spec.unlogged | stats_keys(env)
        self.read_keys = (*masks.candidates(spec.mask_key), *spec.privileged_info)

    def reset(self, seed: int) -> list[Seen]:
        self.bits = np.random.MT19937(seed)
        draw_from(self.bits)
        random.seed(seed)
        return self._reset(seed=seed)

    @abstractmethod
    def step(self, actions: Sequence[Any]) -> list[Step]: ...

    @abstractmethod
    def _reset(self, **seed: int) -> list[Seen]: ...

    def _copied(self, obs: Any, info: Mapping[str, Any]) -> Seen:
        """Copies, as a buffer may be used again. Of `info`, the numbers and what is read."""
        if not isinstance(obs, spaces.SCALAR):
            obs = obs.copy() if type(obs) is np.ndarray else deepcopy(obs)
        if not info:
            return obs, {}
        read = {key: deepcopy(info[key]) for key in self.read_keys if key in info}
        return obs, infos.flatten(info, self.ignored) | read


class Single(Rows):
    """A `gymnasium.Env` is one row."""

    def __init__(self, env: Any, spec: Spec, close: Callable[[], None] = lambda: None):
        super().__init__(env, spec, close)
        self.asks_masks = spec.mask_key == masks.METHOD and env.has_wrapper_attr(masks.METHOD)
        meta = [x for x in layers(env) if isinstance(x, GymEpisodes)]
        self.count = meta[0].counter if meta else count_inside(env)

    def _reset(self, **seed: int) -> list[Seen]:
        obs, info = checked_reset(self.env, **seed)
        if seed and self.count:
            self.count.read()  # what ended before this reset does not count
        return [self._copied(obs, masks.with_method(self.env, info) if self.asks_masks else info)]

    def step(self, actions: Sequence[Any]) -> list[Step]:
        draw_from(self.bits)
        obs, reward, terminated, truncated, info = checked_step(self.env, actions[0])
        reward, terminated, truncated = _scalars(reward, terminated, truncated)
        ended = terminated or truncated
        if self.asks_masks and not ended:
            info = masks.with_method(self.env, info)
        seen = last = self._copied(obs, info)
        if ended:
            seen = _with_final(self._reset()[0], last)
        if self.count:
            last[1][RECORDED] = self.count.read()
        return [(seen[0], reward, terminated, truncated, seen[1])]


class Game(Rows):
    """A PettingZoo parallel game has a row for each possible agent, and restarts when none is left.

    The row of an agent that is out of play waits, and is truncated when the game ends.
    """

    def _reset(self, **seed: int) -> list[Seen]:
        obs, info = checked_reset(self.env, **seed)
        anyone = by_agent(obs).get(first_agent(self.env))  # for a waiting row to show
        self.shown = dict.fromkeys(self.env.possible_agents, anyone)
        return self._seen(obs, info, set(self.env.agents))

    def step(self, actions: Sequence[Any]) -> list[Step]:
        draw_from(self.bits)
        chosen = {k: x for k, x in zip(self.shown, actions, strict=True) if k in self.env.agents}
        obs, *results, info = checked_step(self.env, chosen)
        results, played = [by_agent(result) for result in results], self.playing
        playing = {k for k in self.env.agents if not any(ends.get(k) for ends in results[1:])}
        last = following = self._seen(by_agent(obs), info, playing)
        if over := not playing:
            following = self._reset()
        steps: list[Step] = []
        for agent, final, seen in zip(self.shown, last, following, strict=True):
            reward, terminated, truncated = _scalars(*(x.get(agent, 0) for x in results))
            if agent not in played:
                reward, terminated, truncated = 0.0, False, over
            elif final[1][WAITING]:  # one that left without a word has terminated
                seen, terminated = _with_final(seen, final), terminated or not truncated
            steps.append((seen[0], reward, terminated, truncated, seen[1]))
        return steps

    def _seen(self, obs: Mapping[Any, Any], info: Any, playing: set[Any]) -> list[Seen]:
        if strangers := playing - (self.shown.keys() & obs.keys()):
            raise UsageError(
                f"the game's agents {strangers} are in play, so each must be in possible_agents "
                "and get an observation"
            )
        self.playing, seen = playing, []
        for agent, before in self.shown.items():
            self.shown[agent], kept = self._copied(obs.get(agent, before), info.get(agent) or {})
            seen.append((self.shown[agent], kept | {WAITING: agent not in playing}))
        return seen


def first_agent(game: Any) -> Any:
    if not getattr(game, "agents", None):
        raise UsageError("the game's reset must set self.agents to the agents that are in play")
    return game.agents[0]


def by_agent(values: Any) -> Mapping[Any, Any]:
    if not isinstance(values, Mapping):
        raise UsageError(f"the game gave {values!r:.80}, expected a dict by agent")
    return values


def _scalars(reward: Any, terminated: Any, truncated: Any) -> tuple[float, bool, bool]:
    if not (isinstance(reward, (int, float)) and type(terminated) is type(truncated) is bool):
        reward = float(spaces.one("the reward", reward))
        terminated = bool(spaces.one("terminated", terminated))
        truncated = bool(spaces.one("truncated", truncated))
    return reward, terminated, truncated


def _with_final(first: Seen, last: Seen) -> Seen:
    """The start of an episode, with the end of the one before in its info."""
    return first[0], first[1] | {"final_obs": last[0], "final_info": last[1]}
