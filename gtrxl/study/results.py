"""A sweep's results, as tidy rows."""

import math
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from gtrxl.storage.files import PathLike
from gtrxl.storage.metrics import Metrics, final_return
from gtrxl.study import store
from gtrxl.study.spec import cell
from gtrxl.study.tables import Record, Table

_NUMBERS = ("final_return", "num_params", "steps", "seconds", "steps_per_second")


class Results:
    """What a sweep's folder held when it was read."""

    def __init__(self, out: PathLike) -> None:
        self.dir = Path(out).expanduser().absolute()
        self._manifest = store.read_manifest(self.dir)
        self.rows: list[Record] = [
            self._row(entry, store.read_ending(store.run_dir(self.dir, entry.name)))
            for entry in self._manifest.trials
        ]
        """One for each trial."""

    @property
    def failed(self) -> list[Record]:
        """The rows of the trials that crashed, were killed or diverged; `error` says why."""
        return [row for row in self.rows if row["status"] == "failed"]

    def to_frame(self) -> pd.DataFrame:
        """`rows`, as a pandas DataFrame."""
        return pd.DataFrame(self.rows)

    def curves(self) -> list[Record]:
        """A row for each update of each trial, with every metric. Failed trials are included."""
        keys = [*self._columns(), "env", "run"]
        rows: list[Any] = []
        for row in self.rows:
            updates = pd.DataFrame(self._metrics(row["run"])).to_dict("records")
            rows += [{key: row[key] for key in keys} | update for update in updates]
        return rows

    def _metrics(self, name: str) -> Metrics:
        return store.read_trial(store.run_dir(self.dir, name))

    def _columns(self) -> list[str]:
        """Those that tell the trials apart."""
        manifest = self._manifest
        task, sample = manifest.trials[0].task is not None, bool(manifest.random_keys)
        first = ["task"] * task + ["variant", "seed"] + ["sample"] * sample
        return [*first, *manifest.grid_keys, *manifest.random_keys]

    def _row(self, entry: store.Entry, ending: store.Ending) -> Record:
        known = {key: cell(entry.settings, key) for key in entry.settings} | vars(entry)
        row = {key: known.get(key) for key in (*self._columns(), "env")} | asdict(ending)
        if ending.status == "done" and ending.final_return is None:
            row["final_return"] = final_return(self._metrics(entry.name))
        return row | {key: math.nan for key in _NUMBERS if row[key] is None} | {"run": entry.name}

    def __repr__(self) -> str:
        counts = Counter(row["status"] for row in self.rows)
        return f"Results in {self.dir}: " + ", ".join(f"{n} {s}" for s, n in sorted(counts.items()))

    def _repr_html_(self) -> str:
        keys = [*self._columns(), "status", "final_return", "num_params", "seconds"]
        rows = sorted(self.rows, key=lambda row: row["status"] != "failed")
        return Table.of(rows, keys + ["error"] * bool(self.failed)).html(limit=40)


def load_results(out: PathLike) -> Results:
    """The results in a sweep's folder, finished or not."""
    return Results(out)
