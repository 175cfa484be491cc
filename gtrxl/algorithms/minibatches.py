"""Minibatches of sequences, in shapes that never change.

The number of sequences may depend on the data. So a minibatch is a plan that ends in empty
sequences, and its gradient is summed over chunks of a fixed size.
"""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.data import Plan, Trajectory


def deal(plan: Plan, trajectory: Trajectory, key: Array, index: Array, parts: Array) -> Plan:
    """Minibatch `index` of `parts`, when the sequences are shuffled by `key`.

    They come in order of how much past they have, so that a chunk can skip what none of its
    sequences remembers. That earns 10% at the long benchmark shape, with episodes of 400 steps.
    """
    rank = jnp.where(plan.length > 0, jax.random.uniform(key, (len(plan),), jnp.float32), 2)
    plan, place = plan[jnp.argsort(rank)], jnp.arange(len(plan))
    size, extra = jnp.divmod(plan.count, parts)
    first = index * size + jnp.minimum(index, extra)
    inside = (place >= first) & (place < first + size + (index < extra))
    order = jnp.lexsort((trajectory.position[plan.row, plan.start], ~inside))
    return replace(plan, length=plan.length * inside)[order]


def steps_of(plan: Plan, shape: tuple[int, ...]) -> Array:
    """[B, T]: true at the steps of `plan`."""
    edges = jnp.zeros((shape[0], shape[1] + 1), jnp.int32)
    edges = edges.at[plan.row, plan.start].add(1).at[plan.row, plan.start + plan.length].add(-1)
    return edges.cumsum(axis=1)[:, :-1] > 0


def count_chunks(sequences: Any, size: int, axis: str | None) -> Any:
    """How many chunks of `size` sequences each device of `axis` takes."""
    return -(-sequences // (size * _devices(axis)))


def chunk(minibatch: Plan, i: Array, size: int, axis: str | None) -> Plan:
    """This device's chunk `i`. They take turns, so that none always has the longest pasts."""
    device, devices = jax.lax.axis_index(axis) if axis else 0, _devices(axis)
    index = (i * devices + (device + i) % devices) * size + jnp.arange(size)
    chosen = minibatch[index]
    return replace(chosen, length=chosen.length * (index < minibatch.count))


def _devices(axis: str | None) -> int:
    return jax.lax.axis_size(axis) if axis else 1
