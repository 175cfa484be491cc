"""The trainer: a run's whole state is one pytree, and an update is a function of it."""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.agents.agent import Agent
from gtrxl.agents.build import NetworkLike, build_model
from gtrxl.agents.rollout import Actor, Rollout, collect, without_info
from gtrxl.compiled import SharedJit, is_debugging, is_traced
from gtrxl.config.names import label_of
from gtrxl.config.schema import Config
from gtrxl.envs.factory import EnvLike
from gtrxl.envs.vector import VectorEnv
from gtrxl.errors import UsageError
from gtrxl.nn.norms import Moments
from gtrxl.storage.source import with_source
from gtrxl.training import budget
from gtrxl.training.aux_losses import AuxLosses, by_key
from gtrxl.training.devices import ROWS, WHOLE, Devices, all_rows, own_rows
from gtrxl.training.environments import open_both
from gtrxl.training.experience import EpisodeSums, info_metrics
from gtrxl.training.health import blank_health
from gtrxl.training.learner import Learner, State, trained
from gtrxl.training.optimizers import Optimizer, OptimizerLike
from gtrxl.training.seeds import seed_words
from gtrxl.training.settings import AlgorithmLike, Settings, make_algorithm
from gtrxl.training.transfer import Frozen, inherited, overlaid

BLANK_RETURNS: Any = Moments(*np.array([0, 1, 0], np.float32))
_IMPURE = "a gymnasium environment cannot run under jit, scan or vmap; a JAX environment can"


