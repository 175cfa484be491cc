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
SWITCH_WORDS = ("true", "false", "yes", "no", "on", "off", "1", "0", "auto")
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
    lists = {key: x for key, x in settings.items() if key in LISTS and isinstance(x, list) and x}
    found = [items for key, items in lists.items() if not _can_be_item(key, items[-1])]
    if required and not found:
        ends_in_word = (x for x in lists.values() if len(x) > 1 and isinstance(x[-1], str))
        found = [items for items in ends_in_word if not USUAL_ITEM.fullmatch(items[-1])]
    return found[-1].pop() if found else None


def _can_be_item(key: str, word: Any) -> bool:
    if not isinstance(word, str):
        return True
    if key in ("freeze", "env.privileged", "env.curriculum.values"):
        from gtrxl.envs.suites import SUITES

        in_suite = word.partition("/")[0] in {"gtrxl", "ALE", *SUITES}
        return not in_suite and bool(re.fullmatch(r"[\w./]+", word))
    is_imported = re.fullmatch(r"[\w.]+:[\w.]+", word)
    return key == "loggers" and bool(is_imported or USUAL_ITEM.fullmatch(word))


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
        return (key, words[0], 1) if words and words[0].lower() in SWITCH_WORDS else (key, True, 0)
    if key in LISTS and not (values and isinstance(values[0], list)):
        numbers = 0 if key == "env.privileged" else numbers
        items = values[:numbers]
        if key == "encoder.conv_filters":
            items = [items[i : i + 3] for i in range(0, numbers, 3)]
        return key, items + words[numbers:], len(words)
    if not values:
        if field or KWARGS.search(key):
            raise UsageError(f"{key} needs a value")
        return key, True, 0  # unknown, which the config will explain
    if numbers > 1:  # a schedule
        return key, values[:numbers], numbers
    return key, words[0] if field and field.annotation in (str, str | None) else values[0], 1
