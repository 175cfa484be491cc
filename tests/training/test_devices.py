"""Several devices and several hosts give the update of one device."""

import os
import socket
import subprocess
import sys

import jax
import pytest

import gtrxl
from gtrxl.training import budget, devices
from tests.helpers import Ragged, assert_close, compilations, tiny, train, trainer_for


def test_a_mesh_gives_the_run_of_one_device_and_resumes_on_one(tmp_path):
    settings = {"rollout.layout": "padded", "encoder.norm": "batch", "aux.reward.weight": 1}
    settings |= {"optimizer.kind": "muon", "core.gate": "output"}  # whose stacks are shared out
    settings |= {"encoder.use_bias": False}  # a bias before batch norm only gathers rounding noise
    one, counts = train(settings, env=Ragged()), []
    with compilations() as compiled:

        def three_updates(metrics, agent):
            counts.append(len(compiled))
            return len(counts) < 3

        train(settings | {"num_devices": 2}, tmp_path, env=Ragged(), callback=three_updates)
    assert counts[0] == counts[-1]
    two = gtrxl.resume(tmp_path, env=Ragged(), num_devices=1, progress=False)
    assert_close(two.agent.variables, one.agent.variables, 1e-5)
    assert_close(two.metrics["losses/grad_norm"], one.metrics["losses/grad_norm"], 1e-5)


# The command line, with a callback on the first host alone that stops the run after two updates.
HOST = """
import functools, sys, gtrxl, gtrxl.cli
if sys.argv[-1] == "0":
    gtrxl.train = functools.partial(gtrxl.train, callback=lambda row, _: row["global_step"] < 96)
sys.exit(gtrxl.cli.main())
"""


@pytest.mark.parametrize("env_id", ["gtrxl/StatelessCartPole-v0", "CartPole-v1"])
def test_two_hosts_give_the_run_of_one(tmp_path, env_id):
    settings = {"env.id": env_id, "core.kind": "none"}
    (tmp_path / "c.json").write_text(tiny(settings | {"num_devices": 2}).model_dump_json())
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-c", HOST, "train", "--config", "c.json", "--run-dir", "run"]
    command += ["--coordinator", address, "--num-processes", "2", "--process-id"]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    hosts = [subprocess.Popen([*command, str(i)], cwd=tmp_path, env=env) for i in range(2)]
    try:
        expected = train(settings, callback=lambda row, _: row["global_step"] < 96)
        assert [host.wait(240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    assert_close(gtrxl.load(tmp_path / "run").agent.variables, expected.agent.variables, 1e-5)


def test_full_chunks_on_a_mesh_give_the_run_of_padded_ones(monkeypatch):
    settings = {"rollout.seq_len": 3, "total_timesteps": 96}
    monkeypatch.setattr(budget, "CHUNK_STEPS", 9)  # three sequences, so 8 leave a chunk short
    one = train(settings, env=Ragged())
    monkeypatch.setattr(budget, "CHUNK_STEPS", 12)
    settings["num_devices"] = 2
    with compilations() as compiled:
        two = train(settings, env=Ragged())
    assert len(compiled) <= 3  # the first state, acting and learning: none of them twice
    assert_close(two.agent.variables, one.agent.variables, 1e-5)


@pytest.mark.parametrize(
    ("cores", "settings", "count"),
    [
        (1, {}, 1),
        (2, {}, 2),
        (2, {"rollout.num_envs": 33}, 1),
        (2, {"rollout.num_steps": 16}, 1),  # too little work for each
        (2, {"rollout.num_envs": 2, "rollout.num_steps": 4096, "rollout.seq_len": 2048}, 1),
    ],
)
def test_auto_takes_the_cores_that_have_enough_to_do(cores, settings, count, monkeypatch):
    monkeypatch.setattr(devices, "available_cores", lambda: cores)
    base = {"rollout.num_envs": 32, "rollout.num_steps": 128}
    assert (
        gtrxl.Trainer(base | {"core.kind": "none"} | settings, env=Ragged()).devices.count == count
    )


def test_auto_takes_what_there_is_once_jax_has_started(monkeypatch):
    monkeypatch.setattr(devices, "available_cores", lambda: 5)
    jax.devices()
    assert devices.Devices("auto", rows=32, sequences=16, seq_len=32).count == 2


@pytest.mark.parametrize("value", ["all", 0])
def test_a_wrong_number_of_devices_is_explained(value):
    with pytest.raises(gtrxl.UsageError, match=f"^num_devices is {value!r}: .*above 0, or auto$"):
        tiny({"num_devices": value})


def test_importing_changes_no_setting_and_auto_splits_a_fresh_process():
    code = """
import os, jax
before = dict(os.environ), dict(jax.config.values)
import gtrxl, gtrxl.training.devices as devices
gtrxl.train, gtrxl.sweep, gtrxl.Trainer
assert before[0] == dict(os.environ) and before[1].items() <= jax.config.values.items()
devices.available_cores = lambda: 2
assert gtrxl.Trainer({"env.id": "gtrxl/RepeatAfterMe-v0"}).devices.count == 2
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_too_many_devices_is_explained():
    with pytest.raises(gtrxl.UsageError, match="num_devices is 4, but JAX has 2"):
        train({"num_devices": 4}, env=Ragged())


def test_bfloat16_trains_with_float32_parameters_and_no_host_round_trip():
    settings = {"core.dtype": "bfloat16", "core.remat": True}
    trainer, state = trainer_for(settings, Ragged())
    state, _ = trainer.step(state)
    with jax.transfer_guard("disallow"):
        state, metrics = trainer.step(state)
    assert {str(x.dtype) for x in jax.tree.leaves(trainer.agent(state).variables)} == {"float32"}
    assert metrics["losses/value_loss"].dtype == "float32"
    assert metrics["losses/replay_error"] < 0.1
