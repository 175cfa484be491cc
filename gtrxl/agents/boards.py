"""Boards: parts of an observation that hold many symbols of one alphabet.

A flat layer has other weights for each place, and so must learn each card 52 times. Counts of the
symbols, and of those that have just changed, are learned once.
"""

import math

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from gtrxl.agents.images import as_image, sides
from gtrxl.envs import spaces
from gtrxl.envs.encoding import as_numbers
from gtrxl.masks import blank_out

FEWEST_CELLS = 8
MOST_BYTES = 256  # in a grid of bytes. A larger one is a picture
BYTE_SYMBOLS = 15  # a larger byte is read as a number


def count_symbols(leaf: spaces.Leaf) -> int:
    """How many choices a leaf that is no Box holds, if all have one alphabet. Else 1."""
    first, sizes = spaces.options(leaf)
    return sizes.size if (sizes == sizes.flat[0]).all() and (first == first.flat[0]).all() else 1


def count_cells(leaf: spaces.Leaf) -> int:
    """Of a board: many choices of one alphabet, or a small grid of bytes. Else 0."""
    if not isinstance(leaf, Box):
        cells = count_symbols(leaf)
    elif leaf.dtype == np.uint8 and len(leaf.shape) in (2, 3) and leaf.low.size <= MOST_BYTES:
        cells = math.prod(sides(leaf.shape))
    else:
        return 0
    return cells if cells >= FEWEST_CELLS else 0


def as_cells(leaf: spaces.Leaf, x: Array) -> Array:
    """Frames of a board [B, T, F, ...] as [B, T, F, cells, numbers]."""
    frames = x.shape[:3]
    if isinstance(leaf, Box):
        x = as_image(leaf, x.reshape(len(x), -1, 1, *leaf.shape))
        hot = x[..., None] == np.array(np.arange(BYTE_SYMBOLS), np.uint8, ndmin=x.ndim + 1)
        rest = jnp.where(x < BYTE_SYMBOLS, 0, x / np.float32(255))
        x = jnp.concatenate([hot.astype(jnp.float32), rest[..., None]], axis=-1)
    else:
        x = as_numbers(leaf, x)
    return x.reshape(*frames, count_cells(leaf), -1)


def changed(entries: Array, real: Array) -> Array:
    """[B, T, F - 1, N]: which `entries` [B, T, F, N, .] differ in the next frame."""
    return blank_out(real[:, :, :-1], (entries[:, :, 1:] != entries[:, :, :-1]).any(-1))


def sums_of_changes(entries: Array, changes: Array) -> list[Array]:
    """Twice [B, T, F - 1, .]: of what has gone, and of what has just appeared."""
    return [blank_out(changes, part).sum(3) for part in (entries[:, :, :-1], entries[:, :, 1:])]
