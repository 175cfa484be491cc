"""The accelerator's path, as far as a CPU can check it: by running it, and lowering it for CUDA."""

import os
import re

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn

import gtrxl
from gtrxl import backend, machine
from gtrxl.nn.kernels import fused
from gtrxl.nn.positions import Rotary
from gtrxl.study import jobs
from gtrxl.training import budget
from tests.helpers import Ragged, assert_close, tiny, trainer_for


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(backend, "on_accelerator", lambda: True)
    monkeypatch.setattr(backend, "compute_capability", lambda: 9.0)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda wanted: float(wanted) <= 9)
    monkeypatch.setattr(fused, "equals_definition", lambda x: x.make_position is Rotary)  # it runs
    monkeypatch.setattr(budget, "CHUNK_STEPS", 1)  # a CPU's limit


def waits(jaxpr, depth=0):
    """For each loop or branch that tests its data, the number of loops around it."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in ("while", "cond"):
            yield depth
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from waits(inner, depth + (name in ("while", "scan")))


@pytest.mark.parametrize(("preset", "seeds", "count"), [("general", 0, 1), ("large", 2, 0)])
def test_an_update_lowers_for_cuda_and_no_step_waits_for_the_host(preset, seeds, count, card):
    config = {"preset": preset, "rollout": {"num_envs": 16, "num_steps": 8}, "core.num_layers": 1}
    config["env.bootstrap_truncated"] = False  # which waits once, to count the truncations
    trainer = gtrxl.Trainer(config | {"num_devices": 1}, env=Ragged())
    assert trainer._learning.learner.keywords["chunk_size"] == 2  # a whole minibatch
    leaves, tree = jax.tree.flatten(jax.eval_shape(trainer.init, jax.random.key(0)))

    def update(*leaves):
        return jax.tree.leaves(trainer.step(tree.unflatten(leaves)))

    if seeds:  # as a sweep trains them
        update, leaves = jax.vmap(update), [x.update(shape=(seeds, *x.shape)) for x in leaves]
    traced = jax.jit(update).trace(*leaves)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("__cudnn$fmha" in text) == ("xbf16>" in text) == (preset == "large")
    assert not re.findall(r"custom_call @\w*callback|stablehlo\.(?:send|outfeed)", text)
    assert list(waits(traced.jaxpr.jaxpr)) == [0] * count  # at the end, for the run's health


def test_its_fixed_loops_give_the_same_update(monkeypatch):
    def update():
        settings = {"core.kind": "none", "ppo": {"target_kl": 1e-12, "update_epochs": 3}}
        trainer, state = trainer_for(settings, Ragged())
        state, metrics = trainer.step(state)
        return state.learner.variables, state.actor.observation, metrics["charts/epochs"]

    expected = update()
    monkeypatch.setattr(backend, "on_accelerator", lambda: True)
    assert_close(update(), expected, 1e-6)
    assert expected[-1] == 1


def test_bfloat16_is_refused_on_a_card_without_it(monkeypatch):
    monkeypatch.setattr(backend, "compute_capability", lambda: 7.5)
    with pytest.raises(gtrxl.UsageError, match=r"compute capability 7\.5"):
        gtrxl.Trainer(tiny({"core.dtype": "bfloat16"}), env=Ragged())


def test_a_worker_of_any_executor_shares_its_card(monkeypatch):
    monkeypatch.delenv(machine.PREALLOCATE, raising=False)
    seen = []
    jobs.check(x for x in "a" if seen.append(os.environ[machine.PREALLOCATE]))
    assert (seen, machine.PREALLOCATE in os.environ) == (["false"], False)


def test_an_environments_large_table_is_not_compiled_into_the_program():
    table = jnp.arange(2.0**20).reshape(-1, 4)

    class Looking(Ragged):
        def reset(self, key):
            return jnp.int32(0), gtrxl.envs.TimeStep(table[jax.random.randint(key, (), 9, 10), :3])

    trainer, state = trainer_for({"core.kind": "none", "num_devices": 2}, Looking())
    lowered, passed = trainer._collect.lower(trainer._acting(state), state.actor)
    assert (len(lowered.as_text()) < table.size, len(passed)) == (True, 1)
    steps = trainer.collect(state)[1]
    starts = np.asarray(steps["obs"])[np.asarray(steps.episode_start)]
    assert len(starts) > 4
    assert (starts == [36, 37, 38]).all()
