"""The seam of every algorithm: one update, from a trajectory to new weights."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array
from jax.flatten_util import ravel_pytree

from gtrxl.data import Plan, SequenceBatch, Trajectory, View, make_sequences, plan_sequences
from gtrxl.masks import PyTree, select

Terms = dict[str, Array]


def _static(**default: Any) -> Any:
    return struct.field(pytree_node=False, **default)


@struct.dataclass
class Learner:
    """The weights that an update changes, with the means to run and to change them.

    It is a pytree, so a loop can carry it.

    Attributes:
        params: all that is trained: the network's weights and the auxiliary losses'.
        forward: `(params, batch)` to the `policy`, `value` and `features` at each step.
        auxiliary: `(params, features, batch)` to the weighted sum of the auxiliary losses at each
            step, and each of them by the name to log it under, one of `aux_names`.
        views: those that a batch must serve.
        seq_len, layout, update_epochs, num_minibatches, max_grad_norm: the settings of these names.
        chunk_size: sequences differentiated at once. It changes speed and memory, not the result.
        axis: the `shard_map` axis of the devices, if there are several. Each has the whole rollout.
        fixed_loops: on an accelerator, where a loop that tests its data waits for the host.
        steps, grad_norm: the gradient steps of this update, and their mean norm before clipping.
    """

    params: PyTree
    opt_state: PyTree
    optimizer: optax.GradientTransformation = _static()
    forward: Callable[[PyTree, SequenceBatch], Any] = _static()
    auxiliary: Callable[[PyTree, Array, SequenceBatch], tuple[Any, Terms]] = _static()
    aux_names: tuple[str, ...] = _static()
    views: dict[str, View] = _static()
    seq_len: int = _static()
    layout: str = _static()
    update_epochs: int = _static()
    num_minibatches: int = _static()
    chunk_size: int = _static()
    axis: str | None = _static(default=None)
    fixed_loops: bool = _static(default=False)
    max_grad_norm: Array | None = None
    steps: Array = dataclasses.field(default_factory=lambda: jnp.int32(0))
    grad_norm: Array = dataclasses.field(default_factory=lambda: jnp.float32(0))

    def plan(self, trajectory: Trajectory) -> Plan:
        return plan_sequences(trajectory, seq_len=self.seq_len, layout=self.layout)

    def sequences(
        self, trajectory: Trajectory, plan: Plan, columns: Iterable[str] | None = None
    ) -> SequenceBatch:
        """A batch for `forward`, in which each sequence has the memory that the actor had."""
        return make_sequences(trajectory, self.views, plan, columns)

    def repeat(self, goes_on: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
        """A `while_loop` of at most one `step` for each minibatch of each epoch."""
        if not self.fixed_loops:
            return jax.lax.while_loop(goes_on, step, carry)
        most = self.update_epochs * self.num_minibatches
        return jax.lax.fori_loop(0, most, lambda _, x: select(goes_on(x), step(x), x), carry)

    def step(self, grads: PyTree) -> Self:
        """After one step of the optimiser. `grads` is like `params`, or that as one vector."""
        grads = ravel_pytree(grads)[0]
        norm = jnp.linalg.norm(grads)
        if self.max_grad_norm is not None:
            grads *= self.max_grad_norm / jnp.maximum(norm, self.max_grad_norm)
        grads = ravel_pytree(self.params)[1](grads)
        updates, opt_state = self.optimizer.update(grads, self.opt_state, self.params)
        return dataclasses.replace(
            self,
            params=optax.apply_updates(self.params, updates),
            opt_state=opt_state,
            steps=self.steps + 1,
            grad_norm=(self.grad_norm * self.steps + norm) / (self.steps + 1),
        )


@dataclass_transform(kw_only_default=True, frozen_default=True)
class _Dataclass:
    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)


class Update(_Dataclass):
    """Write `update`, and `init` if it has a state. `Algorithm` is the usual subclass.

    A subclass is a frozen dataclass, whose fields are its settings. Those that hold a float are
    traced, so that changing one compiles nothing; the others are plain Python values.

    Attributes:
        state: what it carries from one update to the next. It is saved in checkpoints, and each
            entry that is one number is logged as charts/NAME.
        views: names and views that each batch serves besides the network's.
        epsilon_greedy: whether the actor takes its likeliest choices, or with the chance in the
            field `epsilon` random ones. Otherwise it samples its policy.
    """

    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    views: ClassVar[tuple[tuple[str, View], ...]] = ()
    epsilon_greedy: ClassVar[bool] = False

    def init(self, params: PyTree, trajectory: Trajectory) -> dict[str, Any]:
        """The first `state`, from the first weights and a trajectory of zeros."""
        return {}

    def update(
        self, learner: Learner, trajectory: Trajectory, key: Array
    ) -> tuple[Self, Learner, Terms]:
        """Itself and the learner after a rollout, and numbers to log.

        A number is logged as losses/NAME, unless its name has a section such as "charts/".
        """
        raise NotImplementedError

    def with_state(self, **changes: Any) -> Self:
        return dataclasses.replace(self, state=self.state | changes)
