"""`episodes_per_task` makes one episode of several, on the same task."""

import random
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward

from gtrxl import UsageError
from gtrxl.envs import TimeStep
from gtrxl.tasks import Bandit
from tests.envs.playing import column, open_env, play
from tests.helpers import Counter, Sampled


class Drawn(gymnasium.Env):
    """Shows the number that its reset drew, and pays it on each of two steps."""

    observation_space, action_space = Box(0, 1, ()), Discrete(2)

    def __init__(self, own_generator=True):
        self.own_generator = own_generator

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, (self.np_random if self.own_generator else np.random).random()
        return self.x, {"action_mask": [1, 0]}

    def step(self, action):
        self.t += 1
        return self.x, self.x, False, self.t == 2, {"action_mask": [1, 1], "t": self.t}


class JaxDrawn:
    observation_space, action_space = Drawn.observation_space, Drawn.action_space

    def reset(self, key):
        x = jax.random.uniform(key)
        return (0, x), TimeStep(x, info={"action_mask": jnp.array([1, 0])})

    def step(self, key, state, action):
        t, x = state[0] + 1, state[1]
        return (t, x), TimeStep(x, x, False, t == 2, {"action_mask": jnp.array([1, 1]), "t": t})


@pytest.mark.parametrize("env", [Drawn, lambda: Drawn(False), JaxDrawn()])
def test_the_task_and_the_return_go_on(env):
    factory = open_env(env, {}, "action_mask", episodes_per_task=3)
    steps = play(factory, 12)
    assert [seen.obs["new_episode"][1] for seen, _ in steps] == [0, 1, 0, 1, 0, 0] * 2
    assert [seen.mask[1, 1] for seen, _ in steps] == [1, 0] * 6
    assert column(steps, "truncated")[1].tolist() == [0, 0, 0, 0, 0, 1] * 2
    assert not column(steps, "terminated").any()
    tasks = column(steps, "reward").reshape(4, 6)
    assert (tasks == tasks[:, :1]).all()
    assert len(np.unique(tasks)) == 4
    means = {key: x[0] for key, x in steps[-1][1].info.items()}
    assert means["t"] == 2
    assert factory.scores(means) == pytest.approx(
        {f"return_episode_{i}": 2 * tasks[1, 0] for i in (1, 2, 3)}
    )


def seeded_once(env, seed):
    return vars(env).setdefault("own", np.random.default_rng(0))


@pytest.mark.parametrize(
    "generator",
    [
        lambda env, seed: env.np_random,
        lambda env, seed: np.random,
        lambda env, seed: random,
        lambda env, seed: np.random.default_rng(seed),
        lambda env, seed: np.random.RandomState(seed),
        lambda env, seed: random.Random(seed),
        seeded_once,
    ],
)
def test_a_task_is_the_same_and_its_noise_is_fresh(generator):
    class Noisy(Drawn):
        def __init__(self):
            seeded_once(self, None)

        def reset(self, *, seed=None, options=None):
            gymnasium.Env.reset(self, seed=seed)
            self.simulator = SimpleNamespace(parts=[generator(self, seed)])
            self.x = self.simulator.parts[0].random()
            return self.x, {}

        def step(self, action):
            return self.x, self.simulator.parts[0].random(), True, False, {}

    def wrapped():
        return TimeLimit(Noisy(), 9)

    steps, again = (play(open_env(wrapped, {}, None, episodes_per_task=4), 8) for _ in range(2))
    tasks = np.stack([x.next_obs["observation"] for _, x in steps], 1).reshape(4, 4)
    assert (tasks == tasks[:, :1]).all()
    assert len(np.unique(tasks)) == 4
    assert len(np.unique(column(steps, "reward"))) == 16
    np.testing.assert_array_equal(column(steps, "reward"), column(again, "reward"))


def test_an_environment_that_knows_its_tasks_draws_new_starts():
    class Restarting(JaxDrawn):
        def restart(self, key, state):
            return state, self.reset(key)[1]

    steps = play(open_env(Restarting(), {}, "action_mask", episodes_per_task=3), 6)
    assert len(np.unique(column(steps, "reward")[0])) == 1
    starts = [steps[t][0].obs["observation"][0] for t in (0, 1, 3)]
    assert len(set(starts)) == 3


@pytest.mark.parametrize(("limit", "length", "total"), [(9, 3, 6), (2, 2, 3)])
def test_recorded_returns_add_up_over_a_task(limit, length, total):
    def env():
        return TimeLimit(TransformReward(RecordEpisodeStatistics(Counter()), lambda _: 0), limit)

    steps = play(open_env(env, {}, None, episodes_per_task=2), 4 * length)
    ends = [x for _, x in steps if x.recorded.ended[0]]
    assert [(x.recorded.total[0], x.recorded.length[0]) for x in ends] == [
        (2 * total, 2 * length)
    ] * 2
    assert {x.info[f"return_episode_{i}"][0] for x in ends for i in (1, 2)} == {total}


def test_a_dict_gains_one_key_and_keeps_its_mask():
    space = Dict(x=Discrete(2), action_mask=MultiBinary(2))
    spec = open_env(
        lambda: Sampled(space, Discrete(2), "obs"), {}, "action_mask", episodes_per_task=2
    ).spec
    assert (list(spec.observation_space), spec.mask_in) == ([*space, "new_episode"], "obs")
    with pytest.raises(UsageError, match="adds 'new_episode'"):
        open_env(
            lambda: Sampled(Dict(new_episode=Discrete(3)), Discrete(2)),
            {},
            None,
            episodes_per_task=2,
        )


def test_the_bandits_best_returns():
    vector = open_env(Bandit(arms=4), {}, None, episodes_per_task=6).vector(2000)

    def pull(carry, _):
        state, arm = carry
        state, _, transition = vector.step(state, arm)
        return (state, jnp.where(transition.reward > 0, arm, arm + 1)), transition.reward.mean()

    start = vector.reset(np.arange(2000, dtype=np.uint32))[0], np.zeros(2000, np.int32)
    means = jax.lax.scan(pull, start, length=6)[1]
    np.testing.assert_allclose(means, [0.25, 0.5, 0.75, 1, 1, 1], atol=0.03)
