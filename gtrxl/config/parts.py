"""One rule for finding and making a part, be it built in or the user's."""

import inspect
import warnings
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import Any

from gtrxl.built_in import PARTS, built_in
from gtrxl.config.names import import_name
from gtrxl.config.schema import Config
from gtrxl.config.section import setting_of
from gtrxl.errors import UsageError


def find_part(key: str, name: str) -> Any:
    """What the setting `key` names: a built-in part, or a `package.module:Name`."""
    if name in (known := PARTS[setting_of(key)]):
        return built_in(setting_of(key), name)
    if ":" not in name:
        raise UsageError(
            f"{name} is not built in: set {key} to {', '.join(known)} or package.module:Name"
        )
    if (found := import_name(name)) is None:
        raise UsageError(f"{key} is {name}, but that module has no such name")
    return found


def replaced_by(config: Config, passed: Iterable[str]) -> Config:
    """The config without the parts in whose place an argument, such as "optimizer", was passed."""
    settings, defaults = config.flat(), Config().flat()
    keys = (name if name in PARTS else f"{name}.kind" for name in passed)
    named = [key for key in keys if settings.get(key) != defaults.get(key)]
    for key in config.given.intersection(named):
        argument = key.partition(".")[0]
        warnings.warn(f"{argument}= takes the place of {key}, {settings[key]}", stacklevel=3)
    return config.updated({key: defaults.get(key) for key in named}) if named else config


def make_part(
    part: Any,
    where: str,
    config: Config,
    keys: Collection[str] = (),
    kwargs: Mapping[str, Any] = {},
    **context: Any,
) -> Any:
    """Call `part` with `kwargs`, and with those of the settings `keys` and `context` that it takes.

    A value in `context` stands in for the setting of that name. `where` is the key of `kwargs`.
    """
    if not callable(part):
        raise UsageError(f"expected a class or a function to give {where} to, but got {part!r:.80}")
    label, takes = getattr(part, "__name__", repr(part)), inspect.signature(part).parameters
    is_users = not getattr(part, "__module__", "").startswith("gtrxl.")
    chosen = getattr(part, "keywords", {}) | dict(kwargs)  # a partial keeps its own
    arguments, defaults = {name: context[name] for name in context if name in takes}, Config()
    typed = () if config.given.issuperset(keys) else config.given  # a stored config has them all
    for key in keys:
        name, value = key.rpartition(".")[2], attrgetter(key)(config)
        is_default = value == attrgetter(key)(defaults)
        if name in takes:
            arguments.setdefault(name, value)
            own = inspect.getattr_static(part, name, takes[name].default)  # even if not annotated
            if is_users and is_default and name not in chosen and _differs(own, value):
                warnings.warn(
                    f"{label} has a default {name} of {own!r}, but gets {key}, which is "
                    f"{value!r}. To choose, set {key} or {where}.{name}.",
                    stacklevel=2,
                )
        elif key in typed and not is_default and name not in context:
            warnings.warn(f"{key} is set, but {label} does not read it", stacklevel=2)
    try:
        return part(**arguments | chosen)
    except (TypeError, ValueError) as error:
        about = f" with {where} {kwargs}" if kwargs else ""
        raise UsageError(f"cannot make {label}{about}: {error}") from error


def _differs(default: Any, value: Any) -> bool:
    name = getattr(default, "__name__", default)  # jnp.float32 is "float32"
    return default is not inspect.Parameter.empty and name != value
