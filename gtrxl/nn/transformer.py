"""The Gated Transformer-XL (Parisotto et al. 2019).

With E a layer's input, Mem its earlier inputs, A attention and f a two-layer ReLU MLP:

    norm_position="pre"    Y = g1(E, ReLU(A(LN([Mem, E]))))    E' = g2(Y, ReLU(f(LN(Y))))
    norm_position="post"   Y = LN(g1(E, A([Mem, E])))          E' = LN(g2(Y, f(Y)))
"""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from gtrxl import options
from gtrxl.masks import blank_out
from gtrxl.nn import parts
from gtrxl.nn.attention import Attention
from gtrxl.nn.core import Core, as_flags, check_choice, check_input, check_like, check_positive
from gtrxl.nn.kernels.attention import FastAttention
from gtrxl.nn.kernels.layers import Dense
from gtrxl.nn.memory import Memory, append, history_lengths, moved, real_first


@struct.dataclass
class Cache:
    """What `step` works on. Its layout is private."""

    layers: tuple[Any, ...]  # each from its attention's `prefill`
    length: Array  # [B], as Memory.length


class Layer(nn.Module):
    """One gated block: attention, then an MLP."""

    attention: Attention
    mlp_dim: int
    gate: parts.Make
    gate_bias: float | None
    norm_position: str
    dtype: Any

    def setup(self) -> None:
        self.norm1 = nn.LayerNorm(use_fast_variance=False)
        self.norm2 = nn.LayerNorm(use_fast_variance=False)
        self.gate1 = parts.make_gate(self.gate, self.gate_bias, self.dtype)
        self.gate2 = parts.make_gate(self.gate, self.gate_bias, self.dtype)
        self.mlp1 = Dense(self.mlp_dim, dtype=self.dtype)
        self.mlp2 = Dense(self.attention.embed_dim, dtype=self.dtype)

    def __call__(self, e: Array, mem: Array, reach: Array) -> Array:
        """E' [B, T, D], from E [B, T, D] and Mem [B, M, D]."""
        a, weights = self.attention(self.pre_norm(e), self.pre_norm(mem), reach)
        self.attention.sow("intermediates", "weights", weights)
        return self.after_attention(e, a)

    def pre_norm(self, x: Array) -> Array:
        return self.norm1(x) if self.norm_position == "pre" else x

    def after_attention(self, e: Array, a: Array) -> Array:
        """E' from E and attention's output A."""
        g1, g2 = _checked(self.gate1), _checked(self.gate2)
        if self.norm_position == "pre":
            y = g1(e, nn.relu(a))
            return g2(y, nn.relu(self.mlp(self.norm2(y))))
        y = self.norm1(g1(e, a))
        return self.norm2(g2(y, self.mlp(y)))

    def mlp(self, y: Array) -> Array:
        return self.mlp2(nn.relu(self.mlp1(y))).astype(y.dtype)

    def prefill(self, mem: Array) -> Any:
        return self.attention.prefill(self.pre_norm(mem))

    def step(self, e: Array, cache: Any, reach: Array) -> tuple[Array, Any]:
        """`__call__` for one step, E [B, D], and the next cache."""
        a, weights, cache = self.attention.step(self.pre_norm(e)[:, None], cache, reach[:, None])
        if weights is not None:
            self.attention.sow("intermediates", "weights", weights[:, :, 0])
        return self.after_attention(e, a[:, 0]), cache


def _checked(gate: Any) -> Callable[[Array, Array], Array]:
    def join(x: Array, y: Array) -> Array:
        out = gate(x, y)
        parts.check_result("gate", gate, "its output", out, x.shape)
        return out.astype(x.dtype)

    return join


