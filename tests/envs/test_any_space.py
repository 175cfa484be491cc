"""Spaces of any type, shape, start and nesting, with and without masks, drawn from seeds."""

import json
from contextlib import closing
from copy import deepcopy

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import gtrxl
from gtrxl.envs import Spec, TimeStep, spaces
from tests.envs.playing import open_env
from tests.helpers import assert_same, train

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
SHAPES = [(), (1,), (3,), (2, 3), (1, 2, 2), (4, 4, 1)]


def draw_space(rng, depth=2):
    def pick(options):
        return options[rng.integers(len(options))]

    integer, shape = pick(INTEGERS), pick(SHAPES[1:4])
    lowest = 0 if integer.startswith("u") else -3
    match rng.integers(7 if depth else 5):
        case 0:
            return Discrete(rng.integers(1, 5), start=rng.integers(lowest, 4), dtype=integer)
        case 1:
            start = rng.integers(lowest, 4, shape)
            return MultiDiscrete(rng.integers(1, 4, shape), integer, start=start)
        case 2:
            return MultiBinary(shape)
        case 3:
            low, high = pick([(-2, 0.5), (0.1, 0.3), (-np.inf, np.inf), (1, np.inf)])
            return Box(low, high, pick(SHAPES), pick(["float16", "float32", "float64"]))
        case 4:
            bounds = pick([(lowest, 9, integer), (2, 100, integer), (0, 1, "bool")])
            return Box(*bounds[:2], pick(SHAPES), bounds[2])
        case 5:
            return Tuple(draw_space(rng, depth - 1) for _ in range(rng.integers(1, 4)))
    return Dict([(key, draw_space(rng, depth - 1)) for key in "zam"[: rng.integers(1, 4)]])


def only(space, value):
    """The mask, in the form that gymnasium samples with, that allows nothing but `value`."""
    if isinstance(space, Dict):
        return {key: only(part, value[key]) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(map(only, space, value))
    if isinstance(space, Box):
        return None
    if isinstance(space, MultiBinary):
        return value

    def hot(n, index):
        return tuple(map(hot, n, index)) if np.ndim(n) else np.int8(np.arange(n) == index)

    return hot(space.n if isinstance(space, Discrete) else space.nvec, value - space.start)


def choices_of(space, value):
    parts = spaces.leaves(space, value)
    return [x for _, leaf, x in parts if not isinstance(leaf, Box)]


class Drawn(gymnasium.Env):
    """Shows `first` and then `last`, and ends. Under masks, only the choices of `wanted` pay."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.observation_space, self.action_space = draw_space(rng), draw_space(rng)
        self.observation_space.seed(seed)
        self.action_space.seed(seed)
        self.first, self.last = self.observation_space.sample(), self.observation_space.sample()
        self.wanted = self.action_space.sample()
        masked = seed % 2 and choices_of(self.action_space, self.wanted)
        self.info = {"action_mask": only(self.action_space, self.wanted)} if masked else {}

    def reset(self, *, seed=None, options=None):
        return deepcopy(self.first), self.info

    def step(self, action):
        assert action in self.action_space, action
        return deepcopy(self.last), self.pay(action), False, True, self.info

    def pay(self, action):
        pairs = zip(*(choices_of(self.action_space, x) for x in (action, self.wanted)), strict=True)
        return 1.0 - sum((a != b).sum() for a, b in pairs if self.info)


class JaxDrawn:
    def __init__(self, seed):
        self.twin = twin = Drawn(seed)
        self.observation_space, self.action_space = twin.observation_space, twin.action_space

    def reset(self, key):
        return 0, TimeStep(jax.tree.map(jnp.asarray, self.twin.first), info=self.twin.info)

    def step(self, key, state, action):
        for _, leaf, x in spaces.leaves(self.action_space, action):
            assert x.shape == leaf.shape
            assert not isinstance(leaf, Box) or x.dtype.kind == leaf.dtype.kind
        obs = jax.tree.map(jnp.asarray, self.twin.last)
        return state, TimeStep(obs, self.twin.pay(action), False, True, self.twin.info)


def two_rows(tree):
    return jax.tree.map(lambda x: np.float32([x, x]), tree)


@pytest.mark.parametrize(
    ("kind", "seed"), [*((Drawn, n) for n in range(80)), *((JaxDrawn, n) for n in range(20))]
)
def test_values_arrive_unchanged_and_actions_fit(kind, seed):
    twin, factory = Drawn(seed), open_env(kind, {"seed": seed}, "action_mask")
    spec = Spec(json.loads(json.dumps(factory.spec.text)))
    assert (spec.observation_space, spec.action_space) == (
        twin.observation_space,
        twin.action_space,
    )
    spec.require(open_env(Drawn, {"seed": seed}, "action_mask").spec)
    mask = spec.flat_mask(twin.info.get("action_mask"))
    discrete = [part.argmax() for part in np.split(mask, np.cumsum(spec.choices, dtype=int))[:-1]]
    continuous = np.random.default_rng(seed).normal(0, 2, (2, spec.continuous)).astype(np.float32)

    def run():
        with closing(factory.vector(2)) as vector:
            state, first = vector.reset(np.uint32([0, 1]))
            action = spec.to_env(np.int32([discrete] * 2), continuous, np)
            return first, *vector.step(state, action)[1:]

    first, following, transition = (jax.jit(run) if factory.jax_env else run)()
    assert_same((first.obs, following.obs), two_rows((twin.first, twin.first)))
    assert_same(transition.next_obs, two_rows(twin.last))
    for _, leaf, x in spaces.leaves(spec.observation_space, first.obs):
        assert x.dtype == spaces.array_dtype(leaf)
    assert transition.reward.tolist() == [1, 1]
    assert_same(following.mask, two_rows(mask) if twin.info else None)


@pytest.mark.parametrize(("kind", "seed"), [(Drawn, 57), (JaxDrawn, 57)])
def test_training_saving_loading_and_predicting(kind, seed, tmp_path):
    settings = {"core.kind": "none", "total_timesteps": 48, "inputs.prev_actions": 1}
    run = train(settings, tmp_path, env=lambda: kind(seed))
    assert run.metrics["charts/episodic_return"].tolist() == [1]
    twin, agent = Drawn(seed), gtrxl.load(tmp_path).agent
    assert_same(agent.variables, run.agent.variables)
    action, _ = agent.predict(twin.first, **twin.info)
    assert twin.step(action)[1] == 1
