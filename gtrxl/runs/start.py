"""Start a run, or go on with one."""

import json
import sysconfig
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

from gtrxl.agents.agent import Agent
from gtrxl.agents.build import NetworkLike
from gtrxl.agents.weights import VARIABLES
from gtrxl.config.implied import STEPS
from gtrxl.config.names import label_of
from gtrxl.config.schema import Config
from gtrxl.envs import Spec
from gtrxl.envs.factory import EnvLike
from gtrxl.errors import UsageError
from gtrxl.runs.fingerprint import fingerprint, fingerprints
from gtrxl.runs.loop import Callback, Loop
from gtrxl.runs.parts import Parts
from gtrxl.runs.run import Run, folder_of, record_of, require_parts, trusting
from gtrxl.storage import folder
from gtrxl.storage.files import Claim, PathLike, claim
from gtrxl.storage.folder import Record
from gtrxl.storage.history import Entry, same_task, stretch
from gtrxl.training.demonstrations import Demonstrations
from gtrxl.training.devices import is_first_host
from gtrxl.training.optimizers import OptimizerLike
from gtrxl.training.settings import AlgorithmLike
from gtrxl.training.trainer import Trainer
from gtrxl.version import __version__

NO_PARTS = Parts()


def train(
    config: Config | Mapping[str, Any],
    run_dir: PathLike | None = None,
    *,
    env: EnvLike | None = None,
    network: NetworkLike | None = None,
    optimizer: OptimizerLike | None = None,
    algorithm: AlgorithmLike | None = None,
    aux: Mapping[str, Any] | None = None,
    init_from: Agent | PathLike | None = None,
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
        init_from: an agent, a run or a folder to start from, in place of the setting.
        loggers: objects with `open(config)`, `log(row)` and `close()`, or their classes.
        callback: called with each update's metrics and agent. Returning False stops the run.
        progress: show the parameter counts and a progress bar.
    """
    parts = Parts(env, network, optimizer, algorithm, aux, init_from)
    watchers = {"loggers": loggers, "callback": callback, "progress": progress}
    with starting(config, run_dir, parts, **watchers) as loop:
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
    episodes: Any = None,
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
        episodes: what `imitate` was given, unless that was a Minari dataset's id.
        allow_import: import a `package.module:Name` that the folder names. That runs its code.
        check_memory, num_devices: replace the config's, for another machine.
    """
    parts = Parts(env, network, optimizer, algorithm, aux, episodes=episodes)
    watchers = {"loggers": loggers, "callback": callback, "progress": progress}
    changes = {
        "total_timesteps": total_timesteps,
        "check_memory": check_memory,
        "num_devices": num_devices,
    }
    with resuming(run_dir, changes, allow_import, parts, **watchers) as loop:
        return loop.run()


@contextmanager
def starting(
    config: Config | Mapping[str, Any],
    run_dir: PathLike | None,
    parts: Parts = NO_PARTS,
    **watchers: Any,
) -> Iterator[Loop]:
    """The loop of a new run. Its folder is made only once everything else is known to work."""
    config = config if isinstance(config, Config) else Config.from_dict(config)
    path = None if run_dir is None else Path(run_dir).expanduser()
    with _loop(Record(config, path and path.absolute()), path, parts, **watchers) as loop:
        _notice_of_late_checkpoints(loop.trainer.config)
        with _claim(path) as loop.claim:
            if loop.claim:
                folder.require_new(loop.claim.checked_folder())
            yield loop


@contextmanager
def resuming(
    run: PathLike,
    changes: Mapping[str, Any],
    allow_import: bool,
    parts: Parts = NO_PARTS,
    **watchers: Any,
) -> Iterator[Loop]:
    """The loop that goes on from the last checkpoint of a folder, or of a run without one."""
    path, env = folder_of(run), parts.env
    with _claim(path) as claimed, ExitStack() as stack:
        record = record_of(run)
        env_kwargs = record.config.env.kwargs
        kept = {STEPS: record.config.rollout.num_steps}  # which must not follow a new budget
        asked = {key: x for key, x in changes.items() if x is not None}
        record.config = record.config.updated(kept | asked)
        if last := record.last:
            if all(name.startswith(VARIABLES) for name in last.arrays):
                raise UsageError(
                    f"{path} holds a saved agent, not a run: start from it by init_from"
                )
            require_parts(last.own_parts, dict.fromkeys(last.own_parts) | parts.passed())
            _require_same_steps(record)
            record.config = _on_env(env, record, last.own_parts)
        with trusting(run, record.config, allow_import, env, parts.network):
            loop = stack.enter_context(_loop(record, path, parts, **watchers))
        if last:
            Spec(json.dumps(last.spec)).require(loop.trainer.spec)
            _notice_of_task(record, loop.stretch, env_kwargs)
        loop.claim = claimed
        yield loop


def validate(config: Config, env: EnvLike | None = None) -> Trainer:
    """Check a config against its parts, its environment and this machine, without compiling."""
    with _loop(Record(config, Path()), None, Parts(env)) as loop:
        _notice_of_late_checkpoints(loop.trainer.config)
        return loop.trainer


@contextmanager
def _loop(record: Record, path: Path | None, parts: Parts, **watchers: Any) -> Iterator[Loop]:
    """Build the trainer that goes on from a record, and the history's entry for what it does."""
    with (
        fingerprints(parts.with_imports(record.config)) as code,
        closing(Trainer(record.config, **parts._asdict())) as trainer,
    ):
        record.config = trainer.config
        if record.last is None and trainer.inherited:  # this refuses an init_from that is unfit
            code["init_from"] = fingerprint(trainer.inherited)
        if isinstance(trainer.source, Demonstrations):
            code["episodes"] = trainer.source.dataset.digest
        for earlier in record.history:  # the source may be gone by now, or have trained on
            if weights := earlier.get("own_code", {}).get("init_from"):
                code.setdefault("init_from", weights)
        entry = stretch(
            trainer.config,
            record.update,
            gtrxl=__version__,
            python=sysconfig.get_python_version(),
            own_parts=trainer.own_parts,
            own_code=code,
            num_devices=trainer.devices.count,
        )
        yield Loop(trainer, record, entry, path, **watchers)


def _notice_of_late_checkpoints(config: Config) -> None:
    if late := [update for update in config.keep_checkpoints if update > config.num_updates]:
        warnings.warn(
            f"keep_checkpoints has {late}, but counts updates, of which the run has "
            f"{config.num_updates}",
            stacklevel=5,
        )


def _require_same_steps(record: Record) -> None:
    config = record.config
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


def _on_env(env: EnvLike | None, record: Record, own_parts: Mapping[str, Any]) -> Config:
    """If `env` has another name than the run's, the config stops naming that one."""
    config, is_id = record.config, isinstance(env, str)
    before, now = own_parts.get("env", config.env.id), env if is_id else label_of(env)
    if env is None or before in (None, now) or (is_id and before == str(env).partition(":")[2]):
        return config
    if record.update >= config.num_updates:  # nothing will run on it, so the folder stays true
        if is_id:
            raise UsageError(
                f"the run on {before} is done: to go on on {now}, raise total_timesteps"
            )
        return config
    changes: dict[str, Any] = {"env.id": env if is_id else None, "env.kwargs": {}}
    if not config.eval.env.id:  # its arguments were changes to those of the old environment
        changes["eval.env.kwargs"] = {}
    return config.updated(changes)


def _notice_of_task(record: Record, now: Entry, kwargs: Mapping[str, Any]) -> None:
    """`kwargs` are the `env.kwargs` that the run had until now."""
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
