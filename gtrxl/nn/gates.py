"""The gates of Parisotto et al. 2019, which stand where a transformer has residual connections.

A gate is any Flax module `g(x, y)` that joins the stream `x` and a sub-layer's output `y`, both
[..., D], one step at a time. In the equations, s is the sigmoid.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gtrxl.nn.kernels.layers import matmuls


class Matrix(nn.Module):
    @nn.compact
    def __call__(self, width: int) -> Array:
        return self.param("kernel", nn.initializers.lecun_normal(), (width, width), jnp.float32)


class Gate(nn.Module):
    """Helpers for writing a gate. The `GTrXL` that holds it sets `dtype` to its own."""

    dtype: Any = jnp.float32

    def linear(self, x: Array, *names: str) -> list[Array]:
        """`x` through a learned square matrix for each name."""
        ws = [Matrix(name=name)(x.shape[-1]).astype(self.dtype) for name in names]
        return [y.astype(x.dtype) for y in matmuls(x.astype(self.dtype), ws)]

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
    """s(W x) x + y"""

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        [w_x] = self.linear(x, "W")
        z = self.openness(1 - nn.sigmoid(w_x))
        return (1 - z) * x + y


class OutputGate(Gate):
    """x + s(W x - b) y"""

    bias: float = 1.0

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        [w_x] = self.linear(x, "W")
        z = self.openness(nn.sigmoid(w_x - self.offset(self.bias, x)))
        return x + z * y


class HighwayGate(Gate):
    """s(W x + b) x + (1 - s(W x + b)) y"""

    bias: float = 1.0

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        [w_x] = self.linear(x, "W")
        z = self.openness(1 - nn.sigmoid(w_x + self.offset(self.bias, x)))
        return (1 - z) * x + z * y


class SigTanhGate(Gate):
    """x + s(W y - b) tanh(U y)"""

    bias: float = 1.0

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        w_y, u_y = self.linear(y, "W", "U")
        z = self.openness(nn.sigmoid(w_y - self.offset(self.bias, x)))
        return x + z * jnp.tanh(u_y)


class GRUGate(Gate):
    """(1 - z) x + z tanh(Wg y + Ug (r x)), with r = s(Wr y + Ur x) and z = s(Wz y + Uz x - b)"""

    bias: float = 2.0

    @nn.compact
    def __call__(self, x: Array, y: Array) -> Array:
        wr_y, wz_y, wg_y = self.linear(y, "Wr", "Wz", "Wg")
        ur_x, uz_x = self.linear(x, "Ur", "Uz")
        r = nn.sigmoid(wr_y + ur_x)
        z = self.openness(nn.sigmoid(wz_y + uz_x - self.offset(self.bias, x)))
        [ug_rx] = self.linear(r * x, "Ug")
        return (1 - z) * x + z * jnp.tanh(wg_y + ug_rx)
