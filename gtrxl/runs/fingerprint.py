"""A hash of a part that was passed in code, which is the same in every process that passes it."""

import dataclasses
import dis
import hashlib
import random
import sys
from collections.abc import Iterator, Mapping, Set
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from gtrxl.storage.arrays import to_arrays

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def fingerprint(part: Any) -> str:
    """Of the user's code that the part reaches, and of the values that it holds or reads.

    An installed library's code counts by its name. The state of random generators does not count.
    """
    seen: dict[int, tuple[Any, str]] = {}  # it holds each object, so that no id is used again

    def visit(x: Any, depth: int = 0) -> str:
        if x is None or isinstance(x, int | float | complex | str | bytes):
            return repr(x)
        if id(x) not in seen and depth < 200:
            seen[id(x)] = x, "itself"
            words = [visit(each, depth + 1) for each in _contents(x)]
            text = repr(sorted(words) if isinstance(x, Set | Mapping) else words)
            seen[id(x)] = x, hashlib.sha256(text.encode()).hexdigest()[:12]
        return seen[id(x)][1] if id(x) in seen else "too deep"

    return visit([part])


def _contents(x: Any) -> list[Any]:
    """What makes `x` what it is."""
    if isinstance(x, np.ndarray | jax.Array):
        array = x if isinstance(x, np.ndarray) else to_arrays(x)[""]
        data = array.tolist() if array.dtype == object else hashlib.sha256(array.tobytes()).digest()
        return [str(x.dtype), x.shape, data]
    if type(x) in (list, tuple, set, frozenset):
        return list(x)
    if isinstance(x, Mapping):
        return [item for item in x.items() if item[0] not in ("_np_random", "_np_random_seed")]
    if isinstance(x, ModuleType):
        return [x.__name__]
    if isinstance(x, CodeType):
        return [x.co_code, x.co_consts, x.co_names]
    if isinstance(x, FunctionType):
        held = [x.__defaults__, x.__kwdefaults__, x.__closure__]
        if _is_library(module := x.__globals__.get("__name__", "")):
            return [module, x.__qualname__, *held]
        return [x.__code__, dict(_globals(x.__code__, x.__globals__)), *held]
    if isinstance(x, type):
        if _is_library(x.__module__):
            return [x.__module__, x.__qualname__]
        own = {k: v for k, v in vars(x).items() if callable(v) or not k.startswith("__")}
        return [x.__bases__, own]
    if dataclasses.is_dataclass(x):
        return [type(x), {f.name: getattr(x, f.name, None) for f in dataclasses.fields(x)}]
    try:
        return _state(x)
    except Exception:  # such as an open file, or a simulator's handle
        return [type(x)]


def _state(x: Any) -> list[Any]:
    """What a wrapper wraps, or else what `pickle` would keep."""
    if isinstance(x, _GENERATORS):
        return []
    for name in ("cell_contents", "__func__", "__wrapped__", "fget"):
        if hasattr(type(x), name) or name in getattr(x, "__dict__", ()):
            return [getattr(x, name), getattr(x, "__self__", None)]
    if isinstance(x, cached_property):
        return [x.func]
    if isinstance(reduced := x.__reduce_ex__(4), str):
        return [reduced]
    make, arguments, state, *items = (*reduced, None)
    if isinstance(state, dict):  # what was cached on the way is no part of it
        cached = (k for k in state if isinstance(getattr(type(x), k, None), cached_property))
        state = {k: state[k] for k in state.keys() - cached}
    return [make, arguments, state, *(list(each) for each in items[:2] if each)]


def _globals(code: CodeType, space: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The global values that code reads, and what it may read of the user's other modules."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _globals(step.argval, space)
        elif step.opname == "LOAD_GLOBAL" and step.argval in space:
            yield step.argval, (value := space[step.argval])
            if isinstance(value, ModuleType) and not _is_library(value.__name__):
                names = vars(value).keys() & code.co_names
                yield from ((f"{step.argval}.{name}", vars(value)[name]) for name in names)


def _is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in {"gtrxl", *sys.stdlib_module_names} or "-packages" in file
