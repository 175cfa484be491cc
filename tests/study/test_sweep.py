import json
import shutil
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from signal import SIGINT, SIGTERM, raise_signal

import jax
import pandas as pd
import psutil
import pytest
from filelock import FileLock
from tqdm import tqdm

import gtrxl
from gtrxl.cli.studies import sweep_command
from gtrxl.errors import UsageError
from gtrxl.storage.files import claim
from gtrxl.storage.folder import read_record
from gtrxl.study import jobs, load_results, report, scheduling, store, sweep
from gtrxl.study.workers import Workers
from tests.study.conftest import Inline, Pretend, faulty_study


def test_failures_are_recorded_and_a_second_sweep_mends_what_it_can(tiny, tmp_path, capsys):
    study = faulty_study(tmp_path, [0, 1, 2, 3], ["none", "raise", "overflow", "exit"])
    file, out = tmp_path / "study.json", tmp_path / "out"
    file.write_text(json.dumps(study))
    assert sweep_command([str(file), "--out", str(out), "--workers", "1"]) == 1
    printed = capsys.readouterr()
    assert "the simulator broke" in printed.out
    assert "4/4" in printed.err
    table = pd.read_csv(out / "results.csv")
    assert table.status.tolist() == ["done", "failed", "failed", "failed"]
    assert table.diverged.tolist() == [False, False, True, False]
    assert "exited with status 7" in table.error[3]
    assert "faulty.py" in (out / "trials" / f"{table.run[1]}.log").read_text()
    before = load_results(out).curves()

    pool = Inline()
    results = sweep(file, out, executor=pool, progress=False)
    assert [trial.seed for trial in pool.trials] == [1, 3]
    assert [row["seed"] for row in results.failed] == [2]
    for seed in (1, 3):  # resumed: the early updates are the very same, and none is there twice
        old, new = (pd.DataFrame(c).query(f"seed == {seed}") for c in (before, results.curves()))
        assert new.global_step.tolist() == list(range(8, 65, 8))
        assert new["time/elapsed"].tolist()[:4] == old["time/elapsed"].tolist()[:4]
    [row] = report(out).rows
    assert (row["done"], row["divergence_rate"]) == (3, 0.25)


