"""A study file: its sections, the files that it includes, and how its settings are layered."""

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self, cast

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    ValidationInfo,
    model_validator,
)

from gtrxl.config.files import check_extent, flatten, read_file
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.files import PathLike
from gtrxl.study.curves import Measure
from gtrxl.study.defaults import Defaults
from gtrxl.study.schema import (
    Count,
    Model,
    Name,
    RandomSearch,
    Ranges,
    Seeds,
    Settings,
    Size,
    Values,
    dotted,
    validated,
)
from gtrxl.study.widths import WIDTH


@dataclass(frozen=True)
class Source:
    """A table that is being read, and the files that led to it, each included by the one before.

    The study `beneath` lies under all of them.
    """

    table: Mapping[str, Any]
    defaults: Defaults
    files: tuple[Path, ...] = ()
    beneath: Mapping[str, Any] | None = None

    @classmethod
    def of(cls, study: Mapping[str, Any] | PathLike, defaults: Defaults) -> "Source":
        if isinstance(study, str | os.PathLike):
            return cls({}, defaults).open(study)
        check_extent(study)
        return cls(copy.deepcopy(study), defaults)

    def open(self, name: Any) -> "Source":
        if not isinstance(name, str | os.PathLike):
            raise UsageError(f"include is {name!r}: expected the path of a file")
        path = (self.files[-1].parent if self.files else Path()) / Path(name).expanduser()
        table = read_file(path)
        if any(map(path.samefile, self.files)):
            raise UsageError(f"{path} includes itself")
        return replace(self, table=table, files=(*self.files, path.absolute()))

    def included(self, settings: Settings) -> Settings:
        """Remove `include` from `settings`, and return that file's config without its seed."""
        if "include" not in settings:
            return {}
        source = self.open(settings.pop("include"))
        config = source.layered(flatten(source.table))
        return {key: value for key, value in config.items() if key != "seed"}

    def layered(self, settings: Settings) -> Settings:
        """`settings`, laid over the config that they include."""
        return self.defaults.lay(self.included(settings), settings)


def _layered(settings: Settings, info: ValidationInfo) -> Settings:
    return cast(Source, info.context).layered(settings)


def _word(key: Any) -> str:
    return str(key).strip().lower()


Layered = Annotated[Settings, BeforeValidator(dotted), AfterValidator(_layered)]


class Variant(Model):
    included: Settings = Field(default={})
    settings: Settings = Field(default={})
    tasks: dict[Name, Layered] = Field(default={})  # if any, it runs on these alone
    tune: Ranges | None = None
    match_params: str | None = None  # the variant whose parameter count sets its width

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, table: Any, info: ValidationInfo) -> dict[str, Any]:
        tasks: Any = {}
        if isinstance(table, Mapping):  # the names of tasks keep their case
            tasks = next((value for key, value in table.items() if _word(key) == "tasks"), tasks)
            table = {key: value for key, value in table.items() if _word(key) != "tasks"}
        if isinstance(tasks, list | tuple):
            tasks = dict.fromkeys(map(str, tasks))
            if not tasks:
                raise ValueError("expected one value or more in tasks")
        own = dotted(table)
        tune = {key[len("tune.") :]: own.pop(key) for key in list(own) if key.startswith("tune.")}
        match = own.pop("match_params", None)
        return {
            "included": cast(Source, info.context).included(own),
            "settings": own,
            "tasks": tasks,
            "tune": tune or None,
            "match_params": None if match is None else str(match),
        }


class Tune(Ranges, Measure):
    """The `tune` section. It holds for every variant, so that each has the same budget."""

    samples: Size | None = None
    seeds: Seeds = Field(default=[1000])
    seed: Count = 0
    parallel: Size = 4
    prune: StrictBool | None = None


