"""The learning half of an update, as a pure function of a rollout."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.agents.model import Model
from gtrxl.agents.rollout import Rollout, Steps
from gtrxl.algorithms import Experience
from gtrxl.algorithms.descent import Descended, Descent, real_steps
from gtrxl.config.schema import Config
from gtrxl.data import SequenceBatch, Trajectory, make_sequences, plan_sequences
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.nn.norms import Moments
from gtrxl.ppo import standardize
from gtrxl.training.aux_losses import AuxLosses
from gtrxl.training.budget import chunk_size, minibatch_sequences
from gtrxl.training.devices import Devices
from gtrxl.training.experience import (
    EpisodeSums,
    Scores,
    episode_metrics,
    info_metrics,
    next_values,
    reward_scale,
)
from gtrxl.training.health import Health, non_finite
from gtrxl.training.optimizers import Optimizer
from gtrxl.training.settings import Settings
from gtrxl.training.transfer import Frozen

AUX = "aux_losses"
RESERVED = {"episodes", "episodic_return", "episodic_length", "epochs", "learning_rate", "SPS"}
RESERVED |= {"running_return", "running_length"}


class Learned(NamedTuple):
    variables: PyTree
    aux: dict[str, PyTree]  # each auxiliary loss's parameters
    opt_state: PyTree
    algorithm: dict[str, Any]  # its state
    returns: Moments  # of the discounted return, by whose deviation rewards are divided
    key: Array


class State(NamedTuple):
    """All of a run, as one pytree. Its layout is private, but names a checkpoint's arrays."""

    learner: Learned
    actor: Any  # an Actor; None on the way through the learner
    episodes: EpisodeSums
    settings: Settings
    health: Health
    update: Array  # finished updates


