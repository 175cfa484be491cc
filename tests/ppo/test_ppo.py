"""Advantages and the loss, on values that can be checked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gtrxl.algorithms.ppo import adapt_kl_coef
from gtrxl.nn import Categorical, Gaussian
from gtrxl.ppo import Targets, gae, ppo_loss, replay_error, standardize
from gtrxl.ppo.advantages import lean_to_one_step
from tests.helpers import assert_close, assert_same

seeds = st.integers(0, 2**16)
jit_gae = jax.jit(gae)


def test_gae_by_hand():
    ones, nexts = np.ones((1, 4)), np.array([[1, 4, np.nan, 8]])
    terminated, truncated = [[0, 0, 1, 0]], [[0, 1, 1, 0]]  # terminated wins at the third step
    advantages = gae(ones, ones, nexts, terminated, truncated, gamma=0.5, gae_lambda=0.5)
    np.testing.assert_allclose(advantages, [[0.5 + 0.25 * 2, 2, 0, 4]])


@given(seed=seeds, gamma=st.floats(0, 1), lam=st.floats(0, 1))
def test_gae_is_its_defining_sum_and_never_crosses_an_end(seed, gamma, lam):
    rng = np.random.default_rng(seed)
    (r, v, nv), (stopped, cut) = rng.normal(size=(3, 2, 9)), rng.random((2, 2, 9)) < 0.2
    cut[:, 4] = True
    deltas, expected = r + gamma * nv * ~stopped - v, np.zeros((2, 9))
    for b, t in np.ndindex(2, 9):
        for k in range(t, 9):
            expected[b, t] += (gamma * lam) ** (k - t) * deltas[b, k]
            if stopped[b, k] or cut[b, k]:
                break
    advantages = jit_gae(r, v, nv, stopped, cut, gamma=gamma, gae_lambda=lam)
    assert_close(advantages, expected)
    r[:, 5:] = np.nan
    changed = jit_gae(r, v, nv, stopped, cut, gamma=gamma, gae_lambda=lam)
    assert_same(changed[:, :5], advantages[:, :5])


@pytest.mark.parametrize(
    ("rewards", "share"),
    [([3, 1, 1, 1], 1 / 3), ([5, 5, 0, 0], 0.9), ([0, 0, 5, 5], 0), ([2, 2, 2, 2], 0)],
)
def test_one_step_advantages_count_as_far_as_the_rewards_explain_them(rewards, share):
    one_step, valid = jnp.array([[1.0, 1, -1, -1, 99]]), jnp.arange(5)[None] < 4
    mixed = lean_to_one_step(one_step + 10, one_step, jnp.array([[*rewards, -99.0]]), valid)
    assert_close(mixed, one_step + 10 * (1 - share), 1e-5)


def categorical(probabilities):
    logits = jnp.log(jnp.array(probabilities))[None, :, None]
    return Categorical(logits, jnp.ones(logits.shape, bool))


@pytest.mark.parametrize("clip_vloss", [False, True])
def test_loss_by_hand(clip_vloss):
    old, new = categorical([[0.5, 0.5]] * 2), categorical([[0.75, 0.25]] * 2)  # ratio 1.5
    zeros, valid = jnp.zeros((1, 2)), jnp.ones((1, 2), bool)
    targets = Targets(jnp.zeros((1, 2, 1), int), old, zeros, jnp.array([[2.0, -1.0]]), zeros + 1)
    loss, parts = ppo_loss(new, zeros + 1, targets, valid, kl_coef=3.0, clip_vloss=clip_vloss)
    policy_loss, value_loss = -(1.2 * 2 - 1.5) / 2, 0.5 * 0.8**2 * clip_vloss
    entropy, kl = -0.75 * np.log(0.75) - 0.25 * np.log(0.25), 0.5 * np.log(4 / 3)
    assert_close(parts, [policy_loss, value_loss, entropy, kl, 0.5 - np.log(1.5), 1], 1e-6)
    assert_close(loss, policy_loss + 0.5 * value_loss - 0.01 * entropy + 3 * kl, 1e-6)
    assert_close(replay_error(old, zeros + 0.25, targets, valid), 0.25)


def test_the_barrier_pulls_on_a_policy_that_is_sure_but_not_on_forbidden_actions():
    mask, zeros = jnp.array([[[[True, True, False]]]]), jnp.zeros((1, 1))

    def loss(logits, **weights):
        policy = Categorical(logits, mask)
        targets = Targets(jnp.zeros((1, 1, 1), int), policy, zeros, zeros, zeros)
        return ppo_loss(policy, zeros, targets, zeros == 0, **weights)[0]

    sure = jnp.array([[[[40.0, 0, 0]]]])
    assert_close(jax.grad(loss)(sure, ent_coef=1.0).ravel(), np.zeros(3))
    assert_close(jax.grad(loss)(sure, barrier_coef=2.0).ravel(), np.array([1, -1, 0]))
    assert Gaussian(jnp.zeros(2), jnp.array([-1.0, -2.0])).barrier() == 3


def test_the_kl_limit_pulls_back_only_the_steps_beyond_it():
    mask, zeros = jnp.ones((1, 2, 1, 2), bool), jnp.zeros((1, 2))
    sure = Categorical(jnp.array([[[[30.0, 0]], [[30.0, 0]]]]), mask)
    targets = Targets(jnp.zeros((1, 2, 1), int), sure, zeros, zeros, zeros)

    def loss(logits, **limit):
        return ppo_loss(Categorical(logits, mask), zeros, targets, zeros == 0, **limit)[0]

    moved = jnp.log(jnp.array([[[[0.95, 0.05]], [[0.5, 0.5]]]]))
    assert_close(loss(moved, kl_limit=0.1) - loss(moved), 10 * (np.log(2) - 0.1) / 2)
    pull = jax.grad(loss)(moved, kl_limit=0.1) - jax.grad(loss)(moved)
    assert_close(pull.ravel(), np.array([0, 0, -2.5, 2.5]))


@jax.jit
def graded(logits, value, old_logits, mask, advantage, valid):
    def loss(logits, value):
        action, old = jnp.zeros((*valid.shape, 1), int), Categorical(old_logits, mask)
        targets = Targets(action, old, advantage, standardize(advantage, valid), 2 * advantage)
        policy = Categorical(logits, mask)
        return ppo_loss(policy, value, targets, valid, kl_coef=1.0, kl_limit=0.1, barrier_coef=1)

    return jax.value_and_grad(loss, (0, 1), has_aux=True)(logits, value)


@given(seed=seeds, junk=st.sampled_from([1e30, np.nan]))
def test_padding_is_not_counted(seed, junk):
    rng, results = np.random.default_rng(seed), []
    (new, old), (value, advantage) = rng.normal(size=(2, 2, 5, 1, 3)), rng.normal(size=(2, 2, 5))
    data = (new, value, old, np.ones(new.shape, bool), advantage, np.ones((2, 5), bool))
    for width in (5, 8, 64):

        def padded(x, width=width):
            filler = np.full((2, width - 5, *x.shape[2:]), False if x.dtype == bool else junk)
            return np.concatenate([x, filler], axis=1)

        losses, grads = jax.device_get(graded(*map(padded, data)))
        assert not any(g[:, 5:].any() for g in grads)
        results.append((losses, [g[:, :5] for g in grads]))
    assert_close(results[1], results[0], 1e-5)
    assert_close(results[2], results[0], 1e-5)


@pytest.mark.parametrize("case", ["constant advantages", "one legal action", "no real step"])
def test_numbers_stay_finite(case):
    logits, value = np.random.default_rng(0).normal(size=(2, 5, 1, 3)), np.zeros((2, 5))
    mask = np.broadcast_to([True, *[case != "one legal action"] * 2], logits.shape)
    advantage = np.full((2, 5), 0.1) if case == "constant advantages" else logits[..., 0, 0]
    result = graded(
        logits, value, -logits, mask, advantage, np.full((2, 5), case != "no real step")
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))
    assert not standardize(jnp.full((7, 9), 0.1)).any()


@pytest.mark.parametrize(("old", "new"), [(-20, -20), (0, -20), (-20, 0)])
def test_a_collapsing_deviation_gives_finite_gradients(old, new):
    ones = jnp.ones((1, 2, 6))
    advantage, valid = jnp.array([[1.0, -1.0]]), jnp.ones((1, 2), bool)
    targets = Targets(0.1 * ones, Gaussian(0 * ones, old * ones), advantage, advantage, advantage)
    grads = jax.grad(lambda p: ppo_loss(p, advantage, targets, valid, kl_coef=0.2)[0])(
        Gaussian(0.1 * ones, new * ones)
    )
    assert np.isfinite(optax.tree.norm(grads))


@pytest.mark.parametrize(("kl", "factor"), [(0.021, 1.5), (0.019, 1), (0.006, 1), (0.004, 0.5)])
def test_the_kl_coefficient_adapts(kl, factor):
    assert adapt_kl_coef(2.0, kl, 0.01) == 2 * factor
    assert adapt_kl_coef(2e-38, kl, 0.01) >= 1e-8
