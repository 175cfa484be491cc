"""Action masks in any of their forms, as one flag for each option of each choice."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.spaces import MultiBinary

from gtrxl.envs import spaces
from gtrxl.errors import UsageError

DEFAULT_KEY = "action_mask"
METHOD = "action_masks"  # sb3-contrib's name, of a method or a key


def candidates(key: str | None) -> tuple[str, ...]:
    """The keys under which a mask is looked for."""
    return () if key is None else (key, METHOD) if key == DEFAULT_KEY else (key,)


def with_method(env: Env[Any, Any], info: Mapping[str, Any]) -> Mapping[str, Any]:
    """`info` with the mask that the environment's method gives now, if it has that method."""
    if METHOD in info or not env.has_wrapper_attr(METHOD):
        return info
    method = env.get_wrapper_attr(METHOD)
    return {**info, METHOD: method() if callable(method) else method}


def flatten(space: Space[Any], mask: Any, batch: tuple[int, ...], xp: Any) -> Any:
    """A mask, flat or nested as `space` is, as [*batch, options]. None allows everything."""
    sizes, nested = spaces.choices(space), spaces.children(space)
    if mask is None or not sizes:
        return xp.ones((*batch, sum(sizes)), bool)
    mask = _as_nested(mask, batch)
    if nested and isinstance(mask, Mapping):
        if unknown := mask.keys() - {key for key, _ in nested}:
            raise UsageError(f"the action mask has {unknown}, which {space} lacks")
        return xp.concatenate([flatten(s, mask.get(key), batch, xp) for key, s in nested], -1)
    if nested and isinstance(mask, tuple) and len(mask) == len(nested):
        parts = zip(nested, mask, strict=True)
        return xp.concatenate([flatten(s, part, batch, xp) for (_, s), part in parts], -1)
    pieces = _pieces(mask, batch, xp)
    flags = xp.concatenate(pieces, -1)
    if isinstance(space, MultiBinary) and flags.shape[-1] == len(sizes) and flags.dtype != bool:
        return _from_forced(flags, xp)
    if xp is np and not ((flags == 0) | (flags == 1)).all():
        raise UsageError("an action mask must hold 1 where allowed and 0 elsewhere")
    if flags.shape != (*batch, sum(sizes)):
        raise UsageError(
            f"the action mask has shape {flags.shape}, expected {(*batch, sum(sizes))}: "
            f"one flag for each option of {space}"
        )
    if len(pieces) == len(sizes) and (got := tuple(x.shape[-1] for x in pieces)) != sizes:
        raise UsageError(f"the action mask's parts have {got} flags, expected {sizes}")
    return flags > 0


def _as_nested(mask: Any, batch: tuple[int, ...]) -> Any:
    """One row's list of arrays means the same as a tuple of them. In a batch, a list is of rows."""
    listed = isinstance(mask, list) or (isinstance(mask, np.ndarray) and mask.dtype == object)
    nests = listed and not batch and any(getattr(x, "ndim", not np.isscalar(x)) for x in mask)
    return tuple(mask) if nests else mask


def _pieces(mask: Any, batch: tuple[int, ...], xp: Any) -> list[Any]:
    """The arrays in tuples of any depth, each as [*batch, flags]."""
    if isinstance(mask := _as_nested(mask, batch), tuple) and mask:
        return [piece for part in mask for piece in _pieces(part, batch, xp)]
    if (array := spaces.as_array(mask, xp)) is None or array.shape[: len(batch)] != batch:
        rows = f" for {batch[0]} rows" if batch else ""
        raise UsageError(f"the action mask holds {mask!r:.80}, expected an array of flags{rows}")
    return [array.reshape(*batch, math.prod(array.shape[len(batch) :]))]


def _from_forced(forced: Any, xp: Any) -> Any:
    """Gymnasium's mask of a MultiBinary: 0 and 1 force that value, and 2 leaves it free."""
    if xp is np and not np.isin(forced, (0, 1, 2)).all():
        raise UsageError("an action mask with one number for each binary choice holds 0, 1 or 2")
    return xp.stack([forced != 1, forced != 0], -1).reshape(*forced.shape[:-1], -1)
