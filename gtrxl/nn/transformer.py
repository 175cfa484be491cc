"""The Gated Transformer-XL (Parisotto et al. 2019).

With E a layer's input, Mem its earlier inputs, A attention and f a two-layer ReLU MLP:

    norm_position="pre"    Y = g1(E, ReLU(A(LN([Mem, E]))))    E' = g2(Y, ReLU(f(LN(Y))))
    norm_position="post"   Y = LN(g1(E, A([Mem, E])))          E' = LN(g2(Y, f(Y)))
"""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gtrxl import options
from gtrxl.nn import kernels, parts
from gtrxl.nn.attention import Attention
from gtrxl.nn.core import check_choice, check_positive, head_size
from gtrxl.nn.kernels.attention import FastAttention
from gtrxl.nn.kernels.layers import Dense
from gtrxl.nn.window import WindowCore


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
        out = out.astype(x.dtype)
        return kernels.stored(out) if x.ndim > 2 else out  # a single step has too little to store

    return join


class GTrXL(WindowCore):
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
        position: "relative", "rotary", "alibi", "anchored", "anchored_lag", or "none" for
            attention by content alone; or a class, partial or function that makes a `Position`.
        dtype: of the matrix products. Parameters, softmax, the stream and memory stay float32.
        remat: recompute each layer in the backward pass, to save memory.
        attention_scale: multiplies the scores. Above 1, one slot can stand out of a long memory.
        implementation: "plain" runs `nn/attention.py` as it is written, so `jvp` and `jacfwd` work.
            "auto" computes the same with a KV cache, and at linear cost in long sequences.
        num_kv_heads: G, the heads of keys and values, each shared by H / G heads; by default H.
        attention: what turns scores into weights: "softmax" or "sink"; or a class, partial or
            function that makes a Flax module `(scores, mask) -> weights`.
        qk_norm: scale each query and key to a root mean square of 1, times a learned gain.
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
    attention: str | parts.Make = "softmax"
    qk_norm: bool = False

    def __post_init__(self) -> None:
        gate = parts.maker("gate", self.gate)
        parts.maker("position", self.position)
        parts.maker("attention", self.attention)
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
        head_size(self)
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
                    head_dim=head_size(self),
                    memory_length=self.memory_length,
                    make_position=position,
                    make_weighing=parts.maker("attention", self.attention),
                    qk_norm=self.qk_norm,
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
