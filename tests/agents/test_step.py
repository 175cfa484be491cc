"""`Agent.step` is `predict` as a pure function."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from gtrxl import UsageError
from tests.helpers import Sampled, assert_close, untrained

PAST = {"inputs": {"prev_actions": 1, "prev_rewards": 1, "frame_stack": 2}}
VECTOR = Box(-9, 9, (2,))


@pytest.mark.parametrize("kind", ["conv+gtrxl", "lstm+delta+gtrxl"])
def test_a_vmapped_scan_of_single_steps_acts_as_predict_does(kind):
    agent, rng = (
        untrained(PAST | {"core.kind": kind}, Sampled(VECTOR, VECTOR)),
        np.random.default_rng(0),
    )
    obs, rewards = rng.normal(size=(3, 9, 2)), rng.normal(size=(3, 9))
    starts = np.arange(9) == np.array([[0], [2], [6]])

    def act(state, x):
        out, state = agent.step(x[0], state, x[1], reward=x[2])
        return state, out.action

    blank = agent.initial_state()
    assert not any(np.any(x) for x in jax.tree.leaves(blank))
    actions = jax.jit(jax.vmap(lambda *xs: jax.lax.scan(act, blank, xs)[1]))(obs, starts, rewards)
    state = None
    for t in range(9):
        action, state = agent.predict(obs[:, t], state, starts[:, t], True, reward=rewards[:, t])
        assert_close(np.asarray(actions)[:, t], action)


def test_a_key_samples_within_the_mask():
    agent = untrained({"core.kind": "none"}, Sampled(VECTOR, Discrete(3), "info"))
    obs, mask = np.zeros((200, 2)), np.tile([True, False, True], (200, 1))
    out, _ = agent.step(obs, agent.initial_state(200), action_mask=mask, key=jax.random.key(1))
    assert set(np.asarray(out.action)) == {0, 2}
    assert_close(np.asarray(out.action), agent.predict(obs, action_mask=mask, key=1)[0])


def test_mistakes_are_named():
    agent = untrained(PAST, Sampled(VECTOR, Discrete(3), "info"))
    state, given = agent.initial_state(), {"reward": 0.0, "action_mask": np.ones(3)}
    for message, call in {
        "initial_state": lambda: agent.step(np.zeros(2), None, **given),
        "reward=": lambda: agent.step(np.zeros(2), state),
        "action_mask=": lambda: agent.step(np.zeros(2), state, reward=0.0),
        r"shape \(4, 2\), expected \(2,\)": lambda: agent.step(np.zeros((4, 2)), state, **given),
        "batch_size": lambda: agent.initial_state(0),
        "another agent": lambda: agent.with_memory_length(5).step(np.zeros(2), state, **given),
    }.items():
        with pytest.raises(UsageError, match=message):
            call()
