"""The usual update: epochs of minibatches of sequences, around targets and a loss."""

from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from gtrxl.algorithms import minibatches
from gtrxl.algorithms.update import Learner, Terms, Update
from gtrxl.data import SequenceBatch, Trajectory
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree, blank_out
from gtrxl.ppo import gae
from gtrxl.ppo.loss import largest_difference

REPLAY_ERROR = "replay_error"


class Experience(NamedTuple):
    """The columns of a trajectory from which targets are made, as arrays [B, T, ...]."""

    action: PyTree  # as the policy drew it
    policy: PyTree  # the actor's distribution
    value: Array  # the actor's estimate
    reward: Array  # scaled, if ppo.normalize_reward is on
    next_value: Array  # of the observation that the step led to, in the same episode
    terminated: Array
    truncated: Array
    real: Array | None = None  # false where a step only reset its row

    @classmethod
    def of(cls, trajectory: Trajectory) -> Self:
        columns = {"action": "sample", "reward": "scaled_reward"}
        return cls(*(trajectory[columns.get(name, name)] for name in cls._fields))

    def advantages(self, gamma: ArrayLike, gae_lambda: ArrayLike) -> Array:
        """[B, T], by GAE. Add `value` to get the returns."""
        steps = (self.reward, self.value, self.next_value, self.terminated, self.truncated)
        return gae(*steps, gamma=gamma, gae_lambda=gae_lambda)


# What one gradient step hands to the next: the algorithm's state, the learner, the means of the
# loss's terms over the epoch so far, and the replay error of the first minibatch.
Carry = tuple[dict[str, Any], Learner, Terms, Array]


