"""The files of a study's folder.

sweep.defaults.json     the defaults and presets that the folder began with
sweep.json              the trials of the study that was last swept here
results.csv             a row for each of them
trials/NAME/            a run folder
trials/NAME/trial.json  how that run ended, once it has
trials/NAME/code.json   hashes of the user's own code and of init_from, as the run found them

Tuning sweeps its winners there, and adds:

winners.json            the study of the winners
tuning.csv              a row for each sample
search/draws.json       what was drawn so far
search/trials/          the samples' runs
"""

import json
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import ConfigDict, Field

from gtrxl.errors import UsageError
from gtrxl.formats import studies
from gtrxl.storage.files import write_file
from gtrxl.storage.folder import CONFIG, read_metrics
from gtrxl.storage.metrics import Metrics, final_return
from gtrxl.study.curves import last_step, steps_at, steps_per_second
from gtrxl.study.defaults import Defaults
from gtrxl.study.identity import digest, require_same, stored_digest
from gtrxl.study.schema import adapter
from gtrxl.study.spec import Study, Trial, cell
from gtrxl.study.tables import Record

MANIFEST, RESULTS, LOCK, TRIALS = "sweep.json", "results.csv", ".sweep.lock", "trials"
DEFAULTS, ENDING, CODE = "sweep.defaults.json", "trial.json", "code.json"
SEARCH, DRAWS, SAMPLES, WINNERS = "search", "draws.json", "tuning.csv", "winners.json"

_NUMBERS = ("final_return", "num_params", "steps", "seconds", "steps_per_second")

_SAME_EVALUATION = ("eval.every", "eval.num_episodes", "eval.metric", "eval.minimize")

T = TypeVar("T")


class Damaged(UsageError):
    """A file is not a record that a sweep wrote."""


@dataclass(frozen=True)
class Entry:
    """A trial, as the folder remembers it."""

    name: Annotated[str, Field(pattern=r"^[^/\\]+$")]  # of its folder, and no path to elsewhere
    variant: str
    seed: int
    sample: int | None
    settings: dict[str, Any]
    env: str
    task: str | None = None
    evaluation: str = ""  # what else its `eval/` metrics depend on

    __pydantic_config__ = ConfigDict(extra="forbid")  # a damaged key must not become a default

    @classmethod
    def of(cls, trial: Trial, parts: Mapping[str, str] = {}) -> Self:
        """`parts` has what to call the user's own parts, where the config does not say."""
        env = trial.config.env
        words = [f"{key}={value!r}" for key, value in sorted(env.kwargs.items())]
        if env.episodes_per_task > 1:
            words.append(f"episodes_per_task={env.episodes_per_task}")
        words += [
            f"{key.removeprefix('env.')}={value!r}"
            for key, value in sorted({**trial.config.changed(), **parts}.items())
            if key.startswith("env.mix.")
        ]
        if env.curriculum.argument:
            words.append(f"{env.curriculum.argument} through {list(env.curriculum.values)}")
        if dataset := parts.get("episodes") or trial.config.imitation.dataset:
            words.append(f"imitating {dataset}")
        name = parts.get("env") or parts.get("env.id") or env.name or "own environment"
        label = f"{name} ({', '.join(words)})" if words else name
        evaluation = ", ".join(
            f"{key}={value!r}"
            for key, value in sorted({**trial.config.changed(), **parts}.items())
            if key.startswith("eval.") and key not in _SAME_EVALUATION
        )
        same = trial.name, trial.variant, trial.seed, trial.sample, trial.settings
        return cls(*same, label, trial.task, evaluation)


@dataclass(frozen=True)
class Manifest:
    grid_keys: list[str]
    random_keys: list[str]
    trials: Annotated[list[Entry], Field(min_length=1)]

    @classmethod
    def of(cls, study: Study) -> Self:
        entries = [Entry.of(trial) for trial in study.trials]
        return cls(list(study.grid_keys), list(study.random_keys), entries)

    @property
    def columns(self) -> list[str]:
        """Those that tell the trials apart."""
        task, sample = self.trials[0].task is not None, bool(self.random_keys)
        first = ["task"] * task + ["variant", "seed"] + ["sample"] * sample
        return [*first, *self.grid_keys, *self.random_keys]

    def row(self, entry: Entry, ending: "Ending") -> Record:
        """A trial's row of results.csv."""
        known = {key: cell(entry.settings, key) for key in entry.settings} | vars(entry)
        row = {key: known.get(key) for key in self.columns} | {"env": entry.env} | asdict(ending)
        return row | {key: math.nan for key in _NUMBERS if row[key] is None} | {"run": entry.name}


@dataclass(frozen=True)
class Ending:
    """How a trial ended."""

    status: Literal["pending", "done", "failed"] = "pending"
    diverged: bool = False
    final_return: float | None = None
    num_params: int | None = None
    steps: int | None = None
    seconds: float | None = None
    steps_per_second: float | None = None
    error: str | None = None

    @classmethod
    def done(cls, metrics: Metrics, num_params: int | None) -> Self:
        numbers = final_return(metrics), metrics["time/elapsed"][-1], steps_per_second(metrics)
        score, seconds, speed = (float(x) if math.isfinite(x) else None for x in numbers)
        return cls("done", False, score, num_params, last_step(metrics), seconds, speed)

    @property
    def settled(self) -> bool:
        """Divergence is a result: trying again until it passes would hide how often it happens."""
        return self.status == "done" or self.diverged


