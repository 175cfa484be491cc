"""A run's result, and how to open one again."""

import json
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from gtrxl.agents.agent import Agent
from gtrxl.agents.build import NetworkLike, build_model
from gtrxl.config.names import forbidding
from gtrxl.config.schema import Config
from gtrxl.envs import Spec
from gtrxl.errors import UsageError
from gtrxl.storage import folder
from gtrxl.storage.arrays import from_arrays
from gtrxl.storage.checkpoint import Checkpoint, listed, read
from gtrxl.storage.files import PathLike, claim
from gtrxl.storage.history import Entry, read_history
from gtrxl.storage.metrics import Metrics, as_arrays, final_return
from gtrxl.storage.writer import Writer


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    config: Config
    agent: Agent
    metrics: Metrics  # one array for each key, one entry for each update
    status: str  # "done"; or, short of total_timesteps, "interrupted" by a signal or "stopped"
    run_dir: Path | None
    _checkpoints: Sequence[Checkpoint] = ()  # its last, and before that any that no folder holds
    _history: Sequence[Entry] = ()

    @property
    def final_return(self) -> float:
        """The mean over the episodes that ended in the last tenth of the steps."""
        return final_return(self.metrics)

    def save(self, run_dir: PathLike) -> "Run":
        """Write it to a new folder, which `load` and `resume` take like any other."""
        path, config, (*earlier, last) = Path(run_dir).expanduser(), self.config, self._checkpoints
        columns = (values.tolist() for values in self.metrics.values())
        rows = [dict(zip(self.metrics, row, strict=True)) for row in zip(*columns, strict=True)]
        kept = folder.kept_updates(config, rows)
        if self.run_dir is not None:
            source = self.run_dir / folder.CHECKPOINTS
            updates = kept.intersection(int(found.name) for found in listed(source))
            earlier = [read(source, update) for update in sorted(updates) if update < last.update]
        with claim(path / folder.LOCK) as claimed:
            folder.require_new(path)
            for each in (*earlier, last):
                so_far = folder.rows_until(rows, each.update * config.batch_size)
                (writer := Writer(claimed, config, so_far, each.update)).save(each, kept)
            for entry in self._history:
                writer.note(entry)
        return replace(self, run_dir=path, _checkpoints=[last])

    def __repr__(self) -> str:
        steps = self.metrics.get("global_step", [0])[-1]
        where = f", in {self.run_dir}" if self.run_dir else ""
        return (
            f"Run({self.config.env.id or 'own environment'}: {self.status} at {steps:,} steps, "
            f"final return {self.final_return:.4g}{where})"
        )

    def _repr_markdown_(self) -> str:
        return f"`{self!r}`\n\n`{self.agent!r}`\n\n{self.config._repr_markdown_()}"


def load(
    run_dir: PathLike,
    *,
    checkpoint: int | str | None = None,
    network: NetworkLike | None = None,
    allow_import: bool = False,
) -> Run:
    """Open a run folder, with its metrics up to a checkpoint. It needs no environment.

    Args:
        checkpoint: "best" by evaluation, or an update's number; by default the last good one.
        network: what was passed to `train`, if anything.
        allow_import: import a `package.module:Name` that the folder names. That runs its code.
    """
    config, saved, rows = folder.read_run(run_dir, "last" if checkpoint is None else checkpoint)
    if saved is None:
        raise UsageError(f"{run_dir} has no checkpoint yet; resume it to train from the start")
    require_parts(saved.own_parts, {"network": network})
    with trusting(config, allow_import, network=network):
        model = build_model(config, Spec(json.dumps(saved.spec)), network)
    variables = jax.device_put(from_arrays(saved.arrays, model.shapes, "learner/variables/"))
    status = "done" if saved.update >= config.num_updates else "stopped"
    agent = Agent(config, variables, model, saved.own_parts)
    path = folder.existing(run_dir)
    return Run(config, agent, as_arrays(rows), status, path, [saved], read_history(path))


def require_parts(own_parts: Collection[str], given: Mapping[str, object]) -> None:
    for name, value in given.items():
        if name in own_parts and value is None:
            argument = f"aux={{{name[4:]!r}: ...}}" if name.startswith("aux.") else f"{name}="
            raise UsageError(f"this run was trained with its own {argument}; pass the same one")


def trusting(
    config: Config, allow_import: bool, env: object = None, network: object = None
) -> AbstractContextManager[None]:
    """Within it, a name from the config of a run folder is imported only if the user allows it.

    Typing it as `env` allows it. So does passing a `network` for a core that is loaded already.
    """
    names = {key: name for key, name in config.imports().items() if name != env}
    if network is not None and config.core.kind.partition(":")[0] in sys.modules:
        names.pop("core.kind", None)
    return forbidding({} if allow_import else names)
