"""Read config files as people save them, and spell their keys one way."""

import json
import re
import tomllib
from collections.abc import Hashable, Iterator, Mapping
from itertools import accumulate
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from gtrxl.config.names import name_of
from gtrxl.errors import UsageError
from gtrxl.formats.runs import upgraded_config

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 100_000  # counted with YAML's aliases expanded
MAX_CHARACTERS = 2**24  # likewise, with each value under its whole dotted key
KWARGS = re.compile(r"[._-]kwargs\.")  # what follows it in a key is someone else's name
MIX = r"(?:eval\.)?env\.mix"  # what follows it is the user's name for a task
OPEN_TABLE = re.compile(rf".*[._]kwargs|aux(\.\w+)?|{MIX}(\.[^.]+)?")  # tables that `{}` clears


def read_file(path: str | PathLike[str], max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    """The table in a TOML, YAML or JSON file."""
    path = Path(path).expanduser()
    parse: dict[str, Any] = {".toml": _toml, ".yaml": _yaml, ".yml": _yaml, ".json": _json}
    try:
        if path.suffix.lower() not in parse:
            raise UsageError("the name must end in .toml, .yaml, .yml or .json")
        with path.open("rb") as file:
            raw = file.read(max_bytes + 1)
        if len(raw) > max_bytes:
            raise UsageError(f"it is larger than the limit of {max_bytes // 1024} KiB")
        table = parse[path.suffix.lower()](_decode(raw))
        check_extent(table)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise UsageError(f"cannot read {path}: {_TOO_DEEP}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    if not isinstance(table, dict | None):
        raise UsageError(f"{path} must hold a table of settings, not a {type(table).__name__}")
    return upgraded_config(table or {})


def parse_value(text: str) -> Any:
    """A value typed on a command line: a number, a boolean, a list, a table or else text."""
    if text in ("None", "null"):
        return None
    try:
        value = _yaml(text)
    except yaml.YAMLError:
        return text
    # Outside brackets and quotes, YAML's marks are text: "go to: red" is no table.
    return value if isinstance(value, int | float) or text.startswith(tuple("[{'\"")) else text


def flatten(table: Mapping[str, Any]) -> dict[str, Any]:
    """Nested or dotted keys as dotted keys, in lower case and with underscores for hyphens.

    Names under `kwargs` and `mix` are someone else's, so they stay as they are.
    """
    if not isinstance(table, Mapping):
        raise UsageError(
            f"expected a dict of settings, but got {table!r:.80}. Config.from_file reads a file"
        )
    check_extent(table)
    return _unique(_walk(table, ""))


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys with `changes` laid over them.

    The `kwargs` of a part go if `changes` empties them, or names another part.
    """
    cleared = {key for key in changes if OPEN_TABLE.fullmatch(key) or KWARGS.search(key)}
    for key, value in changes.items():
        if not (kwargs := _kwargs_of(key)):
            continue
        default = key.split(".")[1] if key.startswith("aux.") else None  # aux.NAME.kind is NAME
        before, after = _spelled(base.get(key) or default), _spelled(value or default)
        if before not in (None, after):
            cleared.add(kwargs)
            if key == "env.id" and not base.get("eval.env.id"):  # they are changes to env.kwargs
                cleared.add("eval.env.kwargs")
    tables = {table for key in changes for table in _path_to(key)}  # no plain value may stay there
    kept = {
        key: value
        for key, value in base.items()
        if cleared.isdisjoint(_path_to(key)) and (key not in tables or isinstance(value, Mapping))
    }
    return kept | dict(changes)


def overlay(base: Any, changes: Any) -> Any:
    """Nested arguments, laid over others as `merge` lays them: key by key, and `{}` clears."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping) and changes):
        return changes
    return {**base, **{key: overlay(base.get(key), value) for key, value in changes.items()}}


def _path_to(key: str) -> Iterator[str]:
    """a, a.b and a.b.c, for a.b.c."""
    return accumulate(key.split("."), "{}.{}".format)


def _kwargs_of(key: str) -> str | None:
    """Where the arguments are of the part that `key` names, if it names one."""
    section, _, name = key.rpartition(".")
    if name in ("id", "kind") and not KWARGS.search(key):
        return f"{section}.kwargs"
    return "algorithm_kwargs" if key == "algorithm" else None


def _spelled(name: Any) -> str | None:
    if name is None:
        return None
    return (name_of("a part", name) if callable(name) else str(name)).strip().lower()


def _walk(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = f"{prefix}{name}".strip()
        in_kwargs = KWARGS.search(key)
        ours = in_kwargs.end() if in_kwargs else len(key)
        task = re.match(rf"(?i){MIX}\.([^.]+)", key)
        start, end = task.span(1) if task else (ours, ours)
        key = _as_ours(key[:start]) + key[start:end] + _as_ours(key[end:ours]) + key[ours:]
        if isinstance(value, str) and (key == "eval.env" or (task and end == len(key))):
            key += ".id"
        if isinstance(value, Mapping) and _becomes_dotted(key, value):
            yield from _walk(value, f"{key}.")
        else:
            yield key, value


def _as_ours(key: str) -> str:
    return key.lower().replace("-", "_")


def _becomes_dotted(key: str, table: Mapping[Any, Any]) -> bool:
    """A table stays one value if it clears another, or if dots could not spell its names."""
    if KWARGS.search(key):
        is_word = (isinstance(name, str) and re.fullmatch(r"[^.\s]+", name) for name in table)
        return bool(table) and all(is_word)
    return bool(table) or not OPEN_TABLE.fullmatch(key)


_TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_MANY = f"it holds more than the limit of {MAX_VALUES:,} values"


def check_extent(value: Any) -> None:
    """Refuse what is too deep or too large to be a config. A dot in a key is a level."""
    waiting, values, characters = [(value, 0, 0)], 0, 0
    while waiting:
        item, depth, key_length = waiting.pop()
        if depth > MAX_DEPTH:
            raise UsageError(_TOO_DEEP)
        characters += key_length + (len(item) if isinstance(item, str | bytes) else 0)
        if characters > MAX_CHARACTERS:
            raise UsageError(f"it stands for more than the limit of {MAX_CHARACTERS:,} characters")
        if not isinstance(item, Mapping | list | tuple):
            continue
        if (values := values + len(item)) > MAX_VALUES:
            raise UsageError(_TOO_MANY)
        for key, inner in item.items() if isinstance(item, Mapping) else enumerate(item):
            name = str(key)
            waiting.append((inner, depth + 1 + name.count("."), key_length + len(name)))


def _unique(pairs: Any) -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    for key, value in pairs:
        if key in table:
            raise UsageError(f"{key} is set twice")
        table[key] = value
    return table


def _decode(raw: bytes) -> str:
    try:
        text = raw.decode(json.detect_encoding(raw))  # knows byte-order marks and UTF-16
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def _toml(text: str) -> Any:
    name = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
    if re.search(rf"(?:\.[ \t]*+(?:{name})[ \t]*+){{64}}", text):  # tomllib is quadratic in it
        raise UsageError(_TOO_DEEP)
    return tomllib.loads(text)


def _json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=_unique)


class _Loader(yaml.SafeLoader):
    """Reads words and numbers as YAML 1.2 does, and refuses a key that is set twice."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if not getattr(node, "checked", False):
            _unique((k.value, v) for k, v in node.value if isinstance(k.value, Hashable))
            node.checked = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:
            raise UsageError(_TOO_MANY)

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level > MAX_DEPTH:  # the scanner is quadratic in the depth
            raise UsageError(_TOO_DEEP)
        super().fetch_flow_collection_start(token)


_SCALARS = {  # YAML 1.1 would read no as false, 010 as 8, 1:30 as 90, and 3e-4 as text
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?\d+(_\d+)*|0x[0-9a-fA-F]+",
    "float": r"[-+]?((\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
    "merge": r"<<",
}
_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor(
    "tag:yaml.org,2002:int", lambda _, node: int(node.value, 16 if "x" in node.value else 10)
)


def _yaml(text: str) -> Any:
    return yaml.load(text, _Loader)
