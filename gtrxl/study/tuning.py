"""`tune`: search for each variant's best hyperparameters, then sweep the winners on fresh seeds.

Samples are drawn and judged in rounds, from scores that are read off the run folders. So the
result does not depend on the workers, and a second call retraces the first without training.
"""

import math
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from gtrxl.errors import UsageError
from gtrxl.formats.studies import claim_draws
from gtrxl.storage.files import PathLike, claim, write_file
from gtrxl.study import runner, scheduling, store
from gtrxl.study.files import Source, StudyFile
from gtrxl.study.identity import to_json
from gtrxl.study.pruning import Pruning, steps_at
from gtrxl.study.results import Results
from gtrxl.study.search import Sample, Search
from gtrxl.study.sources import Sources
from gtrxl.study.spec import Planner, cell
from gtrxl.study.tables import Record, Table, to_csv
from gtrxl.study.widths import WIDTH


class Tuning(Results):
    """The results of the winners on their fresh seeds, and of the search that found them."""

    def __init__(self, out: Path, samples: list[Record]) -> None:
        super().__init__(out)
        self.samples = samples
        """tuning.csv: a row for each sample."""
        self.winners = [row for row in samples if row["winner"]]
        """The row of each variant's best sample, on each task."""

    def _winners(self) -> Table:
        keys = [key for key in self.samples[0] if key not in ("status", "winner", "error", "runs")]
        return Table.of(self.winners, keys)

    def _repr_html_(self) -> str:
        return self._winners().html() + super()._repr_html_()


def tune(
    study: Mapping[str, Any] | PathLike,
    out: PathLike,
    *,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    accept_changes: bool = False,
) -> Tuning:
    """Tune every variant on every task with the same budget, and sweep the winners into `out`.

    The study has a `tune` table. The other arguments are those of `sweep`, and as there, a second
    call goes on where the first stopped.
    """
    backend = scheduling.Backend(workers, executor, scheduler)
    folder = Path(out).expanduser().absolute()
    source = replace(Source.of(study), defaults=store.read_defaults(folder))
    searches = plan_searches(file := StudyFile(source))
    for name in (store.SAMPLES, store.WINNERS):
        if (folder / name).exists() and not (folder / store.SEARCH).is_dir():
            raise UsageError(f"{folder} has a {name} that no tuning wrote: choose another folder")
    index, draws = store.Index(folder / store.SEARCH), store.read_draws(folder / store.SEARCH)
    for search in searches:
        if search.key not in draws.searches:
            has_run = partial(search.gives, test=index.has)
            draws.searches[search.key] = claim_draws(draws.unclaimed, has_run)
        if not draws.searches[search.key]:
            list(search.combinations())  # refuses one that is not valid

    options, budget, sources = searches[0].options, searches[0].budget, Sources(accept_changes)
    at_once = max(min(options.parallel, budget) * len(options.seeds), len(file.seeds))
    probes = [trial for search in searches for trial in search.probes]
    with runner.working_in(folder, file.defaults, backend, probes, at_once * len(searches)) as pool:
        with (
            claim(index.out / store.LOCK),
            scheduling.progress_bar("sample", budget * len(searches), 0, progress) as bar,
        ):
            for first in range(0, budget, options.parallel):
                batch = _draw(searches, min(options.parallel, budget - first), draws, index)
                _train(batch, index.out, sources, pool, bar)
                options.require_among({key: None for search in searches for key in search.logged})
                write_file(folder / store.SAMPLES, to_csv(_rows(searches)))
                bar.update(len(batch))
        write_file(folder / store.WINNERS, to_json(table := _winners(file, searches), indent=2))
        winners = Planner(StudyFile(replace(source, table=table))).study()
        runner.train_missing(*runner.find_missing(winners, folder), folder, sources, pool, progress)
    return Tuning(folder, _rows(searches))


def plan_searches(file: StudyFile) -> list[Search]:
    planner = Planner(file)
    return [Search(planner, variant, task) for variant, task in file.pairs()]


class Attempt(NamedTuple):
    search: Search
    sample: Sample
    pruning: Pruning