def test_ones_own_parts_are_swept_on_a_worker(tiny, tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("parts.py"), tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    base = tiny | {"total_timesteps": 32, "core": {"embed_dim": 4, "num_heads": 1, "num_layers": 3}}
    grid = {
        "core.gate": ["mine:Gate"],
        "core.position": ["mine:Bias"],
        "encoder.kind": ["mine:Encoder"],
        "network": ["mine:network"],
        "aux.seven.kind": ["mine:Seven"],
        "algorithm": ["mine:Algorithm"],
        "optimizer.kind": ["mine:still"],
        "loggers": [["mine:Logger"], ["mine:OtherLogger"]],
    }
    results = sweep({"base": base, "grid": grid}, "out", workers=1, progress=False)
    [row], [metrics] = results.rows, results.curves()
    assert (row["error"], row["core.gate"]) == (None, "mine:Gate")
    assert row["num_params"] // 1000 == 112  # the encoder, and one layer's bias and two gates
    assert (metrics["losses/aux_seven"], metrics["losses/mine"]) == pytest.approx((7, 3))
    folder = store.run_dir(results.dir, row["run"])
    assert [(folder / name).read_text() for name in ("Logger", "OtherLogger")] == ["32", "32"]
    arrays = read_record(folder).last.arrays
    assert not any(x.any() for x in arrays.values() if x.size == 1000)  # no weight moved


def test_a_trial_waits_for_the_worker_of_an_earlier_sweep(tiny, tmp_path):
    [trial] = gtrxl.Study.from_dict({"base": tiny}).trials
    folder = store.run_dir(tmp_path, trial.name)
    (tmp_path / store.LOCK).touch()
    with ThreadPoolExecutor(1) as thread:
        with claim(folder / ".trial.lock"), claim(folder / ".lock"):
            assert not wait(
                [running := thread.submit(jobs.run_trials, [trial], tmp_path)], 0.5
            ).done
            assert not (folder / "config.json").exists()
        assert running.result()[0].status == "done"


def test_many_trials_compile_once_and_keep_memory_flat(tiny, tmp_path):
    compiled, seen = [], []

    def listener(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            compiled.append(event)

    pool = Inline(lambda: seen.append((len(compiled), psutil.Process().memory_info().rss)))
    base = tiny | {"core": {"kind": "none", "embed_dim": 6}}  # no other test compiles this
    study = {"seeds": range(4), "base": base, "grid": {"ppo.learning_rate": [1e-3, 1e-2]}}
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        results = sweep(study, tmp_path, executor=pool, progress=False)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert [row["status"] for row in results.rows] == ["done"] * 8
    assert 0 < seen[0][0] == seen[-1][0]
    assert seen[-1][1] - seen[2][1] < 30e6


def test_a_sweep_runs_only_what_its_folder_lacks(tiny, tmp_path):
    def run(**sections):
        pool = Inline()
        results = sweep({"base": tiny} | sections, tmp_path, executor=pool, progress=False)
        return results.rows, [trial.seed for trial in pool.trials]

    rows, ran = run(seeds=[0, 1])
    assert ran == [0, 1]
    trained = gtrxl.load(store.run_dir(tmp_path, rows[1]["run"]))
    assert trained.config.seed == 1
    assert rows[1]["final_return"] == pytest.approx(trained.final_return)
    assert rows[1]["num_params"] == trained.agent.num_params

    assert run(seeds=[0, 1]) == (rows, [])
    assert run(seeds=[0, 1, 2])[1] == [2]
    changed, ran = run(seeds=[0], base=tiny | {"total_timesteps": 64})
    assert (ran, [row["steps"] for row in changed]) == ([0], [64])
    assert len(pd.read_csv(tmp_path / "results.csv")) == 1

    shutil.rmtree(store.run_dir(tmp_path, rows[0]["run"]))
    (store.run_dir(tmp_path, rows[1]["run"]) / "trial.json").write_text("{")
    with pytest.warns(UserWarning, match=r"trial\.json is damaged"):
        again, ran = run(seeds=[0, 1])
    assert ran == [0, 1]
    assert [row["final_return"] for row in again] == [row["final_return"] for row in rows]


def test_an_interrupted_sweep_fails_no_trial_and_can_go_on(tiny, tmp_path):
    def interrupt():
        if len(pool.trials) == 2:
            raise KeyboardInterrupt

    study, pool = {"base": tiny, "seeds": [0, 1]}, Inline(interrupt)
    with pytest.raises(KeyboardInterrupt):
        sweep(study, tmp_path, executor=pool, progress=False)
    assert "failed" not in set(pd.read_csv(tmp_path / "results.csv").status)
    results = sweep(study, tmp_path, executor=Inline(), progress=False)
    assert [row["status"] for row in results.rows] == ["done", "done"]


@pytest.mark.parametrize(("number", "stop"), [(SIGTERM, SystemExit), (SIGINT, KeyboardInterrupt)])
def test_a_signal_leaves_the_table_true(tiny, tmp_path, number, stop):
    pool = Pretend(lambda: raise_signal(number))
    with pytest.raises(stop):
        sweep({"base": tiny, "seeds": [0, 1]}, tmp_path, executor=pool, progress=False)
    assert pd.read_csv(tmp_path / "results.csv").status.tolist() == ["done", "pending"]


def test_law_11_trials_from_before_and_after_a_change_of_code_are_not_mixed(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_core.py").write_text("from own_parts import Core")
    (parts := tmp_path / "own_parts.py").write_text("from gtrxl.nn import Memoryless as Core\n")
    base = tiny | {"core": {"kind": "own_core:Core", "embed_dim": 8}, "total_timesteps": 32}

    def trained(seeds, line="", **options):
        parts.write_text(parts.read_text() + line)
        study, pool = {"base": base, "seeds": range(seeds)}, Pretend()
        sweep(study, tmp_path / "out", executor=pool, progress=False, **options)
        return [trial.seed for trial in pool.trials]

    assert trained(1) == [0]
    assert trained(2, "# a comment\n") == [1]
    with pytest.warns(UserWarning, match="own_core:Core has changed since 2 trial"):
        assert trained(2, "RATE = 2\n") == []
    with pytest.raises(UsageError, match=r"own_core:Core has changed.*--accept-changes"):
        trained(3)
    assert len(load_results(tmp_path / "out").rows) == 2
    assert trained(3, accept_changes=True) == [2]
    assert trained(4) == [3]


def test_law_11_seeds_start_from_the_same_weights(tiny, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    gtrxl.train(tiny, source, progress=False)
    base = {key: x for key, x in tiny.items() if key != "core"} | {"init_from": source}

    def train_source_on():
        gtrxl.resume(source, total_timesteps=512, progress=False)

    study = {"base": base, "seeds": [0, 1]}
    first, second = sweep(study, out, executor=Inline(train_source_on), progress=False).rows
    assert first["num_params"] == gtrxl.load(source).agent.num_params  # it took the source's core
    assert "has changed since the study began" in second["error"]
    with pytest.raises(UsageError, match=r"init_from .*source has changed since 1 trial"):
        sweep(study, out, executor=Inline(), progress=False)
    assert not sweep(study, out, executor=Inline(), progress=False, accept_changes=True).failed


def test_a_broken_executor_fails_the_remaining_trials(tiny, tmp_path):
    class Breaking(Pretend):
        def submit(self, function, /, *args):
            if self.trials:
                raise RuntimeError("no more")
            return super().submit(function, *args)

    results = sweep({"base": tiny, "seeds": [0, 1]}, tmp_path, executor=Breaking(), progress=False)
    assert [row["error"] for row in results.rows] == [None, "RuntimeError: no more"]


def test_nothing_starts_unless_every_trial_can(tiny, tmp_path):
    study = {"base": tiny, "variants": {"good": {}, "bad": {"env.kwargs.lenght": 3}}}
    with pytest.raises(UsageError, match=r"variant bad: .*lenght"):
        sweep(study, tmp_path / "out", executor=Inline(), progress=False)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "study.json").write_text(json.dumps(study))
    with pytest.raises(UsageError, match="variant bad"):
        sweep_command([str(tmp_path / "study.json"), "--dry-run"])


def test_a_dry_run_lists_the_trials_and_writes_nothing(tiny, tmp_path, capsys):
    file = tmp_path / "study.json"
    file.write_text(json.dumps({"base": tiny, "seeds": [4, 5]}))
    assert sweep_command([str(file), "--out", str(tmp_path / "out"), "--dry-run"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[1:3]] == [["base", "4"], ["base", "5"]]
    assert list(tmp_path.iterdir()) == [file]


def test_a_folder_in_other_use_is_refused(tiny, tmp_path):
    with FileLock(tmp_path / store.LOCK), pytest.raises(UsageError, match="another sweep"):
        sweep({"base": tiny}, tmp_path, executor=Inline())
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(UsageError, match="choose another folder"):
        sweep({"base": tiny}, tmp_path)
    with pytest.raises(UsageError, match="cannot write"):
        sweep({"base": tiny}, tmp_path / "results.csv", executor=Inline())
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_a_worker_that_cannot_see_the_folder_says_so(tmp_path):
    with pytest.raises(UsageError, match="must share"):
        jobs.run_trials([], tmp_path / "elsewhere")


def test_few_workers_compile_each_program(tmp_path):
    class Uneven(Workers):
        """Two workers in name only. The second is still at its first trial when the rest end."""

        def __init__(self):
            self.count, self.calls = 2, []

        def submit(self, function, batch, *args):
            self.calls.append((batch[0].config.core.kind, batch[0].seed, future := Future()))
            for _, _, waiting in self.calls if len(self.calls) == 6 else []:
                if not waiting.done():
                    waiting.set_result([store.Ending("done")])
            if len(self.calls) not in (2, 6):
                future.set_result([store.Ending("done")])
            return future

    study = {"base": {"env.id": "A-v0"}, "seeds": range(3), "grid": {"core.kind": ["gru", "lstm"]}}
    trials = sorted(gtrxl.Study.from_dict(study).trials, key=lambda trial: trial.seed)
    scheduling.run(pool := Uneven(), trials, tmp_path, tqdm(disable=True), vmap_seeds=False)
    order = [f"{kind}{seed}" for kind, seed, _ in pool.calls]
    assert order == ["gru0", "lstm0", "gru1", "gru2", "lstm2", "lstm1"]
