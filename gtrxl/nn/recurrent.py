"""Cores whose memory is one carry: LSTM, GRU, none at all, or your own."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gtrxl import options
from gtrxl.masks import PyTree, blank_out, select
from gtrxl.nn.core import Core, as_flags, check_input, check_memory, stream_dtype


def last_real(before: PyTree, steps: PyTree, valid: Array | None) -> PyTree:
    """Each row's last real one of `steps` [B, T, ...]; or where it has none, `before`."""
    if valid is None:
        return jax.tree.map(lambda x: x[:, -1], steps)
    last = jnp.where(valid, jnp.arange(valid.shape[1])[None], -1).max(axis=1)
    rows = jnp.arange(len(valid))
    return select(last >= 0, jax.tree.map(lambda x: x[rows, last], steps), before)


class RecurrentCore(Core):
    """Write `initial_memory` and `cell`; the rest of the contract follows. A record is a carry."""

    def cell(self, carry: PyTree, x: Array) -> tuple[PyTree, Array]:
        """The next carry and the output, for `x` [B, D]."""
        raise NotImplementedError

    @property
    def span(self) -> int:
        return 1

    @nn.nowrap
    def remember(
        self,
        memory: PyTree,
        records: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> PyTree:
        return last_real(memory, records, valid)

    def __call__(
        self,
        x: Array,
        memory: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Array, PyTree]:
        check_input(x, "B, T, D")
        check_memory(self, memory, len(x))
        episode_start = as_flags("episode_start", episode_start, x.shape[:2])
        valid = as_flags("valid", valid, x.shape[:2])

        def advance(core: RecurrentCore, carry: PyTree, inputs: Any) -> tuple[PyTree, Any]:
            x, start, real = inputs
            y, after, record = core.step(x, carry, start)
            return after if real is None else select(real, after, carry), (y, record)

        scan = nn.scan(
            advance,
            variable_broadcast="params",
            split_rngs={"params": False},
            in_axes=1,
            out_axes=1,
        )
        cache, inputs = self.prefill(memory), (blank_out(valid, x), episode_start, valid)
        if x.shape[1] == 1:  # as when initialising, where a scan would be compiled every time
            _, step = advance(self, cache, jax.tree.map(lambda a: a[:, 0], inputs))
            y, records = jax.tree.map(lambda a: a[:, None], step)
        else:
            _, (y, records) = scan(self, cache, inputs)
        memory = self.remember(memory, records, episode_start, valid)
        return blank_out(valid, y), jax.lax.stop_gradient(memory)

    def prefill(self, memory: PyTree) -> PyTree:
        return jax.lax.stop_gradient(memory)

    def step(
        self, x: Array, cache: PyTree, episode_start: Array | None = None
    ) -> tuple[Array, PyTree, PyTree]:
        check_input(x, "B, D")
        if (episode_start := as_flags("episode_start", episode_start, x.shape[:1])) is not None:
            cache = select(episode_start, self.initial_memory(len(x)), cache)
        carry, y = self.cell(cache, x)
        return y, carry, carry


class LSTM(RecurrentCore):
    """Stacked LSTM layers. The memory is (cells, outputs), each [B, L, D].

    The forget gate's bias starts at `forget_bias`. At 0, a new cell halves at each step.
    """

    embed_dim: int = options.EMBED_DIM
    num_layers: int = 1
    dtype: Any = jnp.float32
    forget_bias: float = 1.0

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> tuple[Array, Array]:
        shape = (batch_size, self.num_layers, self.embed_dim)
        return jnp.zeros(shape, stream_dtype(self)), jnp.zeros(shape, stream_dtype(self))

    @nn.compact
    def cell(self, carry: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array]:
        cells, outputs = [], []
        for i in range(self.num_layers):
            layer = nn.OptimizedLSTMCell(self.embed_dim, dtype=self.dtype, name=f"layers_{i}")
            (c, _), x = layer((carry[0][:, i], carry[1][:, i]), x)
            if self.is_initializing():  # Flax starts the biases of all gates alike
                bias = jnp.full(self.embed_dim, self.forget_bias, jnp.float32)
                layer.put_variable("params", "hf", {"bias": bias})
            cells.append(c)
            outputs.append(x)
        return (jnp.stack(cells, 1), jnp.stack(outputs, 1)), x


class GRU(RecurrentCore):
    """Stacked GRU layers. The memory is [B, L, D]."""

    embed_dim: int = options.EMBED_DIM
    num_layers: int = 1
    dtype: Any = jnp.float32

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> Array:
        shape = (batch_size, self.num_layers, self.embed_dim)
        return jnp.zeros(shape, stream_dtype(self))

    @nn.compact
    def cell(self, carry: Array, x: Array) -> tuple[Array, Array]:
        outputs = []
        for i in range(self.num_layers):
            _, x = nn.GRUCell(self.embed_dim, dtype=self.dtype, name=f"layers_{i}")(carry[:, i], x)
            outputs.append(x)
        return jnp.stack(outputs, 1), x


class Memoryless(RecurrentCore):
    """Passes its input on. The memory is [B, 0]."""

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> Array:
        return jnp.zeros((batch_size, 0), jnp.float32)

    def cell(self, carry: Array, x: Array) -> tuple[Array, Array]:
        return carry, x
