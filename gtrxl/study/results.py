"""The results of trials, as tidy rows."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from gtrxl.storage.files import PathLike
from gtrxl.storage.metrics import Metrics, final_return
from gtrxl.study import store
from gtrxl.study.tables import Record, Table


@dataclass(repr=False)
class Results:
    """What a sweep's folder held when it was read."""

    dir: Path
    rows: list[Record]
    """One for each trial."""
    _manifest: store.Manifest
    _plain: dict[str, Metrics]  # of runs that are no trials in `dir`

    def _metrics(self, run: str) -> Metrics:
        return self._plain[run] if self._plain else store.read_trial(store.run_dir(self.dir, run))

    @property
    def failed(self) -> list[Record]:
        """The rows of the trials that crashed, were killed or diverged; `error` says why."""
        return [row for row in self.rows if row["status"] == "failed"]

    def to_frame(self) -> pd.DataFrame:
        """`rows`, as a pandas DataFrame."""
        return pd.DataFrame(self.rows)

    def curves(self) -> list[Record]:
        """A row for each update of each trial, with every metric. Failed trials are included."""
        keys = [*self._manifest.columns, "env", "run"]
        rows: list[Any] = []
        for row in self.rows:
            updates = pd.DataFrame(self._metrics(row["run"])).to_dict("records")
            rows += [{key: row[key] for key in keys} | update for update in updates]
        return rows

    def __repr__(self) -> str:
        counts = Counter(row["status"] for row in self.rows)
        return f"Results in {self.dir}: " + ", ".join(f"{n} {s}" for s, n in sorted(counts.items()))

    def _repr_html_(self) -> str:
        keys = [*self._manifest.columns, "status", "final_return", "num_params", "seconds"]
        rows = sorted(self.rows, key=lambda row: row["status"] != "failed")
        return Table.of(rows, keys + ["error"] * bool(self.failed)).html(limit=40)


def load_results(out: PathLike) -> Results:
    """The results in a sweep's folder, finished or not."""
    folder = Path(out).expanduser().absolute()
    manifest, rows = store.read_manifest(folder), []
    for entry in manifest.trials:
        ending = store.read_ending(run := store.run_dir(folder, entry.name))
        rows.append(row := manifest.row(entry, ending))
        if ending.status == "done" and ending.final_return is None:
            row["final_return"] = final_return(store.read_trial(run))
    return Results(folder, rows, manifest, {})
