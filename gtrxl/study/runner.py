"""`sweep`: train what a folder lacks of a study."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from gtrxl.signals import deferred_signals
from gtrxl.storage.files import PathLike, claim, write_file
from gtrxl.study import scheduling, store
from gtrxl.study.defaults import Defaults
from gtrxl.study.results import Results, load_results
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
    folder = Path(out).expanduser().absolute()
    defaults = store.read_defaults(folder)
    study, todo = find_missing(plan(study, defaults), folder)
    opened = scheduling.open_executor(workers, executor, scheduler, len(todo))
    with working_in(folder, defaults, opened, todo) as pool:
        train_missing(study, todo, folder, Sources(accept_changes), pool, progress, vmap_seeds)
    return load_results(folder)


def find_missing(study: Study, out: Path) -> tuple[Study, list[Trial]]:
    """The study under the names that its runs have in `out`, and the runs still to train."""
    study = replace(study, trials=tuple(map(store.Index(out).locate, study.trials)))
    return study, store.unsettled(study.trials, out)


def train_missing(
    study: Study,
    todo: list[Trial],
    out: Path,
    sources: Sources,
    pool: Executor,
    progress: bool,
    vmap_seeds: bool | None = None,
) -> None:
    sources.track(study.trials, todo, out)
    store.write_record(out / store.MANIFEST, store.Manifest.of(study))
    if todo:
        _write_results(out)
        runs = len({trial.name for trial in study.trials})
        with scheduling.progress_bar(runs, runs - len(todo), progress) as bar:
            scheduling.run(pool, todo, out, bar, vmap_seeds=vmap_seeds)


@contextmanager
def working_in(
    out: Path, defaults: Defaults, executor: AbstractContextManager[Executor], trials: list[Trial]
) -> Iterator[Executor]:
    """Start the workers, check `trials`, and only then touch the folder, as its one writer.

    However it ends, results.csv is written once the workers have stopped.
    """
    store.require_ours(out)
    with deferred_signals() as stop:
        with ExitStack() as held, executor as pool, stop.at_once():
            if trials:
                scheduling.check(pool, trials)
            held.enter_context(claim(out / store.LOCK, "another sweep is running in"))
            store.set_aside_if_damaged(out / store.MANIFEST)
            store.write_record(out / store.DEFAULTS, defaults)
            held.callback(_write_results, out)
            yield pool
        stop.poll()


def _write_results(out: Path) -> None:
    if (out / store.MANIFEST).exists():
        write_file(out / store.RESULTS, to_csv(load_results(out).rows))
