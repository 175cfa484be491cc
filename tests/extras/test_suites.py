"""Each suite's adapter against the suite's own `step`, on the same keys."""

import bz2
import pickle

import envpool
import gymnax
import jax
import jax.numpy as jnp
import navix
import numpy as np
import popgym_arcade
import pytest
import xminigrid
from craftax.craftax_env import make_craftax_env_from_name
from gymnasium.vector import VectorWrapper

import gtrxl
from gtrxl import UsageError
from gtrxl.cli import main
from gtrxl.testing import check_env
from tests.envs.playing import column, open_env, play
from tests.helpers import assert_close, assert_same, train

KEY = jax.random.PRNGKey(3)


@pytest.fixture(autouse=True)
def _the_suites_promote_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


def make(name, **kwargs):
    return open_env(name, kwargs, None).jax_env


def episode(env, actions):
    """The steps until the episode ends, each with its key and action; and the first."""
    state, first = jax.jit(env.reset)(KEY)
    step, steps = jax.jit(env.step), []
    for t, action in enumerate(actions):
        state, result = step(key := jax.random.fold_in(KEY, t), state, action)
        assert np.asarray(result.obs) in env.observation_space
        steps.append((key, action, result))
        if result.terminated or result.truncated:
            return first, steps
    raise AssertionError("the episode did not end")


def ending(steps):
    return len(steps), bool(steps[-1][2].terminated), bool(steps[-1][2].truncated)


def test_gymnax_takes_arguments_and_parameters():
    env, params = gymnax.make("MemoryChain-bsuite", num_bits=2)
    params = params.replace(memory_length=3)
    first, steps = episode(make("gymnax/MemoryChain-bsuite", num_bits=2, memory_length=3), [1] * 9)
    obs, state = env.reset(KEY, params)
    assert_same(first.obs, obs)
    for key, action, ours in steps:
        _, state, reward, *ends, info = env.step(key, state, action, params)
        assert_close(ours[:4], (info["final_observation"], reward, *ends))
    assert ending(steps) == (4, True, False)


def test_craftax():
    ours = make("craftax/Craftax-Classic-Symbolic-v1", max_timesteps=5, map_size=[16, 16])
    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=False)
    env = type(env)(env.default_static_params().replace(map_size=(16, 16)))
    params = env.default_params.replace(max_timesteps=5)
    first, steps = episode(ours, [1, 5, 3, 5, 2])
    obs, state = env.reset(KEY, params)
    assert_close(first.obs, obs)
    for key, action, step in steps:
        obs, state, reward, done, info = env.step(key, state, action, params)
        assert_close((step.obs, step.reward, step.truncated), (obs, reward, done))
        assert step.info == {key: x for key, x in info.items() if "Achievements" in key}
    assert ending(steps) == (5, False, True)
    ours.env = env  # whose step is compiled already
    dying = state.replace(timestep=state.timestep * 0, player_health=state.player_health * 0)
    assert ours.step(KEY, dying, 0)[1][2:4] == (True, False)


def test_craftaxs_scores_come_from_the_rates():
    from craftax.craftax.constants import Achievement

    classic = open_env("craftax/Craftax-Classic-Symbolic-v1", {}, None)
    rates = {"Achievements/a": 99.0, "Achievements/b": 0.0, "other": 5.0}
    assert classic.scores(rates)["score"] == pytest.approx(9)  # the root of 100 x 1, less 1
    rates = {f"Achievements/{x.name.lower()}": 0.0 for x in Achievement}
    rates |= {"Achievements/collect_wood": 100.0, "Achievements/defeat_necromancer": 50.0}
    full = open_env("craftax/Craftax-Symbolic-v1", {}, None)
    assert full.scores(rates)["score"] == pytest.approx(100 * (1 + 8 / 2) / 226)


@pytest.mark.parametrize(
    ("actions", "expected"), [([1] * 9, (9, False, True)), ([0] * 6 + [1, 0], (8, True, False))]
)
def test_xminigrid(actions, expected):
    env, params = xminigrid.make("MiniGrid-MemoryS8", max_steps=9)
    first, steps = episode(make("xminigrid/MiniGrid-MemoryS8", max_steps=9), actions)
    theirs, their_step = jax.jit(env.reset)(params, KEY), jax.jit(env.step)
    assert_same(first.obs, theirs.observation)
    for _, action, step in steps:
        theirs = their_step(params, theirs, action)
        assert_same(step[:2], (theirs.observation, theirs.reward))
    assert theirs.last()
    assert ending(steps) == expected


