"""The errors that a caller may want to tell apart."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar


class UsageError(ValueError):
    """A mistake in a config, a file, an argument or an environment. The message says which."""


class DivergedError(FloatingPointError):
    """An update was not finite. The state before it is the run's last checkpoint."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run, which was saved. `run` holds it as far as it got.

    Where nothing caught the exception, as in a notebook, `Interrupted.last_run` is that run.
    """

    run: Any = None
    last_run: ClassVar[Any] = None


def require_packages(what: str, *packages: str) -> None:
    """Refuse `what` unless these optional packages are installed. None is imported."""
    if missing := [name for name in packages if not find_spec(name.replace("-", "_"))]:
        raise UsageError(f"{what} needs a package: pip install {' '.join(missing)}")


def require_minari() -> Any:
    if not all(map(find_spec, ("minari", "h5py"))):
        raise UsageError("a Minari dataset needs a package: pip install 'minari[hdf5,create]'")
    return import_module("minari")
