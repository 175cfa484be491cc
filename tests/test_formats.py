"""Runs that a release stored open, predict what they did, and go on as they would have."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gtrxl
from tests.helpers import assert_close

FORMATS = Path(__file__).parent / "formats"


def observation(name, t):
    if name == "v2_general":
        return t % 3 % 2
    return {"mission": "go", "seen": np.float32([t]), "sign": t % 2, "new_episode": int(t > 0)}


@pytest.mark.parametrize("name", ["v2_general", "v2_own_encoder"])
def test_a_run_goes_on_with_the_settings_that_it_began_with(tmp_path, name):
    """Both used `general`; the second with text, RL² and an encoder of its own."""
    path = shutil.copytree(FORMATS / name, tmp_path / "run")
    expected = json.loads((path / "expected.json").read_text())
    agent = gtrxl.load(path, allow_import=True).agent
    state = agent.initial_state()
    for t, wanted in enumerate(expected["outputs"]):
        out, state = agent.step(observation(name, t), state, reward=float(t % 2))
        assert_close(np.append(out.policy.discrete.logits, out.value), np.array(wanted), 1e-5)

    run = gtrxl.resume(path, allow_import=True, progress=False)
    for key, wanted in expected["resumed"].items():
        assert_close(run.metrics[key][3:], np.array(wanted), 1e-4)
    assert gtrxl.load(path, allow_import=True).config == run.config == agent.config


def test_an_older_config_file_means_what_it_did():
    config = gtrxl.Config.from_file(FORMATS / "v2_own_encoder/config.json")
    assert config.ppo.learning_rate * config.optimizer.kwargs["matrix_share"] == 8e-3
    assert (config.inputs.prev_rewards, config.env.text_features) == (0, 0)
    assert config.aux["next_obs"].kwargs == {"symlog": False, "hidden_dim": 2}


@pytest.mark.filterwarnings("error:the task or its evaluation has changed")
@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_a_run_of_each_format_opens_whole_and_resumes(tmp_path, version):
    path = shutil.copytree(FORMATS / version, tmp_path / "run")
    run, expected = gtrxl.load(path), json.loads((path / "expected.json").read_text())
    assert run.metrics["global_step"].tolist() == [48, 96, 144]
    state, actions = None, []
    for obs in expected["observations"]:
        action, state = run.agent.predict(obs, state, deterministic=True, reward=-1.0)
        actions.append(action)
    assert_close(np.array(actions), np.array(expected["actions"]), 1e-5)
    assert gtrxl.resume(path, progress=False).metrics["global_step"][-1] == 192


def test_an_older_lstm_keeps_its_forget_bias(tmp_path):
    old = json.loads((FORMATS / "v2/config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(old | {"core": old["core"] | {"kind": "lstm"}})
    )
    assert gtrxl.Config.from_file(tmp_path / "config.json").core.forget_bias == 0


def test_an_older_runs_tensorboard_is_a_logger(tmp_path):
    old = json.loads((FORMATS / "v2/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(old | {"tensorboard": True}))
    config = gtrxl.Config.from_file(tmp_path / "config.json")
    assert config.loggers == ("tensorboard",)
