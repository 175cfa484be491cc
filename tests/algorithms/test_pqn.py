"""PQN on values that can be checked by hand, and curiosity."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import gtrxl
from gtrxl import UsageError
from gtrxl.algorithms import PQN, Experience, RNDLoss, Update
from gtrxl.algorithms.pqn import q_value
from gtrxl.data import View, Window
from gtrxl.envs import Spec, TimeStep
from gtrxl.nn import Action, Categorical
from tests.helpers import Ragged, assert_close, tiny, trainer_for


@dataclass(frozen=True)
class Ladder:
    """Two steps, and each pays its action's number. The mask forbids the best."""

    observation_space = Discrete(3)
    action_space = Discrete(4)

    def reset(self, key):
        return jnp.int32(0), TimeStep(0, info={"action_mask": jnp.arange(4) < 3})

    def step(self, key, t, action):
        return t + 1, TimeStep(t + 1, action, t == 1, info={"action_mask": jnp.arange(4) < 3})


def test_q_is_the_value_less_the_gap_to_the_best_allowed():
    choices = Categorical(
        jnp.array([[1.0, 4, 9], [2, 0, 0]]), jnp.array([[1, 1, 0], [1, 1, 1]], bool)
    )
    assert q_value(choices, 10.0, jnp.array([0, 1])) == 10 - 3 - 2
    assert q_value(choices, 10.0, jnp.array([1, 0])) == 10


def test_the_target_is_the_q_lambda_return():
    pqn = PQN(spec=Spec.of(Ladder(), {}, None), gamma=0.5, q_lambda=0.25, epsilon=0.0)
    value, reward, following = np.float32([[[5, 8, 4]], [[1, 2, 3]], [[8, 4, 6]]])
    ends = np.array([[[0, 0, 0]], [[0, 0, 1]]], bool)
    _, returns = pqn.prepare(Experience(Action(0, 0), None, value, reward, following, *ends))
    last = 3 + 0.5 * 6
    middle = 2 + 0.5 * (0.75 * 4 + 0.25 * last)
    assert_close(returns, np.array([[1 + 0.5 * (0.75 * 8 + 0.25 * middle), middle, last]]))


def test_it_learns_the_greedy_values_while_it_explores(tmp_path):
    settings = {"total_timesteps": 48 * 150, "pqn": {"q_lambda": 0, "epsilon": [1, 0.6]}}
    settings |= {"ppo": {"gamma": 0.5, "normalize_reward": False, "learning_rate": 0.02}}
    run = gtrxl.train(tiny(settings), tmp_path, env=Ladder(), algorithm=PQN, progress=False)
    assert_close(
        run.metrics["charts/epsilon"][[0, 15, 45, 149]], np.array([1, 1 - 0.4 / 3, 0.6, 0.6])
    )
    assert run.metrics["charts/episodic_return"][45:].mean() == pytest.approx(
        2 * (0.4 * 2 + 0.6), abs=0.1
    )
    assert run.metrics["losses/replay_error"].max() < 1e-4
    agent = gtrxl.load(tmp_path).agent
    assert (agent.config.encoder.norm, agent.config.actor_critic.norm) == ("layer", "layer")
    trace = agent.trace(Ladder(), deterministic=False)
    assert trace.actions.tolist() == [2, 2]
    logits = trace.policy.discrete.logits[:, 0, :3]
    q = trace.values[:, None] + logits - logits.max(-1, keepdims=True)
    assert_close(q, np.array([[1, 2, 3], [0, 1, 2]]), 0.05)
    assert (
        agent.predict(np.zeros(50, int), action_mask=np.ones((50, 4)) * [1, 1, 0, 0])[0].tolist()
        == [1] * 50
    )


def test_a_box_is_refused():
    with pytest.raises(UsageError, match="PQN: it needs discrete actions, but Box"):
        gtrxl.Trainer(tiny({"algorithm": "pqn", "env.id": "gtrxl/StatelessPendulum-v0"}))


class Height(nn.Module):
    views = (("obs", View("obs")),)

    def __call__(self, y, inputs):
        return inputs["obs"].values[..., 0] + 0 * y[..., 0]


class Spy(Update):
    def init(self, params, trajectory):
        return {"steps": trajectory}

    def update(self, learner, trajectory, key):
        return self.with_state(steps=trajectory), learner, {"aux_height": jnp.zeros(())}


def test_a_bonus_is_the_standardised_loss_and_no_part_of_the_return():
    settings = {"aux.height.bonus": [0.5, 0], "ppo.normalize_reward": False, "core.kind": "none"}
    trainer, state = trainer_for(settings, Ragged(), algorithm=Spy, aux={"height": Height})
    state, metrics = trainer.step(state)
    steps = state.learner.algorithm["steps"]
    loss, reward = np.asarray(steps["obs"][..., 0]), np.asarray(steps["reward"])
    assert_close(steps["scaled_reward"], reward + 0.5 * (loss - loss.mean()) / loss.std())
    ended = np.asarray(steps["terminated"] | steps["truncated"])
    finished = ended[:, ::-1].cumsum(axis=1)[:, ::-1] > 0
    assert_close(metrics["charts/episodic_return"], reward[finished].sum() / ended.sum())
    assert metrics["charts/aux_height_bonus"] == 0.5


def test_rnd_finds_what_it_has_not_seen_new():
    env = type("Env", (), {"observation_space": Discrete(8), "action_space": Box(0, 1)})
    rnd, y = RNDLoss(Spec.of(env, {}, None)), np.zeros((1, 8, 2), np.float32)
    inputs = {"next": Window(jnp.arange(8)[None], np.ones((1, 8), bool))}

    @jax.jit
    def learned():
        def step(_, params):
            grads = jax.grad(lambda params: rnd.apply(params, y, inputs)[0, :7].sum())(params)
            return jax.tree.map(lambda x, g: x - g, params, grads)

        return rnd.apply(
            jax.lax.fori_loop(0, 300, step, rnd.init(jax.random.key(0), y, inputs)), y, inputs
        )[0]

    losses = learned()
    assert losses[7] > 100 * losses[:7].max()
