"""Where the metrics go, besides the run folder."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from gtrxl.config.parts import find_part, make_part
from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.metrics import Row


@runtime_checkable
class Logger(Protocol):
    """Its class may take `run_dir`, and `global_step`, from which a resumed run goes on."""

    def open(self, config: Config) -> None: ...
    def log(self, row: Row) -> None: ...
    def close(self) -> None: ...


class Loggers:
    """The config's and the `given` ones, as one. A failure is a notice, and never ends the run."""

    def __init__(
        self, config: Config, given: Sequence[Any], run_dir: Path | None, global_step: int
    ):
        self._loggers, self._failed = list[Logger](), set[int]()
        for part in (*dict.fromkeys(config.loggers), *given):
            part = find_part("loggers", part) if isinstance(part, str) else part
            if callable(part) and (isinstance(part, type) or not isinstance(part, Logger)):
                part = make_part(part, "loggers", config, run_dir=run_dir, global_step=global_step)
            if not isinstance(part, Logger):
                raise UsageError(
                    f"the logger {part!r:.80} needs open(config), log(row) and close()"
                )
            self._loggers.append(part)

    def open(self, config: Config) -> None:
        self._loggers = [each for each in self._loggers if self._call(each, "open", config)]

    def log(self, row: Row) -> None:
        for logger in self._loggers:
            self._call(logger, "log", dict(row))

    def close(self) -> None:
        for logger in self._loggers:
            self._call(logger, "close")

    def _call(self, logger: Logger, method: str, *args: Any) -> bool:
        try:
            getattr(logger, method)(*args)
        except Exception as error:
            if id(logger) not in self._failed:
                self._failed.add(id(logger))
                name = type(logger).__name__
                warnings.warn(
                    f"{name}.{method} failed, and the run goes on: {error!r}", stacklevel=2
                )
            return False
        return True