@dataclass(frozen=True)
class Learner:
    """Of `config` it reads what fixes shapes and code paths. The numbers come as `Settings`."""

    config: Config
    model: Model
    aux: AuxLosses
    frozen: Frozen
    optimizer: Optimizer
    devices: Devices
    scores: Scores

    def init(self, weights: dict[str, PyTree], settings: Settings, key: Array) -> Learned:
        """`weights` holds the fields "variables", "aux" and "returns"."""
        now, params = settings.at(0), trained(weights["variables"], weights["aux"], self.frozen)
        opt_state = self.optimizer.at(now.learning_rate).init(params)
        own = jax.tree.map(_as_carried, now.algorithm.initial_state())
        return Learned(**weights, opt_state=opt_state, algorithm=own, key=key)

    def learn(self, state: State, rollout: Rollout) -> tuple[State, dict[str, Array]]:
        old, now, model = state.learner, state.settings.at(state.update), self.model
        _, decision, transition = rollout.steps
        episodes, sums = state.episodes.through(transition, now.gamma)
        trajectory = rollout.trajectory()
        experience, returns = self._experience(old, trajectory, rollout.steps, sums)
        key, shuffle_key = jax.random.split(old.key)
        done = self._descend(old, now, trajectory, experience, shuffle_key)
        variables, aux = self._with(done.params, old)
        if "batch_stats" in variables:
            variables["batch_stats"] = self._statistics(variables, trajectory, experience.real)
        learned = Learned(variables, aux, done.opt_state, done.algorithm.state, returns, key)

        checked = {
            "the policy": (decision.policy, decision.sample),
            "the values": decision.value,
            "the rewards": experience.reward,
            "the policy loss": done.terms.get("policy_loss"),
            "the value loss": done.terms.get("value_loss"),
            "an auxiliary loss": [done.terms[f"aux_{name}"] for name in aux],
            "the gradient": done.grad_norm,
            "the parameters": (variables, aux),
            "the optimiser's state": done.opt_state,
            "the algorithm's state": done.algorithm.state,
            "the reward statistics": returns,
        }
        update = state.update + 1
        faults = rollout.steps.faults(model)
        health = Health(update, faults, non_finite(checked), done.replay_error)
        metrics = info_metrics(transition, self.scores, jnp) | episode_metrics(transition, sums)
        metrics |= self._metrics(state, now, experience, done)
        health = state.health.then(health)
        return State(learned, None, episodes, state.settings, health, update), metrics

    def _experience(
        self, old: Learned, trajectory: Trajectory, steps: Steps, sums: EpisodeSums
    ) -> tuple[Experience, Moments]:
        """With scaled rewards and bootstrapped ends; and the statistics that scaled them."""
        (_, decision, after), returns = steps, old.returns
        reward, real = after.reward, None if after.idle is None else ~after.idle
        if self.config.ppo.normalize_reward:
            returns = returns.merge(Moments.of(sums.discounted, valid=real))
            reward = reward / reward_scale(returns)
        terminated, truncated = after.terminated, after.truncated
        if not self.config.env.bootstrap_truncated:
            terminated |= truncated
        cut = truncated.at[:, -1].set(True) & ~terminated
        following = next_values(self.model, old.variables, trajectory, decision.value, cut)
        acted = decision.sample, decision.policy, decision.value
        return Experience(*acted, reward, following, terminated, truncated, real), returns

    def _statistics(self, variables: PyTree, steps: Trajectory, real: Array | None) -> PyTree:
        steps = replace(steps, columns=steps.columns | {"real": real})
        batch = make_sequences(
            steps, self.model.views, plan_sequences(steps, seq_len=self._seq_len)
        )
        moved = self.model.statistics(variables, replace(batch, valid=real_steps(batch)))
        return self.frozen.over(variables["batch_stats"], moved)

    def _descend(
        self, old: Learned, now: Settings, steps: Trajectory, experience: Experience, key: Array
    ) -> Descended:
        config, model = self.config, self.model

        def forward(params: PyTree, batch: SequenceBatch) -> tuple[Any, Array, dict[str, Array]]:
            variables, aux = self._with(params, old)
            unpadded: dict[str, Any] = {"valid": None} if self._full_chunks else {}
            seen = replace(batch, **unpadded)
            policy, value, y = model.forward(variables, seen, with_core=bool(aux))
            return policy, value, self.aux(aux, y, batch)

        size = abs(steps["reward"]).max()  # dividing by it first makes tiny rewards count
        standard = standardize(steps["reward"] / jnp.where(size > 0, size, 1), experience.real)
        descent = Descent(
            forward=forward,
            trajectory=replace(steps, columns=steps.columns | {"standard_reward": standard}),
            views=model.views | self.aux.views,
            experience=experience,
            aux_weights=dict(now.aux_weights),
            optimizer=self.optimizer.at(now.learning_rate),
            max_grad_norm=now.max_grad_norm,
            update_epochs=config.ppo.update_epochs,
            num_minibatches=config.ppo.num_minibatches,
            chunk_size=self._chunk_size,
            axis=self.devices.axis,
            full_chunks=self._full_chunks,
        )
        plan = plan_sequences(steps, seq_len=self._seq_len, layout=config.rollout.layout)
        algorithm = replace(now.algorithm, state=old.algorithm)
        params = trained(old.variables, old.aux, self.frozen)
        return descent(algorithm, params, old.opt_state, plan, key)

    def _metrics(
        self, state: State, now: Settings, experience: Experience, done: Descended
    ) -> dict[str, Array]:
        advantages = experience.advantages(now.gamma, getattr(now.algorithm, "gae_lambda", 1.0))
        left, whole = (
            x.var(where=experience.real) for x in (advantages, advantages + experience.value)
        )
        losses = {
            "explained_variance": 1 - left / whole,
            "replay_error": done.replay_error,
            "grad_norm": done.grad_norm,
        }
        own = {name: x for name, x in state.learner.algorithm.items() if _is_number(x)}
        if taken := (own.keys() & RESERVED) | (done.terms.keys() & losses.keys()):
            name = type(now.algorithm).__name__
            raise UsageError(f"{name} would log {min(taken)!r}, which is the name of one of ours")
        losses |= done.terms
        charts = state.settings.logged(now) | own | {"epochs": done.epochs}
        if experience.real is not None:
            charts["idle_steps"] = (~experience.real).sum()
        if not self.optimizer.follows_rate:
            del charts["learning_rate"]
        size = self.config.batch_size
        steps = (state.update + 1) * (size if self.config.total_timesteps < 2**31 else float(size))
        return (
            {"global_step": steps}
            | {f"losses/{name}": x for name, x in losses.items()}
            | {f"charts/{name}": x for name, x in charts.items()}
        )

    def _with(self, params: PyTree, old: Learned) -> tuple[PyTree, dict[str, PyTree]]:
        """The inverse of `trained`."""
        own = {name: x for name, x in params.items() if name != AUX}
        whole = self.frozen.over(old.variables["params"], own)
        return old.variables | {"params": whole}, params.get(AUX, {})

    @property
    def _seq_len(self) -> int:
        return min(self.config.rollout.seq_len, self.config.rollout.num_steps)

    @property
    def _chunk_size(self) -> int:
        span, minibatch = self.model.network.span, minibatch_sequences(self.config)
        return chunk_size(span, self._seq_len, minibatch, self.devices.count)

    @property
    def _full_chunks(self) -> int | None:
        rollout, at_once = self.config.rollout, self._chunk_size * self.devices.count
        chunks, left = divmod(minibatch_sequences(self.config), at_once)
        whole = rollout.layout == "packed" and rollout.num_steps % self._seq_len == 0
        return int(chunks) if whole and not left else None


def trained(variables: PyTree, aux: dict[str, PyTree], frozen: Frozen) -> PyTree:
    """The parameters as the optimiser gets them."""
    return frozen.rest(variables["params"]) | ({AUX: aux} if aux else {})


def _is_number(x: Any) -> bool:
    return getattr(x, "shape", None) == () and not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _as_carried(x: Any) -> Array:
    """With a type that a loop keeps: Python's numbers have none of their own."""
    return jnp.asarray(x, jnp.float32 if isinstance(x, float) else jnp.asarray(x).dtype)
