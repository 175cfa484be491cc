"""From an id, a function or a JAX environment to a batch of environments."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium
from gymnasium.vector import SyncVectorEnv

from gtrxl.config.names import import_name
from gtrxl.envs import foreign, masks, spaces, suites
from gtrxl.envs import info as infos
from gtrxl.envs.copies import Copies
from gtrxl.envs.gym_vector import GymVector, Use, seeded_reset
from gtrxl.envs.gymnax import Gymnax
from gtrxl.envs.jax_env import JaxEnv, checked
from gtrxl.envs.lease import Lease, borrowed_by
from gtrxl.envs.meta import GymEpisodes, JaxEpisodes, return_keys
from gtrxl.envs.pool import Pool, is_pool
from gtrxl.envs.privileged import space_of
from gtrxl.envs.rows import Single, first_agent
from gtrxl.envs.sandbox import Sandbox
from gtrxl.envs.spec import Spec
from gtrxl.envs.vector import VectorEnv
from gtrxl.errors import UsageError

if TYPE_CHECKING:
    from gtrxl.config.environment import EnvConfig

EnvLike = str | JaxEnv | gymnasium.vector.VectorEnv | foreign.ParallelGame | Callable[..., Any]

# The start of an id: the module that registers it with gymnasium, and the package that has it.
FAMILIES = {
    "popgym-": ("popgym", "popgym"),
    "MiniGrid-": ("minigrid", "minigrid"),
    "BabyAI-": ("minigrid", "minigrid"),
    "ALE/": ("ale_py", "ale-py"),
    "gtrxl/": ("gtrxl.tasks", "gtrxl"),
}


@dataclass(frozen=True)
class EnvFactory:
    """An environment that is known to work, from which batches are made."""

    spec: Spec
    keys: tuple[str, ...]  # that could be privileged: of its observation, and numbers in its info
    jax_env: JaxEnv | None = None
    make: Callable[[], Lease] | None = None
    episodes_per_task: int = 1
    batched: bool = False  # whether `make` gives a vector environment
    size: int | None = None  # its number of rows, unless it can have any
    agents: int = 1  # the rows that each copy of a game takes
    use: Use = "bootstrapping"
    spare: list[Lease] = field(default_factory=list, compare=False)  # left open by `open_as`
    reported: set[str] = field(default_factory=set, compare=False)  # info that is not logged

    def vector(self, size: int, workers: bool = False, seed: int = 0) -> VectorEnv:
        """`seed` is for what environments draw from the global generators as they are made."""
        self.require(size, workers)
        if self.jax_env is not None:
            from gtrxl.envs.jax_vector import JaxVector

            return JaxVector(self.jax_env, self.spec, self.reported)
        assert self.make is not None
        env: Any = Copies(self.spec, size, self.agents)
        with ExitStack() as stack:
            stack.callback(env.close)
            if self.batched:
                with Sandbox(seed):
                    theirs = stack.enter_context(closing(self.lease())).env
                if type(theirs) is SyncVectorEnv:  # which adds nothing to its rows
                    env.here = [Single(row, self.spec) for row in theirs.envs]
                else:
                    env = _steppable(theirs)
            else:
                if not workers:
                    env.open_here(self.lease, seed)
                self.close()  # a worker may need what the spare one holds
                env.open_in_workers(self.make, seed)
            return GymVector(env, self.spec, stack.pop_all().close, self.use, self.reported)

    def require(self, size: int, workers: bool) -> None:
        """Refuse a batch that cannot be made."""
        if workers and (self.batched or self.jax_env is not None):
            kind = "is a vector environment" if self.batched else "runs in JAX"
            raise UsageError(f"env.async_workers is for gymnasium environments; this one {kind}")
        if self.size not in (None, size):
            raise UsageError(
                f"the vector environment has {self.size} rows, but rollout.num_envs asks for {size}"
            )
        if size % self.agents:
            raise UsageError(
                f"each of the game's {self.agents} agents takes a row, so rollout.num_envs must be "
                f"a multiple of {self.agents}, not {size}"
            )

    def require_privileged(self, keys: Iterable[str]) -> None:
        if missing := [key for key in keys if key not in self.spec.privileged_space.spaces]:
            raise UsageError(
                f"the privileged key {missing[0]!r} is in neither the observation nor the info of "
                f"a reset, whose keys are {list(self.keys)}. (A warm start takes env.privileged "
                "from its source, unless you set it.)"
            )

    def scores(self, means: Mapping[str, Any]) -> dict[str, Any]:
        """What follows from the means of `info` over many episodes, as a suite's score does."""
        env = self.jax_env.env if isinstance(self.jax_env, JaxEpisodes) else self.jax_env
        found = dict(env.scores(means)) if env and hasattr(env, "scores") else {}
        keys = return_keys(self.episodes_per_task) if self.episodes_per_task > 1 else []
        return found | {key: means.get(key, math.nan) for key in keys}

    def lease(self) -> Lease:
        """One environment that is not in JAX, for the caller to close."""
        assert self.make is not None
        return self.spare.pop() if self.spare else self.make()

    def close(self) -> None:
        """Closes the environment that `open_as` left open, if no batch has taken it."""
        while self.spare:
            self.spare.pop().close()


