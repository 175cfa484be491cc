"""The built-in loggers, with the real packages: offline, and on a local store."""

import json
import math
import os
import struct
import subprocess
import sys

import pytest

from gtrxl import UsageError
from gtrxl.runs.loggers import Loggers
from gtrxl.storage.folder import as_line
from tests.helpers import Constant, tiny, train

STEPS = [48 * update for update in range(1, 7)]
ALIKE = [f"info/{key}" for key in ("hp>0", "hp<0", "hp_0", "hp 0", "a//b", "a/./b", "a/", "/a")]
ALIKE += ["x" * 300 + end for end in "12"]


@pytest.fixture(scope="module", autouse=True)
def _offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("services")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in {
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_SILENT": "true",
            "WANDB_CONSOLE": "off",
            "WANDB_X_DISABLE_STATS": "true",
            "WANDB_X_DISABLE_META": "true",
            **{f"WANDB_{kind}DIR": home for kind in ("", "CACHE_", "CONFIG_", "DATA_")},
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db",
        }.items():
            patch.setenv(name, str(value))
        patch.chdir(home)
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


def row(step):
    return {
        "global_step": step,
        "charts/episodic_return": math.nan if step == 48 else 1.0,
        "charts/episodes": 1,
        "time/elapsed": 1.0,
        "losses/value_loss": step / 2,
    } | {key: float(i) for i, key in enumerate(ALIKE)}


def stretch(name, run_dir, saved, steps, total=STEPS[-1]):
    """What the loop does, from a checkpoint with `saved` rows."""
    config = tiny({"loggers": [name], "total_timesteps": total, "env.kwargs": {"a[0]": [1, 2]}})
    (run_dir / "config.json").write_text(json.dumps(config.to_dict()))
    (run_dir / "metrics.jsonl").write_bytes(b"".join(as_line(row(s)) for s in STEPS[:saved]))
    loggers = Loggers(config, (), run_dir, 48 * saved)
    loggers.open(config)
    for step in steps:
        loggers.log(row(step))
    loggers.close()


def tensorboard(run_dir):
    """The config, the value losses, and the number of runs; as TensorBoard reads the files."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    losses, names = [], set()
    for path in sorted((run_dir / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:
            (size,) = struct.unpack("<Q", data[:8])
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            if event.session_log.status == SessionLog.START:
                losses = [pair for pair in losses if pair[0] < event.step]
            for value in event.summary.value:
                names.add(value.tag)
                if value.tag == "losses/value_loss":
                    losses.append((event.step, value.simple_value))
                elif value.tag.startswith("config"):
                    config = json.loads(value.tensor.string_val[0].strip(b"`json"))
    assert "charts/SPS" in names or names >= {*ALIKE}
    return config["total_timesteps"], losses, 1


def wandb(run_dir):
    from wandb.proto.wandb_internal_pb2 import Record

    ids, losses, total = set(), [], None
    for path in sorted(run_dir.glob("wandb/offline-*/*.wandb"), key=os.path.getmtime):
        data, at, payload = path.read_bytes(), 7, b""  # LevelDB's log format, after a header
        while at + 7 <= len(data):
            size, kind = struct.unpack_from("<HB", data, at + 4)
            payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
            if kind not in (1, 4):
                continue
            record, payload = Record.FromString(payload), b""
            ids |= {record.run.run_id} - {""}
            items = (*record.history.item, *record.config.update)
            got = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}
            total = got.get("total_timesteps", total)
            if "losses/value_loss" in got:
                assert "charts/SPS" in got or got.keys() >= {*ALIKE}
                losses.append((got["_step"], got["losses/value_loss"]))
    return total, losses, len(ids)


def mlflow_runs(run_dir):
    from mlflow import MlflowClient

    client = MlflowClient()
    experiment = client.get_experiment_by_name("gtrxl").experiment_id
    return client, client.search_runs([experiment], f"run_name = '{run_dir.name}'")


def mlflow(run_dir):
    client, runs = mlflow_runs(run_dir)
    data = runs[0].data
    total = data.tags.get("resumed.total_timesteps", data.params["total_timesteps"])
    history = client.get_metric_history(runs[0].info.run_id, "losses/value_loss")
    return int(total), sorted((x.step, x.value) for x in history), len(runs)


@pytest.mark.filterwarnings("error:.*the run goes on")
@pytest.mark.parametrize("read", [tensorboard, wandb, mlflow])
def test_a_resumed_run_goes_on_with_each_step_once(read, tmp_path):
    stretch(read.__name__, tmp_path, 0, STEPS[:4], total=240)  # killed two updates after a save
    stretch(read.__name__, tmp_path, 2, STEPS[2:])
    assert read(tmp_path) == (288, [(step, step / 2) for step in STEPS], 1)


def test_rows_that_a_service_missed_are_sent_later(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    stretch("mlflow", tmp_path, 0, STEPS[:1])
    assert mlflow_runs(tmp_path)[1][0].info.status == "KILLED"
    log_batch, outages = MlflowClient.log_batch, [192, 192]

    def flaky(self, run_id, metrics=(), **others):
        if metrics and metrics[0].step in outages:
            raise ConnectionError(outages.pop())
        log_batch(self, run_id, metrics, **others)

    monkeypatch.setattr(MlflowClient, "log_batch", flaky)
    with pytest.warns(UserWarning, match="MLflow.log failed, and the run goes on") as notices:
        stretch("mlflow", tmp_path, 3, STEPS[3:])
    assert sum("goes on" in str(notice.message) for notice in notices) == 1
    assert mlflow(tmp_path) == (288, [(step, step / 2) for step in STEPS], 1)
    (run,) = mlflow_runs(tmp_path)[1]
    assert (run.info.status, run.data.metrics["info/hp_less-than_0"]) == ("FINISHED", 1)
    assert len(run.data.metrics) == len(row(96))


def test_processes_that_open_a_new_store_at_once_all_arrive(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/new.db")
    code = (
        "import gtrxl, mlflow.store.tracking.sqlalchemy_store, gtrxl.runs.trackers as t;"
        "print(flush=True); input(); t.MLflow(None).open(gtrxl.Config())"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", code], **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    assert [process.wait() for process in processes] == [0, 0]
    client, _ = mlflow_runs(tmp_path)
    assert len(client.search_runs([client.get_experiment_by_name("gtrxl").experiment_id])) == 2


def test_a_store_that_cannot_be_opened_is_a_notice(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense:store")
    with pytest.warns(UserWarning, match="MLflow.open failed, and the run goes on"):
        stretch("mlflow", tmp_path, 0, STEPS)


@pytest.mark.filterwarnings("error:.*the run goes on")
def test_training_feeds_all_three(tmp_path):
    settings = {"loggers": ["tensorboard", "wandb", "mlflow"], "core.kind": "none"}
    metrics = train(settings, tmp_path, env=Constant()).metrics
    losses = list(zip(STEPS[:4], metrics["losses/value_loss"], strict=True))
    for read in (tensorboard, wandb, mlflow):
        assert read(tmp_path) == (192, losses, 1)


@pytest.mark.parametrize("package", ["tensorboardX", "wandb", "mlflow"])
def test_a_missing_package_is_refused_before_the_run(package, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=f"pip install {package}"):
        train({"loggers": [package.removesuffix("X")]}, tmp_path / "run", env=Constant())
    assert not list(tmp_path.iterdir())
