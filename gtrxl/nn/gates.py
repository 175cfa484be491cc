"""The gates of Parisotto et al. 2019, which stand where a transformer has residual connections.

A gate is any Flax module `g(x, y)` that joins the stream `x` and a sub-layer's output `y`, both
[..., D], one step at a time.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gtrxl.nn.kernels.layers import Dense


class Gate(nn.Module):
    """Helpers for writing a gate. The `GTrXL` that holds it sets `dtype` to its own."""

    dtype: Any = jnp.float32

    def linear(self, name: str, x: Array) -> Array:
        """`x` through the learned square matrix of this name."""
        return Dense(x.shape[-1], use_bias=False, dtype=self.dtype, name=name)(x).astype(x.dtype)

    def offset(self, start: float, like: Array) -> Array:
        """The learned bias `b`, shaped as `like`."""
        b = self.param("b", nn.initializers.constant(start), like.shape[-1:], jnp.float32)
        return jnp.broadcast_to(b, like.shape)

    def openness(self, z: Array) -> Array:
        """Sow `z` for traces, and return it: 0 lets the stream pass untouched, 1 is wide open."""
        self.sow("intermediates", "openness", z)
        return z


class Residual(Gate):
    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        self.openness(jnp.ones_like(x))
        return x + y


class InputGate(Gate):
    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        z = self.openness(1 - nn.sigmoid(self.linear("W", x)))
        return (1 - z) * x + y


class OutputGate(Gate):
    bias: float = 1.0

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        z = self.openness(nn.sigmoid(self.linear("W", x) - self.offset(self.bias, x)))
        return x + z * y


class HighwayGate(Gate):
    bias: float = 1.0

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        z = self.openness(1 - nn.sigmoid(self.linear("W", x) + self.offset(self.bias, x)))
        return (1 - z) * x + z * y


class SigTanhGate(Gate):
    bias: float = 1.0

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        z = self.openness(nn.sigmoid(self.linear("W", y) - self.offset(self.bias, x)))
        return x + z * jnp.tanh(self.linear("U", y))


class GRUGate(Gate):
    bias: float = 2.0

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        linear, b = self.linear, self.offset(self.bias, x)
        r = nn.sigmoid(linear("Wr", y) + linear("Ur", x))
        z = self.openness(nn.sigmoid(linear("Wz", y) + linear("Uz", x) - b))
        h = jnp.tanh(linear("Wg", y) + linear("Ug", r * x))
        return (1 - z) * x + z * h
