"""`tune`: search for each variant's best hyperparameters, then sweep the winners on fresh seeds.

Samples are drawn and judged in rounds, from scores that are read off the run folders. So the
result does not depend on the workers, and a second call retraces the first without training.
"""

import math
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gtrxl.errors import UsageError
from gtrxl.formats.studies import claim_draws
from gtrxl.storage.files import PathLike, claim, write_file
from gtrxl.study import runner, scheduling, store
from gtrxl.study.curves import steps_at
from gtrxl.study.files import Source, StudyFile
from gtrxl.study.identity import to_json
from gtrxl.study.results import Results, load_results
from gtrxl.study.search import Sample, Search
from gtrxl.study.sources import Sources
from gtrxl.study.spec import Planner, Trial, cell
from gtrxl.study.tables import Record, Table, to_csv
from gtrxl.study.widths import WIDTH


@dataclass(repr=False)
class Tuning(Results):
    """The results of the winners on their fresh seeds, and of the search that found them."""

    samples: list[Record]
    """tuning.csv: a row for each sample."""

    @property
    def winners(self) -> list[Record]:
        """The row of each variant's best sample, on each task."""
        return [row for row in self.samples if row["winner"]]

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
    folder = Path(out).expanduser().absolute()
    planner = Planner(Source.of(study, store.read_defaults(folder)))
    file, searches = planner.file, plan_searches(planner)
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
    has_stages = any(trial.config.env.curriculum.values for trial in probes)
    if has_stages and not options.metric.startswith("eval/"):
        raise UsageError(
            f"under env.curriculum, runs end on different tasks, so {options.metric} cannot rank "
            'them: set eval.every, and tune.metric = "eval/episodic_return"'
        )
    opened = scheduling.open_executor(workers, executor, scheduler, at_once * len(searches))
    with runner.working_in(folder, file.defaults, opened, probes) as pool:
        total = budget * len(searches) * len(options.seeds)
        with claim(index.out / store.LOCK), scheduling.progress_bar(total, 0, progress) as bar:
            for first in range(0, budget, options.parallel):
                count = min(options.parallel, budget - first)
                samples = [s.ask(draws.searches[s.key]) for s in searches for _ in range(count)]
                for sample in samples:
                    sample.trials = [index.locate(trial) for trial in sample.trials]
                store.write_record(index.out / store.DRAWS, draws)
                _train(samples, index.out, sources, pool, bar)
                bar.n = total * (first + count) // budget  # with those that needed no training
                logged = (key for s in searches for sample in s.samples for key in sample.logged)
                options.require_among(dict.fromkeys(logged))
                write_file(folder / store.SAMPLES, to_csv(_rows(searches)))
        write_file(folder / store.WINNERS, to_json(table := _winners(file, searches), indent=2))
        winners = Planner(replace(file.source, table=table)).study()
        runner.train_missing(*runner.find_missing(winners, folder), folder, sources, pool, progress)
    return Tuning(**vars(load_results(folder)), samples=_rows(searches))


def plan_searches(planner: Planner) -> list[Search]:
    return [Search(planner, variant, task) for variant, task in planner.file.pairs()]


def _train(samples: list[Sample], out: Path, sources: Sources, pool: Executor, bar: tqdm) -> None:
    """A run stops where it falls behind, and goes on after all if its sample's mean did not."""

    def lacking(retry: bool = False) -> list[Trial]:
        for sample in samples:
            if sample.status == "pending":
                _judge(sample, out, retry)
        return store.unsettled((t for s in samples if s.status == "pending" for t in s.trials), out)

    todo = lacking(retry=True)
    sources.track([trial for sample in samples for trial in sample.trials], todo, out)
    scheduling.run(pool, todo, out, bar, {t.name: s.pruning for s in samples for t in s.trials})
    scheduling.run(pool, lacking(), out, bar)
    lacking()


def _judge(sample: Sample, out: Path, retry: bool) -> None:
    """End the sample if its folders say how it went. With `retry`, a crash does not end it."""
    folders = [store.run_dir(out, trial.name) for trial in sample.trials]
    runs, endings = list(map(store.read_trial, folders)), list(map(store.read_ending, folders))
    sample.logged = [key for run in runs for key in run]
    sample.scores = sample.pruning.scores(sample.trials[0].config, runs)
    failures = [ending for ending in endings if ending.diverged or (ending.error and not retry)]
    if sample.pruning.is_behind(sample.scores):
        sample.status = "pruned"
    elif 1 in sample.scores and math.isnan(sample.scores[1]):
        sample.status = "failed"
        sample.error = f"there is no {sample.pruning.measure.noun} in the steps that count"
    elif 1 in sample.scores:
        sample.status = "done"
    elif failures:
        sample.status = "diverged" if failures[0].diverged else "failed"
        sample.error = failures[0].error
    elif all(ending.settled for ending in endings):
        sample.status = "failed"
        sample.error = "the metrics of its runs end early: delete their folders"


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
