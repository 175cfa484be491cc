"""A JAX environment is reset only where an episode has ended, and each row from its own key."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from gtrxl.envs import TimeStep
from tests.envs.playing import open_env
from tests.helpers import assert_same

ROWS = 80
# At step t, the first ENDING[t] rows of ORDER end: none, fewer than a group, several groups, many.
ENDING, ORDER = np.array([0, 1, 3, 0, 20, 21, 80, 2]), np.random.default_rng(0).permutation(ROWS)
ACTIONS = (ORDER[None] < ENDING[:, None]).astype(np.int32)


class Told:
    """Ends when the action is 1, and shows the number that its reset drew."""

    observation_space, action_space = Box(0, 1, ()), Discrete(2)

    def __init__(self, on_reset=None):
        self.on_reset = on_reset

    def reset(self, key):
        drawn = jax.random.uniform(key)
        if self.on_reset:
            jax.debug.callback(self.on_reset, drawn)
        return (drawn, jax.random.wrap_key_data(key)), TimeStep(drawn)

    def step(self, key, state, action):
        return state, TimeStep(state[0], terminated=action == 1)


def shown(env, seeds, actions):
    vector = open_env(env, {}, None).vector(len(seeds))

    def step(state, action):
        state, seen, _ = vector.step(state, action)
        return state, seen.obs

    return jax.lax.scan(step, vector.reset(seeds)[0], actions)[1]


def test_each_start_is_the_one_that_the_row_would_have_had_alone():
    seeds, resets = np.arange(ROWS, dtype=np.uint32), []
    together = jax.jit(lambda: shown(Told(resets.append), seeds, ACTIONS))()
    jax.effects_barrier()
    assert len(resets) == ROWS + sum([0, 2, 4, 0, 20, 80, 80, 2])
    alone = jax.vmap(lambda *row: shown(Told(), *row), (0, 1), 1)
    assert_same(together, jax.jit(alone)(seeds[:, None], ACTIONS[..., None])[..., 0])
    assert len(np.unique(together)) == ROWS + ENDING.sum()
    assert_same(jnp.diff(together, axis=0) != 0, ACTIONS[1:])
