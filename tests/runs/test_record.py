"""Which checkpoints a run keeps, which is best, and what a copy holds. Nothing is trained."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from gtrxl import UsageError
from gtrxl.storage import checkpoint, files
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.folder import Record, read_record
from gtrxl.storage.history import on_last_task, same_task, stretch
from gtrxl.storage.writer import Writer, write_copy
from tests.helpers import tiny

SCORE = "eval/episodic_return"

SETTINGS = {"env.id": "Maze-v0", "eval.every": 1}


def go_on(path, scores, settings=None, code="a"):
    """What the loop does, with an update for each score."""
    config = tiny(SETTINGS | (settings or {}))
    record = read_record(path) if path.exists() else Record(config, path)
    record.config = config
    with files.claim(path / ".lock") as claimed:
        writer = Writer(record, claimed)
        writer.begin(stretch(config, record.update, own_code={"env": code}))
        for update, score in enumerate(scores, record.update + 1):
            row = {"charts/episodic_return": score, "charts/episodes": 1, "time/elapsed": 0.5}
            writer.append(row | {"global_step": 48 * update, SCORE: score})
            writer.save(Checkpoint(update, {"x": np.full(1, score)}, {}, {}, 48))
            writer.prune(update, update - 1)
    return record


def best(path):
    return read_record(path).at("best").update


def on_disk(path):
    return checkpoint.updates_in(path / "checkpoints")


@pytest.mark.parametrize(
    ("settings", "code", "expected"),
    [
        ({"env.id": "Other-v0"}, "a", 6),
        ({"env.kwargs.size": 9}, "a", 6),
        ({"env.episodes_per_task": 2}, "a", 6),
        ({"eval.env.kwargs.size": 9}, "a", 6),
        ({"eval.deterministic": False}, "a", 6),
        ({"eval.max_steps": 5}, "a", 6),
        ({}, "b", 6),
        ({"eval.every": 2, "env.async_workers": True, "total_timesteps": 999}, "a", 2),
    ],
)
def test_the_best_is_of_the_present_task_and_evaluation(tmp_path, settings, code, expected):
    go_on(path := tmp_path / "run", [8, 9, 7, 7])
    go_on(path, [1, 3, 2], settings, code)
    go_on(path, [2, 1], settings, code)
    assert (best(path), on_disk(path)) == (expected, {2, expected, 8, 9})


def test_of_equal_scores_the_latest_is_best(tmp_path):
    go_on(path := tmp_path / "run", [1, 5, np.nan, 5, 2], {"keep_every": 1})
    assert best(path) == 4


def test_a_task_that_comes_back_competes_with_itself(tmp_path):
    go_on(path := tmp_path / "run", [5, 4])
    go_on(path, [], code="never ran")
    go_on(path, [9, 8], code="b")
    record = go_on(path, [3, 2, 1])
    assert best(path) == 1
    assert [row[SCORE] for row in on_last_task(record.rows, record.history, 48)] == [5, 4, 3, 2, 1]
    go_on(path, [6, 0, 0])
    assert (best(path), on_disk(path)) == (8, {3, 8, 9, 10})


def test_an_older_history_tells_tasks_apart_by_their_names(tmp_path):
    """Such a run also kept only the best of all, whatever its task."""
    go_on(path := tmp_path / "run", [9, 8, 3, 1, 2, 1])
    entries = [
        {"from_update": n, "own_parts": {"env": name}, "env": {"id": None}}
        for n, name in [(0, "easy"), (2, "hard")]
    ]
    (path / "history.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in entries))
    with pytest.warns(UserWarning, match="no longer has its best checkpoint, of update 3"):
        assert best(path) == 5


def test_on_another_version_of_python_names_tell_tasks_apart():
    def entry(python, name, code):
        return {"python": python, "own_parts": {"env": name}, "own_code": {"env": code}}

    assert same_task(entry("3.11", "maze", "a"), entry("3.13", "maze", "b"))
    assert not same_task(entry("3.11", "maze", "a"), entry("3.13", "cave", "b"))
    assert not same_task(entry("3.11", "maze", "a"), entry("3.11", "maze", "b"))


def test_a_task_that_was_not_evaluated_has_no_best(tmp_path):
    go_on(path := tmp_path / "run", [1])
    go_on(path, [np.nan], code="b")
    with pytest.raises(UsageError, match="no best checkpoint"):
        best(path)


def contents(path):
    return {f.relative_to(path): f.read_bytes() for f in path.rglob("*") if f.is_file()}


def test_a_copy_is_the_folder_that_training_wrote_or_nothing(tmp_path, monkeypatch):
    go_on(source := tmp_path / "run", [9, 1], {"keep_every": 2})
    record = go_on(source, [3, 1, 1], {"keep_every": 2}, "b")
    syncs, sync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda x: syncs.append(os.path.isfile(x)))
    write_copy(record, tmp_path / "counted")

    def filling(descriptor):
        if os.path.isfile(descriptor) and next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    for count in range(sum(syncs)):
        room = iter(range(count))
        with pytest.raises(OSError, match="No space"):
            write_copy(record, tmp_path / "copy")
        assert set(contents(tmp_path / "copy")) <= {Path(".lock")}
    monkeypatch.undo()
    write_copy(record, tmp_path / "copy")
    assert on_disk(tmp_path / "copy") == {1, 2, 3, 4, 5}
    assert contents(tmp_path / "copy") == contents(source)


@pytest.mark.parametrize("harm", ["removed", "another run", "a new best"])
def test_a_copy_that_would_lack_a_kept_checkpoint_is_refused(tmp_path, harm):
    record = go_on(source := tmp_path / "run", [9, 1, 1])
    if harm != "a new best":
        shutil.rmtree(source)
    if harm != "removed":
        go_on(source, [10, 1, 1])
    with pytest.raises(UsageError, match=r"updates \[1\] are not all to be had"):
        write_copy(record, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_training_and_copying_cost_in_proportion_to_the_run(tmp_path, monkeypatch):
    """Counted in bytes written and in folder entries listed."""
    work, listed, write = [], checkpoint.updates_in, files.write_file
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(checkpoint, "updates_in", lambda x: work.extend(listed(x)) or listed(x))
    monkeypatch.setattr(
        "gtrxl.storage.writer.write_file", lambda p, x: work.extend(x) or write(p, x)
    )

    def cost(updates):
        work.clear()
        settings = {"keep_every": 1, "total_timesteps": 10**15}
        record = go_on(tmp_path / f"{updates}", [1] * updates, settings)
        assert len(write_copy(record, tmp_path / f"copy{updates}").updates) == updates
        return len(work)

    ten, twenty, hundred = map(cost, (10, 20, 100))
    assert (hundred - ten) / 90 < 1.1 * (twenty - ten) / 10


def test_the_best_may_be_the_lowest(tmp_path):
    settings = {"eval.minimize": True}
    go_on(tmp_path / "run", [3, 1, 2, 9, 8], settings)
    assert best(tmp_path / "run") == 2
