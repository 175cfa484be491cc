"""Refuse a run that cannot fit in memory, and no other. Every size is one that JAX gives."""

import math
from collections.abc import Mapping

import jax
from jax.stages import Compiled

from gtrxl import backend
from gtrxl.agents.model import Model
from gtrxl.data.views import depths
from gtrxl.errors import UsageError
from gtrxl.machine import available_memory
from gtrxl.masks import PyTree

# Steps that a CPU differentiates at once: few enough to stay in its cache, and enough for one
# device to share between cores. Of several devices, each takes half as many.
# Against whole minibatches, this earns 30% at the long benchmark shape.
CHUNK_STEPS = 3000
GIB = 2**30
TRACED_LAYERS = 24  # tracing many more than these takes longer than a refusal should

PAST = "core.memory_length, core.num_layers, inputs.frame_stack or rollout.num_envs"
WEIGHTS = "core.embed_dim, core.num_layers, core.mlp_dim or the hidden_dims"
ROLLOUT = "rollout.num_envs or rollout.num_steps"
WORK = "rollout.seq_len, core.memory_length, the network's size or the rollout's"


def chunk_size(span: int, seq_len: int, minibatch: float, devices: int = 1) -> int:
    """How many of a `minibatch` of sequences a device takes at once: an even share that fits."""
    sequences = math.ceil(minibatch / devices)
    if backend.on_accelerator():
        return sequences
    cost = seq_len + span // 8 + seq_len * span // 128  # in steps: its own, its memory, its scores
    most = max(1, CHUNK_STEPS // min(devices, 2) // cost)
    return math.ceil(sequences / math.ceil(sequences / most))


def check_shapes(model: Model, num_envs: int, num_steps: int) -> None:
    """Before anything is allocated: what the learner is sure to hold, on each device."""
    step = jax.eval_shape(lambda: model.blank_step(1))
    past = _bytes(jax.eval_shape(lambda: model.network.initial_memory(1)))
    past += sum(n * _bytes(step.get(column)) for column, n in depths(model.step_views).items())
    needed = {
        PAST: 2 * num_envs * past,  # before the rollout, and after it
        ROLLOUT: num_envs * num_steps * (_bytes(step) + _bytes(step["obs"]) + 16),
    }
    _require(needed)  # first, since tracing a network costs memory in proportion to its window
    _require(needed | {WEIGHTS: 4 * _weights(model)})  # old, new, and two of the gradient


def check_program(program: Compiled) -> None:
    """Before it first runs: what the compiler says that it allocates."""
    if sizes := program.memory_analysis():
        results = f"{ROLLOUT}, or {WEIGHTS}"
        _require({WORK: sizes.temp_size_in_bytes, results: sizes.output_size_in_bytes})


def available() -> float:
    """Free bytes on the accelerator, or else on the host."""
    if (stats := jax.local_devices()[0].memory_stats()) and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0)
    return available_memory()


def _weights(model: Model) -> int:
    layers = getattr(getattr(model.network, "core", None), "num_layers", 0)
    if layers <= TRACED_LAYERS:
        return _bytes(model.shapes)
    one, two = (
        _bytes(Model(model.network.clone(core=core, critic_core=None), model.spec).shapes)
        for core in (model.network.core.clone(num_layers=n) for n in (1, 2))
    )
    return one + (layers - 1) * (two - one)


def _bytes(shapes: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))


def _require(needed: Mapping[str, int]) -> None:
    if (total := sum(needed.values())) > (free := available()):
        large = sorted((p for p in needed.items() if p[1] > total / 10), key=lambda p: -p[1])
        raise UsageError(
            f"this run needs at least {total / GIB:,.1f} GiB of memory, and {free / GIB:,.1f} GiB "
            "is available. Lower:\n"
            + "".join(f"  {keys} ({size / GIB:,.1f} GiB)\n" for keys, size in large)
            + "To run it anyway, set check_memory to false (--no-check-memory)."
        )
