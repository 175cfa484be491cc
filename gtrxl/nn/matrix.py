"""Linear attention's memory: for each head, a matrix S [V, K] that follows

    S_t = a_t S_(t-1) + u_t k_t^T,    y_t = S_t q_t

It is too large to store for every step. So a step's record holds a, u and k, and one column of S,
each column in turn. The last K records then give back the whole matrix: each column from the step
that stored it, and the writes since.

Axes: b batch, t and j steps, h heads, k the keys' size, v the values' size.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.masks import PyTree, blank_out, select


class Write(NamedTuple):
    """The record of a step."""

    a: Array  # [B, H]
    u: Array  # [B, H, V]
    k: Array  # [B, H, K]
    column: Array  # [B, H, V], after the step
    place: Array  # [B], which column that is


class Matrix(NamedTuple):
    s: Array  # [B, H, V, K]
    place: Array  # [B], the column that the next step stores

    @classmethod
    def blank(cls, shape: tuple[int, int, int, int], dtype: jnp.dtype) -> Self:
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape[0], jnp.int32))

    def read(self, q: Array) -> Array:
        return (self.s * q[:, :, None]).sum(-1)

    def write(self, a: Array, u: Array, k: Array) -> tuple["Matrix", Write]:
        s = a[..., None, None] * self.s + u[..., None] * k[:, :, None]
        column = jnp.where(_is_column(self.place, s), s, 0).sum(-1)
        following = jnp.where(self.place + 1 < s.shape[-1], self.place + 1, 0)
        return Matrix(s, following), Write(a, u, k, column, self.place)

    def replay(self, writes: Write, episode_start: Array | None, valid: Array | None) -> "Matrix":
        """After the steps that left these records, [B, T, ...]."""

        def step(before: Matrix, now: PyTree) -> tuple[Matrix, None]:
            (a, u, k, column, place), start, real = now
            s = before.s if start is None else blank_out(~start, before.s)
            (s, following), _ = Matrix(s, place).write(a, u, k)
            after = Matrix(jnp.where(_is_column(place, s), column[..., None], s), following)
            return after if real is None else select(real, after, before), None

        first = -self.s.shape[-1] if valid is None else 0  # earlier ones would be overwritten
        steps = jax.tree.map(lambda x: x[:, first:].swapaxes(0, 1), (writes, episode_start, valid))
        if writes.place.shape[1] == 1:  # so that an export has no loop
            return step(self, jax.tree.map(lambda x: x[0], steps))[0]
        return jax.lax.scan(step, self, steps)[0]


def _is_column(place: Array, s: Array) -> Array:
    return (place[:, None] == jnp.arange(s.shape[-1])[None])[:, None, None]


class Chunk(NamedTuple):
    """T steps at once, from the matrix `s` before them."""

    s: Array
    kept: Array  # [B, T, H], how much of `s` is left at step t
    between: Array  # [B, H, T, T], and of what step j wrote

    @classmethod
    def of(cls, s: Array, log_a: Array, episode_start: Array) -> Self:
        episode, t = episode_start.cumsum(axis=1), jnp.arange(log_a.shape[1])
        total = log_a.cumsum(axis=1).swapaxes(1, 2)
        seen = (episode[:, :, None] == episode[:, None]) & (t[:, None] >= t[None])[None]
        lost = jnp.where(seen[:, None], total[..., None] - total[:, :, None], -jnp.inf)
        return cls(s, blank_out(episode == 0, jnp.exp(total).swapaxes(1, 2)), jnp.exp(lost))

    def from_before(self, q: Array) -> Array:
        """What `q` [B, T, H, K] reads of the matrix before the chunk."""
        return self.kept[..., None] * jnp.einsum("bhvk,bthk->bthv", self.s, q)

    def scores(self, q: Array, k: Array) -> Array:
        """How much of each u_j it reads."""
        return self.between * jnp.einsum("bthk,bjhk->bhtj", q, k)

    def read(self, q: Array, u: Array, k: Array) -> Array:
        return self.from_before(q) + jnp.einsum("bhtj,bjhv->bthv", self.scores(q, k), u)

    def after(self, u: Array, k: Array) -> Array:
        left = self.between[:, :, -1].swapaxes(1, 2)[..., None] * u
        return self.kept[:, -1, :, None, None] * self.s + jnp.einsum("bjhv,bjhk->bhvk", left, k)


def in_chunks(
    function: Callable[..., tuple[Array, PyTree]], size: int, s: Array, *arrays: Array
) -> tuple[Array, PyTree]:
    """Scans `function(s, *chunks) -> (s, outputs)` over arrays [B, T, ...], padded with zeros."""
    batch, steps = arrays[0].shape[:2]
    if steps <= size:
        return function(s, *arrays)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, -steps % size if axis == 1 else 0) for axis in range(x.ndim)])
        return x.reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    s, outputs = jax.lax.scan(lambda s, chunks: function(s, *chunks), s, list(map(cut, arrays)))
    return s, jax.tree.map(lambda y: jax.lax.collapse(y.swapaxes(0, 1), 1, 3)[:, :steps], outputs)
