"""The commands that use a run's agent."""

import argparse
import json
from pathlib import Path
from typing import Any

import gtrxl
from gtrxl.cli import flags
from gtrxl.cli.runs import add_run_flags, command_parser
from gtrxl.config.names import forbidding
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError

MEMORY_LENGTH = "core.memory_length"
SETTINGS = """settings:
  --env.kwargs.NAME VALUE   an argument of the environment, laid over the run's own
  --core.memory-length N    another window, with the same weights"""


def evaluate_command(argv: list[str]) -> int:
    parser = _parser("evaluate", "Play episodes with a run's agent.", epilog=SETTINGS)
    parser.add_argument("--env", metavar="ID", help="by default the one it was trained on")
    parser.add_argument("--num-episodes", type=int, default=100, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take the likeliest action (the default), or sample",
    )
    parser.add_argument("--json", action="store_true", help="print every episode, as JSON")
    parser.add_argument("--video", metavar="FILE", help="the first episode, as .gif or .mp4")
    words, settings = flags.split(parser, argv)
    for key in settings:
        if key != MEMORY_LENGTH and not f"{key}.".startswith("env.kwargs."):
            raise UsageError(
                f"{key} cannot be set here: the settings of an evaluation are env.kwargs.NAME and "
                f"{MEMORY_LENGTH}. --help lists its flags"
            )
    args = parser.parse_args(words)
    wanted, agent = Config.from_dict(settings), _load(args)
    env = args.env or ("env" not in agent._own_parts and agent.config.env.id)
    if not env:
        raise UsageError("this run was trained with its own env=; name one with --env")
    with forbidding({} if args.env or args.allow_import else agent.config.imports()):
        result = gtrxl.evaluate(
            agent,
            env,
            args.num_episodes,
            args.seed,
            args.deterministic,
            env_kwargs=wanted.env.kwargs if settings.keys() - {MEMORY_LENGTH} else None,
            memory_length=wanted.core.memory_length if MEMORY_LENGTH in settings else None,
            video=args.video,
        )
    episodes = {"returns": result.returns.tolist(), "lengths": result.lengths.tolist()}
    print(json.dumps(episodes) if args.json else f"{env}: {result}")
    return 0


def export_command(argv: list[str]) -> int:
    parser = _parser("export", "Write a run's agent as one step in ONNX, with explicit state.")
    parser.add_argument("--out", metavar="FILE", help="by default policy.onnx in the run folder")
    args = parser.parse_args(argv)
    out = Path(args.run_dir, "policy.onnx") if args.out is None else args.out
    print(gtrxl.export(_load(args), out))
    return 0


def _parser(name: str, about: str, **options: Any) -> argparse.ArgumentParser:
    parser = command_parser(name, about, **options)
    add_run_flags(parser)
    parser.add_argument(
        "--checkpoint",
        default="last",
        metavar="WHICH",
        help="last (the default), best, or an update's number",
    )
    return parser


def _load(args: argparse.Namespace) -> "gtrxl.Agent":
    run = gtrxl.load(args.run_dir, checkpoint=args.checkpoint, allow_import=args.allow_import)
    return run.agent
