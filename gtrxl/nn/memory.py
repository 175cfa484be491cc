"""Tau-memory: each layer's last tau inputs, and which of them a step may see. Here tau is M."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


@struct.dataclass
class Memory:
    """The last M inputs of every layer."""

    states: Array  # [B, L, M, D], oldest first
    length: Array  # [B], how many of the newest slots belong to the current episode

    def cleared(self) -> Array:
        """`states` with its empty slots zeroed."""
        slots = self.states.shape[2]
        real = jnp.arange(slots, 0, -1)[None] <= self.length[:, None]
        return jnp.where(real[:, None, :, None], self.states, 0)


def history_lengths(length: Array, episode_start: Array | None, steps: int) -> Array:
    """[B, T]: how many earlier steps of its own episode each step has, counting memory's."""
    t = jnp.arange(steps)[None]
    began = -length[:, None]
    if episode_start is not None:
        began = jax.lax.cummax(jnp.where(episode_start, t, began), axis=1)
    return t - began


def append(
    memory: Memory, records: Array, episode_start: Array | None, valid: Array | None
) -> Memory:
    """The memory after each row's last real step. `records` is [B, T, L, D], padding last."""
    steps, slots = records.shape[1], memory.states.shape[2]
    joined = jnp.concatenate([memory.states, records.swapaxes(1, 2)], axis=2)
    before = history_lengths(memory.length, episode_start, steps)
    lengths = jnp.concatenate([memory.length[:, None], before + 1], axis=1)  # after 0..T steps
    if valid is None:
        states, length = joined[:, :, steps:], lengths[:, steps]
    else:
        taken = valid.sum(axis=1)
        states = jax.vmap(lambda row, n: jax.lax.dynamic_slice_in_dim(row, n, slots, 1))(
            joined, taken
        )
        length = jnp.take_along_axis(lengths, taken[:, None], axis=1)[:, 0]
    length = jnp.minimum(length, slots).astype(memory.length.dtype)
    return Memory(jax.lax.stop_gradient(Memory(states, length).cleared()), length)
