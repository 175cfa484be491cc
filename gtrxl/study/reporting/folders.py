"""Plain run folders, read as if a sweep had trained them."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import pandas as pd

from gtrxl.errors import UsageError
from gtrxl.storage import checkpoint, history
from gtrxl.storage.folder import CHECKPOINTS, CONFIG, read_rows
from gtrxl.storage.metrics import as_arrays
from gtrxl.study import store
from gtrxl.study.curves import last_step, steps_at
from gtrxl.study.identity import BOOKKEEPING, hash_of, stored_config
from gtrxl.study.results import Results, load_results
from gtrxl.study.spec import Trial

Paths = str | PathLike[str] | Iterable[str | PathLike[str]]
Folders = Paths | Mapping[str, Paths]


def open_results(folders: Folders | Results) -> Results:
    if isinstance(folders, Results):
        return load_results(folders.dir)
    with TemporaryDirectory() as scratch:  # for runs that have no folder
        if isinstance(folders, Mapping):
            named = {str(name): _paths(paths, scratch) for name, paths in folders.items()}
        else:
            named = {"runs": (paths := _paths(folders, scratch))}
            if len(paths) == 1 and _is_sweep(paths[0]):
                return load_results(paths[0])
        results = _as_results({name: _runs(paths) for name, paths in named.items()})
        if results.dir.is_relative_to(Path(scratch).resolve()):
            results.dir = Path("report").absolute()
        return results


class PlainRun:
    """All that a folder says of what it trained. Its metrics are those of its last task."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.config = folder, (config := stored_config(folder))
        rows, self.history = read_rows(folder), history.read_history(folder)
        self.times = [row["time/elapsed"] for row in rows]
        self.metrics = as_arrays(history.on_last_task(rows, self.history, config.batch_size))
        updates = max(last_step(self.metrics) // config.batch_size, 1)
        stretches = list(history.stretches(self.history, updates))  # latest first
        last = stretches[0][0] if stretches else checkpoint.latest_manifest(folder / CHECKPOINTS)

        names = config.imports() | ({"init_from": config.init_from} if config.init_from else {})
        unnamed = {"init_from": "an agent", "episodes": config.imitation.dataset or "episodes"}
        hashed = unnamed | config.env_ids()  # an id has a hash if the user registered it
        names = {key: x for key, x in hashed.items() if key in last.get("own_code", {})} | names
        names |= {key: name or f"own {key}" for key, name in (last.get("own_parts") or {}).items()}
        self.names = {key: name for key, name in names.items() if not key.startswith("loggers")}
        """What each of the user's own parts is called, and the run that gave the first weights."""
        self.hashes: dict[str, str] = {}
        """Of their code, or of those weights, as last recorded."""
        earlier: dict[str, int] = {}
        for entry, made in stretches:
            theirs = {k: x for k, x in entry.get("own_code", {}).items() if k in self.names}
            self.hashes = theirs | self.hashes
            comparable = entry.get("python") == last.get("python")  # the hashes are of bytecode
            edited = comparable and not theirs.items() <= self.hashes.items()
            if edited or not history.same_task(entry, last):
                name = entry.get("own_parts", {}).get("env") or entry["env"]["id"]
                earlier.setdefault(f"{name} #{hash_of([entry['env'], theirs])[:6]}", made[-1])
        self.earlier = "; ".join(f"{name} until update {n}" for name, n in earlier.items())
        """The other tasks, or the other code, that it was trained on before it was resumed."""

    def entry(self, variant: str, ambiguous: set[str]) -> store.Entry:
        """As a trial with all the settings of its method. An ambiguous name gets its hash."""
        config, parts = self.config, dict(self.names)
        for key, code in self.hashes.items():
            if parts[key] in ambiguous:
                parts[key] += f" #{code[:6]}"
        skipped = ("seed", "env", "env.id", *BOOKKEEPING, *config.ignored())
        settings = {
            key: value
            for key, value in (config.flat() | parts).items()
            if value != {} and key not in skipped and not key.startswith(("env.kwargs", "env.mix"))
        }
        if self.earlier:
            settings["after"] = self.earlier
        trial = Trial(variant, config.seed, None, settings, config, str(self.folder))
        return store.Entry.of(trial, parts)

    def ending(self) -> store.Ending:
        if last_step(self.metrics) < steps_at(self.config, 1):
            if self.history and self.history[-1].get("diverged"):
                return store.Ending("failed", diverged=True, error="an update went non-finite")
            recorded = store.read_ending(self.folder)  # if it is a trial of some sweep
            return recorded if recorded.status == "failed" else store.Ending()
        try:
            saved = checkpoint.read_latest(self.folder / CHECKPOINTS)
        except UsageError as error:  # the metrics are of use without it
            warnings.warn(str(error), stacklevel=2)
            saved = None
        arrays = saved.arrays if saved else {}
        sizes = [x.size for key, x in arrays.items() if key.startswith("learner/variables/params/")]
        return store.Ending.done(self.metrics, sum(sizes) or None)


def _as_results(variants: Mapping[str, list[Path]]) -> Results:
    """The settings in which a variant's runs differ stand in for a grid."""
    if not (variants and all(variants.values())):
        raise UsageError("there are no run folders to report")
    runs = {str(f): PlainRun(f) for folders in variants.values() for f in folders}
    versions = {(x, run.hashes.get(key)) for run in runs.values() for key, x in run.names.items()}
    ambiguous = {name for name, count in Counter(x for x, _ in versions).items() if count > 1}
    entries, keys = [], dict[str, None]()
    for variant, folders in variants.items():
        ours = _each_once([runs[str(f)].entry(variant, ambiguous) for f in folders], runs)
        keys |= dict.fromkeys(varied := _varied(ours, runs))
        entries += [
            replace(entry, settings={k: x for k, x in entry.settings.items() if k in varied})
            for entry in ours
        ]
    manifest = store.Manifest(list(keys), [], entries)
    rows = [manifest.row(entry, runs[entry.name].ending()) for entry in entries]
    out = Path(entries[0].name).parent / "report"
    return Results(out, rows, manifest, {name: run.metrics for name, run in runs.items()})


def _each_once(entries: list[store.Entry], runs: Mapping[str, PlainRun]) -> list[store.Entry]:
    """Of runs with the same settings and seed, the one that got furthest."""
    kept: dict[str, PlainRun] = {}
    for entry in sorted(entries, key=lambda entry: -len(runs[entry.name].times)):
        run = runs[entry.name]
        first = kept.setdefault(hash_of([entry.seed, entry.env, entry.settings]), run)
        if run.times != first.times[: len(run.times)]:  # only a copy takes the very same times
            warnings.warn(
                f"{run.folder} is left out, since {first.folder} has the same settings and "
                "seed. If their code differs, pass a dict of folders by name",
                stacklevel=2,
            )
    return [entry for entry in entries if runs[entry.name] in kept.values()]


def _varied(entries: list[store.Entry], runs: Mapping[str, PlainRun]) -> list[str]:
    """The keys that differ among the runs of one environment which read them."""
    table = pd.DataFrame([{key: repr(x) for key, x in entry.settings.items()} for entry in entries])
    table, envs = table.fillna("unset"), pd.Series([entry.env for entry in entries])
    for row, entry in enumerate(entries):
        table.loc[row, runs[entry.name].config.ignored()] = None
    return list(table.columns[table.groupby(envs).nunique().max() > 1])


def _paths(folders: Any, scratch: str) -> list[Path]:
    is_one = isinstance(folders, str) or not isinstance(folders, Iterable)
    listed: Iterable[Any] = [folders] if is_one else folders
    paths = []
    for folder in listed:
        if getattr(folder, "run_dir", "") is None:  # a run that has no folder
            folder = folder.save(Path(mkdtemp(dir=scratch), "unsaved"))
        if not isinstance(folder, str | PathLike):
            raise UsageError(f"expected a run or the path of a folder, but got {folder!r:.80}")
        paths.append(Path(folder).expanduser().resolve())
    return paths


def _is_sweep(path: Path) -> bool:
    return (path / store.MANIFEST).exists() or (path / store.TRIALS).is_dir()


def _runs(paths: list[Path]) -> list[Path]:
    runs = []
    for path in paths:
        if _is_sweep(path):
            raise UsageError(f"{path} is a sweep's folder: report it alone")
        found = [path / CONFIG] if (path / CONFIG).is_file() else sorted(path.glob(f"*/{CONFIG}"))
        if not found:
            raise UsageError(f"{path} is not a sweep's folder, a run folder or a folder of runs")
        runs += [file.parent.resolve() for file in found]
    return list(dict.fromkeys(runs))
