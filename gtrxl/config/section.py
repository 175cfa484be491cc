"""What the config's sections share: their types of value, read as they were meant."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    field_validator,
)
from pydantic.fields import FieldInfo

from gtrxl.built_in import PARTS
from gtrxl.config.files import KWARGS, MIX
from gtrxl.config.mistakes import MAX_MISTAKES, unknown_key
from gtrxl.config.names import name_of
from gtrxl.errors import UsageError

Count = Annotated[int, Field(ge=0)]
Size = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Kwargs = dict[str, JsonValue]


def _expected(what: str) -> WrapValidator:
    """One message for a union of types, where pydantic would give one for each."""

    def check(value: Any, validate: Callable[[Any], Any]) -> Any:
        try:
            return validate(value.strip().lower() if isinstance(value, str) else value)
        except ValidationError:
            raise ValueError(f"expected {what}") from None

    return WrapValidator(check)


SizeOrAuto = Annotated[Size | Literal["auto"], _expected("a whole number above 0, or auto")]
SwitchOrAuto = Annotated[bool | Literal["auto"], _expected("true, false or auto")]
Until = Annotated[Positive, Field(le=1)]
_OR_SCHEDULE = "or [start, end], or [start, end, until] with a share of the run"
ScheduledWeight = Annotated[
    Weight | tuple[Weight, Weight] | tuple[Weight, Weight, Until],
    _expected(f"a number of 0 or more, {_OR_SCHEDULE}"),
]
ScheduledPositive = Annotated[
    Positive | tuple[Positive, Positive] | tuple[Positive, Positive, Until],
    _expected(f"a number above 0, {_OR_SCHEDULE}"),
]


def part(key: str, stacks: bool = False) -> BeforeValidator:
    """Checks the name of a part: one that is built in for `key`, or package.module:Name.

    With `stacks` there may be several, in a list or joined by +.
    """
    choices = (*PARTS[key], "package.module:Name")

    def one(value: Any, mistake: str = "") -> str:
        if isinstance(value, str) and ":" in value:
            return value.strip()
        if (name := str(value).strip().lower()) not in PARTS[key]:
            raise ValueError(f"{mistake}expected {', '.join(choices)}")
        return name

    def several(value: Any) -> str:
        text = "+".join(map(str, value)) if isinstance(value, list) else str(value)
        if "+" not in text:
            return one(text)
        return "+".join(one(name, f"{name.strip()!r} is unknown, ") for name in text.split("+"))

    return BeforeValidator(several if stacks else one, Literal[choices])


def choices(field: FieldInfo) -> tuple[str, ...]:
    """What a setting may be, if it is one of a few."""
    kinds = [field.annotation, *(getattr(m, "json_schema_input_type", 0) for m in field.metadata)]
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        """Read GRU as gru, null as the choice "none", "none" as null and "1e6" as a number.

        One name stands for a list of one.
        """
        annotation = cls.model_fields[str(info.field_name)].annotation
        if get_origin(annotation) is Literal:
            return str(value).strip().lower() if isinstance(value, str | None) else value
        optional = type(None) in get_args(annotation)
        if optional and isinstance(value, str) and value.strip().lower() in ("none", "null"):
            return None
        if get_origin(annotation) is tuple and isinstance(value, str):
            return [value]
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("expected a value other than true or false")
        if isinstance(value, str) and annotation not in (bool, str, str | None):
            with suppress(ValueError):
                return float(value)
        return value


def fields(model: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    """Every setting, by dotted key. NAME stands for a name that the user chooses."""
    found: dict[str, FieldInfo] = {}
    for name, field in model.model_fields.items():
        if isinstance(field.default, Section):
            found |= fields(type(field.default), f"{prefix}{name}.")
        elif name in ("aux", "mix"):
            found |= fields(get_args(field.annotation)[1], f"{prefix}{name}.NAME.")
        else:
            found[prefix + name] = field
    return found


def setting_of(key: str) -> str:
    """The key in `fields` that a dotted key belongs to."""
    key = re.sub(rf"^(aux(?=\.\w)|{MIX})\.[^.]+", r"\1.NAME", key)
    return key[: found.end() - 1] if (found := KWARGS.search(key)) else key


def nest(model: type[BaseModel], dotted: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Dotted keys as the tables that `model` takes, and a line for each key that is wrong."""
    known, nested, mistakes = list(fields(model)), dict[str, Any](), list[str]()
    for key, value in dotted.items():
        try:
            _insert(nested, key, value, known)
        except UsageError as error:
            mistakes.append(str(error))
        if len(mistakes) == MAX_MISTAKES:
            break
    return nested, mistakes


def _insert(table: dict[str, Any], key: str, value: Any, known: list[str]) -> None:
    setting, path = setting_of(key), key.split(".")
    if setting == "aux.NAME" and not isinstance(value, Mapping):
        if str(value).lower() in ("false", "off", "no"):
            table.setdefault("aux", {})
            return
        raise UsageError(f"{key} is {value!r}: set {key}.weight to turn it on, or false for off")
    inside = [name for name in known if name.startswith(f"{setting}.")]  # if it is a section
    is_table = inside or (key.endswith("kwargs") and key.count(".") == setting.count("."))
    is_empty = is_table and (value is None or (isinstance(value, Mapping) and not value))
    if inside and not is_empty:
        raise UsageError(f"{key} is a section, not a setting. It holds {', '.join(inside)}")
    if not inside and setting not in known:
        raise UsageError(unknown_key(key, known))
    for section in path if is_empty else path[:-1]:
        table = table.setdefault(section, {})
        if not isinstance(table, dict):
            raise UsageError(f"{'.'.join(path[:-1])} is {table!r}: expected a table")
    if not is_empty:
        table[path[-1]] = _plain(key, value)


def _plain(key: str, value: Any) -> Any:
    """A copy in JSON's types: lists for tuples, numbers for NumPy's, and names for classes."""
    if isinstance(value, Mapping):
        return {name: _plain(key, entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(key, entry) for entry in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if callable(value) and not KWARGS.search(key):
        return name_of(key, value)
    return value.tolist() if hasattr(value, "tolist") else value
