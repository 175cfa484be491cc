"""`implementation="auto"`: attention with a KV cache, and at linear cost in long sequences.

No equation is here. This chooses which keys each query meets, and hands both to the definition.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl import backend
from gtrxl.nn import kernels
from gtrxl.nn.attention import Attention
from gtrxl.nn.kernels import fused
from gtrxl.nn.kernels.einsum import einsum
from gtrxl.nn.positions import Encoding

BLOCK = 128  # the most queries in a block
LEAST_SLOTS = 64  # a shorter memory is not worth a program of its own


class KVCache(NamedTuple):
    """A ring of M + 1 slots, in which each step overwrites the oldest.

    Shifting the slots instead makes acting 2.4 times as slow at the long shape.
    """

    keys: Array  # [B, H, M + 1, K]
    values: Array  # [B, H, M + 1, K]
    slot: Array  # [], the next to write
    encoding: Encoding

    def rows(self) -> tuple[Array, Array]:
        """The M newest keys and values, oldest first, after one step from a new cache."""
        return self.keys[:, :, 1:], self.values[:, :, 1:]

    def with_rows(self, rows: tuple[Array, Array]) -> "KVCache":
        """A new cache, holding these M keys and values in place of its own."""
        return self._replace(keys=_padded(rows[0], 2, 0, 1), values=_padded(rows[1], 2, 0, 1))


class FastAttention(Attention):
    def __call__(self, e: Array, mem: Array, reach: Array) -> tuple[Array, Array | None]:
        """With the shortest of a few lengths of memory that holds all in reach.

        Without this, gradients take twice as long at the long shape, in episodes of 30 steps.
        """
        slots, lengths = self.memory_length, self.lengths

        def newest(n: int) -> tuple[Array, Array | None]:
            return Attention.__call__(self, e, kernels.stored(mem[:, slots - n :]), reach)

        if len(lengths) == 1:
            return newest(slots)
        # No query of a block sees further back than its first does.
        enough = jnp.stack([reach[:, :: _block_size(e.shape[1], n)].max() <= n for n in lengths])
        return jax.lax.switch(enough.argmax(), [partial(newest, n) for n in lengths])

    def attend(
        self, q: Array, k: Array, val: Array, i: Any, j: Any, reach: Array, encoding: Encoding
    ) -> tuple[Array, Array | None]:
        """In blocks of queries, each with only the keys that it can reach."""
        (batch, steps), slots = reach.shape, len(j) - len(i)
        size = _block_size(steps, slots)
        blocks = math.ceil(steps / size)

        def cut(x: Array, overlap: int = 0) -> Array:
            """[B, overlap + T, ...] to [B * blocks, overlap + size, ...]."""
            if blocks == 1:
                return x
            x = _padded(x, 1, 0, blocks * size - steps)
            pieces = [x[:, t : t + overlap + size] for t in range(0, blocks * size, size)]
            return jax.lax.collapse(kernels.stored(jnp.stack(kernels.stored(pieces), axis=1)), 0, 2)

        def join(x: Array) -> Array:
            return x.reshape(batch, blocks * size, *x.shape[2:])[:, :steps]

        block = cut(q), cut(k, slots), cut(val, slots), i[:size], j[: slots + size], cut(reach)
        if backend.on_accelerator() and not self.is_recording and fused.equals_definition(self):
            return join(fused.attend(self, *block)), None
        with jax.softmax_custom_jvp(True):  # the default in JAX 0.12. Without: +16%, long shape
            heads, weights = super().attend(*block, encoding)
        return join(heads), None if weights is None else join(weights.swapaxes(1, 2)).swapaxes(1, 2)

    def prefill(self, mem: Array) -> KVCache:
        k, v = (x.astype(self.dtype).swapaxes(1, 2) for x in self.keys_and_values(mem))
        return KVCache(k, v, jnp.int32(self.memory_length), self.encoding()).with_rows((k, v))

    def step(self, e: Array, cache: KVCache, reach: Array) -> tuple[Array, Array | None, KVCache]:
        """Reading only the slots in reach makes acting 1.6 times as fast at the long shape."""
        slots, (keys, values, slot, encoding) = self.memory_length + 1, cache
        key, value = (x.astype(self.dtype).swapaxes(1, 2) for x in self.keys_and_values(e))
        keys = jax.lax.dynamic_update_slice_in_dim(keys, key, slot, axis=2)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, slot, axis=2)
        q, i = self.queries(e), np.array([self.memory_length])  # so that places stay small

        def newest(n: int) -> tuple[Array, Array | None]:
            k, v = keys, values
            j: Any = (jnp.arange(slots) - slot - 1) % slots
            if n < self.memory_length:
                j = np.arange(slots)[-n - 1 :]
                k, v = (
                    x.at[:, :, (j + slot + 1) % slots].get(mode="promise_in_bounds") for x in (k, v)
                )
            k, v = (x.swapaxes(1, 2).astype(e.dtype) for x in (k, v))
            return Attention.attend(self, q, k, v, i, j, reach, encoding)

        # One row may be an export's. With XLA's newer code, gathering costs more than it saves.
        lengths = self.lengths if len(e) > 1 and backend.OLDER_CODEGEN else [self.memory_length]
        enough = reach.max() <= np.array(lengths)
        heads, weights = jax.lax.switch(enough.argmax(), [partial(newest, n) for n in lengths])
        return self.output(heads), weights, KVCache(keys, values, (slot + 1) % slots, encoding)

    @property
    def lengths(self) -> list[int]:
        """Of memory to choose from. On an accelerator, choosing would wait for the host."""
        slots = self.memory_length
        if self.is_recording or backend.on_accelerator():
            return [slots]
        shorter = slots // 8, max(2 * slots // 5, LEAST_SLOTS)
        return [n for n in shorter if LEAST_SLOTS <= n <= slots // 2] + [slots]

    @property
    def is_recording(self) -> bool:
        """Whether parameters are being made or a trace taken, which need the ordinary path."""
        return self.is_initializing() or self.is_mutable_collection("intermediates")

    def einsum(self, axes: str, a: Array, b: Array) -> Array:
        one_query = "q" in axes and a.shape[axes.index("q")] == 1
        product = jnp.einsum if one_query or backend.on_accelerator() else einsum
        x, y = a.astype(self.dtype), b.astype(self.dtype)
        if not one_query and a.shape[1] > 1:  # of a sequence
            x, y = kernels.stored(x), kernels.stored(y)
        if ",bwhk" not in axes or self.num_kv_heads == self.num_heads:
            return product(axes, x, y).astype(a.dtype)
        # The n heads of a group read their keys or values together, and no copy is made.
        of_a, out = axes.split(",bwhk->")
        x = x.reshape(*x.shape[: of_a.index("h")], y.shape[2], -1, *x.shape[of_a.index("h") + 1 :])
        z = product(f"{of_a.replace('h', 'hn')},bwhk->{out.replace('h', 'hn')}", x, y)
        return jax.lax.collapse(z, out.index("h"), out.index("h") + 2).astype(a.dtype)

    def dot_at_lags(self, q: Array, r: Array, lag: Any) -> Array:
        """Transformer-XL's relative shift, if the lags are those of steps in order.

        Without it, gradients take 1.5 to 3.5 times as long at the long shape.
        """
        (steps, width), j = lag.shape, np.arange(lag.shape[1])
        if not (isinstance(lag, np.ndarray) and np.array_equal(lag, j[-steps:, None] - j)):
            return super().dot_at_lags(q, r, lag)
        r = r[..., :width][..., ::-1]
        r = _padded(r, 2, width - r.shape[2], 1)  # for the lags W - 1 down to -1
        by_lag = self.einsum("bqhk,hkw->hbqw", q, r)
        # Read in rows that are one shorter, each query's row lies one further right than the last.
        flat = jax.lax.collapse(by_lag, 2, 4)
        _, by_key, _ = jnp.split(flat, [steps - 1, steps - 1 + steps * width], axis=2)
        return by_key.reshape(*by_lag.shape[:3], width).swapaxes(0, 1)


def _block_size(steps: int, slots: int) -> int:
    """For the least padding. A block as long as the memory would score as many masked keys.

    With `BLOCK` always, gradients take +11% at the long shape, in episodes of 30 steps.
    """
    most = min(BLOCK, max(slots // 2, LEAST_SLOTS))
    return math.ceil(steps / math.ceil(steps / most))


def _padded(x: Array, axis: int, before: int, after: int) -> Array:
    return jnp.pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.ndim)])
