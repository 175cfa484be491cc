"""Parts that were passed in code are told apart by their code and their values."""

import os
import subprocess
import sys
import threading
from functools import cached_property, partial
from types import SimpleNamespace

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import optax

from gtrxl import Config
from gtrxl.algorithms import PPO
from gtrxl.runs.fingerprint import fingerprint
from gtrxl.runs.parts import Parts
from gtrxl.tasks import TMaze
from tests.helpers import Counter


class Maze:
    def __init__(self, walls):
        self.walls, self.random = walls, np.random.default_rng()

    @cached_property
    def size(self):
        return len(self.walls)

    def copy(self):
        return Maze(self.walls)


class Head(nn.Module):
    width: int = 1

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.width)(x)


def defined(source):
    exec(source, space := {"__name__": "script", "nn": nn, "jax": jax})
    return space["part"]


def parts(n):
    """Of each kind, one that depends on `n`."""
    return [
        lambda: Counter(at=n),
        lambda at=n: Counter(at=at),
        partial(Counter, at=n),
        Maze(np.arange(5000) == 2000 + n),
        Maze({"north", "south", str(n)}),
        Maze(n).copy,
        Maze([threading.Lock(), jax.random.key(n)]),
        TMaze(length=5 + n),
        Head(n),
        optax.sgd(0.1 * n),
        defined(f"def part(x): return x {'+-'[n - 1]} 1"),
        defined(f"SIZE = {n}\ndef helper(): return SIZE\ndef part(): return helper()"),
        defined(f"@jax.jit\ndef part(x): return x * {n}"),
        defined(f"class part:\n  @property\n  def pay(self): return {n}"),
        defined(f"class part(nn.Module):\n  def __call__(self, x): return x * {n}"),
        partial(PPO, clip_coef=0.1 * n),
    ]


def test_other_code_or_other_values_give_another_hash():
    hashes = [fingerprint(part) for n in (1, 2) for part in parts(n)]
    assert len(set(hashes)) == len(hashes)


def test_another_process_gets_the_same_hash():
    code = f"from {__name__} import *; print(*map(fingerprint, parts(1)))"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    theirs = subprocess.check_output([sys.executable, "-c", code], text=True, env=env)
    assert theirs.split() == [fingerprint(part) for part in parts(1)]


def test_of_a_scripts_arguments_only_those_that_are_read_count():
    def make(**given):
        args = SimpleNamespace(**given)
        return fingerprint(lambda: Maze(args.size)), fingerprint(lambda: Maze(given["size"]))

    assert make(size=1, seed=0) == make(size=1, seed=1)
    assert not set(make(size=1, seed=0)) & set(make(size=2, seed=0))


def test_using_a_part_does_not_change_its_hash():
    class Task(gymnasium.Env):
        action_space = gymnasium.spaces.Discrete(2)

    maze, head = Maze([1]), Head()
    before = fingerprint([Task, maze, head])
    assert Task.action_space.sample() + maze.size + maze.random.random() > 0
    jax.eval_shape(head.init, jax.random.key(0), np.zeros(2))
    assert fingerprint([Task, maze, head]) == before


def test_what_the_config_names_counts_if_it_is_the_users_own(monkeypatch):
    def keys(settings, **parts):
        return set(Parts(**parts).with_imports(Config.from_dict(settings)))

    spec = gymnasium.envs.registration.EnvSpec("Mine-v0", "tests.helpers:Counter")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for name in ("Mine-v0", "tests.helpers:Mine-v0", "tests.helpers:Counter"):
        assert keys({"env.id": name}) == keys({}, env=name) == {"env.id"}
        assert keys({"env.id": name}, env=Counter) == {"env"}
    for name in ("CartPole-v1", "gtrxl/TMaze-v0", "nowhere:Env"):
        assert keys({"env.id": name, "loggers": "tests.helpers:Counter"}) == set()
    assert keys({"core.kind": Head, "aux.mine.kind": Head}) == {"core.kind", "aux.mine.kind"}
