"""Record one episode from inside the model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np

from gtrxl.agents.player import Player
from gtrxl.nn import Joint


@dataclass(frozen=True, repr=False)
class Trace:
    """T steps. `attention` and `gates` are of the actor's L layers that have any, or else None."""

    observations: Any  # [T, ...]
    actions: Any  # [T, ...]
    rewards: np.ndarray  # [T]
    values: np.ndarray  # [T], in normalised units if ppo.normalize_reward was on
    policy: Joint  # [T, ...]
    attention: np.ndarray | None  # [T, L, H, M + 1], by lag; lag 0 is the step itself
    gates: np.ndarray | None  # [T, L, 2, D]: after attention, and after the MLP; 0 shut, 1 open
    features: np.ndarray | None = None  # [T, D], the output of the actor's core

    def __repr__(self) -> str:
        seen = (
            "" if self.attention is None else f", attention [T, L, H, lag] {self.attention.shape}"
        )
        return f"Trace({len(self.rewards)} steps, return {self.rewards.sum():.4g}{seen})"


def trace(player: Player, agent: Any, seed: int, deterministic: bool, max_steps: int) -> Trace:
    """The first episode of the player's one row."""
    extras = ("features", "intermediates")
    names = ("obs", "action", "reward", "value", "policy", *extras)
    steps = next(player.episodes(agent, names, seed, deterministic, max_steps, extras))
    layers = list(_layers(steps["intermediates"].get("core", {})))
    attention = _stacked([layer["attention"]["weights"][0] for layer in layers])
    gates = [
        [layer.get(gate, {}).get("openness") for gate in ("gate1", "gate2")] for layer in layers
    ]
    openness = None
    if all(one and two for one, two in gates):
        openness = _stacked([np.stack([one[0], two[0]], axis=1) for one, two in gates])
    actions = agent.spec.on_host(steps["action"])
    obs, rewards, values, policy = itemgetter("obs", "reward", "value", "policy")(steps)
    return Trace(obs, actions, rewards, values, policy, attention, openness, steps["features"])


def _layers(sown: Any) -> Iterator[dict[str, Any]]:
    """What each layer with attention sowed, from the input upwards."""
    if isinstance(sown, dict) and "weights" in sown.get("attention", ()):
        yield sown
    elif isinstance(sown, dict):
        for name in sorted(sown, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)):
            yield from _layers(sown[name])


def _stacked(layers: list[np.ndarray]) -> np.ndarray | None:
    """[T, L, ...]. A layer with fewer heads or a shorter memory than another has zeros there."""
    if not layers:
        return None
    shape = np.max([x.shape for x in layers], axis=0)
    return np.stack([np.pad(x, [(0, n) for n in shape - x.shape]) for x in layers], axis=1)
