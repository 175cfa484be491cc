"""The commands that work on single runs."""

import argparse
import dataclasses
import json
import os
import re
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gtrxl
from gtrxl.cli import flags
from gtrxl.config.files import flatten, merge, parse_value, read_file
from gtrxl.config.presets import PRESETS
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.source import with_source


def train_command(argv: list[str]) -> int:
    parser = command_parser("train", "Train an agent.", epilog=flags.describe())
    parser.add_argument("env_id", nargs="?", help="a gymnasium id, or package.module:Name")
    parser.add_argument(
        "--print-config", action="store_true", help="print it all, and do not train"
    )
    args, config = _parse_config(parser, argv)
    if args.print_config:
        print(json.dumps(with_source(config).to_dict(), indent=2))
        return 0
    if not (name := config.env.name or config.imitation.dataset):
        raise UsageError("name an environment, as in `gtrxl train CartPole-v1`, or set env.id")
    _join_hosts(args)
    print(gtrxl.train(config, args.run_dir or _new_folder(name), progress=not args.quiet))
    return 0


def imitate_command(argv: list[str]) -> int:
    about = "Train an agent to take the actions in a Minari dataset."
    parser = command_parser("imitate", about, epilog=flags.describe())
    parser.add_argument("dataset", help="its id in the local store, such as NAME-v0")
    parser.set_defaults(env_id=None)
    args, config = _parse_config(parser, argv)
    _join_hosts(args)
    run_dir = args.run_dir or _new_folder(args.dataset)
    print(gtrxl.imitate(config, args.dataset, run_dir, progress=not args.quiet))
    return 0


def _parse_config(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[Any, Config]:
    parser.add_argument("--config", metavar="FILE", help="settings in TOML, YAML or JSON")
    parser.add_argument(
        "--preset", metavar="NAME", help=f"settings to start from: {', '.join(PRESETS)}"
    )
    parser.add_argument("--run-dir", metavar="DIR", help="by default a new folder under runs/")
    _add_training_flags(parser)
    words, settings = flags.split(parser, argv)
    args = parser.parse_args(words)
    from_file = flatten(read_file(args.config)) if args.config else {}
    needs_id = "dataset" not in args and "env.id" not in from_file | settings
    env_id = args.env_id or flags.take_id(settings, needs_id)
    named = {"env.id": env_id} if env_id else {}
    named |= {"preset": args.preset} if args.preset else {}
    return args, Config.from_dict(merge(from_file, named | flatten(settings)))


def _new_folder(name: str) -> str:
    name = re.sub(r"[^\w.-]+", "-", name)
    return f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"


def resume_command(argv: list[str]) -> int:
    parser = command_parser("resume", "Go on with a run from its last good checkpoint.")
    add_run_flags(parser)
    parser.add_argument("--total-timesteps", type=parse_value, metavar="N", help="a new total")
    parser.add_argument(
        "--num-devices", type=parse_value, metavar="N", help="in place of the config's; or auto"
    )
    parser.add_argument("--no-check-memory", action="store_true", help="skip the memory estimate")
    _add_training_flags(parser)
    args = parser.parse_args(argv)
    _join_hosts(args)
    run = gtrxl.resume(
        args.run_dir,
        total_timesteps=args.total_timesteps,
        progress=not args.quiet,
        allow_import=args.allow_import,
        check_memory=False if args.no_check_memory else None,
        num_devices=args.num_devices,
    )
    print(run)
    return 0


def plot_command(argv: list[str]) -> int:
    parser = command_parser("plot", "Draw the learning curves of runs.")
    parser.add_argument("run_dirs", nargs="+", metavar="DIR")
    parser.add_argument("--key", default="charts/episodic_return", help="the metric to draw")
    parser.add_argument("--out", metavar="FILE", help="by default curve.png in the first folder")
    args = parser.parse_args(argv)
    from gtrxl.viz import plot_curve

    figure = plot_curve(args.run_dirs, args.key)
    out = Path(args.out or Path(args.run_dirs[0], "curve.png"))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=150)
    except ValueError as error:
        raise UsageError(f"cannot write {out}: {error}") from None
    print(out)
    return 0


def tasks_command(argv: list[str]) -> int:
    from gtrxl.envs import suites

    parser = command_parser(
        "tasks", "List the built-in tasks with their env.kwargs, and the suites."
    )
    parser.add_argument("suite", nargs="?", choices=suites.SUITES, help="list all of its ids")
    if suite := parser.parse_args(argv).suite:
        print(*suites.ids(suite), sep="\n")
        return 0
    from gtrxl.tasks import TASKS

    for name, task in TASKS.items():
        parameters = ", ".join(f"{f.name}={f.default}" for f in dataclasses.fields(task))
        print(f"{name}  {parameters}".rstrip())
        print(f"    {(task.__doc__ or '').splitlines()[0]}")
    print("\nSuites. Any gymnasium id works too.")
    for name, (package, example, install) in suites.SUITES.items():
        print(f"{name}/{example}")
        installed = f"installed; `gtrxl tasks {name}` lists its ids"
        print(f"    {installed if find_spec(package) else f'needs: {install}'}")
    return 0


def command_parser(name: str, about: str, **options: Any) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(
        f"gtrxl {name}", description=about, formatter_class=layout, allow_abbrev=False, **options
    )


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="DIR")
    parser.add_argument(
        "--allow-import", action="store_true", help="import a package.module:Name in its config"
    )


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    hosts = parser.add_argument_group("several hosts (run the same command on each)")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--num-processes", type=int, metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I")


def _join_hosts(args: argparse.Namespace) -> None:
    given = (args.coordinator, args.num_processes, args.process_id)
    if given == (None, None, None):
        return
    if None in given:
        raise UsageError("--coordinator, --num-processes and --process-id go together")
    import jax

    # JAX would listen on every interface.
    bind = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or args.coordinator
    jax.distributed.initialize(
        *given, cluster_detection_method="deactivate", coordinator_bind_address=bind
    )