class Algorithm(Update):
    """Write `prepare` and `loss`. Its `update` runs the epochs and minibatches around them."""

    def initial_state(self) -> dict[str, Any]:
        return {}

    def prepare(self, experience: Experience) -> PyTree:
        """Once for each rollout: the targets of the loss, any pytree of arrays [B, T, ...]."""
        raise NotImplementedError

    def before_minibatch(self, targets: PyTree, chosen: Array) -> tuple[Self, PyTree]:
        """For what depends on a whole minibatch, whose steps are `chosen` [B, T].

        Returns the algorithm and the targets that its loss then gets.
        """
        return self, targets

    def loss(self, policy: PyTree, value: Array, targets: PyTree) -> tuple[Array, Terms]:
        """The loss at each step of some sequences, [N, S], and terms [N, S] to log as losses/NAME.

        Each step's must depend on that step alone. The library masks the padding and averages.
        """
        raise NotImplementedError

    def after_minibatch(self, means: Terms) -> Self:
        """After each gradient step, given the means of the loss's terms over its minibatch."""
        return self

    def stop(self, means: Terms) -> ArrayLike:
        """Whether to leave out the remaining epochs, given the means over the last one."""
        return False

    def after_update(self, means: Terms) -> Self:
        """Once for each rollout, given the means over its last epoch."""
        return self

    def init(self, params: PyTree, trajectory: Trajectory) -> dict[str, Any]:
        return self.initial_state()

    def update(
        self, learner: Learner, trajectory: Trajectory, key: Array
    ) -> tuple[Self, Learner, Terms]:
        experience = Experience.of(trajectory)
        targets = self.prepare(experience)
        names = [*self._check(experience, targets), *learner.aux_names]
        plan, start = learner.plan(trajectory), learner.steps
        parts = jnp.minimum(learner.num_minibatches, plan.count)  # so that none is empty
        largest = learner.layout == "packed" and -(-len(plan) // learner.num_minibatches)

        def goes_on(carry: Carry) -> Array:
            state, learner, means, _ = carry
            epoch, index = jnp.divmod(learner.steps - start, parts)
            stops = (epoch > 0) & (index == 0) & replace(self, state=state).stop(means)
            return (epoch < learner.update_epochs) & ~stops

        def minibatch(carry: Carry) -> Carry:
            state, learner, means, replay_error = carry
            epoch, index = jnp.divmod(learner.steps - start, parts)
            ours = minibatches.deal(plan, trajectory, jax.random.fold_in(key, epoch), index, parts)
            chosen = minibatches.steps_of(ours, experience.value.shape) & trajectory["real"]
            algorithm, given = replace(self, state=state).before_minibatch(targets, chosen)
            steps = trajectory.with_columns(targets=given)

            def add_chunk(i: Array, total: Any) -> Any:
                chunk = minibatches.chunk(ours, i, learner.chunk_size, learner.axis)
                batch = learner.sequences(
                    steps, chunk, ("targets", "policy", "value", "real", "mask")
                )
                grads, (sums, error) = jax.grad(algorithm._summed_loss, has_aux=True)(
                    learner.params, learner, batch
                )
                # A device may get nothing but padding, whose gradient need not be finite.
                grads = blank_out(chunk.count > 0, ravel_pytree(grads)[0])
                added = jax.tree.map(jnp.add, total[:2], (grads, sums))
                return *added, jnp.maximum(total[2], error)

            zeros = jax.tree.map(
                jnp.zeros_like, (ravel_pytree(learner.params)[0], means, replay_error)
            )
            chunks = minibatches.count_chunks(
                largest or ours.count, learner.chunk_size, learner.axis
            )
            grads, sums, error = jax.lax.fori_loop(0, chunks, add_chunk, zeros)
            if learner.axis:
                grads, sums = jax.lax.psum((grads, sums), learner.axis)

            # Dividing by the mean size of a minibatch gives every step the same weight.
            count = jnp.maximum(trajectory["real"].sum(dtype=jnp.float32), 1)
            size = jnp.maximum(chosen.sum(dtype=jnp.float32), 1)
            return (
                algorithm.after_minibatch({name: x / size for name, x in sums.items()}).state,
                learner.step(grads * (parts / count)),
                {
                    name: jnp.where(index > 0, x, 0) + sums[name] / count
                    for name, x in means.items()
                },
                jnp.where(learner.steps == start, error, replay_error),
            )

        first = self.state, learner, dict.fromkeys(names, jnp.float32(0)), jnp.float32(0)
        state, learner, means, replay_error = learner.repeat(goes_on, minibatch, first)
        if learner.axis:
            replay_error = jax.lax.pmax(replay_error, learner.axis)
        ours = {REPLAY_ERROR: replay_error, "charts/epochs": (learner.steps - start) // parts}
        return replace(self, state=state).after_update(means), learner, means | ours

    def _summed_loss(
        self, params: PyTree, learner: Learner, batch: SequenceBatch
    ) -> tuple[Array, tuple[Terms, Array]]:
        """Over the real steps of a batch; with the sums of its terms, and the replay error."""
        out, columns = blank_out(batch.valid, learner.forward(params, batch)), batch.columns
        loss, terms = self.loss(out.policy, out.value, columns["targets"])
        aux_loss, aux_terms = learner.auxiliary(params, out.features, batch)
        total, sums = jax.tree.map(
            lambda x: blank_out(columns["real"], x).sum(dtype=jnp.float32),
            (loss + aux_loss, terms | aux_terms),
        )
        acted = columns["policy"], columns["value"]
        error = largest_difference((out.policy, out.value), acted, batch.valid)
        return total, (sums, jnp.float32(error))

    def _check(self, acted: Experience, targets: PyTree) -> list[str]:
        """The names of the terms, from a dry run that refuses what breaks the contract."""
        name = type(self).__name__

        def require_steps(method: str, tree: PyTree, axes: int | None) -> None:
            for path, x in jax.tree.leaves_with_path(tree):
                if jnp.shape(x)[:axes] != acted.value.shape:
                    raise UsageError(
                        f"{name}.{method} must give arrays with an entry for each step, "
                        f"{acted.value.shape}, but result{jax.tree_util.keystr(path)} has shape "
                        f"{jnp.shape(x)}"
                    )

        def dry_run() -> tuple[Array, Terms]:
            ready, given = self.before_minibatch(targets, jnp.ones_like(acted.terminated))
            require_steps("before_minibatch", given, 2)
            return ready.loss(acted.policy, acted.value, given)

        require_steps("prepare", targets, 2)
        result = jax.eval_shape(dry_run)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError(f"{name}.loss must return the loss and a dict of terms to log")
        require_steps("loss", result, None)
        if REPLAY_ERROR in result[1]:
            raise UsageError(f"{name} would log {REPLAY_ERROR!r}, which is the name of one of ours")
        return list(result[1])
