"""Any ordinary environment trains: nested observations, composite actions and masks."""

import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import gtrxl
from gtrxl import UsageError
from gtrxl.agents.images import as_image, image_shape
from gtrxl.agents.inputs import Normalizer, as_numbers
from gtrxl.data import Window
from gtrxl.envs import Spec, TimeStep
from gtrxl.runs.start import validate
from tests.helpers import (
    Counter,
    Ragged,
    Sampled,
    assert_close,
    assert_same,
    compilations,
    train,
    trainer_for,
)

PLAIN = {"core.kind": "none", "total_timesteps": 96}


def test_every_kind_of_leaf_with_every_view(tmp_path):
    observations = Dict(
        z=Tuple([Box(-1, 1, (2, 3), np.float64), Text(5), Discrete(3, start=-1), Box(0, 1, ())]),
        images=Tuple([Box(0, 255, (3, 8, 8), np.uint8), Box(0, 255, (6, 6, 1), np.uint8)]),
        a=Dict(m=MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, 5]]), b=MultiBinary(3)),
    )
    actions = Dict(
        move=Tuple([Discrete(3, start=4), Box(0.1, 0.3, (2,), np.float64), Box(-3, 3, (1,), int)]),
        flags=MultiBinary((2, 2)),
        dials=MultiDiscrete([2, 5], start=[-1, 3]),
        free=Box(-np.inf, np.inf, (1, 2)),
    )
    inputs = {"prev_actions": 2, "prev_rewards": 1, "frame_stack": 2, "normalize_obs": True}
    settings = {"inputs": inputs, "actor_critic.free_log_std": False} | PLAIN
    run = train(settings, tmp_path, env=lambda: Sampled(observations, actions))
    assert run.metrics["losses/replay_error"].max() < 1e-4
    agent = gtrxl.load(tmp_path).agent
    assert agent.spec.action_space == actions
    assert agent.variables["params"]["encoder"]["cnn_0"]["conv_0"]["kernel"].shape == (3, 3, 6, 16)
    state = None
    for _ in range(20):
        action, state = agent.predict(observations.sample(), state, reward=1.0)
        assert action in actions


def test_integers_as_symbols(tmp_path):
    def env(high=2):
        return Sampled(Dict(grid=Box(0, high, (4, 4, 2), np.uint8), x=Box(0, 1, (1,))), Discrete(2))

    settings = PLAIN | {"env.num_symbols": 3}
    train(settings, tmp_path, env=env)
    agent = gtrxl.load(tmp_path).agent
    first = agent.variables["params"]["encoder"]["mlp"]["dense_0"]["kernel"]
    assert len(first) == 4 * 4 * 2 * 3 + 1
    assert gtrxl.evaluate(agent, env, 2).lengths.tolist() == [7, 7]
    with pytest.raises(UsageError, match=r"\['grid'\] lies outside its space"):
        train(settings, env=lambda: env(3))
    with pytest.raises(UsageError, match="no observation is a Box of integers"):
        train(settings, env=Ragged())


def test_choices_are_standardised_as_one_hot_vectors():
    env = Sampled(Discrete(3, start=5), Discrete(2))
    normalizer = Normalizer(Spec.of(env, {}, None), leaves=(0,), rewards=False)
    inputs = {"obs": Window(jnp.array([[[5], [5], [5], [5], [7]]]), jnp.ones((1, 5, 1), bool))}
    variables = normalizer.init(jax.random.key(0), inputs, None, False)
    _, variables = normalizer.apply(variables, inputs, None, True, mutable="batch_stats")
    seen = normalizer.apply(variables, inputs, None, False)["obs"].values
    assert_close(seen[0, 3:, 0], np.array([[0.5, 0, -0.5], [-2, 0, 2]]))
    assert_same(as_numbers(env.observation_space, seen), seen)  # and not encoded a second time


def test_the_clock_counts_from_each_episodes_start():
    trainer, state = trainer_for(PLAIN | {"inputs.clock": True}, Ragged())
    rollout = trainer.collect(state)[1]
    starts, clock = np.asarray(rollout["episode_start"]), rollout["position"]
    assert starts[:, 1:].any()
    assert_same(clock[:, 1:], np.where(starts[:, 1:], 0, clock[:, :-1] + 1))
    inputs = {"obs": Window(jnp.zeros((1, 1, 1, 3)), jnp.ones((1, 1, 1), bool))}
    inputs["clock"] = Window(jnp.array([[5]]), jnp.array([[True]]))
    params = {"params": state.learner.variables["params"]["encoder"]}
    angles = 5 * np.array([1, 0.1, 0.01, 0.001])
    encoded = trainer.model.network.encoder.apply(params, inputs)
    assert_close(encoded[0, 0], np.r_[np.sin(angles), np.cos(angles)])


def test_encodings():
    leaf = MultiDiscrete([2, 3], start=[1, -1])
    assert as_numbers(leaf, jnp.array([[2, -1]])).tolist() == [[0, 1, 1, 0, 0]]
    assert as_numbers(Box(0, 255, (1,), np.uint8), jnp.uint8([51])) == pytest.approx(0.2)
    last = jnp.arange(2 * 5 * 6 * 3).reshape(1, 1, 2, 5, 6, 3)
    first = jnp.moveaxis(last, -1, 3)
    assert_same(*(as_image(Box(0, 255, x.shape[3:], np.uint8), x) for x in (first, last)))
    shapes = {(84, 80): (84, 80, 1), (4, 9, 9, 3): (9, 9, 12), (2, 2, 2): None, (128,): None}
    shapes |= {(7, 7, 20): (7, 7, 20), (17, 8, 8): (8, 8, 17), (3, 9, 6): (9, 6, 3)}
    assert {s: image_shape(Box(0, 255, s, np.uint8)) for s in shapes} == shapes


