"""The one rule for what an `info` value is: the numbers that it holds, under flat keys."""

import math
import warnings
from collections.abc import Container, Mapping
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np

from gtrxl.envs.spaces import SCALAR
from gtrxl.errors import UsageError

LONGEST = 16  # the most numbers that are logged of one array or list


def flatten(
    info: Mapping[Any, Any], ignored: Container[Any] = (), xp: Any = np, prefix: str = ""
) -> dict[str, Any]:
    """`{"a": {"b": [1, 2]}}` gives `a/b/0` and `a/b/1`.

    What is numeric but cannot be logged maps to None. Text and other objects are left out.
    """
    flat: dict[str, Any] = {}
    for key, value in info.items():
        if key in ignored:
            continue
        name = f"{prefix}{key}"
        if isinstance(value, SCALAR):
            flat[name] = float(value)
        elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
            parts = value if isinstance(value, Mapping) else value._asdict()
            flat |= flatten(parts, (), xp, f"{name}/")
        elif isinstance(value, list | tuple):
            found = flatten(dict(enumerate(value[: LONGEST + 1])), (), xp, f"{name}/")
            flat |= {name: None} if found and max(len(found), len(value)) > LONGEST else found
        elif isinstance(value, Number) or hasattr(value, "__array__"):
            flat |= _entries(name, value, xp)
    return flat


def _entries(name: str, value: Any, xp: Any) -> dict[str, Any]:
    kind = getattr(getattr(value, "dtype", None), "kind", "f")
    if kind in "OUSMm":  # objects, text and times
        return {}
    if kind != "c" and math.prod(getattr(value, "shape", ())) <= LONGEST:
        with suppress(TypeError, ValueError, RuntimeError):
            array = xp.array(value, dtype=float)
            return {"/".join([name, *map(str, at)]): array[at] for at in np.ndindex(array.shape)}
    return {name: None}


def loggable(flat: Mapping[str, Any], reported: set[str]) -> dict[str, Any]:
    """Without what cannot be logged. Each such name gets one notice, and then joins `reported`."""
    if new := sorted({key for key, x in flat.items() if x is None} - reported):
        reported.update(new)
        warnings.warn(
            f"info's {', '.join(map(repr, new))} cannot be logged: only real numbers can, "
            f"and at most {LONGEST} of them in one array or list",
            stacklevel=2,
        )
    return {key: x for key, x in flat.items() if x is not None}


def by_row(info: Any, size: int, skipped: Container[str] = ()) -> list[dict[str, Any]]:
    """A vector environment's info, be it a list or a dict of arrays, as a dict for each row."""
    if isinstance(info, Mapping):
        info = {key: x for key, x in info.items() if key not in skipped}
        return [_row(info, i, size) if info else {} for i in range(size)]
    if len(info) != size:
        raise UsageError(f"the vector environment has {size} rows, but gave {len(info)} infos")
    return [dict(row or {}) for row in info]


def _row(info: Mapping[Any, Any], i: int, size: int) -> dict[str, Any]:
    """`_key` says which rows have `key`. What has no entry for each row holds for all."""

    def part(x: Any) -> Any:
        if isinstance(x, Mapping):
            return _row(x, i, size)
        shape = (len(x),) if isinstance(x, list | tuple) else getattr(x, "shape", ())
        return x[i] if shape[:1] == (size,) else x

    flags = {f"_{key}": key for key in info}
    absent = {key for flag, key in flags.items() if flag in info and not info[flag][i]}
    return {key: part(x) for key, x in info.items() if key not in flags and key not in absent}
