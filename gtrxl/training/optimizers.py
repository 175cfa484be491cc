"""Optimisers as functions of the learning rate, which the trainer schedules."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from gtrxl.config.names import label_of
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree

OptimizerLike: TypeAlias = (
    optax.GradientTransformation | Callable[..., optax.GradientTransformation]
)


def adam(rate: Array, **options: Any) -> optax.GradientTransformation:
    return optax.adam(rate, **{"eps": 1e-5} | options)


def adamw(rate: Array, **options: Any) -> optax.GradientTransformation:
    return optax.adamw(rate, **{"eps": 1e-5} | options)


def muon(
    rate: Array, matrix_share: float = 4, adam_share: float = 1, **options: Any
) -> optax.GradientTransformation:
    """Muon for matrices and Adam for the other arrays, each at its share of the rate.

    Muon's steps are smaller than Adam's at the same rate, so with these shares one rate suits both.
    """
    options = {"adam_learning_rate": adam_share * rate} | options
    return optax.contrib.muon(matrix_share * rate, **options)


class Optimizer:
    """`make(rate, **kwargs)`, or an optimiser that is already made, for parameters of `shapes`.

    Attributes:
        follows_rate: whether the scheduled learning rate reaches its updates.
    """

    def __init__(self, make: OptimizerLike, kwargs: Mapping[str, Any], shapes: PyTree):
        self._make, self._kwargs = make, kwargs
        if self._kwargs and not callable(self._make):
            raise UsageError("optimizer.kwargs cannot apply to an optimiser that is already made")
        # Adam treats each number alone. On one vector, learning compiles in a fifth less time.
        kinds = {x.dtype.name for x in jax.tree.leaves(shapes)}
        self._joins, self._shapes = self._make is adam and kinds == {"float32"}, shapes
        name = label_of(make)
        usual = self._make is adam and not self._kwargs
        self.follows_rate = usual or self._try(name, shapes)
        if callable(self._make) and not self.follows_rate:
            warnings.warn(
                f"the updates of the optimiser {name} do not read the rate that it is given, so "
                "they do not follow ppo.learning_rate's schedule, and no rate is logged",
                stacklevel=2,
            )

    def at(self, rate: Array) -> optax.GradientTransformation:
        made = self._make(rate, **self._kwargs) if callable(self._make) else self._make
        made = _on_one_vector(made) if self._joins else made

        def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
            """optax's `inject_hyperparams` would go on with the rate that its state began with."""
            state = jax.tree.map(_renewed, state, made.init(params), is_leaf=_is_injected)
            return made.update(grads, state, params)

        return optax.GradientTransformation(made.init, update)

    def by_parameter(self, state: PyTree) -> PyTree:
        """A state as a checkpoint holds it."""
        leaves, tree = jax.tree.flatten(self._shapes)

        def split(vector: Array) -> PyTree:
            parts = np.split(np.asarray(vector), np.cumsum([x.size for x in leaves])[:-1])
            return jax.tree.unflatten(tree, map(np.reshape, parts, (x.shape for x in leaves)))

        return jax.tree.map(lambda x: split(x) if self._joins and x.ndim else x, state)

    def joined(self, saved: PyTree) -> PyTree:
        """The inverse of `by_parameter`."""

        def is_moment(x: Any) -> bool:
            return self._joins and isinstance(x, dict)

        def join(x: PyTree) -> PyTree:
            return np.concatenate(jax.tree.leaves(x), axis=None) if is_moment(x) else x

        return jax.tree.map(join, saved, is_leaf=is_moment)

    def _try(self, name: str, shapes: PyTree) -> bool:
        """Trace one update, and say whether it depends on the rate."""

        def updates(rate: Array, first_rate: Array, params: PyTree) -> PyTree:
            return self.at(rate).update(params, self.at(first_rate).init(params), params)[0]

        try:
            program = jax.make_jaxpr(updates)(np.float32(1), np.float32(1), shapes).jaxpr
        except jax.errors.JAXTypeError as error:
            raise UsageError(
                f"the optimiser {name} needs its learning rate as a Python number, as optax's "
                "warmup_cosine_decay_schedule does, but gets a traced array. Scale a schedule "
                "that peaks at 1, as in `optax.adam(lambda step: rate * schedule(step))`"
            ) from error
        except (TypeError, ValueError, AttributeError) as error:
            about = f" with optimizer.kwargs {self._kwargs}" if self._kwargs else ""
            raise UsageError(f"cannot use the optimiser {name}{about}: {error}") from error
        reached = {id(program.invars[0])}
        for equation in program.eqns:
            if not reached.isdisjoint(map(id, equation.invars)):
                reached.update(map(id, equation.outvars))
        return not reached.isdisjoint(map(id, program.outvars))


def _on_one_vector(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """As `optax.flatten`. With its offsets hidden, XLA compiles one slice for each shape."""

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        vector, state = inner.update(ravel_pytree(grads)[0], state)
        leaves, tree = jax.tree.flatten(grads)
        starts = jax.lax.optimization_barrier([*np.cumsum([0, *(x.size for x in leaves[:-1])])])
        parts = (
            jax.lax.dynamic_slice(vector, [i], [x.size], allow_negative_indices=False).reshape(
                x.shape
            )
            for i, x in zip(starts, leaves, strict=True)
        )
        return jax.tree.unflatten(tree, parts), state

    return optax.GradientTransformation(lambda params: inner.init(ravel_pytree(params)[0]), update)


def _is_injected(state: Any) -> bool:
    return hasattr(state, "hyperparams")


def _renewed(state: Any, fresh: Any) -> Any:
    if not _is_injected(state):
        return state
    inner = jax.tree.map(_renewed, state.inner_state, fresh.inner_state, is_leaf=_is_injected)
    return state._replace(hyperparams=fresh.hyperparams, inner_state=inner)
