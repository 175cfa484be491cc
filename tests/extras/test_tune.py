"""Tuning, with the real Optuna. One program is compiled, and every test trains it."""

import io
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tqdm import tqdm

import gtrxl
from gtrxl.cli.studies import tune_command
from gtrxl.errors import UsageError
from gtrxl.storage.folder import read_metrics
from gtrxl.storage.history import read_history
from gtrxl.study import store, tuning
from gtrxl.study.curves import Pruning
from gtrxl.study.defaults import Defaults
from gtrxl.study.files import Source
from gtrxl.study.sources import Sources
from gtrxl.study.spec import Planner
from gtrxl.study.tuning import plan_searches
from tests.study.conftest import TINY, Inline, faulty_study

ROOT = Path(__file__).parents[1]
RATE = "ppo.learning_rate"
STUDY = {
    "seeds": [0, 1],
    "base": TINY | {"total_timesteps": 128, "env.id": "gtrxl/RepeatAfterMe-v0", "env.kwargs": {}},
    "tune": {
        "samples": 6,
        "parallel": 3,
        "prune": True,
        "metric": "losses/entropy",  # which falls with the rate, where a return would be noise
        "minimize": True,
        RATE: {"log_uniform": [1e-4, 1e-1]},
        "core.memory_length": {"choice": [4, 8]},  # this core has none
    },
    "variants": {"plain": {}, "own": {"tune": {"ppo.gamma": {"choice": [0.5, 0.9]}}}},
}
del STUDY["base"]["env.kwargs.length"]


def tune(study, out, pool=None):
    return gtrxl.tune(study, out, executor=pool or Inline(), progress=False)


def with_tune(**changes):
    return STUDY | {"tune": STUDY["tune"] | changes}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return tune(STUDY, tmp_path_factory.mktemp("tuned"))


def test_each_variant_gets_the_same_budget_and_its_own_space(tuned):
    table = pd.read_csv(tuned.dir / "tuning.csv")
    assert table.groupby("variant").size().to_dict() == {"own": 6, "plain": 6}
    assert table.groupby("variant")["ppo.gamma"].count().to_dict() == {"own": 6, "plain": 0}
    assert "core.memory_length" not in table
    assert table[RATE].between(1e-4, 1e-1).all()
    assert table[RATE].nunique() >= 6


def test_poor_samples_are_pruned_and_the_best_wins(tuned):
    assert {row["status"] for row in tuned.samples} == {"done", "pruned"}
    for row in tuned.samples:
        metrics = read_metrics(tuned.dir / "search" / "trials" / row["runs"])
        assert metrics["global_step"][-1] == row["steps"]
        assert len(read_history(tuned.dir / "search" / "trials" / row["runs"])) == 1  # no pause
        assert (row["steps"] < 128) == (row["status"] == "pruned")
        assert row["score"] == pytest.approx(metrics["losses/entropy"][-1])
    for winner in tuned.winners:
        rivals = [row for row in tuned.samples if row["variant"] == winner["variant"]]
        assert winner["score"] == min(row["score"] for row in rivals if row["status"] == "done")


def test_the_winners_run_on_fresh_seeds_and_are_a_study(tuned):
    assert all("-seed1000-" in row["runs"] for row in tuned.samples)
    trials = gtrxl.Study.from_file(tuned.dir / "winners.json").trials
    assert [(t.variant, t.seed, t.config.ppo.learning_rate) for t in trials] == [
        (row["variant"], seed, row[RATE]) for row in tuned.winners for seed in (0, 1)
    ]
    assert [(row["run"], row["status"]) for row in tuned.rows] == [(t.name, "done") for t in trials]


def test_a_second_call_trains_nothing(tuned):
    again = tune(STUDY, tuned.dir, pool := Inline())
    assert (again.samples, pool.trials) == (tuned.samples, [])


def test_a_search_that_is_stopped_again_and_again_loses_nothing(tuned, tmp_path):
    def stop():
        stretches.append(None)
        if len(stretches) in (2, 5):
            raise KeyboardInterrupt

    study, stretches = STUDY | {"seeds": [0], "variants": {"plain": {}}}, []
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            tune(study, tmp_path, Inline(stop))
    samples = tune(study, tmp_path, Inline(stop)).samples
    assert [row | {"ppo.gamma": None} for row in samples] == tuned.samples[:6]
    assert len(stretches) == len(samples) + 1


