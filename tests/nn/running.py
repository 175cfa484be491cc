"""Inputs for a core, and a run through its cache."""

import jax
import numpy as np

from gtrxl import Memory
from tests.helpers import randomized


def draw(core, steps):
    """Weights, inputs, a used memory and episode starts for two rows. The second starts anew."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, steps, core.embed_dim)).astype(np.float32)
    shapes = jax.eval_shape(lambda: core.initial_memory(2))
    memory = jax.tree.map(lambda a: rng.normal(size=a.shape).astype(a.dtype), shapes)
    if isinstance(memory, Memory):
        memory = memory.replace(length=np.array([core.span, 1], np.int32))
    starts = np.zeros((2, steps), bool)
    starts[1, 2] = True
    return randomized(core, x, memory), x, memory, starts


def step_by_step(core, variables, x, memory, starts):
    """The outputs and the records, each [B, T, ...]."""

    def step(cache, now):
        y, cache, record = core.apply(variables, now[0], cache, now[1], method="step")
        return cache, (y, record)

    cache = core.apply(variables, memory, method="prefill")
    out = jax.lax.scan(step, cache, (x.swapaxes(0, 1), starts.T))[1]
    return jax.tree.map(lambda a: a.swapaxes(0, 1), out)
