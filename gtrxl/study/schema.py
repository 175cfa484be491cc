"""The kinds of value in a study file, and how a mistake in one is named."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from gtrxl.config.files import flatten
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError

MAX_TRIALS = 10_000
TOO_MANY = f"the study has more than the limit of {MAX_TRIALS:,} trials: split it, or thin it"
RANGES = "{ uniform = [low, high] }, { log_uniform = [low, high] } or { choice = [a, ...] }"

T = TypeVar("T")
adapter: Any = cache(TypeAdapter)


def validated(kind: type[T], value: Any, context: Any = None) -> T:
    try:
        return adapter(kind).validate_python(value, context=context)
    except ValidationError as error:
        raise UsageError("\n".join(map(_explain, error.errors()[:20]))) from None


def _explain(problem: Mapping[str, Any]) -> str:
    if isinstance(cause := problem.get("ctx", {}).get("error"), UsageError):
        return str(cause)
    key = ".".join(str(part) for part in problem["loc"] if part not in ("ranges", "[key]"))
    if problem["type"] == "missing":
        return f"{key} is not set"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    message = message.replace("valid dictionary", "table").replace("valid boolean", "true or false")
    return f"{key or 'the study'} is {problem['input']!r:.200}: {message}"


def _listed(values: Any) -> Any:
    values = values.tolist() if hasattr(values, "tolist") else values  # from NumPy
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise ValueError("expected a list of one value or more")
    if values[MAX_TRIALS:]:
        raise UsageError(TOO_MANY)
    return values


def _seeds(values: list[Any]) -> list[int]:
    seeds = [Config.from_dict({"seed": seed}).seed for seed in values]
    [(seed, times)] = Counter(seeds).most_common(1)
    if times > 1:
        raise ValueError(f"it lists {seed} twice, which would count one run as two")
    return seeds


def _name(name: Any) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= 80):
        raise ValueError(
            "expected a name of up to 80 printable characters, "
            "in quotes if they could be read as a number, true or false"
        )
    return name


def _not_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number")
    return value


def dotted(table: Any) -> dict[str, Any]:
    if not isinstance(table, Mapping | None):
        raise ValueError("expected a table")
    return flatten(table or {})


Settings = dict[str, Any]  # by dotted key
Name = Annotated[str, BeforeValidator(_name)]
Values = Annotated[list[Any], BeforeValidator(_listed)]
Seeds = Annotated[Values, AfterValidator(_seeds)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_switch)]
Size = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(_not_switch)]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Range(Model):
    kind: Literal["uniform", "log_uniform", "choice"]
    values: Values  # the two ends, or the choices

    @classmethod
    def parse(cls, kind: str, values: Any) -> Self:
        if kind != "choice":
            values = low, high = adapter(tuple[FiniteFloat, FiniteFloat]).validate_python(values)
            if low >= high or (kind == "log_uniform" and low <= 0):
                raise ValueError
        return cls.model_validate({"kind": kind, "values": values})

    def at(self, quantile: float) -> Any:
        if self.kind == "choice":
            return self.values[int(quantile * len(self.values))]
        low, high = self.values
        if self.kind == "uniform":
            value = low + quantile * (high - low)
        else:
            value = low * (high / low) ** quantile
        return min(max(float(f"{value:.6g}"), low), high)  # short, and alike on every platform


class Ranges(Model):
    """A table in which every key but the fields of the model is a setting with a range."""

    ranges: dict[str, Range]

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, table: Any) -> dict[str, Any]:
        options, ranges = [name for name in cls.model_fields if name != "ranges"], {}
        for key, values in (entries := dotted(table)).items():
            setting, _, kind = key.rpartition(".")
            if not setting and key not in options:
                raise ValueError(f"it has no {key!r}, only {', '.join([*options, 'ranges'])}")
            try:
                if setting:
                    ranges[setting] = Range.parse(kind, values)
            except ValueError:
                raise UsageError(
                    f"{key} is {values!r:.200}: expected a setting with {RANGES}. "
                    "The ends are numbers, lowest first, and positive for log_uniform"
                ) from None
        return {key: entries[key] for key in options if key in entries} | {"ranges": ranges}


class RandomSearch(Ranges):
    samples: Size
    seed: Count = 0

    @model_validator(mode="after")
    def _has_range(self) -> Self:
        if not self.ranges:
            raise UsageError('random has no range, such as "ppo.gamma" = { uniform = [0.9, 1] }')
        return self

    def draw(self, sample: int) -> Settings:
        """Each key has a stream of its own, so adding samples or keys changes no earlier draw."""
        return {
            key: range_.at(random.Random(f"{self.seed}/{key}/{sample}").random())
            for key, range_ in self.ranges.items()
        }
