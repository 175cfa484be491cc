"""Never lose a run."""

import contextlib
import dataclasses
import errno
import os
import shutil
import signal
import stat
import sys
import threading
import time

import numpy as np
import optax
import pytest
from gymnasium.wrappers import TransformReward

import gtrxl
from gtrxl import Config, UsageError
from gtrxl.agents.opening import open_factory
from gtrxl.runs.start import starting
from gtrxl.storage import checkpoint, folder
from gtrxl.storage.files import claim
from gtrxl.storage.history import read_history
from gtrxl.storage.writer import Writer
from gtrxl.tasks import StatelessCartPole
from tests.helpers import Counter, assert_close, assert_same, tiny, train, trainer_for

SETTINGS = {
    "env.id": "gtrxl/StatelessCartPole-v0",
    "total_timesteps": 6 * 48,
    "checkpoint_every": 2,
    "core.kind": "none",  # each resume traces the network again; test_parts.py resumes a GTrXL
    "inputs": {"prev_actions": 1, "normalize_obs": True},
    "ppo": {"kl_coef": 0.2},
}


class Other(StatelessCartPole):
    pass


def after(updates, action=lambda: False):
    return lambda metrics, _: action() if metrics["global_step"] == 48 * updates else None


def resume(path, **options):
    return gtrxl.resume(path, progress=False, **options)


def latest(path):
    return checkpoint.read_latest(path / "checkpoints")


def assert_unbroken(path, whole):
    """Bit for bit: every array of the last checkpoint, and every metric but the clock's."""
    assert_same(latest(path).arrays, latest(whole.run_dir).arrays)
    metrics = gtrxl.load(path).metrics
    assert metrics.keys() == whole.metrics.keys()
    for key in metrics.keys() - {"time/elapsed", "charts/SPS"}:
        np.testing.assert_array_equal(metrics[key], whole.metrics[key])
    assert (np.diff(metrics["time/elapsed"]) > 0).all()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(SETTINGS, tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    run = train(SETTINGS, tmp_path_factory.mktemp("half"), callback=after(3))
    assert run.status == "stopped"
    return run


@pytest.fixture
def half(stopped, tmp_path):
    """A run folder with checkpoints after updates 2 and 3."""
    return shutil.copytree(stopped.run_dir, tmp_path / "half")


def test_resume_is_bit_for_bit(half, whole):
    assert resume(half).status == "done"
    assert_unbroken(half, whole)
    assert_close(whole.metrics["charts/learning_rate"], 1e-3 * (1 - np.arange(6) / 6), 1e-9)
    assert len(set(whole.metrics["charts/kl_coef"])) > 1
    assert resume(half).metrics["global_step"][-1] == 6 * 48


def test_a_new_total(half):
    with pytest.raises(UsageError, match="already taken 144 steps"):
        resume(half, total_timesteps=48)
    assert len(resume(half, total_timesteps=8 * 48).metrics["global_step"]) == 8
    assert gtrxl.load(half).config.total_timesteps == 8 * 48


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, gtrxl.Interrupted), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_and_stops(tmp_path, whole, number, raised):
    handler = signal.getsignal(number)
    with pytest.raises(raised):
        train(SETTINGS, tmp_path, callback=after(3, lambda: os.kill(os.getpid(), number)))
    assert latest(tmp_path).update == 3
    assert signal.getsignal(number) == handler
    resume(tmp_path)
    assert_unbroken(tmp_path, whole)


def test_an_interrupt_is_raised_at_a_prompt_too_and_the_partial_run_goes_on(monkeypatch, whole):
    monkeypatch.setattr(sys, "ps1", "In: ", raising=False)
    with pytest.raises(KeyboardInterrupt, match=r"gtrxl\.Interrupted\.last_run") as raised:
        train(SETTINGS, callback=after(2, lambda: signal.raise_signal(signal.SIGINT)))
    run = gtrxl.Interrupted.last_run
    assert run is raised.value.run
    assert_same(resume(run).agent.variables, whole.agent.variables)
    assert (run.status, run.metrics["global_step"].tolist()) == ("interrupted", [48, 96])
    assert_same(gtrxl.load(run).agent.variables, run.agent.variables)
    with pytest.raises(UsageError, match="has no folder"):
        os.fspath(run)


