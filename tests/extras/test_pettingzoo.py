"""Multi-agent games: each agent is a row, which is idle while the agent is out of play."""

import re
import threading
from pathlib import Path

import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector import AutoresetMode, VectorEnv

import gtrxl
from gtrxl import UsageError
from tests.envs.playing import column, open_env, play
from tests.helpers import train

PLAIN = {"core.kind": "none", "total_timesteps": 48}


def shifts():
    """Defined in a function, so that a worker gets it without importing this file and JAX."""

    class Shifts(pettingzoo.ParallelEnv):
        """An agent sees the time, and is paid 1 a step, from its first time to its last."""

        def __init__(self, times=((0, 2), (0, 5), (3, 4), (9, 9)), mask_in="info"):
            self.times, self.mask_in = dict(zip("abcd", times, strict=False)), mask_in
            self.possible_agents = list(self.times)

        def observation_space(self, agent):
            masks = {"action_mask": MultiBinary(2)} if self.mask_in == "obs" else {}
            return Dict(time=Box(0, 9, ()), **masks)

        def action_space(self, agent):
            return Discrete(2)

        def reset(self, seed=None, options=None):
            self.t, self.agents = -1, []
            obs, *_, info = self.step({})
            return obs, info

        def step(self, actions):
            assert list(actions) == self.agents
            assert not any(actions.values())
            self.t += 1
            self.agents = [k for k, (first, last) in self.times.items() if first <= self.t < last]
            told = [*actions, *self.agents]
            masks = {k: {"action_mask": np.int8([k in self.agents, 0])} for k in told}
            obs = {k: {"time": self.t} | (masks[k] if self.mask_in == "obs" else {}) for k in told}
            info = {k: {"t": self.t} | (masks[k] if self.mask_in == "info" else {}) for k in told}
            left = {k: k not in self.agents for k in told}
            late = {k: left[k] and k == "b" for k in told}
            dead = {k: left[k] and not late[k] for k in told}
            return obs, dict.fromkeys(told, 1), dead, late, info

    return Shifts


Shifts = shifts()


@pytest.mark.parametrize(("mask_in", "workers"), [("obs", False), ("info", False), ("info", True)])
def test_agents_leave_early_and_join_late(mask_in, workers):
    factory = open_env(shifts(), {"mask_in": mask_in}, "action_mask")
    steps = play(factory, 10, size=8, workers=workers)
    playing = np.tile([[1, 1, 0, 0, 0], [1] * 5, [0, 0, 0, 1, 0], [0] * 5], (2, 2)) > 0
    np.testing.assert_array_equal(column(steps, "idle"), ~playing)
    np.testing.assert_array_equal(column(steps, "reward"), playing)
    ends = [column(steps, name) & playing for name in ("terminated", "truncated")]
    assert [np.argwhere(x[4:, :5]).tolist() for x in ends] == [[[0, 1], [2, 3]], [[1, 4]]]
    following = np.stack([x.next_obs["time"] for _, x in steps], 1)
    np.testing.assert_array_equal(following[playing], np.tile([1, 2, 3, 4, 5], (8, 2))[playing])
    for t, (seen, _) in enumerate(steps[:-1], 1):
        assert (seen.obs["time"][playing[:, t]] == t % 5).all()
        assert seen.mask.tolist() == [[True, not x] for x in playing[:, t]]
        assert seen.episode_start.tolist() == (ends[0] | ends[1] | ~playing)[:, t - 1].tolist()


def test_a_game_trains_resumes_and_evaluates(tmp_path):
    name = f"{__name__}:Shifts"
    train(PLAIN | {"env.id": name}, tmp_path)
    run = gtrxl.resume(tmp_path, total_timesteps=96, progress=False, allow_import=True)
    assert run.metrics["charts/episodes"].tolist() == [7, 7]
    assert run.metrics["charts/episodic_return"] == pytest.approx([(3 * 2 + 2 * 5 + 2) / 7] * 2)
    for game in name, Shifts(), lambda: Shifts():
        result = gtrxl.evaluate(run.agent, game, 7)
        assert result.returns.tolist() == result.lengths.tolist() == [2, 5, 1, 2, 5, 1, 2]
        assert result.info["t"].tolist() == [2, 5, 4, 2, 5, 4, 2]
    assert len(run.agent.trace(Shifts(((1, 2), (0, 5), (0, 3)))).rewards) == 5


class Unequal(Shifts):
    def action_space(self, agent):
        return Discrete(3 if agent == "c" else 2)


class Locked(Shifts):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Stranger(Shifts):
    def __init__(self):
        super().__init__()
        self.possible_agents = ["a", "b"]


@pytest.mark.parametrize(
    ("game", "size", "message"),
    [
        (Shifts, 6, "must be a multiple of 4, not 6"),
        (Unequal, 4, r"'a' has Discrete\(2\) and 'c' has Discrete\(3\)"),
        (Locked(), 4, "cannot be copied .* pass a function"),
        (Stranger, 2, r"\{'c'\} are in play, so each must be in possible_agents"),
        (pettingzoo.ParallelEnv, 1, "must list all of its agents"),
        (pettingzoo.AECEnv, 1, "For an AEC game, pass its parallel_env"),
    ],
)
def test_a_mistake_is_named(game, size, message):
    with pytest.raises(UsageError, match=message):
        play(open_env(game, {}, "action_mask"), 4, size)


class AgentsAsRows(VectorEnv):
    """Its reset restarts the game, whichever rows it is asked for."""

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012
    single_observation_space, single_action_space, num_envs = Discrete(1), Discrete(2), 2

    def __init__(self, times):
        self.game = Shifts(times)

    def reset(self, *, seed=None, options=None):
        self.game.reset(seed=seed, options=options)
        return np.zeros(2, int), {}

    def step(self, actions):
        _, *results, _ = self.game.step(dict(zip("ab", actions, strict=True)))
        return np.zeros(2, int), *(np.array(list(x.values())) for x in results), {}


def test_agents_as_the_rows_of_a_vector_must_finish_together():
    steps = play(open_env(AgentsAsRows([(0, 2), (0, 2)]), {}, None), 4)
    assert [seen.episode_start.all() for seen, _ in steps] == [False, True] * 2
    with pytest.raises(UsageError, match=r"ignores options\[.reset_mask.\].* pass the game"):
        play(open_env(AgentsAsRows([(0, 2), (0, 3)]), {}, None), 4)


def test_the_manuals_example():
    page = (Path(__file__).parents[2] / "docs/suites.md").read_text()
    found = {}
    for block in re.findall("```py\n(.*?)```", page, re.DOTALL):
        exec(block, found)
    metrics = found["run"].metrics
    assert set(metrics["charts/episodic_length"]) == {15}
    assert set(metrics["charts/episodic_return"]) == {0}  # what one player wins, the other loses
