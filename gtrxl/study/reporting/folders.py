"""Plain run folders, read as if a sweep had trained them."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import pandas as pd

from gtrxl.config.files import flatten
from gtrxl.errors import UsageError
from gtrxl.storage import checkpoint, history
from gtrxl.storage.folder import CHECKPOINTS, CONFIG, read_rows
from gtrxl.storage.metrics import Metrics, as_arrays
from gtrxl.study import store
from gtrxl.study.curves import last_step
from gtrxl.study.identity import BOOKKEEPING, digest, hash_of, stored_config
from gtrxl.study.results import Results
from gtrxl.study.spec import Trial

Paths = str | PathLike[str] | Iterable[str | PathLike[str]]
Folders = Paths | Mapping[str, Paths]


def open_results(folders: Folders | Results) -> Results:
    if isinstance(folders, Results):
        return Results(folders.dir)
    with TemporaryDirectory() as scratch:
        if isinstance(folders, Mapping):
            named = {str(name): _paths(paths, scratch) for name, paths in folders.items()}
        else:
            named = {"runs": (paths := _paths(folders, scratch))}
            if len(paths) == 1 and _is_sweep(paths[0]):
                return Results(paths[0])
        results = RunFolders({name: _runs(paths) for name, paths in named.items()})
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
        stretches = list(history.stretches(self.history, updates))
        last = stretches[0][0] if stretches else checkpoint.latest_manifest(folder / CHECKPOINTS)
        code, labels = last.get("own_code", {}), dict(last.get("own_parts") or {})
        self.parts = {part: (labels[part] or f"own {part}", code.get(part)) for part in labels}
        """The name and the hash of each part that was passed in code."""
        earlier: dict[str, int] = {}
        for entry, made in stretches[1:]:
            theirs = entry.get("own_code", code)
            if not history.same_task(entry, last) or (code and theirs != code):
                name = entry.get("own_parts", {}).get("env") or entry["env"]["id"]
                earlier.setdefault(f"{name} #{hash_of([entry['env'], theirs])[:6]}", made[-1])
        self.earlier = "; ".join(f"{name} until update {n}" for name, n in earlier.items())

    def is_copy_of(self, other: "PlainRun") -> bool:
        same_start = self.times == other.times[: len(self.times)]  # no two runs take the same time
        return bool(self.times) and same_start and digest(self.config) == digest(other.config)

    def describe(self, ambiguous: set[str]) -> None:
        """Set `env` and `settings`, in which an ambiguous name of a part gets its hash."""
        parts = {
            part: f"{name} #{code[:6]}" if code and name in ambiguous else name
            for part, (name, code) in self.parts.items()
        }
        self.own_env = parts.pop("env", None)
        self.env = store.env_label(self.config, self.own_env)
        skipped = ("seed", "env.id", "env.kwargs", *BOOKKEEPING, *self.config.ignored())
        after = {"after": self.earlier} if self.earlier else {}
        settings = flatten(self.config.to_dict()) | parts | after
        self.settings = {
            key: value
            for key, value in settings.items()
            if value != {} and key not in skipped and not key.startswith("env.kwargs.")
        }

    def ending(self) -> store.Ending:
        config = self.config
        if last_step(self.metrics) < config.num_updates * config.batch_size:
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


class RunFolders(Results):
    """Runs by variant. The settings in which a variant's runs differ stand in for a grid."""

    def __init__(self, variants: Mapping[str, list[Path]]) -> None:
        if not (variants and all(variants.values())):
            raise UsageError("there are no run folders to report")
        self._runs = {str(f): PlainRun(f) for folders in variants.values() for f in folders}
        parts = {part for run in self._runs.values() for part in run.parts.values()}
        versions = Counter(name for name, _ in parts)
        for run in self._runs.values():
            run.describe({name for name in versions if versions[name] > 1})
        entries, keys = [], dict[str, None]()
        for variant, folders in variants.items():
            runs = _each_once([self._runs[str(folder)] for folder in folders])
            keys |= dict.fromkeys(varied := _varied(runs))
            for run in runs:
                settings = {key: value for key, value in run.settings.items() if key in varied}
                trial = Trial(variant, run.config.seed, None, settings, run.config, str(run.folder))
                entries.append(store.Entry.of(trial, run.own_env))
        self.dir = Path(entries[0].name).parent / "report"
        self._manifest = store.Manifest(list(keys), [], entries)
        self.rows = [self._row(entry, self._runs[entry.name].ending()) for entry in entries]

    def _metrics(self, name: str) -> Metrics:
        return self._runs[name].metrics


def _each_once(runs: list[PlainRun]) -> list[PlainRun]:
    """Of a run's copies, and of runs with the same settings and seed, the one that got furthest."""
    kept: dict[str, PlainRun] = {}
    for run in sorted(runs, key=lambda run: (-len(run.times), -len(run.history))):
        if not any(map(run.is_copy_of, kept.values())):
            first = kept.setdefault(hash_of([run.config.seed, run.env, run.settings]), run)
            if first is not run:
                warnings.warn(
                    f"{run.folder} is left out, since {first.folder} has the same settings and "
                    "seed. If their code differs, pass a dict of folders by name",
                    stacklevel=2,
                )
    return [run for run in runs if run in kept.values()]


def _varied(runs: list[PlainRun]) -> list[str]:
    """The keys that differ among the runs of one environment which read them."""
    table = pd.DataFrame([{key: repr(x) for key, x in run.settings.items()} for run in runs])
    table, envs = table.fillna("unset"), pd.Series([run.env for run in runs])
    for row, run in enumerate(runs):
        table.loc[row, run.config.ignored()] = None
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
