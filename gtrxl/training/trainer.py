"""The trainer: a run's whole state is one pytree, and an update is a function of it."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl import backend
from gtrxl.agents import rollout
from gtrxl.agents.agent import Agent
from gtrxl.agents.build import NetworkLike, build_model
from gtrxl.agents.model import Carry
from gtrxl.algorithms import PQN, Algorithm, Learner
from gtrxl.compiled import RUN_ONCE, SharedJit, is_debugging, is_traced
from gtrxl.config.learning import AuxConfig
from gtrxl.config.names import label_of
from gtrxl.config.parts import find_part, replaced_by
from gtrxl.config.schema import Config
from gtrxl.data import Trajectory
from gtrxl.data.views import INFO
from gtrxl.envs.factory import EnvLike
from gtrxl.errors import UsageError
from gtrxl.nn.norms import Moments
from gtrxl.storage.source import read_source, with_source
from gtrxl.training import budget
from gtrxl.training.aux_losses import AuxLosses, build_losses, by_key
from gtrxl.training.demonstrations import Demonstrations
from gtrxl.training.devices import ROWS, WHOLE, Devices, all_rows, own_rows, require_dtype
from gtrxl.training.environments import Environments, block_of
from gtrxl.training.experience import ENDS, EpisodeSums, by_task, info_metrics
from gtrxl.training.health import Health
from gtrxl.training.learning import Learning, Metrics, State, trained
from gtrxl.training.optimizers import Optimizer, OptimizerLike
from gtrxl.training.settings import AlgorithmLike, Settings, build_algorithm
from gtrxl.training.transfer import Frozen, inherited, overlaid, source_of

BLANK_RETURNS: Any = Moments(*np.array([0, 1, 0], np.float32))
_IMPURE = "a gymnasium environment cannot run under jit, scan or vmap; a JAX environment can"


class Trainer:
    """`init`, then `step` for each update, then `agent`.

    On a JAX environment `init` and `step` are pure, so `jit`, `scan` and `vmap` apply. Gymnasium's
    environments keep their own state: step only the latest state, and `close` when done.

    The config is read here, where the parts are built, and each part gets its own values.

    Args:
        env, network, optimizer, algorithm, aux, init_from: as for `train`.
        episodes: as for `imitate`, if `algorithm` is "imitation".
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any],
        *,
        env: EnvLike | None = None,
        network: NetworkLike | None = None,
        optimizer: OptimizerLike | None = None,
        algorithm: AlgorithmLike | None = None,
        aux: Mapping[str, Any] | None = None,
        init_from: Any = None,
        episodes: Any = None,
    ):
        config = config if isinstance(config, Config) else Config.from_dict(config)
        if isinstance(env, str):
            config, env = config.updated({"env.id": env}), None
        if algorithm is PQN:  # so that it gets its layer norms
            config, algorithm = config.updated({"algorithm": "pqn"}), None
        config, self._agent = source_of(config, init_from)
        parts = {"env": env, "network": network, "optimizer": optimizer, "algorithm": algorithm}
        passed = {name: x for name, x in (parts | by_key(aux)).items() if x is not None}
        self.own_parts: dict[str, str | None] = {name: label_of(x) for name, x in passed.items()}
        self.own_parts |= {} if episodes is None else {"episodes": "episodes"}
        config = with_source(replaced_by(config, passed), network is not None, self._agent)
        self.config, ppo, shape = config, config.ppo, config.rollout

        seq_len = min(shape.seq_len, shape.num_steps)
        sequences = shape.num_envs * -(-shape.num_steps // seq_len) / ppo.num_minibatches
        blocks = shape.num_envs // sum(block_of(config))
        self.devices = Devices(config.num_devices, blocks, sequences, seq_len)
        imitates = config.algorithm == "imitation"
        self.source = (
            Demonstrations(config, env, episodes) if imitates else Environments(config, env)
        )
        self.spec, self.pure = self.source.spec, self.source.pure
        self._rows = slice(None) if self.pure else own_rows(shape.num_envs)
        self._size, self.stage = len(range(shape.num_envs)[self._rows]), -1

        update = build_algorithm(config, self.spec, algorithm)
        model = build_model(config, self.spec, network)
        self.model = model = replace(model, greedy=update.epsilon_greedy)
        require_dtype(config.core.dtype)
        if config.check_memory:
            budget.check_shapes(model, shape.num_envs, shape.num_steps)
        if not isinstance(update, Algorithm) or model.step_shapes["features"] is None:
            self.config = config = config.without_default_losses()  # which it may not serve
        losses = AuxLosses(build_losses(config, self.spec, by_key(aux)), model)
        self.source.check(model.views | losses.views)
        aux_shapes = jax.eval_shape(losses.init, np.zeros(2, np.uint32))
        self.shapes = {"variables": model.shapes, "aux": aux_shapes, "returns": BLANK_RETURNS}
        frozen = Frozen(config.freeze, model.shapes)
        self.optimizer = Optimizer(
            optimizer or find_part("optimizer.kind", config.optimizer.kind),
            config.optimizer.kwargs,
            trained(model.shapes, aux_shapes, frozen),
        )
        self._learning = Learning(
            model=model,
            algorithm=update,
            aux=losses,
            frozen=frozen,
            optimizer=self.optimizer,
            learner=partial(
                Learner,
                seq_len=seq_len,
                layout=shape.layout,
                update_epochs=ppo.update_epochs,
                num_minibatches=ppo.num_minibatches,
                chunk_size=budget.chunk_size(
                    model.network.span, seq_len, sequences, self.devices.count
                ),
                axis=self.devices.axis,
                fixed_loops=backend.on_accelerator(),
            ),
            scores=self.source.scores,
            rows=self.source.rows(shape.num_envs),
            normalize_reward=ppo.normalize_reward,
            bootstrap_truncated=config.env.bootstrap_truncated,
            batch_size=config.batch_size * (1 if config.total_timesteps < 2**31 else 1.0),
        )
        sections = {name: config.aux.get(name, AuxConfig()) for name in losses.modules}
        self._settings = Settings.of(ppo, self._learning.algorithm, sections, config.num_updates)
        self._learn = self.compile(self.devices.spread(self._learning.learn, WHOLE, WHOLE))
        self._noticed = set[str]()

    def init(self, key: Array) -> State:
        """The state before the first update. `train` begins from `jax.random.key(config.seed)`."""
        weights_key, key = jax.random.key_data(jax.random.split(key))
        variables, aux = (
            self.model.init(weights_key),
            SharedJit(self._learning.aux.init, options=RUN_ONCE)(weights_key),
        )
        weights = {"variables": variables, "aux": aux, "returns": BLANK_RETURNS}
        return self.start(key, overlaid(weights, self.inherited))

    def step(self, state: State) -> tuple[State, Metrics]:
        """One update: collect a rollout and learn from it. The metrics have the logged keys.

        It does not raise if the update fails, as compiled code cannot: `check` and `agent` do.
        """
        if self.config.env.curriculum.values and self.stage < 0:
            raise UsageError("env.curriculum follows the logged metrics, so it needs gtrxl.train")
        actor, trajectory = self.collect(state)
        info: Metrics = {}
        if not self.pure:
            trajectory, info = self._for_devices(trajectory)
        state, metrics = self._learn(state._replace(actor=None), trajectory)
        return state._replace(actor=actor), self.source.logged(metrics | info)

    def agent(self, state: State) -> Agent:
        """A snapshot of the state's weights, after a `check`."""
        self.check(state)
        variables = self.devices.local(state.learner.variables)
        return Agent(self.config, variables, self.model, self.own_parts)

    def check(self, state: State) -> None:
        """Raise if any update so far has failed, and give each notice once."""
        if is_traced(state) or state.update.ndim:
            raise UsageError(
                "this needs the state of one run, outside jit and vmap. Of many, take one with "
                "jax.tree.map(lambda x: x[i], states)"
            )
        health = jax.device_get(state.health)
        health.require()
        exact = self.config.core.dtype == "float32"
        limit = 0.1 if not exact else 1e-4 if jax.default_backend() == "cpu" else 1e-2
        if health.replay_error > limit:
            self._notice(
                "replay",
                f"losses/replay_error is {health.replay_error:.2g} in update {health.update}, "
                f"above {limit:g}: the learner does not reproduce the actor. Do the core's step "
                "and __call__ agree? gtrxl.testing.check_core tells.",
            )
        if health.update > self.config.num_updates and self.config.ppo.anneal_lr:
            self._notice("rate", "the run is past total_timesteps, where its learning rate is 0")

    def close(self) -> None:
        """Close gymnasium's environments."""
        self.source.close()

    # The rest is for the library's own use.

    @cached_property
    def inherited(self) -> dict[str, np.ndarray]:
        """Read only for a new run, so that one that resumes does not need `init_from`."""
        if not (self._agent or self.config.init_from):
            return {}
        arrays = (self._agent or read_source(self.config))[1].arrays
        return inherited(
            self.config.init_from or "the agent", arrays, self.shapes, self._learning.frozen
        )

    def compile(self, function: Callable[..., Any]) -> SharedJit:
        return SharedJit(function, budget.check_program if self.config.check_memory else None)

    def prepare(self) -> None:
        """Begin to compile `step` on other threads, so that `init` can run meanwhile."""
        if self.pure and not is_debugging():
            key, described = jax.ShapeDtypeStruct((2,), "uint32"), self.devices.described
            state = jax.eval_shape(self.start, key, self.shapes)
            actor = described(state.actor, ROWS)
            state = described(state._replace(actor=None), WHOLE)
            _, trajectory = self._collect.prepare(self._acting(state), actor)
            self._learn.prepare(state, described(trajectory, ROWS))

    def start(self, key: Array, weights: dict[str, Any]) -> State:
        """A state with these `weights`, which are like `shapes`, and new episodes."""
        if not self.pure and is_traced(key):
            raise UsageError(_IMPURE)
        state, seeds = self._start(key, weights, self._settings)
        env_state, observation = self.source.reset(seeds)
        return self.place(state._replace(actor=rollout.Actor(env_state, observation, state.actor)))

    def enter(self, stage: int) -> None:
        """Act at this stage of the curriculum from the next `start` or `restart` on."""
        self.stage = stage
        self.source.enter(stage)
        vars(self).pop("_collect", None)

    def restart(self, state: State) -> State:
        """With new episodes."""
        key: Any = np.array([state.update, self.config.seed], np.uint32)
        fresh = self.start(key, {name: getattr(state.learner, name) for name in self.shapes})
        return state._replace(actor=fresh.actor, episodes=fresh.episodes)

    def collect(self, state: State) -> tuple[rollout.Actor, Trajectory]:
        if self.pure:
            return self._collect(self._acting(state), state.actor)
        if is_traced(state):
            raise UsageError(_IMPURE)
        return self._rollout(self.devices.local(self._acting(state)), state.actor)

    def place(self, state: State) -> State:
        """Put a state on the devices."""
        actor = self.devices.place(state.actor, ROWS) if self.pure else state.actor
        return self.devices.place(state._replace(actor=None), WHOLE)._replace(actor=actor)

    @cached_property
    def _start(self) -> SharedJit:
        learning, shape = (
            self._learning,
            (self.config.rollout.num_envs, self.config.rollout.num_steps),
        )

        def start(key: Array, weights: dict[str, Any], settings: Settings) -> tuple[State, Array]:
            """With a carry for an actor; and the seed of each of this host's rows."""
            keys = jax.random.key_data(jax.random.split(key, 1 + 2 * shape[0]))
            acting, seeds = (keys[first::2][self._rows] for first in (1, 2))
            learner = learning.init(weights, settings, keys[0], shape)
            carry = Carry(self.model.blank_history(len(seeds), learning.views), None, acting)
            blank, zero = self.model.blank_trajectory({}, 1, 1), jnp.int32(0)
            health = Health.of(zero, rollout.faults(self.spec, blank), blank, learner, {})
            health, episodes = jax.tree.map(jnp.zeros_like, health), EpisodeSums.blank(shape[0])
            return State(learner, carry, episodes, settings, health, zero), seeds[:, 0]

        return SharedJit(start, options=RUN_ONCE)

    def _acting(self, state: State) -> tuple[Any, ...]:
        """What the actor needs of a state: the variables, and what gives its epsilon."""
        return state.learner.variables, state.settings, state.update

    def _rollout(self, acting: Any, actor: rollout.Actor) -> tuple[rollout.Actor, Trajectory]:
        variables, settings, update = acting
        how: dict[str, Any] = {"extras": ("features",) if settings.aux_bonuses else ()}
        if self._learning.algorithm.epsilon_greedy:
            how["epsilon"] = settings.at(update).algorithm["epsilon"]
        play = partial(self.source.play, self.model, variables, **how)
        return rollout.collect(self.model, variables, actor, play)

    @cached_property
    def _collect(self) -> SharedJit:
        return self.compile(self.devices.spread(self._rollout, (WHOLE, ROWS), ROWS))

    def _for_devices(self, trajectory: Trajectory) -> tuple[Trajectory, dict[str, Any]]:
        """A gymnasium rollout with every host's rows, and the metrics of its `info`.

        The keys of `info` may vary, so only those that a view reads go on to be compiled.
        """
        columns = dict(trajectory.columns)
        of_task = partial(info_metrics, self.source.scores, np)
        needed = {name: x for name, x in columns.items() if name.startswith(INFO) or name in ENDS}
        metrics = by_task(of_task, self.source.rows(self._size), needed)
        info, unknown = rollout.split_info(columns), np.full(trajectory.position.shape, np.nan, "f")
        for name in {view.column for view in self._learning.views.values()}:
            if name.startswith(INFO):
                columns[name] = info.get(name, unknown)
                if name not in info:
                    self._notice(name, f"a view reads {name}, but a whole rollout had none")
        return self.devices.place(all_rows(replace(trajectory, columns=columns)), WHOLE), metrics

    def _notice(self, topic: str, message: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            warnings.warn(message, stacklevel=3)
