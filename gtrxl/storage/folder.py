"""Read a run folder: config.json, metrics.jsonl, history.jsonl and checkpoints/."""

import hashlib
import json
import math
import os
import warnings
from collections.abc import Container
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from gtrxl.config.files import read_file
from gtrxl.config.schema import Config, as_checkpoint_name
from gtrxl.errors import UsageError
from gtrxl.formats import runs
from gtrxl.storage import checkpoint
from gtrxl.storage.checkpoint import Checkpoint, read
from gtrxl.storage.files import PathLike
from gtrxl.storage.history import Entry, on_last_task, read_history, score, stretch, stretches
from gtrxl.storage.metrics import Metrics, Row, as_arrays

CONFIG, METRICS = "config.json", "metrics.jsonl"
CHECKPOINTS, LOCK = "checkpoints", ".lock"
_ALWAYS = {"global_step", "charts/episodic_return", "charts/episodes", "time/elapsed"}


@dataclass
class Record:
    """What a run has left, up to a checkpoint. Without a folder, all of it is in memory."""

    config: Config
    folder: Path | None  # absolute
    rows: list[Row] = field(default_factory=list)
    history: list[Entry] = field(default_factory=list)
    held: dict[int, Checkpoint] = field(default_factory=dict)  # in memory; the last is the latest
    updates: set[int] = field(default_factory=set)  # of its checkpoints, wherever they are
    is_behind: bool = False  # its folder has later checkpoints

    @property
    def last(self) -> Checkpoint | None:
        return next(reversed(self.held.values()), None)

    @property
    def update(self) -> int:
        return self.last.update if self.last else 0

    @property
    def batch_size(self) -> int:
        return (self.last and self.last.batch_size) or self.config.batch_size

    @property
    def task(self) -> Entry:
        """The stretch that made the last update; empty if there is none."""
        return next((entry for entry, _ in stretches(self.history, self.update)), {})

    def checkpoint(self, update: int) -> Checkpoint:
        if update not in self.updates:
            where, known = self.folder or "the run", sorted(self.updates)
            raise UsageError(f"{where} has no checkpoint of update {update}, only of {known}")
        found = self.held.get(update) or read(Path(self.folder or "", CHECKPOINTS), update)
        return found._replace(batch_size=self.batch_size)

    def asks_for(self, update: int) -> bool:
        """Whether the config wants this update's checkpoint kept."""
        every = self.config.keep_every
        is_multiple = every > 0 and update > 0 and update % every == 0
        return is_multiple or update in self.config.keep_checkpoints

    def kept(self) -> set[int]:
        """The checkpoints that stay: those asked for, and the best of each task."""
        bests = (self.best(entry) for entry, _ in stretches(self.history, self.update))
        return {*filter(self.asks_for, self.updates), *filter(None, bests)}

    def scores(self, task: Entry, among: Container[int]) -> list[tuple[float, int]]:
        """The score and number of those updates that were trained and evaluated as in `task`."""
        size = self.batch_size
        rows = [x for x in self.rows if x["global_step"] // size in among]
        rows = [x for x in rows if not math.isnan(score(x, task))]
        rows = on_last_task(rows, self.history, size, task)
        return [(score(x, task), int(x["global_step"]) // size) for x in rows]

    def best(self, task: Entry) -> int | None:
        """The checkpoint with the highest score on that task; of equals, the latest."""
        return max(self.scores(task, self.updates), default=(None, None))[1]

    def at(self, which: int | str) -> "Record":
        """A copy that ends at a checkpoint: last, best, or an update's number."""
        try:
            which = as_checkpoint_name(which)
        except UsageError as error:
            raise UsageError(f"checkpoint is {which!r}: {error}") from None
        if not self.held:
            return self
        update = self.update if which == "last" else self._best() if which == "best" else int(which)
        is_earlier = update < self.update
        history = [x for x in self.history if x.get("from_update", update) < update]
        held = {n: x for n, x in self.held.items() if n < update}
        return replace(
            self,
            rows=[row for row in self.rows if row["global_step"] <= update * self.batch_size],
            history=history if is_earlier else list(self.history),
            held=held | {update: self.checkpoint(update)},
            updates={n for n in self.updates if n <= update},
            is_behind=bool(self.folder) and (self.is_behind or is_earlier),
        )

    def _best(self) -> int:
        where = self.folder or "the run"
        if (best := self.best(self.task)) is None:
            raise UsageError(
                f"{where} has no best checkpoint: that takes an evaluation, by eval.every, on the "
                "task that it is on now"
            )
        _, ever = max(self.scores(self.task, range(self.update + 1)))
        if ever != best:
            lost = f"{where} no longer has its best checkpoint, of update {ever}"
            warnings.warn(f"{lost}; using the best that it has, of update {best}", stacklevel=4)
        return best


def existing(run_dir: PathLike) -> Path:
    if not isinstance(run_dir, str | os.PathLike):
        raise UsageError(f"expected a run or the path of its folder, but got {run_dir!r:.80}")
    path = Path(run_dir).expanduser()
    if not (path / CONFIG).is_file():
        raise UsageError(f"{path} is not a run folder: it has no {CONFIG}")
    return path


def require_new(path: Path) -> None:
    if any((path / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS)):
        raise UsageError(f"{path} already holds a run: resume it, or choose another folder")


def read_record(run_dir: PathLike) -> Record:
    """Up to the last checkpoint that is whole."""
    path = existing(run_dir)
    latest = checkpoint.read_latest(path / CHECKPOINTS)  # first, to refuse a newer format by name
    settings = read_file(path / CONFIG, max_bytes=2**26)
    if latest and "network" in latest.own_parts:
        settings = runs.with_own_network(settings)
    whole = Config.from_dict(settings).to_dict()  # every setting now counts as given
    config, rows = Config.from_dict(whole), read_rows(path)
    if latest is None:
        if rows:
            raise UsageError(
                f"{path} has metrics of {len(rows)} updates, but no checkpoint in {CHECKPOINTS}/. "
                "Put that folder back, or train again in another"
            )
        return Record(config, path.absolute())
    steps = pairwise([0, *(int(row["global_step"]) for row in rows)])  # version 1 has only these
    size = latest.batch_size or median_low([b - a for a, b in steps] or [config.batch_size])
    history = read_history(path) or [stretch(config, 0, own_parts=latest.own_parts)]
    held = {latest.update: latest._replace(batch_size=size)}
    updates = checkpoint.updates_in(path / CHECKPOINTS)
    return Record(config, path.absolute(), rows, history, held, updates).at("last")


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
