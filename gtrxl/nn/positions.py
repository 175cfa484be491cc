"""How attention learns where a key lies: by its lag, the number of steps back from the query."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def sinusoids(steps: Any, width: int) -> Any:
    """phi: [..., width], the sines and then the cosines. NumPy steps give an exact constant."""
    xp = np if isinstance(steps, np.ndarray) else jnp
    rates = 10000.0 ** (-np.arange(0, width, 2) / width)
    angles = steps[..., None] * rates.reshape((1,) * steps.ndim + (-1,))
    return xp.concatenate([xp.sin(angles), xp.cos(angles)], -1)[..., :width].astype(np.float32)


class Encoding(NamedTuple):
    """What a position scheme supplies for lags 0 to M. It depends on the weights alone."""

    r: Array | None  # [H, K, M + 1]
    u: Array  # [1, 1, H, K]
    v: Array  # [1, 1, H, K]
    bias: Array | None  # [H, M + 1]


class Position(nn.Module):
    """A position scheme: override any of its methods. As it stands, it adds nothing.

        score(i, j) = (turn(q_i + u, i) . turn(k_j, j) + aim(q_i + v) . r[i - j]) / sqrt(K)
                      + bias[i - j]

    Each layer has its own. A method that makes parameters is `nn.compact`, as usual. `lags` is a
    NumPy array of the N = M + 1 lags in the window.
    """

    def turn(self, x: Array, places: Any) -> Array:
        """Queries or keys [H, B, T, K], turned for their `places` [T].

        Places count from a nearby origin that moves, so only their differences may affect a score.
        They may be traced, so compute with `jax.numpy`.
        """
        return x

    def bias(self, lags: np.ndarray, num_heads: int) -> Any:
        """What to add to the score at each lag: [H, N], or None."""
        return None

    def embed(
        self, lags: np.ndarray, num_heads: int, head_dim: int, embed_dim: int
    ) -> tuple[Array, Array, Array] | None:
        """`r` [H, K, N], a vector for each lag, with `u` and `v` [H, K]; or None."""
        return None

    def aim(self, q: Array, earlier: Array) -> Array:
        """What meets `r`, from queries [H, B, T, K] that have `earlier` [B, T] steps in reach."""
        return q


class Relative(Position):
    """Transformer-XL's learned projection of sinusoids (Dai et al. 2019)."""

    @nn.compact
    def embed(
        self, lags: np.ndarray, num_heads: int, head_dim: int, embed_dim: int
    ) -> tuple[Array, Array, Array]:
        init, heads = nn.initializers, (num_heads, head_dim)
        w_r = self.param("Wr", init.lecun_normal(), (embed_dim, num_heads * head_dim), jnp.float32)
        u, v = (self.param(name, init.zeros, heads, jnp.float32) for name in "uv")
        return (sinusoids(lags, embed_dim) @ w_r).T.reshape(*heads, -1), u, v


class Rotary(Position):
    """RoPE: features n and n + K / 2 turn as a pair, by their place (Su et al. 2021)."""

    def turn(self, x: Array, places: Any) -> Array:
        if x.shape[-1] % 2:
            raise ValueError(f"position 'rotary' needs an even head_dim, and got {x.shape[-1]}")
        # Without the barrier XLA computes these for every row, and acting takes 3 times as long.
        angles = jax.lax.optimization_barrier(sinusoids(places[None, None], x.shape[-1]))
        sin, cos = jnp.split(angles, 2, axis=-1)
        a, b = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class ALiBi(Position):
    """Head h of 1 to H loses 2^(-8 h / H) of its score for each step of lag (Press et al. 2022)."""

    def bias(self, lags: np.ndarray, num_heads: int) -> np.ndarray:
        return -np.outer(2.0 ** (-8 * np.arange(1, num_heads + 1) / num_heads), lags)


class Anchored(Position):
    """A learned score for each pair of places, apart from content (Ke et al. 2021).

        score(i, j) += gain psi(i) W psi(j) / sqrt(K) - slope log(1 + i - j)

    Places count from the oldest step in reach: the episode's first, until the window is full. So a
    head can learn "the first step" or "backwards from step 52" as easily as "4 steps ago". The
    slope favours recent steps, from `SLOPE` in the first head to 0 in the last.
    """

    GAIN = 7.5
    SLOPE = 1.5

    def bias(self, lags: np.ndarray, num_heads: int) -> np.ndarray:
        return -np.outer(np.linspace(self.SLOPE, 0, num_heads), np.log1p(lags))

    def embed(
        self, lags: np.ndarray, num_heads: int, head_dim: int, embed_dim: int
    ) -> tuple[Array, Array, Array]:
        if head_dim % 2:
            raise ValueError(f"anchored positions need an even head_dim, and got {head_dim}")
        r, zeros = self.psi(lags, head_dim).T, jnp.zeros((num_heads, head_dim))
        return jnp.stack([r] * num_heads), zeros, zeros

    @nn.compact
    def aim(self, q: Array, earlier: Array) -> Array:
        heads, width = len(q), q.shape[-1]
        w = self.param("W", nn.initializers.zeros, (width, heads * width), jnp.float32)
        psi = self.psi(earlier, width)
        wanted = jnp.moveaxis((psi @ w).reshape(*earlier.shape, heads, width), 2, 0)
        # `r` holds psi(i - j), and the angle-difference rules turn that into psi(j).
        (x, y), (sin, cos) = jnp.split(wanted, 2, axis=-1), jnp.split(psi[None], 2, axis=-1)
        aim = jnp.concatenate([y * sin - x * cos, x * sin + y * cos], axis=-1)
        return (self.GAIN * aim).astype(q.dtype)

    @staticmethod
    def psi(places: Any, width: int) -> Array:
        """[..., width]: sines and then cosines, with periods from 3 to 400 steps."""
        rates = np.array(np.geomspace(2, 1 / 64, width // 2), ndmin=places.ndim + 1)
        angles = places[..., None] * rates
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


class AnchoredLag(Anchored):
    """`Anchored`, with a learned bias for each lag, as in T5 (Raffel et al. 2020) without buckets.

    A long lag is then one weight, to which every step's gradient adds. Lags from `LAGS - 1` on
    share a weight, so the same weights fit any length of memory.
    """

    LAGS = 256
    LAG_GAIN = 6.0

    @nn.compact
    def bias(self, lags: np.ndarray, num_heads: int) -> Any:
        shape = (num_heads * self.LAGS,)  # as one vector, which Muon leaves to Adam
        table = self.param("by_lag", nn.initializers.zeros, shape, jnp.float32)
        learned = table.reshape(num_heads, -1)[:, np.minimum(lags, self.LAGS - 1)]
        return super().bias(lags, num_heads) + self.LAG_GAIN * learned
