"""The built-in loggers. Each service keeps its own settings, such as its address and project."""

import json
import math
import os
import re
import tempfile
import time
import unicodedata
import zlib
from collections import deque
from pathlib import Path
from typing import Any

from gtrxl.config.schema import Config
from gtrxl.errors import UsageError, require_packages
from gtrxl.storage import folder
from gtrxl.storage.files import claim, write_file
from gtrxl.storage.metrics import Row

PROJECT = "gtrxl"


class TensorBoard:
    """A resumed run tells TensorBoard to drop what was logged after its checkpoint."""

    def __init__(self, run_dir: Path | None, global_step: int):
        require_packages("tensorboard", "tensorboardX")
        if run_dir is None:
            raise UsageError("tensorboard writes into the run folder, so it needs run_dir=")
        self._folder, self._start = run_dir / "tensorboard", global_step

    def open(self, config: Config) -> None:
        from tensorboardX import SummaryWriter

        suffix = f".{self._start:012}"  # names differ only by the second otherwise
        self._writer = SummaryWriter(
            str(self._folder), purge_step=self._start + 1, flush_secs=1, filename_suffix=suffix
        )
        text = json.dumps(config.to_dict(), indent=2)
        self._writer.add_text("config", f"```json\n{text}\n```", self._start)

    def log(self, row: Row) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        # add_scalar would give hp>0 and hp<0 one name. TensorBoard itself takes any.
        values = [Summary.Value(tag=key, simple_value=x) for key, x in _finite(row).items()]
        self._writer.file_writer.add_summary(Summary(value=values), row["global_step"])

    def close(self) -> None:
        self._writer.close()


class _Tracker:
    """A service that cannot take a step back. It is sent each row that is past its last one.

    The run folder holds the run's identity there, in NAME.json.
    """

    name: str

    def __init__(self, run_dir: Path | None):
        require_packages(self.name, self.name)
        self._run_dir, self._waiting, self._last = run_dir, deque[Row](), 0
        self._label = run_dir.resolve().name if run_dir else None

    def open(self, config: Config) -> None:
        path = self._run_dir and self._run_dir / f"{self.name}.json"
        known = json.loads(path.read_text()) if path and path.exists() else {}
        self._last = self._connect(config, known)
        if self._run_dir:
            self._waiting.extend(folder.read_rows(self._run_dir))

    def log(self, row: Row) -> None:
        self._waiting.append(row)
        self._send_waiting()

    def close(self) -> None:
        try:
            self._send_waiting()
        finally:
            self._finish()

    def _send_waiting(self) -> None:
        """A row that fails stays, to be sent before the next."""
        while self._waiting:
            if (step := int(self._waiting[0]["global_step"])) > self._last:
                self._send(_finite(self._waiting[0]), step)
                self._last = step
            self._waiting.popleft()

    def _keep(self, **known: Any) -> None:
        if self._run_dir:
            write_file(self._run_dir / f"{self.name}.json", json.dumps(known))

    def _connect(self, config: Config, known: dict[str, Any]) -> int:
        """Open the run that is `known`, or a new one. Returns the last step that it has."""
        raise NotImplementedError

    def _send(self, row: Row, step: int) -> None:
        raise NotImplementedError

    def _finish(self) -> None:
        raise NotImplementedError


class WandB(_Tracker):
    name = "wandb"

    def _connect(self, config: Config, known: dict[str, Any]) -> int:
        import wandb

        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=os.environ.get("WANDB_NAME", self._label),
            dir=self._run_dir,
            id=known.get("id"),
            resume="allow" if known else None,
            reinit="create_new",  # a run of the user's own stays as it is
        )
        self._run.config.update(config.to_dict(), allow_val_change=True)
        last = known.get("step", 0) if self._run.offline else max(self._run.step - 1, 0)
        self._keep(id=self._run.id, step=last)
        return last

    def _send(self, row: Row, step: int) -> None:
        self._run.log(row, step=step, commit=True)
        self._keep(id=self._run.id, step=step)  # offline, there is no server to ask

    def _finish(self) -> None:
        self._run.finish()


class MLflow(_Tracker):
    name = "mlflow"

    def _connect(self, config: Config, known: dict[str, Any]) -> int:
        from mlflow import MlflowClient, get_tracking_uri
        from mlflow.entities import Param, RunTag

        # Processes that open a new store at once would each try to create its tables.
        lock = f"gtrxl-mlflow-{zlib.crc32(f'{Path.home()} {get_tracking_uri()}'.encode())}.lock"
        with claim(Path(tempfile.gettempdir(), lock), wait=True):
            self._client = MlflowClient()
        self._end = config.num_updates * config.batch_size
        run = self._find(known.get("id")) or self._create()
        self._id, first = run.info.run_id, run.data.params
        self._keep(id=self._id)
        self._client.update_run(self._id, "RUNNING")
        settings = {
            _mlflow_key(key): value if isinstance(value, str) else json.dumps(value)
            for key, value in config.flat().items()
        }
        changed = {  # a parameter cannot be set twice
            f"resumed.{key}": value
            for key, value in settings.items()
            if first.get(key, value) != value or f"resumed.{key}" in run.data.tags
        }
        self._client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in settings.items() if key not in first],
            tags=[RunTag(*pair) for pair in changed.items()],
        )
        return int(run.data.metrics.get("global_step", 0))

    def _find(self, run_id: str | None) -> Any:
        from mlflow import MlflowException

        try:
            run = run_id and self._client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _create(self) -> Any:
        from mlflow import MlflowException

        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
            try:  # creating comes first, as a study's workers may all try at once
                experiment = self._client.create_experiment(name)
            except MlflowException:
                if not (found := self._client.get_experiment_by_name(name)):
                    raise
                experiment = found.experiment_id
        return self._client.create_run(experiment, run_name=self._label)

    def _send(self, row: Row, step: int) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(_mlflow_key(key), value, now, step) for key, value in row.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def _finish(self) -> None:
        self._client.set_terminated(self._id, "FINISHED" if self._last >= self._end else "KILLED")


def _finite(row: Row) -> Row:
    return {key: value for key, value in row.items() if math.isfinite(value)}


def _mlflow_key(key: str) -> str:
    """MLflow takes only short, plain relative paths. Other characters are spelled out."""

    def spelled(match: re.Match[str]) -> str:
        words = unicodedata.name(match[0], f"{ord(match[0]):x}").lower().removesuffix(" sign")
        return f"_{words.replace(' ', '-')}_"

    name = re.sub(r"[^\w./ -]|(?<![^/])[./]|/\Z", spelled, key)
    return name if len(name) <= 240 else f"{name[:230]}_{zlib.crc32(name.encode()):08x}"
