"""Several tasks in one run: at once, or one after another."""

import json
from dataclasses import dataclass

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import gtrxl
from gtrxl import Config, UsageError
from gtrxl.cli import main
from gtrxl.envs import TimeStep
from gtrxl.envs.mixture import share_out
from gtrxl.runs.curriculum import next_stage
from gtrxl.storage.metrics import final_return
from tests.helpers import Counter, assert_same, tiny, train

STEPS = "tests.training.test_mixture:Steps"
PLAIN = {"core.kind": "none", "total_timesteps": 96, "env.id": STEPS}


@dataclass(frozen=True)
class Steps:
    """Pays `pay` at each of `length` steps."""

    length: int = 2
    pay: float = 1.0
    observation_space = Box(0, 9, (1,))
    action_space = Discrete(2)

    def reset(self, key):
        return jnp.int32(0), TimeStep(jnp.zeros(1))

    def step(self, key, t, action):
        return t + 1, TimeStep(jnp.ones(1), self.pay, t + 1 == self.length, info={"t": t + 1})


def recorded():
    return gymnasium.wrappers.NormalizeReward(Counter())


def test_shares():
    assert share_out([1, 3], 16) == [4, 12]
    assert share_out([1, 1, 1], 16) == [6, 5, 5]
    assert share_out([1, 1000], 4) == [1, 3]
    assert share_out([1, 1, 1000], 4) == [1, 1, 2]
    assert share_out([1, 4], 10**12) == [2 * 10**11, 8 * 10**11]


def test_names_stay_as_they_were_typed():
    mix = {"Short-1": {}, "pole": "CartPole-v1", "long": {"KWARGS": {"N": 3}, "share": 2}}
    config = Config.from_dict({"env": {"id": "A", "kwargs": {"N": 1, "m": 2}, "mix": mix}})
    assert config.env.tasks() == {
        "Short-1": ("A", {"N": 1, "m": 2}),
        "long": ("A", {"N": 3, "m": 2}),
        "pole": ("CartPole-v1", {}),
    }
    assert Config.from_dict(config.to_dict()) == config == config.updated({})
    assert config.updated({"env.mix": {}}).env.tasks().keys() == {""}


def test_each_task_has_its_own_metrics_on_two_devices(tmp_path, capsys):
    mix = {"short": {}, "long": {"kwargs": {"length": 6}, "share": 3}}
    settings = {"env.mix": mix, "env.kwargs.pay": 2, "rollout.num_envs": 8, "num_devices": 2}
    run = train(PLAIN | settings | {"eval": {"every": 1, "num_episodes": 2}}, tmp_path)
    names = "charts/episodic_return", "charts/episodes", "info/t", "eval/episodic_return"
    found = [[run.metrics[f"{key}/{name}"][0] for key in names] for name in mix]
    assert found == [[4, 2 * 6, 2, 4], [12, 6 * 2, 6, 12]]
    assert run.metrics["eval/episodic_return"] == 8
    assert main(["evaluate", str(tmp_path), "--allow-import", "--json", "--num-episodes", "2"]) == 0
    assert json.loads(capsys.readouterr().out)["long"]["returns"] == [12, 12]
    tasks = {"a": {"kwargs": {"length": 6}}, "b": Steps(2, 2)}
    assert [x.returns[0] for x in gtrxl.evaluate_each(run.agent, tasks, 2).values()] == [12, 4]


def test_gymnasiums_and_jaxs_tasks_mix():
    mix = {"jax": {}, "gym": "tests.helpers:Counter", "scaled": f"{__name__}:recorded"}
    metrics = train(PLAIN | {"env.mix": mix}).metrics
    assert [metrics[f"charts/episodic_return/{name}"][-1] for name in mix] == [2, 6, 6]
    assert (metrics["info/success/gym"][0], metrics["info/t/jax"][0]) == (1, 2)
    assert np.isnan(metrics["info/t/gym"]).all()


def test_a_tasks_score_is_weighted_by_its_own_episodes():
    metrics = {"global_step": np.array([100, 101]), "charts/episodes": np.array([9, 9])}
    metrics |= {
        "charts/episodes/a": np.array([1, 3]),
        "charts/episodic_return/a": np.array([0, 4.0]),
    }
    assert final_return(metrics, "charts/episodic_return/a") == 3


CURRICULUM = {"argument": "length", "values": [2, 3, 4], "threshold": 2, "episodes": 20}


def test_a_curriculum_moves_on_and_resumes_bit_for_bit(tmp_path):
    settings = PLAIN | {"env.curriculum": CURRICULUM, "total_timesteps": 4 * 48}
    whole = train(settings, tmp_path / "whole")
    assert whole.metrics["charts/stage"].tolist() == [0, 1, 1, 2]
    assert whole.metrics["charts/episodic_return"].tolist() == [2, 3, 3, 4]
    assert whole._checkpoints[-1].arrays["learner/opt_state/0/count"] == 4 * 4
    broken = train(settings, tmp_path / "broken", callback=lambda row, _: row["global_step"] < 144)
    resumed = gtrxl.resume(broken, progress=False)
    assert_same(resumed._checkpoints[-1].arrays, whole._checkpoints[-1].arrays)
    assert gtrxl.evaluate(whole.agent, STEPS, 1).returns == [4]
    report = gtrxl.report(tmp_path / "whole", window=4 * 48).to_frame()
    assert report.env[0].endswith("(length through [2, 3, 4]), ending at stage 2")
    assert report["mean"][0] == 4


def test_a_stage_ends_on_its_own_latest_episodes():
    curriculum = tiny({"env.curriculum": CURRICULUM}).env.curriculum

    def after(*rows):
        keys = "charts/stage", "charts/episodes", "charts/episodic_return"
        return next_stage(curriculum, [dict(zip(keys, row, strict=True)) for row in rows])

    assert after() == after((0, 19, 9)) == after((0, 18, 1), (0, 2, 9)) == 0
    assert after((0, 99, 0), (0, 10, 1), (0, 0, np.nan), (0, 10, 3)) == 1
    assert after((0, 99, 9), (1, 5, 9)) == 1
    assert after((2, 99, 9)) == 2
    with pytest.raises(UsageError, match="metric is 'charts/episodic_return', but the run logs"):
        next_stage(curriculum, [{"charts/stage": 0, "charts/episodes": 20}])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.mix": {"a": {}, "b": "CartPole-v1"}}, "env.mix.b: the agent's observation space"),
        ({"env.mix": dict.fromkeys("abcde", STEPS)}, "5 tasks, but rollout.num_envs is only 4"),
        ({"env.mix": {"a": {}, "b": {"share": 3}}, "num_devices": 2}, "the rows of each task"),
        ({"env.mix.a.kwargs.length": 2, "env.curriculum": CURRICULUM}, "moves length in no task"),
        ({"env.mix.a.kwarg": 1}, "Did you mean env.mix.NAME.kwargs"),
        (
            {"env.curriculum": CURRICULUM | {"argument": "size"}},
            "stage 0 of env.curriculum: .*size",
        ),
        ({"env.curriculum": CURRICULUM, "env.kwargs.length": 2}, "env.curriculum gives its values"),
        ({"env.curriculum.argument": "length"}, "needs an argument, its values and a threshold"),
        ({"env.curriculum": CURRICULUM | {"metric": "eval/t"}}, "evaluation is on the last stage"),
    ],
)
def test_mistakes_are_named_before_anything_trains(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(PLAIN | settings, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_environment_that_no_task_takes_is_refused():
    with pytest.raises(UsageError, match="env= is passed, but each task"):
        train({"env.mix.a": STEPS}, env=Counter)
