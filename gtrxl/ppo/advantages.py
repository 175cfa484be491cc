"""Generalised advantage estimation (Schulman et al. 2016), with exact episode ends."""

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def gae(
    rewards: ArrayLike,
    values: ArrayLike,
    next_values: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> Array:
    """Advantages [B, T], from five arrays [B, T]. Add `values` to get the returns.

        delta_t = r_t + gamma * (0 if terminated_t else next_value_t) - value_t
        A_t     = delta_t + gamma * lambda * (0 if the episode ended at t else A_{t+1})

    `next_values` is the value of the observation that each step led to: at a truncation, that of
    the episode's final observation.
    """
    r, v, next_v = (jnp.asarray(x, float) for x in (rewards, values, next_values))
    stopped, cut = jnp.asarray(terminated, bool), jnp.asarray(truncated, bool)
    if r.ndim != 2 or any(x.shape != r.shape for x in (v, next_v, stopped, cut)):
        shapes = [x.shape for x in (r, v, next_v, stopped, cut)]
        raise ValueError(f"gae needs five arrays of one shape [B, T], but got {shapes}")
    deltas = r + gamma * jnp.where(stopped, 0, next_v) - v

    def back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        delta, ended = step
        advantage = delta + gamma * gae_lambda * jnp.where(ended, 0, later)
        return advantage, advantage

    steps = (deltas.T, (stopped | cut).T)
    return jax.lax.scan(back, jnp.zeros_like(deltas[:, 0]), steps, reverse=True)[1].T


def standardize(advantages: Array, valid: Array | None = None) -> Array:
    """Zero mean and unit deviation over the real steps, and zero on padding."""
    valid = jnp.ones(advantages.shape, bool) if valid is None else valid
    chex.assert_equal_shape([advantages, valid])
    count = jnp.maximum(valid.sum(), 1)
    # Measured from the largest, constant advantages come out as exactly zero.
    shifted = jnp.where(valid, advantages - advantages.max(where=valid, initial=-jnp.inf), 0)
    centred = jnp.where(valid, shifted - shifted.sum() / count, 0)
    return centred / jnp.sqrt((centred**2).sum() / count + 1e-16)


def lean_to_one_step(
    advantages: Array, one_step: Array, rewards: Array, valid: Array | None = None
) -> Array:
    """A mix of `advantages` with `one_step`, those of lambda 0. All are [B, T].

    Where an action is paid at once, later rewards add only noise to its advantage. The sign of it
    is that `one_step` follows `rewards`, so its share is the variance that they explain, up to 0.9.
    """
    count = rewards.size if valid is None else jnp.maximum(valid.sum(), 1)
    correlation = (standardize(one_step, valid) * standardize(rewards, valid)).sum() / count
    share = jnp.minimum(jnp.maximum(correlation, 0) ** 2, 0.9)
    return advantages + share * (one_step - advantages)
