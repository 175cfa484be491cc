"""Who steps an environment, and who closes it."""

import inspect
import warnings
import weakref
from collections.abc import Container
from contextlib import suppress
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from gtrxl.envs import foreign
from gtrxl.envs.sandbox import Sandbox
from gtrxl.errors import UsageError

GRACE = 4.0  # seconds that workers get to close their environments
HELD: weakref.WeakValueDictionary[int, "Lease"] = weakref.WeakValueDictionary()  # by identity


class InUseError(UsageError):
    """A function gave an environment that something else is stepping."""


class Lease:
    """The sole use of `env`. Closing or dropping this closes `env`, unless it is `borrowed`."""

    def __init__(self, env: Any, borrowed: Container[int] = ()):
        self.env, self.id = env, _identity(env)
        if HELD.setdefault(self.id, self) is not self:
            raise InUseError(
                "the environment is in use: pass a function that returns a new environment on each "
                "call. One cannot serve two rows, nor both training and evaluation"
            )
        self._close = weakref.finalize(self, _close, env)
        if self.id in borrowed:
            self._close.detach()

    def close(self) -> None:
        if HELD.get(self.id) is self:
            del HELD[self.id]
        self._close()


def borrowed_by(function: Any) -> set[int]:
    """The identities of the open environments that a function refers to, as `lambda: env` does."""
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(function)
        held = *names.nonlocals.values(), *names.globals.values(), *(function.__defaults__ or ())
        return {_identity(x) for x in held if foreign.runs_on_host(x)}
    return set()


def _identity(env: Any) -> int:
    return id(getattr(env, "unwrapped", env))


def _close(env: Any) -> None:
    """A failure to close is a notice, so that it costs neither a result nor an earlier error."""
    try:
        with Sandbox(0):
            if isinstance(env.unwrapped, AsyncVectorEnv):
                env.close(timeout=GRACE)  # or a worker that hangs is waited for
            else:
                env.close()
    except Exception as error:
        warnings.warn(f"an environment failed to close: {error!r}", stacklevel=2)
