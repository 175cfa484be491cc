"""`sweep`: train what a folder lacks of a study."""

import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gtrxl.errors import UsageError
from gtrxl.signals import deferred_signals
from gtrxl.storage.files import PathLike, claim, write_file
from gtrxl.study import scheduling, store
from gtrxl.study.defaults import Defaults
from gtrxl.study.results import Results, load_results
from gtrxl.study.scheduling import Backend
from gtrxl.study.sources import Sources
from gtrxl.study.spec import Study, Trial, plan
from gtrxl.study.tables import to_csv


def sweep(
    study: Study | Mapping[str, Any] | PathLike,
    out: PathLike,
    *,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    vmap_seeds: bool | None = None,
    accept_changes: bool = False,
) -> Results:
    """Run the trials that the folder `out` lacks. One that fails is recorded, and the rest go on.

    Trials run in local processes (`workers` of them, by default as many as fit), on your own
    `executor`, which is left open, or on the Dask cluster whose `scheduler` has this address.
    `vmap_seeds` trains the seeds of a config as one program; by default, on an accelerator.
    `accept_changes` lets new trials join those from before a change to your code or `init_from`.
    """
    backend, folder = Backend(workers, executor, scheduler), Path(out).expanduser().absolute()
    defaults = store.read_defaults(folder)
    study, todo = find_missing(plan(study, defaults), folder)
    with working_in(folder, defaults, backend, todo, len(todo)) as pool:
        train_missing(study, todo, folder, Sources(accept_changes), pool, progress, vmap_seeds)
    return load_results(folder)


def find_missing(study: Study, out: Path) -> tuple[Study, list[Trial]]:
    """The study under the names that its runs have in `out`, and the runs still to train."""
    study = replace(study, trials=tuple(map(store.Index(out).locate, study.trials)))
    return study, [trial for trial in _runs(study) if not _settled(trial, out)]


def train_missing(
    study: Study,
    todo: list[Trial],
    out: Path,
    sources: Sources,
    pool: Executor,
    progress: bool,
    vmap_seeds: bool | None = None,
) -> None:
    sources.track(runs := _runs(study), todo, out)
    store.write_record(out / store.MANIFEST, store.Manifest.of(study))
    if not todo:
        return
    _tabulate(out)
    failed = 0

    def count(ending: store.Ending) -> None:
        nonlocal failed
        if ending.status == "failed":
            bar.set_postfix(failed=(failed := failed + 1), refresh=False)
        bar.update()

    with scheduling.progress_bar("trial", len(runs), len(runs) - len(todo), progress) as bar:
        scheduling.run(pool, todo, out, bar, {}, count, vmap_seeds)


@contextmanager
def working_in(
    out: Path, defaults: Defaults, backend: Backend, trials: list[Trial], most: int
) -> Iterator[Executor]:
    """Start the workers, check `trials`, and only then touch the folder, as its one writer.

    However it ends, results.csv is written once the workers have stopped.
    """
    damaged = _inspect(out)
    with deferred_signals() as stop:
        with ExitStack() as held, backend.open(most) as pool, stop.at_once():
            if trials:
                scheduling.check(pool, trials)
            held.enter_context(claim(out / store.LOCK, "another sweep is running in"))
            if trials:
                scheduling.check(pool, [], out)
            if damaged:
                file = out / store.MANIFEST
                kept = file.replace(f"{file}.damaged").name
                warnings.warn(
                    f"{file} is damaged. It is kept as {kept}, and written again", stacklevel=4
                )
            store.write_record(out / store.DEFAULTS, defaults)
            held.callback(_tabulate, out)
            yield pool
        stop.poll()


def _runs(study: Study) -> list[Trial]:
    return list({trial.name: trial for trial in study.trials}.values())


def _settled(trial: Trial, out: Path) -> bool:
    ending, config = store.read_ending(store.run_dir(out, trial.name)), trial.config
    return ending.settled and ending.steps in (None, config.num_updates * config.batch_size)


def _inspect(out: Path) -> bool:
    """Refuse to overwrite what no sweep wrote. Returns whether the list of trials is damaged."""
    manifest, swept = out / store.MANIFEST, (out / store.TRIALS).is_dir()
    if (out / store.RESULTS).exists() and not (swept or manifest.exists()):
        raise UsageError(f"{out} has a {store.RESULTS} that no sweep wrote: choose another folder")
    try:
        if manifest.exists():
            store.read_manifest(out)
    except store.Damaged:
        if swept:
            return True
        raise UsageError(
            f"{manifest} is damaged, or no sweep wrote it: choose another folder"
        ) from None
    return False


def _tabulate(out: Path) -> None:
    if (out / store.MANIFEST).exists():
        write_file(out / store.RESULTS, to_csv(load_results(out).rows))
