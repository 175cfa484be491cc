"""A run's history: an entry for each stretch of training, and one where it diverged."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from gtrxl.storage.files import PathLike

HISTORY = "history.jsonl"
Entry = dict[str, Any]


def read_history(run_dir: PathLike) -> list[Entry]:
    """Oldest first, without damaged lines. It is empty if the folder has none."""
    path, entries = Path(run_dir).expanduser() / HISTORY, []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError):
            entries.append(json.loads(line))
    return [entry for entry in entries if isinstance(entry, dict)]