def open_as(options: "EnvConfig", env: EnvLike, kwargs: Mapping[str, Any]) -> EnvFactory:
    """Make one environment and reset it, to learn how a run with these options reads it."""
    maker = _maker(_find(env) if isinstance(env, str) else env, kwargs)
    make, sandbox = partial(_make, maker, str(env), dict(kwargs)), Sandbox(0)
    borrowed, untouched = borrowed_by(maker), sandbox.fingerprint()
    with sandbox:
        made = make()
    if isinstance(env, str):
        made = _built_in_task(made) or made
    if not foreign.runs_on_host(made):
        return _open_jax(made, options)
    # This one is closed again, and the rows are made under the run's seed. But a function may
    # return the same one every time. Unless it is plainly new, it stays open for the first row.
    is_new = isinstance(maker, type) or getattr(maker, "func", None) is gymnasium.make
    is_new |= sandbox.fingerprint() != untouched
    episodes = options.episodes_per_task
    with ExitStack() as stack:
        lease = stack.enter_context(closing(_leased(lambda: made, borrowed, episodes)))
        with sandbox, foreign.without_running_statistics(lease.env):
            factory = _probe(lease.env, options)
        if not (is_new or lease.id in borrowed):
            factory.spare.append(lease)
            stack.pop_all()
    use: Use = "bootstrapping" if options.bootstrap_truncated else "training"
    make = partial(_leased, make, borrowed, episodes)
    return replace(factory, make=make, episodes_per_task=episodes, use=use)


def _factory(env: Any, info: Mapping[str, Any], options: "EnvConfig", **more: Any) -> EnvFactory:
    """From an environment's spaces, and the `info` of its reset."""
    reading = options.num_symbols, options.text_features, options.privileged
    spec = Spec.of(env, info, options.action_mask_key, *reading)
    keys = [key for key, _ in spaces.children(spec.whole_observation_space) or ()]
    keys += [key for key, value in info.items() if space_of(value) is not None]
    skipped = masks.candidates(spec.mask_key)
    return EnvFactory(spec, tuple(k for k in keys if type(k) is str and k not in skipped), **more)


def _leased(make: Callable[[], Any], borrowed: set[int], episodes: int) -> Lease:
    lease = Lease(make(), borrowed)
    if episodes > 1:
        lease.env = GymEpisodes(lease.env, episodes)
    return lease


def _probe(env: Any, options: "EnvConfig") -> EnvFactory:
    """What a reset shows of a game, a single environment or a vector of them."""
    if foreign.is_game(env):
        row = foreign.shared_spaces(env)
        info = foreign.checked_reset(env, seed=0)[1].get(first_agent(env)) or {}
        return _factory(row, info, options, agents=len(env.possible_agents))
    if not isinstance(env, gymnasium.vector.VectorEnv):
        info = {masks.METHOD: None} if env.has_wrapper_attr(masks.METHOD) else {}
        return _factory(env, {**info, **foreign.checked_reset(env, seed=0)[1]}, options)
    row = foreign.single_spaces(stepped := _steppable(env))
    info = infos.by_row(seeded_reset(stepped, range(env.num_envs))[1], env.num_envs)[0]
    info |= {masks.METHOD: None} if foreign.masks_of_rows(env) else {}
    size = None if type(env) is Pool else env.num_envs
    return _factory(row, info, options, batched=True, size=size)


