"""`gtrxl skills`."""

from typing import Any

from gtrxl.cli import flags
from gtrxl.cli.runs import command_parser
from gtrxl.cli.studies import AGAIN, add_sweep_flags, sweep_options
from gtrxl.config.files import flatten, merge, read_file
from gtrxl.study import card


def skills_command(argv: list[str]) -> int:
    parser = command_parser(
        "skills",
        f"Score architectures on six skills of memory, each at three sizes.\n{AGAIN}",
        epilog="The settings are those of `gtrxl train`, without the pointer and the counts.\n"
        "Beside a study, they hold for each variant that does not set them itself.\n\n"
        + flags.describe(),
    )
    add = parser.add_argument
    add("study", nargs="?", metavar="STUDY", help="a file with the variants to compare")
    add("--out", required=True, metavar="DIR", help="for the runs, skills.csv and skills.png")
    add("--config", metavar="FILE", help="settings in TOML, YAML or JSON")
    add("--skills", nargs="+", metavar="NAME", help=f"of {', '.join(card.SKILLS)}; by default all")
    add("--sizes", nargs="+", metavar="SIZE", help=f"of {', '.join(card.SIZES)}; by default all")
    add("--seeds", nargs="+", type=int, metavar="N", help="by default the study's, or 0")
    add("--preset", metavar="NAME", help="settings to start from")
    add("--quiet", action="store_true", help="show no progress")
    add_sweep_flags(parser)
    words, settings = flags.split(parser, argv)
    args = parser.parse_args(words)
    settings = merge(
        flatten(read_file(args.config)) if args.config else {},
        flatten(settings) | ({"preset": args.preset} if args.preset else {}),
    )
    chosen = {"skills": args.skills, "sizes": args.sizes, "seeds": args.seeds}
    options: dict[str, Any] = sweep_options(args) | chosen | {"progress": not args.quiet}
    made = card.skills(args.study or {}, args.out, settings=settings, **options)
    for row in made.results.failed:
        print(f"failed: {row['run']}: {row['error']}")
    print(f"{made!r}\n\nWrote skills.csv, skills.md and skills.png in {args.out}")
    return 1 if made.results.failed else 0
