"""A study, expanded into trials."""

import itertools
import json
import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.files import PathLike
from gtrxl.study.defaults import Defaults
from gtrxl.study.files import Source, StudyFile
from gtrxl.study.identity import BOOKKEEPING, digest
from gtrxl.study.schema import MAX_TRIALS, TOO_MANY, Settings
from gtrxl.study.tables import Table
from gtrxl.study.widths import WIDTH, Widths


@dataclass(frozen=True)
class Trial:
    """One run of a study."""

    variant: str
    seed: int
    sample: int | None
    """Which draw of the random search this is, if the study has one."""
    settings: dict[str, Any]
    """Its grid and random values, without those that its config ignores."""
    config: Config = field(repr=False)
    name: str
    """Of its run folder. It ends in a hash of the config, so a changed trial gets a new one.

    A trial that was first swept under another name stays in the folder that it has."""
    task: str | None = None

    @property
    def description(self) -> str:
        return describe(self.variant, self.task, self.settings)


@dataclass(frozen=True, repr=False)
class Study:
    """Variants, crossed with tasks, a grid, random samples and seeds."""

    trials: tuple[Trial, ...]
    grid_keys: tuple[str, ...]
    random_keys: tuple[str, ...]
    _source: Source | None = field(default=None, compare=False)

    @staticmethod
    def from_file(path: PathLike) -> "Study":
        """From a TOML, YAML or JSON file."""
        return plan(path, Defaults.today())

    @staticmethod
    def from_dict(study: Mapping[str, Any]) -> "Study":
        """From a mapping with the sections of a study file."""
        return plan(study, Defaults.today())

    def _table(self) -> Table:
        keys = [*self.grid_keys, *self.random_keys]
        rows = [
            vars(t) | {key: cell(t.settings, key) for key in keys} | {"run": t.name}
            for t in self.trials
        ]
        task = ["task"] * (self.trials[0].task is not None)
        return Table.of(rows, [*task, "variant", "seed", *keys, "run"])

    def __repr__(self) -> str:
        return f"Study of {len(self.trials)} trial(s)"

    def _repr_html_(self) -> str:
        return f"<p>{self!r}</p>{self._table().html(limit=40)}"


def plan(study: Study | Mapping[str, Any] | PathLike, defaults: Defaults) -> Study:
    """The trials that the study has under these defaults."""
    if not isinstance(study, Study):
        return Planner(Source.of(study, defaults)).study()
    if study._source and study._source.defaults != defaults:
        return Planner(replace(study._source, defaults=defaults)).study()
    return study


class Planner:
    """Makes the trials of a study file."""

    def __init__(self, source: Source) -> None:
        self.file, self._widths = StudyFile(source), Widths(source.defaults.version)

    def study(self) -> Study:
        file, search = self.file, self.file.random
        if file.tune or any(variant.tune for variant in file.variants.values()):
            warnings.warn("these trials are untuned: the tune tables are for `tune`", stacklevel=4)
        samples: Any = range(search.samples) if search else [None]
        axes = [list(file.pairs()), *file.grid.values(), samples]
        if math.prod(map(len, axes)) * len(file.seeds) > MAX_TRIALS:
            raise UsageError(TOO_MANY)
        trials = []
        for (variant, task), *values, sample in itertools.product(*axes):
            point = dict(zip(file.grid, values, strict=True))
            drawn = search.draw(sample) if search else {}
            trials += self.trials(variant, task, sample, file.seeds, grid=point, random=drawn)
        random_keys = tuple(search.ranges if search else ())
        return Study(_share_runs(trials), tuple(file.grid), random_keys, file.source)

    def trials(
        self, variant: str, task: str | None, sample: int | None, seeds: list[int], **values: Any
    ) -> list[Trial]:
        """One for each seed. `values` holds the settings that each section, as the grid, chose."""
        file = self.file
        chosen = {key: value for settings in values.values() for key, value in settings.items()}
        changes, other = file.changes(variant, task, **values), file.variants[variant].match_params
        try:
            config = file.config(task, changes)
            ignored = {*config.ignored(), *BOOKKEEPING}
            checked = {k: v for k, v in config.flat().items() if k not in ignored}
            if other is not None:
                if WIDTH in values.get("tune", {}):
                    raise UsageError(f"{WIDTH} cannot be tuned, since match_params chooses it")
                shared = {} if "tune" in values else chosen  # each variant is tuned on its own
                target = self._size(other, task, shared)
                config = self._widths.match(config, target)
                for key in ignored & shared.keys():  # it still counts if it changes the target
                    rest = {k: value for k, value in shared.items() if k != key}
                    if self._size(other, task, rest) != target:
                        ignored.remove(key)
        except UsageError as error:
            raise UsageError(f"{describe(variant, task, chosen)}: {error}") from None
        settings = {key: checked.get(key, v) for key, v in chosen.items() if key not in ignored}
        words = re.sub(r"[^a-z0-9]+", "-", f"{variant} {task or ''}".lower())
        slug = words[:32].strip("-") or "variant"
        configs = [config.model_copy(update={"seed": seed}) for seed in seeds]
        return [
            Trial(variant, c.seed, sample, settings, c, f"{slug}-seed{c.seed}-{digest(c)}", task)
            for c in configs
        ]

    def _size(self, variant: str, task: str | None, grid: Settings) -> int:
        changes = self.file.changes(variant, task, grid=grid)
        return self._widths.count(self.file.config(task, changes))


def cell(settings: Mapping[str, Any], key: str) -> Any:
    """A setting as a value that can be grouped by, or None if it does not apply."""
    if key not in settings:
        return None
    if isinstance(value := settings[key], list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "none" if value is None else value


def _share_runs(trials: list[Trial]) -> tuple[Trial, ...]:
    """Trials that would learn the same get one run, which writes to the loggers of all."""
    keys = [trial.name.rpartition("-")[2] for trial in trials]
    runs: dict[str, Trial] = {}
    for key, trial in zip(keys, trials, strict=True):
        first = runs.setdefault(key, trial).config
        loggers = tuple(dict.fromkeys(first.loggers + trial.config.loggers))
        runs[key] = replace(runs[key], config=first.model_copy(update={"loggers": loggers}))
    kept: dict[tuple[str, str | None, str], Trial] = {}
    for key, trial in zip(keys, trials, strict=True):
        shared = replace(trial, name=runs[key].name, config=runs[key].config)
        kept.setdefault((trial.variant, trial.task, key), shared)
    return tuple(kept.values())


def describe(variant: str, task: str | None, settings: Mapping[str, Any]) -> str:
    """How messages name a trial."""
    name = f"variant {variant}" + (f" on task {task}" if task else "")
    return ", ".join([name, *(f"{key}={value}" for key, value in settings.items())])