def test_what_lies_before_the_episode_is_zero_after_encoding():
    config = gtrxl.Config.from_dict({"env.id": "gtrxl/RepeatAfterMe-v0", "encoder.hidden_dims": []})
    encoder = gtrxl.build_network(config, validate(config).spec).encoder
    zeros, real = jnp.zeros((1, 1, 2), int), jnp.array([[[False, True]]])
    inputs = {"obs": Window(zeros, real), "prev_actions": Window(zeros, real & False)}
    identity = {"params": {"project": {"kernel": jnp.eye(8, 64), "bias": jnp.zeros(64)}}}
    assert encoder.apply(identity, inputs)[0, 0, :8].tolist() == [0, 0, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("mask_in", "core"), [("obs", "gru"), ("info", "none")])
def test_masks_reach_the_loss_evaluation_and_predict(mask_in, core):
    """The environment refuses forbidden actions; the entropy shows that the loss masks too."""
    space = Dict(x=Box(0, 1, (2,)), **({"action_mask": MultiBinary(4)} if mask_in == "obs" else {}))

    def env():
        return Sampled(space, Discrete(4), mask_in)

    with compilations() as compiled:
        counts = []
        settings = {"core.kind": core, "eval": {"every": 3, "num_episodes": 3}}
        run = train(settings, env=env, callback=lambda *_: counts.append(len(compiled)))
    assert counts[0] == counts[-1]
    assert run.metrics["losses/replay_error"].max() < 1e-5
    assert 0.6 < run.metrics["losses/entropy"].mean() < 1.05  # unmasked, it would be 1.39
    np.testing.assert_array_equal(run.metrics["eval/episodic_length"], [7, np.nan, 7, 7])

    def predict(mask):
        obs, given = {"x": np.zeros((50, 2))}, {"action_mask": np.tile(mask, (50, 1))}
        return (
            run.agent.predict(obs | given) if mask_in == "obs" else run.agent.predict(obs, **given)
        )

    assert set(predict([0, 1, 0, 1])[0]) == {1, 3}
    with pytest.raises(UsageError, match="forbids every option"):
        predict([0, 0, 0, 0])
    with pytest.raises(UsageError, match="action_mask"):
        run.agent.predict({"x": np.zeros(2)})


@dataclass(frozen=True)
class Spoiled(Ragged):
    fault: str

    def step(self, key, t, action):
        t, step = super().step(key, t, action)
        changes = {
            "nan obs": {"obs": step.obs * jnp.nan},
            "no legal action": {"info": {"action_mask": jnp.zeros(3, bool)}},
        }
        return t, step._replace(**changes[self.fault])

    def reset(self, key):
        info = {"action_mask": jnp.ones(3, bool)} if self.fault == "no legal action" else {}
        return 0, TimeStep(jax.random.normal(key, (3,)), info=info)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Spoiled("nan obs"), "the observation is NaN"),
        (Spoiled("no legal action"), "mask forbids every option"),
    ],
)
def test_a_fault_within_a_compiled_rollout_is_named(env, message):
    with pytest.raises(UsageError, match=message):
        train(PLAIN, env=env)


def test_async_workers_give_the_same_run_report_info_and_exit(tmp_path, monkeypatch):
    (tmp_path / "pickle.py").write_text("raise SystemExit('the current folder was imported')")
    monkeypatch.chdir(tmp_path)
    before = set(multiprocessing.active_children())
    settings = PLAIN | {"rollout.num_envs": 2, "total_timesteps": 48}
    sync, spawned = (train(settings | {"env.async_workers": x}, env=Counter) for x in (False, True))
    assert_same(spawned.agent.variables, sync.agent.variables)
    for key, value in [
        ("charts/episodic_return", 6),
        ("charts/episodic_length", 3),
        ("info/success", 1),
    ]:
        assert spawned.metrics[key].tolist() == [value] * 2
    assert sync.metrics["info/pid"][0] == os.getpid() != spawned.metrics["info/pid"][0]
    assert set(multiprocessing.active_children()) <= before
    assert "PYTHONSAFEPATH" not in os.environ


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "from gtrxl.config.environment import EnvConfig\n"
        "from gtrxl.envs.factory import open_as\n"
        "open_as(EnvConfig(), 'CartPole-v1', {}).vector(1, workers=True)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert "a script must train under" in done.stderr


def test_evaluation_cuts_endless_episodes_and_keeps_a_factorys_kwargs(tmp_path):
    def env(length=3, maze=None):
        return Sampled(Counter.observation_space, Counter.action_space, length=length)

    kwargs = {"length": 9, "maze": [[0] * 200] * 200}  # a config.json beyond a file's usual limit
    settings = {"env": {"id": "unused", "kwargs": kwargs}, "eval": {"every": 1, "max_steps": 4}}
    with pytest.warns(UserWarning, match="cut off at 4 steps"):
        run = train(PLAIN | settings, tmp_path, env=env)
    assert run.metrics["eval/episodic_length"].tolist() == [4, 4]
    assert gtrxl.evaluate(gtrxl.load(tmp_path).agent, env, 17).lengths.tolist() == [9] * 17
