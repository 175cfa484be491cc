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
from gtrxl.runs.run import Run, require_parts, trusting
from gtrxl.storage import folder
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.files import Claim, PathLike, claim
from gtrxl.training.aux_losses import by_key
from gtrxl.training.devices import is_first_host
from gtrxl.training.optimizers import OptimizerLike
from gtrxl.training.settings import AlgorithmLike
from gtrxl.training.trainer import Trainer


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

    Ctrl-C saves and stops. In a notebook or at a prompt the partial run is returned; in a script
    `Interrupted` is raised, and holds it. SIGTERM saves and exits.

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
    """Go on from a run's last good checkpoint. Pass again the parts that `train` was given.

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
    code = _own_code(parts, aux)
    trainer = Trainer(config, **parts, aux=aux)
    logger = Loggers(trainer.config, [*loggers, *[ProgressBar] * progress], path, 0)
    _check_start(trainer)
    with closing(trainer), _claim(path) as claimed:
        if claimed:
            folder.require_new(claimed.folder)
        yield Loop(trainer, path, claimed, logger, callback, progress, code)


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
    """The loop that goes on from a folder's last checkpoint."""
    path, env = folder.existing(run_dir), parts.get("env")
    code = _own_code(parts, aux)
    with _claim(path) as claimed:
        config, checkpoint, rows = folder.read_run(path)
        config = config.updated({key: new for key, new in changes.items() if new is not None})
        if checkpoint is not None:
            given = {**parts, **by_key(aux)}
            require_parts(checkpoint.own_parts, dict.fromkeys(checkpoint.own_parts) | given)
            _require_same_steps(config, checkpoint)
            config, checkpoint = _on_env(env, config, checkpoint)
        with trusting(config, allow_import, env, parts.get("network")):
            steps = checkpoint.update * config.batch_size if checkpoint else 0
            logger = Loggers(config, [*loggers, *[ProgressBar] * progress], path, steps)
            trainer = Trainer(config, **parts, aux=aux)
        with closing(trainer):
            if checkpoint is not None:
                Spec(json.dumps(checkpoint.spec)).require(trainer.spec)
            yield Loop(trainer, path, claimed, logger, callback, progress, code, rows, checkpoint)


def validate(config: Config, env: EnvLike | None = None) -> Trainer:
    """Check a config against its parts, its environment and this machine, without compiling."""
    Loggers(config, (), Path(), 0)
    with closing(Trainer(config, env=env)) as trainer:
        _check_start(trainer)
        return trainer


def _own_code(parts: Mapping[str, Any], aux: Mapping[str, Any] | None) -> dict[str, str]:
    given = {**parts, **by_key(aux)}.items()
    return {name: fingerprint(x) for name, x in given if not isinstance(x, str | None)}


def _check_start(trainer: Trainer) -> None:
    config, _ = trainer.config, trainer.inherited
    if late := [update for update in config.keep_checkpoints if update > config.num_updates]:
        warnings.warn(
            f"keep_checkpoints has {late}, but counts updates, of which the run has "
            f"{config.num_updates}",
            stacklevel=5,
        )


def _require_same_steps(config: Config, checkpoint: Checkpoint) -> None:
    if checkpoint.batch_size != config.batch_size:
        raise UsageError(
            f"rollout.num_envs times rollout.num_steps is {config.batch_size:,} in "
            f"{folder.CONFIG}, but the run's updates had {checkpoint.batch_size:,} steps: "
            "put them back"
        )
    if config.num_updates < checkpoint.update:
        raise UsageError(
            f"total_timesteps is {config.total_timesteps:,}, but the run has already "
            f"taken {checkpoint.update * config.batch_size:,} steps"
        )


def _on_env(
    env: EnvLike | None, config: Config, checkpoint: Checkpoint
) -> tuple[Config, Checkpoint]:
    """If `env` is another than the run's, the config stops naming that one."""
    own = checkpoint.own_parts
    before, now = own.get("env", config.env.id), env if isinstance(env, str) else label_of(env)
    if env is None or before in (None, now, isinstance(env, str) and env.partition(":")[2]):
        return config, checkpoint
    if checkpoint.update >= config.num_updates:  # nothing will run on it, so the folder stays true
        if isinstance(env, str):
            raise UsageError(
                f"the run on {before} is done: to go on on {now}, raise total_timesteps"
            )
        return config, checkpoint
    dropped = f", without env.kwargs {config.env.kwargs}" if config.env.kwargs else ""
    warnings.warn(
        f"the run was on {before}, and goes on from update {checkpoint.update} on {now}{dropped}",
        stacklevel=5,
    )
    changes: dict[str, Any] = {"env.id": env if isinstance(env, str) else None, "env.kwargs": {}}
    config = config.updated(changes | ({} if config.eval.env.id else {"eval.env.kwargs": {}}))
    if not isinstance(env, str):  # it may be the same task under another name, so episodes go on
        return config, checkpoint
    arrays = {name: x for name, x in checkpoint.arrays.items() if name.startswith("learner/")}
    return config, checkpoint._replace(arrays=arrays)


def _claim(path: Path | None) -> AbstractContextManager[Claim | None]:
    return claim(path / folder.LOCK) if path and is_first_host() else nullcontext()