class Trainer:
    """`init`, then `step` for each update, then `agent`.

    On a JAX environment `init` and `step` are pure, so `jit`, `scan` and `vmap` apply. Gymnasium's
    environments keep their own state: step only the latest state, and `close` when done.

    Args:
        env, network, optimizer, algorithm, aux: as for `train`.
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
    ):
        config = config if isinstance(config, Config) else Config.from_dict(config)
        if isinstance(env, str):
            config, env = config.updated({"env.id": env}), None
        config = with_source(config, own_network=network is not None)
        given = {"env": env, "network": network, "optimizer": optimizer, "algorithm": algorithm}
        self.own_parts: dict[str, str | None] = {
            name: label_of(part) for name, part in (given | by_key(aux)).items() if part is not None
        }
        self.config, self.devices = config, Devices(config)
        share = config.rollout.num_envs // jax.process_count()
        self.factory, self.eval_factory = open_both(config, env, share)
        self.spec, self.pure = self.factory.spec, self.factory.jax_env is not None
        self._rows = slice(None) if self.pure else own_rows(config.rollout.num_envs)

        self.model = model = build_model(config, self.spec, network)
        if config.check_memory:
            budget.check_shapes(config, model)
        losses, frozen = AuxLosses(config, model, aux or {}), Frozen(config, model.shapes)
        aux_shapes = jax.eval_shape(losses.init, np.zeros(2, np.uint32))
        self.shapes = {"variables": model.shapes, "aux": aux_shapes, "returns": BLANK_RETURNS}
        self.optimizer = Optimizer(config, optimizer, trained(model.shapes, aux_shapes, frozen))
        self._settings = Settings.of(
            config, make_algorithm(config, self.spec, algorithm), losses.weights
        )
        self._learner = Learner(
            config, model, losses, frozen, self.optimizer, self.devices, self.factory.scores
        )
        learn = self.devices.spread(self._learner.learn, WHOLE, WHOLE)
        self._learn, self._noticed = self.compile(learn), set[str]()

    def init(self, key: Array) -> State:
        """The state before the first update. `train` begins from `jax.random.key(config.seed)`."""
        first = SharedJit(partial(seed_words, count=2))(key)
        variables, aux = self.model.init(first), self._learner.aux.init(first)
        weights = {"variables": variables, "aux": aux, "returns": BLANK_RETURNS}
        return self.start(key, overlaid(weights, self.inherited))

    def step(self, state: State) -> tuple[State, dict[str, Array]]:
        """One update: collect a rollout and learn from it. The metrics have the logged keys.

        It does not raise if the update fails, as compiled code cannot: `check` and `agent` do.
        """
        actor, rollout = self.collect(state)
        info = {}
        if not self.pure:
            info = info_metrics(rollout.steps.transition, self.factory.scores, np)
            rollout = Rollout(rollout.history, without_info(rollout.steps))
            rollout = self.devices.place(all_rows(rollout), WHOLE)
        state, metrics = self.learn(state, rollout)
        return state._replace(actor=actor), metrics | info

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
        notices = health.notices(self.config)
        if health.update > self.config.num_updates and self.config.ppo.anneal_lr:
            notices["schedule"] = "the run is past total_timesteps, where its learning rate is 0"
        for topic in notices.keys() - self._noticed:
            self._noticed.add(topic)
            warnings.warn(notices[topic], stacklevel=2)

    def close(self) -> None:
        """Close gymnasium's environments."""
        self.factory.close()
        self.eval_factory.close()
        if "_env" in vars(self):
            self._env.close()

    # The rest is for the library's own use.

    @cached_property
    def inherited(self) -> dict[str, np.ndarray]:
        """Read only for a new run, so that one that resumes does not need `init_from`."""
        return inherited(self.config, self.shapes, self._learner.frozen)

    def compile(self, function: Callable[..., Any]) -> SharedJit:
        return SharedJit(function, budget.check_program if self.config.check_memory else None)

    def prepare(self) -> None:
        """Begin to compile `step` on other threads, so that `init` can run meanwhile."""
        if self.pure and not is_debugging():
            key, described = jax.ShapeDtypeStruct((2,), "uint32"), self.devices.described
            state = jax.eval_shape(self.start, key, self.shapes)
            actor = described(state.actor, ROWS)
            state = described(state._replace(actor=None), WHOLE)
            _, rollout = self._collect.prepare(state.learner.variables, actor)
            self._learn.prepare(state, described(rollout, ROWS))

    def start(self, key: Array, weights: dict[str, Any]) -> State:
        """A state with these `weights`, which are like `shapes`, and new episodes."""
        if not self.pure and is_traced(key):
            raise UsageError(_IMPURE)
        count, learner = self.config.rollout.num_envs, self._learner
        keys, seeds = SharedJit(partial(_keys_and_seeds, count=count))(key)
        if self.pure:
            env_state, observation = SharedJit(self._env.reset)(seeds)
        else:
            env_state, observation = self._env.reset(seeds := np.asarray(seeds)[self._rows])

        def rest(weights: dict[str, Any], settings: Settings, keys: Array) -> State:
            history = self.model.blank_history(weights["variables"], len(seeds), learner.aux.views)
            return State(
                learner.init(weights, settings, keys[1]),
                (history, keys[2:][self._rows]),
                EpisodeSums.blank(count),
                settings,
                blank_health(self.model, observation),
                jnp.int32(0),
            )

        state = SharedJit(rest)(weights, self._settings, keys)
        return self.place(state._replace(actor=Actor(env_state, observation, *state.actor)))

    def collect(self, state: State) -> tuple[Actor, Rollout]:
        if self.pure:
            return self._collect(state.learner.variables, state.actor)
        if is_traced(state):
            raise UsageError(_IMPURE)
        variables = self.devices.local(state.learner.variables)
        return collect(self.model, variables, state.actor, self._env, self.config.rollout.num_steps)

    def learn(self, state: State, rollout: Rollout) -> tuple[State, dict[str, Array]]:
        return self._learn(state._replace(actor=None), rollout)

    def place(self, state: State) -> State:
        """Put a state on the devices."""
        actor = self.devices.place(state.actor, ROWS) if self.pure else state.actor
        return self.devices.place(state._replace(actor=None), WHOLE)._replace(actor=actor)

    @cached_property
    def _env(self) -> VectorEnv:
        size = len(range(self.config.rollout.num_envs)[self._rows])
        return self.factory.vector(size, self.config.env.async_workers, self.config.seed)

    @cached_property
    def _collect(self) -> SharedJit:
        steps = self.config.rollout.num_steps
        function = partial(collect, self.model, env=self._env, num_steps=steps)
        return self.compile(self.devices.spread(function, (WHOLE, ROWS), ROWS))


def _keys_and_seeds(key: Array, count: int) -> tuple[Array, Array]:
    """Keys for the weights, the learner and each of `count` rows; and a seed for each row."""
    words = seed_words(key, 4 + 3 * count)
    return words[:-count].reshape(-1, 2), words[-count:]
