"""A gymnasium vector environment as a batch. Every environment outside JAX comes this way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from gtrxl.envs import info as infos
from gtrxl.envs import masks, spaces
from gtrxl.envs.copies import Copies
from gtrxl.envs.foreign import checked_reset, checked_step, masks_of_rows
from gtrxl.envs.pool import Pool, bookkeeping, is_pool
from gtrxl.envs.recorded import BatchCount
from gtrxl.envs.rows import WAITING
from gtrxl.envs.sandbox import Sandbox, without_entropy
from gtrxl.envs.spec import Spec, raise_faults
from gtrxl.envs.vector import Observation, Transition
from gtrxl.errors import UsageError

Infos = list[dict[str, Any]]  # one for each row
Use = Literal["bootstrapping", "training", "evaluation"]  # the first is training that does so
FINAL_OBS = "final_obs", "final_observation", "terminal_observation"


class GymVector:
    """Keeps its state inside, so the state that it hands out is None.

    A row is `idle` in a step that only resets it, and while it waits for its agent.
    """

    def __init__(
        self, env: Any, spec: Spec, close: Callable[[], None], use: Use, reported: set[str]
    ):
        self.env, self.spec, self.close, self.use, self.reported = env, spec, close, use, reported
        self.ask_masks = masks_of_rows(env) if spec.mask_key == masks.METHOD else None

    def reset(self, seeds: Any) -> tuple[None, Observation]:
        self.sandbox, self.mode = Sandbox(int(seeds[0])), _mode(self.env)
        with self.sandbox:
            obs, rows = self._read(*seeded_reset(self.env, seeds))
            self.count = BatchCount(self.env, ask_workers=self.use == "evaluation")
            self.ignored = {
                *masks.candidates(self.spec.mask_key),
                *FINAL_OBS,
                "final_info",
                WAITING,
            }
            self.ignored |= self.count.keys | bookkeeping(self.env.unwrapped)
            self.may_idle = self.mode in (None, AutoresetMode.NEXT_STEP) or WAITING in rows[0]
            self.latest: Infos = [{} for _ in rows]
            everywhere = np.ones(len(rows), bool)
            return None, self._observe(obs, rows, np.zeros(len(rows)), everywhere, ~everywhere)

    def step(self, state: None, action: Any) -> tuple[None, Observation, Transition]:
        with self.sandbox, without_entropy():  # entered while the action is still being computed
            obs, reward, *ends, info = checked_step(self.env, self.spec.on_host(action))
            obs, rows = self._read(obs, info)
            idle, reward = self.idle, np.where(self.idle, 0, self._column("the reward", reward))
            terminated, truncated = (self._column("an end's flag", x) != 0 for x in ends)
            ended = (terminated | truncated) & ~idle
            next_obs, last = obs, rows
            if (terminated | truncated).any():
                self._check_mode(obs, rows, terminated | truncated)
            if self.mode == AutoresetMode.SAME_STEP and ended.any():
                next_obs = self._final_obs(obs, rows, ended, truncated & ~terminated)
                last = [
                    x.get("final_info", x) if end else x for x, end in zip(rows, ended, strict=True)
                ]
            counts = self._logged(last, ended), self.count.read(last, ended, idle)
            if self.mode == AutoresetMode.DISABLED and ended.any():
                obs, rows = self._reset_rows(obs, rows, ended)
            resets_next = ended & (self.mode == AutoresetMode.NEXT_STEP)
            seen = self._observe(obs, rows, reward, ended | idle, resets_next)
        if next_obs is not obs:
            raise_faults(self.spec.faults(next_obs), " at the end of an episode")
        after = Transition(next_obs, seen.reward, terminated | idle, truncated, *counts)
        return None, seen, after._replace(idle=idle if self.may_idle else None)

    def _read(self, obs: Any, info: Any) -> tuple[Any, Infos]:
        """A copy of the observations, and each row's info."""
        space, size = self.spec.raw_observation_space, self.env.num_envs
        if isinstance(self.env, Copies):
            return spaces.conform_rows(space, obs), info
        return spaces.conform(space, obs, (size,)), infos.by_row(info, size)

    def _column(self, name: str, values: Any) -> np.ndarray:
        if (array := spaces.as_array(values, np)) is None or array.size != self.env.num_envs:
            raise UsageError(f"{name} is {values!r:.80}, expected one number for each row")
        return array.reshape(-1)

    def _observe(self, obs: Any, rows: Infos, reward: Any, start: Any, idle: Any) -> Observation:
        """What the rows act on next. The mask of an idle one allows everything."""
        spec, mask, reward = self.spec, None, reward.astype(np.float32)
        self.obs, self.idle = obs, idle | [row.get(WAITING, False) for row in rows]
        if self.ask_masks:
            rows = [{masks.METHOD: x, **row} for x, row in zip(self.ask_masks(), rows, strict=True)]
        if spec.mask_in == "obs":
            mask = spec.flat_mask(obs[spec.mask_key], idle.shape) | self.idle[:, None]
        elif spec.mask_in or any(rows):
            free = spec.flat_mask(None)
            found = [
                free if x else spec.find_mask(obs, row)
                for x, row in zip(self.idle, rows, strict=True)
            ]
            mask = np.array(found) if spec.mask_in else None
        raise_faults(spec.faults(obs, reward, mask))
        return Observation(obs, mask, reward, start)

    def _check_mode(self, obs: Any, rows: Infos, ended: np.ndarray) -> None:
        """A final observation that has been replaced shows a reset within the step."""
        if self.mode not in (None, AutoresetMode.NEXT_STEP):
            return
        finals, given = self._finals(rows, ended)
        if self.mode is None and given.any():
            self.mode = AutoresetMode.SAME_STEP
            return
        parts = (spaces.leaves(self.spec.observation_space, x) for x in (obs, finals))
        replaced = any(
            (a[given] != b[given]).any() for (*_, a), (*_, b) in zip(*parts, strict=True)
        )
        if self.mode is None or replaced or (ended & self.idle).any():
            raise UsageError(
                "the vector environment does not say rightly when it resets a row: set its "
                'metadata["autoreset_mode"] to AutoresetMode.SAME_STEP, NEXT_STEP or DISABLED'
            )

    def _finals(self, rows: Infos, ended: np.ndarray) -> tuple[Any, np.ndarray]:
        """The final observations in `info`, or else the ones before; and which rows gave one."""
        pairs = ((i, rows[i].get(key)) for i in np.flatnonzero(ended) for key in FINAL_OBS)
        given, found = np.zeros_like(ended), {i: x for i, x in pairs if x is not None}
        if not found:
            return self.obs, given
        given[list(found)], filler = True, next(iter(found.values()))
        finals = [found.get(i, filler) for i in range(len(rows))]
        finals = spaces.conform_rows(self.spec.raw_observation_space, finals)
        return _where(given, finals, self.obs), given

    def _final_obs(self, obs: Any, rows: Infos, ended: np.ndarray, cut: np.ndarray) -> Any:
        finals, given = self._finals(rows, ended)
        if self.use == "bootstrapping" and (cut & ended & ~given).any():
            raise UsageError(
                "the vector environment truncated an episode and reset it, with no final_obs "
                "in info to bootstrap from. Give that, or set env.bootstrap_truncated = false"
            )
        return _where(ended, finals, obs)

    def _reset_rows(self, obs: Any, rows: Infos, ended: np.ndarray) -> tuple[Any, Infos]:
        options = _Options(reset_mask=ended.copy())
        first, fresh = self._read(*checked_reset(self.env, options=options))
        if not (options.was_read or ended.all()):
            raise UsageError(
                "only some rows of the vector environment ended, but its reset ignores "
                'options["reset_mask"], and so restarts all. For a PettingZoo game, pass the game '
                "itself as env=: its agents may then end at different times"
            )
        return _where(ended, first, obs), [(fresh if x else rows)[i] for i, x in enumerate(ended)]

    def _logged(self, rows: Infos, ended: np.ndarray) -> dict[str, np.ndarray]:
        """The latest value of each number in the infos of each row's episode."""
        for latest, row, idle in zip(self.latest, rows, self.idle, strict=True):
            if row and not idle:
                latest |= infos.loggable(infos.flatten(row, self.ignored), self.reported)
        keys = dict.fromkeys(key for latest in self.latest for key in latest)
        columns = {key: np.array([x.get(key, np.nan) for x in self.latest]) for key in keys}
        self.latest = [{} if end else x for x, end in zip(self.latest, ended, strict=True)]
        return columns


