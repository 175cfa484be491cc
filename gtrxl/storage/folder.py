"""Read a run folder: config.json, metrics.jsonl, history.jsonl and checkpoints/."""

import hashlib
import json
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gtrxl.config.files import read_file
from gtrxl.config.schema import Config, as_checkpoint_name
from gtrxl.errors import UsageError
from gtrxl.formats import runs
from gtrxl.storage import checkpoint
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.files import PathLike
from gtrxl.storage.metrics import Metrics, Row, as_arrays

CONFIG, METRICS, HISTORY = "config.json", "metrics.jsonl", "history.jsonl"
CHECKPOINTS, LOCK = "checkpoints", ".lock"
SCORE = "eval/episodic_return"
_ALWAYS = {"global_step", "charts/episodic_return", "charts/episodes", "time/elapsed"}


def existing(run_dir: PathLike) -> Path:
    path = Path(run_dir).expanduser()
    if not (path / CONFIG).is_file():
        raise UsageError(f"{path} is not a run folder: it has no {CONFIG}")
    return path


def require_new(path: Path) -> None:
    if any((path / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS)):
        raise UsageError(f"{path} already holds a run: resume it, or choose another folder")


def read_run(
    run_dir: PathLike, which: int | str = "last"
) -> tuple[Config, Checkpoint | None, list[Row]]:
    """The config, a checkpoint, and the rows of metrics up to it."""
    path = existing(run_dir)
    try:
        which = as_checkpoint_name(which)
    except UsageError as error:
        raise UsageError(f"checkpoint is {which!r}: {error}") from None
    latest = checkpoint.read_latest(path / CHECKPOINTS)  # first, to refuse a newer format by name
    settings = read_file(path / CONFIG, max_bytes=2**26)
    if latest and "network" in latest.own_parts:
        settings = runs.with_own_network(settings)
    whole = Config.from_dict(settings).to_dict()  # so that no setting is left to a source
    config, rows = Config.from_dict(whole), read_rows(path)
    if latest is None:
        if rows:
            raise UsageError(
                f"{path} has metrics of {len(rows)} updates, but no checkpoint in {CHECKPOINTS}/. "
                "Put that folder back, or train again in another"
            )
        return config, None, []
    steps = np.diff([0, *(row["global_step"] for row in rows)])  # version 1 tells only by these
    size = latest.batch_size or (
        int(np.sort(steps)[(len(rows) - 1) // 2]) if rows else config.batch_size
    )
    rows = rows_until(rows, latest.update * size)
    if which != "last":
        if (update := best_update(rows, size) if which == "best" else int(which)) is None:
            raise UsageError(f"{path} has no best checkpoint: only a run with eval.every has")
        latest = checkpoint.read(path / CHECKPOINTS, update)
    return config, latest._replace(batch_size=size), rows_until(rows, latest.update * size)


def rows_until(rows: Sequence[Row], global_step: int) -> list[Row]:
    return [row for row in rows if row["global_step"] <= global_step]


def best_update(rows: Sequence[Row], batch_size: int) -> int | None:
    """The one with the highest return in evaluation; of equals, the latest."""
    scores = [
        (row[SCORE], row["global_step"]) for row in rows if row.get(SCORE, math.nan) > -math.inf
    ]
    return int(max(scores)[1]) // batch_size if scores else None


def kept_updates(config: Config, rows: Sequence[Row]) -> set[int]:
    """Those whose checkpoints stay, besides the last two."""
    every, best = config.keep_every, best_update(rows, config.batch_size)
    multiples = range(every, config.num_updates + 1, every) if every else ()
    return {*multiples, *config.keep_checkpoints, *([] if best is None else [best])}


def read_rows(run_dir: PathLike) -> list[Row]:
    """Every good row, with a notice of any damage. A last line that was cut short is no damage."""
    path = existing(run_dir) / METRICS
    saved = checkpoint.latest_manifest(path.with_name(CHECKPOINTS))  # never ahead of the metrics
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    parsed = [_row(line) for line in lines]
    rows = [row for row in parsed if row is not None]
    updates = saved["update"] if isinstance(saved.get("update"), int) else 0
    if None in parsed:
        more = f" and {bad - 1} more" if (bad := parsed.count(None)) > 1 else ""
        problem = f"line {parsed.index(None) + 1}{more} of {path} is damaged, and is left out"
    elif len(rows) < updates:
        problem = f"{path} is damaged: it has {len(rows)} rows, but the run made {updates} updates"
    elif saved.get("metrics_digest") not in (None, digest(rows[:updates])):
        problem = f"{path} is damaged: some value in it is not the one that the run wrote"
    else:
        return rows
    warnings.warn(problem, stacklevel=2)
    return rows


def read_metrics(run_dir: PathLike) -> Metrics:
    return as_arrays(read_rows(run_dir))


def as_line(row: Row) -> bytes:
    return json.dumps({k: v if math.isfinite(v) else None for k, v in row.items()}).encode() + b"\n"


def digest(rows: list[Row]) -> str:
    return hashlib.sha256(b"".join(map(as_line, rows))).hexdigest()


def _row(line: bytes) -> Row | None:
    try:
        row = {k: math.nan if v is None else v for k, v in json.loads(line).items()}
    except (ValueError, AttributeError):
        return None
    whole = row.keys() >= _ALWAYS and all(isinstance(v, int | float) for v in row.values())
    return row if whole and isinstance(row["global_step"], int) else None
