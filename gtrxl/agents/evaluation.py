"""Measure an agent, which does not change."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from gtrxl.agents.agent import Agent, require_agent, windows
from gtrxl.agents.opening import open_player
from gtrxl.agents.player import MAX_STEPS, Evaluation
from gtrxl.agents.video import film, video_file
from gtrxl.config.environment import TaskConfig
from gtrxl.config.files import overlay
from gtrxl.config.schema import Config
from gtrxl.envs.factory import EnvLike
from gtrxl.errors import UsageError
from gtrxl.storage.files import PathLike


@dataclass(frozen=True)
class MemoryProbe:
    """Returns of one agent at several memory lengths."""

    memory_lengths: np.ndarray  # [N], rising
    returns: np.ndarray  # [N, episodes]

    def needed(self, share: float = 0.95) -> int:
        """The shortest length that gains `share` of the way from the worst mean to the best."""
        means = self.returns.mean(axis=1)
        return int(self.memory_lengths[np.argmax(means - means.min() >= share * np.ptp(means))])


def evaluate(
    agent: Agent,
    env: EnvLike,
    num_episodes: int = 100,
    seed: int = 0,
    deterministic: bool = True,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    max_steps: int = MAX_STEPS,
    memory_length: int | None = None,
    video: PathLike | None = None,
) -> Evaluation:
    """Play `num_episodes` of an id, a factory or a JAX environment.

    Args:
        env_kwargs: laid over the config's `env.kwargs` if `env` is the training one; `{}` clears.
        max_steps: an episode is cut off here, with a warning.
        memory_length: another window, with the same weights.
        video: a .gif or .mp4 file for the first episode.
    """
    require_agent("evaluate", agent)
    if isinstance(env, Mapping):
        raise UsageError("evaluate takes one environment: for several, use gtrxl.evaluate_each")
    if memory_length is not None:
        agent = agent.with_memory_length(memory_length)
    if video is not None:
        path = video_file(video)
        filmed = film(agent, env, env_kwargs, seed, deterministic, max_steps)
    with closing(open_player(agent, env, env_kwargs, num_episodes)) as player:
        result = player.evaluate(agent.model, agent.variables, seed, deterministic, max_steps)
    if video is not None:
        filmed.write(path)
    return result


def evaluate_each(
    agent: Agent,
    tasks: Mapping[str, Any] | None = None,
    *args: Any,
    env: EnvLike | None = None,
    **options: Any,
) -> dict[str, Evaluation]:
    """`evaluate` on each of several tasks, by name. It takes the same other arguments.

    Args:
        tasks: each an environment, or a dict of its "id" and "kwargs" as in `env.mix`. By default
            those that the agent was trained on.
        env: for the tasks without an id; by default the agent's `env.id`.
    """
    require_agent("evaluate_each", agent)
    if not isinstance(tasks, Mapping | None):
        raise UsageError(f"tasks must be a dict of environments by name, but is {tasks!r:.80}")
    trained, changes, results = agent.config.env, options.pop("env_kwargs", None), {}
    env = env or (None if "env" in agent._own_parts else trained.id)
    for name, task in (tasks or trained.mix or {"": {}}).items():
        if isinstance(task, Mapping):
            task = Config.from_dict({"eval.env": task}).eval.env
        played, kwargs = task.over(env, {}) if isinstance(task, TaskConfig) else (task, {})
        if played is None:
            raise UsageError("this agent was trained with its own env=; pass that again")
        given = (kwargs or None) if changes is None else overlay(kwargs, changes)
        results[name] = evaluate(agent, played, *args, env_kwargs=given, **options)
    return results


def probe_memory(
    agent: Agent,
    env: EnvLike,
    memory_lengths: Iterable[int] | None = None,
    num_episodes: int = 32,
    seed: int = 0,
    deterministic: bool = True,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
) -> MemoryProbe:
    """Evaluate at several memory lengths, with no retraining: how far back does it really look?

    By default it tries 0 and the powers of two up to the trained length, and then bisects for the
    exact length that is `needed`.
    """
    require_agent("probe_memory", agent)
    returns: dict[int, np.ndarray] = {}
    with closing(open_player(agent, env, env_kwargs, num_episodes)) as player:

        def probe(lengths: Iterable[int]) -> MemoryProbe:
            for n in lengths:
                model = agent.with_memory_length(n).model
                result = player.evaluate(model, agent.variables, seed, deterministic, MAX_STEPS)
                returns[n] = result.returns
            if not returns:
                raise UsageError("memory_lengths is empty")
            return MemoryProbe(
                np.array(sorted(returns)), np.stack([returns[n] for n in sorted(returns)])
            )

        if memory_lengths is not None:
            return probe(memory_lengths)
        full = max(windows(agent), default=0)
        result = probe({0, full, *(2**i for i in range(full.bit_length()))})
        while (enough := result.needed()) > 0 and enough - 1 not in returns:
            result = probe([(max(n for n in returns if n < enough) + enough) // 2])
        return result
