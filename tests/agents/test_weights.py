"""Weights go into and out of an agent."""

import jax
import numpy as np
import pytest

import gtrxl
from gtrxl import UsageError
from tests.helpers import Ragged, assert_same, tiny, untrained


@pytest.fixture(scope="module")
def agent():
    return untrained({"core.gate": "output", "inputs.prev_actions": 1}, Ragged())


def test_other_variables_make_another_agent(agent):
    given = jax.tree.map(lambda x: np.float64(x) / 2, agent.variables)
    halved = agent.with_variables(given)
    assert_same(halved.variables, jax.tree.map(lambda x: x / 2, agent.variables))
    given["params"]["value"]["value"]["bias"] += 1
    assert (
        halved.variables["params"]["value"]["value"]["bias"]
        != given["params"]["value"]["value"]["bias"]
    )
    assert halved._id != agent._id


def test_wrong_variables_are_refused_by_name(agent):
    given = jax.tree.map(np.array, agent.variables)
    head = given["params"]["value"]["value"]
    head |= {"kernel": np.zeros((3, 1)), "bias": np.full(1, np.nan), "scale": np.ones(1)}
    del given["params"]["policy"]["logits"]["bias"]
    with pytest.raises(UsageError) as error:
        agent.with_variables(given)
    assert str(error.value).split("\n  ")[1:] == [
        "params/policy/logits/bias is missing",
        "params/value/value/bias must hold finite numbers",
        "params/value/value/kernel has shape (3, 1), expected (8, 1)",
        "params/value/value/scale is none of the network's",
    ]


def test_a_saved_agent_loads_and_starts_a_run_as_the_agent_does(agent, tmp_path):
    folder = agent.save(tmp_path / "saved")
    run = gtrxl.load(folder)
    assert_same(run.agent.variables, agent.variables)
    assert (run.config, run.metrics) == (agent.config, {})
    assert "at 0 steps" in repr(run)
    for source in (agent, run, folder):
        trainer = gtrxl.Trainer({"rollout.num_envs": 2}, env=Ragged(), init_from=source)
        assert trainer.config.core == agent.config.core
        assert_same(
            trainer.inherited["variables/params/policy/logits/bias"],
            agent.variables["params"]["policy"]["logits"]["bias"],
        )
    assert_same(trainer.init(jax.random.key(0)).learner.variables, agent.variables)
    with pytest.raises(UsageError, match="already holds a run"):
        agent.save(folder)
    with pytest.raises(UsageError, match="a saved agent, not a run"):
        gtrxl.resume(folder)
    with pytest.raises(UsageError, match="is passed, and is also set"):
        gtrxl.Trainer(tiny({"init_from": folder}), env=Ragged(), init_from=agent)


def test_the_best_is_chosen_by_any_metric(tmp_path):
    settings = {"core.kind": "none", "eval": {"every": 1, "metric": "steps", "minimize": True}}
    source = untrained({"core.kind": "none"}, Ragged())
    gtrxl.train(tiny(settings), tmp_path / "a", env=Ragged(), init_from=source, progress=False)
    run = gtrxl.resume(tmp_path / "a", env=Ragged(), progress=False)  # it needs no init_from
    assert "init_from" in run._record.history[0]["own_code"]
    assert gtrxl.load(run, checkpoint="best").metrics["eval/steps"][-1] == min(
        run.metrics["eval/steps"]
    )
    with pytest.raises(UsageError, match=r"'sucess', but an evaluation has .*steps"):
        gtrxl.train(tiny(settings).updated({"eval.metric": "sucess"}), env=Ragged(), progress=False)