def test_a_run_stands_for_its_folder_wherever_the_process_goes(half, whole, monkeypatch):
    monkeypatch.chdir(half.parent)
    run, behind = gtrxl.load("half"), gtrxl.load("half", checkpoint=2)
    monkeypatch.chdir(half)
    for use in (resume, gtrxl.report, lambda run: tiny({"init_from": run})):
        with pytest.raises(UsageError, match="has later checkpoints"):
            use(behind)
    assert resume(run, callback=lambda *_: os.chdir(half / "checkpoints")).status == "done"
    assert_unbroken(half, whole)
    assert gtrxl.load(run).status == "done"


def test_a_run_with_another_agent_or_config_is_not_saved(whole, stopped, tmp_path):
    for change in ({"agent": stopped.agent}, {"config": whole.config.updated({"seed": 1})}):
        for use in (resume, lambda run: run.save(tmp_path)):
            with pytest.raises(UsageError, match="was replaced"):
                use(dataclasses.replace(whole, **change))
    assert not list(tmp_path.iterdir())


def test_a_divergence_is_in_the_history(tmp_path):
    with pytest.raises(gtrxl.DivergedError, match="update 1"):
        train(SETTINGS | {"ppo.learning_rate": 1e30}, tmp_path)
    assert read_history(tmp_path)[1:] == [{"diverged": True, "update": 1}]


@pytest.mark.filterwarnings("ignore:the task or its evaluation has changed")
def test_the_best_and_the_final_return_are_of_the_task_that_the_run_is_on(tmp_path):
    def paying(pay):
        return lambda: TransformReward(Counter(), lambda _: pay)

    settings = {"core.kind": "none", "eval": {"every": 1, "num_episodes": 1}}
    train(settings | {"total_timesteps": 48 * 20}, tmp_path, env=paying(10))
    with pytest.warns(UserWarning, match="has changed: the run goes on from update 20"):
        assert resume(tmp_path, env=paying(2), total_timesteps=48 * 21).final_return == 6
    run = resume(tmp_path, env=paying(1), total_timesteps=48 * 24)
    assert gtrxl.load(run, checkpoint="best").metrics["eval/episodic_return"][-1] == 3
    assert checkpoint.updates_in(tmp_path / "checkpoints") == {20, 21, 23, 24}


def test_a_kill_at_any_write_leaves_a_run_that_resumes(tmp_path, whole, monkeypatch):
    """The folder is copied as it stands at every sync, and each copy gets a torn last row."""
    copies, sync = [], os.fsync

    def copying(descriptor):
        copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copying)
        train(SETTINGS, tmp_path / "run")
    assert len(copies) > 20
    for i, copy in enumerate(copies[1:]):  # in the first, there is no run yet
        with (copy / "metrics.jsonl").open("a") as file:
            file.write('{"global_step": 99')
        record = folder.read_record(copy)
        assert len(record.rows) == record.update
        if i in (0, 4, len(copies) // 2):  # before, within and after a checkpoint
            resume(copy)
            assert_unbroken(copy, whole)


def test_a_full_disk_loses_nothing(half, whole, monkeypatch):
    write = checkpoint.write_file

    def full(path, data):
        if path.name == checkpoint.MANIFEST:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "write_file", full)
        with pytest.raises(OSError, match="No space"):
            resume(half)
    assert sorted(path.name for path in (half / "checkpoints").iterdir()) == [
        "00000002",
        "00000003",
    ]
    resume(half)
    assert_unbroken(half, whole)


