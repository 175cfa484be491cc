import json
from concurrent.futures import Executor, Future

import numpy as np
import pytest

from gtrxl.storage.files import write_file
from gtrxl.study import Study, jobs, store

TINY = {
    "preset": "paper",
    "total_timesteps": 256,
    "env.id": "gtrxl/MemoryChain-v0",
    "env.kwargs.length": 2,
    "rollout": {"num_envs": 4, "num_steps": 8, "seq_len": 8},
    "core": {"kind": "none", "embed_dim": 8},
    "encoder.hidden_dims": [],
    "actor_critic.hidden_dims": [],
    "ppo": {"update_epochs": 1, "num_minibatches": 1},
}


class Inline(Executor):
    """Runs each call at once, and keeps a list of the trials."""

    def __init__(self, after_trial=lambda: None):
        self.trials, self.after_trial = [], after_trial

    def call(self, function, *args):
        return function(*args)

    def submit(self, function, /, *args):
        future = Future()
        future.set_result(self.call(function, *args))
        if function is jobs.run_trials:
            self.trials += args[0]
            self.after_trial()
        return future


class Pretend(Inline):
    """Checks and trains nothing, and leaves each trial's folder as that of a finished one."""

    def call(self, function, trials, out=None, *rest):
        if function is not jobs.run_trials:
            return set()
        for trial in trials:
            folder = store.run_dir(out, trial.name)
            write_file(folder / "config.json", json.dumps(trial.config.to_dict()))
            store.write_record(folder / store.ENDING, store.Ending("done", final_return=0.0))
        return [store.Ending("done")] * len(trials)


def faulty_study(folder, seeds, faults):
    """Trials of 8 updates, of which the first meet these faults in their fifth update."""
    (folder / "faults").mkdir()
    for index, fault in enumerate(faults):
        (folder / "faults" / f"{index}.{fault}").touch()
    base = {key: value for key, value in TINY.items() if not key.startswith("env")} | {
        "env": {"id": "tests.study.faulty:Faulty", "kwargs": {"faults": str(folder / "faults")}},
        "rollout": {"num_envs": 1, "num_steps": 8, "seq_len": 8},
        "total_timesteps": 64,
        "checkpoint_every": 2,
        "ppo.normalize_reward": False,
    }
    return {"seeds": seeds, "base": base}


@pytest.fixture(scope="session")
def tiny():
    """The settings of a run that compiles and trains as fast as any."""
    return TINY


@pytest.fixture
def fake_sweep(tmp_path):
    """Writes a sweep's folder without training.

    `score(trial)` gives the trial's final return, to which its curve climbs in ten steps from 0,
    or else the `Ending` of a trial that did not finish. Its success falls to 0 meanwhile.
    """

    def write(study, score):
        study = Study.from_dict({"base": {"env.id": "CartPole-v1"}} | study)
        store.write_record(tmp_path / store.MANIFEST, store.Manifest.of(study))
        for trial in study.trials:
            folder, ending = store.run_dir(tmp_path, trial.name), score(trial)
            if not isinstance(ending, store.Ending):
                updates = [
                    {
                        "global_step": 100 * update,
                        "charts/episodic_return": ending * update / 10,
                        "charts/episodes": 20,
                        "info/success": ending * (10 - update) / 1000,
                        "eval/episodic_return": ending,
                        "time/elapsed": update / 2,
                    }
                    for update in np.arange(1, 11).tolist()
                ]
                lines = "".join(json.dumps(update) + "\n" for update in updates)
                write_file(folder / "metrics.jsonl", lines)
                write_file(folder / "config.json", json.dumps(trial.config.to_dict()))
                ending = store.Ending("done", False, float(ending), 1234, 1000, 5.0, 200.0)
            store.write_record(folder / store.ENDING, ending)
        return tmp_path

    return write
