"""The minimal GRU (Feng et al. 2024): h_t = (1 - z_t) h_(t-1) + z_t g_t.

z and g depend on the input alone, so a sequence is one associative scan.
"""

from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gtrxl.nn.core import stream_dtype
from gtrxl.nn.encoders import FeedForward
from gtrxl.nn.kernels.layers import Dense
from gtrxl.nn.linear import LinearCore, Recur


def _spread(key: Array, shape: tuple[int], dtype: Any) -> Array:
    """Biases of z, for memories of 2 to 150 steps."""
    return jnp.linspace(0, -5, *shape, dtype=dtype)


class Block(nn.Module):
    """x + W h, and then an MLP."""

    dtype: Any

    @nn.compact
    def __call__(self, x: Array, recur: Recur) -> tuple[Array, Array]:
        dense = partial(Dense, x.shape[-1], dtype=self.dtype)
        u = nn.LayerNorm(use_fast_variance=False, name="norm")(x)
        z = nn.sigmoid(dense(bias_init=_spread, name="z")(u).astype(x.dtype))
        h = recur(1 - z, z * dense(name="g")(u))
        return FeedForward(self.dtype, name="mlp")(x + dense(name="out")(h)), h


class MinGRU(LinearCore):
    """Stacked minGRU blocks. The memory is [B, L, D]."""

    def setup(self) -> None:
        self.layers = [Block(self.dtype) for _ in range(self.num_layers)]

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> Array:
        return jnp.zeros((batch_size, self.num_layers, self.embed_dim), stream_dtype(self))
