"""The trainer is pure, runs what was written, and reports what happened."""

import dataclasses

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gtrxl
from gtrxl import Config, UsageError
from gtrxl.compiled import SharedJit
from gtrxl.runs.start import validate
from gtrxl.training import budget
from gtrxl.training.experience import EpisodeSums
from gtrxl.training.settings import Settings, build_algorithm
from tests.helpers import Constant, Counter, Ragged, assert_close, compilations, tiny, train
from tests.parts import Aim

NONE = {"core.kind": "none"}


def test_init_and_step_under_jit_scan_and_vmap_give_the_runs_of_train():
    settings = NONE | {"ppo.ent_coef": [0.04, 0], "ppo.clip_coef": [0.2, 0.1, 0.5]}
    trainer = gtrxl.Trainer(tiny(settings), env=Ragged())

    def run(key):
        return jax.lax.scan(lambda state, _: trainer.step(state), trainer.init(key), length=4)

    states, metrics = jax.jit(jax.vmap(run))(jax.vmap(jax.random.key)(jnp.array([0, 7])))
    expected = train(settings | {"seed": 7}, env=Ragged())
    assert metrics.keys() == expected.metrics.keys() - {"charts/SPS", "time/elapsed"}
    assert_close({k: x[1] for k, x in metrics.items()}, {k: expected.metrics[k] for k in metrics})
    second = trainer.agent(jax.tree.map(lambda x: x[1], states))
    assert_close(second.variables, expected.agent.variables)
    assert metrics["losses/value_loss"][0, 0] != metrics["losses/value_loss"][1, 0]
    assert_close(metrics["charts/ent_coef"][0], np.array([0.04, 0.03, 0.02, 0.01]), 1e-7)
    assert_close(metrics["charts/clip_coef"][0], np.array([0.2, 0.15, 0.1, 0.1]), 1e-7)
    with pytest.raises(UsageError, match="the state of one run"):
        trainer.agent(states)


def test_a_gymnasium_environment_is_refused_under_jit():
    with pytest.raises(UsageError, match="cannot run under jit"):
        jax.jit(gtrxl.Trainer(tiny(NONE), env=Counter).init)(jax.random.key(0))


def test_the_barrier_is_gone_after_three_quarters_of_the_run():
    config = Config.from_dict({"ppo.barrier_coef": 3, "total_timesteps": 8 * 1024})
    settings = Settings.of(config.ppo, build_algorithm(config, None, None), {}, 8)
    assert_close(
        [settings.at(n).algorithm["barrier_coef"] for n in (0, 2, 6, 7)], [3, 2, 0, 0], 1e-6
    )


def test_compiled_code_is_shared_only_between_equal_programs():
    def result(table):
        return SharedJit(lambda x: (x * table).sum())(np.ones(5000, np.float32))

    table = np.ones(5000, np.float32)
    assert result(table) == 5000
    with compilations() as compiled:
        assert result(table.copy()) == 5000
    assert not compiled
    assert result(np.where(np.arange(5000) == 2500, np.float32(2), table)) == 5001
    calls = []
    for name in "ab":
        SharedJit(lambda x, name=name: jax.debug.callback(lambda _: calls.append(name), x))(1.0)
    jax.effects_barrier()
    assert calls == ["a", "b"]


def test_each_run_computes_what_its_code_says_now():
    class Paying(Constant):  # equal to any other, as the frozen dataclass compares no attribute
        def __init__(self, pay):
            object.__setattr__(self, "pay", pay)

        def step(self, key, t, action):
            t, step = super().step(key, t, action)
            return t, step._replace(reward=self.pay)

    def optimizer(rate):
        return optax.sgd(gain * rate)

    for pay, gain in [(1.0, 0.0), (3.0, 1.0)]:
        run = train(NONE | {"total_timesteps": 48}, env=Paying(pay), optimizer=optimizer)
        assert run.final_return == 5 * pay
        assert run.agent.variables["params"]["value"]["value"]["bias"].any() == bool(gain)


class Scaled(Counter):
    def __init__(self, reward=1.0):
        super().__init__()
        self.factor = reward

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.factor * (reward + action), *rest


def test_the_size_of_rewards_does_not_matter():
    def weights(size):
        return train(NONE | {"env.kwargs.reward": size}, env=Scaled).agent.variables

    usual = weights(1)
    for size in (1e-5, 1e-9):
        assert_close(weights(size), usual, 1e-5)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(weights(0)))


