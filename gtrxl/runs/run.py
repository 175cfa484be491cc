"""A run's result, and how to open one again."""

import json
import os
import sys
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np

from gtrxl.agents.agent import Agent
from gtrxl.agents.build import NetworkLike, build_model
from gtrxl.agents.weights import VARIABLES
from gtrxl.config.names import forbidding
from gtrxl.config.schema import Config
from gtrxl.envs import Spec
from gtrxl.errors import UsageError
from gtrxl.storage.arrays import from_arrays, to_arrays
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.files import PathLike
from gtrxl.storage.folder import Record, existing, read_record
from gtrxl.storage.history import on_last_task
from gtrxl.storage.metrics import HELD_OUT, Metrics, as_arrays, final_return
from gtrxl.storage.writer import write_copy


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A trained agent, with its config and metrics. It can be passed wherever its folder can."""

    config: Config
    agent: Agent
    metrics: Metrics  # one array for each key, one entry for each update
    status: str  # "done"; or, short of total_timesteps, "interrupted" by a signal or "stopped"
    run_dir: Path | None
    _record: Record
    _trusted: bool = False  # this process has trained it, and so imported what its config names

    @property
    def final_return(self) -> float:
        """The mean over the episodes of its last task that ended in the last tenth of the steps."""
        record = self._record
        return final_return(as_arrays(on_last_task(record.rows, record.history, record.batch_size)))

    def save(self, run_dir: PathLike) -> "Run":
        """Write it to a new folder, which `load` and `resume` take like any other."""
        path = Path(run_dir).expanduser()
        return replace(self, run_dir=path, _record=write_copy(self._own_record(), path))

    @property
    def _checkpoints(self) -> list[Checkpoint]:
        """Those in memory, which end in its last."""
        return list(self._record.held.values())

    def _own_record(self) -> Record:
        """A copy to go on from. Its metrics and optimiser belong to one config and one agent."""
        record, weights = self._record, to_arrays(self.agent.variables)
        saved = self._checkpoints[-1].arrays
        same_weights = all(
            np.array_equal(x, saved.get(VARIABLES + name, ())) for name, x in weights.items()
        )
        if not (same_weights and self.config == self.agent.config == record.config):
            raise UsageError(
                "this run's agent or config was replaced, but its metrics and its optimiser's "
                "state are of the one that it trained. Use the run as it was, or agent.save"
            )
        if self.run_dir is None:
            record = replace(record, folder=None, updates=set(record.held))
        return record.at(record.update)

    def __fspath__(self) -> str:
        if not (self.run_dir and self._record.folder):
            raise UsageError(f"{self!r} has no folder: give it one with run.save(DIR)")
        if self._record.is_behind:
            raise UsageError(
                f"{self.run_dir} has later checkpoints than this run's, so it cannot stand for the "
                "run. Pass run.save(NEW_DIR) for this checkpoint, or run.run_dir for the last"
            )
        return os.fspath(self._record.folder)

    def __repr__(self) -> str:
        steps = self.metrics.get("global_step", [0])[-1]
        where = f", in {self.run_dir}" if self.run_dir else ""
        name, score = (
            self.config.env.name or "own environment",
            f"final return {self.final_return:.4g}",
        )
        if HELD_OUT in self.metrics:
            losses = self.metrics[HELD_OUT]
            score = f"held-out loss {losses[~np.isnan(losses)][-1]:.4g}"
        return f"Run({name}: {self.status} at {steps:,} steps, {score}{where})"

    def _repr_markdown_(self) -> str:
        return f"`{self!r}`\n\n`{self.agent!r}`\n\n{self.config._repr_markdown_()}"


def load(
    run_dir: PathLike,
    *,
    checkpoint: int | str | None = None,
    network: NetworkLike | None = None,
    allow_import: bool = False,
) -> Run:
    """Open a run folder or a `Run`, with its metrics up to a checkpoint. It needs no environment.

    Args:
        checkpoint: "best" by evaluation, or an update's number; by default the last good one.
        network: what was passed to `train`, if anything.
        allow_import: import a `package.module:Name` that the folder names. That runs its code.
    """
    record = record_of(run_dir).at("last" if checkpoint is None else checkpoint)
    if (saved := record.last) is None:
        raise UsageError(f"{run_dir} has no checkpoint yet; resume it to train from the start")
    require_parts(saved.own_parts, {"network": network})
    with trusting(run_dir, config := record.config, allow_import, network=network):
        model = build_model(config, Spec(json.dumps(saved.spec)), network)
    variables = jax.device_put(from_arrays(saved.arrays, model.shapes, VARIABLES))
    status = "done" if saved.update >= config.num_updates else "stopped"
    agent = Agent(config, variables, replace(model, greedy=saved.greedy), saved.own_parts)
    return Run(config, agent, as_arrays(record.rows), status, folder_of(run_dir), record)


def folder_of(run: PathLike) -> Path | None:
    return None if isinstance(run, Run) and run.run_dir is None else existing(run)


def record_of(run: PathLike) -> Record:
    """From its folder, if it has one."""
    if isinstance(run, Run) and (own := run._own_record()).folder is None:
        return own
    return read_record(run)


def require_parts(own_parts: Collection[str], given: Mapping[str, object]) -> None:
    """Code is never saved, so what `train` got as an argument must be passed again."""
    for name, value in given.items():
        if name in own_parts and value is None:
            argument = f"aux={{{name[4:]!r}: ...}}" if name.startswith("aux.") else f"{name}="
            raise UsageError(f"this run was trained with its own {argument}; pass the same one")


def trusting(
    run: PathLike, config: Config, allow_import: bool, env: object = None, network: object = None
) -> AbstractContextManager[None]:
    """Within it, a name from the config of a run folder is imported only if the user allows it.

    Typing it as `env` allows it, or passing a `Run` that this process trained with it. So does
    passing a `network` for a core that is loaded already.
    """
    known = run.config.imports().values() if isinstance(run, Run) and run._trusted else ()
    names = {key: name for key, name in config.imports().items() if name not in (env, *known)}
    for key in [key for key in names if key.startswith("core.kind")]:
        if network is not None and names[key].partition(":")[0] in sys.modules:
            del names[key]
    return forbidding({} if allow_import else names)
