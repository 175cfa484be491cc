"""Which parts of an observation are images, and where their channels lie."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from gtrxl.envs import spaces


def image_shape(leaf: spaces.Leaf) -> tuple[int, int, int] | None:
    """Height, width and channels, if the leaf is an image.

    That is a Box of three axes, with channels first or last; or one of
    uint8 with two axes (grey) or four (a stack). Each side must have at least 4 pixels.
    """
    shape, ranks = leaf.shape, (2, 3, 4) if leaf.dtype == np.uint8 else (3,)
    if not isinstance(leaf, Box) or len(shape) not in ranks:
        return None
    height, width = sides(shape)
    return (height, width, leaf.low.size // (height * width)) if min(height, width) >= 4 else None


def sides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-2:] if _channels_first(shape) else shape[-3:-1]


def _channels_first(shape: tuple[int, ...]) -> bool:
    """Of three axes, two that are alike make a square; failing that, channels are the shorter."""
    if len(shape) == 2:
        return True
    first, middle, last = shape[-3:]
    return first != middle and (middle == last or first < last)


def as_image(leaf: spaces.Leaf, x: Array) -> Array:
    """Frames [B, T, F, *leaf.shape] as [B, T, height, width, channels]."""
    x = jnp.moveaxis(x, (-2, -1) if _channels_first(leaf.shape) else (-3, -2), (2, 3))
    return x.reshape(*x.shape[:4], -1)