def test_episodes_that_go_on_are_logged_apart():
    metrics = train(NONE | {"total_timesteps": 96}, env=Constant()).metrics
    assert metrics["charts/episodic_return"].tolist() == [5, 5]
    assert metrics["charts/running_return"].tolist() == [2, 4]
    assert metrics["charts/running_length"].tolist() == [2, 4]


def test_a_long_episodes_return_is_summed_exactly():
    rewards, no = jnp.full((1, 100_000), 0.1), jnp.zeros((1, 100_000), bool)
    sums, _ = EpisodeSums.blank(1).through(rewards, no, 0.99)
    assert abs(sums.total[0] - 10_000) < 0.01


def test_the_recorded_return_is_logged_and_info_overwrites_nothing():
    class Named(gymnasium.Wrapper):
        def step(self, action):
            *rest, info = super().step(action)
            return *rest, info | {"episodic_return": -7}

    def make():
        recorded = gymnasium.wrappers.RecordEpisodeStatistics(Counter())
        return Named(gymnasium.wrappers.TransformReward(recorded, lambda reward: 0.0))

    metrics = train(NONE | {"eval": {"every": 1, "num_episodes": 5}}, env=make).metrics
    for key in ("charts/episodic_return", "eval/episodic_return"):
        assert metrics[key].tolist() == [6] * 4
    for key in ("info/episodic_return", "eval/info/episodic_return"):
        assert metrics[key].tolist() == [-7] * 4


@pytest.mark.parametrize("env", [Aim(), "Pendulum-v1"])
def test_an_action_that_is_not_a_number_is_a_divergence(env):
    trainer = gtrxl.Trainer(tiny(NONE), env=env)
    state = trainer.init(jax.random.key(0))
    spoiled = jax.tree.map(lambda x: x * jnp.nan, state.learner.variables)
    state = state._replace(learner=state.learner._replace(variables=spoiled))
    with pytest.raises(gtrxl.DivergedError, match="the policy"):
        trainer.agent(trainer.step(trainer.step(state)[0])[0])


def test_a_fault_of_a_jax_environment_is_its_own():
    @dataclasses.dataclass(frozen=True)
    class Faulty(Aim):
        def step(self, key, x, action):
            return x, super().step(key, x, action)[1]._replace(reward=jnp.nan)

    with pytest.raises(UsageError, match=r"the reward is NaN or infinite \(in update 1\)"):
        train(NONE, env=Faulty())


def test_training_traces_with_64_bit_numbers():
    settings = {"inputs.normalize_obs": True, "aux.reward": {}, "algorithm": "vmpo"}
    with jax.enable_x64():
        for config in (tiny(), tiny(NONE | settings)):
            trainer = gtrxl.Trainer(config, env=Aim())
            state = jax.eval_shape(trainer.init, jax.random.key(0))
            after, _ = jax.eval_shape(trainer.step, state)
            assert jax.tree.map(lambda x: x.dtype, after) == jax.tree.map(lambda x: x.dtype, state)


@pytest.mark.parametrize(
    "key", ["rollout.num_envs", "core.memory_length", "core.embed_dim", "core.num_layers"]
)
def test_a_run_too_large_for_memory_is_refused(tmp_path, key, monkeypatch):
    monkeypatch.setattr(budget, "available", lambda: 2**30)
    size = 10**4 if key in ("core.embed_dim", "core.num_layers") else 10**9
    config = Config.from_dict({"env.id": "CartPole-v1", "rollout.num_envs": 1, key: size})
    with pytest.raises(UsageError, match=rf"(?s)GiB.*{key}.*--no-check-memory"):
        gtrxl.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_only_a_run_that_cannot_fit_is_refused(monkeypatch, tmp_path):
    programs = []
    monkeypatch.setattr(budget, "check_program", lambda program: programs.append(program))
    train(NONE, env=Ragged())
    monkeypatch.undo()
    sizes = programs[-1].memory_analysis()
    needed = sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    monkeypatch.setattr(budget, "available", lambda: needed)
    validate(tiny(NONE), Ragged())
    budget.check_program(programs[-1])
    monkeypatch.setattr(budget, "available", lambda: needed - 1)
    with pytest.raises(UsageError, match=r"rollout.seq_len"):
        train(NONE, tmp_path, env=Ragged())
    assert train(NONE | {"check_memory": False}, tmp_path, env=Ragged()).status == "done"
