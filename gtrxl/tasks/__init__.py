"""Built-in memory tasks, written in JAX. Importing this package registers them with Gymnasium."""

import dataclasses
from typing import Any

import gymnasium

from gtrxl.tasks._adapter import GymnasiumAdapter
from gtrxl.tasks.bandit import Bandit
from gtrxl.tasks.control import StatelessCartPole, StatelessPendulum
from gtrxl.tasks.numpad import Numpad
from gtrxl.tasks.recall import MemoryChain, RepeatAfterMe, RepeatInitialObs
from gtrxl.tasks.skills import Association, Count, Cue, Lag, Overwrite, Tracking
from gtrxl.tasks.tmaze import TMaze

__all__ = [
    "TASKS",
    "Association",
    "Bandit",
    "Count",
    "Cue",
    "Lag",
    "MemoryChain",
    "Numpad",
    "Overwrite",
    "RepeatAfterMe",
    "RepeatInitialObs",
    "StatelessCartPole",
    "StatelessPendulum",
    "TMaze",
    "Tracking",
]

TASKS: dict[str, type] = {
    "gtrxl/RepeatAfterMe-v0": RepeatAfterMe,
    "gtrxl/RepeatInitialObs-v0": RepeatInitialObs,
    "gtrxl/StatelessCartPole-v0": StatelessCartPole,
    "gtrxl/StatelessPendulum-v0": StatelessPendulum,
    "gtrxl/MemoryChain-v0": MemoryChain,
    "gtrxl/TMaze-v0": TMaze,
    "gtrxl/Numpad-v0": Numpad,
    "gtrxl/Bandit-v0": Bandit,
    "gtrxl/Lag-v0": Lag,
    "gtrxl/Cue-v0": Cue,
    "gtrxl/Association-v0": Association,
    "gtrxl/Count-v0": Count,
    "gtrxl/Overwrite-v0": Overwrite,
    "gtrxl/Tracking-v0": Tracking,
}


def _make(task_id: str, render_mode: str | None = None, **parameters: Any) -> GymnasiumAdapter:
    """The entry point that `gymnasium.make` calls."""
    if render_mode is not None:
        raise ValueError(f"{task_id} does not render, got render_mode={render_mode!r}")
    known = [field.name for field in dataclasses.fields(TASKS[task_id])]
    for name in parameters:
        if name not in known:
            raise ValueError(
                f"{task_id} has no parameter {name!r}; it takes {', '.join(known) or 'none'}"
            )
    return GymnasiumAdapter(TASKS[task_id](**parameters))


for _id in TASKS:
    gymnasium.register(_id, entry_point="gtrxl.tasks:_make", kwargs={"task_id": _id})
