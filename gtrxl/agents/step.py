"""One step of acting as a pure function, on a state whose arrays all have the batch first.

The trainer's cache is laid out for speed, and its rows share a slot. This state is for others to
hold: rows can be added, dropped and reordered, and a row of zeros is blank.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.agents.model import Carry, Model, as_sequence
from gtrxl.agents.network import Network
from gtrxl.data import History
from gtrxl.envs.vector import Observation
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.nn import Core, Joint, Stack
from gtrxl.nn.kernels.attention import KVCache
from gtrxl.nn.window import Cache


class StepOutput(NamedTuple):
    """What `Agent.step` made of an observation."""

    action: Any  # nested and scaled as the action space is
    policy: Joint  # masked
    value: Array  # in normalised units if ppo.normalize_reward was on; NaN if env.privileged was


class StepState(NamedTuple):
    """What `Agent.step` carries. Its layout is private."""

    history: History  # at position 0 a row begins an episode, whatever else it holds
    memory: PyTree  # attention's keys and values; of any other core, its memory


def blank_state(model: Model, variables: PyTree, batch_size: int) -> StepState:
    def held(core: Core, cache: PyTree, memory: PyTree) -> PyTree:
        return _rows(cache) if _is_attention(cache) else memory

    def state() -> StepState:
        history = model.blank_history(batch_size)
        history, cache, _ = model.begin(variables, history, jnp.zeros(2, jnp.uint32))
        memory = model.network.initial_memory(batch_size)
        return StepState(history, _by_core(held, model.network, cache, memory))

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

    def to_prefill(core: Core, cache: PyTree, blank: PyTree, held: PyTree) -> PyTree:
        return blank if _is_attention(cache) else held

    def resumed(core: Core, cache: PyTree, held: PyTree) -> PyTree:
        return _with_rows(cache, held) if _is_attention(cache) else cache

    def to_hold(core: Core, cache: PyTree, held: PyTree, record: PyTree) -> PyTree:
        if _is_attention(cache):
            return _rows(cache)
        return core.remember(held, *as_sequence((record, carry.history.position == 1)))

    prefill = partial(network.apply, variables, method="prefill")
    blank = network.initial_memory(len(history.position))
    cache = prefill(_by_core(to_prefill, network, jax.eval_shape(prefill, blank), blank, memory))
    cache = _by_core(resumed, network, cache, memory)
    carry, out = model.act(
        variables, Carry(history, cache, key), observation, deterministic=key is None
    )
    memory = _by_core(to_hold, network, carry.cache, memory, out["record"])
    output = StepOutput(out["action"], out["policy"], out["value"])
    return output, StepState(carry.history, memory)


def _by_core(function: Callable[..., PyTree], core: Core, *trees: PyTree) -> PyTree:
    """`function` of each core within this one, and of that core's part of each tree."""
    if type(core) not in (Network, Stack):
        return function(core, *trees)
    return tuple(_by_core(function, *each) for each in zip(core.cores, *trees, strict=True))


def _is_attention(cache: PyTree) -> bool:
    """Whether this is a window's cache, whose keys and values are worth carrying."""
    parts = jax.tree.leaves(cache, is_leaf=lambda x: isinstance(x, Cache))
    return bool(parts) and all(isinstance(part, Cache) for part in parts)


def _rows(cache: PyTree) -> PyTree:
    return _each(lambda x: x.rows() if isinstance(x, KVCache) else x, cache)


def _with_rows(cache: PyTree, rows: PyTree) -> PyTree:
    return _each(lambda x, new: x.with_rows(new) if isinstance(x, KVCache) else new, cache, rows)


_each = partial(jax.tree.map, is_leaf=lambda x: isinstance(x, KVCache))