class _Options(dict[str, Any]):
    """The options of a reset, which note whether anything has looked into them."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        return self.copy()[key]

    def __getattribute__(self, name: str) -> Any:
        if name != "was_read":  # `get`, `pop`, `copy`, and what pickling calls
            self.was_read = True
        return super().__getattribute__(name)


def seeded_reset(env: Any, seeds: Sequence[int]) -> tuple[Any, Any]:
    """With a seed for each row where that is understood. Others may count up from a single one."""
    seed: Any = int(seeds[0]) % (2**31 - len(seeds))  # to fit a C int
    if isinstance(env.unwrapped, Copies | SyncVectorEnv | AsyncVectorEnv | Pool):
        seed = [int(x) % 2**31 for x in seeds]
    elif is_pool(env.unwrapped):
        seed = None
    return checked_reset(env, seed=seed)


def _mode(env: Any) -> AutoresetMode | None:
    """How to step it, if it says. gymnasium's workers can reset single rows; their wrappers cannot.

    Metadata is shared with other environments of its kind, so the attribute counts first.
    """
    declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if declared not in (None, *AutoresetMode, *(x.value for x in AutoresetMode)):
        raise UsageError(f"autoreset_mode is {declared!r}, expected one of {list(AutoresetMode)}")
    mode = declared and AutoresetMode(declared)
    resets_rows = type(env) is AsyncVectorEnv and env.shared_memory
    return AutoresetMode.DISABLED if resets_rows and mode == AutoresetMode.NEXT_STEP else mode


def _where(rows: np.ndarray, chosen: Any, other: Any) -> Any:
    if isinstance(chosen, Mapping):
        return {key: _where(rows, x, other[key]) for key, x in chosen.items()}
    if isinstance(chosen, tuple):
        return tuple(_where(rows, *pair) for pair in zip(chosen, other, strict=True))
    return np.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)
