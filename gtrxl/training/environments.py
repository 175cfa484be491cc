"""The environments of a run: the one that it trains on, and the one that it is evaluated on."""

import jax

from gtrxl.config.files import overlay
from gtrxl.config.schema import Config
from gtrxl.envs.factory import EnvFactory, EnvLike, open_as
from gtrxl.errors import UsageError


def open_both(config: Config, env: EnvLike | None) -> tuple[EnvFactory, EnvFactory]:
    """`env` takes the place of `env.id`."""
    if (env := config.env.id if env is None else env) is None:
        raise UsageError("there is no environment: set env.id, or pass env=")
    factory = open_as(config.env, env, config.env.kwargs)
    factory.require(config.rollout.num_envs // jax.process_count(), config.env.async_workers)
    return factory, _for_evaluation(config, env, factory)


def _for_evaluation(config: Config, env: EnvLike, training: EnvFactory) -> EnvFactory:
    other = config.eval.env
    if other.id is None and not other.kwargs:
        return training
    if not config.eval.every:
        raise UsageError("eval.env is set, but eval.every is 0, so nothing would be evaluated")
    kwargs = config.env.kwargs if other.id in (None, env) else {}
    kwargs = overlay(kwargs, other.kwargs) if other.kwargs else kwargs
    try:
        factory = open_as(config.env, other.id or env, kwargs)
        training.spec.require(factory.spec)
    except UsageError as error:
        raise UsageError(f"eval.env: {error}") from error
    return factory
