"""The Linear Recurrent Unit (Orvieto et al. 2023): h_t = lambda h_(t-1) + gamma B x_t.

`lambda` is complex and diagonal, so a sequence is one associative scan. Complex numbers are kept
as real arrays [..., 2, D], the real part first, which any optimiser, file or runtime can hold.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gtrxl import options
from gtrxl.masks import blank_out, select
from gtrxl.nn.core import as_flags, check_input, check_like, check_positive
from gtrxl.nn.recurrent import RecurrentCore

RADII = (0.9, 0.999)  # the ring in which `lambda` starts: memories of 10 to 1,000 steps


def times(a: Array, b: Array) -> Array:
    """The complex product."""
    (a_re, a_im), (b_re, b_im) = jnp.unstack(a, axis=-2), jnp.unstack(b, axis=-2)
    return jnp.stack([a_re * b_re - a_im * b_im, a_re * b_im + a_im * b_re], axis=-2)


class Transition(NamedTuple):
    """What some steps make of a state h: `decay h + drive`, or `drive` if they hold a reset."""

    decay: Array
    drive: Array
    reset: Array

    def after(self, h: Array) -> Array:
        return times(self.decay, blank_out(~self.reset, h)) + self.drive

    def then(self, later: "Transition") -> "Transition":
        decay = times(later.decay, self.decay)
        return Transition(decay, later.after(self.drive), self.reset | later.reset)


def _log_rate(key: Array, width: int) -> Array:
    squared = jax.random.uniform(key, (width,), jnp.float32, RADII[0] ** 2, RADII[1] ** 2)
    return jnp.log(-0.5 * jnp.log(squared))


def _log_phase(key: Array, width: int) -> Array:
    return jnp.log(jax.random.uniform(key, (width,), jnp.float32, 1e-4, 2 * jnp.pi))


class Block(nn.Module):
    """x + GLU(GELU(LRU(LN(x)))), and the states that `recur(lambda, drive)` gave on the way."""

    dtype: Any

    @nn.compact
    def __call__(self, x: Array, recur: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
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


class LRU(RecurrentCore):
    """Stacked LRU blocks, each with D complex states. The memory is [B, L, 2, D].

    `dtype` is that of the matrix products; the recurrence and the memory stay float32.
    """

    embed_dim: int = options.EMBED_DIM
    num_layers: int = options.NUM_LAYERS
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        check_positive(self, "embed_dim", "num_layers")
        super().__post_init__()

    def setup(self) -> None:
        self.layers = [Block(self.dtype) for _ in range(self.num_layers)]

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> Array:
        shape = (batch_size, self.num_layers, 2, self.embed_dim)
        return jnp.zeros(shape, jnp.promote_types(self.dtype, jnp.float32))

    def cell(self, carry: Array, x: Array) -> tuple[Array, Array]:
        check_input(x, "B, D", self.embed_dim)
        y, states = self._through(x, carry, lambda h, decay, drive: times(decay, h) + drive)
        return states, y

    def __call__(
        self,
        x: Array,
        memory: Array,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Array, Array]:
        check_input(x, "B, T, D", self.embed_dim)
        check_like("memory", memory, self.initial_memory(len(x)))
        episode_start = as_flags("episode_start", episode_start, x.shape[:2])
        valid = as_flags("valid", valid, x.shape[:2])
        resets = jnp.zeros(x.shape[:2], bool) if episode_start is None else episode_start

        def scan(h: Array, decay: Array, drive: Array) -> Array:
            steps = Transition(decay, drive, resets)
            if valid is not None:  # padding leaves the state as it is
                one = jnp.zeros_like(decay).at[..., 0, :].set(1)
                steps = Transition(select(valid, decay, one), *blank_out(valid, (drive, resets)))
            so_far = jax.lax.associative_scan(Transition.then, steps, axis=1)
            return so_far.after(jnp.broadcast_to(h[:, None], drive.shape))

        y, records = self._through(blank_out(valid, x), self.prefill(memory), scan)
        memory = self.remember(memory, records, episode_start, valid)
        return blank_out(valid, y), jax.lax.stop_gradient(memory)

    def _through(self, x: Array, memory: Array, recur: Callable) -> tuple[Array, Array]:
        """The last block's output, and every block's states [..., L, 2, D]."""
        x, states = jnp.asarray(x, jnp.promote_types(self.dtype, jnp.float32)), []
        for i, layer in enumerate(self.layers):
            x, h = layer(x, partial(recur, jnp.asarray(memory[:, i], x.dtype)))
            states.append(h)
        return x, jnp.stack(states, axis=-3)
