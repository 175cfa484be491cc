"""Optimisers as functions of the learning rate, which the trainer schedules."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from jax import Array

from gtrxl.config.names import label_of
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.training.packing import VECTOR, Packing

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
        self._make = make
        if kwargs and not callable(make):
            raise UsageError("optimizer.kwargs cannot apply to an optimiser that is already made")
        self._packing, self._kwargs = _packing(make, kwargs, shapes)
        name = label_of(make)
        usual = make in (adam, muon) and not kwargs
        self.follows_rate = usual or self._try(name, kwargs, shapes)
        if callable(self._make) and not self.follows_rate:
            warnings.warn(
                f"the updates of the optimiser {name} do not read the rate that it is given, so "
                "they do not follow ppo.learning_rate's schedule, and no rate is logged",
                stacklevel=2,
            )

    def at(self, rate: Array, axis: str | None = None) -> optax.GradientTransformation:
        made = self._make(rate, **self._kwargs) if callable(self._make) else self._make
        made = self._packing.around(made, axis) if self._packing else made

        def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
            """optax's `inject_hyperparams` would go on with the rate that its state began with."""
            state = jax.tree.map(_renewed, state, made.init(params), is_leaf=_is_injected)
            return made.update(grads, state, params)

        return optax.GradientTransformation(made.init, update)

    def by_parameter(self, state: PyTree) -> PyTree:
        """A state as a checkpoint holds it."""
        return self._packing.by_parameter(state) if self._packing else state

    def joined(self, saved: PyTree) -> PyTree:
        """The inverse of `by_parameter`."""
        return self._packing.packed(saved) if self._packing else saved

    def _try(self, name: str, given: Mapping[str, Any], shapes: PyTree) -> bool:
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
            about = f" with optimizer.kwargs {given}" if given else ""
            raise UsageError(f"cannot use the optimiser {name}{about}: {error}") from error
        reached = {id(program.invars[0])}
        for equation in program.eqns:
            if not reached.isdisjoint(map(id, equation.invars)):
                reached.update(map(id, equation.outvars))
        return not reached.isdisjoint(map(id, program.outvars))


def _packing(
    make: OptimizerLike, kwargs: Mapping[str, Any], shapes: PyTree
) -> tuple[Packing | None, Mapping[str, Any]]:
    """Adam treats each number alone, and Muon each matrix. The arguments that they then need.

    With Adam on one vector, learning compiles in a fifth less time.
    """
    if {x.dtype.name for x in jax.tree.leaves(shapes)} == {"float32"}:
        if make is adam:
            return Packing(shapes, lambda x: VECTOR), kwargs
        if make is muon and kwargs.keys() <= {"matrix_share", "adam_share"}:
            packing = Packing(shapes, lambda x: x.shape if x.ndim == 2 else VECTOR)
            matrices = optax.contrib.MuonDimensionNumbers(1, 2)
            axes = {name: None if name == VECTOR else matrices for name in packing.places}
            return packing, {**kwargs, "muon_weight_dimension_numbers": axes}
    return None, kwargs


def _is_injected(state: Any) -> bool:
    return hasattr(state, "hyperparams")


def _renewed(state: Any, fresh: Any) -> Any:
    if not _is_injected(state):
        return state
    inner = jax.tree.map(_renewed, state.inner_state, fresh.inner_state, is_leaf=_is_injected)
    return state._replace(hyperparams=fresh.hyperparams, inner_state=inner)