def test_a_row_that_does_not_fit_is_not_left_torn(half):
    resource = pytest.importorskip("resource")
    rows = folder.read_rows(half)
    with claim(half / ".lock") as claimed:
        writer = Writer(folder.read_record(half), claimed)
    before, limits = (
        (half / "metrics.jsonl").read_bytes(),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 10, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large.*metrics.jsonl"):
            writer.append(rows[0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (half / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("state.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        ("state.safetensors", lambda data: data[:100]),
        ("checkpoint.json", lambda data: data.replace(b'"update": 3', b'"update": 4')),
        ("checkpoint.json", lambda data: b""),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(half, whole, name, damage):
    path = half / "checkpoints/00000003" / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match="00000003 is damaged.*00000002"):
        assert latest(half).update == 2
    if not path.read_bytes():
        with pytest.warns(UserWarning, match="00000003 is damaged"):
            resume(half)
        assert_unbroken(half, whole)


def test_no_readable_checkpoint_is_an_error_and_changes_nothing(half):
    for path in half.glob("checkpoints/*/state.safetensors"):
        path.unlink()
    with pytest.raises(UsageError, match="no checkpoint can be read"):
        resume(half)
    assert len(folder.read_rows(half)) == 3


def test_a_newer_format_is_refused_by_name(half):
    (half / "checkpoints/00000003/checkpoint.json").write_text('{"format_version": 7}')
    (half / "config.json").write_text('{"a_key_of_the_future": 1}')
    with pytest.raises(UsageError, match="format version 7"):
        gtrxl.load(half)


def test_a_run_is_never_overwritten_nor_written_twice(half):
    with pytest.raises(UsageError, match="already holds a run"):
        train(SETTINGS, half)

    def second_writer():
        with pytest.raises(UsageError, match="another process is writing"):
            resume(half)
        return False

    assert resume(half, callback=after(4, second_writer)).status == "stopped"


def test_after_an_exception_a_gymnasium_run_goes_on_with_its_own_parts(tmp_path):
    parts = {"env": Counter, "optimizer": optax.rmsprop}
    with pytest.raises(RuntimeError, match="the simulator broke"):
        train({"core.kind": "none"}, tmp_path, **parts | {"env": lambda: Counter("raise", at=30)})
    assert latest(tmp_path).update == 2
    for name in parts:
        with pytest.raises(UsageError, match=f"its own {name}="):
            resume(tmp_path, **parts | {name: None})
    run = resume(tmp_path, **parts)
    assert run.metrics["global_step"].tolist() == [48, 96, 144, 192]
    assert latest(tmp_path).arrays["learner/returns/count"] == 192


def test_a_name_in_a_run_folder_is_imported_only_if_allowed(half, tmp_path_factory, monkeypatch):
    code = tmp_path_factory.mktemp("code")
    (code / "their_core.py").write_text("from gtrxl.nn import Memoryless as Theirs")
    monkeypatch.syspath_prepend(code)
    config = half / "config.json"
    config.write_text(config.read_text().replace('"kind": "none"', '"kind": "their_core:Theirs"'))
    for opener in (gtrxl.load, resume):
        with pytest.raises(UsageError, match="allow_import"):
            opener(half)
    assert "their_core" not in sys.modules
    assert gtrxl.load(half, allow_import=True).agent.num_params > 0


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*.*") if file.name != ".lock"}


@pytest.mark.parametrize("harm", ["checkpoints", '"num_steps": 6', '"num_steps": 24'])
def test_a_resume_that_would_erase_rows_is_refused_and_changes_nothing(half, harm):
    if harm == "checkpoints":
        (half / harm).rename(half / "elsewhere")
    else:
        config = half / "config.json"
        config.write_text(config.read_text().replace('"num_steps": 12', harm))
    before = contents(half)
    with pytest.raises(UsageError, match=r"no checkpoint in checkpoints/|updates had 48 steps"):
        resume(half)
    assert contents(half) == before


def test_a_run_whose_folder_is_moved_stops_and_leaves_the_next_one_alone(half, tmp_path):
    def replace_folder():
        half.rename(tmp_path / "moved")
        train(SETTINGS | {"seed": 2}, half, callback=after(1))
        theirs.update(contents(half))

    theirs = {}
    with pytest.raises(OSError, match="was moved or removed"):
        resume(half, callback=after(4, replace_folder))
    assert contents(half) == theirs != {}


@pytest.mark.parametrize(
    ("damage", "rows"),
    [
        (lambda text: text.replace("global_step", "glXbal_step", 1), 2),
        (lambda text: text.replace('epochs": 2', 'epochs": 3', 1), 3),
        (lambda text: text[: len(text) // 2], 1),
    ],
)
def test_damaged_metrics_are_named_and_the_rest_is_kept(half, damage, rows):
    (half / "metrics.jsonl").write_text(damage((half / "metrics.jsonl").read_text()))
    with pytest.warns(UserWarning, match="metrics.jsonl is damaged"):
        assert len(folder.read_record(half).rows) == rows


def test_the_folder_says_when_a_run_went_on_in_another_environment(half):
    config = half / "config.json"
    config.write_text(config.read_text().replace('"kwargs": {}', '"kwargs": {"old": 1}', 1))
    with pytest.raises(UsageError, match="is done: to go on on CartPole-v1, raise total"):
        resume(half, env="CartPole-v1", total_timesteps=3 * 48)
    with pytest.warns(UserWarning, match=r"goes on from update 3 on Other.*without env.kwargs"):
        resume(half, env=Other(), total_timesteps=4 * 48)
    assert Config.from_file(config).env == Config().env
    history = read_history(half)
    assert [(h["from_update"], h["env"]["id"], list(h["own_parts"])) for h in history] == [
        (0, SETTINGS["env.id"], []),
        (3, None, ["env"]),
    ]


def test_kwargs_do_not_reach_another_function_in_evaluation():
    def other(**kwargs):
        assert not kwargs
        return Counter()

    trainer, state = trainer_for({"core.kind": "none", "env.kwargs.at": 5}, Counter)
    with pytest.warns(UserWarning, match="were for Counter, so other does not get them"):
        assert gtrxl.evaluate(trainer.agent(state), other, 1).returns == [6]
    assert open_factory(trainer.agent(state), "tests.helpers:Counter", None)[1] == {"at": 5}


@pytest.mark.parametrize("how", ["hang", "exit"])
def test_an_environment_that_hangs_or_exits_leaves_a_saved_run(tmp_path, how):
    class Stuck(Counter):
        def step(self, action):
            if self.steps == 30 and how == "exit":
                sys.exit(0)
            if self.steps == 30:
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
                time.sleep(60)
            return super().step(action)

    ending = (RuntimeError, r"sys.exit\(0\)") if how == "exit" else (SystemExit, "143")
    with pytest.raises(ending[0], match=ending[1]):
        train({"core.kind": "none"}, tmp_path, env=Stuck)
    assert latest(tmp_path).update == 2


def test_an_interrupt_that_a_library_swallows_at_the_start_still_stops_the_run():
    class Swallowing(Counter):
        def reset(self, **options):
            if not self.steps and options.get("seed"):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.raise_signal(signal.SIGINT)
            return super().reset(**options)

    with pytest.raises(gtrxl.Interrupted) as raised:
        train({"core.kind": "none"}, env=Swallowing)
    assert raised.value.run.metrics == {}


def test_a_folder_that_cannot_be_synced_is_no_reason_to_stop(half, monkeypatch):
    def sync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync)
    assert resume(half).status == "done"


def test_a_damaged_row_costs_only_itself_and_an_id_stays_an_id(half):
    lines = (half / "metrics.jsonl").read_text().splitlines(keepends=True)
    unsaved = lines[2].replace('"global_step": 144', '"global_step": 192')
    (half / "metrics.jsonl").write_text("".join([lines[0], "\0\0\n", lines[2], unsaved]))
    with pytest.warns(UserWarning, match="line 2 .* is damaged"):
        assert gtrxl.load(half).metrics["global_step"].tolist() == [48, 144]
    with pytest.warns(UserWarning, match="line 2"):
        resume(half, env=SETTINGS["env.id"])
    assert latest(half).own_parts == {}


def test_an_environment_that_keeps_a_count_is_still_the_same_task(tmp_path):
    made = []

    def counted():
        made.append(len(made))
        return Counter()

    train({"core.kind": "none"}, tmp_path, env=counted)
    resume(tmp_path, env=counted, total_timesteps=5 * 48)
    first, second = (entry["own_code"] for entry in read_history(tmp_path))
    assert made
    assert first == second


def test_the_history_has_a_hash_of_named_parts_and_of_the_first_weights(
    half, tmp_path, monkeypatch
):
    def begun(name, **more):
        with starting(tiny(settings | more), tmp_path / name) as loop:
            return loop.stretch["own_code"]

    settings = SETTINGS | {"env.id": f"{__name__}:Other", "init_from": half}
    train(settings, tmp_path / "a", callback=after(1))
    code = read_history(tmp_path / "a")[0]["own_code"]
    assert code.keys() == {"env.id", "init_from"}
    assert begun("same", seed=1) == code
    assert begun("earlier", init_checkpoint=2)["init_from"] != code["init_from"]

    shutil.rmtree(half)
    resume(tmp_path / "a", allow_import=True, callback=after(2))
    monkeypatch.setattr(Other, "gravity", 1.0, raising=False)
    with pytest.warns(UserWarning, match="the task or its evaluation has changed"):
        resume(tmp_path / "a", allow_import=True, callback=after(3))
    _, same, changed = (entry["own_code"] for entry in read_history(tmp_path / "a"))
    assert same == code
    assert (changed["init_from"], changed["env.id"] == code["env.id"]) == (code["init_from"], False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "my.toml"}, "expected a dict of settings, but got 'my.toml'"),
        ({"callback": [print]}, r"callback must be a function of \(metrics, agent\)"),
        ({"callback": lambda metrics: None}, "callback must be"),
        ({"loggers": "nowhere"}, "nowhere is not built in"),
    ],
)
def test_a_wrong_argument_is_named_and_leaves_no_run(tmp_path, arguments, message):
    with pytest.raises(UsageError, match=message):
        gtrxl.train(**{"config": tiny(SETTINGS)} | arguments, run_dir=tmp_path)
    assert not list(tmp_path.iterdir())
