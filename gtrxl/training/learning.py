"""The learning half of an update, as a pure function of a rollout."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.agents import rollout
from gtrxl.agents.model import Model
from gtrxl.algorithms import Experience, Learner, Update
from gtrxl.data import SequenceBatch, Trajectory, View, make_sequences, plan_sequences
from gtrxl.data.views import INFO
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.nn.norms import Moments
from gtrxl.ppo import standardize
from gtrxl.training import experience
from gtrxl.training.aux_losses import AuxLosses
from gtrxl.training.experience import EpisodeSums, by_task, episode_metrics, info_metrics
from gtrxl.training.health import Health
from gtrxl.training.optimizers import Optimizer
from gtrxl.training.settings import Settings
from gtrxl.training.transfer import Frozen

AUX = "aux_losses"
Metrics = dict[str, Array]


class TrainState(NamedTuple):
    variables: PyTree
    aux: dict[str, PyTree]  # each auxiliary loss's parameters
    returns: Moments  # of the discounted return, by whose deviation rewards are divided
    opt_state: PyTree
    algorithm: dict[str, Any]  # its state
    key: Array


class State(NamedTuple):
    """All of a run, as one pytree. Its layout is private, but names a checkpoint's arrays."""

    learner: TrainState
    actor: Any  # an Actor; None on the way through `learn`
    episodes: EpisodeSums
    settings: Settings
    health: Health
    update: Array  # finished updates


