"""Start a run, or go on with one."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from gtrxl.agents.build import NetworkLike
from gtrxl.config.names import label_of
from gtrxl.config.schema import Config
from gtrxl.envs import Spec
from gtrxl.envs.factory import EnvLike
from gtrxl.errors import UsageError
from gtrxl.runs.fingerprint import fingerprint
from gtrxl.runs.loggers import Loggers
from gtrxl.runs.loop import Callback, Loop
from gtrxl.runs.progress import ProgressBar
from gtrxl.runs.run import Run, folder_of, record_of, require_parts, trusting
from gtrxl.storage import folder
from gtrxl.storage.files import Claim, PathLike, claim
from gtrxl.storage.folder import Record
from gtrxl.storage.history import Entry, same_task, stretch
from gtrxl.training.aux_losses import by_key
from gtrxl.training.devices import is_first_host
from gtrxl.training.optimizers import OptimizerLike
from gtrxl.training.settings import AlgorithmLike
from gtrxl.training.trainer import Trainer
from gtrxl.version import __version__


def train(
    config: Config | Mapping[str, Any],
    run_dir: PathLike | None = None,
    *,
    env: EnvLike | None = None,
    network: NetworkLike | None = None,
    optimizer: OptimizerLike | None = None,
    algorithm: AlgorithmLike | None = None,
    aux: Mapping[str, Any] | None = None,
    loggers: Sequence[Any] = (),
    callback: Callback | None = None,
    progress: bool = True,
) -> Run:
    """Train an agent.

    Ctrl-C saves and stops. It raises `Interrupted`, whose `run` holds the partial run, as does
    `gtrxl.Interrupted.last_run` afterwards. SIGTERM saves and exits.

    Args:
        run_dir: where to save. It must not hold a run. Without it, nothing is written.
        env: in place of `env.id`: a function that returns a `gymnasium.Env`, or a `JaxEnv`.
        network: a `Network`, or a function of `(config, spec)` that returns one.
        optimizer: a function from the learning rate to an optax optimiser, such as `optax.sgd`;
            or an optimiser, which then keeps its own rate. Gradients are clipped before it.
        algorithm: a subclass of `gtrxl.algorithms.Algorithm`, or an instance of one.
        aux: auxiliary losses by name, as Flax modules or their classes. `aux.NAME.weight` applies.
        loggers: objects with `open(config)`, `log(row)` and `close()`, or their classes.
        callback: called with each update's metrics and agent. Returning False stops the run.
        progress: show the parameter counts and a progress bar.
    """
    parts = {"env": env, "network": network, "optimizer": optimizer, "algorithm": algorithm}
    with starting(config, run_dir, parts, aux, loggers, callback, progress) as loop:
        return loop.run()


def resume(
    run_dir: PathLike,
    *,
    total_timesteps: int | None = None,
    env: EnvLike | None = None,
    network: NetworkLike | None = None,
    optimizer: OptimizerLike | None = None,
    algorithm: AlgorithmLike | None = None,
    aux: Mapping[str, Any] | None = None,
    loggers: Sequence[Any] = (),
    callback: Callback | None = None,
    progress: bool = True,
    allow_import: bool = False,
    check_memory: bool | None = None,
    num_devices: int | Literal["auto"] | None = None,
) -> Run:
    """Go on from the last good checkpoint of a folder or a `Run`. Pass its own parts again.

    On a JAX environment on a CPU the result is bit for bit that of an unbroken run. Gymnasium
    environments begin new episodes, with blank memory.

    Args:
        total_timesteps: a new total. Each schedule is stretched to it.
        allow_import: import a `package.module:Name` that the folder names. That runs its code.
        check_memory, num_devices: replace the config's, for another machine.
    """
    parts = {"env": env, "network": network, "optimizer": optimizer, "algorithm": algorithm}
    changes = {
        "total_timesteps": total_timesteps,
        "check_memory": check_memory,
        "num_devices": num_devices,
    }
    with resuming(run_dir, changes, allow_import, parts, aux, loggers, callback, progress) as loop:
        return loop.run()


@contextmanager
def starting(
    config: Config | Mapping[str, Any],
    run_dir: PathLike | None,
    parts: Mapping[str, Any] = {},
    aux: Mapping[str, Any] | None = None,
    loggers: Sequence[Any] = (),
    callback: Callback | None = None,
    progress: bool = False,
) -> Iterator[Loop]:
    """The loop of a new run, which holds its folder."""
    path = None if run_dir is None else Path(run_dir).expanduser()
    code = _own_code(parts, aux)  # before the parts are used, which may change them
    with closing(Trainer(config, **parts, aux=aux)) as trainer:
        record = Record(trainer.config, path and path.absolute())
        logger = Loggers(record.config, [*loggers, *[ProgressBar] * progress], record.folder, 0)
        _check_start(trainer)
        with _claim(path) as claimed:
            if claimed:
                folder.require_new(claimed.checked_folder())
            entry = _stretch(trainer, 0, code)
            yield Loop(trainer, record, entry, path, claimed, logger, callback, progress)


@contextmanager
def resuming(
    run_dir: PathLike,
    changes: Mapping[str, Any],
    allow_import: bool,
    parts: Mapping[str, Any] = {},
    aux: Mapping[str, Any] | None = None,
    loggers: Sequence[Any] = (),
    callback: Callback | None = None,
    progress: bool = False,
) -> Iterator[Loop]:
    """The loop that goes on from the last checkpoint of a folder, or of a run without one."""
    path, env, code = folder_of(run_dir), parts.get("env"), _own_code(parts, aux)
    if path and isinstance(run_dir, Run) and run_dir._record.is_behind:
        raise UsageError(
            f"{path} has later checkpoints than this run's. To go on from the last, resume the "
            "folder; to go on from this one, resume run.save(NEW_DIR)"
        )
    with _claim(path) as claimed:
        record = record_of(run_dir)
        before = record.config
        config = before.updated({key: new for key, new in changes.items() if new is not None})
        if last := record.last:
            require_parts(last.own_parts, {**dict.fromkeys(last.own_parts), **parts, **by_key(aux)})
            _require_same_steps(config, record)
            config = _on_env(env, config, last.own_parts, record.update)
        with trusting(run_dir, config, allow_import, env, parts.get("network")):
            steps = record.update * config.batch_size
            logger = Loggers(config, [*loggers, *[ProgressBar] * progress], record.folder, steps)
            trainer = Trainer(config, **parts, aux=aux)
        with closing(trainer):
            record.config, entry = trainer.config, _stretch(trainer, record.update, code)
            if last:
                Spec(json.dumps(last.spec)).require(trainer.spec)
                _notice_of_task(record, entry, before.env.kwargs)
            yield Loop(trainer, record, entry, path, claimed, logger, callback, progress)


def validate(config: Config, env: EnvLike | None = None) -> Trainer:
    """Check a config against its parts, its environment and this machine, without compiling."""
    Loggers(config, (), Path(), 0)
    with closing(Trainer(config, env=env)) as trainer:
        _check_start(trainer)
        return trainer


def _own_code(parts: Mapping[str, Any], aux: Mapping[str, Any] | None) -> dict[str, str]:
    given = {**parts, **by_key(aux)}.items()
    return {name: fingerprint(x) for name, x in given if not isinstance(x, str | None)}


def _stretch(trainer: Trainer, update: int, code: dict[str, str]) -> Entry:
    more = {"own_parts": trainer.own_parts, "own_code": code, "num_devices": trainer.devices.count}
    return stretch(trainer.config, update, gtrxl=__version__, **more)


def _check_start(trainer: Trainer) -> None:
    config, _ = trainer.config, trainer.inherited
    if late := [update for update in config.keep_checkpoints if update > config.num_updates]:
        warnings.warn(
            f"keep_checkpoints has {late}, but counts updates, of which the run has "
            f"{config.num_updates}",
            stacklevel=5,
        )


def _require_same_steps(config: Config, record: Record) -> None:
    if record.batch_size != config.batch_size:
        raise UsageError(
            f"rollout.num_envs times rollout.num_steps is {config.batch_size:,} in "
            f"{folder.CONFIG}, but the run's updates had {record.batch_size:,} steps: put them back"
        )
    if config.num_updates < record.update:
        raise UsageError(
            f"total_timesteps is {config.total_timesteps:,}, but the run has already "
            f"taken {record.update * config.batch_size:,} steps"
        )


def _on_env(env: EnvLike | None, config: Config, own: Mapping[str, Any], update: int) -> Config:
    """If `env` has another name than the run's, the config stops naming that one."""
    before, now = own.get("env", config.env.id), env if isinstance(env, str) else label_of(env)
    if env is None or before in (None, now, isinstance(env, str) and env.partition(":")[2]):
        return config
    if update >= config.num_updates:  # nothing will run on it, so the folder stays true
        if isinstance(env, str):
            raise UsageError(
                f"the run on {before} is done: to go on on {now}, raise total_timesteps"
            )
        return config
    changes: dict[str, Any] = {"env.id": env if isinstance(env, str) else None, "env.kwargs": {}}
    return config.updated(changes | ({} if config.eval.env.id else {"eval.env.kwargs": {}}))


def _notice_of_task(record: Record, now: Entry, kwargs: Mapping[str, Any]) -> None:
    dropped = kwargs and not now["env"]["kwargs"]
    changed = dropped or (record.task and not same_task(record.task, now, evaluation=True))
    if changed and record.update < record.config.num_updates:
        name = now["own_parts"].get("env") or now["env"]["id"]
        warnings.warn(
            f"the task or its evaluation has changed: the run goes on from update {record.update} "
            f"on {name}{f', without env.kwargs {kwargs}' if dropped else ''}",
            stacklevel=5,
        )


def _claim(path: Path | None) -> AbstractContextManager[Claim | None]:
    return claim(path / folder.LOCK) if path and is_first_host() else nullcontext()
