"""Using a trained agent: learning by default, predict, evaluate, trace and the memory probe."""

import dataclasses
import json
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import gtrxl
from gtrxl import UsageError, viz
from gtrxl.agents.model import Carry, Model
from tests.helpers import Ragged, assert_close, assert_same, train

RECALL = "gtrxl/RepeatAfterMe-v0"


@pytest.fixture(scope="module")
def recall():
    """One layer of the paper's model."""
    settings = {"env": {"id": RECALL, "kwargs": {"delay": 3}}, "total_timesteps": 30_000}
    return gtrxl.train(settings | {"preset": "paper", "core.num_layers": 1}, progress=False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Agents after each update, and the run."""
    agents = []
    settings = {"inputs": {"prev_rewards": 1, "prev_actions": 1, "normalize_obs": True}}
    run_dir = tmp_path_factory.mktemp("run")
    run = train(settings, run_dir, env=Ragged(), callback=lambda _, agent: agents.append(agent))
    return agents, run


def test_the_defaults_learn(recall):
    assert recall.final_return > 90


def test_evaluate_uses_the_runs_own_kwargs_and_its_seed(recall):
    result = gtrxl.evaluate(recall.agent, RECALL, num_episodes=32, seed=1)
    assert result.lengths.tolist() == [98] * 32
    assert result.returns.min() > 90
    other = [
        gtrxl.evaluate(recall.agent, RECALL, 32, s, env_kwargs={"delay": 9}) for s in (0, 0, 1)
    ]
    assert other[0].returns.mean() < 20
    assert other[0].returns.tolist() == other[1].returns.tolist() != other[2].returns.tolist()
    with pytest.raises(UsageError, match="the agent's observation space is Discrete"):
        gtrxl.evaluate(recall.agent, "CartPole-v1")


def test_evaluate_takes_another_memory_length(recall):
    assert gtrxl.evaluate(recall.agent, RECALL, 32, memory_length=2).returns.mean() < 30


def test_the_probe_finds_the_delay(recall):
    probe = gtrxl.probe_memory(recall.agent.with_memory_length(4), RECALL)
    assert probe.needed() == 3
    means = dict(zip(probe.memory_lengths, probe.returns.mean(1), strict=True))
    assert means[2] < 20 < 90 < means[3]
    line = viz.plot_probe(probe).axes[0].lines[0]
    assert_close(line.get_ydata().astype(float), probe.returns.mean(1))


def test_a_trace_shows_where_attention_goes(recall):
    trace = recall.agent.trace(RECALL, seed=2)
    assert (trace.attention.shape, trace.gates.shape) == ((98, 1, 4, 33), (98, 1, 2, 64))
    assert_close(trace.attention.sum(-1), np.ones((98, 1, 4)))
    assert not trace.attention[5, ..., 6:].any()
    assert trace.attention[10:].mean((0, 1, 2)).argmax() == 3
    np.testing.assert_array_equal(
        trace.rewards[3:] > 0, trace.actions[3:] == trace.observations[:-3]
    )
    assert 0 <= trace.gates.min() < trace.gates.max() <= 1

    image = viz.plot_attention(trace).axes[1].images[0].get_array()
    assert image[20, 17] == trace.attention[20, 0, 1, 3]
    assert image.mask[20, 21]
    assert image.mask[50, 17]
    by_lag = viz.plot_attention_by_lag(trace).axes[0].lines[2].get_ydata()
    assert_close(by_lag[3], trace.attention[3:, 0, 2, 3].mean())
    bars = viz.plot_gates(trace).axes[0].patches
    assert_close([bar.get_height() for bar in bars], list(trace.gates.mean((0, 1, 3))))
    with pytest.raises(UsageError, match="holds no GTrXL"):
        viz.plot_gates(dataclasses.replace(trace, gates=None))


def test_predict_plays_as_evaluate_does(recall):
    bits, state, actions = np.random.default_rng(0).integers(2, size=40), None, []
    for bit in bits:
        action, state = recall.agent.predict(int(bit), state, deterministic=True)
        assert action in recall.agent.spec.action_space
        actions.append(action)
    assert actions[3:] == bits[:-3].tolist()


def logits_along(agent, obs, starts=None, state=None):
    """The policy's logits for `obs` [T, B, 3], and the last state."""
    out = []
    for t, batch in enumerate(obs):
        start = None if starts is None else starts[t]
        observation = agent._observation(batch, batch.shape[:1], start, batch[:, 0], None, np)
        ready = agent._ready(state, len(batch))
        carry = Carry(ready.history, ready.cache, ready.key)
        out.append(agent.model.jit(Model.act)(agent.variables, carry, observation)[1]["policy"])
        state = agent.predict(batch, state, start, True, reward=batch[:, 0])[1]
    out = [policy.discrete.logits for policy in out]
    return np.array(out), state


OBS = np.random.default_rng(0).normal(5, 2, size=(8, 3, 3)).astype(np.float32)


def test_resetting_one_row_leaves_the_others_alone(saved):
    agent, starts = saved[1].agent, np.zeros((8, 3), bool)
    starts[4, 1] = True
    plain, reset = logits_along(agent, OBS)[0], logits_along(agent, OBS, starts)[0]
    assert_same(reset[:, [0, 2]], plain[:, [0, 2]])
    assert_close(reset[4:, 1:2], logits_along(agent, OBS[4:, 1:2])[0], 1e-6)
    assert np.abs(reset[4, 1] - plain[4, 1]).max() > 1e-5


def test_state_from_an_older_agent_gets_a_new_cache(saved):
    """With one layer and a fixed encoder, the memory does not depend on the core's weights."""
    old, new = saved[0][0], saved[0][-1]
    params = old.variables["params"] | {"core": new.variables["params"]["core"]}
    mixed = dataclasses.replace(old, variables=old.variables | {"params": params})
    state = logits_along(mixed, OBS[:4])[1]
    stale = state.replace(cache=logits_along(old, OBS[:4])[1].cache, owner=old._id)
    expected = logits_along(mixed, OBS[4:], state=state)[0]
    assert_close(logits_along(mixed, OBS[4:], state=stale)[0], expected, 1e-6)
    kept = logits_along(mixed, OBS[4:], state=stale.replace(owner=mixed._id))[0]
    assert np.abs(kept - expected).max() > 1e-6


def test_a_new_process_loads_the_same_policy_with_no_environment(saved):
    run = saved[1]
    code = (
        "import sys, json, gtrxl; from tests.agents.test_agent import OBS, logits_along;"
        "agent = gtrxl.load(sys.argv[1]).agent; agent.predict(OBS[0, 0]); agent.predict(OBS[0]);"
        "print(json.dumps(logits_along(agent, OBS)[0].tolist()))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, str(run.run_dir)])
    assert_close(np.array(json.loads(printed)), logits_along(run.agent, OBS)[0], 1e-6)


def test_a_key_makes_sampling_repeatable(saved):
    agent, obs = saved[1].agent, np.tile(OBS[0, 0], (64, 1))
    seeded = [agent.predict(obs, key=jax.random.key(seed))[0].tolist() for seed in (0, 0, 1)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert agent.predict(obs)[0].tolist() != agent.predict(obs)[0].tolist()


def test_an_agent_that_has_acted_can_be_pickled(saved):
    agent = saved[1].agent
    action, state = agent.predict(OBS[0], key=0)
    copy, copied = pickle.loads(pickle.dumps((agent, state)))
    assert_same(copy.predict(OBS[0], key=0)[0], action)
    assert_same(*(a.predict(OBS[1], s, reward=1)[0] for a, s in ((copy, copied), (agent, state))))


def test_predict_names_what_is_wrong(saved):
    agent = saved[1].agent
    _, state = agent.predict(OBS[0])
    for arguments, options, message in [
        ((OBS[0, 0], state), {"reward": 0}, r"for a batch of 1 this agent expects \[\(1, 1\)"),
        ((OBS[0], state), {}, "needs reward="),
        ((OBS[0], np.zeros(3)), {}, "come from predict"),
        ((OBS[0, 0, :2],), {}, r"has shape \(2,\), expected \(3,\)"),
        ((OBS[0] * np.nan,), {}, "NaN"),
        (
            (OBS[0], state, [True]),
            {"reward": 0},
            r"episode_start has shape \(1,\), expected \(3,\)",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            agent.predict(*arguments, **options)


def test_agents_are_independent_snapshots_that_describe_themselves(saved, recall):
    agents, run = saved
    first, last = (agent.variables["params"]["value"]["value"]["kernel"] for agent in agents[::3])
    assert not np.array_equal(first, last)
    assert_same(gtrxl.load(run.run_dir).agent.variables, agents[-1].variables)
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.agent.variables = {}
    assert "encoder/mlp/dense_0" in run.agent.summary()
    assert "kernel[7, 8]" in run.agent.summary()
    assert f"{run.agent.num_params:,} trainable and 10 non-trainable" in run._repr_markdown_()
    assert "`env.kwargs.delay` | `3`" in recall._repr_markdown_()


@pytest.mark.parametrize("function", ["evaluate", "probe_memory"])
def test_what_is_not_an_agent_is_refused_by_name(function):
    with pytest.raises(gtrxl.UsageError, match=f"{function} takes an agent, such as run.agent"):
        getattr(gtrxl, function)("runs/a", "CartPole-v1")
