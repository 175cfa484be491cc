"""Tells what kind of environment a user has given, and refuses what cannot be honoured."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from gtrxl.envs import masks, spaces
from gtrxl.envs.jax_env import JaxEnv
from gtrxl.errors import UsageError

PORT = (
    "Subclass gymnasium.Env, with gymnasium's spaces, a reset(self, *, seed=None, options=None) "
    "that returns (observation, info), and a step that returns (observation, reward, terminated, "
    "truncated, info). shimmy's GymV21CompatibilityV0 wraps an environment of the old gym"
)


class ParallelGame(Protocol):
    """A PettingZoo `ParallelEnv`. pettingzoo itself is not imported."""

    possible_agents: list[Any]


def checked_reset(env: Any, **arguments: Any) -> tuple[Any, Any]:
    return _checked(env, "reset", 2, **arguments)


def checked_step(env: Any, action: Any) -> tuple[Any, ...]:
    return _checked(env, "step", 5, action)


def _checked(env: Any, name: str, count: int, *args: Any, **kwargs: Any) -> Any:
    """The `count` results of a reset or a step. An info of None is an empty one."""
    try:
        result = getattr(env, name)(*args, **kwargs)
    except (TypeError, ValueError) as error:
        if _is_old_interface(error):
            raise UsageError(f"{name} seems to follow the old gym: {error}. {PORT}") from error
        raise
    if isinstance(result, (tuple, list)) and len(result) == count:
        listed = (list, tuple) if isinstance(env, VectorEnv) else ()
        if isinstance(result[-1], (dict, listed, Mapping)):  # the quickest to tell come first
            return result
        if result[-1] is None:
            return *result[:-1], {}
    raise UsageError(
        f"the environment's {name} must return {count} values, of which the last is a dict, but "
        f"it returned {result!r:.120}. Is it written for the old gym interface? {PORT}"
    )


def _is_old_interface(error: Exception) -> bool:
    """Whether a reset takes no seed or options, or a wrapper got the wrong number of results."""
    if isinstance(error, TypeError):
        return "reset() got an unexpected keyword argument" in str(error)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_wrapper = isinstance(frame.f_locals.get("self"), gymnasium.Wrapper)
    return in_wrapper and frame.f_code.co_name in ("reset", "step") and "to unpack" in str(error)


def layers(env: Any) -> list[Any]:
    """The wrappers from the outermost, and last the environment inside them."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper | VectorWrapper) else [env]


def of_rows(env: Any, name: str) -> tuple[Any, ...]:
    """An attribute of each row of gymnasium's own vector environments, if all have it."""
    return env.unwrapped.get_attr(name) if _rows_have(env, name) else ()


def masks_of_rows(env: Any) -> Callable[[], Any] | None:
    """A function that gives each row's mask, if the vector or its rows have a method for that."""
    if _rows_have(env, masks.METHOD):
        return partial(env.unwrapped.call, masks.METHOD)
    return getattr(env, masks.METHOD, None) or getattr(env.unwrapped, masks.METHOD, None)


def _rows_have(env: Any, name: str) -> bool:
    theirs = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
    return theirs and all(env.unwrapped.call("has_wrapper_attr", name))


@contextmanager
def without_running_statistics(env: Any) -> Iterator[None]:
    """Refuses a NormalizeObservation, at any depth, whose statistics move inside this block."""

    def counts() -> list[Any]:
        rows = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else ()
        own = [x.obs_rms for each in (env, *rows) for x in layers(each) if "obs_rms" in vars(x)]
        return [getattr(x, "count", 0) for x in (*own, *of_rows(env, "obs_rms"))]

    before = counts()
    yield
    if counts() != before:
        raise UsageError(
            "NormalizeObservation keeps its statistics in the environment, so evaluation, resuming "
            "and predict would lose them. Remove it, as inputs.normalize_obs keeps them with the "
            "agent; or give it fixed statistics, with update_running_mean = False"
        )


def single_spaces(env: Any) -> SimpleNamespace:
    """The spaces of one row of a vector environment."""
    for name in ("num_envs", "single_observation_space", "single_action_space"):
        if getattr(env, name, None) is None:
            raise UsageError(
                f"the vector environment has no {name}: set num_envs, and one row's spaces as "
                "single_observation_space and single_action_space. A PettingZoo game needs no "
                "vector around it: pass the game itself"
            )
    observation = env.single_observation_space
    has_text = any(spaces.is_text(leaf) for _, leaf, _ in spaces.leaves(observation))
    if has_text and isinstance(env.unwrapped, AsyncVectorEnv) and env.unwrapped.shared_memory:
        raise UsageError("AsyncVectorEnv passes text on only with shared_memory=False")
    return SimpleNamespace(observation_space=observation, action_space=env.single_action_space)


def shared_spaces(game: Any) -> SimpleNamespace:
    """The spaces that all of a game's agents have."""
    if not (agents := getattr(game, "possible_agents", None)):
        raise UsageError("a PettingZoo game must list all of its agents in possible_agents")
    shared = {}
    for name in ("observation_space", "action_space"):
        try:
            each = {agent: getattr(game, name)(agent) for agent in agents}
        except (AttributeError, TypeError) as error:
            raise UsageError(f"a PettingZoo game needs a method {name}(agent): {error}") from error
        shared[name] = first = each[agents[0]]
        if others := [f"{agent!r} has {x}" for agent, x in each.items() if x != first]:
            raise UsageError(
                f"the agents share one policy, and so need one {name}, but {agents[0]!r} has "
                f"{first} and {others[0]}. SuperSuit's padding wrappers make them alike"
            )
    return SimpleNamespace(**shared)


def runs_on_host(env: Any) -> bool:
    return isinstance(env, gymnasium.Env | VectorEnv) or is_game(env)


def is_game(env: Any) -> bool:
    return isinstance(env, _pettingzoos("ParallelEnv"))


def _pettingzoos(name: str) -> Any:
    """One of its classes. Where it has not been imported, nothing can be of that class."""
    return getattr(sys.modules.get("pettingzoo"), name, ())


def is_gymnax(env: Any) -> bool:
    return hasattr(env, "default_params") and callable(getattr(env, "observation_space", None))


def require_jax_env(env: Any) -> JaxEnv:
    """What does not run on the host must be a JaxEnv. The error says what else it looks like."""
    name = type(env).__name__
    if hasattr(env, "step_wait"):
        raise UsageError(
            f"{name} is a vector environment, but no gymnasium.vector.VectorEnv. Pass one of "
            "those, or a function that makes a single environment"
        )
    if hasattr(env, "possible_agents") or isinstance(env, _pettingzoos("AECEnv")):
        raise UsageError(
            f"{name} has several agents, but is no pettingzoo.ParallelEnv. For an AEC game, pass "
            "its parallel_env, or convert it with pettingzoo.utils.aec_to_parallel"
        )
    if _takes(getattr(env, "step", None), 1) and not _takes(env.step, 3):
        raise UsageError(f"{name} steps like a gym environment, but is no gymnasium.Env. {PORT}")
    if isinstance(env, type) or not isinstance(env, JaxEnv):
        kinds = "a gymnasium.Env or VectorEnv, a PettingZoo ParallelEnv or a JaxEnv"
        raise UsageError(f"expected {kinds}, but got {name}: {env!r:.80}")
    if not (_takes(env.reset, 1) and _takes(env.step, 3)):
        raise UsageError(f"as a JaxEnv, {name} needs reset(key) and step(key, state, action)")
    return env


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
