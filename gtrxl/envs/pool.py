"""An EnvPool as an ordinary vector environment. envpool itself is not imported."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from gtrxl.errors import UsageError

BOOKKEEPING = {"env_id", "players", "elapsed_step", "ram"}  # in info, and of no episode


def is_pool(env: Any) -> bool:
    return isinstance(env, Pool) or hasattr(type(env), "all_env_ids")


def is_atari(env: Any) -> bool:
    """An Atari pool's info has the unclipped "reward", and "terminated" if the game is over."""
    return is_pool(env) and {"reward_clip", "episodic_life"} <= env.config.keys()


class Pool(VectorEnv[Any, Any, Any]):
    """Resets the rows that it is told to, and returns all. A pool returns only those.

    A pool's seeds are fixed as it is made. With `remake(num_envs=, seed=)`, a list of seeds makes
    a new one, of that size.
    """

    autoreset_mode = AutoresetMode.DISABLED

    def __init__(self, pool: Any, remake: Callable[..., Any] | None = None):
        if pool.is_async or pool.config["max_num_players"] > 1:
            raise UsageError("an EnvPool must have one player, and a batch_size of its num_envs")
        self.pool, self.remake = pool, remake
        self.num_envs, self.config = pool.num_envs, pool.config
        self.single_observation_space = pool.observation_space
        self.single_action_space = pool.action_space

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if self.remake and seed is not None:
            self.pool.close()
            self.pool, self.num_envs = self.remake(num_envs=len(seed), seed=seed), len(seed)
        if options is None:
            return self.pool.reset()
        # A pool resets a row when it is next stepped. After a lost life that goes on with the
        # game, whereas the pool's `reset` would begin a new one.
        rows = np.flatnonzero(options["reset_mask"]).astype(np.int32)
        obs, *_, info = self.pool.step(_take(self.actions, rows), rows)
        place = np.zeros(self.num_envs, int)  # the other rows are not read
        place[info["env_id"]] = np.arange(len(rows))
        return _take(obs, place), _take(info, place)

    def step(self, actions: Any) -> Any:
        self.actions = actions
        return self.pool.step(actions)

    def close_extras(self, **kwargs: Any) -> None:
        if self.remake:
            self.pool.close()


def _take(tree: Any, rows: np.ndarray) -> Any:
    if isinstance(tree, dict):
        return {key: _take(x, rows) for key, x in tree.items()}
    return tree[rows]
