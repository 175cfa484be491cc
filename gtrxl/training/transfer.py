"""Start from another run's weights, and hold some of them still."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from gtrxl.agents.agent import Agent
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.storage.arrays import name_of_path
from gtrxl.storage.source import Source


class Frozen:
    """The parts that `freeze` names, among variables of these `shapes`."""

    def __init__(self, names: Sequence[str], shapes: PyTree):
        self.parts = [tuple(name.strip("/ ").replace(".", "/").split("/")) for name in names]
        paths = [path[1:] for path in flatten_dict(shapes)]
        for name, part in zip(names, self.parts, strict=True):
            if not any(path[: len(part)] == part for path in paths):
                near = {"/".join(path[: len(part)]) for path in paths if path[0] == part[0]}
                known = ", ".join(sorted(near or {path[0] for path in paths}))
                raise UsageError(f"freeze has {name!r}, but the network's parts are {known}")
        if self.parts and not self.rest(shapes["params"]):
            raise UsageError("freeze names every part of the network, so nothing would learn")

    def holds(self, path: Iterable[str]) -> bool:
        return any(tuple(path)[: len(part)] == part for part in self.parts)

    def rest(self, collection: PyTree) -> PyTree:
        """Without the frozen parts."""
        if not self.parts:
            return collection
        return unflatten_dict(
            {k: x for k, x in flatten_dict(collection).items() if not self.holds(k)}
        )

    def over(self, old: PyTree, new: PyTree) -> PyTree:
        """The frozen parts from `old`, and the others from `new`."""
        if not self.parts:
            return new
        return unflatten_dict(flatten_dict(old) | flatten_dict(self.rest(new)))


def source_of(config: Config, init_from: Any) -> tuple[Config, Source | None]:
    """The config with a folder that was passed as `init_from`; or an agent that was."""
    if init_from is None:
        return config, None
    if config.init_from:
        raise UsageError(f"init_from is passed, and is also set to {config.init_from}")
    agent = init_from.agent if hasattr(init_from, "agent") else init_from
    if isinstance(agent, Agent):
        return config, (agent.config, agent._checkpoint())
    return config.updated({"init_from": init_from}), None


def inherited(
    source: str, arrays: Mapping[str, np.ndarray], shapes: Mapping[str, PyTree], frozen: Frozen
) -> dict[str, np.ndarray]:
    """The `arrays` of the run `source` that fit `shapes`, by their names in `TrainState`.

    A layer is taken whole or not at all.
    """
    ours = {name_of_path(path): x.shape for path, x in jax.tree.leaves_with_path(shapes)}
    theirs = {
        name.removeprefix("learner/"): x
        for name, x in arrays.items()
        if name.startswith(tuple(f"learner/{part}/" for part in shapes))
    }
    sizes = {name: x.shape for name, x in theirs.items()}
    misfits = {
        name: f"{_short(name)}: {sizes.get(name, 'none')} there, {ours.get(name, 'none')} here"
        for name in sorted(ours | sizes)
        if ours.get(name) != sizes.get(name)
    }
    fresh = {_layer(name) for name in misfits if name in ours and name in theirs}
    taken = {n: x for n, x in theirs.items() if n not in misfits and _layer(n) not in fresh}
    listing = "".join(f"\n  {line}" for line in misfits.values())
    if not any(name.startswith("variables/params/") for name in taken):
        raise UsageError(f"none of the weights of init_from, {source}, fit:{listing}")
    left = (name for name in ours if name.startswith("variables/") and name not in taken)
    if lost := [name for name in left if frozen.holds(_short(name).split("/"))]:
        raise UsageError(
            f"freeze would hold {_short(min(lost))} at random, since init_from, "
            f"{source}, has none that fits:{listing}"
        )
    if any(name.startswith("variables/") for name in misfits):
        warnings.warn(
            f"these weights of init_from, {source}, do not fit, so their layers start "
            f"afresh:{listing}",
            stacklevel=2,
        )
    return taken


def overlaid(tree: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    def pick(path: Any, x: Any) -> Any:
        return arrays[name].astype(x.dtype) if (name := name_of_path(path)) in arrays else x

    return jax.tree.map_with_path(pick, tree)


def _layer(name: str) -> str:
    return name.rpartition("/")[0]


def _short(name: str) -> str:
    return name.split("/", 2)[2] if name.startswith("variables/") else name
