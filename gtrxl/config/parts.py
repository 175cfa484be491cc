"""One rule for making a part, be it built in or the user's."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from gtrxl.config.schema import Config
from gtrxl.errors import UsageError


def make_part(
    kind: Any,
    where: str,
    config: Config,
    keys: Iterable[str] = (),
    kwargs: Mapping[str, Any] | None = None,
    **context: Any,
) -> Any:
    """Call `kind` with `kwargs`, and with those of `keys` and `context` that it takes.

    A value in `context` stands in for the setting of that name. `where` is the key of `kwargs`.
    """
    if not callable(kind):
        raise UsageError(f"expected a class or a function to give {where} to, but got {kind!r:.80}")
    label, takes = getattr(kind, "__name__", repr(kind)), inspect.signature(kind).parameters
    given = getattr(kind, "keywords", {}) | dict(kwargs or {})  # a partial keeps its own
    arguments, defaults = {name: context[name] for name in context if name in takes}, Config()
    for key in keys:
        name, value, default = key.rpartition(".")[2], *map(attrgetter(key), (config, defaults))
        if name in takes:
            arguments.setdefault(name, value)
            own = inspect.getattr_static(kind, name, takes[name].default)  # even if not annotated
            ours = getattr(kind, "__module__", "").startswith("gtrxl.")
            if value == default and name not in given and not ours and _differs(own, value):
                warnings.warn(
                    f"{label} has a default {name} of {own!r}, but gets {key}, which is "
                    f"{value!r}. To choose, set {key} or {where}.{name}.",
                    stacklevel=2,
                )
        elif value != default and key in config.given and name not in context:
            warnings.warn(f"{key} is set, but {label} does not read it", stacklevel=2)
    try:
        return kind(**arguments | given)
    except (TypeError, ValueError) as error:
        about = f" with {where} {kwargs}" if kwargs else ""
        raise UsageError(f"cannot make {label}{about}: {error}") from error


def _differs(default: Any, value: Any) -> bool:
    name = getattr(default, "__name__", default)  # jnp.float32 is "float32"
    return default is not inspect.Parameter.empty and name != value
