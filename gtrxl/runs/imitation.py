"""Learn from recorded episodes."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium

from gtrxl.config.schema import Config
from gtrxl.envs.dataset import open_dataset, recorded_settings, spec_of
from gtrxl.envs.factory import open_as
from gtrxl.errors import UsageError
from gtrxl.runs.parts import Parts
from gtrxl.runs.run import Run
from gtrxl.runs.start import starting
from gtrxl.storage.files import PathLike

WATCHERS = {"loggers": (), "callback": None, "progress": True}


def imitate(
    config: Config | Mapping[str, Any], episodes: Any, run_dir: PathLike | None = None, **parts: Any
) -> Run:
    """Train a policy to take the recorded actions. `total_timesteps` counts recorded steps.

    Args:
        episodes: a Minari dataset or its id; or a list of dicts of "observations" and "actions",
            and "rewards" if the network reads them. A final observation may follow. A list has no
            spaces, so it needs `env.id` or `env=`.
        parts: `env`, `network`, `optimizer`, `aux`, `init_from`, `loggers`, `callback` and
            `progress`, as for `train`.
    """
    config = config if isinstance(config, Config) else Config.from_dict(config)
    watchers = {name: parts.pop(name, default) for name, default in WATCHERS.items()}
    name, episodes = (episodes if isinstance(episodes, str) else None), open_dataset(episodes)
    config = config.updated({"algorithm": "imitation", "imitation.dataset": name})
    settings = {f"env.{key}": x for key, x in recorded_settings(episodes).items()}
    task: dict[str, Any] = {
        key: settings.pop(key) for key in ("env.id", "env.kwargs") if key in settings
    }
    config = config.updated({key: x for key, x in settings.items() if key not in config.given})
    if not (config.env.name or parts.get("env")) and hasattr(episodes, "storage"):
        config = _with_its_env(config, episodes, task)
    own = Parts(episodes=None if name else episodes, **parts)
    with starting(config, run_dir, own, **watchers) as loop:
        return loop.run()


def _with_its_env(config: Config, dataset: Any, task: dict[str, Any]) -> Config:
    """With the environment that a Minari dataset names, if that is here and has the same spaces.

    A dataset may come from someone else, so a `package.module:Name` in it is not imported.
    """
    if not task and (theirs := dataset.env_spec):
        usual = getattr(gymnasium.registry.get(theirs.id), "kwargs", {})
        kwargs = {k: x for k, x in theirs.kwargs.items() if usual.get(k) != x}
        task = {"env.id": theirs.id, "env.kwargs": kwargs}
    with suppress(UsageError):
        ours = {key: x for key, x in config.flat().items() if key in config.given and x}
        named = config.updated(task).updated(ours)
        if named.env.id and ":" not in named.env.id:
            factory = open_as(named.env, named.env.id, named.env.kwargs)
            factory.close()
            factory.spec.require_spaces(spec_of(dataset, named.env))
            return named
    return config