def _draw(
    searches: list[Search], count: int, draws: store.Draws, index: store.Index
) -> list[Attempt]:
    batch = []
    for search in searches:
        pruning = search.pruning()
        for _ in range(count):
            sample = search.ask(draws.searches[search.key])
            sample.trials = [index.locate(trial) for trial in sample.trials]
            batch.append(Attempt(search, sample, pruning))
    store.write_record(index.out / store.DRAWS, draws)
    return batch


def _train(batch: list[Attempt], out: Path, sources: Sources, pool: Executor, bar: tqdm) -> None:
    """A run stops where it falls behind, and goes on after all if its sample's mean did not."""
    trials = [trial for attempt in batch for trial in attempt.sample.trials]
    for first in (True, False):
        batch = [attempt for attempt in batch if not _judge(*attempt, out, retry=first)]
        lacking = {t.name: t for attempt in batch for t in attempt.sample.trials}.values()
        todo = [t for t in lacking if not store.read_ending(store.run_dir(out, t.name)).settled]
        rules = {t.name: attempt.pruning for attempt in batch for t in attempt.sample.trials}
        if first:
            sources.track(trials, todo, out)
        scheduling.run(pool, todo, out, bar, rules if first else {})
    for attempt in batch:
        _judge(*attempt, out, retry=False)


def _judge(search: Search, sample: Sample, pruning: Pruning, out: Path, retry: bool) -> bool:
    """End the sample if its folders say how it went, and return whether it has ended."""
    if sample.status != "pending":
        return True
    folders = [store.run_dir(out, trial.name) for trial in sample.trials]
    runs, endings = list(map(store.read_trial, folders)), list(map(store.read_ending, folders))
    sample.scores = pruning.scores(sample.trials[0].config, runs)
    search.logged |= dict.fromkeys(key for run in runs for key in run)
    failures = [ending for ending in endings if ending.diverged or (ending.error and not retry)]
    if pruning.is_behind(sample.scores):
        search.end(sample, "pruned")
    elif 1 in sample.scores and math.isnan(sample.scores[1]):
        search.end(sample, "failed", f"there is no {search.options.noun} in the steps that count")
    elif 1 in sample.scores:
        search.end(sample, "done")
    elif failures:
        search.end(sample, "diverged" if failures[0].diverged else "failed", failures[0].error)
    elif all(ending.settled for ending in endings):
        search.end(sample, "failed", "the metrics of its runs end early: delete their folders")
    return sample.status != "pending"


def _rows(searches: list[Search]) -> list[Record]:
    keys, rows = dict.fromkeys(key for search in searches for key in search.ranges), []
    for search in searches:
        best = search.best()
        for sample in search.samples:
            settings = sample.trials[0].settings if sample.trials else sample.settings
            share = max(sample.scores, default=0)
            row: Record = {} if search.task is None else {"task": search.task}
            row |= {"variant": search.variant, "sample": sample.number}
            row |= {key: cell(settings, key) for key in keys}
            row |= {"status": sample.status, "score": sample.scores.get(share, math.nan)}
            row["steps"] = share and steps_at(sample.trials[0].config, share)
            runs = " ".join(trial.name for trial in sample.trials)
            rows.append(row | {"error": sample.error, "winner": sample is best, "runs": runs})
    return rows


def _winners(file: StudyFile, searches: list[Search]) -> dict[str, Any]:
    """A study that needs no other file."""
    variants: dict[str, Any] = {}
    for search in searches:
        if (best := search.best()) is None:
            error = next(sample.error for sample in search.samples if sample.error)
            raise UsageError(f"no sample of {search.name} finished; see {store.SAMPLES}. {error}")
        changes = file.changes(search.variant, search.task, tune=best.settings)
        if file.variants[search.variant].match_params is not None:
            changes[WIDTH] = best.trials[0].config.core.embed_dim
        if search.task is None:
            variants[search.variant] = changes
        else:
            variants.setdefault(search.variant, {"tasks": {}})["tasks"][search.task] = changes
    return {"seeds": file.seeds, "base": file.base, "tasks": file.tasks, "variants": variants}
