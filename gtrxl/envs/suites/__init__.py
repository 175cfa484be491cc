"""Suites of environments, named as `suite/Name`.

Each has a module here with `names()` and `make(name, **kwargs)`. Only that module imports the
suite's package.
"""

from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from gtrxl.errors import UsageError


class Suite(NamedTuple):
    package: str
    example: str
    install: str


SUITES = {
    "gymnax": Suite("gymnax", "MemoryChain-bsuite", "pip install gymnax"),
    "craftax": Suite("craftax", "Craftax-Classic-Symbolic-v1", "pip install craftax"),
    "xminigrid": Suite("xminigrid", "MiniGrid-MemoryS8", "pip install xminigrid"),
    "navix": Suite("navix", "Navix-DoorKey-5x5-v0", "pip install navix"),
    "arcade": Suite(
        "popgym_arcade",
        "CartPoleEasy",
        # Its own dependencies include a fork that overwrites gymnax.
        "pip install gymnax dm-pix jaxtyping && pip install --no-deps popgym-arcade",
    ),
    "envpool": Suite("envpool", "CartPole-v1", "pip install envpool"),
}


def ids(suite: str) -> list[str]:
    return [f"{suite}/{name}" for name in _adapter(suite).names()]


def find(env_id: str) -> Callable[..., Any] | None:
    """What makes the environment from its `env.kwargs`; None if the id is not a suite's."""
    suite, slash, name = env_id.partition("/")
    if not slash or suite not in SUITES:
        return None
    adapter = _adapter(suite)
    if name not in (names := list(adapter.names())):
        near = get_close_matches(name, names) or [x for x in names if name.lower() in x.lower()]
        hint = f" Did you mean {' or '.join(f'{suite}/{x}' for x in near[:3])}?" if near else ""
        raise UsageError(f"{suite} has no {name!r}.{hint} `gtrxl tasks {suite}` lists its ids.")
    return partial(adapter.make, name)


def share_out(kwargs: Mapping[str, Any], *takers: Collection[str]) -> list[dict[str, Any]]:
    """`kwargs` split by the names that each taker has. Lists become tuples, which JAX can hash."""
    known = [name for names in takers for name in names]
    if unknown := [name for name in kwargs if name not in known]:
        raise ValueError(f"it has no parameter {unknown[0]!r}; it takes {', '.join(known)}")
    values = {name: tuple(x) if isinstance(x, list) else x for name, x in kwargs.items()}
    return [{name: x for name, x in values.items() if name in names} for names in takers]


def _adapter(suite: str) -> ModuleType:
    try:
        return import_module(f"{__name__}.{suite}")
    except ImportError as error:
        advice = f"To install it: {SUITES[suite].install}"
        raise UsageError(f"{suite} cannot be imported ({error}). {advice}") from error
