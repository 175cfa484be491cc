"""Defaults that follow from other settings."""

from operator import attrgetter
from typing import Any

FEEDBACK = ("inputs.prev_actions", "inputs.prev_rewards")
NORMS = ("encoder.norm", "actor_critic.norm")
NO_MEMORY = {"inputs.prev_actions": 0, "inputs.symbol_counts": 0, "actor_critic.pointer": False}
STEPS = "rollout.num_steps"
BATCH, FEWEST_UPDATES, FEWEST_STEPS = 5120, 20, 16


def implied(config: Any, has_steps: bool) -> dict[str, Any]:
    """By dotted key. Each gives way to a value that the user set."""
    # An imitator that sees the recorded actions learns to copy the last, and then drifts.
    is_plain = config.core.kind == "none" or config.algorithm == "imitation"
    found: dict[str, Any] = dict(NO_MEMORY) if is_plain else {}
    if not has_steps:
        found[STEPS] = num_steps(config.rollout.num_envs, config.total_timesteps)
    if config.env.episodes_per_task > 1:  # to adapt, an agent must see its actions and rewards
        found |= {key: attrgetter(key)(config) or 1 for key in FEEDBACK}
    if config.algorithm == "pqn":  # which is stable without a target network only so
        found |= {key: "layer" for key in NORMS if attrgetter(key)(config) == "none"}
    return {key: x for key, x in found.items() if key == STEPS or x != attrgetter(key)(config)}


def num_steps(num_envs: int, total_timesteps: int) -> int:
    """For one batch from any number of environments, halved until the run has enough updates."""
    steps = max(BATCH // num_envs, FEWEST_STEPS)
    while steps * num_envs * FEWEST_UPDATES > total_timesteps and steps >= 2 * FEWEST_STEPS:
        steps //= 2
    return steps
