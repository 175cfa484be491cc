"""One step of acting as a pure function, on a state whose arrays all have the batch first.

The trainer's cache is laid out for speed, and its rows share a slot. This state is for others to
hold: rows can be added, dropped and reordered, and a row of zeros is blank.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.agents.model import Carry, Model, as_sequence
from gtrxl.data import History
from gtrxl.envs.vector import Observation
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.nn import Joint
from gtrxl.nn.kernels.attention import KVCache
from gtrxl.nn.transformer import Cache


class StepOutput(NamedTuple):
    """What `Agent.step` made of an observation."""

    action: Any  # nested and scaled as the action space is
    policy: Joint  # masked
    value: Array  # in normalised units if ppo.normalize_reward was on


class StepState(NamedTuple):
    """What `Agent.step` carries. Its layout is private."""

    history: History  # at position 0 a row begins an episode, whatever else it holds
    memory: PyTree  # attention's keys and values; of any other core, its memory


def blank_state(model: Model, variables: PyTree, batch_size: int) -> StepState:
    def state() -> StepState:
        history = model.blank_history(batch_size)
        history, cache, _ = model.begin(variables, history, jnp.zeros(2, jnp.uint32))
        memory = model.network.initial_memory(batch_size)
        return StepState(history, _rows(cache) if _is_attention(cache) else memory)

    return jax.tree.map(jnp.zeros_like, jax.eval_shape(state))


def step(
    model: Model, variables: PyTree, state: StepState, observation: Observation, key: Any
) -> tuple[StepOutput, StepState]:
    """Samples with `key`, or without one takes the likeliest action."""
    network, (history, memory) = model.network, state
    expected = jax.eval_shape(lambda: blank_state(model, variables, len(history.position)))
    got, wanted = ([x.shape for x in jax.tree.leaves(each)] for each in (state, expected))
    if got != wanted:
        raise UsageError(f"the state is another agent's: it has shapes {got}, expected {wanted}")

    def prefill(memory: PyTree) -> PyTree:
        return network.apply(variables, memory, method="prefill")

    blank = prefill(network.initial_memory(len(history.position)))
    cache = _with_rows(blank, memory) if _is_attention(blank) else prefill(memory)
    carry, out = model.act(variables, Carry(history, cache, key), observation, key is None)
    if _is_attention(blank):
        memory = _rows(carry.cache)
    else:
        began = carry.history.position == 1
        memory = network.remember(memory, *as_sequence((out["record"], began)))
    output = StepOutput(out["action"], out["policy"], out["value"])
    return output, StepState(carry.history, memory)


def _is_attention(cache: PyTree) -> bool:
    """Whether every core of the network is a `GTrXL`, whose keys and values are worth carrying."""
    parts = jax.tree.leaves(cache, is_leaf=lambda x: isinstance(x, Cache))
    return all(isinstance(part, Cache) for part in parts)


def _rows(cache: PyTree) -> PyTree:
    return _each(lambda x: x.rows() if isinstance(x, KVCache) else x, cache)


def _with_rows(cache: PyTree, rows: PyTree) -> PyTree:
    return _each(lambda x, new: x.with_rows(new) if isinstance(x, KVCache) else new, cache, rows)


_each = partial(jax.tree.map, is_leaf=lambda x: isinstance(x, KVCache))
