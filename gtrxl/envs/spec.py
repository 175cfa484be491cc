"""What an agent needs to know of an environment: its spaces, and where its action mask is."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from gtrxl.envs import masks, spaces
from gtrxl.envs.privileged import hide
from gtrxl.errors import UsageError


@dataclass(unsafe_hash=True)
class Spec:
    """Held as JSON text, so that it compares, hashes and saves as it is.

    A policy's action is flat: `choices` in the order of the action space, and `continuous`
    numbers. A mask is flat too: one flag for each option of each choice.
    """

    text: str

    def __post_init__(self) -> None:
        self.data: dict[str, Any] = json.loads(self.text)
        self.raw_observation_space = spaces.from_json(self.data["observation"])
        # As the network gets it: text is a Box, or with no features is left out.
        self.observation_space = spaces.without_text(self.raw_observation_space)
        # What the actor never gets, from the observation and from info.
        hidden = self.data.get("privileged", {})
        self.privileged_obs, self.privileged_info = (
            {key: spaces.from_json(part) for key, part in hidden.get(place, {}).items()}
            for place in ("obs", "info")
        )
        self.privileged_space = Dict(self.privileged_obs | self.privileged_info)
        self.whole_observation_space: Any = self.raw_observation_space  # as the environment has it
        if self.privileged_obs:
            seen = spaces.children(self.raw_observation_space) or []
            self.whole_observation_space = Dict([*seen, *self.privileged_obs.items()])
        self.action_space = spaces.from_json(self.data["action"])
        self.choices = spaces.choices(self.action_space)  # the number of options of each
        parts = spaces.leaves(self.action_space)
        self.continuous = sum(math.prod(x.shape) for _, x, _ in parts if isinstance(x, Box))
        self.mask_in: str | None = self.data["mask"]["in"] if self.choices else None  # obs or info
        self.mask_key: str | None = self.data["mask"]["key"]

    @classmethod
    def of(
        cls,
        env: Any,
        info: Mapping[str, Any],
        mask_key: str | None,
        symbols: int | None = None,
        text_features: int = 128,
        privileged: Collection[str] = (),
    ) -> Self:
        """From an environment and the `info` of its reset, with the `privileged` keys they have."""
        for name in ("observation_space", "action_space"):
            if not hasattr(env, name):
                raise UsageError(f"the environment has no {name}")
        observation = spaces.as_read(env.observation_space, symbols, text_features)
        action = env.action_space
        if symbols and observation == spaces.as_read(env.observation_space, None, text_features):
            raise UsageError("env.num_symbols is set, but no observation is a Box of integers")
        mask = _locate_mask(observation, info, mask_key)
        if mask["in"] and mask["key"] in privileged:
            raise UsageError(f"env.privileged has {mask['key']!r}, but the actor needs its mask")
        observation, hidden = hide(observation, info, privileged)
        data = {
            "observation": spaces.to_json(observation, "the observation space"),
            "action": spaces.to_json(action, "the action space"),
            "mask": mask,
        } | hidden
        if spaces.is_text(observation):
            raise UsageError(f"the observation holds no numbers; supported are {spaces.SUPPORTED}")
        if any(spaces.is_text(leaf) for _, leaf, _ in spaces.leaves(action)):
            raise UsageError(f"the action space holds Text; supported are {spaces.SUPPORTED}")
        return cls(json.dumps(data))

    def require(self, other: "Spec") -> None:
        """Refuse an environment that the agent would misread. Other differences do not matter."""
        self.require_spaces(other, "environment")
        # An agent that was trained without `action_masks` can obey them all the same.
        optional = self.mask_in is None and other.mask_key == masks.METHOD
        if self.mask_in != other.mask_in and not optional:
            raise UsageError(
                f"the agent's place for its action mask is {self.mask_in}, but the environment's "
                f"is {other.mask_in}"
            )

    def require_spaces(self, other: "Spec", owner: str = "dataset") -> None:
        def refuse(what: str, mine: Any, theirs: Any) -> None:
            raise UsageError(f"the agent's {what} space is {mine}, but the {owner}'s is {theirs}")

        if _as_seen(self.observation_space) != _as_seen(other.observation_space):
            refuse("observation", self.observation_space, other.observation_space)
        mine, theirs = (_as_seen(spec.action_space, bounds=True) for spec in (self, other))
        # A flat mask follows the order of a Dict's keys, so under masks that counts too.
        if mine != theirs or (other.mask_in and list(mine) != list(theirs)):
            refuse("action", self.action_space, other.action_space)

    @property
    def unlogged(self) -> set[str]:
        """The keys of `info` that are read, and not logged: masks and privileged arrays."""
        arrays = (key for key, space in self.privileged_info.items() if space.shape != ())
        return {*masks.candidates(self.mask_key), *arrays}

    def find_mask(self, obs: Any, info: Mapping[str, Any], xp: Any = np) -> Any:
        """The flat mask of one step, or None if the environment has no masks."""
        holder: Any = obs if self.mask_in == "obs" else info
        if self.mask_in and self.mask_key in holder:
            return self.flat_mask(holder[self.mask_key], (), xp)
        for key in masks.candidates(self.mask_key) if self.choices else ():
            if self.mask_in or key in info:  # it has gone missing, or turns up late
                raise UsageError(
                    f"info must have {key!r} after reset and after every step, or never"
                )
        return None

    def split(self, whole: Any, from_info: Mapping[str, Any]) -> tuple[Any, Any]:
        """What the actor gets of an observation, and the privileged state or None."""
        if not (hidden := self.privileged_obs):
            return whole, dict(from_info) or None
        seen = {key: x for key, x in whole.items() if key not in hidden}
        return seen, {key: whole[key] for key in hidden} | dict(from_info)

    def read_privileged(self, info: Mapping[str, Any], xp: Any = np) -> dict[str, Any]:
        """The privileged state in one step's `info`."""
        if missing := self.privileged_info.keys() - info.keys():
            raise UsageError(f"info must have the privileged key {min(missing)!r} after every step")
        return {
            key: spaces.conform(space, info[key], (), xp, f"info[{key!r}]")
            for key, space in self.privileged_info.items()
        }

    def flat_mask(self, mask: Any, batch: tuple[int, ...] = (), xp: Any = np) -> Any:
        """A mask, flat or nested as the action space is, as [*batch, sum(choices)]."""
        return masks.flatten(self.action_space, mask, batch, xp)

    def to_env(self, discrete: Any, continuous: Any, xp: Any) -> Any:
        """A flat action [B, ...] as the environment's. [-1, 1] spans a Box's bounds."""
        rest = {"discrete": discrete, "continuous": continuous}

        def shaped(leaf: spaces.Leaf) -> Any:
            kind = "continuous" if isinstance(leaf, Box) else "discrete"
            part, rest[kind] = xp.split(rest[kind], [math.prod(leaf.shape)], axis=1)
            part = part.reshape(len(part), *leaf.shape)
            if not isinstance(leaf, Box):
                return (part + spaces.options(leaf)[0][None]).astype(spaces.array_dtype(leaf))
            middle, radius = box_scale(leaf)
            low, high = (_float32(bound)[None] for bound in (leaf.low, leaf.high))
            part = xp.clip(middle[None] + radius[None] * part, low, high)
            part = part if np.issubdtype(leaf.dtype, np.floating) else xp.round(part)
            return part.astype(spaces.array_dtype(leaf))

        return spaces.build(self.action_space, shaped)

    def from_env(self, action: Any) -> tuple[np.ndarray, np.ndarray]:
        """The inverse of `to_env`."""
        parts = list(spaces.leaves(self.action_space, action))
        nothing = np.zeros((len(parts[0][2]), 0))
        discrete, continuous = [nothing], [nothing]
        for _, leaf, x in parts:
            if isinstance(leaf, Box):
                middle, radius = box_scale(leaf)
                continuous.append(((x - middle) / radius).reshape(len(x), -1))
            else:
                discrete.append((x - spaces.options(leaf)[0]).reshape(len(x), -1))
        return np.hstack(discrete).astype(np.int32), np.hstack(continuous).astype(np.float32)

    def on_host(self, action: Any) -> Any:
        """An action from `to_env` as NumPy arrays of the space's own types."""

        def typed(leaf: spaces.Leaf, x: Any) -> np.ndarray:
            if not isinstance(leaf, Box):
                return np.array(x, leaf.dtype)
            return np.asarray(spaces.saturated(x, np.dtype(leaf.dtype)).clip(leaf.low, leaf.high))

        return spaces.build(self.action_space, typed, action)

    def faults(
        self, obs: Any, reward: Any = None, mask: Any = None, privileged: Any = None
    ) -> dict[str, Any]:
        """What may be wrong with a batch, and whether it is. Takes NumPy's or JAX's arrays."""
        found = space_faults(self.observation_space, obs, "the observation")
        for key in (privileged or {}).keys() & self.privileged_space.keys():
            name = f"the privileged {key!r}"
            found |= space_faults(self.privileged_space[key], privileged[key], name)
        if reward is not None:
            found["the reward is NaN or infinite"] = ~(abs(reward) < np.inf).all()
        if mask is not None:
            allowed = mask.cumsum(axis=-1)[..., np.cumsum(self.choices) - 1]
            none = (allowed[..., 0] == 0).any() | (allowed[..., 1:] == allowed[..., :-1]).any()
            found["the action mask forbids every option of a choice"] = none
        return found


