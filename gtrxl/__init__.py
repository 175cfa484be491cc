"""Gated Transformer-XL agents with exact memory, in JAX.

Names are imported on first use, so `from gtrxl import GTrXL` does not load the trainer.
"""

import ast
import inspect
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gtrxl.signals import deferred_signals
from gtrxl.version import __version__  # noqa: F401

if TYPE_CHECKING:  # the one list of public names: editors read it, and so does `_HOMES`
    from gtrxl.agents.agent import Agent  # noqa: F401
    from gtrxl.agents.build import build_network  # noqa: F401
    from gtrxl.agents.evaluation import evaluate, evaluate_each, probe_memory  # noqa: F401
    from gtrxl.agents.export import export  # noqa: F401
    from gtrxl.agents.network import Network  # noqa: F401
    from gtrxl.agents.probe import probe_state  # noqa: F401
    from gtrxl.agents.recording import record  # noqa: F401
    from gtrxl.config.schema import Config  # noqa: F401
    from gtrxl.errors import DivergedError, Interrupted, UsageError  # noqa: F401
    from gtrxl.nn import GTrXL, Memory  # noqa: F401
    from gtrxl.runs.imitation import imitate  # noqa: F401
    from gtrxl.runs.run import Run, load  # noqa: F401
    from gtrxl.runs.start import resume, train  # noqa: F401
    from gtrxl.study import Study, report, skills, sweep, tune  # noqa: F401
    from gtrxl.training.trainer import Trainer  # noqa: F401

_SOURCE = ast.parse(inspect.getsource(sys.modules[__name__]))
_IMPORTS: Any = next(node.body for node in _SOURCE.body if isinstance(node, ast.If))
_HOMES = {alias.name: line.module for line in _IMPORTS for alias in line.names}
_PACKAGES = ("algorithms", "data", "envs", "nn", "ppo", "study", "tasks", "testing", "viz")
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in (*_HOMES, *_PACKAGES):
        raise AttributeError(f"module 'gtrxl' has no attribute {name!r}")
    with deferred_signals() as stop:  # Ctrl-C in the midst of importing JAX is lost, or crashes
        module = import_module(_HOMES.get(name, f"gtrxl.{name}"))
        stop.poll()
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return [*_HOMES, *_PACKAGES]
