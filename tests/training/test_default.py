"""The default recipe at its own size. experiments/studies/one_change.toml changes more."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from gymnasium.spaces import MultiDiscrete

import gtrxl
from gtrxl.envs import TimeStep
from tests.helpers import train

SHORT = {"env.id": "gtrxl/RepeatAfterMe-v0", "total_timesteps": 20_000}


@pytest.fixture(scope="module")
def run():
    return gtrxl.train(SHORT, progress=False)


def test_it_learns_on_a_short_budget_and_replays_what_acted(run):
    assert run.final_return > 80  # of 99, where a guess earns 0
    assert run.metrics["losses/replay_error"].max() < 1e-4


def test_a_larger_budget_keeps_the_size_of_a_short_runs_updates(run):
    longer = gtrxl.resume(run, total_timesteps=25_600, progress=False)
    assert run.config.updated({"total_timesteps": 25_600}).rollout.num_steps == 80
    assert longer.metrics["global_step"].tolist() == list(range(640, 25_601, 640))


@pytest.mark.parametrize("rate", [5e-4, 6e-3])
def test_it_learns_at_other_rates(rate):
    assert gtrxl.train(SHORT | {"ppo.learning_rate": rate}, progress=False).final_return > 50


def test_it_needs_no_rewards_and_lasts_through_far_longer_episodes(run):
    bits, state, right = np.random.default_rng(0).integers(2, size=(600, 8)), None, []
    for t, obs in enumerate(bits):
        action, state = run.agent.predict(obs, state, deterministic=True)
        right.append(action == bits[t - 2])
    assert np.mean(right[400:]) > 0.9


@dataclass(frozen=True)
class Cells:
    """A board, which is small enough to be counted too, and a row and a column to choose."""

    observation_space = MultiDiscrete([2] * 8)
    action_space = MultiDiscrete([2, 3])

    def reset(self, key):
        return (), TimeStep(jax.random.randint(key, (8,), 0, 2))

    def step(self, key, state, action):
        obs = jax.random.randint(key, (8,), 0, 2)
        return state, TimeStep(obs, 1.0 * action[0], truncated=obs.sum() < 3)


def test_boards_counts_and_neighbours_replay_what_acted():
    settings = {"core.kind": "none", "inputs": {"symbols": True, "symbol_counts": 7}}
    settings |= {
        "actor_critic": {"pointer": True, "max_combinations": 6},
        "rollout.layout": "padded",
    }
    run = train(settings, env=Cells())
    assert abs(run.agent.variables["params"]["pointer"]["neighbours"]["kernel"]).max() > 0
    assert run.metrics["losses/replay_error"].max() < 1e-4


class Featureless(gtrxl.Network):
    def _heads(self, *arguments):
        return gtrxl.agents.network.Output(*super()._heads(*arguments))


def test_a_network_that_cannot_serve_the_default_losses_goes_without():
    def network(config, spec):
        usual = gtrxl.build_network(config, spec)
        return Featureless(usual.encoder, usual.core, usual.policy, usual.value)

    assert gtrxl.Trainer(SHORT | {"core.kind": "none"}, network=network).config.aux == {}