def space_faults(space: Space[Any], batch: Any, name: str) -> dict[str, Any]:
    found = {}
    for path, leaf, x in spaces.leaves(space, batch, name):
        if not isinstance(leaf, Box):
            lead = (None,) * (x.ndim - len(leaf.shape))
            first, size = (part[lead] for part in spaces.options(leaf))
            found[f"{path} lies outside its space"] = ((x < first) | (x >= first + size)).any()
        elif x.dtype != np.uint8:
            found[f"{path} is NaN or infinite"] = ~(abs(x) < np.inf).all()
    return found


def raise_faults(faults: Mapping[str, Any], where: str = "") -> None:
    for message, found in faults.items():
        if found:
            raise UsageError(message + where)


def box_scale(leaf: Box) -> tuple[np.ndarray, np.ndarray]:
    """The middle and the radius of a Box where both bounds are real ones; elsewhere 0 and 1."""
    low, high = leaf.low.astype(np.float64), leaf.high.astype(np.float64)
    bounded = (abs(low) < 1e18) & (abs(high) < 1e18)
    low, high = np.where(bounded, low, -1), np.where(bounded, high, 1)
    return _float32((low + high) / 2), _float32(np.where(high > low, (high - low) / 2, 1))


def _float32(x: Any) -> np.ndarray:
    limit = np.finfo(np.float32).max
    return np.asarray(np.asarray(x, np.float64).clip(-limit, limit), np.float32)


def _locate_mask(observation: Space[Any], info: Mapping[str, Any], key: str | None) -> Any:
    for candidate in masks.candidates(key):
        if isinstance(observation, Dict) and candidate in observation.spaces:
            return {"in": "obs", "key": candidate}
        if candidate in info:
            return {"in": "info", "key": candidate}
    if key not in (None, masks.DEFAULT_KEY):
        raise UsageError(
            f"env.action_mask_key is {key!r}, but neither the observation nor the info "
            "of reset has that key"
        )
    return {"in": None, "key": key}


def _as_seen(space: Space[Any], bounds: bool = False) -> dict[str, Any]:
    """What an agent relies on in each leaf: its options, or its shape and how it is scaled."""

    def read(leaf: spaces.Leaf) -> Any:
        if not isinstance(leaf, Box):
            return [x.tolist() for x in spaces.options(leaf)]
        if bounds:
            return np.issubdtype(leaf.dtype, np.floating), _float32([leaf.low, leaf.high]).tolist()
        return leaf.shape, int(leaf.high.max(initial=1)) if leaf.dtype == np.uint8 else None

    return {path: read(leaf) for path, leaf, _ in spaces.leaves(space)}
