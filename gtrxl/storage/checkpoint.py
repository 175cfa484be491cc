"""Checkpoints: a folder of safetensors and JSON that appears whole or not at all."""

import hashlib
import json
import shutil
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from gtrxl.errors import UsageError
from gtrxl.formats import runs
from gtrxl.storage.files import sync_folder, write_file

FORMAT_VERSION = runs.VERSION
ARRAYS, MANIFEST = "state.safetensors", "checkpoint.json"


class Checkpoint(NamedTuple):
    update: int  # finished updates
    arrays: dict[str, np.ndarray]
    spec: dict[str, Any]  # the environment's spaces
    own_parts: dict[str, str | None]  # what was passed in code, and its name if that is known
    batch_size: int | None = None  # steps in each update
    metrics_digest: str | None = None  # of the rows of metrics so far
    greedy: bool = False  # its agent's logits are values of actions


class Damaged(UsageError):
    """A checkpoint that cannot be read. An earlier one may do in its place."""


def write(folder: Path, checkpoint: Checkpoint) -> None:
    # safetensors writes an array that is not contiguous wrongly, and says nothing.
    data = safetensors.numpy.save({k: np.array(v, order="C") for k, v in checkpoint.arrays.items()})
    manifest = {"format_version": FORMAT_VERSION} | checkpoint._asdict()
    del manifest["arrays"]
    manifest["sha256"] = _checksum(manifest, data)
    partial = folder / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        write_file(partial / ARRAYS, data)
        write_file(partial / MANIFEST, json.dumps(manifest, indent=1).encode())
        partial.rename(folder / f"{checkpoint.update:08d}")
        sync_folder(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove(folder: Path, update: int) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree((folder / f"{update:08d}").rename(folder / ".partial"))


def read(folder: Path, update: int) -> Checkpoint:
    """Checked against its checksum, and converted to today's format."""
    path = folder / f"{update:08d}"
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        version = int(manifest["format_version"])
        if version <= FORMAT_VERSION:
            data, checksum = (path / ARRAYS).read_bytes(), manifest.pop("sha256")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({type(error).__name__}: {error})") from None
    if version > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this gtrxl reads up to version "
            f"{FORMAT_VERSION}: upgrade gtrxl"
        )
    if _checksum(manifest, data) != checksum:
        raise Damaged(f"{path} is damaged (its checksum does not match)")
    del manifest["format_version"]
    fields = manifest | {"arrays": safetensors.numpy.load(data)}
    return Checkpoint(**runs.upgraded_checkpoint(version, fields))


def read_latest(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole; None if none was ever written."""
    problems = []
    for update in sorted(updates_in(folder), reverse=True):
        try:
            checkpoint = read(folder, update)
        except Damaged as error:
            problems.append(str(error))
            continue
        for problem in problems:
            warnings.warn(f"{problem}; using the checkpoint before it, {update:08d}", stacklevel=3)
        return checkpoint
    if problems:
        raise UsageError("no checkpoint can be read: " + "; ".join(problems))
    return None


def set_aside_after(folder: Path, update: int) -> None:
    """Rename the damaged checkpoints that are newer than the one a run goes on from."""
    for path in (folder / f"{n:08d}" for n in updates_in(folder) if n > update):
        shutil.rmtree(path.with_suffix(".damaged"), ignore_errors=True)
        path.rename(path.with_suffix(".damaged"))


def updates_in(folder: Path) -> set[int]:
    return {int(path.name) for path in folder.glob("[0-9]" * 8 + "*") if path.name.isdigit()}


def latest_manifest(folder: Path) -> dict[str, Any]:
    """What the newest checkpoint says of itself, unchecked and without its arrays."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / f"{max(updates_in(folder)):08d}" / MANIFEST).read_bytes()))
    return {}


def _checksum(manifest: Mapping[str, Any], data: bytes) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode() + data).hexdigest()
