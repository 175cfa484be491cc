"""A core whose layers each read their own last M inputs: GTrXL's frame, and the convolution's."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from gtrxl import options
from gtrxl.nn.core import Core, as_flags, check_input, check_memory, stream_dtype
from gtrxl.nn.memory import Memory, append, history_lengths
from gtrxl.nn.padding import moved, padding_last, real_first


@struct.dataclass
class Cache:
    """What `step` works on. Its layout is private."""

    layers: tuple[Any, ...]  # each from its layer's `prefill`
    length: Array  # [B], as Memory.length


class WindowCore(Core):
    """A subclass has a `dtype`, gives M as its `span`, and sets up `layers`.

    Those have `__call__(e, mem, reach)`, `prefill(mem)` and `step(e, cache, reach)`, where `reach`
    is how many earlier steps each step may see.
    """

    embed_dim: int = options.EMBED_DIM
    num_layers: int = options.NUM_LAYERS

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> Memory:
        shape = (batch_size, self.num_layers, self.span, self.embed_dim)
        return Memory(jnp.zeros(shape, stream_dtype(self)), jnp.zeros(batch_size, jnp.int32))

    @nn.nowrap
    def remember(
        self,
        memory: Memory,
        records: Array,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> Memory:
        episode_start = as_flags("episode_start", episode_start, records.shape[:2])
        if (valid := as_flags("valid", valid, records.shape[:2])) is not None:
            records, episode_start, valid = moved(
                (records, episode_start, valid), real_first(valid)
            )
        return append(memory, records, episode_start, valid)

    def __call__(
        self,
        x: Array,
        memory: Memory,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Array, Memory]:
        """`x` [B, T, D] to `y` [B, T, D], and the memory after each row's last real step."""
        return padding_last(self, self._read, x, memory, episode_start, valid)

    def _read(
        self, e: Array, memory: Memory, episode_start: Array, valid: Array | None
    ) -> tuple[Array, Memory]:
        mem, inputs = memory.cleared(), []
        reach = jnp.minimum(history_lengths(memory.length, episode_start, e.shape[1]), self.span)
        for i, layer in enumerate(self.layers):
            inputs.append(e)
            e = layer(e, mem[:, i], reach)
        return e, append(memory, jnp.stack(inputs, 2), episode_start, valid)

    def prefill(self, memory: Memory) -> Cache:
        """The cache: for attention, `memory` as keys and values, under the current weights."""
        check_memory(self, memory, len(memory.length))
        mem = jax.lax.stop_gradient(memory.cleared())
        layers = tuple(layer.prefill(mem[:, i]) for i, layer in enumerate(self.layers))
        return Cache(layers, memory.length)

    def step(
        self, x: Array, cache: Cache, episode_start: Array | None = None
    ) -> tuple[Array, Cache, Array]:
        """`x` [B, D] to `y` [B, D], the next cache, and each layer's input [B, L, D]."""
        check_input(x, "B, D", self.embed_dim)
        if not isinstance(cache, Cache) or cache.length.shape != x.shape[:1]:
            raise ValueError(
                f"step needs the cache that prefill makes of a memory of {len(x)} rows"
            )
        episode_start = as_flags("episode_start", episode_start, x.shape[:1])
        reach = cache.length if episode_start is None else jnp.where(episode_start, 0, cache.length)
        e, inputs, caches = jnp.asarray(x, stream_dtype(self)), [], []
        for layer, before in zip(self.layers, cache.layers, strict=True):
            inputs.append(e)
            e, after = layer.step(e, before, reach)
            caches.append(after)
        return e, Cache(tuple(caches), jnp.minimum(reach + 1, self.span)), jnp.stack(inputs, 1)
