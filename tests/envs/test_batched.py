"""gymnasium's vector environments give the episodes that their rows would give alone."""

import time
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import (
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    TimeLimit,
    TransformReward,
)
from gymnasium.wrappers import vector as vector_wrappers

from gtrxl import UsageError
from gtrxl.envs import encode_text
from tests.envs.playing import column, open_env, play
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


def test_a_time_limit_outside_a_workers_recorder():
    row = uneven()
    with closing(AsyncVectorEnv([lambda: TimeLimit(row(), 1)] * 2, context="spawn")) as env:
        assert episodes(env) == [{(1, 1)}] * 2
    rows, same_step = [lambda: TimeLimit(row(), 1)], AutoresetMode.SAME_STEP
    env = AsyncVectorEnv(rows, context="spawn", autoreset_mode=same_step)
    with closing(env), pytest.raises(UsageError, match="put the time limit inside"):
        play(open_env(env, {}, None), 8, size=1)


def test_workers_that_normalise_rewards_unrecorded_are_refused():
    row = uneven()
    env = AsyncVectorEnv([lambda: NormalizeReward(row().unwrapped)], context="spawn")
    with closing(env), pytest.raises(UsageError, match="put RecordEpisodeStatistics inside it"):
        play(open_env(env, {}, None), 1, size=1)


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


def uneven_rows(mode):
    """Its rows end after 2 and after 3 steps, with returns of 3 and 6."""
    return SyncVectorEnv([lambda: TimeLimit(Counter(), 2), Counter], autoreset_mode=mode)


def episodes(env, num_steps=8):
    """Each row's returns and lengths, as the environment records them."""
    records = [transition.recorded for _, transition in play(open_env(env, {}, None), num_steps)]
    return [{(x.total[i], x.length[i]) for x in records if x.ended[i]} for i in range(2)]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", ["RecordEpisodeStatistics", "NormalizeReward"])
def test_returns_are_counted_inside_a_vector_wrapper(name, mode):
    env = getattr(vector_wrappers, name)(uneven_rows(mode))
    env = vector_wrappers.TransformReward(env, lambda reward: reward / 100 - 1)
    for _ in range(2):
        assert episodes(env) == [{(3, 2)}, {(6, 3)}]
    unfinished = play(open_env(env, {}, None), 2)[-1][1].recorded
    assert [part[1] for part in unfinished] == [False, 3, 2]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda env: RecordEpisodeStatistics(NormalizeReward(env)), (6, 3)),
        (lambda env: NormalizeReward(RecordEpisodeStatistics(env)), (6, 3)),
        (lambda env: RecordEpisodeStatistics(halved(env), stats_key="halves"), (6, 3)),
        (lambda env: TimeLimit(halved(env), 2), (3, 2)),
        (lambda env: Stopped(halved(env)), (3, 2)),
    ],
)
def test_rows_give_their_true_returns(wrap, expected, mode):
    env = SyncVectorEnv([lambda: wrap(Counter())] * 2, autoreset_mode=mode)
    assert episodes(env) == episodes(VectorWrapper(env)) == [{expected}] * 2


def halved(env):
    return TransformReward(RecordEpisodeStatistics(env), lambda reward: reward / 2)


class Stopped(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, obs[0] == 2, truncated, info


@pytest.mark.parametrize(
    "place",
    [
        lambda normalised: TimeLimit(normalised(NormalizeObservation, Counter()), 9),
        lambda normalised: SyncVectorEnv([lambda: normalised(NormalizeObservation, Counter())] * 2),
        lambda normalised: VectorWrapper(
            normalised(vector_wrappers.NormalizeObservation, SyncVectorEnv([Counter] * 2))
        ),
    ],
)
def test_only_fixed_statistics_may_normalise_observations(place):
    def fixed(kind, env):
        env = kind(env)
        env.update_running_mean, env.obs_rms.var = False, env.obs_rms.var * 4
        return env

    with pytest.raises(UsageError, match=r"NormalizeObservation .* inputs\.normalize_obs"):
        open_env(lambda: place(lambda kind, env: kind(env)), {}, None)
    steps = play(open_env(lambda: place(fixed), {}, None), 3)
    assert column(steps, "next_obs")[0, :, 0] == pytest.approx([0.5, 1, 1.5])


def test_a_wrappers_reward_for_a_step_that_only_resets_is_dropped():
    env = vector_wrappers.TransformReward(SyncVectorEnv([Counter] * 2), lambda reward: reward - 5)
    assert column(play(open_env(env, {}, None), 5), "reward")[0].tolist() == [-4, -3, -2, 0, -4]


class Handmade(VectorEnv):
    """Counts to 3, and resets within that step. `report(final_obs)` is the info there."""

    single_observation_space, single_action_space = Counter.observation_space, Discrete(2)
    num_envs = 2

    def __init__(self, mode, report, truncates=False):
        self.metadata = {"autoreset_mode": mode} if mode else {}
        self.report, self.truncates = report, truncates

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 1)), {}

    def step(self, actions):
        self.t += 1
        obs, over = np.full((2, 1), self.t), np.full(2, self.t == 3)
        ends = over & (not self.truncates), over & self.truncates
        if over.all():
            return self.reset()[0], over, *ends, self.report(obs)
        return obs, over, *ends, {}


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize(
    "report",
    [
        lambda obs: {"final_obs": obs, "won": np.ones(2)},
        lambda obs: {"final_obs": obs, "final_info": {"won": np.ones(2)}, "level": np.ones(2)},
        lambda obs: [{"terminal_observation": row, "won": 1} for row in obs],
    ],
)
def test_a_final_observation_shows_a_reset_within_the_step(report, mode):
    steps = play(open_env(Handmade(mode, report, truncates=True), {}, None), 6)
    assert column(steps, "next_obs")[1, :, 0].tolist() == [1, 2, 3] * 2
    assert [list(transition.info) for _, transition in steps] == [[], [], ["won"]] * 2
    assert mode or not column(steps, "idle").any()


