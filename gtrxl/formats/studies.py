"""Study folders of version 1, as today's."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from gtrxl.formats.runs import first_defaults, upgraded_config

VERSION = 2

Draws = list[dict[str, int | float]]


def implied_defaults(out: Path) -> dict[str, Any] | None:
    """Version 1 stored no defaults. If it wrote this folder, those that it had."""
    for path in chain([out / "sweep.json", out / "search/draws.json"], out.glob("**/trial.json")):
        with suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads(path.read_bytes())["format"] == 1:
                return first_defaults() | {"version": 1, "prune": True}
    return None


def pinned_settings(version: int, config: dict[str, Any]) -> dict[str, Any]:
    """What must be given outright for `config` to mean what it did in a study of this version."""
    if version > 1:
        return {}
    return upgraded_config(_known(config, first_defaults()["settings"]) | {"tensorboard": False})


def _known(table: Any, model: Any) -> Any:
    """Without the keys that `model` lacks. A table that is empty there takes any key."""
    if not (isinstance(model, dict) and model):
        return table
    return {key: _known(table[key], model[key]) for key in model if key in table}


def replaced_whole(version: int, lower: dict[str, Any], upper: dict[str, Any]) -> set[str]:
    """The dotted keys below that go: in version 1, a table among `kwargs` replaced another."""

    def argument(key: str) -> str | None:
        return found[0] if (found := re.match(r".*?[._]kwargs\.[^.]+", key)) else None

    above = set(map(argument, upper)) - {None} if version == 1 else set()
    return {key for key in lower if argument(key) in above}


def counted_with(version: int) -> dict[str, Any]:
    """What `match_params` laid over a config to count its parameters."""
    return {"env.episodes_per_task": 1} if version == 1 else {}


def upgraded_record(version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 filed each search's draws under a hash of every setting of its time."""
    if version == 1 and "searches" in fields:
        return {"searches": {}, "unclaimed": list(dict(fields["searches"]).values())}
    return fields


def claim_draws(unclaimed: list[Draws], has_run: Callable[[dict[str, Any]], bool]) -> Draws:
    """Take out the draws of one search, which are those whose runs are its own."""
    best, most = [], 0
    for draws in unclaimed:
        if (found := sum(map(has_run, draws))) > most:
            best, most = draws, found
        if found == len(draws) == most:
            break
    if most:
        unclaimed.remove(best)
    return best
