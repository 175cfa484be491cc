"""The command line. A command imports what it needs when it runs, so that --help is quick."""

import argparse
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from gtrxl import __version__, compile_cache
from gtrxl.errors import DivergedError, UsageError

COMMANDS = {
    "train": ("cli.runs", "train an agent"),
    "resume": ("cli.runs", "go on with a run from its last checkpoint"),
    "evaluate": ("cli.agents", "play episodes with a run's agent"),
    "export": ("cli.agents", "write a run's agent as an ONNX file"),
    "record": ("cli.agents", "write a run's agent's episodes as a Minari dataset"),
    "imitate": ("cli.runs", "train an agent to take the actions in a Minari dataset"),
    "plot": ("cli.runs", "draw the learning curves of runs"),
    "sweep": ("cli.studies", "run every trial of a study"),
    "tune": ("cli.studies", "tune each variant of a study, and sweep the winners"),
    "skills": ("cli.skills", "score architectures on six skills of memory"),
    "report": ("cli.studies", "write the statistics, tables and figures of a sweep or of runs"),
    "tasks": ("cli.runs", "list the built-in tasks"),
}


def main(argv: list[str] | None = None) -> int:
    """Exits 2 for a user's mistake, 1 for a run that failed and 130 after Ctrl-C."""
    parser = argparse.ArgumentParser(
        prog="gtrxl",
        usage="gtrxl [--no-compile-cache] COMMAND ...",
        description="Gated Transformer-XL agents with exact memory.\n\ncommands:\n"
        + "".join(f"  {name:<10}{about}\n" for name, (_, about) in COMMANDS.items()),
        epilog="`gtrxl COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"gtrxl {__version__}")
    parser.add_argument(
        "--no-compile-cache", action="store_true", help="keep no compiled code in ~/.cache/gtrxl"
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    parser.add_argument("rest", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    rest = [word for word in args.rest if word != "--no-compile-cache"]
    if args.no_compile_cache or rest != args.rest:
        os.environ[compile_cache.SWITCH] = "false"
    try:
        with warnings.catch_warnings(), _keeping_interrupts():
            warnings.showwarning = _show_warning
            module = import_module(f"gtrxl.{COMMANDS[args.command][0]}")
            return getattr(module, f"{args.command}_command")(rest)
    except (UsageError, DivergedError, OSError) as error:
        print(f"gtrxl {args.command}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130


@contextmanager
def _keeping_interrupts() -> Iterator[None]:
    """Python drops an exception in a garbage collector's callback, where Ctrl-C often lands."""

    def hook(event: Any) -> None:
        if event.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        else:
            before(event)

    before, sys.unraisablehook = sys.unraisablehook, hook
    try:
        yield
    finally:
        sys.unraisablehook = before


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"note: {message}", file=sys.stderr)