def _steppable(env: Any) -> Any:
    return Pool(env) if is_pool(env) and type(env) is not Pool else env


def _open_jax(env: Any, options: "EnvConfig") -> EnvFactory:
    import jax

    if isinstance(env, tuple) and len(env) == 2 and foreign.is_gymnax(env[0]):
        env = Gymnax(*env)
    env = foreign.require_jax_env(Gymnax(env) if foreign.is_gymnax(env) else env)
    info: dict[str, Any] = {}
    key = jax.ShapeDtypeStruct((2,), "uint32")
    jax.eval_shape(lambda key: info.update(checked("reset", env.reset(key))[1].info), key)
    spec, own = _factory(env, info, options).spec, env.env if isinstance(env, Gymnax) else env
    if hasattr(own, masks.METHOD) and spec.mask_key and spec.choices and not spec.mask_in:
        raise UsageError(
            f"an environment in JAX cannot give its masks by a method {masks.METHOD}: put the mask "
            f"under {spec.mask_key!r} in its observation, or in the info of every TimeStep. "
            "To train without masks, set env.action_mask_key = null"
        )
    if (episodes := options.episodes_per_task) > 1:
        env = JaxEpisodes(env, episodes)
    return _factory(env, info, options, jax_env=env, episodes_per_task=episodes)


def _maker(env: Any, kwargs: Mapping[str, Any]) -> Callable[..., Any]:
    if callable(env):
        return env
    if kwargs:
        raise UsageError("env.kwargs cannot apply to an environment that is already made")
    if isinstance(env, gymnasium.Env) and not isinstance(env, gymnasium.vector.VectorEnv):
        raise UsageError("pass a function that makes a new gymnasium.Env, not an environment")
    return partial(_copy_of, env) if foreign.is_game(env) else lambda: env


def _copy_of(game: Any) -> Any:
    try:
        return deepcopy(game)
    except Exception as error:
        advice = "pass a function that makes a new one"
        raise UsageError(f"the game cannot be copied ({error!r}): {advice}") from error


def _make(maker: Callable[..., Any], name: str, kwargs: dict[str, Any]) -> Any:
    try:
        return maker(**kwargs)
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"cannot make the environment {name}: {error}") from error
    except (TypeError, ValueError, LookupError, AssertionError) as error:
        if isinstance(error, TypeError) and "gymnasium.Env" in str(error):
            raise UsageError(f"{name} is no gymnasium.Env. {foreign.PORT}") from error
        if not kwargs:
            raise
        reason = f"{type(error).__name__}: {error}"
        raise UsageError(f"cannot make {name} with env.kwargs {kwargs}: {reason}") from error


def _find(name: str) -> Any:
    if ":" in name and (found := import_name(name)) is not None:
        return found
    if ":" not in name and name not in gymnasium.registry:
        if (found := suites.find(name)) is not None:
            return found
        for start, (module, package) in FAMILIES.items():
            if name.startswith(start):
                try:
                    import_module(module)
                except ImportError:
                    raise UsageError(f"{name} needs a package: pip install {package}") from None
    # A worker gets the registry's entry, as it may not know an id that was registered here.
    return partial(gymnasium.make, gymnasium.registry.get(name, name), disable_env_checker=True)


def _built_in_task(env: Any) -> JaxEnv | None:
    """The JAX form of a task that gymnasium made, if no wrapper changes what it does."""
    *wrappers, inner = foreign.layers(env)
    is_bare = all(isinstance(x, gymnasium.wrappers.OrderEnforcing) for x in wrappers)
    task = getattr(inner, "jax_env", None) if isinstance(inner, gymnasium.Env) else None
    return task if is_bare and isinstance(task, JaxEnv) else None
