"""From `package.module:Name` to what it names, and back."""

import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any

from gtrxl.errors import UsageError

SAFE_PATH = "PYTHONSAFEPATH"
_FORBIDDEN: ContextVar[Mapping[str, str]] = ContextVar("forbidden", default=MappingProxyType({}))


@contextmanager
def forbidding(names: Mapping[str, str]) -> Iterator[None]:
    """Within it these names, which a run folder gave by their keys, cannot be imported."""
    token = _FORBIDDEN.set({name: key for key, name in names.items()})
    try:
        yield
    finally:
        _FORBIDDEN.reset(token)


@contextmanager
def starting_python() -> Iterator[bool]:
    """Keeps the current folder off the path of a Python that is started within it.

    Yields whether that took setting PYTHONSAFEPATH, which the child should then not hand on.
    """
    added = not os.environ.get(SAFE_PATH)
    if added:
        os.environ[SAFE_PATH] = "1"
    try:
        yield added
    finally:
        if added:
            del os.environ[SAFE_PATH]


def import_name(name: str) -> Any:
    """What `package.module:Name` names; None if the module has no such attribute.

    The current folder joins the path only if the module is there and nowhere else. So a folder
    from someone else runs no code but what the user typed or allowed.
    """
    if key := _FORBIDDEN.get().get(name):
        raise UsageError(
            f"the run's {key} is {name}, and importing that would run its code. If you trust the "
            "folder, pass allow_import=True (--allow-import)."
        )
    module, _, attribute = name.partition(":")
    top, here = module.partition(".")[0], os.getcwd()
    try:
        if top not in sys.modules and not find_spec(top) and PathFinder.find_spec(top, [here]):
            sys.path.append(here)
        found: Any = import_module(module)
    except (ImportError, ValueError, TypeError) as error:
        raise UsageError(f"cannot import {name}: {error}") from error
    return reduce(lambda owner, part: getattr(owner, part, None), attribute.split("."), found)


def name_of(key: str, part: Any) -> str:
    """The name by which a class or a function can be imported again."""
    name = f"{getattr(part, '__module__', '')}:{getattr(part, '__qualname__', '<>')}"
    if "<" in name or import_name(name) is not part:
        raise UsageError(
            f"{key} is {part!r:.80}, which has no name to import it by. A config holds classes "
            "and functions from the top level of a module; pass anything else to train"
        )
    return name


def label_of(part: Any) -> str:
    """What to call a part that was passed in code, the same in every script that passes it."""
    if isinstance(part, partial):
        given = [*map(_plain, part.args), *(f"{k}={_plain(x)}" for k, x in part.keywords.items())]
        return f"{label_of(part.func)}({', '.join(given)})"
    if not hasattr(part, "__name__"):
        return _plain(part)
    if part.__name__ != "<lambda>":
        return part.__name__
    code = part.__code__
    words = [*code.co_names, *code.co_freevars, *map(_plain, code.co_consts)]
    return f"lambda {zlib.crc32(repr(sorted(words)).encode()):08x}"


def _plain(value: Any) -> str:
    """Its repr, if that is one short line with no address in it; or else its type."""
    text = repr(value)
    return text if re.fullmatch(r"[^<\n]{,200}", text) else type(value).__name__
