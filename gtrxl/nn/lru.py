"""The Linear Recurrent Unit (Orvieto et al. 2023): h_t = lambda h_(t-1) + gamma B x_t.

`lambda` is complex and diagonal, so a sequence is one associative scan. Complex numbers are kept
as real arrays [..., 2, D], the real part first, which any optimiser, file or runtime can hold.
"""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.nn.core import stream_dtype
from gtrxl.nn.linear import LinearCore, Recur

RADII = (0.9, 0.999)  # the ring in which `lambda` starts: memories of 10 to 1,000 steps


def _log_rate(key: Array, width: int) -> Array:
    squared = jax.random.uniform(key, (width,), jnp.float32, RADII[0] ** 2, RADII[1] ** 2)
    return jnp.log(-0.5 * jnp.log(squared))


def _log_phase(key: Array, width: int) -> Array:
    return jnp.log(jax.random.uniform(key, (width,), jnp.float32, 1e-4, 2 * jnp.pi))


class Block(nn.Module):
    """x + GLU(GELU(LRU(LN(x)))), and the states that `recur(lambda, drive)` gave on the way."""

    dtype: Any

    @nn.compact
    def __call__(self, x: Array, recur: Recur) -> tuple[Array, Array]:
        width, shape = x.shape[-1], (*x.shape[:-1], 2, x.shape[-1])
        dense = partial(nn.Dense, dtype=self.dtype)
        rate = jnp.exp(self.param("nu_log", _log_rate, width))
        phase = jnp.exp(self.param("theta_log", _log_phase, width))
        decay = jnp.exp(-rate)[None] * jnp.stack([jnp.cos(phase), jnp.sin(phase)])
        # It starts at sqrt(1 - |lambda|^2), which keeps the state at the input's scale.
        gamma = jnp.exp(self.param("gamma_log", lambda _: 0.5 * jnp.log(-jnp.expm1(-2 * rate))))
        skip = self.param("D", nn.initializers.normal(1.0), (width,), jnp.float32)

        u = nn.LayerNorm(use_fast_variance=False, name="norm")(x)
        halved = nn.initializers.variance_scaling(0.5, "fan_in", "normal")
        drive = dense(2 * width, use_bias=False, kernel_init=halved, name="B")(u).reshape(shape)
        drive = jnp.broadcast_to(gamma, shape) * drive.astype(x.dtype)
        h = recur(jnp.broadcast_to(decay.astype(x.dtype), shape), drive)
        y = dense(width, use_bias=False, name="C")(jax.lax.collapse(h, h.ndim - 2))
        y = nn.gelu(y + jnp.broadcast_to(skip, u.shape) * u)
        return x + nn.glu(dense(2 * width, name="glu")(y)), h


class LRU(LinearCore):
    """Stacked LRU blocks, each with D complex states. The memory is [B, L, 2, D]."""

    def setup(self) -> None:
        self.layers = [Block(self.dtype) for _ in range(self.num_layers)]

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> Array:
        return jnp.zeros((batch_size, self.num_layers, 2, self.embed_dim), stream_dtype(self))

    @nn.nowrap
    def times(self, a: Array, b: Array) -> Array:
        """The complex product."""
        (a_re, a_im), (b_re, b_im) = jnp.unstack(a, axis=-2), jnp.unstack(b, axis=-2)
        return jnp.stack([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], axis=-2)
