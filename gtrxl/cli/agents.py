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
    parser.add_argument("--json", action="store_true", help="print every episode, as JSON")
    parser.add_argument("--video", metavar="FILE", help="the first episode, as .gif or .mp4")
    args, agent, env_kwargs = _parse_playing(parser, argv)
    tasks = {env: env for env in args.env} or agent.config.env.mix or {_own_env(agent): {}}
    if args.video and len(tasks) > 1:
        raise UsageError("a video is of one task: name it with --env and --env.kwargs.NAME")
    how = args.num_episodes, args.seed, args.deterministic
    with _trusting(args, agent):
        results = gtrxl.evaluate_each(agent, tasks, *how, env_kwargs=env_kwargs, video=args.video)
    if args.json:
        episodes = {
            name: {"returns": x.returns.tolist(), "lengths": x.lengths.tolist()}
            for name, x in results.items()
        }
        print(json.dumps(episodes if len(episodes) > 1 else episodes.popitem()[1]))
    else:
        print(*(f"{name}: {result}" for name, result in results.items()), sep="\n")
    return 0


def record_command(argv: list[str]) -> int:
    parser = _parser(
        "record", "Write a run's agent's episodes as a Minari dataset.", epilog=SETTINGS
    )
    parser.add_argument("--dataset", required=True, metavar="NAME-v0", help="the new one's id")
    args, agent, env_kwargs = _parse_playing(parser, argv)
    if len(args.env) > 1 or (agent.config.env.mix and not args.env):
        raise UsageError("a dataset is of one task: name it with --env and --env.kwargs.NAME")
    env, how = args.env[0] if args.env else _own_env(agent), (args.seed, args.deterministic)
    with _trusting(args, agent):
        made = gtrxl.record(
            agent, env, args.dataset, args.num_episodes, *how, env_kwargs=env_kwargs
        )
    print(f"{args.dataset}: {len(made):,} episodes, {made.total_steps:,} steps")
    return 0


def _parse_playing(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[Any, Any, Any]:
    """The arguments, the agent, and the changes to its environment's arguments."""
    parser.add_argument(
        "--env", action="append", default=[], metavar="ID", help="by default what it was trained on"
    )
    parser.add_argument("--num-episodes", type=int, default=100, metavar="N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--deterministic",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="take the likeliest action (the default), or sample",
    )
    words, settings = flags.split(parser, argv)
    for key in settings:
        if key != MEMORY_LENGTH and not f"{key}.".startswith("env.kwargs."):
            raise UsageError(
                f"{key} cannot be set here: the settings of an evaluation are env.kwargs.NAME and "
                f"{MEMORY_LENGTH}. --help lists its flags"
            )
    args = parser.parse_args(words)
    wanted, agent = Config.from_dict(settings), _load(args)
    if MEMORY_LENGTH in settings:
        agent = agent.with_memory_length(wanted.core.memory_length)
    return args, agent, wanted.env.kwargs if settings.keys() - {MEMORY_LENGTH} else None


def _own_env(agent: "gtrxl.Agent") -> str:
    if "env" in agent._own_parts or not agent.config.env.id:
        raise UsageError("this run was trained with its own env=; name one with --env")
    return agent.config.env.id


def _trusting(args: argparse.Namespace, agent: "gtrxl.Agent") -> Any:
    return forbidding({} if args.env or args.allow_import else agent.config.imports())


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
