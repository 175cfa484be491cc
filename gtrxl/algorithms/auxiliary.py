"""Auxiliary losses: Flax modules from the core's output and their views to a loss [B, T]."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from gymnasium.spaces import Box
from jax import Array

from gtrxl.data import View, Window
from gtrxl.envs import Spec, spaces
from gtrxl.envs.encoding import action_numbers, as_numbers


class RewardLoss(nn.Module):
    """Predict the step's own reward, standardised over the rollout.

    A hidden layer gives a number for each option of each choice, and those of the action taken
    are summed. Real-valued actions go into the hidden layer, and add one more number.
    """

    spec: Spec
    hidden_dim: int = 64
    views = (("action", View("action")), ("reward", View("standard_reward")))

    @nn.compact
    def __call__(self, y: Array, inputs: dict[str, Window]) -> Array:
        taken, real = _action(self.spec, inputs["action"])
        if self.spec.continuous:
            taken = jnp.concatenate([taken, jnp.ones_like(y[..., :1])], axis=-1)
        hidden = nn.relu(nn.Dense(self.hidden_dim)(jnp.concatenate([y, real], axis=-1)))
        predicted = (nn.Dense(taken.shape[-1])(hidden) * taken).sum(-1)
        return 0.5 * (predicted - inputs["reward"].values) ** 2


class NextObsLoss(nn.Module):
    """Predict the next observation from the action: half the mean squared error of its numbers.

    With `symlog`, a Box's x is predicted as sign(x) log(1 + |x|), so that large ones cannot swamp
    the other losses.
    """

    spec: Spec
    hidden_dim: int = 64
    symlog: bool = True
    views = (("action", View("action")), ("next", View("obs", 1)))

    @nn.compact
    def __call__(self, y: Array, inputs: dict[str, Window]) -> Array:
        target = _numbers(self.spec, inputs["next"], self.symlog)
        known = jnp.concatenate([y, *_action(self.spec, inputs["action"])], axis=-1)
        predicted = nn.Dense(target.shape[-1])(nn.relu(nn.Dense(self.hidden_dim)(known)))
        return 0.5 * ((predicted - target) ** 2).mean(-1)


class RNDLoss(nn.Module):
    """Random network distillation (Burda et al. 2018): a loss that is high where a step is new.

    A predictor learns what a fixed random network makes of the next observation. That network is
    no parameter, so no optimiser can move it, and it is the same in every run.
    """

    spec: Spec
    hidden_dim: int = 16
    views = (("next", View("obs", 1)),)

    @nn.compact
    def __call__(self, y: Array, inputs: dict[str, Window]) -> Array:
        x = _numbers(self.spec, inputs["next"], symlog=True)
        draw, (first, second) = nn.initializers.he_normal(), jax.random.split(jax.random.key(0))
        hidden = nn.relu(x @ draw(first, (x.shape[-1], self.hidden_dim), x.dtype))
        target = hidden @ draw(second, (self.hidden_dim, self.hidden_dim), x.dtype)
        predicted = nn.Dense(self.hidden_dim)(nn.relu(nn.Dense(self.hidden_dim)(x)))
        return 0.5 * ((predicted - target) ** 2).mean(-1)


def _numbers(spec: Spec, obs: Window, symlog: bool) -> Array:
    """An observation as one vector for each step."""
    parts = []
    for _, leaf, x in spaces.leaves(spec.observation_space, obs.values):
        x = as_numbers(leaf, x)
        parts.append(jnp.sign(x) * jnp.log1p(abs(x)) if symlog and isinstance(leaf, Box) else x)
    return _joined(parts, obs.real)


def _action(spec: Spec, action: Window) -> tuple[Array, Array]:
    """The choices, one-hot, and the real numbers: each [B, T, ...]."""
    parts = [(leaf, x) for _, leaf, x in spaces.leaves(spec.action_space, action.values)]
    return (
        _joined([action_numbers(s, x) for s, x in parts if not isinstance(s, Box)], action.real),
        _joined([action_numbers(s, x) for s, x in parts if isinstance(s, Box)], action.real),
    )


def _joined(parts: list[Array], like: Array) -> Array:
    flat = [x.reshape(*like.shape[:2], -1) for x in parts]
    return jnp.concatenate([jnp.zeros((*like.shape[:2], 0), jnp.float32), *flat], axis=-1)
