"""How often each symbol of a small discrete observation has come.

A softmax gives a share and not a number, and learns even that slowly.
"""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from gtrxl.data import View, Window
from gtrxl.envs import Spec, spaces
from gtrxl.envs.encoding import as_numbers
from gtrxl.masks import blank_out

MOST_SYMBOLS = 32  # in all parts of the observation together


def count_views(spec: Spec, steps: int) -> dict[str, View]:
    """What counting over so many earlier steps reads; nothing, if there is too much to count."""
    parts = (leaf for _, leaf, _ in spaces.leaves(spec.observation_space))
    symbols = sum(np.inf if isinstance(x, Box) else spaces.options(x)[1].sum() for x in parts)
    if not steps or symbols > MOST_SYMBOLS:
        return {}
    past = View("obs", range(-steps, 0), per_sequence=True)
    return {"counted_past": past, "counted_now": View("obs"), "counted_place": View("position")}


def count_over_time(spec: Spec, inputs: dict[str, Window]) -> Array:
    """[B, T, symbols]: each count, less what it would be if all symbols came equally often."""
    past, now = (_centred(spec, inputs[name]) for name in ("counted_past", "counted_now"))
    (_, steps, _), slots = now.shape, past.shape[1]
    if steps == 1:
        return past.sum(1, keepdims=True) + now
    totals = jnp.concatenate([jnp.zeros_like(now[:, :1]), past, now], axis=1).cumsum(1)
    first = slots + np.arange(steps)[None] - jnp.minimum(inputs["counted_place"].values, slots)
    return totals[:, slots + 1 :] - jnp.take_along_axis(totals, first[..., None], axis=1)


def _centred(spec: Spec, window: Window) -> Array:
    """[B, steps, symbols]: one-hot, less the mean. Whole numbers, so that every sum is exact."""
    parts = []
    for _, leaf, x in spaces.leaves(spec.observation_space, window.values):
        sizes = spaces.options(leaf)[1].ravel()
        hot = as_numbers(leaf, x)
        parts.append(hot * np.array(sizes.repeat(sizes), np.float32, ndmin=hot.ndim) - 1)
    x = blank_out(window.real, jnp.concatenate(parts, axis=-1))
    return x.reshape(len(x), -1, x.shape[-1])
