"""A hash of a user's part, which is the same in every process with the same version of Python."""

import dataclasses
import dis
import hashlib
import random
import re
import sys
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from gtrxl.storage.arrays import to_arrays

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_BEFORE_USE: dict[str, str] = {}  # from a part's hash after a run, to its hash before any


@contextmanager
def fingerprints(parts: Mapping[str, Any]) -> Iterator[dict[str, str]]:
    """The hash of each part. What changes within, such as a counter or a cache, is its state.

    So a part that a run has used keeps its first hash, until something else changes it.
    """
    now = {name: fingerprint(part) for name, part in parts.items()}
    first = {name: _BEFORE_USE.get(found, found) for name, found in now.items()}
    try:
        yield first
    finally:
        _BEFORE_USE.update({fingerprint(part): first[name] for name, part in parts.items()})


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
            try:
                contents = _contents(x)
            except Exception:  # such as an open file, or a simulator's handle
                contents = [type(x)]
            words = [visit(each, depth + 1) for each in contents]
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
        closure = {}
        for name, cell in zip(x.__code__.co_freevars, x.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet assigned
                closure[name] = cell.cell_contents
        defaults = x.__defaults__, x.__kwdefaults__
        if is_library(module := x.__globals__.get("__name__", "")):
            return [module, x.__qualname__, closure, defaults]
        return [x.__code__, list(_reads(x.__code__, x.__globals__, closure)), defaults]
    if isinstance(x, type):
        if is_library(x.__module__):
            return [x.__module__, x.__qualname__]
        own = {k: v for k, v in vars(x).items() if callable(v) or not k.startswith("__")}
        return [x.__bases__, own]
    if dataclasses.is_dataclass(x):
        return [type(x), {f.name: getattr(x, f.name, None) for f in dataclasses.fields(x)}]
    return _state(x)


def _state(x: Any) -> list[Any]:
    """What a wrapper wraps, or else what `pickle` would keep."""
    if isinstance(x, _GENERATORS):
        return []
    for name in ("__func__", "__wrapped__", "fget"):
        if hasattr(type(x), name) or name in getattr(x, "__dict__", ()):
            return [getattr(x, name), getattr(x, "__self__", None)]
    if isinstance(x, cached_property):
        return [x.func]
    if isinstance(reduced := x.__reduce_ex__(4), str):
        return [reduced]
    make, arguments, state, items, pairs = [*reduced, None, None, None][:5]
    if isinstance(state, dict):  # what was cached on the way is no part of it
        cached = (k for k in state if isinstance(getattr(type(x), k, None), cached_property))
        state = {k: state[k] for k in state.keys() - cached}
    return [make, arguments, state, list(items or ()), list(pairs or ())]


def _reads(code: CodeType, module: Mapping[str, Any], closure: Mapping[str, Any]) -> Iterator[Any]:
    """The outer values that code reads. Of `args.size` or `args["size"]`, only that one."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        space = closure if step.opname.endswith("DEREF") else module
        if isinstance(step.argval, CodeType):
            yield from _reads(step.argval, module, closure)
        elif re.fullmatch("LOAD_.*(GLOBAL|NAME|DEREF)", step.opname) and step.argval in space:
            value = space[step.argval]
            if isinstance(value, dict) and steps[i + 1].opname == "LOAD_CONST":
                is_item = steps[i + 2].opname == "BINARY_SUBSCR" or steps[i + 2].argrepr == "[]"
                value = value.get(steps[i + 1].argval) if is_item else value
            for after in islice(steps, i + 1, None):
                if after.opname not in _ATTRIBUTE or after.argval not in _attributes(value):
                    break
                value = vars(value)[after.argval]
            yield value


def _attributes(x: Any) -> Mapping[str, Any]:
    """Those that can be read without the rest of `x`."""
    is_whole = isinstance(x, type) or (isinstance(x, ModuleType) and is_library(x.__name__))
    return {} if is_whole else getattr(x, "__dict__", {})


def is_library(module: str) -> bool:
    """Whether this module is installed, and so is not the user's own code."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in {"gtrxl", *sys.stdlib_module_names} or "-packages" in file
