"""The gymnax adapter against gymnax itself."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces
from gymnax.wrappers.purerl import FlattenObservationWrapper, GymnaxWrapper, LogWrapper

from gtrxl import UsageError
from gtrxl.envs import Gymnax
from gtrxl.testing import check_env
from tests.envs.playing import column, open_env, play
from tests.helpers import assert_close


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("CartPole-v1", LogWrapper),
        ("Pendulum-v1", None),
        ("MemoryChain-bsuite", None),
        ("Catch-bsuite", FlattenObservationWrapper),
        ("Breakout-MinAtar", None),
    ],
)
def test_an_episode_is_gymnaxs_own(name, wrap):
    env, params = gymnax.make(name)
    env, params = wrap(env) if wrap else env, params.replace(max_steps_in_episode=7)
    ours, key = Gymnax(env, params), jax.random.key(0)
    (obs, theirs), (state, step) = env.reset(key, params), ours.reset(key)
    assert_close(step.obs.ravel(), obs.ravel())
    our_step, ended = jax.jit(ours.step), False
    while not ended:
        key, step_key = jax.random.split(key)
        action = env.action_space(params).sample(key)
        _, theirs, reward, *ends, info = env.step(step_key, theirs, action, params)
        state, step = our_step(step_key, state, action)
        assert_close(step.obs.ravel(), info["final_observation"].ravel())
        assert_close(step[1:4], (reward.squeeze(), *ends))
        ended = any(ends)


class Changed(GymnaxWrapper):
    """Changes `obs` and, as most wrappers do, leaves `final_observation` as it was."""

    def __init__(self, change, space=None):
        super().__init__(gymnax.make("CartPole-v1")[0])
        self.change, self.space = change, space

    def observation_space(self, params):
        return self.space or self._env.observation_space(params)

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return self.change(obs), state

    def step(self, key, state, action, params=None):
        obs, *rest = self._env.step(key, state, action, params)
        return self.change(obs), *rest


def steps_of(env):
    params = env.default_params.replace(max_steps_in_episode=3)
    return play(open_env(Gymnax(env, params), {}, None), 4)


@pytest.mark.parametrize(
    ("change", "space"),
    [
        (lambda obs: obs.at[..., 1::2].set(0), None),
        (lambda obs: obs[..., ::2], spaces.Box(-5, 5, (2,))),
    ],
)
def test_the_agent_sees_what_a_wrapper_returns_at_the_end_too(change, space):
    plain, hidden = steps_of(Changed(lambda obs: obs)), steps_of(Changed(change, space))
    assert column(hidden, "truncated").tolist() == [[False, False, True, False]] * 2
    assert_close(column(hidden, "next_obs"), change(jnp.array(column(plain, "next_obs"))))
    assert (abs(column(plain, "next_obs")[:, 2, 1]) > 0.4).all()  # three pushes, and no reset


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, 200), (np.float32, 0.5)])
def test_bytes_stay_bytes_unless_a_wrapper_has_scaled_them(dtype, value):
    env = Changed(lambda _: jnp.full((4, 4), value, dtype), spaces.Box(0, 255, (4, 4), jnp.uint8))
    assert Gymnax(env).observation_space.dtype == dtype
    seen = column(steps_of(env), "next_obs")
    assert seen.dtype == dtype
    assert (seen == value).all()


def test_a_bare_environment_works():
    env, params = gymnax.make("CartPole-v1")
    check_env(env, num_steps=50)
    short = open_env(lambda: (env, params.replace(max_steps_in_episode=1)), {}, None)
    assert column(play(short, 2), "truncated").all()


class Vectorised(GymnaxWrapper):
    def reset(self, keys, params=None):
        return jax.vmap(self._env.reset, (0, None))(keys, params)


class OfFour(Vectorised):
    def reset(self, key, params=None):
        return super().reset(jax.random.split(key, 4), params)


@pytest.mark.parametrize("wrap", [Vectorised, OfFour])
def test_one_that_is_batched_already_is_explained(wrap):
    with pytest.raises(UsageError, match="must not be batched already"):
        open_env(wrap(gymnax.make("CartPole-v1")[0]), {}, None)
