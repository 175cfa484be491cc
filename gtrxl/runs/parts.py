"""The user's own parts of a run: those passed as arguments, and those that its config names."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium

from gtrxl.config.names import import_name
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.training.aux_losses import by_key


class Parts(NamedTuple):
    """The arguments of `train` that take the place of settings."""

    env: Any = None
    network: Any = None
    optimizer: Any = None
    algorithm: Any = None
    aux: Mapping[str, Any] | None = None

    def passed(self) -> dict[str, Any]:
        """By name, with each auxiliary loss as aux.NAME."""
        named = self._asdict() | {"aux": None} | by_key(self.aux)
        return {name: part for name, part in named.items() if part is not None}

    def with_imports(self, config: Config) -> dict[str, Any]:
        """Those passed in code, and by its key each `package.module:Name` but the loggers."""
        found = self.passed()
        if isinstance(self.env, str):
            config = config.updated({"env.id": found.pop("env")})
        for key, name in config.imports().items():
            is_replaced = key in found or key.rpartition(".")[0] in found
            if not (is_replaced or key.startswith("loggers")):
                with suppress(UsageError):  # if the run needs it, the trainer will say why not
                    found[key] = import_name(name) or _registered(name)
        return found


def _registered(name: str) -> Any:
    """What makes the gymnasium environment `package.module:Id-v0`, once its module is imported."""
    if (spec := gymnasium.registry.get(name.partition(":")[2])) is None:
        return None
    maker = import_name(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    return maker, spec.kwargs, spec.max_episode_steps
