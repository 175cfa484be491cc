"""Record one episode from inside the model."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from gtrxl.agents.model import Model
from gtrxl.agents.player import Player
from gtrxl.agents.rollout import split_info
from gtrxl.masks import PyTree
from gtrxl.nn import Joint


@dataclass(frozen=True, repr=False)
class Trace:
    """T steps. `attention` and `gates` are the actor's, and None if its core sows none."""

    observations: Any  # [T, ...]
    actions: Any  # [T, ...]
    rewards: np.ndarray  # [T]
    values: np.ndarray  # [T], in normalised units if ppo.normalize_reward was on
    policy: Joint  # [T, ...]
    attention: np.ndarray | None  # [T, L, H, M + 1], by lag; lag 0 is the step itself
    gates: np.ndarray | None  # [T, L, 2, D]: after attention, and after the MLP; 0 shut, 1 open

    def __repr__(self) -> str:
        seen = (
            "" if self.attention is None else f", attention [T, L, H, lag] {self.attention.shape}"
        )
        return f"Trace({len(self.rewards)} steps, return {self.rewards.sum():.4g}{seen})"


def record(
    player: Player, model: Model, variables: PyTree, seed: int, deterministic: bool, max_steps: int
) -> Trace:
    """The first episode of the player's one row."""
    parts = []
    for steps, live, _ in player.first_episodes(
        model, variables, seed, 0, max_steps, deterministic=bool(deterministic), traced=True
    ):
        split_info(steps)  # its keys may vary
        parts.append(jax.tree.map(itemgetter(live), steps))
    steps = jax.tree.map(lambda *xs: np.concatenate(xs), *parts)
    core = steps["intermediates"].get("core", {})
    layers = [core[f"layers_{i}"] for i in range(len(core)) if f"layers_{i}" in core]
    weights = [_sown(layer, "attention", "weights") for layer in layers]
    gates = [[_sown(layer, gate, "openness") for gate in ("gate1", "gate2")] for layer in layers]
    attention = openness = None
    if layers and all(x is not None for x in weights):
        attention = np.stack(weights, axis=1)
    if layers and all(x is not None for pair in gates for x in pair):
        openness = np.moveaxis(np.array(gates), 2, 0)
    actions = model.spec.on_host(steps["action"])
    obs, rewards, values, policy = itemgetter("obs", "reward", "value", "policy")(steps)
    return Trace(obs, actions, rewards, values, policy, attention, openness)


def _sown(layer: dict[str, Any], part: str, name: str) -> Any:
    return layer.get(part, {}).get(name, [None])[0]
