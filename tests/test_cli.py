import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from gtrxl import Config, compile_cache
from gtrxl.cli import main
from tests.helpers import tiny


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])

    def run(line):
        status = main(["--no-compile-cache", *line.split()])
        return status, *capsys.readouterr()

    return run


def test_train_resume_evaluate_and_plot(cli, tmp_path):
    (tmp_path / "c.json").write_text(tiny({"core.kind": "none"}).model_dump_json())
    status, out, log = cli("train popgym-RepeatPreviousEasy-v0 --config c.json --run-dir a")
    assert (status, "done at 192 steps" in out) == (0, True)
    assert "trainable" in log
    assert "192/192 steps, return" in log
    assert "steps/s, 00:00 left" in log
    assert "\r" not in log
    assert "done at 480 steps" in cli("resume a --total-timesteps 4.8e2")[1]
    assert json.loads(cli("evaluate a --num-episodes 3 --json")[1])["lengths"] == [51] * 3
    assert "mean return" in cli("evaluate a --num-episodes 3 --no-deterministic")[1]
    assert cli("plot a")[0] == 0
    assert (tmp_path / "a/curve.png").read_bytes().startswith(b"\x89PNG")
    assert "has no metric 'loss'" in cli("plot a --key loss")[2]
    assert "already holds a run" in cli("train CartPole-v1 --run-dir a")[2]
    rows = [json.loads(line) for line in (tmp_path / "a/metrics.jsonl").read_text().splitlines()]
    assert rows[0]["charts/episodic_return"] is None


