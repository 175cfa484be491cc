"""Recorded episodes, in a Minari dataset or in plain arrays, read one at a time."""

import hashlib
from collections.abc import Mapping, Sequence
from operator import itemgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gtrxl.envs import spaces
from gtrxl.envs.spec import Spec, raise_faults, space_faults
from gtrxl.errors import UsageError, require_minari

if TYPE_CHECKING:
    from gtrxl.config.environment import EnvConfig

ENV_SETTINGS = "gtrxl_env"  # in the metadata of a dataset that we recorded: keys of `env`
Columns = dict[str, Any]  # each [T, ...], under the names of a trajectory


def open_dataset(episodes: Any) -> Any:
    """From a Minari id, the dataset in the local store. Nothing is downloaded."""
    if isinstance(episodes, str):
        try:
            episodes = require_minari().load_dataset(episodes)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot open the Minari dataset {episodes}: {error}") from error
    is_listed = hasattr(episodes, "__len__") and hasattr(episodes, "__getitem__")
    if isinstance(episodes, Mapping) or not is_listed or not len(episodes):
        raise UsageError(
            "episodes must be a Minari dataset, its id, or a list of one or more dicts of "
            f'"observations" and "actions", but got {episodes!r:.80}'
        )
    return episodes


def recorded_settings(episodes: Any) -> dict[str, Any]:
    metadata = episodes.storage.metadata if hasattr(episodes, "storage") else {}
    return dict(metadata.get(ENV_SETTINGS, {}))


def spec_of(episodes: Any, options: "EnvConfig") -> Spec:
    """Of a Minari dataset, as a run with these options reads it."""
    seen = spaces.as_read(episodes.observation_space, options.num_symbols, options.text_features)
    row = SimpleNamespace(observation_space=seen, action_space=episodes.action_space)
    info = jax.tree.map(itemgetter(0), episodes[0].infos or {})
    return Spec.of(row, info, options.action_mask_key, privileged=options.privileged)


class Dataset:
    """Every episode is checked against `spec` here, so none fails later. None is kept in memory."""

    def __init__(self, episodes: Sequence[Any], spec: Spec, needs_rewards: bool):
        self.episodes, self.spec, self.needs_rewards = episodes, spec, needs_rewards
        contents = hashlib.sha256()
        for i in range(len(episodes)):
            try:
                leaves = jax.tree.leaves(self[i])
            except (ValueError, LookupError, OSError, TypeError) as error:
                cause = error if isinstance(error, UsageError) else f"it cannot be read: {error!r}"
                raise UsageError(f"episode {i} of the dataset: {cause}") from error
            for x in leaves:
                contents.update(x.tobytes())
        self.digest = contents.hexdigest()[:12]

    def __len__(self) -> int:
        return len(self.episodes)

    def __getitem__(self, i: int) -> Columns:
        spec, episode = self.spec, self.episodes[i]
        given = episode if isinstance(episode, Mapping) else vars(episode)
        for key in ("observations", "actions", *["rewards"] * self.needs_rewards):
            if given.get(key) is None:
                why = ", which the network or a loss reads" if key == "rewards" else ""
                raise UsageError(f"it has no {key!r}{why}")
        action, steps = _stacked(spec.action_space, given["actions"], "actions")
        whole, seen = _stacked(spec.whole_observation_space, given["observations"], "observations")
        if seen not in (steps, steps + 1):
            raise UsageError(f"it has {seen} observations for {steps} actions")
        infos = given.get("infos") or {}
        if missing := spec.privileged_info.keys() - infos.keys():
            raise UsageError(f"its infos lack the privileged key {min(missing)!r}")
        from_info = {k: _stacked(x, infos[k], repr(k))[0] for k, x in spec.privileged_info.items()}
        now, after = (
            jax.tree.map(lambda x, at=at: _at(x, at), spec.split(whole, from_info))
            for at in (np.arange(steps), np.arange(steps) + 1)
        )
        reward, mask = _rewards(given.get("rewards"), steps), self._mask(now[0], infos, steps)
        raise_faults(space_faults(spec.action_space, action, "an action"))
        raise_faults(spec.faults(now[0], reward, mask, now[1]))
        raise_faults(spec.faults(after[0], privileged=after[1]))
        sample, is_last = spec.from_env(action), np.arange(steps) == steps - 1
        if mask is not None:
            places = sample[0] + np.cumsum([0, *spec.choices[:-1]])
            if not (allowed := np.take_along_axis(mask, places, axis=1).all(axis=1)).all():
                raise UsageError(f"its mask forbids the action of step {allowed.argmin()}")
        return {
            "obs": now[0],
            "privileged": now[1],
            "mask": mask,
            "episode_start": np.arange(steps) == 0,
            "last_reward": np.append(np.float32(0), reward[:-1]),
            "sample": sample,
            "reward": reward,
            "next_obs": after[0],
            "next_privileged": after[1],
            "terminated": is_last,
            "truncated": np.zeros(steps, bool),
            "idle": np.zeros(steps, bool),
        }

    def _mask(self, obs: Any, infos: Mapping[str, Any], steps: int) -> Any:
        """Where the dataset has no masks, everything is allowed."""
        if not self.spec.mask_in:
            return None
        mask = (obs if self.spec.mask_in == "obs" else infos).get(str(self.spec.mask_key))
        mask = np.asarray(mask) if isinstance(mask, list) else mask
        return self.spec.flat_mask(jax.tree.map(lambda x: x[:steps], mask), (steps,))


def _stacked(space: Any, values: Any, name: str) -> tuple[Any, int]:
    """Arrays [T, ...] that fit `space`, and T. `values` may also be a list of the steps."""
    if isinstance(values, list) and values and spaces.children(space):
        return spaces.conform_rows(space, values), len(values)
    if not (batch := spaces.batch_shape(space, values)) or not batch[0]:
        shapes = jax.tree.map(np.shape, values, is_leaf=lambda x: isinstance(x, list))
        raise UsageError(f"its {name} have the shape {shapes}, expected one or more of {space}")
    return spaces.conform(space, values, batch, path=f"the array of its {name}"), batch[0]


def _at(x: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The last entry stands in for a final one that is not there."""
    if len(x) < len(steps):
        raise UsageError(f"its infos have {len(x)} entries for {len(steps)} actions")
    return x.take(steps, axis=0, mode="clip")


def _rewards(given: Any, steps: int) -> np.ndarray:
    reward = np.zeros(steps) if given is None else spaces.as_array(given, np)
    if reward is None or reward.size != steps:
        raise UsageError(f"its rewards are {given!r:.80}, expected {steps} numbers")
    return reward.astype(np.float32).ravel()
