import json
import sys
from contextlib import closing, nullcontext
from types import SimpleNamespace

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple

from gtrxl import UsageError
from gtrxl.envs import Spec, TimeStep, encode_text, spaces
from tests.envs.playing import JaxCounter, open_env, play
from tests.helpers import Counter


def spec_of(observation=None, action=None, info=(), text=128):
    env = SimpleNamespace(
        observation_space=observation or Discrete(2), action_space=action or Discrete(2)
    )
    return Spec.of(env, info, "action_mask", text_features=text)


@pytest.mark.parametrize("env", [Counter, JaxCounter()])
def test_no_step_is_only_a_reset_and_the_final_observation_is_kept(env):
    with closing(open_env(env, {}, None).vector(2)) as vector:
        state, seen = vector.reset(np.arange(2, dtype=np.uint32))
        rows = []
        for _ in range(6):
            state, following, transition = vector.step(state, np.zeros(2, np.int32))
            rows.append((seen.obs, seen.episode_start, *transition[:4]))
            seen = following
    episode = [[0, 1, 1, 1, 0, 0], [1, 0, 2, 2, 0, 0], [2, 0, 3, 3, 0, 1]]
    assert [[x[1].item() for x in row] for row in rows] == episode * 2


def test_spaces_survive_json():
    space = Dict(
        z=Box(np.float32([-np.inf, 0.1]), np.float32([1, np.inf])),
        a=Tuple([Discrete(3, start=-1), MultiBinary((2, 3)), Box(0, 255, (4, 4), np.uint8)]),
        m=MultiDiscrete([[2, 3]], start=[[1, 0]], dtype=np.int32),
        u=Box(-np.inf, np.inf, (), np.float64),
    )
    back = spaces.from_json(json.loads(json.dumps(spaces.to_json(space, ""), allow_nan=False)))
    assert back == space
    assert list(back) == ["z", "a", "m", "u"]


def test_actions_are_rescaled_clipped_and_shifted():
    box = Box(np.float32([0, -np.inf, 2]), np.float32([10, np.inf, np.inf]))
    spec = spec_of(action=Dict(z=Discrete(3, start=5), box=box, a=MultiDiscrete([2, 4])))
    assert (spec.choices, spec.continuous) == ((3, 2, 4), 3)
    action = spec.to_env(np.array([[2, 1, 3]] * 2), np.array([[0.5, 7, 0], [-3, -7, 9]]), np)
    expected = {"z": [7, 7], "box": [[7.5, 7, 2], [0, -7, 9]], "a": [[1, 3], [1, 3]]}
    assert jax.tree.map(np.ndarray.tolist, action) == expected


def test_masks_may_be_flat_or_nested():
    action = Dict(z=Discrete(2), box=Box(0, 1, (1,)), a=MultiDiscrete([2, 3]))
    spec, flat = spec_of(action=action, info={"action_mask": 0}), [1, 0, 0, 1, 1, 1, 0]
    nested = {"a": (np.int8([0, 1]), np.int8([1, 1, 0])), "z": [True, False]}
    assert spec.flat_mask(flat).tolist() == spec.flat_mask(nested).tolist() == flat
    with pytest.raises(UsageError, match=r"shape \(3,\), expected \(7,\)"):
        spec.flat_mask([1, 1, 1])
    for mask, faulty in [
        (flat, False),
        ([1, 1, 0, 0, 1, 1, 1], True),
        ([0, 0, 1, 1, 1, 1, 1], True),
    ]:
        assert any(spec.faults(np.int32([0]), mask=np.array([mask], bool)).values()) == faulty
    assert spec.faults(np.int32([2]))["the observation lies outside its space"]


def test_unsupported_spaces_are_named():
    with pytest.raises(UsageError, match=r"observation space\['list'\] is a Sequence"):
        spec_of(Dict(list=Sequence(Discrete(2))))
    with pytest.raises(UsageError, match="holds no numbers"):
        spec_of(Text(3), text=0)
    with pytest.raises(UsageError, match="action space holds Text"):
        spec_of(action=Text(3))


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("popgym-BattleshipEasy-v0", (8, 8)),
        ("MiniGrid-MemoryS7-v0", (7,)),
        ("tests.helpers:Counter", (2,)),
        ("gtrxl.tasks:gtrxl/TMaze-v0", (4,)),
    ],
)
def test_ids_need_no_import(name, choices):
    factory = open_env(name, {}, "action_mask")
    assert factory.spec.choices == choices
    assert (factory.jax_env is not None) == ("gtrxl/" in name)


def test_a_wrapped_task_is_not_run_without_its_wrapper():
    assert open_env("gtrxl/TMaze-v0", {"max_episode_steps": 2}, None).jax_env is None


