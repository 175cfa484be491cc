"""Open an environment as an agent reads it, with its arguments if it is the agent's own."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gtrxl.agents.player import Player
from gtrxl.config.files import overlay
from gtrxl.config.names import label_of
from gtrxl.config.schema import Config
from gtrxl.envs.factory import EnvFactory, EnvLike, open_as


def open_player(
    agent: Any, env: EnvLike, env_kwargs: Mapping[str, Any] | None, num_episodes: int
) -> Player:
    """With the config's workers if `env` is what the agent was trained on."""
    factory, _, same = open_factory(agent, env, env_kwargs)
    workers = same and agent.config.env.async_workers
    return Player(factory, num_episodes, agent.config.rollout.num_envs, workers)


def is_training_env(config: Config, own_parts: Mapping[str, str | None], env: EnvLike) -> bool:
    """As far as names tell. A run of format 1 does not say what its own function was called."""
    if not isinstance(env, str):
        return callable(env) and own_parts.get("env", "") in (None, label_of(env))
    return env == config.env.id or (":" in env and env.partition(":")[2] == own_parts.get("env"))


def open_factory(
    agent: Any, env: EnvLike, env_kwargs: Mapping[str, Any] | None, hidden: Sequence[str] = ()
) -> tuple[EnvFactory, Mapping[str, Any], bool]:
    """The factory; its arguments; and whether it is the agent's own, and so gets `env.kwargs`.

    The keys in `hidden` are privileged too.
    """
    trained, own = agent.config.env, agent._own_parts
    same = is_training_env(agent.config, own, env)
    may_take = isinstance(env, str) or callable(env)
    if own.get("env") and may_take and not same and trained.kwargs and env_kwargs is None:
        warnings.warn(
            f"env.kwargs {trained.kwargs} were for {own['env']}, so "
            f"{env if isinstance(env, str) else label_of(env)} does not get them. To choose, pass "
            "env_kwargs=.",
            stacklevel=4,
        )
    kept = trained.kwargs_at() if same else {}
    env_kwargs = kept if env_kwargs is None else overlay(kept, env_kwargs)
    options = trained.model_copy(update={"privileged": (*trained.privileged, *hidden)})
    factory = open_as(options, env, env_kwargs)
    agent.spec.require(factory.spec)
    return factory, env_kwargs, same
