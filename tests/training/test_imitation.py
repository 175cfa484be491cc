"""Imitation of plain arrays. The extras test Minari's datasets."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import gtrxl
from gtrxl import UsageError
from gtrxl.envs import Spec
from gtrxl.envs.dataset import Dataset
from tests.helpers import Sampled, assert_close, assert_same, tiny

TASK = "gtrxl/RepeatAfterMe-v0"
SETTINGS = {
    "env.id": TASK,
    "core.embed_dim": 16,
    "ppo.learning_rate": 0.01,
    "inputs": {"prev_rewards": 1, "clock": True},
}


def episode(seed, length=None):
    """Each action is the observation of two steps before."""
    random = np.random.default_rng(seed)
    seen = random.integers(2, size=length or random.integers(3, 30))
    return {"observations": seen, "actions": np.r_[0, 0, seen][: len(seen)], "rewards": seen * 0}


EPISODES = [episode(seed) for seed in range(60)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config, folder = tiny(SETTINGS | {"total_timesteps": 48 * 150}), tmp_path_factory.mktemp("run")
    callback = lambda row, _: row["global_step"] < 48 * 100  # noqa: E731
    gtrxl.imitate(config, EPISODES, folder, callback=callback, progress=False)
    with pytest.raises(UsageError, match="its own episodes="):
        gtrxl.resume(folder)
    return gtrxl.resume(folder, episodes=EPISODES, progress=False)


def test_it_learns_what_takes_memory_across_sequences_and_rollouts(run):
    losses = run.metrics["eval/held_out_loss"]
    assert losses[0] > 0.5 > 0.02 > losses[-1]
    assert run.metrics["losses/replay_error"].max() < 1e-4
    assert np.isnan(run.final_return)  # those of the episodes are not the agent's
    assert "held-out loss" in repr(run)
    assert gtrxl.Trainer({"env.id": TASK, "init_from": run}).config.algorithm == "ppo"


def test_the_held_out_loss_is_that_of_whole_episodes_that_are_never_learned_from(run):
    source = gtrxl.Trainer(run.config, episodes=EPISODES).source
    assert (len(source.held_out), {*source.held_out, *source.training}) == (6, {*range(60)})
    losses = []
    for i in source.held_out:
        state = run.agent.initial_state()
        for obs, action in zip(EPISODES[i]["observations"], EPISODES[i]["actions"], strict=True):
            out, state = run.agent.step(obs, state, reward=0.0)
            losses.append(-out.policy.discrete.log_probs[0, action])
    assert_close(run.metrics["eval/held_out_loss"][-1], np.mean(losses), 1e-5)


def test_each_step_comes_once_in_an_epoch_with_the_reward_before_it():
    episodes = [episode(i, 17) | {"rewards": 100 * i + np.arange(1, 18)} for i in range(4)]
    config = tiny(SETTINGS | {"algorithm": "imitation", "imitation.held_out": 0})
    source = gtrxl.Trainer(config, episodes=episodes).source
    source.reset([0])
    steps = jax.tree.map(lambda *xs: np.hstack(xs), next(source._stream), next(source._stream))
    assert sorted(steps["reward"][:, :17].flat) == [x for e in episodes for x in e["rewards"]]
    assert_same(steps["last_reward"], (steps["reward"] - 1) * ~steps["episode_start"])
    assert steps["episode_start"].nonzero()[1].tolist() == [0, 17] * 4


def test_any_spaces_as_columns_or_as_steps():
    env = Sampled(
        Dict(a=Discrete(3), b=Box(0, 1, (2,))),
        Tuple([MultiDiscrete([2, 3], start=[5, 1]), Box(0, 4, (1,))]),
    )
    spec, seen = Spec.of(env, {}, None), [env.observation_space.sample() for _ in range(4)]
    rows = {"observations": seen, "actions": [env.action_space.sample() for _ in range(3)]}
    columns = {key: jax.tree.map(lambda *xs: np.stack(xs), *x) for key, x in rows.items()}
    one, other = Dataset([rows, columns], spec, False)
    assert_same(one, other)
    assert_close(spec.to_env(*one["sample"], np), columns["actions"])
    assert_same(one["next_obs"]["b"], columns["observations"]["b"][1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": None}, "it has no 'actions'"),
        ({"rewards": None}, "it has no 'rewards', which the network or a loss reads"),
        ({"observations": [0] * 7}, "it has 7 observations for 5 actions"),
        ({"observations": np.zeros((5, 3))}, r"its observations have the shape \(5, 3\)"),
        ({"observations": [0, 1, 0, 0, 0, 2]}, "the observation lies outside its space"),
        ({"actions": [0, 0, 0, 0, 2]}, "an action lies outside its space"),
        ({"actions": [0, 0, 0, 0, 0.5]}, "the array of its actions holds NaN, fractions"),
        ({"actions": []}, r"its actions have the shape \(0,\)"),
        ({"rewards": [0, 0, 0, 0, np.nan]}, "the reward is NaN"),
        ({"rewards": [0]}, r"its rewards are \[0\], expected 5 numbers"),
    ],
)
def test_a_broken_episode_is_named_before_anything_trains(change, message, tmp_path):
    with pytest.raises(UsageError, match=f"episode 3 of the dataset: {message}"):
        gtrxl.imitate(tiny(SETTINGS), [*EPISODES[:3], episode(0, 5) | change], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_list_needs_an_environment_and_something_to_learn_from():
    with pytest.raises(UsageError, match="there is no environment"):
        gtrxl.imitate({}, EPISODES)
    with pytest.raises(UsageError, match="leaves none of 1 episodes"):
        gtrxl.imitate({"env.id": TASK}, EPISODES[:1])
    with pytest.raises(UsageError, match="a list of one or more dicts"):
        gtrxl.imitate({"env.id": TASK}, EPISODES[0])
