"""Padding may lie anywhere in a sequence. Moved to the end, no real step sees it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.masks import PyTree, blank_out
from gtrxl.nn.core import Core, as_flags, check_input, check_memory, stream_dtype
from gtrxl.nn.kernels import stored


def padding_last(
    core: Core,
    read: Callable[[Array, PyTree, Array, Array | None], tuple[Array, PyTree]],
    x: Array,
    memory: PyTree,
    episode_start: Array | None,
    valid: Array | None,
) -> tuple[Array, PyTree]:
    """A core's `__call__`, from a `read` that gets checked arguments, with blank padding last.

    No gradient flows into the memory, or out of the next.
    """
    check_input(x, "B, T, D", core.embed_dim)
    check_memory(core, memory, len(x))
    starts = as_flags("episode_start", episode_start, x.shape[:2])
    starts = jnp.zeros(x.shape[:2], bool) if starts is None else starts
    x, memory = jnp.asarray(x, stream_dtype(core)), jax.lax.stop_gradient(memory)
    if (valid := as_flags("valid", valid, x.shape[:2])) is None:
        y, memory = read(x, memory, starts, None)
    else:
        places = real_first(valid)
        x, starts, real = moved(blank_out(valid, (x, starts, valid)), places)
        y, memory = read(stored(x), memory, starts, real)
        y = stored(y)
        y = blank_out(valid, y.at[places].get(unique_indices=True, mode="promise_in_bounds"))
    return y, jax.lax.stop_gradient(memory)


def real_first(valid: Array) -> tuple[Array, Array]:
    """An index into [B, T]: where each step goes when a row's padding is moved to its end."""
    t, count = jnp.arange(valid.shape[1])[None], jnp.cumsum(valid, axis=1)
    return jnp.arange(len(valid))[:, None], jnp.where(valid, count - 1, count[:, -1:] + t - count)


def moved(tree: PyTree, to: tuple[Array, Array]) -> PyTree:
    """Arrays [B, T, ...] with their steps put where `real_first` says."""

    def move(x: Array) -> Array:
        return jnp.zeros_like(x).at[to].set(x, unique_indices=True, mode="promise_in_bounds")

    return jax.tree.map(move, tree)
