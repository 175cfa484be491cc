"""Heads: from a core's output [..., D] to a policy and to a value, both in float32."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl import options
from gtrxl.nn.distributions import Categorical, Combined, Gaussian, Joint
from gtrxl.nn.encoders import MLP, check_width
from gtrxl.nn.kernels.layers import Dense

NEAR_ZERO = nn.initializers.variance_scaling(1e-4, "fan_in", "normal")


def option_grid(choices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Lay the options of all choices out as [C, options]: their flat index, and which exist."""
    sizes = np.array(choices, int)[:, None]
    offsets = np.arange(max(choices, default=1))
    exists = offsets < sizes
    return np.where(exists, np.cumsum(sizes, axis=0) - sizes + offsets, 0), exists


class PolicyHead(nn.Module):
    """[..., D] to a `Joint` distribution that starts close to uniform.

    Attributes:
        choices: the number of options of each discrete choice.
        continuous: the number of real-valued actions.
        hidden: the layers before the output.
        free_log_std: learn the log deviation as a parameter, not as a function of the state.
        log_std_init: where the log deviation starts.
        log_std_bounds: where it is clipped.
        combined: make the choices as one, with a logit for each combination, not independently.
    """

    choices: Sequence[int] = ()
    continuous: int = 0
    hidden: MLP = MLP(())
    free_log_std: bool = True
    log_std_init: float = 0.0
    log_std_bounds: tuple[float, float] = options.LOG_STD_BOUNDS
    _: KW_ONLY
    combined: bool = False

    @nn.compact
    def __call__(self, x: Array, valid: Array | None = None, train: bool = False) -> Joint:
        x = self.hidden(x, valid, train)

        def linear(name: str, width: int) -> Array:
            if width == 0:
                return jnp.zeros((*x.shape[:-1], 0), jnp.float32)
            check_width(self, name, x)
            return Dense(width, self.hidden.use_bias, kernel_init=NEAR_ZERO, name=name)(x)

        combined = self.combined and len(self.choices) > 1
        sizes = [math.prod(self.choices)] if combined else self.choices
        index, exists = option_grid(sizes)
        logits = linear("logits", sum(sizes))
        logits = logits.reshape(*x.shape[:-1], *index.shape) if exists.all() else logits[..., index]
        mean = linear("mean", self.continuous)
        if self.free_log_std and self.continuous:
            log_std = self.param("log_std", nn.initializers.zeros, (self.continuous,), jnp.float32)
        else:
            log_std = linear("log_std", self.continuous)
        log_std = jnp.clip(log_std + self.log_std_init, *self.log_std_bounds)
        mask = jnp.broadcast_to(exists, logits.shape)
        return Joint(
            Combined(logits, mask, tuple(self.choices)) if combined else Categorical(logits, mask),
            Gaussian(mean, jnp.broadcast_to(log_std, mean.shape)),
        )


class ValueHead(nn.Module):
    """[..., D] to [...], through the `hidden` layers."""

    hidden: MLP = MLP(())

    @nn.compact
    def __call__(self, x: Array, valid: Array | None = None, train: bool = False) -> Array:
        x = self.hidden(x, valid, train)
        check_width(self, "value", x)
        return Dense(1, self.hidden.use_bias, name="value")(x)[..., 0]
