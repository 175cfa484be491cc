"""Normalisation by statistics that move only when called with `train=True`."""

import math
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jax import Array

from gtrxl.masks import blank_out


@struct.dataclass
class Moments:
    """A mean and a variance, and how many samples they sum up."""

    mean: Array
    var: Array
    count: Array

    @classmethod
    def blank(cls, shape: tuple[int, ...] = ()) -> Self:
        mean, count = jnp.zeros(shape, jnp.float32), jnp.zeros((), jnp.float32)
        return cls(mean, jnp.ones_like(mean), count)

    @classmethod
    def of(cls, x: Array, rank: int = 0, valid: Array | None = None) -> Self:
        """Over all but the last `rank` axes of `x`, where `valid` (its leading axes) is true."""
        x, axes = jnp.asarray(x, jnp.float32), tuple(range(x.ndim - rank))
        valid = jnp.ones((), bool) if valid is None else valid
        count = valid.sum(dtype=x.dtype) * math.prod(x.shape[valid.ndim : x.ndim - rank])
        x = blank_out(valid, x)
        mean = x.sum(axes) / jnp.maximum(count, 1)
        squares = blank_out(valid, x - jnp.broadcast_to(mean, x.shape)) ** 2
        return cls(mean, squares.sum(axes) / jnp.maximum(count, 1), count)

    def merge(self, new: "Moments", least_share: float = 0.0) -> "Moments":
        """Pool with `new`, which gets at least `least_share` of the weight unless it is empty."""
        count = self.count + new.count
        share = jnp.maximum(new.count / jnp.maximum(count, 1), least_share * (new.count > 0))
        shift = new.mean - self.mean
        var = (1 - share) * self.var + share * new.var + share * (1 - share) * shift**2
        return Moments(self.mean + share * shift, var, count)

    def standardize(self, x: Array, epsilon: Array | float) -> Array:
        mean, var = (jnp.broadcast_to(m, x.shape) for m in (self.mean, self.var + epsilon))
        return (x - mean) / jnp.sqrt(var)


class _Running(nn.Module):
    """Keeps `Moments` in the `batch_stats` collection."""

    def running(self, shape: tuple[int, ...], new: Moments | None, least_share: float) -> Moments:
        kept = self.variable("batch_stats", "moments", lambda: dict(vars(Moments.blank(shape))))
        moments = Moments(**kept.value)
        if new is not None and self.is_mutable_collection("batch_stats"):
            moments = moments.merge(new, least_share)
            if not self.is_initializing():
                kept.value = dict(vars(moments))
        return moments


class BatchNorm(_Running):
    """Batch normalisation of the last axis that leaves padding out of its statistics."""

    momentum: float = 0.9

    @nn.compact
    def __call__(self, x: Array, valid: Array | None = None, train: bool = False) -> Array:
        x, shape = x.astype(jnp.float32), x.shape[-1:]
        batch = Moments.of(x, 1, valid) if train else None
        running = self.running(shape, batch, 1 - self.momentum)
        scale, bias = (
            jnp.broadcast_to(self.param(name, init, shape, jnp.float32), x.shape)
            for name, init in (("scale", nn.initializers.ones), ("bias", nn.initializers.zeros))
        )
        return (batch or running).standardize(x, 1e-5) * scale + bias


class Standardize(_Running):
    """Standardise frames [B, T, F, ...] by all newest frames so far, and clip to [-10, 10].

    The entries along the first `shared_axes` of a frame have the same statistics.
    """

    shared_axes: int = 0

    @nn.compact
    def __call__(self, x: Array, valid: Array | None = None, train: bool = False) -> Array:
        x = x.astype(jnp.float32)
        shape = x.shape[3 + self.shared_axes :]
        batch = Moments.of(x[:, :, -1], len(shape), valid) if train else None
        running = self.running(shape, batch, 0.0)
        # Where the numbers themselves are tiny, so is what counts as no variation.
        epsilon = jnp.clip(1e-4 * (running.mean**2 + running.var), 1e-30, 1e-8)
        return jnp.clip(running.standardize(x, epsilon), -10, 10)
