"""Run trials on an executor: local workers, the user's own, or a Dask cluster's."""

import json
import math
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, wait
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gtrxl import console
from gtrxl.config.files import flatten
from gtrxl.errors import UsageError, require_packages
from gtrxl.study import jobs, store
from gtrxl.study.pruning import Pruning
from gtrxl.study.spec import Trial, describe
from gtrxl.study.workers import Workers, default_count

MAX_WORKERS = 256


@dataclass(frozen=True)
class Backend:
    """Where the user asked for trials to run."""

    workers: int | None
    executor: Executor | None
    scheduler: str | None

    def __post_init__(self) -> None:
        if sum(given is not None for given in vars(self).values()) > 1:
            raise UsageError("give at most one of workers, executor and scheduler")
        if self.workers is not None and self.workers not in range(1, MAX_WORKERS + 1):
            raise UsageError(f"workers is {self.workers!r}: expected 1 to {MAX_WORKERS}")

    def open(self, most: int) -> AbstractContextManager[Executor]:
        """For at most so many trials at a time. For none, nothing is started."""
        if self.executor is not None or not most:
            return nullcontext(self.executor or Executor())
        if self.scheduler is not None:
            return _dask(self.scheduler)
        return Workers(min(int(self.workers or default_count()), most))


def progress_bar(unit: str, total: int, finished: int, shown: bool) -> tqdm:
    """In a log file, a line each time."""
    layout = None if console.is_live() else "{n}/{total} {unit}s in {elapsed}{postfix}\n"
    options: dict[str, Any] = {"bar_format": layout, "disable": not shown, "file": console.stream()}
    return tqdm(total=total, initial=finished, unit=unit, **options)


def check(pool: Executor, trials: Iterable[Trial], out: Path | None = None) -> None:
    """On a worker, because its packages and its memory are the ones that count."""
    try:
        problem = pool.submit(jobs.check, distinct(trials), out).result()
    except Exception as error:
        raise UsageError(f"cannot check the study: {jobs.reason(error)}") from error
    if problem:
        raise problem


def distinct(trials: Iterable[Trial]) -> list[Trial]:
    """One trial for each compiled program. The others differ only in numbers already checked."""
    return [queue[0] for queue in _by_program(trials)]


def _by_program(trials: Iterable[Trial]) -> list[deque[Trial]]:
    """A guess at which trials share compiled code. A wrong one costs only time."""
    queues = defaultdict[str, deque[Trial]](deque)
    for trial in trials:
        shape = {
            key: value
            for key, value in flatten(trial.config.to_dict()).items()
            if key not in ("seed", "total_timesteps") and not _is_weight(key, value)
        }
        queues[json.dumps(shape, sort_keys=True)].append(trial)
    return list(queues.values())


def _is_weight(key: str, value: Any) -> bool:
    learner = key.startswith(("ppo.", "vmpo.", "aux.")) and ".kwargs." not in key
    return learner and isinstance(value, float | list)


def _batches(
    pool: Executor, trials: list[Trial], vmap_seeds: bool | None, slots: float
) -> dict[str, list[Trial]]:
    """The trials that run as one program: seeds of one config, as far as no worker is left idle."""
    groups = defaultdict[str, list[Trial]](list)
    for trial in trials:
        groups[trial.config.model_dump_json(exclude={"seed"})].append(trial)
    several, together = [group for group in groups.values() if len(group) > 1], list[bool]()
    if several and vmap_seeds is not False:
        with suppress(Exception):  # a broken executor will fail the trials themselves
            together = pool.submit(jobs.gain_by_vmap, [g[0] for g in several], vmap_seeds).result()
    batches = {trial.name: [trial] for trial in trials}
    for group, joined in zip(several, together, strict=False):
        if joined:
            parts = 1 if slots == math.inf else math.ceil(slots * len(group) / len(trials))
            for i, trial in enumerate(group[parts:]):
                batches[group[i % parts].name] += batches.pop(trial.name)
        elif vmap_seeds:
            warnings.warn(
                f"the seeds of {describe(group[0].variant, group[0].task, group[0].settings)} run "
                "one at a time: vmap needs a JAX environment and one device",
                stacklevel=5,
            )
    return batches


def run(
    pool: Executor,
    trials: list[Trial],
    out: Path,
    bar: tqdm,
    pruning: Mapping[str, Pruning],
    on_end: Callable[[store.Ending], Any] = lambda ending: None,
    vmap_seeds: bool | None = None,
) -> None:
    """Train each trial until it ends or its rule in `pruning` stops it, and record how it ended.

    The worker that has just finished is the idle one, so it gets another trial of the program
    that it has compiled; failing that, one of the program with the most left for each worker.
    """
    slots = pool.count if isinstance(pool, Workers) else math.inf
    batches = _batches(pool, trials, vmap_seeds, slots)  # by the name of their first trial
    queues = _by_program(batch[0] for batch in batches.values())
    tick = 1 if console.is_live() else 30  # seconds between redraws, which a log would keep
    running: dict[Future[list[store.Ending]], tuple[list[Trial], deque[Trial]]] = {}

    def start(queue: deque[Trial]) -> None:
        batch = batches[queue.popleft().name]
        rules = {trial.name: pruning[trial.name] for trial in batch if pruning}
        try:
            future = pool.submit(jobs.run_trials, batch, out, rules)
        except RuntimeError as error:  # the executor broke, or was shut down
            future = Future()
            future.set_exception(error)
        running[future] = batch, queue

    def neediest() -> deque[Trial]:
        busy = Counter(id(queue) for _, queue in running.values())
        return max(
            filter(None, queues), key=lambda q: (not busy[id(q)], len(q) / (busy[id(q)] + 1))
        )

    for trial in trials:
        (store.run_dir(out, trial.name) / store.ENDING).unlink(missing_ok=True)
    try:
        while len(running) < slots and any(queues):
            start(next(filter(None, queues)) if slots == math.inf else neediest())
        while running:
            if not wait(running, timeout=tick, return_when=FIRST_COMPLETED).done:
                bar.refresh()
            for future in [future for future in running if future.done()]:
                batch, queue = running.pop(future)
                error = (
                    CancelledError("by the executor") if future.cancelled() else future.exception()
                )
                if isinstance(error, KeyboardInterrupt):
                    raise error
                endings = [jobs.failure(error)] * len(batch) if error else future.result()
                for trial, ending in zip(batch, endings, strict=True):
                    if not (record := store.run_dir(out, trial.name) / store.ENDING).exists():
                        store.write_record(record, ending)  # its worker could not
                    on_end(ending)
                if any(queues):
                    start(queue or neediest())
    finally:
        for future in running:
            future.cancel()


@contextmanager
def _dask(address: str) -> Iterator[Executor]:
    require_packages("a scheduler", "distributed")
    from distributed import Client

    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with closing(client):
        yield client.get_executor(pure=False)
