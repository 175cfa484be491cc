"""The whole update as a seam, and the columns that reach it."""

import flax.linen as nn
import jax
import numpy as np
import pytest

import gtrxl
from gtrxl import UsageError
from gtrxl.algorithms import Update
from gtrxl.data import View
from tests.helpers import Counter, Ragged, assert_close, assert_same, tiny, train

NONE = {"core.kind": "none", "total_timesteps": 96}


class Keeper(Update):
    """Learns nothing, keeps the last rollout, and reports a key of `info`."""

    views = (("success", View("info/success")),)

    def init(self, params, trajectory):
        return {"last": trajectory}

    def update(self, learner, trajectory, key):
        values, real = learner.sequences(trajectory, learner.plan(trajectory)).inputs["success"]
        terms = {"known": real.sum(), "charts/sum": values.sum()}
        terms["before"] = self.state["last"]["reward"].sum()
        return self.with_state(last=trajectory), learner, terms


def test_an_update_keeps_a_rollout_through_a_checkpoint_and_views_info(tmp_path):
    first = train(NONE, tmp_path, env=Counter, algorithm=Keeper, callback=lambda *_: False)
    run = gtrxl.resume(tmp_path, env=Counter, algorithm=Keeper, progress=False)
    assert run.metrics["losses/before"].tolist() == [0, 96]
    assert run.metrics["losses/known"].tolist() == run.metrics["charts/sum"].tolist() == [16, 16]
    assert_same(run.agent.variables["params"], first.agent.variables["params"])


class Privileged(nn.Module):
    views = (("steps", View("info/steps")), ("place", View("position")))

    def __call__(self, features, inputs):
        return inputs["steps"].values - inputs["place"].values


def test_a_loss_reads_the_info_of_its_own_step():
    metrics = train(NONE, env=Ragged(), aux={"info": Privileged()}).metrics
    assert_close(metrics["losses/aux_info"], np.ones(2))


def seeing_info(config, spec):
    usual = gtrxl.build_network(config, spec)
    return usual.clone(views=(*usual.views, ("steps", View("info/steps", -1))))


class Idle(Update):
    def update(self, learner, trajectory, key):
        return self, learner, {}


@pytest.mark.parametrize(
    ("settings", "parts", "message"),
    [
        ({}, {"network": seeing_info}, r"views read \['info/steps'\]"),
        ({}, {"algorithm": Keeper}, r"info/success, but the environment gives \['info/steps'\]"),
        ({"aux.reward": {}}, {"algorithm": Idle}, "aux.reward is set, but Idle.update does not"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, parts, message):
    def one_update(key):
        trainer = gtrxl.Trainer(tiny(NONE | settings), env=Ragged(), **parts)
        return trainer.step(trainer.init(key))

    with pytest.raises(UsageError, match=message):
        jax.eval_shape(one_update, jax.random.key(0))


@pytest.mark.parametrize("with_features", [True, False])
def test_a_network_may_return_a_tuple(with_features):
    class Own(gtrxl.Network):
        def _heads(self, ys, *args):
            policy, value = super()._heads(ys, *args)
            return (policy, value, ys[0]) if with_features else (policy, value)

    def network(config, spec):
        usual = gtrxl.build_network(config, spec)
        return Own(usual.encoder, usual.core, usual.policy, usual.value)

    aux = {"aux.reward": {}}
    trainer = gtrxl.Trainer(
        tiny(NONE | (aux if with_features else {})), env=Ragged(), network=network
    )
    _, metrics = jax.eval_shape(lambda key: trainer.step(trainer.init(key)), jax.random.key(0))
    assert ("losses/aux_reward" in metrics) == with_features
    if not with_features:
        with pytest.raises(UsageError, match="reads the network's features, and it returns none"):
            gtrxl.Trainer(tiny(NONE | aux), env=Ragged(), network=network)