@dataclass(frozen=True)
class Code:
    hashes: dict[str, str]


@dataclass(frozen=True)
class Draws:
    searches: dict[str, studies.Draws]  # what Optuna chose, by a hash of the search
    unclaimed: list[studies.Draws] = field(default_factory=list)


def run_dir(out: Path, name: str) -> Path:
    return out / TRIALS / name


class Index:
    """The runs in a folder by their configs, each of which is read once."""

    def __init__(self, out: Path) -> None:
        self.out, self._folders = out, defaultdict[str | None, list[Path]](list)
        for file in sorted((out / TRIALS).glob(f"*/{CONFIG}")):
            self._folders[stored_digest(file.parent)].append(file.parent)

    def has(self, trial: Trial) -> bool:
        return bool(self._folders[digest(trial.config)])

    def locate(self, trial: Trial) -> Trial:
        """The trial, named after the folder that holds it or will."""
        if not (found := self._folders[digest(trial.config)]):
            stem = trial.name.rpartition("-")[0]
            unreadable = [f for f in self._folders[None] if f.name.startswith(f"{stem}-")]
            for folder in (*unreadable, run_dir(self.out, trial.name)):
                require_same(folder, trial.config)
            found.append(run_dir(self.out, trial.name))
        best = max(found, key=lambda f: (read_ending(f).settled, f.name == trial.name))
        return replace(trial, name=best.name)


def read_defaults(out: Path) -> Defaults:
    """Those of a new folder are today's."""
    if stored := _read_or(out / DEFAULTS, Defaults):
        return stored
    implied = studies.implied_defaults(out)
    return Defaults(**implied) if implied else Defaults.today()


def read_manifest(out: Path) -> Manifest:
    advice = "Sweep the study into this folder again, which keeps its finished trials"
    if not (out / MANIFEST).is_file():
        hint = f". {advice}" if (out / TRIALS).is_dir() else ""
        raise UsageError(f"{out} is not a sweep's folder: it has no {MANIFEST}{hint}")
    try:
        return _read(out / MANIFEST, Manifest)
    except Damaged as error:
        raise Damaged(f"{error}. {advice}") from None


def require_ours(out: Path) -> None:
    """Refuse to overwrite what no sweep wrote."""
    if (out / TRIALS).is_dir():
        return
    if (out / MANIFEST).exists():
        try:
            _read(out / MANIFEST, Manifest)
        except Damaged as error:
            raise UsageError(f"{error}, or no sweep wrote it: choose another folder") from None
    elif (out / RESULTS).exists():
        raise UsageError(f"{out} has a {RESULTS} that no sweep wrote: choose another folder")


def set_aside_if_damaged(manifest: Path) -> None:
    if manifest.exists() and not _read_or(manifest, Manifest):
        manifest.replace(f"{manifest}.damaged")


def read_ending(folder: Path) -> Ending:
    """Without its record a trial is pending, and the next sweep makes it again from the run."""
    return _read_or(folder / ENDING, Ending) or Ending()


def unsettled(trials: Iterable[Trial], out: Path) -> list[Trial]:
    """Those that are still to train, one for each run."""

    def is_settled(trial: Trial) -> bool:
        ending = read_ending(run_dir(out, trial.name))
        return ending.settled and ending.steps in (None, steps_at(trial.config, 1))

    return [trial for trial in {t.name: t for t in trials}.values() if not is_settled(trial)]


def read_trial(folder: Path) -> Metrics:
    return read_metrics(folder) if (folder / CONFIG).is_file() else {}


def read_hashes(folder: Path) -> dict[str, str]:
    return (_read_or(folder / CODE, Code) or Code({})).hashes


def read_draws(out: Path) -> Draws:
    return _read_or(out / DRAWS, Draws) or Draws({})


def write_record(path: Path, record: Defaults | Manifest | Ending | Code | Draws) -> None:
    write_file(path, json.dumps({"format": studies.VERSION, **asdict(record)}, indent=1) + "\n")


def _read_or(path: Path, kind: type[T]) -> T | None:
    try:
        return _read(path, kind) if path.exists() else None
    except Damaged as error:
        warnings.warn(f"{error}. It will be written again", stacklevel=3)
        return None


def _read(path: Path, kind: type[T]) -> T:
    try:
        data = dict(json.loads(path.read_bytes()))
        if (version := int(data.pop("format"))) <= studies.VERSION:
            data = studies.upgraded_record(version, data)
            if asdict(record := adapter(kind).validate_python(data)).keys() == data.keys():
                return record
    except (OSError, ValueError, LookupError, TypeError):
        version = studies.VERSION
    if version > studies.VERSION:
        raise UsageError(
            f"{path} has format {version}, and this gtrxl reads up to {studies.VERSION}: upgrade it"
        )
    raise Damaged(f"{path} is damaged")