def test_each_task_has_its_own_winner_and_more_samples_keep_the_first(tmp_path):
    tasks = {"brief": {"total_timesteps": 32}, "longer": {"total_timesteps": 64}}
    study = with_tune(samples=1, seeds=[7, 8], prune=False) | {"tasks": tasks, "seeds": [0]}
    del study["variants"]
    first = tune(study, tmp_path)
    study["tune"]["samples"] = 2
    second = tune(study, tmp_path, pool := Inline())
    assert [row["runs"] for row in second.samples[::2]] == [row["runs"] for row in first.samples]
    assert [trial.sample for trial in pool.trials if trial.seed] == [1] * 4
    trials = gtrxl.Study.from_file(tmp_path / "winners.json").trials
    assert [(t.task, t.config.total_timesteps, t.config.ppo.learning_rate) for t in trials] == [
        (row["task"], row["steps"], row[RATE]) for row in second.winners
    ]


def test_the_winners_keep_a_matched_width(tmp_path):
    variants = {"plain": {}, "matched": {"match_params": "plain"}}
    study = with_tune(samples=1) | {"variants": variants, "seeds": [0]}
    plain, matched = tune(study, tmp_path).rows
    assert plain["num_params"] == matched["num_params"]
    assert (
        json.loads((tmp_path / "winners.json").read_text())["variants"]["matched"]["core.embed_dim"]
        == 8
    )


def search_of(study):
    return plan_searches(Planner(Source.of(study, Defaults.today())))[0]


def finish(search, drawn, score):
    sample = search.ask(drawn)
    sample.scores = dict.fromkeys((0.25, 0.5, 1), score(sample.settings))
    sample.status = "done"
    return sample


def test_the_sampler_closes_in_on_the_best():
    search, drawn = search_of(with_tune(samples=40)), []
    samples = [finish(search, drawn, lambda s: abs(math.log10(s[RATE]) + 3.5)) for _ in range(40)]
    assert sorted(s.scores[1] for s in samples[20:])[10] < 0.5  # at random, the median miss is 1


def test_no_config_is_tried_twice_while_others_remain():
    ranges = {"core.gate": {"choice": ["gru", "residual"]}, "core.gate_bias": {"choice": [0, 1, 2]}}
    tune = {"samples": 10, RATE: {"choice": [0.1, 0.2]}} | ranges
    search, drawn = search_of({"base": {"env.id": "A-v0"}, "tune": tune}), []
    names = [finish(search, drawn, lambda s: s[RATE]).trials[0].name for _ in range(10)]
    assert len(set(names[:8])) == len(set(names)) == 8  # a residual has no bias


def test_by_default_a_late_learner_is_not_pruned():
    study = with_tune()
    del study["tune"]["prune"]
    for search, pruned in [(search_of(study), False), (search_of(STUDY), True)]:
        drawn, steps = [], np.array([32, 64, 96, 128])
        for _ in range(3):
            config = finish(search, drawn, lambda s: 0.5).trials[0].config
        late = {"global_step": steps, "losses/entropy": np.array([0.7, 0.7, 0.7, 0.1])}
        scores = search.ask(drawn).pruning.scores(config, [late])
        assert scores == ({0.25: 0.7} if pruned else {1: 0.1})


def test_a_seed_that_falls_behind_goes_on_if_its_samples_mean_does_not(tmp_path):
    search = search_of(with_tune(seeds=[7, 8]))
    sample = search.ask([{RATE: 1.0}])
    runs = [gtrxl.train(trial.config, progress=False).metrics for trial in sample.trials]
    early = [run["losses/entropy"][0] for run in runs]
    sample.pruning = Pruning(search.options, {0.25: (np.mean(early) + max(early)) / 2})
    (tmp_path / store.LOCK).touch()
    tuning._train([sample], tmp_path, Sources(False), pool := Inline(), tqdm(disable=True))
    assert [trial.seed for trial in pool.trials] == [7, 8, 7 + np.argmax(early)]
    assert sample.scores[1] == pytest.approx(np.mean([run["losses/entropy"][-1] for run in runs]))


