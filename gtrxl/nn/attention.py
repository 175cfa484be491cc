"""Multi-head attention over a sliding window: A([Mem, E]) in the paper.

This file is the definition, and `implementation="plain"` runs it as it stands. The default, "auto",
calls these same methods, so a term that you add to `score` takes effect under both.

Axes: b batch, q queries, w keys, d embedding, h heads, k head size.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.nn import parts
from gtrxl.nn.positions import Encoding


def window_mask(i: Any, j: Any, reach: Array) -> Array:
    """[B, Q, W]: the query at `i` [Q] sees the keys at `j` [W] from `i - reach` [B, Q] to `i`."""
    lag = jnp.subtract(i[None, :, None], j[None, None, :])
    return (lag >= 0) & (lag <= reach[:, :, None])


class Attention(nn.Module):
    """Each step attends to itself and to at most M earlier steps of its episode."""

    embed_dim: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    memory_length: int
    make_position: parts.Make
    make_weighing: parts.Make
    qk_norm: bool
    attention_scale: float
    dtype: Any

    def setup(self) -> None:
        init, d = nn.initializers.lecun_normal(), self.embed_dim
        self.w_q = self.param("Wq", init, (d, self.num_heads * self.head_dim), jnp.float32)
        self.w_k = self.param("Wk", init, (d, self.num_kv_heads * self.head_dim), jnp.float32)
        self.w_v = self.param("Wv", init, (d, self.num_kv_heads * self.head_dim), jnp.float32)
        self.w_o = self.param("Wo", init, (self.num_heads * self.head_dim, d), jnp.float32)
        self.position = parts.make_position(self.make_position)
        self.weighing = parts.make_weighing(self.make_weighing)
        if self.qk_norm:
            self.q_norm, self.k_norm = nn.RMSNorm(), nn.RMSNorm()
        if self.is_initializing():
            parts.check_weighing(self.make_weighing, self.num_heads, self.memory_length)
            parts.check_turns_by_lag(self.position, self.num_heads, self.head_dim)

    def __call__(self, e: Array, mem: Array, reach: Array) -> tuple[Array, Array | None]:
        """The output [B, T, D] for `e` [B, T, D] after `mem` [B, M, D], and `weights_by_lag`.

        `reach` [B, T] is how many earlier steps each step may see.
        """
        q = self.queries(e)
        k, val = self.keys_and_values(jnp.concatenate([mem, e], axis=1))
        j = np.arange(k.shape[1])  # the places of the keys
        i = j[mem.shape[1] :]  # and those of the queries
        heads, weights = self.attend(q, k, val, i, j, reach, self.encoding())
        return self.output(heads), weights

    def queries(self, x: Array) -> Array:
        q = self.einsum("bqd,dhk->bqhk", x, self.by_head(self.w_q))
        return self.q_norm(q) if self.qk_norm else q

    def keys_and_values(self, x: Array) -> tuple[Array, Array]:
        k = self.einsum("bwd,dhk->bwhk", x, self.by_head(self.w_k))
        val = self.einsum("bwd,dhk->bwhk", x, self.by_head(self.w_v))
        return self.k_norm(k) if self.qk_norm else k, val

    def score(self, q: Array, k: Array, i: Any, j: Any, reach: Array, encoding: Encoding) -> Array:
        """[B, H, Q, W], for `q` [B, Q, H, K] at the places `i` and `k` [B, W, G, K] at `j`:

            score(i, j) = ((q_i + u) . k_j + (q_i + v) . r[i - j]) / sqrt(K) + bias[i - j]

        Here u and v are Transformer-XL's two learned biases, and G is `num_kv_heads`. Only the lag
        i - j means anything: places have no fixed origin, and keys no fixed order. The mask comes
        later, so a term and its gradient must be finite at any lag, and for a key of zeros.
        """
        r, u, v, bias = encoding
        lag = i[:, None] - j[None, :]
        scale = self.attention_scale / self.head_dim**0.5

        content_q = scale * parts.turn(self.position, q + u, i)  # only RoPE turns anything
        content_k = parts.turn(self.position, k, j)
        scores = self.einsum("bqhk,bwhk->bhqw", content_q, content_k)
        if r is not None:
            position_q = scale * parts.aim(self.position, q + v, reach)
            scores += self.dot_at_lags(position_q, r, lag)
        if bias is not None:
            scores += self.at_lags(bias, lag)[None]
        return scores

    def attend(
        self, q: Array, k: Array, val: Array, i: Any, j: Any, reach: Array, encoding: Encoding
    ) -> tuple[Array, Array | None]:
        """Each head's weighted average of the values, [B, Q, H, K], and `weights_by_lag`."""
        scores = self.score(q, k, i, j, reach, encoding)
        mask = window_mask(i, j, reach)[:, None]
        weights = self.weighing(scores, mask)  # by default, softmax(where(mask, scores, -inf))
        heads = self.einsum("bhqw,bwhk->bqhk", weights, val)
        return heads, self.weights_by_lag(weights, i, j)

    def output(self, heads: Array) -> Array:
        w_o = self.w_o.reshape(self.num_heads, self.head_dim, self.embed_dim)
        return self.einsum("bqhk,hkd->bqd", heads, w_o)

    # Acting, one step at a time.

    def prefill(self, mem: Array) -> Any:
        """What `step` carries."""
        return mem

    def step(self, e: Array, mem: Any, reach: Array) -> tuple[Array, Array | None, Any]:
        """As `__call__` with T = 1, and what the next step carries."""
        return *self(e, mem, reach), jnp.concatenate([mem, e], axis=1)[:, 1:]

    # Plumbing, with no equation in it. "auto" has faster forms of the first two.

    def einsum(self, axes: str, a: Array, b: Array) -> Array:
        """Multiplies in `dtype`. Where keys or values have fewer heads, each serves a group."""
        if ",bwhk" in axes:
            b = jnp.repeat(b, self.num_heads // self.num_kv_heads, axis=2)
        return jnp.einsum(axes, a.astype(self.dtype), b.astype(self.dtype)).astype(a.dtype)

    def dot_at_lags(self, q: Array, r: Array, lag: Any) -> Array:
        return self.einsum("bqhk,hkqw->bhqw", q, self.at_lags(r, lag))

    def at_lags(self, table: Array, lag: Any) -> Array:
        """[..., Q, W], from a `table` [..., M + 1] by lag. Lags outside the window get masked."""
        return table[..., lag.clip(0, self.memory_length)]

    def by_head(self, w: Array) -> Array:
        return w.reshape(self.embed_dim, -1, self.head_dim)

    def encoding(self) -> Encoding:
        lags = np.arange(self.memory_length + 1)
        made = parts.encoding(self.position, lags, self.num_heads, self.head_dim, self.embed_dim)
        wide = jnp.promote_types(self.dtype, jnp.float32)
        return jax.tree.map(lambda x: jnp.asarray(x, wide), made)

    def weights_by_lag(self, weights: Array, i: Any, j: Any) -> Array | None:
        """[B, H, Q, M + 1] with lag 0 first, if a trace asks for them."""
        if not self.is_mutable_collection("intermediates"):
            return None
        keys = jnp.argsort(j)[i[:, None] - np.arange(self.memory_length + 1)[None]]
        return jnp.take_along_axis(weights, keys[None, None], axis=-1)
