"""Minibatch descent and V-MPO, on tables with a parameter for each step."""

from collections import namedtuple
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from jax.sharding import Mesh, PartitionSpec

import gtrxl
from gtrxl.agents.network import Output
from gtrxl.algorithms import Algorithm, Experience, Learner
from gtrxl.algorithms.vmpo import better_half, split_kl, temperature_loss
from gtrxl.data import Trajectory
from gtrxl.envs import Spec
from gtrxl.nn import Action, Categorical, Gaussian, Joint
from gtrxl.ppo import ppo_loss
from gtrxl.training.settings import Settings, build_algorithm
from tests.helpers import Sampled, assert_close

Done = namedtuple("Done", "params steps state terms")
SPEC = Spec.of(Sampled(Discrete(2), Tuple([Discrete(2), Box(-1, 1, (1,))])), {}, None)


def made(settings):
    config = gtrxl.Config.from_dict(settings)
    algorithm = build_algorithm(config, SPEC, None)
    algorithm = replace(algorithm, **Settings.of(config.ppo, algorithm, {}, 1).at(0).algorithm)
    return replace(algorithm, state=jax.tree.map(jnp.asarray, algorithm.initial_state()))


def outputs(table):
    """The policy and the value that a row of five numbers stands for."""
    logits = table[..., None, :2]
    choice = Categorical(logits, jnp.ones(logits.shape, bool))
    return Joint(choice, Gaussian(table[..., 2:3], table[..., 3:4])), table[..., 4]


def experience_of(reward, terminated=False):
    reward = jnp.asarray(reward, jnp.float32)
    policy, value = outputs(jnp.zeros((*reward.shape, 5)))
    action = Action(jnp.zeros((*reward.shape, 1), int), jnp.full((*reward.shape, 1), 0.5))
    ends = jnp.broadcast_to(jnp.asarray(terminated), reward.shape)
    return Experience(action, policy, value, reward, value, ends, ends & False)