def test_a_tuning_of_the_first_format_is_retraced_without_training(tmp_path):
    stored = Path(shutil.copytree(ROOT / "formats" / "study_v1_tuned", tmp_path / "stored"))
    names = ("tuning.csv", "winners.json", "results.csv")
    before = [(stored / "out" / name).read_text() for name in names]
    for _ in range(2):
        tune(stored / "study.toml", stored / "out", pool := Inline())
        assert pool.trials == []
        table = pd.read_csv(stored / "out" / "tuning.csv")
        pd.testing.assert_frame_equal(table, pd.read_csv(io.StringIO(before[0])))
        assert json.loads((stored / "out" / names[1]).read_text()) == json.loads(before[1])
        assert (stored / "out" / names[2]).read_text() == before[2]


def test_each_stored_config_is_read_once_however_many_rounds(tuned, monkeypatch):
    read, real = [], store.stored_digest
    monkeypatch.setattr(store, "stored_digest", lambda folder: read.append(folder) or real(folder))
    tune(STUDY, tuned.dir)
    assert len(read) == len(set(read)) == 12 + 4


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ({"ppo.update_epochs": {"uniform": [1, 8]}}, r"ppo.update_epochs is 3\.2"),
        (
            {"core.embed_dim": {"choice": [48, 16]}, "core.num_heads": {"choice": [2, 3]}},
            r"num_heads \(3\) must divide core.embed_dim \(16\)",
        ),
    ],
)
def test_samples_that_would_fail_are_found_before_any_trains(ranges, message, tmp_path):
    study = {"base": {"env.id": "CartPole-v1"}, "tune": {"samples": 2} | ranges}
    (file := tmp_path / "study.json").write_text(json.dumps(study))
    for flags in (["--dry-run"], ["--out", str(tmp_path / "out")]):
        with pytest.raises(UsageError, match=message):
            tune_command([str(file), *flags])
    assert list(tmp_path.iterdir()) == [file]


def test_the_command_records_failures_and_tries_them_again(tmp_path, capsys):
    study = faulty_study(tmp_path, [0], ["raise", "overflow"])
    study["tune"] = {"samples": 3, "prune": False, RATE: {"uniform": [0.01, 0.1]}}
    (file := tmp_path / "study.json").write_text(json.dumps(study))
    assert tune_command([str(file), "--out", str(tmp_path / "out"), "--workers", "1"]) == 1
    assert "the simulator broke" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "out" / "tuning.csv")
    assert table.status.tolist() == ["failed", "diverged", "done"]
    assert [row["status"] for row in tune(file, tmp_path / "out").samples][:2] == [
        "done",
        "diverged",
    ]


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ({"base": TINY}, "tune.samples is not set"),
        ({"base": TINY, "tune": {"samples": 2}}, "no setting to tune"),
        (STUDY | {"grid": {"ppo.vf_coef": [1]}}, "no grid or random"),
        (STUDY | {"variants": {"v": {RATE: 0.1}}}, "set by both variant v and tune"),
        (STUDY | {"variants": {"v": {"env.id": "gtrxl/Absent-v0"}}}, "Absent"),
        (with_tune(seeds=[1]), "fresh seeds"),
        (with_tune(samples=10**9), "10,000"),
        (with_tune(trials=3), "it has no 'trials'"),
        (with_tune(prune="no"), "true or false"),
        (with_tune(score="last"), "'final' or 'best'"),
        (with_tune(total_timesteps={"choice": [1, 2]}), "same budget"),
        (with_tune(**{"ppo.gama": {"choice": [1]}}), "ppo.gamma"),
        (with_tune(**{"ppo.gae_lambda": {"uniform": [0.5, 2]}}), "ppo.gae_lambda is 2"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(study, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tune(study, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_metric_that_no_run_logs_is_named(tuned):
    with pytest.raises(UsageError, match="no run has logged 'entropy'"):
        tune(with_tune(metric="entropy"), tuned.dir)


def test_without_optuna_the_message_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(UsageError, match="pip install optuna"):
        tune(STUDY, tmp_path)


def test_the_stages_of_a_curriculum_are_not_ranked_together(tmp_path):
    curriculum = {"argument": "length", "values": [2, 3], "threshold": 1}
    study = {"base": {"env": {"id": "gtrxl/TMaze-v0", "curriculum": curriculum}}}
    study["tune"] = {"samples": 2, "ppo.gamma": {"uniform": [0, 1]}}
    with pytest.raises(gtrxl.UsageError, match="runs end on different tasks"):
        gtrxl.tune(study, tmp_path)
