"""Step a batch of environments without an agent."""

from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np

from gtrxl.config.environment import EnvConfig
from gtrxl.envs import TimeStep
from gtrxl.envs.factory import open_as
from tests.helpers import Counter


class JaxCounter:
    observation_space, action_space = Counter.observation_space, Counter.action_space

    def reset(self, key):
        return 0, TimeStep(jnp.zeros(1))

    def step(self, key, t, action):
        return t + 1, TimeStep(jnp.ones(1) + t, t + 1, truncated=t == 2)


def open_env(env, kwargs, mask_key, **options):
    return open_as(EnvConfig(action_mask_key=mask_key, **options), env, kwargs)


def play(factory, num_steps, size=2, seed=0, workers=False, action=0):
    """The next observation and the transition of each step, under one discrete action."""
    compiled = jax.jit if factory.jax_env else lambda function: function
    with closing(factory.vector(size, workers, seed)) as vector:
        state, _ = compiled(vector.reset)(seed + np.arange(size, dtype=np.uint32))
        step, steps = compiled(vector.step), []
        for _ in range(num_steps):
            state, *results = step(state, np.full(size, action, np.int32))
            steps.append(jax.device_get(results))
    return steps


def column(steps, name):
    """A field of the transitions, as [B, T]."""
    return np.stack([getattr(transition, name) for _, transition in steps], 1)
