"""Command-line flags, generated from `Config`."""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any, get_args, get_origin

from gtrxl.config.files import KWARGS, flatten, parse_value
from gtrxl.config.schema import Config
from gtrxl.config.section import choices, fields, setting_of
from gtrxl.errors import UsageError

FIELDS = fields(Config)
LISTS = {key for key, field in FIELDS.items() if get_origin(field.annotation) is tuple}
SWITCHES = {key for key, f in FIELDS.items() if bool in (f.annotation, *get_args(f.annotation))}
POSITIONS: dict[str, Any] = dict.fromkeys(["true", "yes", "on", "1"], True) | {"auto": "auto"}
POSITIONS |= dict.fromkeys(["false", "no", "off", "0"], False)
IMPORTED = re.compile(r"[\w.]+:[\w.]+")
USUAL_ITEM = re.compile(r"(?i:tensorboard|wandb|mlflow)|[a-z_\d./]+|(encoder|core)[./].*")


def describe() -> str:
    """The help for every setting."""
    lines = ["settings (they override the file; a switch is --x.name or --x.no-name):"]
    for key, field in FIELDS.items():
        options = "{" + ",".join(choices(field)) + "}" if choices(field) else ""
        flag = f"--{key.replace('_', '-')} {options}"
        default = json.dumps(field.default).strip('"')
        lines += [f"  {flag}".rstrip(), f"        {field.description} (default: {default})"]
    return "\n".join(lines)


def split(parser: argparse.ArgumentParser, argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The words that are `parser`'s, and the settings that the other flags give."""
    words = [part for w in argv for part in (w.split("=", 1) if w.startswith("--") else [w])]
    own, settings = [], {}
    while words:
        word = words.pop(0)
        if not word.startswith("--") or word in parser._option_string_actions:
            own.append(word)
            continue
        (key,) = flatten({word[2:]: ""})
        count = next((i for i, w in enumerate(words) if w.startswith("--")), len(words))
        key, value, used = _setting(key, words[:count])
        settings[key], words = value, words[used:]
    return own, settings


def take_id(settings: dict[str, Any], required: bool) -> str | None:
    """Take back an environment's id that ended a list, as in `--freeze encoder CartPole-v1`.

    A word that could also be an item, such as module:Name, is the id only if one is `required`.
    """
    lists = {
        key: items
        for key, items in settings.items()
        if key in LISTS and isinstance(items, list) and items and isinstance(items[-1], str)
    }
    found = [items for key, items in lists.items() if not _can_be_item(key, items[-1])]
    if required and not found:
        found = [x for x in lists.values() if x[1:] and not USUAL_ITEM.fullmatch(x[-1])]
    return found[-1].pop() if found else None


def _can_be_item(key: str, word: str) -> bool:
    if key == "freeze":
        from gtrxl.envs.suites import SUITES

        in_suite = word.partition("/")[0] in {"gtrxl", "ALE", *SUITES}
        return not in_suite and bool(re.fullmatch(r"[\w./]+", word))
    return key == "loggers" and bool(USUAL_ITEM.fullmatch(word) or IMPORTED.fullmatch(word))


def _setting(key: str, words: list[str]) -> tuple[str, Any, int]:
    """The key and the value that a flag gives, and how many of the following words it takes."""
    section, dot, name = key.rpartition(".")
    negated = section + dot + name.removeprefix("no_")
    if negated != key and negated in SWITCHES:
        return negated, False, 0
    field = FIELDS.get(setting_of(key)) if not KWARGS.search(key) else None
    values = [parse_value(word) for word in words]
    numbers = next((i for i, v in enumerate(values) if not isinstance(v, int | float)), len(values))
    if key in SWITCHES:
        given = bool(words) and words[0].lower() in POSITIONS
        return key, POSITIONS[words[0].lower()] if given else True, given
    if key in LISTS and not (values and isinstance(values[0], list)):
        items = values[:numbers]
        if key == "encoder.conv_filters":
            items = [items[i : i + 3] for i in range(0, numbers, 3)]
        return key, items + words[numbers:], len(words)
    if not values:
        if field or KWARGS.search(key):
            raise UsageError(f"{key} needs a value")
        return key, True, 0  # unknown, which the config will explain
    if numbers > 1:  # a schedule's start and end
        return key, values[:numbers], numbers
    return key, words[0] if field and field.annotation in (str, str | None) else values[0], 1
