"""Warm starts, frozen parts, and the checkpoints that are kept."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import gtrxl
from gtrxl import UsageError
from gtrxl.storage.folder import read_record
from gtrxl.storage.source import with_source
from tests.helpers import assert_same, tiny, train

SETTINGS = {
    "env.id": "gtrxl/StatelessCartPole-v0",
    "total_timesteps": 8 * 48,
    "core.kind": "none",
    "inputs": {"prev_actions": 1, "normalize_obs": True},
    "eval": {"every": 1, "num_episodes": 16, "deterministic": False},
    "keep_checkpoints": [1],
    "keep_every": 3,
    "ppo.learning_rate": 0.05,
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A run that had no folder until it was saved, and its agent after each update."""
    agents = [None]
    run = train(SETTINGS, callback=lambda _, agent: agents.append(agent))
    return run.save(tmp_path_factory.mktemp("runs") / "source"), agents


def updates_in(run):
    return sorted(int(path.name) for path in (run.run_dir / "checkpoints").iterdir())


def test_the_best_and_the_chosen_checkpoints_are_kept(source, tmp_path):
    saved, agents = source
    scores = saved.metrics["eval/episodic_return"]
    best = 8 - int(scores[::-1].argmax())
    assert len(set(scores)) > 2
    for run in (saved, train(SETTINGS, tmp_path / "a"), saved.save(tmp_path / "b")):
        assert {1, 3, 6, 8, best} <= set(updates_in(run)) <= {1, 3, 6, 7, 8, best}
        for which, update in (("best", best), (3, 3), ("6", 6), (None, 8)):
            record = read_record(run).at(which or "last")
            assert (record.update, len(record.rows)) == (update, update)
    assert_same(gtrxl.load(saved.run_dir, checkpoint=3).agent.variables, agents[3].variables)
    with pytest.raises(UsageError, match=r"no checkpoint of update 99, only of \[1, "):
        gtrxl.load(saved.run_dir, checkpoint=99)
    with pytest.raises(UsageError, match="checkpoint is 'bets': expected last, best"):
        gtrxl.load(saved.run_dir, checkpoint="bets")
    with pytest.raises(UsageError, match="already holds a run"):
        saved.save(tmp_path / "a")


def test_a_saved_run_resumes_bit_for_bit(source, tmp_path):
    gtrxl.load(source[0].run_dir, checkpoint=3).save(tmp_path)
    assert_same(gtrxl.resume(tmp_path, progress=False).agent.variables, source[1][8].variables)


def test_a_warm_start_takes_weights_and_statistics_and_holds_what_is_frozen(source, tmp_path):
    folder, start = shutil.copytree(source[0].run_dir, tmp_path / "gone"), source[1][6].variables
    settings = SETTINGS | {"init_from": folder, "init_checkpoint": 6, "eval": {}, "seed": 1}
    settings |= {"freeze": ["encoder.mlp", "normalizer"], "optimizer.kind": "adamw"}
    first = train(settings, tmp_path / "run", callback=lambda *_: False)
    assert first.metrics["global_step"].tolist() == [48]
    assert first._checkpoints[-1].arrays["learner/returns/count"] == 7 * 48
    shutil.rmtree(folder)
    end = gtrxl.resume(tmp_path / "run", progress=False).agent.variables
    assert_same(end["batch_stats"], start["batch_stats"])
    assert_same(*(v["params"]["encoder"]["mlp"] for v in (end, start)))
    assert (np.subtract(*(v["params"]["encoder"]["project"]["bias"] for v in (end, start)))).any()


def test_weights_that_do_not_fit_are_named_and_start_afresh(source):
    run, other = source[0], {"env.id": "gtrxl/RepeatAfterMe-v0", "inputs.prev_actions": 2}
    trainer = gtrxl.Trainer(run.config.updated(other | {"init_from": run.run_dir}))
    with pytest.warns(
        UserWarning, match=r"encoder/mlp/dense_0/kernel: \(4, 8\) there, \(6, 8\) here"
    ):
        params = trainer.init(jax.random.key(0)).learner.variables["params"]
    assert not params["encoder"]["mlp"]["dense_0"]["bias"].any()
    assert_same(params["value"], run.agent.variables["params"]["value"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"init_from": "nowhere"}, "init_from: nowhere is not a run folder"),
        ({"freeze": "encodr"}, "the network's parts are encoder, normalizer, policy, value"),
        ({"freeze": ["encoder", "policy", "value"]}, "nothing would learn"),
        ({"freeze": ["core"], "core.kind": "gru"}, "freeze would hold core/"),
        ({"core.embed_dim": 4, "encoder.hidden_dims": []}, "none of the weights"),
    ],
)
def test_a_bad_start_is_refused_and_writes_nothing(source, tmp_path, settings, message):
    config = tiny(SETTINGS).updated({"init_from": source[0].run_dir} | settings)
    with pytest.raises(UsageError, match=message):
        gtrxl.train(config, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_warm_start_is_shaped_as_its_source_unless_told_otherwise(source):
    run = source[0]
    settings = {"env.id": SETTINGS["env.id"], "init_from": run.run_dir, "preset": "general"}
    trainer = gtrxl.Trainer(settings | {"rollout.num_steps": 2})
    agent = trainer.agent(trainer.init(jax.random.key(0)))
    assert agent.network == run.agent.network
    assert_same(agent.variables, run.agent.variables)
    assert trainer.config.optimizer.kind == "muon"
    told = with_source(gtrxl.Config.from_dict(settings | {"encoder.activation": "tanh"}))
    assert (told.encoder.activation, told.encoder.hidden_dims) == ("tanh", (8,))
    meta = with_source(gtrxl.Config.from_dict(settings | {"env.episodes_per_task": 2}))
    assert meta.inputs.prev_rewards == 1


def test_a_warm_start_imports_nothing_that_only_its_source_names():
    settings = {"init_from": Path(__file__).parents[1] / "formats/v2_own_encoder"}
    with pytest.raises(UsageError, match=r"encoder.kind of init_from.*would run its code"):
        with_source(gtrxl.Config.from_dict(settings))
    named = settings | {"encoder.kind": "tests.formats.parts:OnlySeen"}
    assert with_source(gtrxl.Config.from_dict(named)).env.text_features == 0
