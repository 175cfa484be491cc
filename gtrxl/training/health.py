"""What went wrong in a run. It is kept in the state, since compiled code cannot raise."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.data import Trajectory
from gtrxl.envs.spec import raise_faults
from gtrxl.errors import DivergedError
from gtrxl.masks import PyTree


class Health(NamedTuple):
    """Of the latest update; or once one has failed, of that one."""

    update: Array
    faults: dict[str, Array]  # of the environment, by message
    non_finite: dict[tuple[int, str], Array]  # by name, with causes before their effects
    replay_error: Array

    @classmethod
    def of(
        cls,
        update: Array,
        faults: dict[str, Array],
        steps: Trajectory,
        learned: Any,
        metrics: Mapping[str, Array],
    ) -> Self:
        checked = {
            "the policy": (steps["policy"], steps["sample"]),
            "the values": steps["value"],
            "the rewards": steps["scaled_reward"],
            "the policy loss": metrics.get("losses/policy_loss"),
            "the value loss": metrics.get("losses/value_loss"),
            "an auxiliary loss": [metrics.get(f"losses/aux_{name}") for name in learned.aux],
            "the gradient": metrics.get("losses/grad_norm"),
            "the parameters": (learned.variables, learned.aux),
            "the optimiser's state": learned.opt_state,
            "the algorithm's state": learned.algorithm,
            "the reward statistics": learned.returns,
        }
        non_finite = {(i, name): ~_is_finite(checked[name]) for i, name in enumerate(checked)}
        return cls(update, faults, non_finite, jnp.float32(metrics.get("losses/replay_error", 0)))

    def then(self, latest: "Health") -> "Health":
        failed = jnp.stack(jax.tree.leaves((self.faults, self.non_finite))).any()
        return jax.lax.cond(failed, lambda: self, lambda: latest)

    def require(self) -> None:
        raise_faults(self.faults, f" (in update {self.update})")
        if broken := [name for (_, name), found in sorted(self.non_finite.items()) if found]:
            raise DivergedError(f"update {self.update} went non-finite in {', '.join(broken)}.")


def _is_finite(tree: PyTree) -> Array:
    """But for rollouts in a replay buffer, which were checked as they came."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Trajectory))
    arrays = (x for x in leaves if not isinstance(x, Trajectory))
    floats = [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.isfinite(jnp.concatenate([jnp.zeros(1), *map(jnp.ravel, floats)])).all()
