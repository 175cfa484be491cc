"""A trained policy, to act with outside the trainer."""

import dataclasses
import re
import secrets
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from flax.traverse_util import flatten_dict
from jax import Array

from gtrxl.agents import step as pure
from gtrxl.agents import weights
from gtrxl.agents.model import Carry, Model
from gtrxl.agents.opening import open_player
from gtrxl.agents.trace import Trace, trace
from gtrxl.config.schema import Config
from gtrxl.data import History
from gtrxl.envs import Spec, spaces
from gtrxl.envs.factory import EnvLike
from gtrxl.envs.spec import raise_faults
from gtrxl.envs.vector import Observation
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.nn import Core
from gtrxl.nn.stack import members, with_members
from gtrxl.storage.checkpoint import Checkpoint
from gtrxl.storage.files import PathLike


@struct.dataclass
class AgentState:
    """What `predict` carries between steps. Its layout is private."""

    history: History
    cache: PyTree
    key: Array
    owner: int = struct.field(pytree_node=False)  # the agent whose weights built the cache


@dataclass(frozen=True, eq=False, repr=False)
class Agent:
    """An immutable snapshot: the network, its variables and the config that trained them."""

    config: Config
    variables: PyTree
    _model: Model
    _own_parts: Mapping[str, str | None] = field(default_factory=dict)  # as in a checkpoint
    _id: int = field(default_factory=lambda: secrets.randbits(62), init=False)

    @property
    def model(self) -> Model:
        """For the library's own use: the network with its views served."""
        return self._model

    @property
    def spec(self) -> Spec:
        """Holds `observation_space` and `action_space`."""
        return self._model.spec

    @property
    def network(self) -> Any:
        return self._model.network

    @property
    def num_params(self) -> int:
        """Trainable parameters."""
        return _count(self.variables["params"])

    @property
    def num_statistics(self) -> int:
        """Non-trainable parameters: the normalisers' statistics."""
        return _count(self.variables) - self.num_params

    def predict(
        self,
        obs: Any,
        state: AgentState | None = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        reward: Any = None,
        action_mask: Any = None,
        key: Array | int | None = None,
    ) -> tuple[Any, AgentState]:
        """The action for one observation or a batch, and the state to pass to the next call.

        Args:
            state: None begins an episode in every row.
            episode_start: true in the rows whose observation begins an episode.
            reward: of the step before; needed where `inputs.prev_rewards` is on.
            action_mask: needed where the environment gives its mask in `info`.
            key: seeds this sample and those that follow; by default they are unpredictable.
        """
        batch = spaces.batch_shape(self.spec.raw_observation_space, obs)
        if reward is None and "reward" in _columns(state) and not np.all(episode_start):
            raise UsageError("this agent sees earlier rewards, so predict needs reward=")
        observation = self._observation(obs, batch, episode_start, reward, action_mask, np)
        raise_faults(self.spec.faults(observation.obs, observation.reward, observation.mask))
        state = self._ready(state, len(observation.reward))
        if isinstance(key, int | np.integer):
            key = jax.random.PRNGKey(key)
        elif key is not None and np.ndim(key) == 0:
            key = jax.random.key_data(key)
        carry = Carry(state.history, state.cache, state.key if key is None else key)
        step = self._model.jit(_predict, deterministic=bool(deterministic))
        action, (history, cache, carried) = step(self.variables, carry, observation)
        action, state = self.spec.on_host(action), AgentState(history, cache, carried, self._id)
        return action if batch else spaces.unstack(self.spec.action_space, action, 1)[0], state

    def initial_state(self, batch_size: int | None = None) -> pure.StepState:
        """The blank state for `step`, all zeros: of a batch, or by default of one observation."""
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"batch_size is {batch_size}, expected at least 1")
        state = pure.blank_state(self._model, self.variables, batch_size or 1)
        return state if batch_size else jax.tree.map(lambda x: x[0], state)

    def step(
        self,
        obs: Any,
        state: pure.StepState,
        episode_start: Any = False,
        *,
        reward: Any = None,
        action_mask: Any = None,
        key: Array | None = None,
    ) -> tuple[pure.StepOutput, pure.StepState]:
        """`predict` as a pure function, for `jit`, `scan` and `vmap`. It checks shapes, not values.

        Returns the `action`, the `policy` and the `value`; and the next state.

        Args:
            state: from `initial_state` or the step before. It holds for these weights only.
            key: samples the action. Without one it is the likeliest.
        """
        if not isinstance(state, pure.StepState):
            raise UsageError(
                f"state must come from initial_state or step, not {type(state).__name__}"
            )
        if reward is None and "reward" in state.history.columns:
            raise UsageError("this agent sees earlier rewards, so step needs reward=")
        batch = jnp.shape(state.history.position)
        observation = self._observation(obs, batch, episode_start, reward, action_mask, jnp)
        state = state if batch else jax.tree.map(lambda x: x[None], state)
        key = None if key is None else jax.random.key_data(key)
        result = self._model.jit(pure.step)(self.variables, state, observation, key)
        return result if batch else jax.tree.map(lambda x: x[0], result)

    def trace(
        self,
        env: EnvLike,
        *,
        seed: int = 0,
        deterministic: bool = True,
        max_steps: int = 10_000,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> Trace:
        """Record one episode, or its first `max_steps`, from the inside."""
        with closing(open_player(self, env, env_kwargs, 1)) as player:
            return trace(player, self, seed, deterministic, max_steps)

    def with_variables(self, variables: PyTree) -> "Agent":
        """An agent with a copy of other `variables`, such as an average of several agents'."""
        return dataclasses.replace(self, variables=weights.checked(variables, self._model.shapes))

    def save(self, folder: PathLike) -> Path:
        """Write it to a new folder, which `load`, `evaluate`, `export` and `init_from` take."""
        return weights.write(self.config, self._checkpoint(), Path(folder).expanduser())

    def _checkpoint(self) -> Checkpoint:
        return weights.as_checkpoint(self.variables, self._model, self._own_parts)

    def with_memory_length(self, memory_length: int) -> "Agent":
        """The same weights with another window. In a stack, a shorter window does not grow."""
        if not (lengths := windows(self)):
            raise UsageError("this agent's core has no memory_length")
        wanted = self.config.updated({"core.memory_length": memory_length}).core.memory_length

        def length(before: int) -> int:
            return wanted if before >= max(lengths) else min(wanted, before)

        def resized(core: Any) -> Any:
            if not hasattr(core, "memory_length"):
                return core
            return dataclasses.replace(core, memory_length=length(core.memory_length))

        settings = self.config.flat()
        keys = (key for key in settings if re.fullmatch(r"core\.(.*\.)?memory.length", key))
        config = self.config.updated({key: length(int(settings[key])) for key in keys})
        cores = {name: getattr(self.network, name, None) for name in ("core", "critic_core")}
        cores = {name: with_members(core, resized) for name, core in cores.items() if core}
        model = dataclasses.replace(self._model, network=dataclasses.replace(self.network, **cores))
        return dataclasses.replace(self, config=config, _model=model)

    def summary(self) -> str:
        """A table of the layers, with their arrays' shapes and sizes."""
        layers: dict[str, dict[str, Any]] = {}
        for (_, *path, name), array in flatten_dict(self.variables).items():
            layers.setdefault("/".join(path), {})[name] = array
        width = max(map(len, layers))
        lines = [
            f"{path:<{width}} {_count(arrays):>10,}  "
            + ", ".join(f"{name}{list(array.shape)}" for name, array in arrays.items())
            for path, arrays in sorted(layers.items())
        ]
        return "\n".join([*lines, describe_size(self)])

    def __repr__(self) -> str:
        spec = self.spec
        return (
            f"Agent({self.config.core.kind} core; sees {spec.observation_space}; "
            f"does {spec.action_space}; {describe_size(self)})"
        )

    def _repr_markdown_(self) -> str:
        return f"`{self!r}`\n\n```text\n{self.summary()}\n```"

    def _ready(self, state: AgentState | None, rows: int) -> AgentState:
        """A state whose cache holds for this agent's weights."""
        if not isinstance(state, AgentState | None):
            raise UsageError(f"state must be None or come from predict, not {type(state).__name__}")
        if state and state.owner == self._id and state.history.position.shape == (rows,):
            return state
        history = self._model.jit(Model.blank_history, batch_size=rows)()
        key: Any = np.random.SeedSequence().generate_state(2)
        if state is not None:
            got, wanted = ([x.shape for x in jax.tree.leaves(h)] for h in (state.history, history))
            if got != wanted:
                raise UsageError(
                    f"the state holds arrays of shapes {got}, but for a batch of {rows} this "
                    f"agent expects {wanted}. Pass state=None to begin again."
                )
            history, key = state.history, state.key
        cache = self._model.jit(Model.prefill)(self.variables, history)
        return AgentState(history, cache, key, self._id)

    def _observation(
        self, obs: Any, batch: tuple[int, ...], episode_start: Any, reward: Any, mask: Any, xp: Any
    ) -> Observation:
        spec, rows = self.spec, batch[0] if batch else 1
        obs = spaces.conform(spec.raw_observation_space, obs, batch, xp)
        if mask is None and spec.mask_in == "info":
            raise UsageError("this agent was trained with masks, so it needs action_mask=")
        if mask is None and spec.mask_in == "obs":
            mask = obs[spec.mask_key]
        mask = None if mask is None else spec.flat_mask(mask, batch, xp)
        if not batch:
            obs, mask = jax.tree.map(lambda x: x[None], (obs, mask))
        reward = _per_row("reward", reward, rows, np.float32, xp)
        start = _per_row("episode_start", episode_start, rows, bool, xp)
        return Observation(obs, mask, reward, start)


def require_agent(function: str, agent: object) -> None:
    if not isinstance(agent, Agent):
        raise UsageError(f"{function} takes an agent, such as run.agent, but got {agent!r:.80}")


def windows(agent: Agent) -> list[int]:
    """The `memory_length` of each of the actor's cores that has one."""
    cores = members(getattr(agent.network, "core", Core()))
    return [core.memory_length for core in cores if hasattr(core, "memory_length")]


def describe_size(agent: Agent) -> str:
    return f"{agent.num_params:,} trainable and {agent.num_statistics:,} non-trainable parameters"


def _predict(
    model: Model, variables: PyTree, carry: Carry, observation: Observation, deterministic: bool
) -> tuple[Any, Carry]:
    carry, step = model.act(variables, carry, observation, deterministic=deterministic)
    return step["action"], carry


def _columns(state: Any) -> Any:
    return state.history.columns if isinstance(state, AgentState) else ()


def _per_row(name: str, value: Any, rows: int, dtype: Any, xp: Any) -> Any:
    array = xp.asarray(0 if value is None else value, dtype)
    if array.shape not in ((), (rows,)):
        raise UsageError(f"{name} has shape {array.shape}, expected {(rows,)}")
    return xp.full(rows, array)


def _count(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
