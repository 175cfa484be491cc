"""`gtrxl sweep`, `gtrxl tune` and `gtrxl report`."""

import argparse
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gtrxl.storage.metrics import RETURN
from gtrxl.study import Results, Trial, jobs, report, store, sweep, tune
from gtrxl.study.defaults import Defaults
from gtrxl.study.files import Source
from gtrxl.study.scheduling import distinct
from gtrxl.study.spec import Planner, plan
from gtrxl.study.tuning import plan_searches

AGAIN = "Run it again to skip what is finished and resume the rest."


def sweep_command(argv: list[str]) -> int:
    args = _parse("sweep", "Run the trials of a study, such as an ablation.", argv)
    if args.dry_run:
        study = plan(args.study, _defaults(args))
        _check(study.trials)
        print(f"{study._table().text()}\n\n{study!r}")
        return 0
    results = sweep(args.study, args.out, **sweep_options(args))
    return _conclude(results, args)


def tune_command(argv: list[str]) -> int:
    about = "Tune each variant's hyperparameters, and sweep the winners on fresh seeds."
    args = _parse("tune", about, argv)
    if args.dry_run:
        searches = plan_searches(Planner(Source.of(args.study, _defaults(args))))
        _check([t for search in searches for t in (*search.probes, *search.combinations())])
        for search in searches:
            print(f"{search.name}: {search.budget} samples of {', '.join(search.ranges)}")
        return 0
    tuning = tune(args.study, args.out, **sweep_options(args))
    failed = [row for row in tuning.samples if row["status"] == "failed"]
    for row in failed:
        print(f"failed: sample {row['sample']} of {row['variant']}: {row['error']}")
    print(f"The winners, with their scores on the tuning seeds:\n{tuning._winners().text()}\n")
    return max(_conclude(tuning, args), int(bool(failed)))


def report_command(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="gtrxl report", description="Write tables, figures and report.html."
    )
    add = parser.add_argument
    add("dir", metavar="DIR", help="a sweep's folder, a run folder or a folder of runs")
    add("more", nargs="*", default=[], metavar="DIR", help="more runs")
    add(
        "--baseline", metavar="NAME", help="variant or method to compare with; by default the first"
    )
    add("--threshold", type=float, metavar="VALUE", help="give the steps and seconds to reach it")
    add("--metric", default=RETURN, metavar="KEY", help="any logged one; by default the return")
    add("--score", choices=("final", "best"), default="final", help="which window to average")
    add("--window", type=int, metavar="STEPS", help="by default a tenth of the run")
    add("--minimize", action="store_true", help="lower is better")
    add("--out", metavar="DIR", help="by default the sweep's folder, or report/ beside the runs")
    options = vars(parser.parse_intermixed_args(argv))
    made = report([options.pop("dir"), *options.pop("more")], **options)
    print(f"{made!r}\n\nWrote {made.paths['report.html']}")
    return 0


def _parse(command: str, about: str, argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=f"gtrxl {command}", description=f"{about} {AGAIN}")
    parser.add_argument("study", metavar="STUDY", help="a TOML, YAML or JSON file")
    parser.add_argument("--out", metavar="DIR", help="the folder for the runs and results.csv")
    add_sweep_flags(parser, vmap=command == "sweep")
    parser.add_argument("--dry-run", action="store_true", help="check it, and list what would run")
    args = parser.parse_args(argv)
    if not (args.out or args.dry_run):
        parser.error("--out is required, unless with --dry-run")
    return args


def add_sweep_flags(parser: argparse.ArgumentParser, vmap: bool = True) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--workers", type=int, metavar="N", help="by default, as many as fit")
    where.add_argument("--scheduler", metavar="ADDRESS", help="of a Dask cluster to run on")
    if vmap:
        parser.add_argument(
            "--vmap-seeds",
            action=argparse.BooleanOptionalAction,
            help="train a config's seeds as one program; by default, on an accelerator",
        )
    parser.add_argument(
        "--accept-changes",
        action="store_true",
        help="let new trials join those from before a change to your code or to init_from",
    )


def sweep_options(args: argparse.Namespace) -> dict[str, Any]:
    keys = ("workers", "scheduler", "accept_changes", "vmap_seeds")
    return {key: value for key, value in vars(args).items() if key in keys}


def _defaults(args: argparse.Namespace) -> Defaults:
    return store.read_defaults(Path(args.out).expanduser()) if args.out else Defaults.today()


def _check(trials: Iterable[Trial]) -> None:
    if problem := jobs.check(distinct(trials)):
        raise problem


def _conclude(results: Results, args: argparse.Namespace) -> int:
    """Returns the exit status, which is 1 if a trial failed."""
    for row in results.failed:
        print(f"failed: {row['run']}: {row['error']}")
    print(f"{results!r}\nFor tables and figures: gtrxl report {shlex.quote(args.out)}")
    return 1 if results.failed else 0
