"""A gymnasium vector environment as a batch. Every environment outside JAX comes this way."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import Dict
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from gtrxl.envs import info as infos
from gtrxl.envs import masks, spaces
from gtrxl.envs.copies import Copies
from gtrxl.envs.foreign import checked_reset, checked_step, masks_of_rows
from gtrxl.envs.pool import BOOKKEEPING, Pool, is_pool
from gtrxl.envs.recorded import BatchCount
from gtrxl.envs.rows import WAITING
from gtrxl.envs.sandbox import Sandbox
from gtrxl.envs.spec import Spec, raise_faults
from gtrxl.envs.vector import Observation, Transition
from gtrxl.errors import UsageError

Infos = list[dict[str, Any]]  # one for each row
Use = Literal["bootstrapping", "training", "evaluation"]  # the first trains on final observations
SAME_STEP, NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP
DISABLED = AutoresetMode.DISABLED
FINAL_OBS = "final_obs", "final_observation", "terminal_observation"


class GymVector:
    """Keeps its state inside, so the state that it hands out is None.

    A row is `idle` in a step that only resets it, and while it waits for its agent.
    """

    pure = is_hurried = False

    def __init__(
        self, env: Any, spec: Spec, close: Callable[[], None], use: Use, reported: set[str]
    ):
        self.env, self.spec, self.close, self.use, self.reported = env, spec, close, use, reported
        self.mode, self.space = _mode(env), spaces.without_text(spec.whole_observation_space)
        self.ask_masks = masks_of_rows(env) if spec.mask_key == masks.METHOD else None
        self.skipped = BOOKKEEPING if is_pool(env.unwrapped) else ()

    def reset(self, seeds: Any) -> tuple[None, Observation]:
        self.sandbox, nowhere = Sandbox(int(seeds[0])), np.zeros(len(seeds), bool)
        with self.sandbox:
            self.count = BatchCount(self.env, ask_workers=self.use == "evaluation")
            obs, rows = self._read(*seeded_reset(self.env, seeds))
            self.ignored = {*self.spec.unlogged, *self.count.keys, *FINAL_OBS, WAITING}
            self.may_idle = self.mode in (None, NEXT_STEP) or WAITING in rows[0]
            self.latest: Infos = [{} for _ in rows]
            self.signs: np.ndarray | None = None  # see `_only_reset`
            return None, self._observe(obs, rows, nowhere.astype(np.float32), ~nowhere, nowhere)

    def step(self, state: None, action: Any) -> tuple[None, Observation, Transition]:
        with nullcontext() if self.is_hurried else self.sandbox:
            obs, reward, *flags, info = checked_step(self.env, self.spec.on_host(action))
            obs, rows = next_obs, last = self._read(obs, info)
            idle, reward = self.idle, self._column("the reward", reward, np.float32)
            terminated, truncated = (self._column("an end's flag", x, bool) for x in flags)
            if self.mode in (None, NEXT_STEP):
                self._check_mode(obs, rows, reward, terminated | truncated)
            reward[idle], ended = 0, (terminated | truncated) & ~idle
            if (any_ended := ended.any()) and self.mode == SAME_STEP:
                next_obs, last = self._before_reset(obs, rows, ended, terminated)
            logged = self._logged(last, ended)
            recorded = self.count.read(last, ended, truncated, idle)
            if any_ended and self.mode == DISABLED:
                obs, rows = self._reset_rows(obs, rows, ended)
            resets_next = ended & (self.mode in (None, NEXT_STEP))
            seen = self._observe(obs, rows, reward, ended | idle, resets_next)
        following, hidden = seen.obs, seen.privileged
        if any_ended:
            following, hidden = self._split(next_obs, last, terminated | idle)
            raise_faults(
                self.spec.faults(following, privileged=hidden), " at the end of an episode"
            )
        ends = terminated | idle, truncated
        step = Transition(following, reward, *ends, logged, recorded, next_privileged=hidden)
        return None, seen, step._replace(idle=idle) if self.may_idle else step

    @contextmanager
    def hurried(self) -> Iterator[None]:
        """For many steps, between which nothing else draws random numbers.

        The sandbox stays open. Values are left for the caller to check, once for all the steps,
        unless a step raises: what it was given may then be the cause.
        """
        self.is_hurried = True
        try:
            with self.sandbox:
                yield
        except Exception:
            raise_faults(self.spec.faults(self.obs))
            raise
        finally:
            self.is_hurried = False

    def _read(self, obs: Any, info: Any) -> tuple[Any, Infos]:
        """A copy of the observations, and each row's info."""
        space, size = self.spec.whole_observation_space, self.env.num_envs
        if type(self.env) is Copies:
            return spaces.conform_rows(space, obs), list(info)
        return spaces.conform(space, obs, (size,)), infos.by_row(info, size, self.skipped)

    def _column(self, name: str, values: Any, dtype: Any) -> np.ndarray:
        if (array := spaces.as_array(values, np)) is None or array.size != self.env.num_envs:
            raise UsageError(f"{name} is {values!r:.80}, expected one number for each row")
        return array.astype(dtype).ravel()

    def _observe(self, obs: Any, rows: Infos, reward: Any, start: Any, idle: Any) -> Observation:
        """What the rows act on next. The mask of an idle one allows everything."""
        spec, mask = self.spec, None
        if self.may_idle:
            idle = idle | [row.get(WAITING, False) for row in rows]
        if self.ask_masks:
            rows = [{masks.METHOD: x, **row} for x, row in zip(self.ask_masks(), rows, strict=True)]
        if spec.mask_in == "obs":
            mask = spec.flat_mask(obs[spec.mask_key], idle.shape) | idle[:, None]
        elif spec.mask_in:
            mask = np.ones((len(rows), sum(spec.choices)), bool)
            mask[~idle] = [spec.find_mask(obs, rows[i]) for i in np.flatnonzero(~idle)] or True
        elif any(rows):
            spec.find_mask(obs, dict.fromkeys(chain(*rows)))  # refuses one that turns up late
        self.obs, self.idle = obs, idle
        obs, hidden = self._split(obs, rows, idle)
        if mask is not None or not self.is_hurried:  # no action can be drawn under a wrong mask
            raise_faults(spec.faults(obs, reward, mask, hidden))
        return Observation(obs, mask, reward, start, hidden)

    def _split(self, obs: Any, rows: Infos, unread: np.ndarray) -> tuple[Any, Any]:
        """The actor's observation, and the privileged state, which `unread` rows may lack."""
        if not (keys := self.spec.privileged_info):
            return self.spec.split(obs, {})
        blank = spaces.build(space := Dict(keys), lambda leaf: np.zeros(leaf.shape))
        filled = (blank | row if lacks else row for row, lacks in zip(rows, unread, strict=True))
        read = map(self.spec.read_privileged, filled)
        return self.spec.split(obs, spaces.build(space, lambda _, *x: np.stack(x), *read))

    def _check_mode(self, obs: Any, rows: Infos, reward: Any, ended: np.ndarray) -> None:
        """Holds an environment to next-step autoreset, or finds that it resets within the step."""
        finals = _finals(rows, ended)
        if finals and self.mode is None:
            self.mode = SAME_STEP
            return
        replaced = finals and (self._flat(obs) != self._flat(self._with(obs, finals))).any()
        unproven = self.mode is None and not self._only_reset(obs, reward, ended)
        if replaced or unproven or (ended & self.idle).any():
            raise UsageError(
                "the vector environment does not say rightly when it resets a row: set its "
                'metadata["autoreset_mode"] to AutoresetMode.SAME_STEP, NEXT_STEP or DISABLED'
            )

    def _only_reset(self, obs: Any, reward: np.ndarray, ended: np.ndarray) -> bool:
        """Whether the idle rows were reset, rather than taken through an episode's first step.

        Each must be unpaid and show a sign of a reset: a number that all rows had alike at the
        start, and that the first step changed in all of them, as it does a clock or a step's cost.
        """
        numbers = self._flat(obs, reward, ended)
        if self.signs is None:
            starts = self._flat(self.obs, 0 * reward, 0 * reward)
            self.start = starts[0]
            self.signs = (starts == self.start).all(axis=0) & (numbers != self.start).all(axis=0)
        shown = (numbers[self.idle] == self.start) & self.signs
        return bool(shown.any(axis=1).all() and not reward[self.idle].any())

    def _flat(self, obs: Any, *columns: np.ndarray) -> np.ndarray:
        """Each row's observation as one vector, followed by `columns`."""
        parts = (x for _, _, x in spaces.leaves(self.space, obs))
        return np.hstack([x.reshape(len(x), -1) for x in (*parts, *columns)])

    def _before_reset(
        self, obs: Any, rows: Infos, ended: Any, terminated: Any
    ) -> tuple[Any, Infos]:
        """The observations and infos that a reset within the step has replaced."""
        finals, last = _finals(rows, ended), list(rows)
        for i in ended.nonzero()[0]:
            last[i] = rows[i].get("final_info", rows[i]) or {}
            if i not in finals and not terminated[i] and self.use == "bootstrapping":
                raise UsageError(
                    "the vector environment truncated an episode and reset it, with no final_obs "
                    "in info to bootstrap from. Give that, or set env.bootstrap_truncated = false"
                )
        if len(finals) < ended.sum():  # the one before stands in, as it is of the same episode
            obs = self._replaced(obs, ended, self.obs, ended)
        return self._with(obs, finals) if finals else obs, last

    def _with(self, obs: Any, finals: Mapping[int, Any]) -> Any:
        given = spaces.conform_rows(self.spec.whole_observation_space, list(finals.values()))
        return self._replaced(obs, list(finals), given, ...)

    def _replaced(self, obs: Any, rows: Any, other: Any, other_rows: Any) -> Any:
        """A copy of a batch, in which `rows` are taken from the `other_rows` of another."""

        def replace(_: spaces.Leaf, old: np.ndarray, new: np.ndarray) -> np.ndarray:
            array = old.copy()
            array[rows] = new[other_rows]
            return array

        return spaces.build(self.space, replace, obs, other)

    def _reset_rows(self, obs: Any, rows: Infos, ended: np.ndarray) -> tuple[Any, Infos]:
        options = _Options(reset_mask=ended.copy())
        first, fresh = self._read(*checked_reset(self.env, options=options))
        if not (options.was_read or ended.all()):
            raise UsageError(
                "only some rows of the vector environment ended, but its reset ignores "
                'options["reset_mask"], and so restarts all. For a PettingZoo game, pass the game '
                "itself as env=: its agents may then end at different times"
            )
        rows = [(fresh if end else rows)[i] for i, end in enumerate(ended)]
        return self._replaced(obs, ended, first, ended), rows

    def _logged(self, rows: Infos, ended: np.ndarray) -> dict[str, np.ndarray]:
        """The latest value of each number in the infos of each row's episode."""
        if not (any(rows) or any(self.latest)):
            return {}
        found: dict[str, Any] = {}
        for latest, row, idle in zip(self.latest, rows, self.idle.tolist(), strict=True):
            if row and not idle:
                latest |= row if type(self.env) is Copies else infos.flatten(row, self.ignored)
            found |= latest
        found = {key: x for key, x in found.items() if key not in self.ignored}
        keys = infos.loggable(found, self.reported)
        columns = {key: np.array([x.get(key) for x in self.latest], float) for key in keys}
        for i in ended.nonzero()[0]:
            self.latest[i] = {}
        return columns


class _Options(dict[str, Any]):
    """The options of a reset. They note being read, which shows that the mask is not ignored."""

    was_read = False

    def __getitem__(self, key: str) -> Any:
        return self.copy()[key]  # through `__getattribute__`, which `[]` alone would bypass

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
    """The mode to step it in; None if it names none."""
    # Metadata is shared with other environments of its kind, so the attribute counts first.
    declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if declared not in (None, *AutoresetMode, *(x.value for x in AutoresetMode)):
        raise UsageError(f"autoreset_mode is {declared!r}, expected one of {list(AutoresetMode)}")
    mode = declared and AutoresetMode(declared)
    # gymnasium's workers can reset single rows at once, which spares the idle steps.
    resets_rows = type(env) is AsyncVectorEnv and env.shared_memory
    return DISABLED if resets_rows and mode == NEXT_STEP else mode


def _finals(rows: Infos, ended: np.ndarray) -> dict[int, Any]:
    """The final observations that the infos give, by row."""
    found = ((i, rows[i].get(key)) for i in ended.nonzero()[0] for key in FINAL_OBS)
    return {int(i): x for i, x in found if x is not None}
