"""Recording to Minari and imitating from it, in a store of the test's own."""

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import gtrxl
from gtrxl import UsageError
from gtrxl.cli import main
from tests.helpers import Counter, Sampled, assert_same, tiny, untrained

TASK, SMALL = "gtrxl/TMaze-v0", {"core.kind": "none", "total_timesteps": 96}


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "store"))
    return tmp_path / "store"


def test_from_a_run_to_a_dataset_to_a_run(tmp_path, capsys):
    agent = untrained({"env": {"id": TASK, "kwargs.length": 3}}, gtrxl.tasks.TMaze())
    teacher, pupil = str(agent.save(tmp_path / "teacher")), str(tmp_path / "pupil")
    assert main(["record", teacher, "--dataset", "maze-v0", "--num-episodes", "130"]) == 0
    assert capsys.readouterr().out == "maze-v0: 130 episodes, 520 steps\n"
    dataset = minari.load_dataset("maze-v0")
    returns = [episode.rewards.sum() for episode in dataset]
    np.testing.assert_allclose(returns, gtrxl.evaluate(agent, TASK, 130).returns, 1e-6)
    assert dataset.recover_environment().unwrapped.jax_env.length == 3
    flags = ["--run-dir", pupil, "--core.kind", "none", "--total-timesteps", "1024", "--quiet"]
    assert main(["imitate", "maze-v0", *flags]) == 0
    assert main(["resume", pupil, "--total-timesteps", "4096", "--quiet"]) == 0
    losses = gtrxl.load(pupil).metrics["eval/held_out_loss"]
    assert losses[-1] < losses[0]
    assert main(["evaluate", pupil]) == 0
    assert "mean length 4," in capsys.readouterr().out
    assert main(["record", teacher, "--dataset", "maze-v0"]) == 2
    assert len(minari.load_dataset("maze-v0")) == 130
    with pytest.raises(UsageError, match=r"space is Box\(.*, but the dataset's is Box"):
        gtrxl.imitate({"env.id": "CartPole-v1"}, "maze-v0")


def test_images_masks_and_privileged_state_lose_nothing():
    shown = []

    class Shown(Sampled):
        def _observe(self):
            obs, info = super()._observe()
            shown.append((obs, info := info | {"state": self.np_random.random(2, np.float32)}))
            return obs, info

    def make():
        space = Dict(image=Box(0, 255, (32, 32, 3), np.uint8), secret=Discrete(9))
        return Shown(space, Discrete(3), "info")

    settings = SMALL | {"env.privileged": ["secret", "state"], "encoder.conv_filters": [[2, 8, 8]]}
    trainer = gtrxl.Trainer(tiny(settings), env=make)
    agent = gtrxl.Agent(trainer.config, trainer.model.init(np.zeros(2, np.uint32)), trainer.model)
    (episode,) = dataset = gtrxl.record(agent, make, "pictures-v0", 1, deterministic=False)
    obs, infos = zip(*shown[-9:-1], strict=True)  # then came a reset
    assert_same(episode.observations, {key: np.stack([x[key] for x in obs]) for key in obs[0]})
    assert_same(episode.infos["state"], np.stack([x["state"] for x in infos]))
    assert_same(episode.infos["action_mask"][:-1], np.stack([x["action_mask"] for x in infos[:-1]]))
    assert episode.terminations.tolist() == [False] * 6 + [True]
    settings = SMALL | {"encoder.conv_filters": [[2, 8, 8]], "imitation.held_out": 0}
    assert gtrxl.imitate(tiny(settings), dataset, progress=False).agent.spec == agent.spec
    with pytest.raises(UsageError, match=r"\['secret', 'state'\] were privileged"):
        gtrxl.Trainer({"algorithm": "imitation", "imitation.dataset": "pictures-v0"})


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_a_dataset_that_minari_collected_names_its_environment():
    env = minari.DataCollector(gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=20))
    for seed in range(3):
        env.reset(seed=seed)
        for _ in range(20):
            env.step(env.action_space.sample())
    run = gtrxl.imitate(tiny(SMALL), env.create_dataset("theirs/swing-v0"), progress=False)
    assert (run.config.env.id, run.config.env.kwargs) == ("Pendulum-v1", {"g": 3.0})


def test_a_failure_leaves_no_dataset(store):
    agent = untrained(SMALL, Counter())
    with pytest.raises(RuntimeError, match="the simulator broke"):
        gtrxl.record(agent, lambda: Counter("raise", at=5), "broken-v0", 20)
    assert not list(store.iterdir())
    gymnasium.register("Counter-v0", Counter)  # whose entry point JSON cannot hold
    assert len(gtrxl.record(agent, "Counter-v0", "whole-v0", 2)) == 2
    with pytest.raises(UsageError, match="expected one like NAME-v0"):
        gtrxl.record(agent, Counter, "../broken")
    with pytest.raises(UsageError, match="cannot open the Minari dataset broken-v0"):
        gtrxl.imitate({}, "broken-v0")
