"""A run's history: an entry for each stretch of training, and one where it diverged."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gtrxl.config.schema import Config
from gtrxl.storage.files import PathLike
from gtrxl.storage.metrics import Row

HISTORY = "history.jsonl"
Entry = dict[str, Any]
_NO_PART_OF_A_TASK = {"async_workers", "bootstrap_truncated", "every"}


def read_history(run_dir: PathLike) -> list[Entry]:
    """Oldest first, without damaged lines. It is empty if the folder has none."""
    path, entries = Path(run_dir).expanduser() / HISTORY, []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict)]


def stretch(config: Config, from_update: int, **more: Any) -> Entry:
    settings = config.model_dump(mode="json", include={"total_timesteps", "env", "eval"})
    return {"from_update": from_update} | more | settings


def stretches(history: Sequence[Entry], update: int) -> Iterator[tuple[Entry, range]]:
    """Those that made the updates up to this one, latest first, each with the updates it made."""
    for entry in reversed(history):
        if isinstance(start := entry.get("from_update"), int) and start < update:
            yield entry, range(start + 1, update + 1)
            update = start


def score_key(task: Entry) -> str:
    """The metric by which a stretch chooses its best checkpoint."""
    metric = task.get("eval", {}).get("metric", "episodic_return")
    return f"eval/{metric.removeprefix('eval/')}"


def score(row: Row, task: Entry) -> float:
    """Higher is better. NaN if the update was not evaluated."""
    sign = -1 if task.get("eval", {}).get("minimize") else 1
    return sign * row.get(score_key(task), math.nan)


def same_task(one: Entry, other: Entry, evaluation: bool = False) -> bool:
    """Whether two stretches had one task, and if asked one evaluation, by what both recorded."""
    for a, b in zip(_sections(one, evaluation), _sections(other, evaluation), strict=True):
        if any(a[key] != b[key] for key in (a.keys() & b) - _NO_PART_OF_A_TASK):
            return False
    if "own_code" in one and "own_code" in other and one.get("python") == other.get("python"):
        starts = ("env", "episodes", *["eval.env"] * evaluation)
        mark, keys = (
            "own_code",
            [k for k in one["own_code"] | other["own_code"] if k.startswith(starts)],
        )
    else:  # hashes of bytecode say nothing across versions of Python, so names must do
        mark, keys = "own_parts", ["env"]
    ours, theirs = ([entry.get(mark, {}).get(key, "") for key in keys] for entry in (one, other))
    return ours == theirs or None in ours + theirs  # version 1 recorded no names


def _sections(entry: Entry, evaluation: bool) -> list[dict[str, Any]]:
    """Each apart, since any of them may have gained settings since it was recorded."""
    own = dict(entry.get("eval", {})) if evaluation else {}
    return [entry.get("env", {}), own.pop("env", {}), own]


def on_last_task(
    rows: Sequence[Row], history: Sequence[Entry], batch_size: int, evaluated: Entry | None = None
) -> list[Row]:
    """The rows of the task that the last was on; or with the task and evaluation of a stretch."""
    made = list(stretches(history, int(rows[-1]["global_step"]) // batch_size if rows else 0))
    others = [
        updates
        for entry, updates in made
        if not same_task(entry, evaluated or made[0][0], evaluation=bool(evaluated))
    ]
    return [row for row in rows if not any(row["global_step"] // batch_size in x for x in others)]
