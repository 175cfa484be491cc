"""Cores whose layers follow h_t = decay_t h_(t-1) + drive_t, which is one associative scan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gtrxl import options
from gtrxl.masks import blank_out
from gtrxl.nn.core import check_input, check_positive, stream_dtype
from gtrxl.nn.padding import padding_last
from gtrxl.nn.recurrent import RecurrentCore

Recur = Callable[[Array, Array], Array]  # from each step's decay and drive to its state
Steps = tuple[Array, Array, Array]  # their decay and drive together, and whether they hold a reset


class LinearCore(RecurrentCore):
    """A subclass sets up `layers`, each from `(x, recur)` to its output and its states.

    `dtype` is that of the matrix products; the recurrence and the memory stay float32.
    """

    embed_dim: int = options.EMBED_DIM
    num_layers: int = options.NUM_LAYERS
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        check_positive(self, "embed_dim", "num_layers")
        super().__post_init__()

    @nn.nowrap
    def times(self, a: Array, b: Array) -> Array:
        return a * b

    def cell(self, carry: Array, x: Array) -> tuple[Array, Array]:
        check_input(x, "B, D", self.embed_dim)
        y, states = self._through(x, carry, lambda h, decay, drive: self.times(decay, h) + drive)
        return states, y

    def __call__(
        self,
        x: Array,
        memory: Array,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Array, Array]:
        return padding_last(self, self._read, x, memory, episode_start, valid)

    def _read(
        self, x: Array, memory: Array, episode_start: Array, valid: Array | None
    ) -> tuple[Array, Array]:
        def after(h: Array, steps: Steps) -> Array:
            decay, drive, reset = steps
            return self.times(decay, blank_out(~reset, h)) + drive

        def joined(first: Steps, later: Steps) -> Steps:
            return self.times(later[0], first[0]), after(first[1], later), first[2] | later[2]

        def scan(h: Array, decay: Array, drive: Array) -> Array:
            so_far = jax.lax.associative_scan(joined, (decay, drive, episode_start), axis=1)
            return after(jnp.broadcast_to(h[:, None], drive.shape), so_far)

        y, records = self._through(x, memory, scan)
        return y, self.remember(memory, records, episode_start, valid)

    def _through(self, x: Array, memory: Array, recur: Callable[..., Array]) -> tuple[Array, Array]:
        """The last layer's output, and every layer's states."""
        x, states = jnp.asarray(x, stream_dtype(self)), []
        for i, layer in enumerate(self.layers):
            x, h = layer(x, partial(recur, jnp.asarray(memory[:, i], x.dtype)))
            states.append(h)
        return x, jnp.stack(states, axis=x.ndim - 1)
