"""A trainer's state as a checkpoint, and back."""

from typing import Any

import jax
import numpy as np

from gtrxl.storage.arrays import from_arrays, to_arrays
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.training.devices import all_rows
from gtrxl.training.learning import State
from gtrxl.training.trainer import Trainer


def as_checkpoint(trainer: Trainer, state: State) -> Checkpoint:
    """Every host must call it."""
    arrays, size = to_arrays(_saved(trainer, state)), trainer.config.batch_size
    known = trainer.spec.data, trainer.own_parts, size
    return Checkpoint(int(state.update), arrays, *known, greedy=trainer.model.greedy)


def restore(trainer: Trainer, checkpoint: Checkpoint, same_task: bool = True) -> State:
    """On another task, or where the checkpoint holds no episodes, new ones begin."""
    weights = {
        name: from_arrays(checkpoint.arrays, shapes, f"learner/{name}/")
        for name, shapes in trainer.shapes.items()
    }
    key: Any = np.array([checkpoint.update, trainer.config.seed], np.uint32)
    state = trainer.start(key, weights)
    kept = {name.partition("/")[0] for name in checkpoint.arrays if same_task} | {"learner"}
    parts = {
        name: from_arrays(checkpoint.arrays, like, f"{name}/")
        for name, like in _saved(trainer, state).items()
        if name in kept
    }
    opt_state = trainer.optimizer.joined(parts["learner"].opt_state)
    parts["learner"] = parts["learner"]._replace(opt_state=opt_state)
    return trainer.place(state._replace(**parts, update=np.int32(checkpoint.update)))  # type: ignore[arg-type]


def _saved(trainer: Trainer, state: State) -> dict[str, Any]:
    """A gymnasium environment's state cannot be saved."""
    opt_state = trainer.optimizer.by_parameter(state.learner.opt_state)
    learner = state.learner._replace(opt_state=opt_state)
    if not trainer.pure:
        return {"learner": learner}
    here = all(x.is_fully_addressable for x in jax.tree.leaves(state.actor))
    actor = state.actor if here else all_rows(state.actor)
    return {"learner": learner, "actor": actor, "episodes": state.episodes}
