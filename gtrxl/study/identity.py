"""What makes a trial the same trial."""

import hashlib
import json
from pathlib import Path
from typing import Any

from gtrxl.config.files import read_file
from gtrxl.config.names import name_of
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.folder import CONFIG

BOOKKEEPING = ("check_memory", "loggers", "checkpoint_every", "keep_every", "keep_checkpoints")
"""Settings that change nothing of what a run learns."""


def to_json(value: Any, **options: Any) -> str:
    """Settings as the user gave them, which may hold classes, paths and NumPy's numbers."""

    def plain(x: Any) -> Any:
        if callable(x):
            return name_of("a setting", x)
        return x.tolist() if hasattr(x, "tolist") else str(x)

    return json.dumps(value, default=plain, ensure_ascii=False, **options)


def hash_of(value: Any) -> str:
    return hashlib.sha256(to_json(value, sort_keys=True).encode(errors="replace")).hexdigest()[:12]


def digest(config: Config) -> str:
    """A hash of the settings that decide what is learned. `config` is an effective one.

    A release with more settings gives another, so runs are found by their config.json.
    """
    return hash_of(config.model_dump(mode="json", exclude=set(BOOKKEEPING)))


def stored_config(folder: Path) -> Config:
    """A run folder's effective config. Nothing in it is imported."""
    settings = read_file(folder / CONFIG, max_bytes=2**26)
    try:
        return Config.from_dict(settings).effective()
    except UsageError as error:
        raise UsageError(f"{folder / CONFIG}: {error}") from None


def stored_digest(folder: Path) -> str | None:
    """That of a run folder's config, or None if it cannot be read."""
    try:
        return digest(stored_config(folder))
    except UsageError:
        return None


def require_same(folder: Path, config: Config) -> None:
    """Refuse a folder that holds some other run: going on with it would import what it names."""
    if (folder / CONFIG).exists() and stored_digest(folder) != digest(config):
        raise UsageError(
            f"{folder / CONFIG} is not the config of this study's trial: it was changed or "
            "damaged. Restore it, or move its folder out of trials/ to train the trial again"
        )
