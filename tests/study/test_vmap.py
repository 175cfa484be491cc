"""A config's seeds as one program."""

import json
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

import gtrxl
from gtrxl import backend
from gtrxl.runs import lockstep
from gtrxl.storage.files import write_file
from gtrxl.study import jobs, scheduling, store, sweep
from gtrxl.study.curves import Measure, Pruning
from tests.helpers import Ragged, assert_close
from tests.study.conftest import TINY, Inline, faulty_study


@dataclass(frozen=True)
class Cursed(Ragged):
    """Endless episodes. In half of them, the reward of step 20 is too large to learn from."""

    def reset(self, key):
        return (jnp.int32(0), jax.random.bernoulli(key)), super().reset(key)[1]

    def step(self, key, state, action):
        t, step = super().step(key, state[0], action)
        reward = jnp.where(state[1] & (t == 20), 1e38, step.reward)
        return (t, state[1]), step._replace(reward=reward, terminated=False, truncated=False)


BASE = {key: x for key, x in TINY.items() if not key.startswith("env")} | {
    "env.id": f"{__name__}:Cursed",
    "rollout": {"num_envs": 1, "num_steps": 8, "seq_len": 8},
    "total_timesteps": 40,
}
STUDY = {"seeds": [0, 1, 2, 3], "base": BASE}


@pytest.fixture
def batches(monkeypatch):
    """The number of seeds in each program that is traced."""
    sizes, real = [], lockstep._step_all
    monkeypatch.setattr(lockstep, "_step_all", lambda t, s: sizes.append(len(s)) or real(t, s))
    return sizes


def weights(out, trial):
    return gtrxl.load(store.run_dir(out, trial.name), allow_import=True).agent.variables


def test_each_seed_ends_as_it_would_alone_from_any_update_and_resumes_alone(tmp_path, batches):
    trials = gtrxl.Study.from_dict(STUDY).trials
    apart = sweep(STUDY, tmp_path / "None", executor=Inline(), progress=False)
    ahead = next(t for t, row in zip(trials, apart.rows, strict=True) if not row["diverged"])
    write_file(tmp_path / "True" / store.LOCK, "")
    stop_halfway = {ahead.name: Pruning(Measure(metric="losses/entropy"), {0.5: math.inf})}
    assert jobs.run_trials([ahead], tmp_path / "True", stop_halfway)[0].status == "pending"
    joined = sweep(STUDY, tmp_path / "True", executor=Inline(), progress=False, vmap_seeds=True)
    assert batches == [4]
    diverged = [row["diverged"] for row in joined.rows]
    assert diverged == [row["diverged"] for row in apart.rows]
    assert set(diverged) == {True, False}
    assert {row["status"] for row in joined.rows if not row["diverged"]} == {"done"}
    for trial, failed in zip(trials, diverged, strict=True):
        assert_close(weights(tmp_path / "True", trial), weights(tmp_path / "None", trial), 1e-5)
        lines = (store.run_dir(tmp_path / "True", trial.name) / "metrics.jsonl").read_text()
        assert json.loads(lines.splitlines()[-1])["global_step"] == (16 if failed else 40)
    folder = store.run_dir(tmp_path / "True", trials[diverged.index(False)].name)
    run = gtrxl.resume(folder, total_timesteps=48, allow_import=True, progress=False)
    assert run.metrics["global_step"].tolist() == [8, 16, 24, 32, 40, 48]


def test_by_default_it_is_for_jax_environments_on_an_accelerator(tmp_path, monkeypatch):
    gymnasium = faulty_study(tmp_path, [0, 1], [])
    trials = [gtrxl.Study.from_dict(study).trials[0] for study in (STUDY, gymnasium)]
    with pytest.warns(UserWarning, match="vmap needs a JAX environment"):
        batches = scheduling._batches(Inline(), gtrxl.Study.from_dict(gymnasium).trials, True)
    assert [len(batch) for batch in batches] == [1, 1]
    assert jobs.gain_by_vmap(trials, None) == set()
    monkeypatch.setattr(backend, "on_accelerator", lambda: True)
    assert jobs.gain_by_vmap(trials, None) == {trials[0].name}