@dataclass(frozen=True)
class Learning:
    """The parts, and the settings that fix shapes and code paths. The numbers are in the state.

    Attributes:
        learner: makes a `Learner` that already has the settings of batching.
        scores, rows: by the name of the task. A lone task has no name, and no entry in `rows`.
        batch_size: steps in an update; a float if their total would overflow an int32.
    """

    model: Model
    algorithm: Update
    aux: AuxLosses
    frozen: Frozen
    optimizer: Optimizer
    learner: partial[Learner]
    scores: Mapping[str, experience.Scores]
    rows: Mapping[str, Any]
    normalize_reward: bool
    bootstrap_truncated: bool
    batch_size: float

    @cached_property
    def views(self) -> dict[str, View]:
        return self.model.views | self.aux.views | dict(self.algorithm.views)

    def init(
        self, weights: dict[str, PyTree], settings: Settings, key: Array, shape: tuple[int, int]
    ) -> TrainState:
        """`weights` holds "variables", "aux" and "returns". A rollout has this `shape`."""
        now, params = settings.at(0), trained(weights["variables"], weights["aux"], self.frozen)
        blank = self.model.blank_trajectory(self.views, *shape)
        own = replace(self.algorithm, **now.algorithm).init(params, blank)
        opt_state = self.optimizer.at(now.learning_rate).init(params)
        return TrainState(
            **weights, opt_state=opt_state, algorithm=jax.tree.map(_typed, own), key=key
        )

    def learn(self, state: State, steps: Trajectory) -> tuple[State, Metrics]:
        old, now, update = state.learner, state.settings.at(state.update), state.update + 1
        ended = steps["terminated"] | steps["truncated"]
        episodes, sums = state.episodes.through(steps["reward"], ended, now.gamma)
        metrics = by_task(partial(info_metrics, self.scores, jnp), self.rows, steps.columns)
        metrics |= by_task(episode_metrics, self.rows, steps.columns, sums)
        faults = rollout.faults(self.model.spec, steps)
        features, learner = steps.columns.get("features"), self._learner(old, now)
        steps, returns = self._completed(steps, old, sums)
        if now.aux_bonuses:
            bonus = self._bonus(steps, features, learner, now)
            steps = steps.with_columns(scaled_reward=steps["scaled_reward"] + bonus)

        key, update_key = jax.random.split(old.key)
        algorithm = replace(self.algorithm, **now.algorithm, state=old.algorithm)
        after, learner, terms = algorithm.update(learner, steps, update_key)

        variables, aux = self._variables(learner.params, old)
        if "batch_stats" in variables:
            variables["batch_stats"] = self._statistics(variables, steps, learner)
        new = TrainState(variables, aux, returns, learner.opt_state, after.state, key)

        metrics |= state.settings.logged(now, self.optimizer.follows_rate) | {
            "global_step": update * self.batch_size,
            "losses/explained_variance": _explained_variance(steps, now),
            "losses/grad_norm": learner.grad_norm,
        }
        metrics |= self._logged_by(algorithm, terms, metrics)
        health = state.health.then(Health.of(update, faults, steps, new, metrics))
        return State(new, None, episodes, state.settings, health, update), metrics

    def _completed(
        self, steps: Trajectory, old: TrainState, sums: EpisodeSums
    ) -> tuple[Trajectory, Moments]:
        """With the columns of `Model.blank_trajectory`; and the statistics that scaled rewards."""
        reward, returns = steps["reward"], old.returns
        real = jnp.ones(reward.shape, bool) if steps["idle"] is None else ~steps["idle"]
        if self.normalize_reward:
            returns = returns.merge(Moments.of(sums.discounted, valid=real))
        if not self.bootstrap_truncated:
            steps = steps.with_columns(terminated=steps["terminated"] | steps["truncated"])
        size = abs(reward).max()  # dividing by it first makes tiny rewards count
        steps = steps.with_columns(
            real=real,
            scaled_reward=reward / experience.reward_scale(returns)
            if self.normalize_reward
            else reward,
            standard_reward=standardize(reward / jnp.where(size > 0, size, 1), real),
            next_value=experience.next_values(
                self.model, old.variables, steps, self.bootstrap_truncated
            ),
        )
        names = self.model.blank_trajectory(self.views, 1, 1).columns
        if missing := names.keys() - steps.columns.keys():
            known = [name for name in steps.columns if name.startswith(INFO)]
            raise UsageError(f"a view reads {min(missing)}, but the environment gives {known}")
        return replace(steps, columns={name: steps.columns[name] for name in names}), returns

    def _bonus(self, steps: Trajectory, features: Any, learner: Learner, now: Settings) -> Array:
        """The intrinsic reward [B, T], from the losses before they learn from these steps."""
        steps, (rows, length) = steps.with_columns(features=features), features.shape[:2]
        plan = plan_sequences(steps, seq_len=learner.seq_len)
        batch = make_sequences(steps, self.aux.views, plan, ["features"])
        losses = self.aux(learner.params[AUX], batch.columns["features"], batch)
        each = (
            weight * standardize(losses[name].reshape(rows, -1)[:, :length], steps["real"])
            for name, weight in now.aux_bonuses.items()
        )
        return jnp.stack(list(each)).sum(0)

    def _learner(self, old: TrainState, now: Settings) -> Learner:
        def forward(params: PyTree, batch: SequenceBatch) -> Any:
            return self.model.forward(self._variables(params, old)[0], batch)

        def auxiliary(params: PyTree, features: Array, batch: SequenceBatch) -> tuple[Any, Metrics]:
            losses = self.aux(params.get(AUX), features, batch)
            total = sum(now.aux_weights[name] * loss for name, loss in losses.items())
            return total, {f"aux_{name}": loss for name, loss in losses.items()}

        return self.learner(
            params=trained(old.variables, old.aux, self.frozen),
            opt_state=old.opt_state,
            optimizer=self.optimizer.at(now.learning_rate, self.learner.keywords["axis"]),
            forward=forward,
            auxiliary=auxiliary,
            aux_names=tuple(f"aux_{name}" for name in old.aux),
            views=self.views,
            max_grad_norm=now.max_grad_norm,
        )

    def _statistics(self, variables: PyTree, steps: Trajectory, learner: Learner) -> PyTree:
        batch = learner.sequences(steps, plan_sequences(steps, seq_len=learner.seq_len), ["real"])
        moved = self.model.statistics(variables, replace(batch, valid=batch.columns["real"]))
        return self.frozen.over(variables["batch_stats"], moved)

    def _logged_by(self, algorithm: Update, terms: Metrics, ours: Metrics) -> Metrics:
        """Its terms, and the single numbers of its state as the update began."""
        name = type(algorithm).__name__
        own = {f"charts/{key}": x for key, x in algorithm.state.items() if _is_number(x)}
        terms = {key if "/" in key else f"losses/{key}": _typed(x) for key, x in terms.items()}
        if taken := (own | terms).keys() & {*ours, "charts/SPS"} or own.keys() & terms.keys():
            raise UsageError(f"{name} would log {min(taken)!r}, which is the name of one of ours")
        if wrong := [key for key, x in terms.items() if jnp.shape(x) != ()]:
            raise UsageError(f"{name}.update must give one number for {wrong[0]}")
        if unused := [aux for aux in self.aux.modules if f"losses/aux_{aux}" not in terms]:
            raise UsageError(
                f"aux.{unused[0]} is set, but {name}.update does not give its term. Add "
                "learner.auxiliary to the loss, or turn it off"
            )
        return own | terms

    def _variables(self, params: PyTree, old: TrainState) -> tuple[PyTree, dict[str, PyTree]]:
        """The inverse of `trained`: all of the network's variables, and the auxiliary losses'."""
        own = {name: x for name, x in params.items() if name != AUX}
        whole = self.frozen.over(old.variables["params"], own)
        return old.variables | {"params": whole}, params.get(AUX, {})


def trained(variables: PyTree, aux: dict[str, PyTree], frozen: Frozen) -> PyTree:
    """The parameters as the optimiser gets them."""
    return frozen.rest(variables["params"]) | ({AUX: aux} if aux else {})


def _explained_variance(steps: Trajectory, now: Settings) -> Array:
    advantages = Experience.of(steps).advantages(now.gamma, now.algorithm.get("gae_lambda", 1.0))
    left, whole = (x.var(where=steps["real"]) for x in (advantages, advantages + steps["value"]))
    return 1 - left / whole


def _is_number(x: Any) -> bool:
    return getattr(x, "shape", None) == () and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _typed(x: Any) -> Array:
    """With a type that a loop keeps: Python's numbers have none of their own."""
    return jnp.asarray(x, jnp.float32 if isinstance(x, float) else jnp.asarray(x).dtype)
