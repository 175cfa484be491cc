"""Write a run folder, so that a kill or a full disk at any moment leaves one that resumes."""

import hashlib
import json
import math
import os
import shutil
from dataclasses import replace
from pathlib import Path

from gtrxl.errors import UsageError
from gtrxl.storage import checkpoint, folder
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.files import Claim, claim, naming, sync_folder, write_file
from gtrxl.storage.folder import CHECKPOINTS, CONFIG, LOCK, METRICS, Record, as_line
from gtrxl.storage.history import HISTORY, Entry, score
from gtrxl.storage.metrics import Row


class Writer:
    """Adds to a run's record, and with a claim to its folder too. No call grows with the run."""

    def __init__(self, record: Record, claim: Claim | None):
        self.record, self._claim = record, claim
        self.best: int | None = None  # the update with the highest score on the present task
        self._score, self._task = -math.inf, Entry()
        self._spare = record.updates - record.kept()  # may go, once neither recent nor best
        lines = b"".join(map(as_line, record.rows))
        self._digest = hashlib.sha256(lines)
        if claim:
            checkpoint.set_aside_after(self._path(CHECKPOINTS), record.update)
            if (path := self._path(METRICS)).exists() and not path.read_bytes().startswith(lines):
                shutil.copyfile(path, path.with_suffix(".damaged"))
            _write_texts(record, claim.checked_folder())

    def begin(self, stretch: Entry) -> None:
        """Only scores of the same task and evaluation compete with those of this stretch."""
        self.note(stretch)
        self._task = stretch
        if scores := self.record.scores(stretch, self.record.updates):
            self._score, self.best = max(scores)
            self._spare.add(self.best)

    def note(self, entry: Entry) -> None:
        self._append(HISTORY, f"{json.dumps(entry)}\n".encode())
        self.record.history.append(entry)

    def append(self, row: Row) -> None:
        self._append(METRICS, line := as_line(row))
        self._digest.update(line)
        self.record.rows.append(row)
        if (found := score(row, self._task)) >= self._score:
            self._score, self.best = found, int(row["global_step"]) // self.record.batch_size

    def save(self, new: Checkpoint) -> None:
        record, new = self.record, new._replace(metrics_digest=self._digest.hexdigest())
        if self._claim:
            with naming(path := self._path(METRICS)), path.open("ab") as file:
                os.fsync(file.fileno())  # a checkpoint is never ahead of the metrics
            checkpoint.write(self._path(CHECKPOINTS), new)
        if record.folder:
            record.held.clear()
        record.held[new.update] = new
        record.updates.add(new.update)
        self._spare.add(new.update)

    def prune(self, *recent: int) -> None:
        """Drop the checkpoints that are neither these, nor the best, nor asked for."""
        for update in self._spare - {self.best, *recent}:
            self._spare.remove(update)
            if not self.record.asks_for(update):
                self.record.updates.remove(update)
                self.record.held.pop(update, None)
                if self._claim:
                    checkpoint.remove(self._path(CHECKPOINTS), update)

    def discard(self) -> None:
        """Take back a new run that has made no update."""
        if self._claim:
            shutil.rmtree(self._path(CHECKPOINTS))
            for name in (METRICS, HISTORY, CONFIG):
                self._path(name).unlink()

    def _path(self, name: str) -> Path:
        assert self._claim
        return self._claim.checked_folder() / name

    def _append(self, name: str, line: bytes) -> None:
        """Add a line whole, or on a full disk not at all."""
        if not self._claim:
            return
        with naming(path := self._path(name)), path.open("ab", buffering=0) as file:
            size = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
            except BaseException:
                file.truncate(size)
                raise


def write_copy(record: Record, path: Path) -> Record:
    """Write a run to a new folder, with its kept checkpoints: all of it, or nothing."""
    updates, staging = record.kept() | {record.update}, path / ".partial"
    if (stored := updates - record.held.keys()) and not _still_holds(record, stored):
        raise UsageError(
            f"the run's checkpoints of updates {sorted(stored)} are not all to be had, as "
            f"{record.folder} has changed. To save only its last, save "
            "dataclasses.replace(run, run_dir=None)"
        )
    with claim(path / LOCK):
        folder.require_new(path)
        shutil.rmtree(staging, ignore_errors=True)
        try:
            _write_texts(record, staging)
            for update in updates:
                checkpoint.write(staging / CHECKPOINTS, record.checkpoint(update))
            for name in (HISTORY, CHECKPOINTS, METRICS, CONFIG):  # the last makes it a run folder
                (staging / name).replace(path / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    sync_folder(path)
    held = {record.update: record.checkpoint(record.update)}
    return replace(record, folder=path.absolute(), held=held, updates=updates, is_behind=False)


def _write_texts(record: Record, path: Path) -> None:
    write_file(path / CONFIG, json.dumps(record.config.to_dict(), indent=2))
    write_file(path / METRICS, b"".join(map(as_line, record.rows)))
    write_file(path / HISTORY, "".join(f"{json.dumps(entry)}\n" for entry in record.history))


def _still_holds(record: Record, updates: set[int]) -> bool:
    """Whether its folder has these checkpoints, and is not by now another run's."""
    if not (record.folder and checkpoint.updates_in(record.folder / CHECKPOINTS) >= updates):
        return False
    there = folder.read_rows(record.folder)[: len(record.rows)]
    return folder.digest(there) == folder.digest(record.rows)
