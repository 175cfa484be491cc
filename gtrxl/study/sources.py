"""What a trial depends on besides its config: the user's own code, and the weights of init_from."""

import ast
import hashlib
import os
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.storage.folder import CONFIG
from gtrxl.storage.source import read_source
from gtrxl.study import store
from gtrxl.study.identity import BOOKKEEPING
from gtrxl.study.spec import Trial


class Sources:
    """Keeps trials from before a change to one of them apart from trials after it."""

    def __init__(self, accept_changes: bool) -> None:
        self._accept = accept_changes
        self._hashes: dict[str, str | None] = {}
        self._stale: dict[str, set[Path]] = {}  # the runs that began with another hash

    def track(self, trials: Collection[Trial], todo: Collection[Trial], out: Path) -> None:
        """Record the hashes that the trials lack, and refuse to train beside stale ones."""
        known = set(self._stale)
        for trial in trials:
            now, folder = self._current(trial.config), store.run_dir(out, trial.name)
            recorded = store.read_hashes(folder)
            then = recorded if (folder / CONFIG).exists() and not self._accept else {}
            if now | then != recorded:
                store.write_record(folder / store.CODE, store.Code(now | then))
            for name in (name for name in now if then.get(name, now[name]) != now[name]):
                self._stale.setdefault(name, set()).add(folder)
        needed = {name for trial in todo for name in self._current(trial.config)}
        for name, runs in self._stale.items():
            change = f"{name} has changed since {len(runs)} trial(s) began, such as {min(runs)}"
            if name in needed:
                raise UsageError(
                    f"{change}, so new trials would not match them. To train them all again, "
                    "choose another folder or delete theirs. If the change does not matter, pass "
                    "accept_changes=True (--accept-changes)"
                )
            if name not in known:
                warnings.warn(f"{change}. Their results are from before that", stacklevel=4)

    def _current(self, config: Config) -> dict[str, str]:
        names = [name for key, name in config.imports().items() if not key.startswith(BOOKKEEPING)]
        for name in set(names) - self._hashes.keys():
            self._hashes[name] = source_hash(name)
        if config.init_from is not None:
            names.append(name := _weights_name(config))
            if name not in self._hashes:
                self._hashes[name] = _weights_hash(config)
        return {name: found for name in names if (found := self._hashes[name])}


def require_same_weights(folder: Path, config: Config) -> None:
    """As a trial starts, since its source may have trained on while the trial waited."""
    recorded = store.read_hashes(folder).get(name := _weights_name(config))
    if recorded and recorded != _weights_hash(config):
        raise UsageError(f"{name} has changed since the study began")


def _weights_name(config: Config) -> str:
    return f"checkpoint {config.init_checkpoint} of init_from {config.init_from}"


def _weights_hash(config: Config) -> str | None:
    try:
        arrays = read_source(config)[1].arrays
    except UsageError:  # finished trials do not need it, and checking the others names it
        return None
    weights = [x.tobytes() for name, x in arrays.items() if name.startswith("learner/variables/")]
    return hashlib.sha256(b"".join(sorted(weights))).hexdigest()[:12]  # whatever they are named


def source_hash(name: str) -> str | None:
    """Of the module in `package.module:Name`, and of the user's modules that it imports.

    Nothing is run, and comments and layout do not count. None if it has no source of the user's.
    """
    module = name.partition(":")[0]
    top = module.partition(".")[0]
    if top == "gtrxl" or not (spec := _find(top, [*sys.path, os.getcwd()])):
        return None
    root = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent
    installed = root.name in ("site-packages", "dist-packages")  # its neighbours are not the user's
    texts: dict[str, str] = {}
    waiting = [module]
    while waiting:
        module = waiting.pop()
        first = module.partition(".")[0]
        if module in texts or (first != top and (installed or first == "gtrxl")):
            continue
        base = root.joinpath(*module.split("."))
        for path in (base / "__init__.py", base.parent / f"{base.name}.py"):
            if module and path.is_file():
                package = module if path.parent == base else module.rpartition(".")[0]
                try:
                    tree = ast.parse(path.read_bytes())
                    waiting += _imported(tree, package)
                except (OSError, SyntaxError, ValueError):  # importing it will say why
                    return None
                texts[module] = ast.unparse(tree)
                break
    return hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()[:12] if texts else None


def _find(top: str, path: list[str]) -> ModuleSpec | None:
    """On the path, or else through a hook, as for a package installed with `pip install -e`."""
    hooks = (hook.find_spec(top, None) for hook in sys.meta_path)
    return PathFinder.find_spec(top, path) or next(filter(None, hooks), None)


def _imported(tree: ast.AST, package: str) -> Iterator[str]:
    """Every name that may be a module which this one imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that leads nowhere
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))
