"""Environments that hold on to their process: its random numbers, its one instance, its life."""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Discrete

from gtrxl import UsageError
from gtrxl.envs import workers
from tests.envs.playing import column, open_env, play
from tests.helpers import Counter


def noisy(library, reseeds):
    class Noisy(Counter):
        def __init__(self):
            super().__init__()
            self.offset = library.random()

        def reset(self, *, seed=None, options=None):
            if reseeds:
                library.seed(seed)
            return super().reset(seed=seed)

        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, self.offset + library.random(), *rest

    return lambda: Noisy()


@pytest.mark.parametrize("reseeds", [False, True])
@pytest.mark.parametrize("library", [np.random, random])
def test_global_generators_follow_the_seed_and_nothing_else(library, reseeds):
    def rewards(seed, size=2):
        return column(play(open_env(noisy(library, reseeds), {}, None), 7, size, seed), "reward")

    expected = rewards(3)
    assert len(np.unique([expected, rewards(8)])) == 28
    np.testing.assert_array_equal(rewards(3, size=1), rewards(3, size=1))
    library.seed(5)
    mine = library.random()
    with closing(open_env(noisy(library, reseeds), {}, None).vector(2, seed=3)) as vector:
        vector.reset([3, 4])
        for t in range(7):
            library.seed(5)
            rewards(1)  # as an evaluation does
            np.testing.assert_array_equal(vector.step(None, [0, 0])[2].reward, expected[:, t])
            assert library.random() == mine


def test_seeds_fit_a_signed_32_bit_integer():
    seeds = []

    class Seeded(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    with closing(open_env(Seeded, {}, None).vector(2)) as vector:
        vector.reset(np.uint32([2**32 - 1, 7]))
    assert seeds == [0, 2**31 - 1, 7]
    assert {type(seed) for seed in seeds} == {int}


def simulator():
    """It allows one instance in a process, and is of no use once closed."""

    class Simulator(gymnasium.Env):
        observation_space = action_space = Discrete(2)
        owner, closes = None, 0

        def __init__(self):
            if Simulator.owner == os.getpid():
                raise RuntimeError("one simulator per process")
            Simulator.owner = os.getpid()

        def reset(self, *, seed=None, options=None):
            assert not self.closes
            return 0, {}

        def step(self, action):
            return 0, os.getpid(), False, False, {}

        def close(self):
            Simulator.owner, self.closes = None, self.closes + 1

    return Simulator


def test_a_simulator_is_opened_once_at_a_time():
    kind = simulator()
    for make in (kind, lambda: kind()):
        assert column(play(open_env(make, {}, None), 1, size=1), "reward") == os.getpid()
        assert kind.owner is None
        open_env(make, {}, None)  # and dropped
        assert kind.owner is None
    with pytest.warns(UserWarning, match="the others run in workers"):
        pids = column(play(open_env(kind, {}, None), 1), "reward")
    assert pids[0] == os.getpid() != pids[1]


def test_an_environment_that_the_caller_holds_is_left_open():
    env = simulator()()
    for _ in range(2):
        play(open_env(lambda: env, {}, None), 1, size=1)
    with pytest.raises(UsageError, match="a new environment on each call"):
        open_env(lambda: env, {}, None).vector(2)
    assert env.closes == 0


def test_a_function_that_keeps_its_environment_has_it_closed_once():
    kind, kept = simulator(), []

    def make():
        kept[:] = kept or [kind()]
        return kept[0]

    play(open_env(make, {}, None), 1, size=1)
    assert kept[0].closes == 1


def failing(fail):
    """Defined in a function, so that a worker gets it without importing this file and JAX."""

    class Failing(gymnasium.Env):
        observation_space = action_space = Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            return 0, np.random.rand() if fail is None else fail(), False, False, {}

    return Failing


def test_workers_step_as_this_process_does_an_id_that_was_registered_here(monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Here-v0", EnvSpec("Here-v0", failing(None)))
    here, there = (play(open_env("Here-v0", {}, None), 3, workers=on) for on in (False, True))
    np.testing.assert_array_equal(column(here, "reward"), column(there, "reward"))


def test_an_environment_cannot_end_the_process():
    with pytest.raises(RuntimeError, match=r"called sys.exit\(0\)"):
        play(open_env(failing(lambda: sys.exit(0)), {}, None), 1)


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda: {}["gear"], KeyError, "gear(?s:.*)In the worker of environment 0"),
        (lambda: sys.exit(0), RuntimeError, "environment 0 raised SystemExit: 0"),
        (lambda: os._exit(3), RuntimeError, "environment 0 exited with status 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "killed by signal 9"),
        (
            lambda: (_ for _ in ()).throw(OSError("held", threading.Lock())),
            RuntimeError,
            "raised OSError: .*held",
        ),
    ],
)
def test_a_workers_failure_is_named(fail, error, message):
    before = set(multiprocessing.active_children())
    with pytest.raises(error, match=message):
        play(open_env(failing(fail), {}, None), 1, size=1, workers=True)
    assert set(multiprocessing.active_children()) <= before


def test_a_worker_that_hangs_is_named_and_ended_after_an_interrupt(monkeypatch):
    monkeypatch.setattr(workers, "GRACE", 0.1)
    monkeypatch.setattr(workers, "PATIENCE", 1)

    def hang():
        time.sleep(2)
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(600)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    before = set(multiprocessing.active_children())
    with pytest.warns(UserWarning, match="worker") as caught, pytest.raises(KeyboardInterrupt):
        play(open_env(failing(hang), {}, None), 1, size=1, workers=True)
    signal.signal(signal.SIGINT, handler)
    assert "environment 0 has not answered" in str(caught[-2].message)
    assert "environment 0 hung, and was killed" in str(caught[-1].message)
    assert set(multiprocessing.active_children()) <= before