@pytest.mark.parametrize(
    ("env", "kwargs", "message"),
    [
        ("CartPol-v1", {}, "Did you mean: `CartPole`"),
        ("ALE/Pong-v5", {}, "pip install ale-py"),
        ("gtrxl/TMaze-v0", {"lenght": 3}, "no parameter 'lenght'"),
        ("CartPole-v1", {"mass": 3}, "env.kwargs"),
        ("FrozenLake-v1", {"map_name": "5x5"}, "KeyError: '5x5'"),
        ("nowhere.at_all:Env", {}, "cannot import nowhere.at_all:Env"),
        (gymnasium.make("CartPole-v1"), {}, "pass a function"),
        (lambda: 3, {}, "but got int"),
        (lambda: Counter, {}, "but got type: <class .*Counter"),
    ],
)
def test_an_environment_that_cannot_be_made_is_explained(env, kwargs, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(UsageError, match=message):
        open_env(env, kwargs, None)


class Wide(JaxCounter):
    def __init__(self, field):
        self.field = field

    def step(self, key, t, action):
        return t, TimeStep(jnp.zeros(1))._replace(**{self.field: jnp.zeros(2)})


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Counter("nan obs"), "the observation is NaN"),
        (lambda: Counter("nan obs", at=3), "NaN or infinite at the end of an episode"),
        (lambda: Counter("nan reward"), "the reward is NaN"),
        (lambda: Counter("wide obs"), r"observation has shape \(2,\), expected \(1,\)"),
        (lambda: Counter("wide reward"), r"reward is .* of shape \(2,\)"),
        (Wide("obs"), r"observation has shape \(2,\), expected \(1,\)"),
        (Wide("reward"), r"reward has shape \(2,\)"),
    ],
)
def test_a_faulty_environment_is_named(env, message):
    with pytest.raises(UsageError, match=message):
        play(open_env(env, {}, None), 3)


def test_a_mask_key_that_is_nowhere_is_an_error():
    with pytest.raises(UsageError, match="action_mask_key is 'legal'"):
        open_env("CartPole-v1", {}, "legal")


def test_a_state_is_not_rounded_to_the_type_that_reset_gave():
    class Halves(JaxCounter):
        def step(self, key, t, action):
            return t + 0.5, TimeStep(jnp.ones(1))

    vector = open_env(Halves(), {}, None).vector(1)
    with pytest.raises(UsageError, match="int32 after reset, but float32 after step"):
        vector.step(vector.reset(np.uint32([0]))[0], np.int32([0]))


@pytest.mark.parametrize("value", [0.5, np.nan, 300, -1])
def test_a_byte_is_not_made_of_what_is_none(value):
    space = Box(0, 255, (1,), np.uint8)
    assert spaces.conform(space, [7.0]).tolist() == [7]
    with pytest.raises(UsageError, match="NaN, fractions or numbers too large"):
        spaces.conform(space, [value])


def test_a_mask_is_not_misread():
    spec = spec_of(action=Dict(move=MultiDiscrete([1, 2])), info={"action_mask": 0})
    assert spec.flat_mask({"move": [[1], [0, 1]]}).tolist() == [True, False, True]
    with pytest.raises(UsageError, match="1 where allowed"):
        spec.flat_mask([0, -np.inf, 0])
    with pytest.raises(UsageError, match="'move_mask'"):
        spec.flat_mask({"move_mask": [1, 0, 1]})
    for expecting, info in [(spec, {}), (spec_of(), {"action_mask": [1, 1]})]:
        with pytest.raises(UsageError, match="after reset and after every step"):
            expecting.find_mask(0, info)


def test_a_part_that_holds_only_text_can_be_left_out():
    spec = spec_of(Dict(x=Discrete(2), words=Tuple([Dict(t=Text(5))])), text=0)
    assert spec.observation_space == Dict(x=Discrete(2))
    assert spaces.conform(spec.raw_observation_space, {"x": 1, "words": ({"t": "a"},)}) == {"x": 1}
    assert spaces.conform_rows(spec.raw_observation_space, [{"x": 1}]) == {"x": [1]}


def test_a_text_may_come_in_an_array():
    space = spec_of(Text(5)).raw_observation_space
    np.testing.assert_array_equal(spaces.conform(space, np.array("a b")), encode_text("a b"))


@pytest.mark.filterwarnings("ignore:.*length of a multi-dimensional")
def test_a_table_of_choices_takes_the_mask_that_gymnasium_samples_with():
    space = MultiDiscrete([[2, 3], [1, 2]])
    mask = ((np.int8([0, 1]), np.int8([0, 0, 1])), (np.int8([1]), np.int8([1, 0])))
    assert space.sample(mask).tolist() == [[1, 2], [0, 0]]
    assert spec_of(action=space).flat_mask(mask).tolist() == [0, 1, 0, 0, 1, 1, 1, 0]
    forced = spec_of(action=MultiBinary(3)).flat_mask(np.int8([0, 1, 2]))
    assert forced.tolist() == [1, 0, 0, 1, 1, 1]