def test_xland_keeps_its_ruleset_through_a_task(tmp_path, monkeypatch):
    name, tiles = "xminigrid/XLand-MiniGrid-R1-9x9", np.uint8([[[3, c]] for c in range(1, 9)])
    empty = xminigrid.make("XLand-MiniGrid-R1-9x9")[1].ruleset
    goals, rules = (np.stack([x] * 8) for x in (empty.goal, empty.rules))
    stored = {"goals": goals, "rules": rules, "init_tiles": tiles, "num_rules": np.ones(8)}
    (tmp_path / "trivial_21k").write_bytes(bz2.compress(pickle.dumps(stored)))
    monkeypatch.setattr(xminigrid.benchmarks, "DATA_PATH", str(tmp_path))
    kwargs = {"benchmark": "trivial-21k", "rulesets": [0.5, 1]}
    env = open_env(name, kwargs, None, episodes_per_task=3).jax_env
    task, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(KEY, 32))
    grids = np.concatenate([task.inner[1].state.grid[:, None], task.starts[0][1].state.grid], 1)
    colours = grids[grids[..., 0] == 3][:, 1].reshape(32, 3)
    assert (colours == colours[:, :1]).all()
    assert set(colours.flat) == {5, 6, 7, 8}
    assert (grids[:, 0] != grids[:, 1]).any((1, 2, 3)).mean() > 0.8
    with pytest.raises(UsageError, match=r"env\.kwargs\.benchmark must be one of trivial"):
        make(name)


@pytest.mark.parametrize(
    ("view", "actions", "expected"),
    [
        ("symbolic", [2, 2, 1, 2, 2], (5, True, False)),
        ("categorical_first_person", [0] * 6, (6, False, True)),
    ],
)
def test_navix(view, actions, expected):
    seen = getattr(navix.observations, view)
    env = navix.make("Navix-Empty-5x5-v0", max_steps=6, observation_fn=seen)
    ours = make("navix/Navix-Empty-5x5-v0", max_steps=6, observation_fn=view)
    first, steps = episode(ours, actions)
    theirs, their_step = jax.jit(env.reset)(KEY), jax.jit(env.step)
    assert_same(first.obs, theirs.observation)
    for _, action, step in steps:
        theirs = their_step(theirs, action)
        assert_same(step[:2], (theirs.observation, theirs.reward))
    assert theirs.is_done()
    assert ending(steps) == expected


def test_navix_keeps_the_laws_with_doors_and_keys():
    kwargs = {"observation_fn": "symbolic_first_person", "max_steps": 20}
    check_env("navix/Navix-DoorKey-5x5-v0", env_kwargs=kwargs, num_steps=60)


def test_arcade():
    env, params = popgym_arcade.make("CartPoleEasy", partial_obs=True)
    env.is_terminated = env.is_terminal
    ours = make("arcade/CartPoleEasy", partial_obs=True, force_mag=20.0)
    params = params.replace(force_mag=20.0)
    first, steps = episode(ours, [3] * 30)
    obs, state = env.reset(KEY, params)
    assert first.obs.dtype == jnp.uint8 == ours.observation_space.dtype
    assert_same(first.obs, obs)
    their_step = jax.jit(env.step_env)  # gymnax 1.x's `step` would end it after one
    for key, action, step in steps:
        obs, state, reward, done, _ = their_step(jax.random.split(key)[0], state, action, params)
        assert_same(step[:3], (obs, reward, done))
    assert ending(steps)[1:] == (True, False)
    ours.env.step_env = their_step
    late = state.replace(time=state.time * 0 + 200, x=state.x * 0, theta=state.theta * 0)
    late = late.replace(theta_dot=late.theta)
    assert ours.step(KEY, late, 0)[1][2:4] == (False, True)


