"""The one lock and the one atomic write."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gtrxl.errors import UsageError

PathLike = str | os.PathLike[str]


class Claim:
    """The proof that this process is a folder's one writer."""

    def __init__(self, lock_file: Path):
        self._file, self._stat = lock_file.absolute(), lock_file.stat()

    def checked_folder(self) -> Path:
        """Ask for it before each write: the name may by now be another folder's."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._file.stat(), self._stat):
                return self._file.parent
        raise OSError(f"{self._file.parent} was moved or removed while it was being written to")


@contextmanager
def claim(
    lock_file: Path, rival: str = "another process is writing to", wait: bool = False
) -> Iterator[Claim]:
    """Be the one writer of the file's folder. The system frees it however the process ends."""
    lock = FileLock(lock_file.absolute(), blocking=wait)
    try:
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"{rival} {lock_file.parent}") from None
    except OSError as error:
        raise UsageError(f"cannot write to {lock_file.parent}: {error.strerror}") from None
    try:
        yield Claim(lock_file)
    finally:
        lock.release()


def output_file(name: PathLike, *suffixes: str) -> Path:
    """Where a result is to go, checked before the work of making it."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"cannot write {path}: the name must end in {' or '.join(suffixes)}")
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    above = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    if not (above.is_dir() and os.access(above, os.W_OK)):
        raise UsageError(f"cannot write {path}: {above} is not a folder that can be written to")
    return path


def write_file(path: Path, data: bytes | str) -> None:
    """Replace a file durably. Readers see the old one or the new one, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    with naming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data.encode(errors="replace") if isinstance(data, str) else data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make its renames durable, where it can be done: not on Windows or some network mounts."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add the path to an error, such as a full disk's, that has none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