def test_flags_override_the_file(cli, tmp_path):
    (tmp_path / "c.toml").write_text("seed = 3\ncore.memory_length = 8\nenv.kwargs.a = 1")
    _, out, _ = cli(
        "train --config c.toml --core.memory-length=64 --inputs.normalize-obs Env-v0"
        " --core.gate GRU"
        " --ppo.no-anneal-lr --ppo.norm_adv false --total-timesteps 1e6 --env.kwargs.b true"
        " --encoder.hidden-dims 8 4 --actor-critic.hidden-dims --actor-critic.log-std-bounds -5 1"
        " --encoder.conv-filters 8 3 2 4 3 1 --ppo.max-grad-norm None --print-config"
    )
    assert Config.from_dict(json.loads(out)) == Config.from_dict(
        {
            "seed": 3,
            "total_timesteps": 10**6,
            "env": {"id": "Env-v0", "kwargs": {"a": 1, "b": True}},
            "inputs.normalize_obs": True,
            "core": {"memory_length": 64, "gate": "gru"},
            "encoder": {"hidden_dims": [8, 4], "conv_filters": [[8, 3, 2], [4, 3, 1]]},
            "actor_critic": {"hidden_dims": [], "log_std_bounds": [-5, 1]},
            "ppo": {"anneal_lr": False, "norm_adv": False, "max_grad_norm": None},
        }
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "name an environment"),
        ("train Nope-v0", "Nope"),
        ("train CartPole-v1 --core.memry-length 3", "Did you mean core.memory_length"),
        ("train CartPole-v1 --attention-dim 3", "core.embed_dim"),
        ("train CartPole-v1 --seed", "seed needs a value"),
        ("train CartPole-v1 --encoder.hidden-dims wide", "encoder.hidden_dims"),
        ("train --config missing.toml", "cannot read missing.toml"),
        ("evaluate nowhere", "not a run folder"),
        ("resume nowhere", "not a run folder"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(cli, tmp_path, line, message):
    status, _, error = cli(line)
    assert (status, message in error) == (2, True)
    assert not list(tmp_path.iterdir())


def test_flags_name_parts_and_schedules(cli):
    _, out, _ = cli(
        "train --loggers tensorboard my:Log Env-v0 --ppo.ent-coef 0.1 0 --aux.reward.weight 2"
        " --aux.mine.kind my:Loss --aux.mine.kwargs.mode on --optimizer.kind muon"
        " --core.gate my:Gate --algorithm my:Algorithm --algorithm-kwargs.Beta 1 0"
        " --ppo.norm-adv off --freeze encoder core/layers_0 --print-config"
    )
    assert Config.from_dict(json.loads(out)) == Config.from_dict(
        {
            "env.id": "Env-v0",
            "loggers": ["tensorboard", "my:Log"],
            "ppo": {"ent_coef": [0.1, 0], "norm_adv": False},
            "aux": {"reward": {"weight": 2}, "mine": {"kind": "my:Loss", "kwargs": {"mode": "on"}}},
            "optimizer.kind": "muon",
            "core.gate": "my:Gate",
            "algorithm": "my:Algorithm",
            "algorithm_kwargs": {"Beta": [1, 0]},
            "freeze": ["encoder", "core/layers_0"],
        }
    )


@pytest.mark.parametrize(
    "flag",
    [
        "--loggers wandb",
        "--loggers my:Log tensorboard",
        "--freeze encoder core/layers_0",
        "--encoder.hidden-dims",
        "--encoder.conv-filters 8 3 2",
        "--keep-checkpoints 1 2",
        "--inputs.normalize-obs",
    ],
)
def test_an_id_may_follow_a_list(cli, tmp_path, flag):
    def config(line):
        return json.loads(cli(f"train {line} --print-config")[1])

    (tmp_path / "c.toml").write_text("env.id = 'Other-v0'")
    plain = ["CartPole-v1", "CartPole", "gymnax/Catch-bsuite", "arcade/Tetris", "my:Env-v0"]
    for name in [*plain, "my:Env", "mine/Maze"]:
        assert config(f"{flag} {name}") == config(f"{name} {flag}")
        assert config(f"{flag} {name}")["env"]["id"] == name
    assert config(f"--config c.toml {flag} arcade/Tetris") == config(f"arcade/Tetris {flag}")
    assert config(f"--config c.toml {flag}") == config(f"Other-v0 {flag}")
    assert config(flag)["env"]["id"] is None


def test_the_printed_config_of_a_warm_start_has_the_sources_network(cli):
    source = Path(__file__).parent / "formats/v2"
    printed = json.loads(cli(f"train --init-from {source} --print-config")[1])
    assert printed["core"]["embed_dim"] == Config.from_file(source / "config.json").core.embed_dim
    assert printed["core"]["embed_dim"] != Config().core.embed_dim


def test_a_received_folder_runs_no_code_but_a_typed_name_is_found(tmp_path):
    shutil.copytree(Path(__file__).parent / "formats/v2", tmp_path, dirs_exist_ok=True)
    (tmp_path / "jax_plugins").mkdir()
    for name in ("jax_plugins/x.py", "ale_py.py", "optax.py"):
        (tmp_path / name).write_text("open('ran', 'w')")
    (tmp_path / "mine.py").write_text("def make(): raise ImportError('found mine')")
    for name, message in [("ALE/Pong-v5", "ALE/Pong-v5"), ("mine:make", "found mine")]:
        assert not (tmp_path / "ran").exists()
        command = [sys.executable, "-m", "gtrxl", "evaluate", ".", "--env", name]
        assert (
            message in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
        )


@pytest.mark.parametrize("bind", [None, "127.0.0.1:2"])
def test_the_coordinator_listens_where_it_is_told(cli, monkeypatch, bind):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", bind or "")
    with mock.patch("jax.distributed.initialize") as initialize:
        cli("resume nowhere --coordinator 127.0.0.1:1 --num-processes 2 --process-id 0")
    assert initialize.call_args.kwargs["coordinator_bind_address"] == (bind or "127.0.0.1:1")


def test_tasks_lists_parameters(cli):
    assert "gtrxl/RepeatAfterMe-v0  delay=2" in cli("tasks")[1]


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"]])
def test_help_does_not_load_jax(words):
    command = [sys.executable, "-X", "importtime", "-m", "gtrxl", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in done.stdout
    assert " jax\n" not in done.stderr


def test_the_compilation_cache_can_be_turned_off(monkeypatch):
    monkeypatch.setenv(compile_cache.SWITCH, "true")
    main(["tasks"])
    assert os.environ[compile_cache.SWITCH] == "true"
    main(["tasks", "--no-compile-cache"])
    assert os.environ[compile_cache.SWITCH] == "false"
