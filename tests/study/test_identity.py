"""A trial is trained once: across renames, bookkeeping, new settings and releases."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from gtrxl import Config
from gtrxl.config.files import read_file
from gtrxl.config.presets import PRESETS
from gtrxl.errors import UsageError
from gtrxl.storage.folder import read_metrics
from gtrxl.study import Study, defaults, jobs, load_results, report, store, sweep
from gtrxl.study.identity import stored_config
from gtrxl.study.reporting import figures
from gtrxl.study.spec import plan
from tests.study.conftest import Inline

RELEASED = Path(__file__).parents[1] / "formats" / "study_v1"
STUDY = read_file(RELEASED / "study.toml")
SWEPT = sorted(f.name for f in RELEASED.parent.glob("study_*") if not (f / "out/search").exists())
PLAIN, FAST = STUDY["variants"].values()


@pytest.fixture
def out(tmp_path):
    return Path(shutil.copytree(RELEASED / "out", tmp_path / "out"))


def scores(results):
    return [(row["run"], row["status"], row["final_return"]) for row in results.rows]


def assert_nothing_trains(study, out):
    before, pool = scores(load_results(out)), Inline()
    assert scores(sweep(study, out, executor=pool, progress=False)) == before
    assert pool.trials == []


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"variants": {"renamed": PLAIN, "this too": FAST}},
        {"variants": {"plain": {"checkpoint_every": 7}, "Fast rate": {"ppo": FAST["ppo"]}}},
        {"base": STUDY["base"] | {"check_memory": False, "loggers": ["tensorboard"]}},
    ],
)
def test_a_released_folder_trains_nothing_again(out, changes):
    assert_nothing_trains(STUDY | changes, out)


@pytest.mark.parametrize("name", SWEPT)
def test_added_seeds_get_the_settings_of_the_stored_ones(name, tmp_path):
    out = Path(shutil.copytree(RELEASED.with_name(name) / "out", tmp_path / "out"))
    study = read_file(RELEASED.with_name(name) / "study.toml")
    for spelling in (study, Study.from_dict(study)):  # the second finds the folder rewritten
        assert_nothing_trains(spelling, out)
    stored = {row["variant"]: out / "trials" / row["run"] for row in load_results(out).rows}
    for trial in plan(study | {"seeds": [7]}, store.read_defaults(out)).trials:
        old = stored_config(stored[trial.variant])
        assert trial.config == old.updated({"seed": 7})


def test_a_folder_of_the_first_format_takes_a_newer_setting(out):
    study = STUDY | {"variants": {"new": {"inputs.normalize_obs": "auto", "env.text_features": 8}}}
    config = plan(study, store.read_defaults(out)).trials[0].config
    assert (config.inputs.normalize_obs, config.env.text_features) == ("auto", 8)


def test_nested_arguments_are_laid_over_each_other_as_when_the_folder_began(out, tmp_path):
    study = {"base": {"env": {"id": "A-v0", "kwargs": {"maze": {"rows": 1, "columns": 2}, "n": 3}}}}
    study["variants"] = {"v": {"env.kwargs.maze": {"rows": 4}}}
    old, new = (plan(study, store.read_defaults(f)).trials[0] for f in (out, tmp_path / "new"))
    assert old.config.env.kwargs == {"maze": {"rows": 4}, "n": 3}
    assert new.config.env.kwargs == {"maze": {"rows": 4, "columns": 2}, "n": 3}


def test_a_folder_keeps_its_defaults_and_presets_when_todays_change(tiny, tmp_path, monkeypatch):
    study = {"base": tiny | {"total_timesteps": 32}}
    with monkeypatch.context() as earlier:
        then = Config.from_dict({"ppo.clip_coef": 0.3})
        earlier.setattr(defaults, "Config", lambda: then)
        earlier.setitem(PRESETS, "cue", {"ppo.gamma": 0.25})
        store.write_record(tmp_path / store.DEFAULTS, defaults.Defaults.today())
    study["base"]["preset"] = "cue"
    sweep(Study.from_dict(study), tmp_path, executor=(pool := Inline()), progress=False)
    [ppo] = [trial.config.ppo for trial in pool.trials]
    assert (ppo.clip_coef, ppo.gamma, ppo.vf_coef) == (0.3, 0.25, Config().ppo.vf_coef)
    assert_nothing_trains(study, tmp_path)


def test_a_released_folder_has_a_report(out):
    returns = [row["final_return"] for row in load_results(out).rows]
    made = report(out)
    assert [row["method"] for row in made.rows] == ["plain", "Fast rate"]
    assert [row["iqm"] for row in made.rows] == pytest.approx(
        [sum(returns[:2]) / 2, sum(returns[2:]) / 2]
    )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data.replace(b"global_step", b"global_stop", 1),
        lambda data: data.replace(b"charts/episodes", b"charts/episode\xff", 1),
        lambda data: data.replace(b"\n", b" ", 1),
    ],
)
def test_damaged_metrics_are_named_and_the_rest_is_reported(out, damage, monkeypatch):
    monkeypatch.setattr(figures, "render", lambda name, groups: {f"{name}.png": bytes(24)})
    before, file = report(out), out / "trials" / load_results(out).rows[0]["run"] / "metrics.jsonl"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(UserWarning, match=r"metrics\.jsonl is damaged"):
        made, curves = report(out, threshold=0), load_results(out).curves()
    assert str(file) in made.notes[-1]
    assert [row["iqm"] for row in made.rows] == [row["iqm"] for row in before.rows]
    assert sum(row["run"] != file.parent.name for row in curves) == 12
    assert_nothing_trains(STUDY, out)


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_a_run_whose_last_metrics_are_lost_is_not_scored_by_earlier_ones(out):
    first, second = (out / "trials" / row["run"] for row in load_results(out).rows[:2])
    (file := first / "metrics.jsonl").write_bytes(file.read_bytes()[:-20])
    [row, _] = report(out, metric="losses/entropy").rows
    assert row["mean"] == pytest.approx(read_metrics(second)["losses/entropy"][-1])


def test_a_half_finished_trial_goes_on_under_a_new_name_and_new_bookkeeping(out):
    folder = out / "trials" / load_results(out).rows[2]["run"]
    (folder / "trial.json").unlink()
    shutil.rmtree(folder / "checkpoints" / "00000004")
    before = (folder / "metrics.jsonl").read_text().splitlines()

    study, pool = STUDY | {"variants": {"new": FAST | {"checkpoint_every": 3}}}, Inline()
    results = sweep(study, out, executor=pool, progress=False)
    assert [trial.name for trial in pool.trials] == [folder.name]
    assert [row["status"] for row in results.rows] == ["done", "done"]
    after = (folder / "metrics.jsonl").read_text().splitlines()
    assert (after[:2], len(after)) == (before[:2], 4)
    assert (folder / "checkpoints" / "00000003").is_dir()
    assert_nothing_trains(study, out)


@pytest.mark.parametrize("finished", [False, True])
def test_a_folder_that_holds_another_run_is_refused(out, tmp_path, monkeypatch, finished):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    trial = plan(STUDY, store.read_defaults(out)).trials[0]
    folder = (out / "trials" / load_results(out).rows[0]["run"]).rename(out / "trials" / trial.name)
    file = folder / "config.json"
    theirs = json.dumps(trial.config.updated({"core.kind": "planted:Core"}).to_dict())
    file.write_text(theirs)
    if not finished:
        file.with_name("trial.json").unlink()
    with pytest.raises(UsageError, match=f"{trial.name}.config.json is not the config"):
        sweep(STUDY, out, executor=Inline(), progress=False)
    (out / ".sweep.lock").touch()
    assert "is not the config" in jobs.run_trials([trial], out)[0].error  # a worker looks again
    assert "planted" not in sys.modules
    assert file.read_text() == theirs


def test_a_trial_whose_config_is_damaged_is_not_trained_again_in_silence(out):
    (out / "trials" / load_results(out).rows[0]["run"] / "config.json").write_text("{")
    with pytest.raises(UsageError, match="is not the config"):
        sweep(STUDY, out, executor=Inline(), progress=False)


@pytest.mark.parametrize("damage", [lambda text: text[:200], lambda t: t.replace("seed", "seed?")])
def test_a_damaged_list_of_trials_is_mended_as_advised(out, damage):
    before, file = scores(load_results(out)), out / "sweep.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(UsageError, match=r"sweep\.json is damaged\. Sweep the study .* again"):
        report(out)
    with pytest.warns(UserWarning, match=r"sweep\.json is damaged"):
        assert scores(sweep(STUDY, out, executor=(pool := Inline()))) == before
    file.unlink()
    assert scores(sweep(STUDY, out, executor=pool)) == before
    assert pool.trials == []
