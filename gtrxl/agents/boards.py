"""Boards: parts of an observation that hold many symbols of one alphabet.

A flat layer has other weights for each place, and so must learn each card 52 times. Counts of the
symbols, and of those that have just changed, are learned once.
"""

import math

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from gtrxl.envs import spaces
from gtrxl.envs.encoding import as_numbers
from gtrxl.masks import blank_out

FEWEST_CELLS = 8
MOST_BYTES = 256  # in a grid of bytes. A larger one is a picture
BYTE_SYMBOLS = 15  # a larger byte is read as a number


def count_symbols(leaf: spaces.Leaf) -> int:
    """How many choices a leaf holds, if all have one alphabet. Else 1."""
    if isinstance(leaf, Box):
        return 1
    first, sizes = spaces.options(leaf)
    return sizes.size if (sizes == sizes.flat[0]).all() and (first == first.flat[0]).all() else 1


def count_cells(leaf: spaces.Leaf) -> int:
    """Of a board: many choices of one alphabet, or a small grid of bytes. Else 0."""
    cells = count_symbols(leaf)
    if leaf.dtype == np.uint8 and len(leaf.shape) in (2, 3) and math.prod(leaf.shape) <= MOST_BYTES:
        cells = math.prod(leaf.shape[:2])
    return cells if cells >= FEWEST_CELLS else 0


def as_cells(leaf: spaces.Leaf, x: Array) -> Array:
    """Frames of a board [B, T, F, ...] as [B, T, F, cells, numbers]."""
    if isinstance(leaf, Box):
        hot = x[..., None] == np.array(np.arange(BYTE_SYMBOLS), np.uint8, ndmin=x.ndim + 1)
        rest = jnp.where(x < BYTE_SYMBOLS, 0, x / np.float32(255))
        x = jnp.concatenate([hot.astype(jnp.float32), rest[..., None]], axis=-1)
    else:
        x = as_numbers(leaf, x)
    return x.reshape(*x.shape[:3], count_cells(leaf), -1)


def changed(entries: Array, real: Array) -> Array:
    """[B, T, F - 1, N]: which `entries` [B, T, F, N, .] differ in the next frame."""
    return blank_out(real[:, :, :-1], (entries[:, :, 1:] != entries[:, :, :-1]).any(-1))


def sums_of_changes(entries: Array, changes: Array) -> list[Array]:
    """Twice [B, T, F - 1, .]: of what has gone, and of what has just appeared."""
    return [blank_out(changes, part).sum(3) for part in (entries[:, :, :-1], entries[:, :, 1:])]
