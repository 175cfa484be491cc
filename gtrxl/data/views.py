"""Views: which columns a network reads, and how far back or ahead."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from gtrxl.masks import PyTree, blank_out

Columns = Mapping[str, PyTree]
INFO = "info/"  # begins the name of each column that comes from `info`. NaN there is no value


@dataclass(frozen=True)
class View:
    """A column at a shift, or at a range of shifts, from the current step.

    The previous action is `View("action", -1)`, a stack of four frames `View("obs", range(-3, 1))`
    and a memory of M steps `View("record", range(-M, 0), per_sequence=True)`, which a training
    batch holds for each sequence's first step only. A positive shift looks ahead, which only a
    finished trajectory can serve, and so never the actor.
    """

    column: str
    shift: int | range = 0
    per_sequence: bool = False

    @property
    def shifts(self) -> np.ndarray:
        return np.array(self.shift, np.int32)

    @property
    def depth(self) -> int:
        """How many earlier steps it needs."""
        return -min(0, *self._ends)

    @property
    def looks_ahead(self) -> bool:
        return max(self._ends) > 0

    @property
    def is_run(self) -> bool:
        """Whether it is of several steps in a row, none of them ahead."""
        shift = self.shift
        return isinstance(shift, range) and shift.step == 1 and len(shift) > 1 and shift[-1] <= 0

    @property
    def _ends(self) -> tuple[int, ...]:
        shifts = self.shift if isinstance(self.shift, range) else [self.shift]
        return (shifts[0], shifts[-1]) if shifts else (0,)

    def at(self, step: int) -> Callable[[Array], Array]:
        """From an array [B, T, ...] to this view of one step, which it must hold all of."""
        if not isinstance(shift := self.shift, range):
            return lambda x: x[:, step + shift]
        return lambda x: x[:, step + shift.start :: shift.step][:, : len(shift)]

    def shifted(self, x: Array) -> Array:
        """Indices `x` moved by each shift."""
        if isinstance(self.shift, range):
            return x[..., None] + jnp.broadcast_to(self.shifts, (*x.shape, len(self.shift)))
        return x + self.shift


Views = Mapping[str, View]


class Window(NamedTuple):
    """What a view serves. A range of shifts adds an axis after the batch and time axes."""

    values: PyTree  # zero where not real
    real: Array  # false outside the episode, past the trajectory's end and on padding


def take(column: PyTree, rows: Array, index: Array, real: Array) -> Window:
    """`column[rows, index]` where `real`, and zero elsewhere."""
    rows = jnp.expand_dims(rows, tuple(range(rows.ndim, index.ndim)))

    def gather(leaf: Array) -> Array:
        leaf = jnp.asarray(leaf)
        if leaf.shape[1] == 0:
            return jnp.zeros(index.shape + leaf.shape[2:], leaf.dtype)
        return leaf.at[rows, index].get(mode="clip", wrap_negative_indices=False)

    return Window(blank_out(real, jax.tree.map(gather, column)), real)


def take_runs(column: PyTree, rows: Array, first: Array, real: Array) -> Window:
    """`take`, where the last axis of the index counts up from `first` and stays in the column.

    It copies whole runs, and so needs no index for each step.
    """
    rows = jnp.broadcast_to(jnp.expand_dims(rows, range(rows.ndim, first.ndim)), first.shape)

    def gather(leaf: Array) -> Array:
        axes = jax.lax.GatherDimensionNumbers(
            tuple(range(first.ndim, first.ndim + leaf.ndim - 1)), (0,), (0, 1)
        )
        sizes = 1, real.shape[-1], *leaf.shape[2:]
        return jax.lax.gather(leaf, jnp.stack([rows, first], -1), axes, sizes, mode="clip")

    return Window(blank_out(real, jax.tree.map(gather, column)), real)


def depths(views: Views) -> dict[str, int]:
    """For each column that is read from the past, its deepest view."""
    past = [view for view in views.values() if view.depth or not view.shifts.size]
    return {v.column: max(w.depth for w in past if w.column == v.column) for v in past}


def steps_in(column: PyTree) -> int:
    return next((leaf.shape[1] for leaf in jax.tree.leaves(column)), 0)


def join(before: PyTree, after: PyTree) -> PyTree:
    """Two stretches of a column, joined in time."""
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b.astype(a.dtype)], axis=1), before, after)


@struct.dataclass
class History:
    """All that views need of the past, to serve the next step of B rows."""

    columns: dict[str, PyTree]  # each [B, depth, ...], oldest first
    position: Array  # [B], the next step's place in its episode

    @classmethod
    def blank(cls, views: Views, example: Columns) -> Self:
        """The history before any step. `example` holds one step [B, ...] of each viewed column."""
        if missing := depths(views).keys() - example.keys():
            raise ValueError(f"views read {sorted(missing)}, but the columns are {sorted(example)}")
        columns = {
            name: jax.tree.map(
                lambda x, n=depth: jnp.zeros((x.shape[0], n, *x.shape[1:]), x.dtype), example[name]
            )
            for name, depth in depths(views).items()
        }
        return cls(columns, jnp.zeros(jax.tree.leaves(example)[0].shape[0], jnp.int32))

    def reset(self, episode_start: Array) -> "History":
        """Begin a new episode in some rows: their past turns blank."""
        return History(self.columns, jnp.where(episode_start, 0, self.position))

    def inputs(self, views: Views, current: Columns) -> dict[str, Window]:
        """Serve the next step, [B, ...]. `current` is what is known of it, such as `obs`."""
        served = {}
        for name, view in views.items():
            if view.looks_ahead:
                raise ValueError(f"view {name!r} looks into the future, which an actor cannot")
            column = self.columns.get(view.column)
            depth = 0 if column is None else steps_in(column)
            if view.depth > depth:
                raise ValueError(f"view {name!r} needs {view.depth} steps; the history has {depth}")
            if 0 in view.shifts:
                if view.column not in current:
                    raise ValueError(f"view {name!r} reads {view.column!r} before it is known")
                now = jax.tree.map(lambda x: jnp.asarray(x)[:, None], current[view.column])
                column = now if column is None else join(column, now)
            real = view.shifted(self.position) >= 0
            served[name] = Window(blank_out(real, jax.tree.map(view.at(depth), column)), real)
        return served

    def append(self, step: Columns) -> "History":
        """The history after a step, given as [B, ...] for each column that it keeps."""
        columns = {
            name: jax.tree.map(
                lambda x: x[:, 1:], join(old, jax.tree.map(lambda x: x[:, None], step[name]))
            )
            for name, old in self.columns.items()
        }
        return History(columns, self.position + 1)
