"""A pointer: attention whose values are the actions taken.

With y_j the features of the step after action a_j:

    logit_t[a] += mean over the episode's j < t with a_j = a of  q(y_t) . k(y_j)

So a policy can choose an option by what it showed, and learns that once for all options. Its
memory is a `Matrix` with a row for each option: the sum of its keys, and their number.

Where the options are cells, `Neighbours` adds what was seen around each.
"""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.agents.shortcut import options_taken
from gtrxl.data import Window
from gtrxl.envs import Spec
from gtrxl.masks import blank_out
from gtrxl.nn import Categorical, Core
from gtrxl.nn.kernels.layers import Dense
from gtrxl.nn.matrix import Chunk, Matrix, Write, in_chunks

CHUNK = 64
SHARED = 3  # entries of a key that an option's neighbours read

Input = tuple[Categorical, Array, Window]  # the policy's choices, the features, the last action


class Neighbours(nn.Module):
    """A convolution over a `grid` of options, from their `SHARED` facts and counts to a logit."""

    grid: tuple[int, ...]
    radius: int
    GAIN = 8  # its inputs are few, so at the others' pace it would lag behind

    @nn.compact
    def __call__(self, sums: list[Array], n: Array) -> Array:
        facts = jnp.concatenate([*(x / jnp.maximum(n, 1) for x in sums), jnp.minimum(n, 1)], -1)
        cells = np.indices(self.grid).reshape(len(self.grid), -1)
        offsets = cells[:, :, None] - cells[:, None]
        window = (2 * self.radius + 1,) * len(self.grid)
        taps = np.ravel_multi_index(tuple(offsets + self.radius), window, mode="clip")
        near = abs(offsets).max(0, keepdims=True) <= self.radius
        size = (SHARED + 1) * math.prod(window)  # as one vector, which Muon leaves to Adam
        kernel = self.param("kernel", nn.initializers.zeros, (size,), jnp.float32)
        matrix = jnp.where(near, kernel.reshape(SHARED + 1, -1)[:, taps], 0)
        return self.GAIN * facts @ matrix.reshape(facts.shape[-1], -1)


class Pointer(Core):
    """A core from an `Input` to the new choices, whose logits have the `shape` [C, options].

    The query also weighs three facts of each option: 1 / (1 + n) and log(1 + n) of its count, and
    whether it was just taken. It starts at zero.

    With a `radius`, the options are the cells of a grid, with an axis for each choice.
    """

    spec: Spec
    shape: tuple[int, int]
    key_dim: int = 16
    radius: int = 0

    def setup(self) -> None:
        self.query = Dense(self.key_dim + 3, kernel_init=nn.initializers.zeros)
        self.key = Dense(self.key_dim)
        if self.radius:
            self.neighbours = Neighbours(tuple(self.spec.choices), self.radius)

    @property
    def span(self) -> int:
        return self.key_dim + 1

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> Matrix:
        return Matrix.blank((batch_size, 1, math.prod(self.shape), self.span), jnp.float32)

    @nn.nowrap
    def remember(
        self,
        memory: Matrix,
        records: Write,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> Matrix:
        return memory.replay(records, episode_start, valid)

    def __call__(
        self,
        x: Input,
        memory: Matrix,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Categorical, Matrix]:
        def read(s: Array, q: Array, taken: Array, k: Array, starts: Array) -> tuple[Array, tuple]:
            chunk = Chunk.of(s, jnp.zeros_like(q[..., 0]), starts)
            units = (jnp.zeros_like(q).at[..., i].set(1) for i in self._entries)
            return chunk.after(taken, k), tuple(chunk.read(x, taken, k) for x in (q, *units))

        starts = jnp.zeros(x[1].shape[:2], bool) if episode_start is None else episode_start
        q, weights, taken, k, starts = blank_out(valid, (*self._project(x), starts))
        before = jax.lax.stop_gradient(memory.s)
        s, (scores, *entries) = in_chunks(read, CHUNK, before, q, taken, k, starts)
        after = memory._replace(s=jax.lax.stop_gradient(s))
        return self._pointed(x[0], scores, entries, taken, weights), after

    def step(
        self, x: Input, cache: Matrix, episode_start: Array | None = None
    ) -> tuple[Categorical, Matrix, Write]:
        q, weights, taken, k = self._project(x)
        cache = cache if episode_start is None else blank_out(~episode_start, cache)
        cache, write = cache.write(jnp.ones_like(q[..., 0]), taken, k)
        entries = [cache.s[..., i] for i in self._entries]
        return self._pointed(x[0], cache.read(q), entries, taken, weights), cache, write

    @property
    def _entries(self) -> list[int]:
        """Of the summed keys, those that are read as they are. The last is the count."""
        return [*range(SHARED if self.radius else 0), -1]

    def _project(self, x: Input) -> tuple[Array, ...]:
        """For one head: the query, its weights for the facts, the last action one-hot, the key."""
        policy, y, last = x
        y = y[..., None, :]
        taken = nn.one_hot(options_taken(self.spec, policy, last), self.shape[1], dtype=y.dtype)
        taken = blank_out(last.real, taken).reshape(*y.shape[:-1], -1)
        q, weights = jnp.split(self.query(y), [self.key_dim], axis=-1)
        one = jnp.ones_like(y[..., :1])  # the last entry of each key, so that their sum counts them
        q, k = jnp.concatenate([q, 0 * one], -1), jnp.concatenate([self.key(y), one], -1)
        return q, weights, taken, k

    def _pointed(
        self, policy: Categorical, scores: Array, entries: list[Array], taken: Array, weights: Array
    ) -> Categorical:
        n, (rare, often, again) = jax.lax.stop_gradient(entries[-1]), jnp.split(weights, 3, axis=-1)
        term = scores / jnp.maximum(n, 1) + rare / (1 + n) + often * jnp.log1p(n) + again * taken
        if self.radius:
            term += self.neighbours(entries[:-1], n)
        return policy.replace(logits=policy.logits + term.reshape(policy.logits.shape))
