"""Privileged state: keys of a Dict observation or of `info` that the actor never gets."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict

from gtrxl.envs import spaces
from gtrxl.errors import UsageError


def space_of(value: Any) -> Any:
    """A space for a value of `info`: numbers, or a dict of them. None for anything else."""
    if isinstance(value, Mapping):
        parts = {key: space_of(x) for key, x in value.items()}
        return Dict(parts) if parts and all(x is not None for x in parts.values()) else None
    if isinstance(value, list | tuple) and value:
        first = space_of(value[0])
        return Box(-np.inf, np.inf, (len(value), *first.shape)) if isinstance(first, Box) else None
    array = value if hasattr(value, "dtype") else spaces.as_array(value, np)
    is_numeric = getattr(getattr(array, "dtype", None), "kind", "O") in "biuf"
    return Box(-np.inf, np.inf, array.shape) if is_numeric and array.size else None


def hide(observation: Any, info: Mapping[str, Any], keys: Collection[str]) -> tuple[Any, Any]:
    """The actor's observation space, and as JSON the spaces of those `keys` that are there."""
    own = dict(observation.spaces) if isinstance(observation, Dict) else {}
    in_obs = {key: own.pop(key) for key in sorted(own.keys() & set(keys))}
    in_info = {
        key: space_of(info[key]) for key in sorted(keys) if key in info and key not in in_obs
    }
    if in_obs and spaces.is_text(observation := Dict(list(own.items()))):
        raise UsageError("env.privileged names all of the observation, so the actor would see none")
    for key, space in (in_obs | in_info).items():
        if space is None or spaces.is_text(space):
            raise UsageError(f"env.privileged has {key!r}, which does not hold numbers")
    described = {
        place: {key: spaces.to_json(spaces.without_text(x), repr(key)) for key, x in parts.items()}
        for place, parts in (("obs", in_obs), ("info", in_info))
    }
    return observation, {"privileged": described} if in_obs or in_info else {}
