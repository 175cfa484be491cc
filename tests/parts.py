"""A part for each seam, written as a user would."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gymnasium import spaces

import gtrxl
from gtrxl.algorithms import Algorithm
from gtrxl.data import View
from gtrxl.envs import TimeStep


class Mix(gtrxl.nn.Gate):
    @nn.compact
    def __call__(self, x, y):
        z = self.openness(nn.sigmoid(nn.Dense(x.shape[-1])(y)))
        return (1 - z) * x + z * y


class Plain(nn.Module):
    """A gate that says nothing of how open it is."""

    def __call__(self, x, y):
        return x + y


class Table(gtrxl.nn.Position):
    @nn.compact
    def bias(self, lags, num_heads):
        return self.param("table", nn.initializers.zeros, (num_heads, len(lags)))[:, lags]


class Leaky(gtrxl.nn.RecurrentCore):
    embed_dim: int

    @nn.nowrap
    def initial_memory(self, batch_size):
        return jnp.zeros((batch_size, self.embed_dim))

    def cell(self, carry, x):
        return 0.5 * carry + x, carry + x


class Linear(nn.Module):
    embed_dim: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, inputs, valid, train):
        return self.gain * nn.Dense(self.embed_dim)(inputs["obs"].values[:, :, -1])


def network(config, spec):
    return gtrxl.build_network(config, spec).clone(value=gtrxl.nn.ValueHead(gtrxl.nn.MLP((2,))))


class Cosine(nn.Module):
    """Divides by zero wherever its target is blank."""

    views = (("next", View("obs", 1)), ("before", View("action", -2)))

    @nn.compact
    def __call__(self, y, inputs):
        target = inputs["next"].values
        guess = nn.Dense(target.shape[-1])(y + inputs["before"].values[..., None])
        return (guess * target / jnp.linalg.norm(target, axis=-1, keepdims=True)).sum(-1)


class A2C(Algorithm):
    gamma: float
    bonus: float = 0.0

    def initial_state(self):
        return {"steps": 0}

    def prepare(self, experience):
        advantage = experience.advantages(self.gamma, 1.0)
        return experience.action, advantage, advantage + experience.value

    def loss(self, policy, value, targets):
        action, advantage, returns = targets
        error = (value - returns) ** 2
        gain = advantage * policy.log_prob(action) + self.bonus * policy.entropy()
        return error - gain, {"error": error}

    def after_minibatch(self, means):
        return self.with_state(steps=self.state["steps"] + 1)


def injected(rate, b1=0.9):
    return optax.inject_hyperparams(optax.adam)(learning_rate=rate, b1=b1)


class Journal:
    events: list = []  # noqa: RUF012

    def __init__(self, global_step=None):
        self.events.append(("made", global_step))

    def open(self, config):
        self.events.append(("open", config.seed))

    def log(self, row):
        self.events.append(("log", row["global_step"]))

    def close(self):
        self.events.append(("close", None))


@dataclass(frozen=True)
class Aim:
    """One step, which pays for a real number near the observation and for a choice of its sign."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Tuple([spaces.Discrete(2), spaces.Box(-2, 2, (1,), np.float32)])

    def reset(self, key):
        x = jax.random.uniform(key, (1,), jnp.float32, -1, 1)
        return x, TimeStep(x)

    def step(self, key, x, action):
        return x, TimeStep(x, (action[0] == (x[0] > 0)) - (action[1][0] - x[0]) ** 2, True)
