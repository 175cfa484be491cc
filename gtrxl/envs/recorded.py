"""An environment's own count of its episodes, from before a wrapper scales or splits them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv, VectorWrapper

from gtrxl.envs import spaces
from gtrxl.envs.foreign import layers, of_rows
from gtrxl.envs.pool import is_atari
from gtrxl.envs.vector import Episodes
from gtrxl.errors import UsageError

RECORDED = "gtrxl/recorded"  # in a row's info: what `RowCount.read` gives


def recorders(env: Any) -> list[Any]:
    """A single environment's RecordEpisodeStatistics. The last, the innermost, is the one to read.

    A NormalizeReward that has none inside it gets one.
    """
    kinds = wrappers.RecordEpisodeStatistics, wrappers.NormalizeReward
    found: list[Any] = [x for x in layers(env) if isinstance(x, kinds)]
    if found and isinstance(scaler := found[-1], wrappers.NormalizeReward):
        scaler.env = wrappers.RecordEpisodeStatistics(scaler.env, stats_key="unscaled_episode")
        found.append(scaler.env)
    return [x for x in found if isinstance(x, wrappers.RecordEpisodeStatistics)]


class RowCount:
    """Reads the recorder itself, since the wrappers outside it may drop its info."""

    def __init__(self, env: Any, by_task: bool):
        self.wrapper, self.by_task = recorders(env)[-1], by_task
        self.count, self.total, self.length = self.wrapper.episode_count, 0.0, 0

    def running(self) -> tuple[float, float, int]:
        """When the present episode began, its return so far and its length."""
        inner = self.wrapper
        total = float(spaces.one("the recorded return", inner.episode_returns))
        return inner.episode_start_time, total, inner.episode_lengths

    def read(self, was_reset: bool, before_reset: Any = None) -> tuple[bool, float, int]:
        """Whether an episode has ended since the last call; its return and length, or those so far.

        One also ends where an outer wrapper, such as a time limit, has it reset unfinished.
        `by_task`, the episodes up to a reset count as one.
        """
        inner, count, self.count = self.wrapper, self.count, self.wrapper.episode_count
        total, length = 0.0, 0
        if self.count > count and inner.return_queue:
            total, length = inner.return_queue[-1], inner.length_queue[-1]
        elif before_reset and before_reset[0] != inner.episode_start_time:
            _, total, length = before_reset
        self.total += float(spaces.one("the recorded return", total))
        self.length += length
        if not self.length or (self.by_task and not was_reset):
            _, total, length = self.running()
            return False, self.total + total, self.length + length
        total, length, self.total, self.length = self.total, self.length, 0.0, 0
        return True, total, length


class _Tap(VectorWrapper):
    """Keeps the rewards that pass. gymnasium's vector recorder miscounts in two of three modes."""

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.rewards = np.array(result[1], float).reshape(self.num_envs)
        return result


class BatchCount:
    """From the innermost that there is: recorders on the rows, Atari's score, a vector wrapper."""

    def __init__(self, env: Any, ask_workers: bool):
        """Asking gymnasium's workers how far their episodes have come takes as long as a step."""
        self.asks = ask_workers or isinstance(env.unwrapped, SyncVectorEnv)
        self.env, self.tap, self.atari = env, None, is_atari(env.unwrapped)
        self.key = next(iter(of_rows(env, "_stats_key")), None)
        _, scaler, inside = "".join(of_rows(env, "__str__")[:1]).rpartition("<NormalizeReward<")
        if scaler and "RecordEpisodeStatistics" not in inside:
            raise UsageError(
                "the rows have NormalizeReward, so their true returns cannot be logged: put "
                "RecordEpisodeStatistics inside it, or set ppo.normalize_reward in its place"
            )
        kinds = wrappers.vector.RecordEpisodeStatistics, wrappers.vector.NormalizeReward
        found: list[Any] = [x for x in layers(env) if isinstance(x, kinds)]
        self.keys = {RECORDED, self.key, *(vars(x).get("_stats_key") for x in found)}
        self.keys |= {"reward", "terminated"} if self.atari else set()
        if found:
            inner = found[-1].env
            self.tap = found[-1].env = inner if isinstance(inner, _Tap) else _Tap(inner)
        self.total, self.length = np.zeros(env.num_envs), np.zeros(env.num_envs, np.int32)

    def read(self, infos: Sequence[Mapping[str, Any]], ended: Any, idle: Any) -> Episodes | None:
        """After a step, from each row's info of that step."""
        if self.key is not None:
            totals, lengths = [np.nan] * len(infos), [0] * len(infos)
            if self.asks:
                totals, lengths = map(
                    self.env.unwrapped.get_attr, ("episode_returns", "episode_lengths")
                )
            rows = zip((info.get(self.key) for info in infos), totals, lengths, strict=True)
            return _stacked([(True, x["r"], x["l"]) if x else (False, *rest) for x, *rest in rows])
        if all(RECORDED in info for info in infos):
            return _stacked([info[RECORDED] for info in infos])
        if self.atari:  # a lost life may end the agent's episode, but not the game
            rewards, over = (np.array([x[key] for x in infos]) for key in ("reward", "terminated"))
            late = self.length + 1 >= self.env.unwrapped.config["max_episode_steps"]
            ended = ended & (late | (over > 0))
        elif self.tap:
            rewards = self.tap.rewards
        else:
            return None
        total, length = self.total + np.where(idle, 0, rewards), self.length + ~idle
        self.total, self.length = np.where(ended, 0, total), np.where(ended, 0, length)
        return Episodes(ended, total.astype(np.float32), length)


def _stacked(records: Sequence[Any]) -> Episodes:
    ended, total, length = zip(*records, strict=True)
    return Episodes(np.array(ended), np.array(total, np.float32), np.array(length, np.int32))
