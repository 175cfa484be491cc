"""`skills`: the study in skills.toml, with your variants, and its results as a card."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from gtrxl.config.files import flatten, merge, read_file
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.files import PathLike, write_file
from gtrxl.study import store
from gtrxl.study.curves import Measure
from gtrxl.study.files import Sections, Source, is_study
from gtrxl.study.identity import BOOKKEEPING
from gtrxl.study.results import Results
from gtrxl.study.runner import sweep
from gtrxl.study.schema import Settings
from gtrxl.study.spec import Planner, Study, Trial
from gtrxl.study.tables import Record, Table, to_csv

if TYPE_CHECKING:
    from gtrxl.viz.figure import Figure

STUDY = Path(__file__).with_name("skills.toml")
SKILLS = ("lag", "cue", "association", "count", "overwrite", "tracking")
SIZES = ("small", "middle", "large")
TABLE, SUMMARY, PICTURE = "skills.csv", "skills.md", "skills.png"
SCORE = Measure(metric="info/score")


@dataclass(repr=False)
class Card:
    """What each variant can remember. A score of 0 is the best without memory, and 1 the best."""

    rows: list[Record]
    """skills.csv: variant, skill, size, seed and score, which is NaN if no episode gave one."""
    results: Results
    """Of the sweep."""

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows)

    def plot(self) -> "Figure":
        from gtrxl.viz import plot_skills

        return plot_skills(self.to_frame())

    def _table(self) -> Table:
        """A line for each task and a column for each variant, with every seed."""
        cells = defaultdict[str, dict[str, list[float]]](lambda: defaultdict(list))
        for row in self.rows:
            cells[f"{row['skill']} {row['size']}"][row["variant"]].append(row["score"])
        variants = list(dict.fromkeys(row["variant"] for row in self.rows))
        lines = [[task, *(_listed(each[v]) for v in variants)] for task, each in cells.items()]
        return Table(["skill", *variants], lines)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()


def skills(
    study: Mapping[str, Any] | PathLike,
    out: PathLike,
    *,
    skills: Sequence[str] | None = None,
    sizes: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    settings: Mapping[str, Any] = {},
    **options: Any,
) -> Card:
    """Train on each skill, and write skills.csv, skills.md and skills.png in `out`.

    It is a `sweep`, whose `options` it takes, so a second call trains only what is missing.

    Args:
        study: the settings of one architecture, or a study with `variants` and no tasks.
        skills, sizes: some of `SKILLS` and of `SIZES`; by default all.
        seeds: in place of the study's.
        settings: laid over the study's base.
    """
    folder = Path(out).expanduser().absolute()
    if isinstance(study, Config):
        raise UsageError("skills takes a dict of what to change, since a Config sets everything")
    for name in (TABLE, SUMMARY, PICTURE):
        if (folder / name).exists() and not (folder / store.MANIFEST).exists():
            raise UsageError(f"{folder} has a {name} that no sweep wrote: choose another folder")
    source = Source.of(study, store.read_defaults(folder))
    planned, unnamed = _plan(source, _tasks(skills, sizes), seeds, flatten(settings))
    results = sweep(planned, folder, **options)
    card = Card([], results)
    for trial, row in zip(planned.trials, results.rows, strict=True):
        skill, size = str(trial.task).split()
        names = {"variant": _label(trial, unnamed), "skill": skill, "size": int(size)}
        score = SCORE(results._metrics(row["run"])) if row["status"] == "done" else math.nan
        card.rows.append(names | {"seed": trial.seed, "score": score})
    card.plot().savefig(picture := io.BytesIO(), format="png", dpi=130)
    write_file(folder / TABLE, to_csv(card.rows))
    write_file(folder / SUMMARY, card._table().markdown())
    write_file(folder / PICTURE, picture.getvalue())
    return card


def _tasks(skills: Sequence[str] | None, sizes: Sequence[str] | None) -> dict[str, Any]:
    def chosen(what: str, names: Any, known: tuple[str, ...]) -> list[str]:
        names = known if names is None else [names] if isinstance(names, str) else names
        words = [str(name).strip().lower() for name in names]
        if not words or set(words) - set(known):
            raise UsageError(f"{what} is {names}: expected some of {', '.join(known)}")
        return [name for name in known if name in words]

    tasks, found = read_file(STUDY)["tasks"], dict[str, Any]()
    for skill in chosen("skills", skills, SKILLS):
        own = dict(zip(SIZES, (name for name in tasks if name.split()[0] == skill), strict=True))
        found |= {own[size]: tasks[own[size]] for size in chosen("sizes", sizes, SIZES)}
    return found


def _plan(
    source: Source, tasks: dict[str, Any], seeds: Sequence[int] | None, settings: Settings
) -> tuple[Study, Settings | None]:
    """With what was set, if there is no variant to go by."""
    if not is_study(source.table) and list(source.table) != ["include"]:
        source = replace(source, table={"base": source.table})
    theirs = Sections.read(source)
    if theirs.tasks:
        raise UsageError("the skills are the tasks, so this study can have none of its own")
    table = {str(key).strip().lower(): value for key, value in source.table.items()}
    table["base"] = base = merge(theirs.base, settings)
    for key in (key for key in base if key.startswith(("env.id", "env.kwargs"))):
        raise UsageError(f"{key} is set, but the skills are the tasks")
    if seeds is not None or "seed" in base:
        seed = base.pop("seed", None)
        table["seeds"] = [seed] if seeds is None else seeds
    beneath = {"base": read_file(STUDY)["base"], "tasks": tasks}
    study = Planner(replace(source, table=table, beneath=beneath)).study()
    for trial in study.trials:
        env, task = trial.config.env, tasks[str(trial.task)]["env"]
        if (env.id, env.kwargs, env.episodes_per_task) != (task["id"], task["kwargs"], 1):
            raise UsageError(
                f"{trial.description} changes the task, so its score would be another's"
            )
    return study, None if theirs.variants else base


def _label(trial: Trial, unnamed: Settings | None) -> str:
    """Its variant and its values of the grid. With no variants, its core and all that was set."""
    name, settings = trial.variant, trial.settings
    if unnamed is not None:
        left_out = ("core.kind", *BOOKKEEPING, *trial.config.ignored())
        name = trial.config.core.kind
        settings = {key: x for key, x in (unnamed | settings).items() if key not in left_out}
    return ", ".join([name, *(f"{key}={x}" for key, x in settings.items())])


def _listed(scores: Iterable[float]) -> str:
    return ", ".join("n/a" if math.isnan(score) else f"{score:z.2f}" for score in scores)
