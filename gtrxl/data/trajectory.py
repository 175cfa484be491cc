"""A rollout as named columns, with enough of the past that views reach across rollouts."""

from dataclasses import replace
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from gtrxl.data.views import (
    INFO,
    Columns,
    History,
    PyTree,
    View,
    Views,
    Window,
    depths,
    join,
    steps_in,
    take,
    take_runs,
)


@struct.dataclass
class Trajectory:
    """T steps of B environments. `trajectory["obs"]` is a column, [B, T, ...]."""

    columns: dict[str, PyTree]  # each [B, prefix + T, ...]
    position: Array  # [B, T], each step's place in its episode
    continues: bool = struct.field(pytree_node=False)  # whether any step came before these

    @classmethod
    def from_steps(
        cls, columns: Columns, episode_start: Array, history: History | None = None
    ) -> Self:
        """Build from [B, T, ...] columns. Without a `history`, every row begins an episode."""
        shape = jnp.shape(episode_start)
        for name, column in columns.items():
            for leaf in jax.tree.leaves(column):
                if len(shape) != 2 or leaf.shape[:2] != shape:
                    raise ValueError(
                        f"column {name!r} has shape {leaf.shape} and episode_start {shape}; "
                        "both must begin with the same [B, T]"
                    )
        past = history or History({}, jnp.zeros(shape[0], jnp.int32))
        t = jnp.arange(shape[1], dtype=jnp.int32)[None]
        began = jax.lax.cummax(jnp.where(episode_start, t, -past.position[:, None]), axis=1)
        joined = {name: join(prefix, columns[name]) for name, prefix in past.columns.items()}
        return cls({**columns, **joined}, t - began, history is not None)

    @property
    def episode_start(self) -> Array:
        return self.position == 0

    def __getitem__(self, name: str) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[:, self.prefix(name) :], self.columns[name])

    def with_columns(self, **columns: PyTree) -> Self:
        """With these columns [B, T, ...] added, or replaced."""
        return replace(self, columns=self.columns | columns)

    def prefix(self, name: str) -> int:
        """How many steps from before the rollout a column holds."""
        if name not in self.columns:
            raise ValueError(f"there is no column {name!r}, only {sorted(self.columns)}")
        return max(0, steps_in(self.columns[name]) - self.position.shape[1])

    def serve(self, view: View, rows: Array, steps: Array, position: Array) -> Window:
        """The view from some steps. A negative `position` makes a step wholly blank.

        Looking ahead stops at the end of the episode and of the trajectory. A column "next_NAME"
        holds what each step led to, so with it a view of NAME reaches one step further.
        """
        window = self._serve(view, rows, steps, position)
        if not view.column.startswith(INFO):
            return window
        known = window.real & ~jnp.isnan(window.values)
        return Window(jnp.where(known, window.values, 0), known)

    def _serve(self, view: View, rows: Array, steps: Array, position: Array) -> Window:
        prefix = self.prefix(view.column)
        if self.continues and view.depth > prefix:
            raise ValueError(f"{view} needs {view.depth} earlier steps; the history had {prefix}")
        column, index, place = self.columns[view.column], *map(view.shifted, (steps, position))
        if view.is_run and view.depth <= prefix:
            return take_runs(column, rows, index[..., 0] + prefix, place >= 0)
        if not view.looks_ahead:
            return take(column, rows, index + prefix, place >= 0)
        ahead, length = view.shifted(jnp.zeros_like(steps)), self.position.shape[1]
        source = index + prefix
        if f"next_{view.column}" in self.columns:  # read at the step that led there
            column = join(column, self[f"next_{view.column}"])
            index, place = index - (ahead > 0), place - (ahead > 0)
            source = source + (ahead > 0) * (length - 1)
        alive = view.shifted(position) - ahead >= 0
        reached = (index < length) & (take(self.position, rows, index, alive).values == place)
        return take(column, rows, source, alive & jnp.where(ahead > 0, reached, place >= 0))

    def history(
        self, views: Views, rows: Array | None = None, steps: Array | None = None
    ) -> History:
        """The history just after `steps` of `rows`; by default, after the whole trajectory.

        Episodes go on in it: use `History.reset` where one has ended.
        """
        batch, length = self.position.shape
        rows = jnp.arange(batch) if rows is None else rows
        steps = jnp.full_like(rows, length - 1) if steps is None else steps
        position = self.position[rows, steps] + 1
        columns = {
            name: self.serve(View(name, range(-depth, 0)), rows, steps + 1, position).values
            for name, depth in depths(views).items()
        }
        return History(columns, position)
