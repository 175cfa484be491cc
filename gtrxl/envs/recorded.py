"""The returns of an environment's own episodes, from before a wrapper scales or splits them.

They are counted at the innermost RecordEpisodeStatistics or NormalizeReward, by a wrapper that is
put just inside it. So no wrapper further out can change or drop them.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from gtrxl.envs import spaces
from gtrxl.envs.foreign import checked_step, layers, of_rows
from gtrxl.envs.pool import is_atari
from gtrxl.envs.vector import Episodes
from gtrxl.errors import UsageError

RECORDED = "gtrxl/recorded"  # in a row's info: its `Record`

Record = tuple[bool, float, int]  # whether an episode has ended; its return and length so far


class RowCount(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An episode finishes when it ends or is reset. If `by_task`, only when `finish` is called."""

    def __init__(self, env: gymnasium.Env[Any, Any], by_task: bool = False):
        super().__init__(env)
        self.by_task, self.total, self.length = by_task, 0.0, 0
        self.finished: Record | None = None

    def reset(self, **arguments: Any) -> Any:
        if not self.by_task:
            self.finish()
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        _, reward, terminated, truncated, _ = result = checked_step(self.env, action)
        self.total += float(spaces.one("the reward", reward))
        self.length += 1
        if (terminated or truncated) and not self.by_task:
            self.finish()
        return result

    def finish(self) -> None:
        if self.length:
            self.finished = self.finished or (True, self.total, self.length)
            self.total, self.length = 0.0, 0

    def read(self, truncated: bool = False) -> Record:
        """The episode that has finished since the last call, or else the present one."""
        if truncated and not self.finished:  # by a time limit further out
            self.finish()
        finished, self.finished = self.finished, None
        return finished or (False, self.total, self.length)


class _Rewards(VectorWrapper):
    """Keeps the rewards that pass. gymnasium's vector recorder miscounts in two of three modes."""

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.rewards = np.array(result[1], float).reshape(self.num_envs)
        return result


def count_inside(env: Any, by_task: bool = False) -> Any:
    """Puts a new counter in its place, and returns it; None if `env` has no such place."""
    module: Any = wrappers if isinstance(env, gymnasium.Env) else wrappers.vector
    kinds = module.RecordEpisodeStatistics, module.NormalizeReward
    if not (found := [x for x in layers(env) if isinstance(x, kinds)]):
        return None
    inner: Any = found[-1].env
    inner = inner.env if isinstance(inner, RowCount | _Rewards) else inner  # from an earlier run
    found[-1].env = RowCount(inner, by_task) if module is wrappers else _Rewards(inner)
    return found[-1].env


def stats_keys(env: Any) -> set[str]:
    """The keys of `info` under which its recorders write."""
    return {x._stats_key for x in layers(env) if "_stats_key" in vars(x)}


class BatchCount:
    """A vector environment's returns: its rows', else Atari's score, else a vector wrapper's."""

    def __init__(self, env: Any, ask_workers: bool):
        """Asking gymnasium's workers how far their episodes have come takes as long as a step."""
        self.env, self.ask_workers = env.unwrapped, ask_workers
        rows = self.env.envs if isinstance(self.env, SyncVectorEnv) else []
        self.counters = [count_inside(row) for row in rows]
        self.key = None if rows else _key_in_workers(env)
        self.inside, self.atari = count_inside(env), is_atari(self.env)
        self.keys = {RECORDED, self.key}.union(*map(stats_keys, (env, *rows)))  # not logged
        self.keys |= {"reward", "terminated"} if self.atari else set()
        self.total, self.length = np.zeros(1), np.zeros(1, np.int32)

    def read(self, infos: Sequence[Any], ended: Any, truncated: Any, idle: Any) -> Episodes | None:
        """After a step, from each row's info of that step."""
        if self.counters and all(self.counters):
            rows = zip(self.counters, truncated, idle, strict=True)
            return _stacked([(False, 0, 0) if waits else x.read(cut) for x, cut, waits in rows])
        if self.key is not None:
            return self._from_workers([info.get(self.key) for info in infos], truncated)
        if all(RECORDED in info for info in infos):
            return _stacked([info[RECORDED] for info in infos])
        if self.atari:  # a lost life may end the agent's episode, but not the game
            rewards, over = (np.array([x[key] for x in infos]) for key in ("reward", "terminated"))
            late = self.length + 1 >= self.env.config["max_episode_steps"]
            ended = ended & (late | (over > 0))
        elif self.inside:
            rewards = self.inside.rewards
        else:
            return None
        total, length = self.total + np.where(idle, 0, rewards), self.length + ~idle
        self.total, self.length = np.where(ended, 0, total), np.where(ended, 0, length)
        return Episodes(ended, total.astype(np.float32), length)

    def _from_workers(self, records: Sequence[Any], truncated: np.ndarray) -> Episodes:
        """A time limit outside a recorder leaves no record, so its count so far is taken."""
        cut = truncated & [not record for record in records]
        if cut.any() and self.env.autoreset_mode == AutoresetMode.SAME_STEP:
            raise UsageError(
                "a row was truncated and reset before its RecordEpisodeStatistics gave a return: "
                "put the time limit inside that wrapper"
            )
        totals, lengths = [np.nan] * len(records), [0] * len(records)
        if self.ask_workers or cut.any():
            totals, lengths = map(self.env.get_attr, ("episode_returns", "episode_lengths"))
        rows = zip(records, cut, totals, lengths, strict=True)
        return _stacked([(True, x["r"], x["l"]) if x else so_far for x, *so_far in rows])


def _key_in_workers(env: Any) -> str | None:
    """No counter can be put into gymnasium's workers, so their recorders' info is read."""
    names = "".join(of_rows(env, "__str__")[:1])  # of a row's wrappers, from the outermost
    _, scaler, inside = names.rpartition("<NormalizeReward<")
    if scaler and "RecordEpisodeStatistics" not in inside:
        raise UsageError(
            "the rows have NormalizeReward, so their true returns cannot be logged: put "
            "RecordEpisodeStatistics inside it, or set ppo.normalize_reward in its place"
        )
    return next(iter(of_rows(env, "_stats_key")), None)


def _stacked(records: Sequence[Any]) -> Episodes:
    ended, total, length = zip(*records, strict=True)
    return Episodes(np.array(ended), np.array(total, np.float32), np.array(length, np.int32))