class Turns(Counter):
    def action_masks(self):
        return np.arange(2) == self.buffer[0] % 2


class TurnsInInfo(Counter):
    def reset(self, **options):
        return super().reset(**options)[0], {"action_masks": Turns.action_masks(self)}

    def step(self, action):
        return *super().step(action)[:4], {"action_masks": Turns.action_masks(self)}


def turns_in_obs():
    env, space = Turns(), Dict(action_masks=MultiBinary(2))
    wrap = gymnasium.wrappers.TransformObservation
    return wrap(env, lambda _: {"action_masks": env.action_masks()}, space)


@pytest.mark.parametrize(
    "env", [Turns, lambda: gymnasium.wrappers.TimeLimit(Turns(), 9), TurnsInInfo, turns_in_obs]
)
def test_action_masks_are_found_under_their_other_name(env):
    factory = open_env(env, {}, "action_mask")
    steps = play(factory, 4)
    assert [seen.mask[0].tolist() for seen, _ in steps] == [[0, 1], [1, 0], [1, 0], [0, 1]]
    assert not any("action_masks/0" in transition.info for _, transition in steps)
    assert open_env(env, {}, None).spec.mask_in is None


@pytest.mark.parametrize(
    ("part", "mine", "theirs", "accepted"),
    [
        ("observation", Box(-1, 1, (2,)), Box(-np.inf, 9, (2,), np.float64), True),
        ("observation", Box(0, 4, (2,), int), Box(0, 9, (2,), np.int16), True),
        ("observation", Discrete(3), Discrete(3, dtype=np.int32), True),
        ("observation", Box(-1, 1, (2,)), Box(-1, 1, (3,)), False),
        ("observation", Box(0, 255, (2,), np.uint8), Box(0, 10, (2,), np.uint8), False),
        ("observation", Box(0, 255, (2,), np.uint8), Box(0, 255, (2,)), False),
        ("observation", Discrete(3), Discrete(3, start=1), False),
        ("action", Box(-0.1, 1, (2,)), Box(-0.1, 1, (2,), np.float64), True),
        ("action", Box(-1, 1, (2,)), Box(-2, 2, (2,)), False),
        ("action", Box(-1, 1, (2,)), Box(-1, 1, (2,), int), False),
    ],
)
def test_only_a_space_that_would_be_misread_is_refused(part, mine, theirs, accepted):
    with nullcontext() if accepted else pytest.raises(UsageError, match=f"agent's {part} space"):
        spec_of(**{part: mine}).require(spec_of(**{part: theirs}))


def test_a_jax_environments_mask_method_is_refused_unless_masks_are_off():
    class Masked(JaxCounter):
        def action_masks(self, state):
            return jnp.array([True, False])

    with pytest.raises(UsageError, match="method action_masks: put the mask under 'action_mask'"):
        open_env(Masked(), {}, "action_mask")
    assert open_env(Masked(), {}, None).spec.mask_in is None


class FourValues(Counter):
    def step(self, action):
        return np.zeros(1), 0.0, False, {}


class NoSeed(Counter):
    def reset(self):
        return np.zeros(1)


class OnlyObs(Counter):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2)


class NoEnv:
    observation_space, action_space = Counter.observation_space, Counter.action_space
    reset, step = NoSeed.reset, FourValues.step


@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize("env", [FourValues, NoSeed, NoEnv])
def test_the_old_gym_interface_is_explained(env, limit, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Old-v0", EnvSpec("Old-v0", env, None, False, limit))
    for name in (env, "Old-v0"):
        with pytest.raises(UsageError, match=r"Subclass gymnasium\.Env"):
            play(open_env(name, {}, None), 1)


def test_what_is_near_the_interface_is_told_apart():
    class NoInfo(Counter):
        def step(self, action):
            return *super().step(action)[:4], None

    class Buggy(Counter):
        def step(self, action):
            _, _, _, _, _ = range(4)

    assert play(open_env(NoInfo, {}, None), 1)[0][1].reward.tolist() == [1, 1]
    with pytest.raises(UsageError, match="reset must return 2 values"):
        open_env(OnlyObs, {}, None)
    with pytest.raises(ValueError, match=r"^not enough values to unpack"):
        play(open_env(Buggy, {}, None), 1)


@pytest.mark.parametrize(
    ("name", "package"),
    [("craftax/Craftax-Symbolic-v1", "craftax.craftax_env"), ("envpool/Pong-v5", "envpool")],
)
def test_a_missing_suite_gives_its_install_command(name, package, monkeypatch):
    suite = name.partition("/")[0]
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"gtrxl.envs.suites.{suite}", raising=False)
    with pytest.raises(UsageError, match=f"pip install {suite}"):
        open_env(name, {}, None)