def test_the_info_of_a_reset_is_not_the_last_episodes():
    class Levels(Counter):
        def reset(self, **options):
            return super().reset(**options)[0], {"level": self.steps}

        def step(self, action):
            return *super().step(action)[:4], {}

    for mode in AutoresetMode:
        env = VectorWrapper(SyncVectorEnv([Levels] * 2, autoreset_mode=mode))
        assert not any(transition.info for _, transition in play(open_env(env, {}, None), 4))


@pytest.mark.parametrize(
    ("mode", "report"),
    [
        (None, lambda _: {}),
        ("sometimes", lambda _: {}),
        (AutoresetMode.NEXT_STEP, lambda obs: {"final_obs": obs}),
    ],
)
def test_a_mode_that_is_unknown_or_untrue_is_refused(mode, report):
    with pytest.raises(UsageError, match="autoreset_mode"):
        play(open_env(Handmade(mode, report), {}, None), 4)


class Undeclared(VectorWrapper):
    """Keeps the mode and the final observations of its rows to itself."""

    unwrapped = property(lambda self: self)

    def __init__(self, mode, has_clock, pay):
        class Row(Counter):
            def reset(self, **options):
                return self.seen(super().reset(**options)[0]), {}

            def step(self, action):
                obs, _, *ends, _ = super().step(action)
                return self.seen(obs), pay(obs[0]), *ends, {}

            def seen(self, obs):
                return obs if has_clock else self.np_random.random(1, np.float32)

        super().__init__(SyncVectorEnv([Row] * 2, autoreset_mode=mode))
        self.metadata = {}

    def step(self, actions):
        return *self.env.step(actions)[:4], {}


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("has_clock", [False, True])
@pytest.mark.parametrize("first_pay", [0, 1])
def test_an_unnamed_mode_is_next_step_only_where_the_steps_show_it(mode, has_clock, first_pay):
    env = Undeclared(mode, has_clock, lambda t: first_pay if t == 1 else t)
    if mode == AutoresetMode.NEXT_STEP and (has_clock or first_pay):
        steps = play(open_env(env, {}, None), 8)
        assert column(steps, "reward")[0].tolist() == [first_pay, 2, 3, 0] * 2
        assert column(steps, "idle")[0].tolist() == [0, 0, 0, 1] * 2
    else:
        with pytest.raises(UsageError, match="autoreset_mode"):
            play(open_env(env, {}, None), 4)


def test_only_a_bootstrap_needs_the_final_observation():
    def steps(truncates, **use):
        env = Handmade(AutoresetMode.SAME_STEP, lambda _: {}, truncates)
        return play(replace(open_env(env, {}, None), **use), 4)

    for played in steps(False), steps(True, use="training"), steps(True, use="evaluation"):
        assert column(played, "next_obs")[0, :, 0].tolist() == [1, 2, 2, 1]
    with pytest.raises(UsageError, match=r"final_obs .* env\.bootstrap_truncated"):
        steps(True)


def test_a_vector_environment_without_a_rows_spaces_is_told_so():
    class Bare(VectorEnv):
        observation_space, action_space, num_envs = Discrete(2), Discrete(2), 2

    with pytest.raises(UsageError, match="has no single_observation_space"):
        open_env(Bare, {}, None)


def speaking():
    class Speaking(gymnasium.Env):
        observation_space, action_space = Dict(said=Text(5)), Discrete(2)

        def reset(self, *, seed=None, options=None):
            return {"said": "hello"}, {}

        def step(self, action):
            return {"said": "bye"}, 0, False, True, {}

    return Speaking


@pytest.mark.parametrize("mode", [None, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED])
def test_text_arrives(mode):
    env = (
        VectorWrapper(SyncVectorEnv([speaking()] * 2, autoreset_mode=mode)) if mode else speaking()
    )
    seen, transition = play(open_env(env, {}, None), 1)[0]
    np.testing.assert_array_equal(seen.obs["said"], [encode_text("hello", 128)] * 2)
    np.testing.assert_array_equal(transition.next_obs["said"], [encode_text("bye", 128)] * 2)


def test_text_in_shared_memory_is_refused():
    env = AsyncVectorEnv([speaking()], context="spawn")
    with closing(env), pytest.raises(UsageError, match="shared_memory=False"):
        open_env(env, {}, None)
