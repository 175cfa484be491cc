"""An encoder that shares its weights among like entries, and so learns each symbol once."""

from functools import partial

import jax.numpy as jnp
from gymnasium.spaces import Box
from jax import Array

from gtrxl.agents.boards import changed, count_symbols, sums_of_changes
from gtrxl.agents.images import image_shape
from gtrxl.agents.inputs import Encoder, default_encoder
from gtrxl.data import Window
from gtrxl.envs import spaces
from gtrxl.envs.encoding import as_numbers
from gtrxl.masks import blank_out
from gtrxl.nn.norms import Standardize


def count_entries(leaf: spaces.Leaf) -> int:
    """How many like entries a leaf has: symbols of one alphabet, or the rows of a table. Else 1."""
    if isinstance(leaf, Box):
        return leaf.shape[0] if len(leaf.shape) == 2 and not image_shape(leaf) else 1
    return count_symbols(leaf)


class SetEncoder(Encoder):
    """The default encoder, but like entries are pooled, so their order is lost.

    A symbol is one-hot, and a row goes through an MLP. Each frame gives a pool of all its entries.
    Each two frames in a row give pools of those that changed, before and after: what has gone, and
    what has just appeared. Rows are averaged; symbols are counted, and the counts standardised.
    """

    def vector(self, leaf: spaces.Leaf, frames: Window, valid: Array | None, train: bool) -> Array:
        if (count := count_entries(leaf)) == 1:
            return super().vector(leaf, frames, valid, train)
        x = as_numbers(leaf, frames.values).reshape(*frames.real.shape, count, -1)
        which = changed(x, frames.real)
        if is_table := isinstance(leaf, Box):
            x = self.mlp.copy()(Standardize(shared_axes=1)(x, valid, train), valid, train)
        x = blank_out(frames.real, x)
        changes = sums_of_changes(x, which)
        if is_table:  # what is learned has no steady statistics to be scaled by
            changes = [part / jnp.maximum(which.sum(3), 1)[..., None] for part in changes]
        pooled = jnp.concatenate([x.mean(3), *changes], axis=2).reshape(*x.shape[:2], 1, -1)
        return (pooled if is_table else Standardize()(pooled, valid, train))[:, :, 0]


set_encoder = partial(default_encoder, kind=SetEncoder)
