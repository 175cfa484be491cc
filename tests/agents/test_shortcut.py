"""Combined choices and the paths around the core, on values that can be checked by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from gtrxl.agents.shortcut import count_options
from gtrxl.data import Window
from gtrxl.envs import Spec
from gtrxl.nn import Categorical
from gtrxl.nn.distributions import Combined
from tests.helpers import Sampled, assert_close, assert_same, train, untrained

CHANCES = np.array([0.05, 0.1, 0.15, 0.1, 0.2, 0.4])
BOARD = Combined(jnp.log(CHANCES)[None], jnp.ones((1, 6), bool), (2, 3))


def test_a_combination_has_its_own_chance():
    assert_close(BOARD.log_prob(jnp.array([0, 2])), np.log(0.15))
    assert_same(BOARD.mode(), np.array([1, 2]))
    drawn = jax.vmap(BOARD.sample)(jax.random.split(jax.random.key(0), 4000))
    assert_close(np.bincount(3 * drawn[:, 0] + drawn[:, 1]) / 4000, CHANCES, 0.02)


def test_a_forbidden_option_forbids_every_combination_with_it():
    masked = BOARD.masked(jnp.array([[True, True, False], [True, True, False]]))
    assert_close(masked.probs[0], CHANCES * [1, 1, 0, 1, 1, 0] / 0.45)


@pytest.mark.parametrize(
    ("policy", "counts", "sums"),
    [
        (BOARD, [[0, 0, 2, 1, 0, 0]], [[0, 0, 0.25, -1, 0, 0]]),
        (
            Categorical(jnp.zeros((2, 3)), jnp.ones((2, 3), bool)),
            [[2, 1, 0], [1, 0, 2]],
            [[0.25, -1, 0], [-1, 0, 0.25]],
        ),
    ],
)
@pytest.mark.parametrize("rows", [1, 2])
def test_the_counts_of_a_window(policy, counts, sums, rows):
    space = Tuple([MultiDiscrete([2, 3], start=[5, 0]), Box(0, 1, (1,))])
    spec = Spec.of(Sampled(Discrete(2), space), {}, None)
    real = jnp.array([[[False, True, True, True]]])
    taken = jnp.array([[[[0, 0], [5, 2], [6, 0], [5, 2]]]]), jnp.zeros((1, 1, 4, 1))
    rewards = Window(jnp.array([[[0.0, 20, -40, -10]]]), real)
    policy = jax.tree.map(lambda x: x[None, None], policy)
    given = jax.tree.map(lambda x: x.repeat(rows, 0), (policy, Window(taken, real), rewards))
    n, paid = count_options(spec, *given)
    assert_close((n[-1, 0], paid[-1, 0]), (np.array(counts), np.array(sums)))


@pytest.mark.parametrize(("limit", "shape"), [(68, (13, 4)), (51, None)])
def test_the_linear_path_is_there_only_within_its_limit(limit, shape):
    settings = {"inputs.counts": 2, "actor_critic.max_skip_weights": limit}
    agent = untrained(settings, Sampled(Tuple([Discrete(5), Box(0, 1, (9,))]), Discrete(4)))
    assert getattr(agent.variables["params"]["shortcut"].get("skip"), "shape", None) == shape


def test_combined_choices_train_beside_a_box_with_vmpo():
    settings = {"algorithm": "vmpo", "inputs.counts": 9, "core.kind": "none"}
    settings |= {"actor_critic": {"max_combinations": 6, "max_skip_weights": 999}}
    actions = Tuple([MultiDiscrete([2, 3], start=[5, 0]), Box(0, 1, (1,))])
    run = train(settings, env=lambda: Sampled(Discrete(4), actions))
    assert run.metrics["losses/replay_error"].max() < 1e-5
    assert run.agent.variables["params"]["shortcut"]["skip"].shape == (16, 6)
    assert abs(run.agent.variables["params"]["shortcut"]["skip"]).min() > 0
