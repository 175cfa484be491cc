"""PPO's clipped loss (Schulman et al. 2017)."""

from typing import Any, NamedTuple, Protocol, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gtrxl.masks import blank_out

MAX_LOG_RATIO = 20.0  # far beyond any clip range; keeps exp finite when a deviation collapses
KL_SLOPE = 10.0  # of the penalty beyond kl_limit; far steeper than a standardised advantage


class Distribution(Protocol):
    """A pytree of arrays with these methods, such as `gtrxl.nn.Joint`."""

    def log_prob(self, action: Any) -> Array: ...
    def entropy(self) -> Array: ...
    def barrier(self) -> Array: ...  # only with barrier_coef
    def kl(self, other: Self) -> Array: ...


class Targets(NamedTuple):
    """What the actor did at each step, and how it turned out."""

    action: Any
    policy: Any  # the actor's distribution
    value: Array  # the actor's estimate
    advantage: Array
    returns: Array


class Losses(NamedTuple):
    """The terms of the loss: at each step, or from `ppo_loss` their means."""

    policy_loss: Array
    value_loss: Array
    entropy: Array
    kl: Array  # exact, KL(actor || learner)
    approx_kl: Array  # (ratio - 1) - log ratio
    clipfrac: Array


def step_losses(
    policy: Distribution,
    value: Array,
    targets: Targets,
    *,
    clip_coef: Any = 0.2,
    vf_coef: ArrayLike = 0.5,
    ent_coef: ArrayLike = 0.01,
    kl_coef: Any = None,
    kl_limit: ArrayLike | None = None,
    barrier_coef: ArrayLike | None = None,
    clip_vloss: bool = False,
) -> tuple[Array, Losses]:
    """The loss at each step, and its terms. `PPO` trains on this, and `ppo_loss` averages it."""
    log_ratio = policy.log_prob(targets.action) - targets.policy.log_prob(targets.action)
    log_ratio = jnp.minimum(log_ratio, MAX_LOG_RATIO)
    ratio = jnp.exp(log_ratio)
    clipped = jnp.clip(ratio, 1 - clip_coef, 1 + clip_coef)

    error = (value - targets.returns) ** 2
    if clip_vloss:
        near = targets.value + jnp.clip(value - targets.value, -clip_coef, clip_coef)
        error = jnp.maximum(error, (near - targets.returns) ** 2)

    terms = Losses(
        policy_loss=-jnp.minimum(ratio * targets.advantage, clipped * targets.advantage),
        value_loss=0.5 * error,
        entropy=policy.entropy(),
        kl=targets.policy.kl(policy),
        approx_kl=jnp.expm1(log_ratio) - log_ratio,
        clipfrac=(ratio != clipped).astype(ratio.dtype),
    )
    loss = terms.policy_loss + vf_coef * terms.value_loss - ent_coef * terms.entropy
    if kl_coef is not None:
        loss += jnp.where(kl_coef > 0, kl_coef * terms.kl, 0)
    if kl_limit is not None:
        loss += KL_SLOPE * jax.nn.relu(terms.kl - kl_limit)
    if barrier_coef is not None:
        loss += barrier_coef * policy.barrier()
    return loss, terms


def ppo_loss(
    policy: Distribution,
    value: Array,
    targets: Targets,
    valid: Array,
    *,
    denominator: ArrayLike | None = None,
    **coefficients: Any,
) -> tuple[Array, Losses]:
    """The loss of the learner's `policy` and `value` [N, S], and its parts.

    Args:
        denominator: by default the number of real steps. Over minibatches pass a constant, their
            mean number of real steps, so that every step has the same weight.
        coefficients: `clip_coef`, `vf_coef`, `ent_coef`, `kl_coef`, `kl_limit`, `barrier_coef`
            and `clip_vloss`.
    """
    chex.assert_equal_shape([value, valid, targets.value, targets.advantage, targets.returns])
    divisor = jnp.maximum(valid.sum(), 1) if denominator is None else denominator
    losses = step_losses(*blank_out(valid, (policy, value, targets)), **coefficients)
    return jax.tree.map(lambda x: blank_out(valid, x).sum() / divisor, losses)


def replay_error(policy: Distribution, value: Array, targets: Targets, valid: Array) -> Array:
    """The largest |learner - actor| / (1 + |actor|) of any distribution parameter or value."""
    return largest_difference((policy, value), (targets.policy, targets.value), valid)


def largest_difference(learner: Any, actor: Any, valid: Array) -> Array:
    learner, actor = blank_out(valid, (learner, actor))
    errors = jax.tree.map(lambda a, b: jnp.abs(1.0 * a - b) / (1 + jnp.abs(b)), learner, actor)
    return jnp.stack([error.max(initial=0) for error in jax.tree.leaves(errors)]).max()
