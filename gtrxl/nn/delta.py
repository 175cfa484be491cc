"""The gated delta rule (Yang et al. 2024). For each head, with unit k and q:

    S_t = a_t S_(t-1) (I - b_t k_t k_t^T) + b_t v_t k_t^T,    y_t = S_t q_t

That is a write of u_t = b_t (v_t - a_t S_(t-1) k_t) to a `Matrix`. a lies in (0, 1). b lies in
(0, 2), so a step can reflect the state, which tracking a permutation needs (Grazzi et al. 2024).
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.lax.linalg import triangular_solve

from gtrxl import options
from gtrxl.masks import PyTree, blank_out
from gtrxl.nn.core import Core, as_flags, check_input, check_positive, head_size, stream_dtype
from gtrxl.nn.encoders import FeedForward
from gtrxl.nn.kernels.layers import Dense
from gtrxl.nn.matrix import Chunk, Matrix, Write, in_chunks
from gtrxl.nn.padding import padding_last
from gtrxl.nn.recurrent import last_real

CHUNK = 32
HEAD_DIM = 16  # at most, by default: a matrix's cost grows with its square

State = tuple[Matrix, Array]  # of a layer: its matrix, and its last input [B, D]


def delta_rule(
    s: Array, q: Array, k: Array, v: Array, log_a: Array, b: Array, episode_start: Array
) -> tuple[Array, Array]:
    """The last S and every y of a chunk. Each u is linear in those before, so it is one solve."""
    chunk, b = Chunk.of(s, log_a, episode_start), b.swapaxes(1, 2)[..., None]
    wanted = b * (v - chunk.from_before(k)).swapaxes(1, 2)
    overlap = b * chunk.scores(k, k)
    u = triangular_solve(overlap, wanted, left_side=True, lower=True, unit_diagonal=True)
    u = u.swapaxes(1, 2)
    return chunk.after(u, k), chunk.read(q, u, k)


class Layer(nn.Module):
    """x + W y, and then an MLP. q, k and v read two steps, so a key can be the step before's."""

    embed_dim: int
    num_heads: int
    head_dim: int
    dtype: Any

    def setup(self) -> None:
        self.norm = nn.LayerNorm(use_fast_variance=False)
        self.qkv = Dense(3 * self.num_heads * self.head_dim, use_bias=False, dtype=self.dtype)
        self.a = Dense(self.num_heads, bias_init=_spread(7, 3))  # memories of 1,000 to 20 steps
        self.b = Dense(self.num_heads, bias_init=_spread(2, 0))  # the first head nearly reflects
        self.out = Dense(self.embed_dim, dtype=self.dtype)
        self.mlp = FeedForward(self.dtype)

    def project(self, x: Array, previous: Array) -> tuple[Array, ...]:
        """q, k and v [..., H, K], and log a and b [..., H], from two steps' normalised inputs."""
        qkv = self.qkv(jnp.concatenate([x, previous], axis=-1)).astype(x.dtype)
        q, k, v = jnp.split(qkv.reshape(*x.shape[:-1], -1, self.head_dim), 3, axis=-2)
        return _unit(q), _unit(k), v, nn.log_sigmoid(self.a(x)), 2 * nn.sigmoid(self.b(x))

    def output(self, e: Array, y: Array) -> Array:
        return self.mlp(e + self.out(y.reshape(*e.shape[:-1], -1)))

    def __call__(
        self, e: Array, state: State, episode_start: Array, valid: Array | None
    ) -> tuple[Array, State]:
        (matrix, last), x = state, self.norm(e)
        previous = blank_out(~episode_start, jnp.concatenate([last[:, None], x[:, :-1]], axis=1))
        inputs = blank_out(valid, self.project(x, previous))  # which leaves the matrix as it is
        s, y = in_chunks(delta_rule, CHUNK, matrix.s, *inputs, episode_start)
        return self.output(e, y), (matrix._replace(s=s), last_real(last, x, valid))

    def step(self, e: Array, state: State) -> tuple[Array, State, tuple[Write, Array]]:
        (matrix, previous), x = state, self.norm(e)
        q, k, v, log_a, b = self.project(x, previous)
        a = jnp.exp(log_a)
        matrix, write = matrix.write(a, b[..., None] * (v - a[..., None] * matrix.read(k)), k)
        return self.output(e, matrix.read(q)), (matrix, x), (write, x)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)


def _spread(first: float, last: float) -> Callable[..., Array]:
    """Biases that differ from head to head."""
    return lambda key, shape, dtype: jnp.linspace(first, last, shape[0], dtype=dtype)


class Delta(Core):
    """Stacked layers of H matrices K x K, where K is by default D / H and at most 16.

    It learns in chunks. `dtype` is that of the projections; the rest stays float32.
    """

    embed_dim: int = options.EMBED_DIM
    num_layers: int = options.NUM_LAYERS
    num_heads: int = options.NUM_HEADS
    head_dim: int | None = None
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        check_positive(self, "embed_dim", "num_layers", "num_heads", "head_dim")
        head_size(self)
        super().__post_init__()

    def setup(self) -> None:
        sizes = self.embed_dim, self.num_heads, self.span
        self.layers = [Layer(*sizes, self.dtype) for _ in range(self.num_layers)]

    @property
    def span(self) -> int:
        return self.head_dim or min(head_size(self), HEAD_DIM)

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> tuple[State, ...]:
        shape, dtype = (batch_size, self.num_heads, self.span, self.span), stream_dtype(self)
        return tuple(
            (Matrix.blank(shape, dtype), jnp.zeros((batch_size, self.embed_dim), dtype))
            for _ in range(self.num_layers)
        )

    @nn.nowrap
    def remember(
        self,
        memory: PyTree,
        records: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[State, ...]:
        return tuple(
            (matrix.replay(writes, episode_start, valid), last_real(last, x, valid))
            for (matrix, last), (writes, x) in zip(memory, records, strict=True)
        )

    def __call__(
        self,
        x: Array,
        memory: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Array, PyTree]:
        return padding_last(self, self._read, x, memory, episode_start, valid)

    def _read(self, e: Array, memory: PyTree, *flags: Any) -> tuple[Array, PyTree]:
        states = []
        for layer, before in zip(self.layers, memory, strict=True):
            e, after = layer(e, before, *flags)
            states.append(after)
        return e, tuple(states)

    def prefill(self, memory: PyTree) -> PyTree:
        return jax.lax.stop_gradient(memory)

    def step(
        self, x: Array, cache: PyTree, episode_start: Array | None = None
    ) -> tuple[Array, PyTree, PyTree]:
        check_input(x, "B, D", self.embed_dim)
        if (episode_start := as_flags("episode_start", episode_start, x.shape[:1])) is not None:
            cache = blank_out(~episode_start, cache)
        e, states, records = jnp.asarray(x, stream_dtype(self)), [], []
        for layer, before in zip(self.layers, cache, strict=True):
            e, after, record = layer.step(e, before)
            states.append(after)
            records.append(record)
        return e, tuple(states), tuple(records)
