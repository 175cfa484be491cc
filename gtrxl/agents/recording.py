"""Write an agent's episodes as a Minari dataset."""

import json
import shutil
import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import gymnasium
import jax
import numpy as np

from gtrxl.agents.agent import Agent, require_agent
from gtrxl.agents.opening import open_factory
from gtrxl.agents.player import MAX_STEPS, Player
from gtrxl.agents.rollout import Columns
from gtrxl.envs import Spec, spaces
from gtrxl.envs.dataset import ENV_SETTINGS
from gtrxl.envs.factory import EnvLike
from gtrxl.errors import UsageError, require_minari

READING = {"action_mask_key", "num_symbols", "text_features", "episodes_per_task"}
COLUMNS = (
    "obs",
    "next_obs",
    "privileged",
    "next_privileged",
    "mask",
    "action",
    "reward",
    "terminated",
)


def record(
    agent: Agent,
    env: EnvLike,
    dataset_id: str,
    num_episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    max_steps: int = MAX_STEPS,
) -> Any:
    """Play as `evaluate` does, into a new dataset in Minari's local store, and return that.

    Images are stored without loss. If it fails, it leaves no dataset.
    """
    require_agent("record", agent)
    minari = require_minari()
    try:
        minari.dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UsageError(f"the dataset's id is {dataset_id!r}, expected one like NAME-v0") from None
    if (folder := minari.storage.get_dataset_path(dataset_id)).exists():
        raise UsageError(f"the dataset {dataset_id} exists, in {folder}: choose another version")
    factory, kwargs, _ = open_factory(agent, env, env_kwargs)
    spec, space = factory.spec, spaces.without_text(factory.spec.whole_observation_space)
    try:
        with closing(Player(factory, num_episodes, agent.config.rollout.num_envs, False)) as player:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # of no author
                dataset = minari.create_dataset_from_buffers(
                    dataset_id,
                    [],
                    observation_space=space,
                    action_space=spec.action_space,
                    jpeg_encoding=False,
                )
            played = player.episodes(agent, COLUMNS, seed, deterministic, max_steps)
            for steps in islice(played, num_episodes):
                dataset.update_dataset_from_buffer(
                    [minari.data_collector.EpisodeBuffer(**_fields(spec, space, steps))]
                )
        dataset.storage.update_metadata(_about(agent, spec, env, kwargs))
        return minari.load_dataset(dataset_id)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _fields(spec: Spec, space: Any, steps: Columns) -> dict[str, Any]:
    """Of a Minari episode, which has one more observation and info than it has actions."""

    def with_final(name: str) -> Any:
        return jax.tree.map(
            lambda x, y: np.concatenate([x, y[-1:]]), steps[name], steps[f"next_{name}"]
        )

    obs, hidden = with_final("obs"), with_final("privileged") or {}
    obs = obs | {key: hidden[key] for key in spec.privileged_obs} if spec.privileged_obs else obs
    infos = {key: hidden[key] for key in spec.privileged_info}
    if spec.mask_in == "info":
        infos[str(spec.mask_key)] = np.pad(steps["mask"], [(0, 1), (0, 0)], constant_values=True)
    is_last = np.arange(len(steps["reward"])) == len(steps["reward"]) - 1
    return {
        "observations": spaces.build(space, lambda leaf, x: x.astype(leaf.dtype), obs),
        "actions": spec.on_host(steps["action"]),
        "rewards": steps["reward"],
        "terminations": is_last & steps["terminated"],
        "truncations": is_last & ~steps["terminated"],
        "infos": infos,
    }


def _about(agent: Agent, spec: Spec, env: EnvLike, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """How we read its environment; and where JSON can say so, which one that is."""
    ours = agent.config.env.model_dump(mode="json", include=READING)
    ours["privileged"] = list(spec.privileged_space)
    about: dict[str, Any] = {ENV_SETTINGS: ours}
    with suppress(TypeError, ValueError):
        if isinstance(env, str):
            ours |= json.loads(json.dumps({"id": env, "kwargs": dict(kwargs)}))
            if known := gymnasium.registry.get(env):  # for Minari's `recover_environment`
                about["env_spec"] = replace(known, kwargs=known.kwargs | dict(kwargs)).to_json()
    return about
