"""Short runs on other people's environments, and a long one that watches resident memory.

python experiments/compatibility.py [suites] [memory]
"""

import sys
from typing import Any

import gymnasium
import numpy as np
import psutil
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import gtrxl


def suites() -> None:
    """Every POPGym id, and MiniGrid's memory task: train, then act in the environment."""
    import minigrid  # noqa: F401
    import popgym  # noqa: F401

    names = [name for name in gymnasium.registry if name.startswith("popgym-")]
    for name in [*names, "MiniGrid-MemoryS7-v0"]:
        settings = {
            "env.id": name,
            "total_timesteps": 2048,
            "rollout": {"num_envs": 4, "num_steps": 256},
            "core": {"embed_dim": 16, "num_layers": 1},
            "inputs": {"prev_actions": 1, "prev_rewards": 1},
        }
        run = gtrxl.train(settings, progress=False)
        result = gtrxl.evaluate(run.agent, name, num_episodes=2, deterministic=False)
        error = run.metrics["losses/replay_error"].max()
        print(
            f"{name:<46} replay error {error:.0e}, return {result.returns.mean():7.2f}", flush=True
        )
        if not error < 1e-4:
            sys.exit("the learner does not replay the actor")


class Nested(gymnasium.Env[Any, Any]):
    """A tuple of vectors, a tuple of images and an action mask, with episodes of any length."""

    observation_space = Dict(
        vectors=Tuple([Box(0, 1, (10,)), Box(0, 1, (6,))]),
        images=Tuple([Box(0, 255, (32, 32, 3), np.uint8), Box(0, 255, (1, 16, 16), np.uint8)]),
        action_mask=MultiBinary(5),
    )
    action_space = Discrete(5)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.mask[action]:
            raise ValueError(f"action {action} is forbidden")
        ends = self.np_random.random(2) < 0.01
        return self._observe(), float(action), ends[0], ends[1], {}

    def _observe(self) -> dict[str, Any]:
        rng, spaces = self.np_random, self.observation_space
        self.mask = (rng.random(5) < 0.5) | (np.arange(5) == rng.integers(5))
        return {
            "vectors": tuple(rng.random(space.shape, np.float32) for space in spaces["vectors"]),
            "images": tuple(
                rng.integers(256, size=s.shape, dtype=np.uint8) for s in spaces["images"]
            ),
            "action_mask": self.mask,
        }


def memory() -> None:
    """Rollouts of 256 steps, batches of 2,048 and minibatches of 128, for 200 updates."""
    settings = {
        "preset": "paper",
        "total_timesteps": 200 * 2048,
        "rollout": {"num_envs": 8, "num_steps": 256},
        "ppo": {"num_minibatches": 16, "update_epochs": 1},
    }
    process, seen = psutil.Process(), []

    def measure(*_: Any) -> None:
        seen.append((process.memory_info().rss / 2**20, process.num_threads()))

    gtrxl.train(settings, env=Nested, callback=measure)
    for update in (20, 200):
        print("after {} updates: {:.0f} MB, {} threads".format(update, *seen[update - 1]))
    print(f"growth: {seen[199][0] / seen[19][0] - 1:+.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (suites, memory)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
