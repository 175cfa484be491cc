"""The cores, cards and memory that this process may use, under a container or a scheduler too."""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from itertools import takewhile
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"

# In cgroup v2 and v1: the limit, the use, and the prefix of memory.stat's totals.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_memory() -> int:
    """Free bytes on the host, or fewer if any cgroup around this process leaves fewer."""
    free = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        for limit, use, prefix in _MEMORY_FILES:
            if (most := _number(group / limit)) is not None:
                used = (_number(group / use) or 0) - _file_cache(group, prefix)
                free = min(free, most - max(used, 0))
    return max(free, 0)


def available_cores() -> int:
    """The cores' worth of time that affinity and CPU quotas leave, rounded up."""
    from loky import cpu_count  # it knows a container's quota, but not a nested cgroup's

    cores = cpu_count()
    for group in _cgroups("cpu"):
        v1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        match _words(group / "cpu.max") or v1:
            case [quota, period] if quota.isdigit():
                cores = min(cores, -(-int(quota) // int(period)))
    return cores


def cards() -> list[str]:
    """The NVIDIA cards that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    plugins = entry_points(group="jax_plugins").names
    platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
    if not any("cuda" in name for name in plugins) or not re.search("cuda|gpu", platforms):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = map(str.strip, visible.split(","))
        return list(takewhile(lambda name: name and name != "-1", names))
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True, timeout=60).split()
    return []


@contextmanager
def sharing_cards() -> Iterator[None]:
    """A JAX that starts within this, or in a child, does not claim most of a card's memory."""
    is_ours = PREALLOCATE not in os.environ
    os.environ.setdefault(PREALLOCATE, "false")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(PREALLOCATE, None)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, since the limit of each one applies."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = PurePosixPath(name.lstrip("/"))
                yield from (MOUNT / controllers / level for level in (path, *path.parents))


def _file_cache(group: Path, prefix: str) -> int:
    """It counts as used, but the system gives it back on demand."""
    words = _words(group / "memory.stat")
    stat = dict(zip(words[::2], words[1::2], strict=False))
    return sum(int(stat.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))


def _number(path: Path) -> int | None:
    return next((int(word) for word in _words(path) if word.isdigit()), None)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
