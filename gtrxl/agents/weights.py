"""An agent's variables on their way in and out."""

from collections.abc import Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from gtrxl.agents.model import Model
from gtrxl.config.schema import Config
from gtrxl.envs import spaces
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.storage.arrays import from_arrays, name_of_path, to_arrays
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.folder import Record
from gtrxl.storage.writer import write_copy

VARIABLES = "learner/variables/"  # begins the name of each, in a checkpoint


def checked(variables: PyTree, shapes: PyTree) -> PyTree:
    """A copy of `variables`, if they are finite and like `shapes`."""
    ours, theirs = (
        {name_of_path(path): x for path, x in jax.tree.leaves_with_path(tree)}
        for tree in (shapes, variables)
    )
    mistakes = [f"{name} is missing" for name in ours if name not in theirs]
    for name, given in theirs.items():
        theirs[name] = x = spaces.as_array(given, np)
        if name not in ours:
            mistakes.append(f"{name or repr(given)[:80]} is none of the network's")
        elif x is not None and x.shape != ours[name].shape:
            mistakes.append(f"{name} has shape {x.shape}, expected {ours[name].shape}")
        elif x is None or not np.isfinite(x).all():
            mistakes.append(f"{name} must hold finite numbers")
    if mistakes:
        raise UsageError("\n  ".join(["these are not like agent.variables:", *mistakes]))
    return jax.tree.map(jnp.array, from_arrays(theirs, shapes))


def as_checkpoint(
    variables: PyTree, model: Model, own_parts: Mapping[str, str | None]
) -> Checkpoint:
    """One that holds the variables and no more."""
    arrays = {VARIABLES + name: x for name, x in to_arrays(variables).items()}
    return Checkpoint(0, arrays, model.spec.data, dict(own_parts), greedy=model.greedy)


def write(config: Config, checkpoint: Checkpoint, path: Path) -> Path:
    """As a run that has no metrics."""
    write_copy(Record(config, None, held={0: checkpoint}, updates={0}), path)
    return path
