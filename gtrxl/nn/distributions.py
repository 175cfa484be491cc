"""Action distributions. An action is C discrete choices and N real numbers; either may be none.

A subclass of any of them is a pytree too, and may add fields and override methods.
"""

import math
from functools import reduce
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array


class Categorical(struct.PyTreeNode):
    """C independent choices. What `mask` forbids has probability zero, whatever its logit."""

    logits: Array  # [..., C, options]
    mask: Array  # the same shape

    @property
    def log_probs(self) -> Array:
        """[..., C, options], and 0 where forbidden, so that products with it stay finite."""
        return jnp.where(self.mask, jax.nn.log_softmax(self._allowed), 0)

    @property
    def probs(self) -> Array:
        return jnp.where(self.mask, jnp.exp(self.log_probs), 0)

    @property
    def _allowed(self) -> Array:
        return jnp.where(self.mask, self.logits, jnp.finfo(self.logits.dtype).min)

    def masked(self, mask: Array) -> Self:
        """Forbid options; `mask` is [..., C, options]."""
        return self.replace(mask=self.mask & mask)

    def index(self, action: Array) -> Array:
        """Where an action [..., C] is, in each row of the logits."""
        return action

    def sample(self, key: Array) -> Array:
        return jax.random.categorical(key, self._allowed).astype(jnp.int32)

    def mode(self) -> Array:
        return jnp.argmax(self._allowed, axis=-1).astype(jnp.int32)

    def log_prob(self, action: Array) -> Array:
        chosen = jax.nn.one_hot(self.index(action), self.logits.shape[-1], dtype=self.logits.dtype)
        return (chosen * self.log_probs).sum((-2, -1))

    def entropy(self) -> Array:
        return -(self.probs * self.log_probs).sum((-2, -1))

    def barrier(self) -> Array:
        """The mean of -log p. Unlike the entropy's, its gradient stays as a p goes to zero."""
        return -(self.log_probs.sum(-1) / jnp.maximum(self.mask.sum(-1), 1)).sum(-1)

    def kl(self, other: "Categorical") -> Array:
        """KL(self || other)."""
        return (self.probs * (self.log_probs - other.log_probs)).sum((-2, -1))


class Combined(Categorical):
    """C `choices` made as one. Its logits are [..., 1, combinations], the last choice fastest."""

    choices: tuple[int, ...] = struct.field(pytree_node=False)

    def masked(self, mask: Array) -> Self:
        allowed = [mask[..., c, :][..., None, option] for c, option in enumerate(self._options)]
        return super().masked(reduce(jnp.logical_and, allowed))

    def index(self, action: Array) -> Array:
        strides = [math.prod(self.choices[c + 1 :]) for c in range(len(self.choices))]
        return (action * np.array(strides, np.int32, ndmin=action.ndim)).sum(-1, keepdims=True)

    def sample(self, key: Array) -> Array:
        return self._apart(super().sample(key))

    def mode(self) -> Array:
        return self._apart(super().mode())

    @property
    def _options(self) -> np.ndarray:
        """[C, combinations]: what each combination takes, in each choice."""
        return np.indices(self.choices, np.int32).reshape(len(self.choices), -1)

    def _apart(self, index: Array) -> Array:
        return jnp.asarray(self._options.T)[index[..., 0]]  # an export cannot convert `%`


class Gaussian(struct.PyTreeNode):
    """N independent normal variables."""

    mean: Array  # [..., N]
    log_std: Array  # [..., N]

    def sample(self, key: Array) -> Array:
        noise = jax.random.normal(key, self.mean.shape, jnp.result_type(self.mean, jnp.float32))
        return self.mean + jnp.exp(self.log_std) * noise

    def mode(self) -> Array:
        return self.mean

    def log_prob(self, action: Array) -> Array:
        z = (action - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * z**2 - self.log_std - 0.5 * jnp.log(2 * jnp.pi)).sum(-1)

    def entropy(self) -> Array:
        return (self.log_std + 0.5 * jnp.log(2 * jnp.pi * jnp.e)).sum(-1)

    def barrier(self) -> Array:
        return -self.log_std.sum(-1)

    def kl(self, other: "Gaussian") -> Array:
        """KL(self || other)."""
        log_ratio = self.log_std - other.log_std
        z = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return (0.5 * (jnp.expm1(2 * log_ratio) + z**2) - log_ratio).sum(-1)


class Action(NamedTuple):
    """A sample of a `Joint`, before it is shaped and scaled for an environment."""

    discrete: Array  # [..., C]
    continuous: Array  # [..., N]


class Joint(struct.PyTreeNode):
    """The policy for any action space: its discrete and its continuous part, independent."""

    discrete: Categorical
    continuous: Gaussian

    def masked(self, mask: Array | None) -> Self:
        """Forbid options; `mask` is [..., C, options]."""
        return self if mask is None else self.replace(discrete=self.discrete.masked(mask))

    def sample(self, key: Array) -> Action:
        both = self.discrete.logits.size and self.continuous.mean.size
        first, second = jax.random.split(key) if both else (key, key)
        return Action(self.discrete.sample(first), self.continuous.sample(second))

    def mode(self) -> Action:
        return Action(self.discrete.mode(), self.continuous.mode())

    def log_prob(self, action: Action) -> Array:
        return self.discrete.log_prob(action.discrete) + self.continuous.log_prob(action.continuous)

    def entropy(self) -> Array:
        return self.discrete.entropy() + self.continuous.entropy()

    def barrier(self) -> Array:
        return self.discrete.barrier() + self.continuous.barrier()

    def kl(self, other: "Joint") -> Array:
        """KL(self || other)."""
        return self.discrete.kl(other.discrete) + self.continuous.kl(other.continuous)
