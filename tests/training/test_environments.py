"""Training on vector environments and across episodes, and evaluating on another environment."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeReward

import gtrxl
from gtrxl import UsageError
from gtrxl.cli import main
from tests.helpers import Counter, assert_same, tiny, train, untrained

PLAIN = {"core.kind": "none", "total_timesteps": 96}


def test_a_step_that_only_resets_is_neither_counted_nor_learned_from():
    env = VectorWrapper(SyncVectorEnv([Counter] * 4, autoreset_mode=AutoresetMode.NEXT_STEP))
    settings = {"inputs.normalize_obs": True, "ppo.normalize_reward": True, "aux.reward.weight": 1}
    trainer = gtrxl.Trainer(tiny(PLAIN | settings), env=env)
    state = trainer.init(jax.random.key(0))
    steps = trainer.collect(state)[1]
    idle, state = np.asarray(steps["idle"]), state._replace(actor=None)
    assert idle.tolist() == [[False, False, False, True] * 3] * 4
    learned, metrics = trainer._learn(state, steps)
    names = "episodes", "episodic_return", "episodic_length", "idle_steps"
    assert [metrics[f"charts/{name}"] for name in names] == [12, 6, 3, 12]

    obs, value = np.where(idle[..., None], 9, steps["obs"]), np.where(idle, 50, steps["value"])
    spoiled = steps.with_columns(obs=obs, value=value)
    assert_same(trainer._learn(state, spoiled)[0].learner, learned.learner)
    trainer.close()


def test_a_vector_environment_trains_and_evaluates_as_its_rows_do():
    def vector():
        return SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 4)

    settings = PLAIN | {"eval": {"every": 1, "num_episodes": 6}}
    batched, single = (train(settings, env=env) for env in (vector, "CartPole-v1"))
    assert_same(batched.agent.variables, single.agent.variables)
    assert_same(batched.metrics["eval/episodic_return"], single.metrics["eval/episodic_return"])
    with pytest.raises(UsageError, match=r"has 4 rows, but rollout\.num_envs asks for 2"):
        train(PLAIN | {"rollout.num_envs": 2}, env=vector())


def test_an_episode_that_is_cut_off_counts_with_its_true_return_so_far():
    agent = untrained(PLAIN, Counter())
    with pytest.warns(UserWarning, match="2 of 2 episodes were cut off at 2 steps"):
        result = gtrxl.evaluate(agent, lambda: NormalizeReward(Counter()), 2, max_steps=2)
    assert (result.returns.tolist(), result.lengths.tolist(), result.cut_off) == ([3, 3], [2, 2], 2)
    assert repr(result).endswith("of which 2 were cut off")


def test_each_episode_of_a_task_has_its_return():
    env = {"id": "gtrxl/Bandit-v0", "episodes_per_task": 3}
    run = train(PLAIN | {"env": env, "eval.every": 1})
    assert run.metrics["charts/episodic_length"].tolist() == [3, 3]
    for group in ("charts", "eval"):
        returns = sum(run.metrics[f"{group}/return_episode_{i}"] for i in (1, 2, 3))
        np.testing.assert_allclose(returns, run.metrics[f"{group}/episodic_return"], 1e-6)
        assert returns.all()


def test_evaluation_on_other_arguments():
    env = {"id": "gtrxl/TMaze-v0", "kwargs": {"length": 2, "active": True}}
    run = train(PLAIN | {"env": env, "eval": {"every": 1, "env.kwargs.length": 7}})
    assert run.metrics["charts/episodic_length"].tolist() == [2 + 3] * 2
    assert run.metrics["eval/episodic_length"].tolist() == [7 + 3] * 2


def test_evaluation_on_another_environment_is_checked_at_once():
    config = tiny({"env": {"id": "gtrxl/RepeatAfterMe-v0", "kwargs.delay": 1}, "eval.every": 1})
    other = gtrxl.Trainer(config.updated({"eval.env": "gtrxl/RepeatInitialObs-v0"}))
    assert other.source.evaluation[""].jax_env == gtrxl.tasks.RepeatInitialObs()
    with pytest.raises(UsageError, match=r"eval\.env: the agent's observation space"):
        gtrxl.Trainer(config.updated({"eval.env.id": "CartPole-v1"}))
    with pytest.raises(UsageError, match=r"eval\.every is 0"):
        gtrxl.Trainer(config.updated({"eval": {"every": 0, "env.kwargs.delay": 3}}))
    assert config.updated({"eval.env": "theirs:Env"}).imports() == {"eval.env.id": "theirs:Env"}


def test_tasks_says_which_suites_are_here(capsys, monkeypatch):
    monkeypatch.setattr("gtrxl.cli.runs.find_spec", lambda package: package == "navix")
    main(["tasks"])
    out = capsys.readouterr().out
    assert "navix/Navix-DoorKey-5x5-v0\n    installed" in out
    assert "Symbolic-v1\n    needs: pip install craftax" in out
