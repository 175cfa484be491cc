"""Run trials on an executor: local workers, the user's own, or a Dask cluster's."""

import json
import math
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gtrxl import console
from gtrxl.errors import UsageError, require_packages
from gtrxl.study import jobs, store
from gtrxl.study.curves import Pruning
from gtrxl.study.spec import Trial
from gtrxl.study.workers import Workers, default_count

MAX_WORKERS = 256

Batch = list[Trial]  # one trial, or seeds of one config that train as one program


@contextmanager
def open_executor(
    workers: int | None, executor: Executor | None, scheduler: str | None, most: int
) -> Iterator[Executor]:
    """The one that the user asked for, for at `most` so many trials at a time."""
    if sum(given is not None for given in (workers, executor, scheduler)) > 1:
        raise UsageError("give at most one of workers, executor and scheduler")
    if workers is not None and workers not in range(1, MAX_WORKERS + 1):
        raise UsageError(f"workers is {workers!r}: expected 1 to {MAX_WORKERS}")
    if executor is not None or not most:
        yield executor or Executor()  # with nothing to train, nothing is started
    elif scheduler is None:
        with Workers(min(int(workers or default_count()), most)) as pool:
            yield pool
    else:
        require_packages("a scheduler", "distributed")
        from distributed import Client

        try:
            client = Client(scheduler, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach a Dask scheduler at {scheduler}: {error}") from None
        with closing(client):
            yield client.get_executor(pure=False)


def progress_bar(total: int, finished: int, shown: bool) -> tqdm:
    """In a log file, it writes a line each time."""
    layout = None if console.is_live() else "{n}/{total} trials in {elapsed}{postfix}\n"
    options: dict[str, Any] = {"bar_format": layout, "disable": not shown, "file": console.stream()}
    return tqdm(total=total, initial=finished, unit="trial", **options)


def check(pool: Executor, trials: Iterable[Trial]) -> None:
    """On a worker, because its packages and its memory are the ones that count."""
    try:
        problem = pool.submit(jobs.check, distinct(trials)).result()
    except Exception as error:
        raise UsageError(f"cannot check the study: {jobs.reason(error)}") from error
    if problem:
        raise problem


def distinct(trials: Iterable[Trial]) -> list[Trial]:
    """One trial for each compiled program. The others differ only in numbers already checked."""
    return [group[0] for group in _grouped(trials, _program)]


def run(
    pool: Executor,
    trials: list[Trial],
    out: Path,
    bar: tqdm,
    pruning: Mapping[str, Pruning] = {},
    vmap_seeds: bool | None = None,
) -> None:
    """Train each trial until it ends or its rule in `pruning` stops it, and record how it ended.

    The trials are put in order of their program and cut into a queue for each worker, so that few
    workers compile each program. One whose queue is empty takes from the end of the longest.
    """
    ordered = [trial for group in _grouped(trials, _program) for trial in group]
    batches = _batches(pool, ordered, vmap_seeds)
    slots = pool.count if isinstance(pool, Workers) else len(batches)
    queues = [deque(part) for part in _split(batches, slots)]
    running: dict[Future[list[store.Ending]], tuple[Batch, deque[Batch]]] = {}
    tick = 1 if console.is_live() else 30  # seconds between redraws, which a log would keep
    failed = 0

    def start(queue: deque[Batch]) -> None:
        batch = queue.popleft() if queue else max(queues, key=len).pop()
        rules = {trial.name: pruning[trial.name] for trial in batch if pruning}
        try:
            future = pool.submit(jobs.run_trials, batch, out, rules)
        except RuntimeError as error:  # the executor broke, or was shut down
            future = Future()
            future.set_exception(error)
        running[future] = batch, queue

    for trial in trials:
        (store.run_dir(out, trial.name) / store.ENDING).unlink(missing_ok=True)
    try:
        for queue in queues:
            start(queue)
        while running:
            for future in wait(running, tick, FIRST_COMPLETED).done:
                batch, queue = running.pop(future)
                if failures := sum(end.status == "failed" for end in _collect(future, batch, out)):
                    bar.set_postfix(failed=(failed := failed + failures), refresh=False)
                bar.n += len(batch)
                if any(queues):
                    start(queue)  # the worker that has just finished is the idle one
            bar.refresh()
    finally:
        for future in running:
            future.cancel()


def _collect(future: Future[list[store.Ending]], batch: Batch, out: Path) -> list[store.Ending]:
    """How its trials ended. That is recorded here if the worker could not do it."""
    error = CancelledError("by the executor") if future.cancelled() else future.exception()
    if isinstance(error, KeyboardInterrupt):
        raise error
    endings = [jobs.failure(error)] * len(batch) if error else future.result()
    for trial, ending in zip(batch, endings, strict=True):
        if not (record := store.run_dir(out, trial.name) / store.ENDING).exists():
            store.write_record(record, ending)
    return endings


def _batches(pool: Executor, trials: list[Trial], vmap_seeds: bool | None) -> list[Batch]:
    """Seeds of one config train together where that is wanted, but leave no local worker idle."""
    groups = _grouped(trials, lambda trial: trial.config.model_dump_json(exclude={"seed"}))
    firsts, together = [group[0] for group in groups if len(group) > 1], set[str]()
    if firsts and vmap_seeds is not False:
        with suppress(Exception):  # a broken executor will fail the trials themselves
            together = pool.submit(jobs.gain_by_vmap, firsts, vmap_seeds).result()
    slots, batches = pool.count if isinstance(pool, Workers) else 1, []
    for group in groups:
        joined = group[0].name in together
        share_of_workers = math.ceil(slots * len(group) / len(trials))
        batches += _split(group, share_of_workers if joined else len(group))
        if vmap_seeds and len(group) > 1 and not joined:
            warnings.warn(
                f"the seeds of {group[0].description} run one at a time: vmap needs a JAX "
                "environment and one device",
                stacklevel=5,
            )
    return batches


def _program(trial: Trial) -> str:
    """A guess at the settings that its compiled code depends on. A wrong one costs only time."""

    def is_argument(key: str, value: Any) -> bool:
        of_loss = key.startswith(("ppo.", "vmpo.", "aux.")) and ".kwargs." not in key
        return key in ("seed", "total_timesteps") or (of_loss and isinstance(value, float | list))

    static = {key: x for key, x in trial.config.flat().items() if not is_argument(key, x)}
    return json.dumps(static, sort_keys=True)


def _grouped(trials: Iterable[Trial], key: Callable[[Trial], str]) -> list[list[Trial]]:
    groups = defaultdict[str, list[Trial]](list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return list(groups.values())


def _split(items: list[Any], parts: int) -> list[list[Any]]:
    """Into at most so many consecutive parts of nearly equal length, none of them empty."""
    parts = min(parts, size := len(items))
    return [items[i * size // parts : (i + 1) * size // parts] for i in range(parts)]