@pytest.mark.parametrize("by_id", [True, False])
def test_envpool(by_id):
    def pool(seeds):
        return envpool.make_gymnasium(
            "CartPole-v1", num_envs=len(seeds), seed=seeds, max_episode_steps=9
        )

    factory = open_env(
        *(("envpool/CartPole-v1", {"max_episode_steps": 9}) if by_id else (pool([0, 1, 2]), {})),
        None,
    )
    steps = play(factory, 40, size=3)
    assert {"terminated", "truncated"} == {
        name for name in ("terminated", "truncated") if column(steps, name).any()
    }
    for row in range(3):
        theirs = pool([row])
        for _ in range(1 if by_id else 2):  # a pool that is given has been reset once before
            theirs.reset()
        for seen, transition in steps:
            obs, *results, _ = theirs.step(np.int32([0]))
            assert_same([x[row] for x in transition[:4]], [x[0] for x in (obs, *results)])
            if any(results[1:]):
                obs = theirs.step(np.int32([0]))[0]
            assert_same(seen.obs[row], obs[0])
            assert (transition.idle, transition.info) == (None, {})


@pytest.mark.parametrize("limit", [2000, 250])
@pytest.mark.parametrize("how", ["by id", "made", "wrapped"])
def test_envpools_atari_counts_whole_games_with_their_scores(how, limit):
    kwargs = {"img_height": 8, "img_width": 8, "stack_num": 1, "max_episode_steps": limit}
    kwargs |= {"episodic_life": True, "reward_clip": True}
    theirs, ours = (envpool.make_gymnasium("SpaceInvaders-v5", seed=0, **kwargs) for _ in range(2))
    for _ in range(1 if how == "by id" else 2):
        theirs.reset()
    score, length, lives, over = 0, 0, 0, False
    while not over:
        _, _, lost, _, info = theirs.step(np.int32([1]))
        score, length, lives = score + info["reward"][0], length + 1, lives + lost[0]
        over = info["terminated"][0] or length == limit
        if lost[0] and not over:
            theirs.step(np.int32([1]))

    env = {"by id": "envpool/SpaceInvaders-v5", "made": ours, "wrapped": VectorWrapper(ours)}[how]
    factory = open_env(env, kwargs if how == "by id" else {}, None)
    steps = [x for _, x in play(factory, length + lives, size=1, action=1)]
    assert [(x.recorded.total[0], x.recorded.length[0]) for x in steps if x.recorded.ended[0]] == [
        (score, length)
    ]
    assert lives == (1 if limit == 250 else 3)
    assert score > sum(x.reward[0] for x in steps) > 0
    assert {key for x in steps for key in x.info} == {"lives"}


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("gymnax/MemoryChain", {}, "Did you mean gymnax/MemoryChain-bsuite"),
        ("navix/Navix-DoorKey-5x5", {}, "Did you mean navix/Navix-DoorKey-5x5-v0"),
        ("gymnax/CartPole-v1", {"gravty": 1}, "no parameter 'gravty'; it takes .*gravity"),
        ("craftax/Craftax-Classic-Symbolic-v1", {"size": 1}, "no parameter 'size'"),
        ("xminigrid/MiniGrid-MemoryS8", {"benchmark": "small-1m"}, "no parameter 'benchmark'"),
        ("xminigrid/XLand-MiniGrid-R1-9x9", {"benchmark": "a/path"}, "must be one of"),
        ("navix/Navix-Empty-5x5-v0", {"size": 1}, "size"),
        ("arcade/CartPoleEasy", {"max_steps_in_episode": 5}, "max_steps_in_episode"),
        ("envpool/CartPole-v1", {"seed": 1}, "seed cannot be set"),
        ("envpool/CartPole-v1", {"mass": 1}, "mass"),
    ],
)
def test_a_mistake_is_named(name, kwargs, message):
    with pytest.raises(UsageError, match=message):
        open_env(name, kwargs, None)


@pytest.mark.parametrize("name", ["gymnax/MemoryChain-bsuite", "envpool/CartPole-v1"])
def test_an_id_trains_resumes_and_evaluates(name, tmp_path, capsys):
    train({"env.id": name, "core.kind": "none", "total_timesteps": 48}, tmp_path)
    run = gtrxl.resume(tmp_path, total_timesteps=96, progress=False)
    assert run.metrics["global_step"].tolist() == [48, 96]
    first, again = (gtrxl.evaluate(run.agent, name, 6, deterministic=False) for _ in range(2))
    assert_same(first.returns, again.returns)
    assert len(set(first.returns)) > 1
    main(["tasks", name.partition("/")[0]])
    assert name in capsys.readouterr().out.split()
