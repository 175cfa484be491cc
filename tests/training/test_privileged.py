"""The critic and auxiliary losses read privileged state, and the actor never does."""

from dataclasses import dataclass

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import gtrxl
from gtrxl import UsageError
from gtrxl.agents.probe import r_squared
from gtrxl.data import View
from gtrxl.envs import TimeStep
from gtrxl.training.experience import next_values
from tests.envs.playing import open_env
from tests.helpers import assert_close, assert_same, tiny, trainer_for


@dataclass(frozen=True)
class Secretive:
    """`last` is the sign before. `noise` is in no observation that the actor gets."""

    scale: float = 1.0
    observation_space = Dict(sign=Discrete(2), noise=Box(-np.inf, np.inf, (2,)))
    action_space = Discrete(2)

    def reset(self, key):
        return self._show(key, jnp.int32(0), jnp.int32(0))

    def step(self, key, state, action):
        return self._show(key, state[0] + 1, state[1])

    def _show(self, key, t, last):
        one, two = jax.random.split(key)
        sign = jax.random.randint(one, (), 0, 2)
        obs = {"sign": sign, "noise": self.scale * jax.random.normal(two, (2,))}
        return (t, sign), TimeStep(obs, 1.0, False, t == 7, {"last": last, "t": self.scale * t})


class Clocked(gymnasium.Env):
    """Its step's number, in the observation and in one buffer of `info`."""

    observation_space = Dict(seen=Discrete(2), count=Discrete(4))
    action_space = Discrete(2)

    def __init__(self, until=9):
        self.buffer, self.until = np.zeros(20), until

    def reset(self, *, seed=None, options=None):
        self.buffer[:] = 0
        return {"seen": 0, "count": 0}, {"state": self.buffer, "note": "text"}

    def step(self, action):
        self.buffer += 1
        t = int(self.buffer[0])
        return (
            {"seen": 1, "count": t},
            0.0,
            False,
            t == 3,
            {"state": self.buffer} if t < self.until else {},
        )


class Guess(nn.Module):
    views = (("now", View("privileged")), ("next", View("privileged", 1)))

    def __call__(self, y, inputs):
        return inputs["next"].values["t"] - inputs["now"].values["t"]


SETTINGS = {"env.privileged": ["noise", "t", "last"], "actor_critic.max_skip_weights": 99}


@pytest.fixture(scope="module")
def trained():
    trainer, state = trainer_for(SETTINGS, Secretive(), aux={"guess": Guess})
    return trainer, *trainer.step(state)


def test_the_critic_and_a_loss_read_it_and_the_actor_does_not(trained):
    trainer, state, metrics = trained
    assert metrics["losses/aux_guess"] == 1
    assert metrics["losses/replay_error"] < 1e-5
    agent = trainer.agent(state)
    one, other = (agent.trace(Secretive(scale)) for scale in (1.0, 5.0))
    assert_same((one.policy, one.features), (other.policy, other.features))
    assert (one.values != other.values).all()
    assert list(agent.spec.observation_space) == ["sign"]


def test_the_learner_keeps_it_from_the_policy_and_bootstraps_on_the_final_one(trained):
    trainer, state, _ = trained
    steps, variables = trainer.collect(state)[1], state.learner.variables

    @jax.jit
    def read(steps):
        plan = gtrxl.data.plan_sequences(steps, seq_len=5)
        batch = gtrxl.data.make_sequences(steps, trainer.model.views, plan, ["mask"])
        return trainer.model.forward(variables, batch), next_values(trainer.model, variables, steps)

    names = ("privileged", "next_privileged")
    changed = steps.with_columns(**{k: jax.tree.map(lambda x: x + 1, steps[k]) for k in names})
    (one, following), (other, changed_following) = read(steps), read(changed)
    assert_same(one.policy, other.policy)
    assert (one.value != other.value).any()
    assert ((following != changed_following) == steps["truncated"].at[:, -1].set(True)).all()


def test_acting_neither_needs_nor_reads_it(trained):
    agent = trained[0].agent(trained[1])
    state, whole = agent.initial_state(), {"sign": 1, "noise": np.full(2, np.nan)}
    bare, given = (agent.step(obs, state)[0] for obs in ({"sign": 1}, whole))
    assert_same(bare.policy, given.policy)
    assert np.isnan(bare.value)
    assert agent.predict({"sign": 1}, deterministic=True)[0] == bare.action


def test_the_probe_finds_what_the_features_hold_and_no_more(trained):
    agent = trained[0].agent(trained[1])
    probe = gtrxl.probe_state(agent, Secretive(), ["sign", "noise", "last"], num_episodes=128)
    assert min(probe.scores["sign"], probe.untrained["sign"]) > 0.99
    assert max(probe.scores["noise"], probe.untrained["noise"]) < 0.02
    assert probe.scores["last"] != probe.untrained["last"]
    assert probe.truth["noise"].shape == (32 * 7, 2)
    assert len(gtrxl.viz.plot_state_probe(probe).axes) == 4
    with pytest.raises(UsageError, match="'lost' is in neither"):
        gtrxl.probe_state(agent, Secretive(), "lost")


def test_r_squared_weighs_each_number_that_varies_alike():
    truth = np.array([[0, 0, 7], [2, 200, 7.0]])
    assert r_squared(truth, np.array([[0, 100, 0], [2, 100, 0]])) == 0.5


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_it_is_that_of_its_own_step_in_each_kind_of_batch(mode):
    env = Clocked
    if mode:
        env = VectorWrapper(SyncVectorEnv([Clocked] * 2, autoreset_mode=mode))
    batch = open_env(env, {}, None, privileged=("state", "count")).vector(2)
    seen, found = batch.reset([0, 1])[1], []
    while len(found) < 4:
        _, after, step = batch.step(None, np.zeros(2, int))
        if step.idle is None or not step.idle[0]:
            assert seen.obs.keys() == step.next_obs.keys() == {"seen"}
            assert not step.info
            pair = seen.privileged, step.next_privileged
            found.append([(x["count"][0], x["state"][1, 19]) for x in pair])
        seen = after
    assert_close(
        np.array(found), np.array([[0, 1], [1, 2], [2, 3], [0, 1]])[..., None].repeat(2, -1)
    )
    batch.close()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["stat"], r"'stat' is in neither .* \['count', 'seen', 'state'\]"),
        (["note"], "'note', which does not hold numbers"),
        (["seen", "count"], "the actor would see none"),
        ([], "aux.guess reads the privileged state, but env.privileged is empty"),
    ],
)
def test_mistakes(keys, message):
    with pytest.raises(UsageError, match=message.replace("'count', 'seen'", "'.*'")):
        gtrxl.Trainer(tiny({"env.privileged": keys}), env=Clocked, aux={"guess": Guess})


def test_a_key_that_goes_missing_is_named():
    batch = open_env(Clocked, {"until": 1}, None, privileged=("state",)).vector(1)
    batch.reset([0])
    with pytest.raises(UsageError, match="privileged key 'state' after every step"):
        batch.step(None, np.zeros(1, int))
