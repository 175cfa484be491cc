"""What an environment says of its episodes: numbers in `info`, and recorded returns."""

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeReward, RecordEpisodeStatistics, TimeLimit

from tests.envs.playing import JaxCounter, open_env, play
from tests.helpers import Counter

INFO = {
    "plain": True,
    "numpy": np.array(2.5),
    "jax": jnp.float32(3),
    "vector": np.arange(2),
    "listed": [4, 5.5],
    "nested": {"deep": {"x": np.int8(6)}, "text": "left out"},
    "frame": np.zeros((9, 9)),
    "nothing": None,
}


class Talking(Counter):
    def step(self, action):
        return *super().step(action)[:4], INFO


class JaxTalking(JaxCounter):
    def step(self, key, t, action):
        t, step = super().step(key, t, action)
        return t, step._replace(info=INFO)


@pytest.mark.parametrize("env", [Talking, JaxTalking()])
def test_every_number_is_logged_or_named_once(env):
    with pytest.warns(UserWarning, match="info's 'frame' cannot be logged") as caught:
        info = play(open_env(env, {}, None), 6)[-1][1].info
    assert len(caught) == 1
    assert {key: values[1] for key, values in info.items()} == {
        "plain": 1,
        "numpy": 2.5,
        "jax": 3,
        "vector/0": 0,
        "vector/1": 1,
        "listed/0": 4,
        "listed/1": 5.5,
        "nested/deep/x": 6,
    }


def test_a_value_lasts_until_its_episode_ends():
    class Once(Counter):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"seen": self.buffer} if self.steps == 1 else {}

    steps = play(open_env(Once, {}, None), 6)
    for _, transition in steps[:3]:
        assert transition.info["seen/0"].tolist() == [1, 1]  # and not what the buffer later held
    assert steps[5][1].info == {}


class Lives(gymnasium.Wrapper):
    """Each step costs a life and ends an episode, but the game is reset only when it is over."""

    over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.over else (self.obs, {})

    def step(self, action):
        self.obs, reward, _, self.over, _ = self.env.step(action)
        return self.obs, reward, True, False, {}


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (NormalizeReward, {2: (6, 3), 5: (6, 3)}),
        (Lives, {2: (6, 3), 5: (6, 3)}),
        (lambda env: TimeLimit(env, 2), {1: (3, 2), 3: (3, 2), 5: (3, 2)}),
    ],
)
def test_recorded_episodes_pass_the_wrappers_outside(wrap, expected):
    steps = play(open_env(lambda: wrap(RecordEpisodeStatistics(Counter())), {}, None), 6)
    records = enumerate(transition.recorded for _, transition in steps)
    assert {t: (x.total[1], x.length[1]) for t, x in records if x.ended[1]} == expected
    assert not any("episode/r" in transition.info for _, transition in steps)


def test_an_unfinished_episode_has_its_unscaled_return_so_far():
    steps = play(open_env(lambda: TimeLimit(NormalizeReward(Counter()), 9), {}, None), 4)
    records = [[part[1] for part in transition.recorded] for _, transition in steps]
    assert records == [[False, 1, 1], [False, 3, 2], [True, 6, 3], [False, 1, 1]]
    assert set(steps[2][1].info) == {"success", "pid"}


def test_nothing_is_recorded_without_the_wrapper():
    assert play(open_env(Counter, {}, None), 3)[-1][1].recorded is None