class Sections(Model):
    seeds: Seeds | None = None
    base: Layered = Field(default={})
    tasks: dict[Name, Layered] = Field(default={})
    variants: dict[Name, Variant] = Field(default={})
    grid: Annotated[dict[str, Values], BeforeValidator(dotted)] = Field(default={})
    random: RandomSearch | None = None
    tune: Tune | None = None

    @classmethod
    def read(cls, source: Source) -> Self:
        """The sections of a file, laid over the study or the config that it includes."""
        table = {}
        for key, value in validated(dict[Any, Any], source.table).items():
            if (name := _word(key)) not in ("include", *cls.model_fields):
                raise UsageError(
                    f"a study has no {key!r}. It holds include, {', '.join(cls.model_fields)}; "
                    "the settings of a run go under base"
                )
            if name in table:
                raise UsageError(f"{name} is set twice")
            table[name] = value
        below = cls.read(Source(source.beneath, source.defaults)) if source.beneath else cls()
        if "include" in table:
            included = source.open(name := table.pop("include"))
            if is_study(included.table):
                below = cls.read(included)
            else:
                base = source.defaults.lay(below.base, source.included({"include": name}))
                below = below.model_copy(update={"base": base})
        empty = [name for name, x in table.items() if isinstance(x, Mapping | None) and not x]
        own = validated(cls, {name: table[name] for name in table.keys() - empty}, source)
        merged = {
            "base": source.defaults.lay(below.base, own.base),
            "tasks": below.tasks | own.tasks,
            "variants": below.variants | own.variants,
        }
        return below.model_copy(update={name: getattr(own, name) for name in table} | merged)


def is_study(table: Mapping[str, Any]) -> bool:
    """Rather than the settings of a run."""
    return any(_word(key) in Sections.model_fields for key in table)


class StudyFile:
    """The sections, checked against each other and with nothing left to include."""

    def __init__(self, source: Source) -> None:
        found = Sections.read(source)
        self.source, self.defaults = source, source.defaults
        self.base, self.tasks, self.grid = dict(found.base), found.tasks, found.grid
        self.random, self.tune = found.random, found.tune
        self.variants = found.variants or {"base": Variant.model_construct()}
        if "seed" in self.base and found.seeds:
            raise UsageError("base.seed and seeds are both set: keep only seeds")
        self.seeds = found.seeds or [Config.from_dict({"seed": self.base.pop("seed", 0)}).seed]
        for name in (name for name, task in self.tasks.items() if "seed" in task):
            raise UsageError(f"seed is set by both seeds and task {name}")
        for name, variant in self.variants.items():
            self._check(name, variant)

    def _check(self, name: str, variant: Variant) -> None:
        for task in variant.tasks.keys() - self.tasks.keys():
            known = ", ".join(map(repr, self.tasks)) or "no tasks"
            raise UsageError(f"variant {name} names the task {task!r}; the study has {known}")
        if variant.match_params is None:
            return
        others = [other for other, v in self.variants.items() if v.match_params is None]
        if variant.match_params not in others:
            raise UsageError(
                f"match_params of variant {name} is {variant.match_params!r}: expected a "
                f"variant with a width of its own ({', '.join(others) or 'there is none'})"
            )
        if any(WIDTH in settings for settings in (variant.settings, *variant.tasks.values())):
            raise UsageError(f"variant {name} sets both {WIDTH} and match_params, which chooses it")

    def pairs(self) -> Iterator[tuple[str, str | None]]:
        """Each variant with each task that it runs on; with None if the study has no tasks."""
        for name, variant in self.variants.items():
            yield from ((name, task or None) for task in variant.tasks or self.tasks or [""])

    def changes(self, variant: str, task: str | None, **values: Settings) -> Settings:
        """What a variant and the `values` of each section lay over the base and the task."""
        own, lay = self.variants[variant], self.defaults.lay
        merged, owners = {}, {"seed": "seeds"}
        sections = {f"variant {variant}": lay(own.settings, own.tasks.get(task or "", {}))}
        for section, settings in (sections | values).items():
            for key, value in flatten(settings).items():
                if key in owners:
                    raise UsageError(f"{key} is set by both {owners[key]} and {section}")
                merged[key], owners[key] = value, section
        return lay(own.included, merged)

    def settings(self, task: str | None, changes: Settings) -> Settings:
        lay = self.defaults.lay
        return lay(lay(self.base, self.tasks.get(task or "", {})), changes)

    def config(self, task: str | None, changes: Settings) -> Config:
        config = self.defaults.config(self.settings(task, changes))
        if not (config.env.name or config.imitation.dataset):
            raise UsageError("env.id is not set")
        return config
