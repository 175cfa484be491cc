"""gymnasium's vector environments give the episodes that their rows would give alone."""

import time
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, TransformReward

from gtrxl import UsageError
from gtrxl.envs.factory import open_env
from tests.envs.playing import column, play
from tests.helpers import Counter


def uneven():
    """Defined in a function, so that a worker gets it without importing this file and JAX."""

    class Uneven(gymnasium.Env):
        observation_space, action_space = Box(0, 9, (2,)), Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.t, self.length = 0, int(self.np_random.integers(1, 5))
            return np.float32([0, self.length]), {}

        def step(self, action):
            self.t += 1
            ends = (self.t == self.length and self.length % 2 == odd for odd in (0, 1))
            info = {"first": {"x": self.length}} if self.t == 1 else {}
            return np.float32([self.t, self.length]), self.t, *ends, info

        def action_masks(self):
            return np.array([True, self.t % 2 == 0])

    return lambda: TransformReward(RecordEpisodeStatistics(Uneven()), lambda reward: reward / 2)


def real_steps(env, row, use="bootstrapping"):
    """What the row saw before each real step, and what came of it."""
    with closing(replace(open_env(env, {}, "action_mask"), use=use).vector(2)) as vector:
        found, (_, seen), idles = [], vector.reset([5, 6]), 0
        while len(found) < 12:
            _, following, x = vector.step(None, np.zeros(2, np.int32))
            if x.idle is not None and x.idle[row]:
                assert seen.episode_start[row] & x.terminated[row] & ~x.recorded.ended[row]
                idles += 1
            else:
                parts = seen.obs, seen.mask, seen.episode_start, *x[:4], *x.recorded
                info = {key: v[row] for key, v in x.info.items() if not np.isnan(v[row])}
                found.append([part[row].tolist() for part in parts] + [info])
            seen = following
    return found, idles


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrap", [None, VectorWrapper])
def test_every_mode(mode, wrap):
    def make():
        env = SyncVectorEnv([uneven()] * 2, autoreset_mode=mode)
        return wrap(env) if wrap else env

    for row in range(2):
        steps, idles = real_steps(make, row)
        assert steps == real_steps(uneven(), row)[0]
        assert bool(idles) == bool(wrap and mode == AutoresetMode.NEXT_STEP)


def test_workers_of_gymnasiums_own():
    with closing(AsyncVectorEnv([uneven()] * 2, context="spawn")) as env:
        assert real_steps(env, 1, "evaluation") == real_steps(uneven(), 1)
        unfinished = play(open_env(env, {}, None), 1, seed=5)[0][1].recorded
        assert np.isnan(unfinished.total[1])
        assert unfinished.length[1] == 0
        assert not env.closed


@pytest.mark.filterwarnings("ignore:.*pending call")
def test_closing_does_not_wait_for_a_worker_that_hangs(monkeypatch):
    monkeypatch.setattr("gtrxl.envs.lease.GRACE", 0.1)
    row = uneven()

    def hanging():
        return gymnasium.wrappers.TransformReward(row(), lambda _: time.sleep(600))

    vector = open_env(lambda: AsyncVectorEnv([hanging], context="spawn"), {}, None).vector(1)
    vector.env.step_async([0])  # as when Ctrl-C comes within a step
    vector.close()
    assert not vector.env.processes[0].is_alive()


def test_a_reused_buffer_does_not_hide_the_final_observation():
    env = SyncVectorEnv([Counter] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    assert column(play(open_env(env, {}, None), 4), "next_obs")[0, :, 0].tolist() == [1, 2, 3, 1]
    assert env.autoreset_mode == AutoresetMode.SAME_STEP


def test_a_vector_environment_that_cannot_reset_one_row():
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(gymnasium.make_vec("CartPole-v1", 2))
    steps = play(open_env(env, {}, None), 40)
    idle, ended = column(steps, "idle"), column(steps, "terminated")
    assert idle.any()
    assert (idle[:, 1:] == (ended & ~idle)[:, :-1]).all()
    assert (column(steps, "reward") == ~idle).all()
    first = ended[0].argmax()
    assert [part[0] for part in steps[first][1].recorded] == [True, first + 1, first + 1]


def test_what_cannot_be_honoured_is_refused():
    env = SyncVectorEnv([Counter] * 2)
    factory = open_env(env, {}, None)
    with pytest.raises(UsageError, match=r"has 2 rows, but rollout\.num_envs asks for 3"):
        factory.vector(3)
    with pytest.raises(UsageError, match="async_workers"):
        factory.vector(2, workers=True)
    with pytest.raises(UsageError, match="episodes_per_task"):
        open_env(env, {}, None, episodes_per_task=2)
    with closing(factory.vector(2)), pytest.raises(UsageError, match="in use"):
        factory.vector(2)