def descend(algorithm, experience, layout="packed", epochs=1, parts=1, chunk=4, devices=1):
    """Plain SGD at rate 1, from a table of zeros."""
    shape = experience.reward.shape
    columns = experience._asdict() | {"id": jnp.arange(np.prod(shape)).reshape(shape)}
    columns |= {"sample": experience.action, "scaled_reward": experience.reward}
    columns |= {"mask": None, "real": jnp.ones(shape, bool)}
    steps = Trajectory.from_steps(columns, np.random.default_rng(0).random(shape) < 0.3)
    learner = Learner(
        params=jnp.zeros((np.prod(shape), 5)),
        opt_state=optax.sgd(1.0).init(0),
        optimizer=optax.sgd(1.0),
        forward=lambda table, batch: Output(*outputs(table[batch.inputs["id"].values])),
        auxiliary=lambda *_: (0, {}),
        aux_names=(),
        views={"id": gtrxl.data.View("id")},
        seq_len=4,
        layout=layout,
        update_epochs=epochs,
        num_minibatches=parts,
        chunk_size=chunk,
        axis="data" if devices > 1 else None,
    )

    def run(learner):
        after, learner, terms = algorithm.update(learner, steps, jax.random.PRNGKey(0))
        return Done(learner.params, learner.steps, after.state, terms)

    if devices > 1:
        mesh, whole = Mesh(np.array(jax.devices()), ("data",)), PartitionSpec()
        run = jax.shard_map(run, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return jax.jit(run)(learner), int(learner.plan(steps).count)


@pytest.mark.parametrize(
    ("layout", "minibatches", "chunk"), [("packed", 4, 2), ("padded", 3, 4), ("padded", 50, 1)]
)
def test_each_step_is_learned_from_once_per_epoch_with_equal_weight(layout, minibatches, chunk):
    """Plain SGD moves each step's value by a known share of its error."""
    experience = experience_of(np.ones((3, 11)), terminated=True)
    done, count = descend(made({"ppo.vf_coef": 1}), experience, layout, 2, minibatches, chunk)
    parts = min(minibatches, count)
    assert done.steps == 2 * parts
    assert_close(done.params[:, 4], np.full(33, 1 - (1 - parts / 33) ** 2), 1e-6)


def test_ppo_trains_on_the_loss_that_ppo_loss_gives():
    coefficients = {"clip_coef": 0.1, "vf_coef": 0.7, "ent_coef": 0.3, "kl_coef": 2.0}
    algorithm = made({"ppo": coefficients | {"barrier_coef": 0.2}})
    experience = experience_of(np.random.default_rng(0).normal(size=(2, 4)))
    experience = experience._replace(policy=outputs(jnp.full((2, 4, 5), 0.05))[0])
    targets, valid = algorithm.prepare(experience), jnp.ones((2, 4), bool)

    def loss(table):
        learned = outputs(table.reshape(2, 4, 5))
        return ppo_loss(*learned, targets, valid, barrier_coef=0.2, **coefficients)[0]

    expected = -jax.jit(jax.grad(loss))(jnp.zeros((8, 5)))
    assert_close(descend(algorithm, experience)[0].params, expected, 1e-6)


def test_the_temperature_loss_by_hand():
    advantages, both = jnp.array([1.0, 2.0]), jnp.ones(2, bool)
    assert_close(temperature_loss(1.0, advantages, both, 0.01), 1.63011, 1e-5)
    cold = jax.value_and_grad(temperature_loss)(1e-8, advantages, both, 0.01)
    assert_close(cold, (2.0, 0.01 - np.log(2)))


def test_the_better_half_is_of_the_minibatch_alone():
    advantages, chosen = jnp.array([9.0, 1, 4, 2, 3]), jnp.arange(5) > 0
    assert better_half(advantages, chosen).tolist() == [False, False, True, False, True]


def test_a_gaussians_mean_and_deviation_have_a_kl_each():
    acting, learning = (outputs(jnp.array(x))[0] for x in ([0.0] * 5, [np.log(3), 0, 2, 1, 0]))
    expected = {"": 0.5 * np.log(4 / 3), "_mean": 2.0, "_std": 1 + 0.5 / np.e**2 - 0.5}
    assert_close(split_kl(acting, learning), expected, 1e-6)


def test_one_step_of_vmpo_by_hand():
    algorithm = made({"algorithm": "vmpo", "ppo.gamma": 0.5, "vmpo.multiplier_rate": 0.1})
    done, _ = descend(algorithm, experience_of([[-1.0, 0, 1, 2]]))
    returns = np.array([-0.5, 1, 2, 2])  # n-step, to the rollout's end; the better half is tied
    psi = np.array([0, 0, 0.5, 0.5])
    assert_close(done.params[:, 4], returns / 4, 1e-6)
    # The slopes of log pi: in the logits, the mean and the log deviation.
    assert_close(done.params[:, :4], psi[:, None] * [0.5, -0.5, 0.5, 0.25 - 1], 1e-6)
    log_pi = np.log(0.5) - 0.125 - 0.5 * np.log(2 * np.pi)
    assert_close(done.terms["policy_loss"], -log_pi, 1e-6)
    assert_close(done.terms["value_loss"], (returns**2).mean() / 2, 1e-6)
    # Even weights and no KL are within every bound, so each multiplier takes Adam's step down.
    for name in ("eta", "alpha", "alpha_mean", "alpha_std"):
        assert_close(done.state[name], np.exp(-0.1), 1e-4)


def test_vmpos_weights_are_a_softmax_and_its_multipliers_rise_past_their_bounds():
    algorithm = made({"algorithm": "vmpo", "vmpo": {"eta_init": 0.5, "eps_eta": 0.01}})
    targets = algorithm.prepare(experience_of([[0.0, 1, 2, 3]], terminated=True))
    moved, weighed = algorithm.before_minibatch(targets, jnp.ones((1, 4), bool))
    assert_close(weighed.advantage[0] / 4, np.array([0, 0, 1, np.e**2]) / (1 + np.e**2), 1e-6)
    assert moved.state["eta"] > 0.5
    state = moved.after_minibatch({"kl": 9.0, "kl_mean": 0.0, "kl_std": 9.0}).state
    assert state["alpha_mean"] < 1 < min(state["alpha"], state["alpha_std"])
    floor = algorithm.with_state(alpha=1e-8).after_minibatch({"kl": 0, "kl_mean": 0, "kl_std": 0})
    assert floor.state["alpha"] == np.float32(1e-8)


def test_vmpos_update_depends_neither_on_chunks_nor_on_devices():
    experience = experience_of(np.random.default_rng(1).normal(size=(3, 11)))
    whole, chunked, spread = (
        descend(made({"algorithm": "vmpo"}), experience, "padded", 2, 2, *how)[0]
        for how in ((16, 1), (1, 1), (2, 2))
    )
    assert abs(whole.params).max() > 0.1
    assert_close(chunked, whole, 1e-5)
    assert_close(spread, whole, 1e-5)


def test_vmpo_stays_finite_on_constant_advantages_at_the_lowest_temperature():
    algorithm = made({"algorithm": "vmpo", "vmpo.eta_init": 1e-8})
    done, _ = descend(algorithm, experience_of(np.full((1, 4), 1e3), terminated=True))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(done))
    assert_close(done.params[:, 0], np.full(4, 0.125))


@pytest.mark.parametrize(
    ("prepare", "loss", "message"),
    [
        (lambda e: e.reward.sum(), lambda v: (v, {}), r"Wrong.prepare must give arrays"),
        (lambda e: e.reward, lambda v: v, "Wrong.loss must return the loss and a dict"),
        (lambda e: e.reward, lambda v: (v, {"mean": v.mean()}), r"result\[1\]\['mean'\] has shape"),
    ],
)
def test_an_algorithm_that_breaks_the_contract_is_told_how(prepare, loss, message):
    class Wrong(Algorithm):
        def prepare(self, experience):
            return prepare(experience)

        def loss(self, policy, value, targets):
            return loss(value)

    with pytest.raises(gtrxl.UsageError, match=message):
        descend(Wrong(), experience_of(np.ones((1, 4))))
