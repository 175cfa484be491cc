"""Flax's `Dense` and `Conv`, as one product of two matrices each. All here is ordinary JAX."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl import backend


def _matmul(x: Array, w: Array, *_: Any, **__: Any) -> Array:
    """With several leading axes, XLA's gradient for `w` is slow: +42% at the small shape."""
    return (x.reshape(-1, len(w)) @ w).reshape(*x.shape[:-1], w.shape[1])


def matmuls(x: Array, ws: list[Array]) -> list[Array]:
    """`x @ w` for each. As separate products, gradients take +9% at the small shape."""
    if x.size == x.shape[-1]:  # for a single row, joining costs more than it earns
        return [_matmul(x, w) for w in ws]
    return jnp.split(_matmul(x, jnp.hstack(ws)), len(ws), axis=-1)


def _convolve(x: Array, w: Array, strides: Any, padding: str, **options: Any) -> Array:
    """By patches. In a loop on a CPU, the default CNN's gradient is otherwise 30 times as slow."""
    if backend.on_accelerator():
        return jax.lax.conv_general_dilated(x, w, strides, padding, **options)
    pads = jax.lax.padtype_to_pads(x.shape[1:3], w.shape[:2], strides, padding)
    x = jnp.pad(x, [(0, 0), *pads, (0, 0)])
    rows, columns = (max(0, x.shape[i + 1] - w.shape[i] + 1) for i in range(2))
    patches = [
        x[:, i : i + rows : strides[0], j : j + columns : strides[1]]
        for i, j in np.ndindex(w.shape[:2])
    ]
    return _matmul(jnp.concatenate(patches, axis=-1), jax.lax.collapse(w, 0, 3))


Dense = partial(nn.Dense, dot_general=_matmul)
Conv = partial(nn.Conv, conv_general_dilated=_convolve)