class GTrXL(Core):
    """A stack of gated layers in which each step sees itself and the M steps before it.

    Attributes:
        embed_dim: D, the width of inputs and outputs.
        num_layers: L.
        num_heads: H.
        memory_length: M. No parameter's shape depends on it.
        head_dim: K; by default D / H.
        mlp_dim: the MLP's hidden width; by default D.
        gate: "residual", "input", "output", "highway", "sigtanh" or "gru"; or a class, partial
            or function that makes a Flax module `(x, y) -> out`.
        gate_bias: where the gate's bias starts; by default 2 for "gru" and otherwise 1. Your own
            gate gets it as `gate(bias=gate_bias)`.
        norm_position: "pre" or "post".
        position: "relative", "rotary", "alibi", "anchored", or "none" for attention by content
            alone; or a class, partial or function that makes a `Position`.
        dtype: of the matrix products. Parameters, softmax, the stream and memory stay float32.
        remat: recompute each layer in the backward pass, to save memory.
        attention_scale: multiplies the scores. Above 1, one slot can stand out of a long memory.
        implementation: "plain" runs `nn/attention.py` as it is written, so `jvp` and `jacfwd` work.
            "auto" computes the same with a KV cache, and at linear cost in long sequences.
        num_kv_heads: G, the heads of keys and values, each shared by H / G heads; by default H.
    """

    embed_dim: int = options.EMBED_DIM
    num_layers: int = options.NUM_LAYERS
    num_heads: int = options.NUM_HEADS
    memory_length: int = options.MEMORY_LENGTH
    head_dim: int | None = None
    mlp_dim: int | None = None
    gate: str | parts.Make = options.GATE
    gate_bias: float | None = None
    norm_position: str = options.NORM_POSITION
    position: str | parts.Make = options.POSITION
    dtype: Any = jnp.float32
    remat: bool = False
    attention_scale: float = 1.0
    implementation: str = "auto"
    _: KW_ONLY
    num_kv_heads: int | None = None

    def __post_init__(self) -> None:
        gate = parts.maker("gate", self.gate)
        parts.maker("position", self.position)
        if self.gate_bias is not None and not parts.takes_bias(gate):
            raise ValueError(
                f"gate_bias is set, but gate {parts.name_of(self.gate)} takes no `bias`"
            )
        check_choice("norm_position", self.norm_position, options.NormPosition)
        check_choice("implementation", self.implementation, options.Implementation)
        check_positive(self, "embed_dim", "num_layers", "num_heads", "head_dim", "mlp_dim")
        check_positive(self, "num_kv_heads")
        if self.num_heads % (self.num_kv_heads or 1):
            raise ValueError(
                f"num_kv_heads ({self.num_kv_heads}) must divide num_heads ({self.num_heads})"
            )
        if self.memory_length < 0:
            raise ValueError(f"memory_length is {self.memory_length}, expected at least 0")
        if not self.attention_scale > 0:
            raise ValueError(f"attention_scale is {self.attention_scale}, expected more than 0")
        if self.head_dim is None and self.embed_dim % self.num_heads:
            raise ValueError(
                f"num_heads ({self.num_heads}) must divide embed_dim ({self.embed_dim}) "
                "unless head_dim is given"
            )
        super().__post_init__()

    def setup(self) -> None:
        gate = parts.maker("gate", self.gate)
        position = parts.maker("position", self.position)
        attention = Attention if self.implementation == "plain" else FastAttention
        layer = nn.remat(Layer) if self.remat else Layer
        self.layers = [
            layer(
                attention=attention(
                    embed_dim=self.embed_dim,
                    num_heads=self.num_heads,
                    num_kv_heads=self.num_kv_heads or self.num_heads,
                    head_dim=self.head_dim or self.embed_dim // self.num_heads,
                    memory_length=self.memory_length,
                    make_position=position,
                    attention_scale=self.attention_scale,
                    dtype=self.dtype,
                    parent=None,
                ),
                mlp_dim=self.mlp_dim or self.embed_dim,
                gate=gate,
                gate_bias=self.gate_bias,
                norm_position=self.norm_position,
                dtype=self.dtype,
            )
            for _ in range(self.num_layers)
        ]

    @property
    def span(self) -> int:
        return self.memory_length

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> Memory:
        shape = (batch_size, self.num_layers, self.memory_length, self.embed_dim)
        return Memory(jnp.zeros(shape, self._stream_dtype), jnp.zeros(batch_size, jnp.int32))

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
        check_input(x, "B, T, D", self.embed_dim)
        mem = self._mem(memory, len(x))
        episode_start = as_flags("episode_start", episode_start, x.shape[:2])
        valid = as_flags("valid", valid, x.shape[:2])
        e, inputs = blank_out(valid, jnp.asarray(x, self._stream_dtype)), []
        real = valid
        if valid is not None:  # padding goes last, where no real step sees it
            places = real_first(valid)
            e, episode_start, real = moved((e, episode_start, valid), places)
        reach = history_lengths(memory.length, episode_start, x.shape[1])
        reach = jnp.minimum(reach, self.memory_length)
        for i, layer in enumerate(self.layers):
            inputs.append(e)
            e = layer(e, mem[:, i], reach)
        if valid is not None:
            e = blank_out(valid, e.at[places].get(unique_indices=True, mode="promise_in_bounds"))
        return e, append(memory, jnp.stack(inputs, 2), episode_start, real)

    def prefill(self, memory: Memory) -> Cache:
        """The KV cache: `memory` as keys and values, under the current weights."""
        mem = self._mem(memory, len(memory.length))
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
        e, inputs, caches = jnp.asarray(x, self._stream_dtype), [], []
        for layer, before in zip(self.layers, cache.layers, strict=True):
            inputs.append(e)
            e, after = layer.step(e, before, reach)
            caches.append(after)
        cache = Cache(tuple(caches), jnp.minimum(reach + 1, self.memory_length))
        return e, cache, jnp.stack(inputs, 1)

    @property
    def _stream_dtype(self) -> Any:
        return jnp.promote_types(self.dtype, jnp.float32)

    def _mem(self, memory: Memory, batch_size: int) -> Array:
        check_like("memory", memory, jax.eval_shape(lambda: self.initial_memory(batch_size)))
        return jax.lax.stop_gradient(memory.cleared())
