"""A study file: its sections, the files that it includes, and how its settings are layered."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gtrxl.config.files import check_extent, flatten, merge, read_file
from gtrxl.config.presets import expand
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.files import PathLike
from gtrxl.study.widths import WIDTH, Widths

MAX_TRIALS = 10_000
TOO_MANY = f"the study has more than the limit of {MAX_TRIALS:,} trials: split it, or thin it"
SECTIONS = ("include", "seeds", "base", "tasks", "grid", "variants", "random", "tune")

Settings = dict[str, Any]  # by dotted key
Chain = tuple[Path, ...]  # the files being read, each included by the one before


@dataclass(frozen=True)
class Variant:
    included: Settings = field(default_factory=dict)
    settings: Settings = field(default_factory=dict)
    tasks: dict[str, Settings] = field(default_factory=dict)  # if any, it runs on these alone
    tune: Settings = field(default_factory=dict)
    match_params: str | None = None  # the variant whose parameter count sets its width


@dataclass(frozen=True)
class StudyFile:
    """The sections, checked and with nothing left to include."""

    seeds: list[int]
    base: Settings
    tasks: dict[str, Settings]
    variants: dict[str, Variant]
    grid: dict[str, list[Any]]
    random: Settings
    tune: Settings
    widths: Widths = field(default_factory=Widths)

    @classmethod
    def read(cls, study: Mapping[str, Any] | PathLike) -> Self:
        if isinstance(study, str | os.PathLike):
            found = _sections(read_file(path := Path(study).expanduser()), (path,))
        else:
            found = _sections(study, ())
        base, tasks, variants = found["base"], found["tasks"], found["variants"]
        if "seed" in base and "seeds" in found:
            raise UsageError("base.seed and seeds are both set: keep only seeds")
        for name, variant in variants.items():
            for task in variant.tasks.keys() - tasks.keys():
                known = ", ".join(map(repr, tasks)) or "no tasks"
                raise UsageError(f"variant {name} names the task {task!r}; the study has {known}")
            others = [other for other in variants if variants[other].match_params is None]
            if variant.match_params not in (None, *others):
                raise UsageError(
                    f"match_params of variant {name} is {variant.match_params!r}: expected a "
                    f"variant with a width of its own ({', '.join(others) or 'there is none'})"
                )
        for name in (name for name in tasks if "seed" in tasks[name]):
            raise UsageError(f"seed is set by both seeds and task {name}")
        grid, random, tune = (
            flatten(_table(name, found.get(name))) for name in ("grid", "random", "tune")
        )
        return cls(
            as_seeds("seeds", found.get("seeds", [base.pop("seed", 0)])),
            base,
            tasks,
            variants or {"base": Variant()},
            {key: _list(f"grid.{key}", values) for key, values in grid.items()},
            random,
            tune,
        )

    def pairs(self) -> Iterator[tuple[str, str | None]]:
        """Each variant with each task that it runs on; with None if the study has no tasks."""
        for name, variant in self.variants.items():
            yield from ((name, task or None) for task in variant.tasks or self.tasks or [""])

    def changes(self, variant: str, task: str | None, **values: Settings) -> Settings:
        """What a variant and the `values` of each section lay over the base and the task."""
        own = self.variants[variant]
        merged, owners = {}, {"seed": "seeds"}
        sections = {f"variant {variant}": lay(own.settings, own.tasks.get(task or "", {}))}
        for section, settings in (sections | values).items():
            for key, value in flatten(settings).items():
                if key in owners:
                    raise UsageError(f"{key} is set by both {owners[key]} and {section}")
                merged[key], owners[key] = value, section
        return lay(own.included, merged)

    def config(self, task: str | None, changes: Settings) -> Config:
        settings = lay(lay(self.base, self.tasks.get(task or "", {})), changes)
        config = Config.from_dict(settings).effective()
        if config.env.id is None:
            raise UsageError("env.id is not set")
        return config


def lay(lower: Settings, upper: Settings) -> Settings:
    """A preset above takes the place of one below, and overrides the keys below too."""
    preset = expand({"preset": upper.get("preset")})
    kept = [key for key in lower if not any(f"{k}.".startswith(f"{key}.") for k in preset)]
    return merge({key: lower[key] for key in kept}, upper)


def as_seeds(name: str, value: Any) -> list[int]:
    seeds = [Config.from_dict({"seed": seed}).seed for seed in _list(name, value)]
    [(seed, times)] = Counter(seeds).most_common(1)
    if times > 1:
        raise UsageError(f"{name} lists {seed} twice, which would count one run as two")
    return seeds


def _sections(study: Mapping[str, Any], chain: Chain) -> dict[str, Any]:
    """Over those of the file that it includes, which is a study or else a config."""
    check_extent(study)
    own: dict[str, Any] = {}
    for key, value in _table("a study", study).items():
        if (name := _word(key)) not in SECTIONS:
            raise UsageError(
                f"a study has no {key!r}. It holds {', '.join(SECTIONS)}; "
                "the settings of a run go under base"
            )
        if name in own:
            raise UsageError(f"{name} is set twice")
        own[name] = value

    below: dict[str, Any] = {"base": {}, "tasks": {}, "variants": {}}
    if "include" in own:
        table, longer = _open(own["include"], chain)
        if any(_word(key) in SECTIONS[1:] for key in table):
            below = _sections(table, longer)
        else:
            below["base"] = _config(own["include"], chain)
    tasks = {name: lay(*_layers(t, chain)) for name, t in _named("tasks", own.get("tasks"))}
    variants = {
        name: _variant(name, t, chain) for name, t in _named("variants", own.get("variants"))
    }
    return (below | own) | {
        "base": lay(below["base"], lay(*_layers(_table("base", own.get("base")), chain))),
        "tasks": below["tasks"] | tasks,
        "variants": below["variants"] | variants,
    }


def _variant(name: str, table: Mapping[str, Any], chain: Chain) -> Variant:
    tasks = {}
    for listed in (value for key, value in table.items() if _word(key) == "tasks"):
        where = f"variants.{name}.tasks"
        if not (isinstance(listed, Mapping) and listed):
            listed = dict.fromkeys(map(str, _list(where, listed)))
        tasks = {task: lay(*_layers(t, chain)) for task, t in _named(where, listed)}
    included, own = _layers({k: v for k, v in table.items() if _word(k) != "tasks"}, chain)
    tune = {key.removeprefix("tune."): own.pop(key) for key in list(own) if key.startswith("tune.")}
    if (match := own.pop("match_params", None)) is not None:
        if any(WIDTH in settings for settings in (own, *tasks.values())):
            raise UsageError(f"variant {name} sets both {WIDTH} and match_params, which chooses it")
        match = str(match)
    return Variant(included, own, tasks, tune, match)


def _layers(table: Mapping[str, Any], chain: Chain) -> tuple[Settings, Settings]:
    """The settings that a table includes, and its own."""
    own = flatten(table)
    return _config(own.pop("include"), chain) if "include" in own else {}, own


def _config(name: Any, chain: Chain) -> Settings:
    """Without its seed, so that a run's config.json can be included."""
    settings = lay(*_layers(*_open(name, chain)))
    return {key: value for key, value in settings.items() if key != "seed"}


def _open(name: Any, chain: Chain) -> tuple[dict[str, Any], Chain]:
    if not isinstance(name, str | os.PathLike):
        raise UsageError(f"include is {name!r}: expected the path of a file")
    path = (chain[-1].parent if chain else Path()) / Path(name).expanduser()
    table = read_file(path)
    if any(map(path.samefile, chain)):
        raise UsageError(f"{path} includes itself")
    return table, (*chain, path)


def _word(key: Any) -> str:
    return str(key).strip().lower()


def _table(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping | None):
        raise UsageError(f"{name} is {value!r}: expected a table")
    return value or {}


def _named(section: str, tables: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for name, table in _table(section, tables).items():
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= 80):
            raise UsageError(
                f"{section} has the name {name!r}: expected up to 80 printable characters, "
                "in quotes if they could be read as a number, true or false"
            )
        yield name, _table(f"{section}.{name}", table)


def _list(name: str, values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values  # from NumPy
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise UsageError(f"{name} is {values!r}: expected a list of one value or more")
    if values[MAX_TRIALS:]:
        raise UsageError(TOO_MANY)
    return list(values)
