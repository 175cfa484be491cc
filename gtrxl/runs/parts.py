"""The user's own parts of a run: those passed as arguments, and those that its config names."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium

from gtrxl.config.names import import_name
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.runs.fingerprint import is_library
from gtrxl.training.aux_losses import by_key


class Parts(NamedTuple):
    """The arguments of `train` that take the place of settings."""

    env: Any = None
    network: Any = None
    optimizer: Any = None
    algorithm: Any = None
    aux: Mapping[str, Any] | None = None
    init_from: Any = None
    episodes: Any = None

    def passed(self) -> dict[str, Any]:
        """By name, with each auxiliary loss as aux.NAME."""
        named = self._asdict() | {"aux": None, "init_from": None} | by_key(self.aux)
        return {name: part for name, part in named.items() if part is not None}

    def with_imports(self, config: Config) -> dict[str, Any]:
        """Those passed in code, and by its key each that the config names, but the loggers."""
        found = self._replace(episodes=None).passed()  # those have a hash of their own
        if isinstance(self.env, str):
            config = config.updated({"env.id": found.pop("env")})
        for key, name in (config.env_ids() | config.imports()).items():
            is_replaced = key in found or key.rpartition(".")[0] in found
            if name and not (is_replaced or key.startswith("loggers")):
                with suppress(UsageError):  # if the run needs it, the trainer will say why not
                    found[key] = (import_name(name) if ":" in name else None) or _registered(name)
        return {key: part for key, part in found.items() if part is not None}


def _registered(name: str) -> Any:
    """What makes the environment of this id, if the user registered their own with gymnasium."""
    if (spec := gymnasium.registry.get(name.rpartition(":")[2])) is None:
        return None
    maker = import_name(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    is_own = maker and not is_library(getattr(maker, "func", maker).__module__ or "")
    return (maker, spec.kwargs, spec.max_episode_steps) if is_own else None
