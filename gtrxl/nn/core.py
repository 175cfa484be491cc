"""The contract that every core keeps, and checks of its arguments.

Axes, here and throughout: B batch, T time, M memory length, L layers, H heads, D embedding,
K head size.
"""

from typing import Any, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.masks import PyTree, select


class Core(nn.Module):
    """A sequence model with explicit memory: state in, state out.

    Every array of a memory or a record has the batch as its first axis. `episode_start` takes
    effect before its step is read. `valid` is false on padding, which is skipped. The trainer pads
    only on the right; the built-in cores take padding anywhere.
    """

    @property
    def span(self) -> int:
        """How many of the latest records determine the memory."""
        raise NotImplementedError

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> PyTree:
        """The memory before any step. Needs no parameters."""
        raise NotImplementedError

    @nn.nowrap
    def remember(
        self,
        memory: PyTree,
        records: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> PyTree:
        """The memory after the steps that wrote `records` [B, T, ...]. Needs no parameters."""
        raise NotImplementedError

    def __call__(
        self, x: Any, memory: PyTree, episode_start: Array | None = None, valid: Array | None = None
    ) -> tuple[Any, PyTree]:
        """Read a sequence [B, T, ...]. Returns its outputs and the memory after it."""
        raise NotImplementedError

    def prefill(self, memory: PyTree) -> PyTree:
        """Derive the cache that `step` works on. It holds only for the current weights."""
        return memory

    def step(
        self, x: Any, cache: PyTree, episode_start: Array | None = None
    ) -> tuple[Any, PyTree, PyTree]:
        """Read one step [B, ...]. Returns its output, the next cache and the step's record."""
        raise NotImplementedError


def recall(core: Core, records: PyTree, real: Array) -> PyTree:
    """The memory that a view of the latest records stands for.

    `records` is [B, span, ...], oldest first, and `real` [B, span] marks the current episode's.
    """
    blank = core.initial_memory(real.shape[0])
    if real.shape[1] == 0:
        return blank
    first = real & (jnp.cumsum(real, axis=1) == 1)
    return select(real[:, -1], core.remember(blank, records, first), blank)


def as_flags(name: str, flags: Any, shape: tuple[int, ...]) -> Array | None:
    """An optional argument as booleans of the given shape."""
    if flags is None:
        return None
    flags = jnp.asarray(flags, bool)
    if flags.shape != shape:
        raise ValueError(f"{name} has shape {flags.shape}, expected {shape}")
    return flags


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Refuse a value that the `Literal` of `choices` lacks."""
    if value not in get_args(choices):
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(get_args(choices))}")


def check_positive(module: nn.Module, *names: str) -> None:
    """Refuse a size below 1 in any of these fields."""
    for name in names:
        if (value := getattr(module, name)) is not None and value < 1:
            raise ValueError(f"{name} is {value}, expected at least 1")


def check_input(x: Array, axes: str, width: int | None = None) -> None:
    """Refuse `x` unless it has the named `axes` and, if given, `width` along the last."""
    if x.ndim != len(axes.split(",")) or width not in (None, x.shape[-1]):
        last = "" if width is None else f" with a last axis of {width}"
        raise ValueError(f"the input has shape {x.shape}, expected [{axes}]{last}")


def check_memory(core: Core, memory: PyTree, batch_size: int) -> None:
    """Refuse a memory whose arrays are not shaped as those of `core`'s."""
    expected = jax.eval_shape(lambda: core.initial_memory(batch_size))
    got, wanted = ([jnp.shape(leaf) for leaf in jax.tree.leaves(t)] for t in (memory, expected))
    if got != wanted:
        raise ValueError(f"memory holds arrays of shapes {got}, expected {wanted}")


def stream_dtype(core: Core) -> Any:
    """Of all but the matrix products, which are in `core.dtype`."""
    return jnp.promote_types(core.dtype, jnp.float32)


def head_size(core: Core) -> int:
    """K: `core.head_dim`, or by default an even share of the width."""
    if core.head_dim is None and core.embed_dim % core.num_heads:
        raise ValueError(
            f"num_heads ({core.num_heads}) must divide embed_dim ({core.embed_dim}) "
            "unless head_dim is given"
        )
    return core.head_dim or core.embed_dim // core.num_heads
