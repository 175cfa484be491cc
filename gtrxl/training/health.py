"""What went wrong in a run. It is kept in the state, since compiled code cannot raise."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.agents.model import Model
from gtrxl.config.schema import Config
from gtrxl.envs.spec import raise_faults
from gtrxl.envs.vector import Observation
from gtrxl.errors import DivergedError
from gtrxl.masks import PyTree

CHECKED = (  # causes before their effects
    *("the policy", "the values", "the rewards", "the policy loss", "the value loss"),
    *("an auxiliary loss", "the gradient", "the parameters", "the optimiser's state"),
    *("the algorithm's state", "the reward statistics"),
)


class Health(NamedTuple):
    """Of the latest update; or once one has failed, of that one."""

    update: Array
    faults: dict[str, Array]  # of the environment, by message
    non_finite: dict[str, Array]  # by name
    replay_error: Array

    def then(self, latest: "Health") -> "Health":
        failed = jnp.stack(jax.tree.leaves((self.faults, self.non_finite))).any()
        return jax.lax.cond(failed, lambda: self, lambda: latest)

    def require(self) -> None:
        raise_faults(self.faults, f" (in update {self.update})")
        if broken := [name for name in CHECKED if self.non_finite[name]]:
            raise DivergedError(f"update {self.update} went non-finite in {', '.join(broken)}.")

    def notices(self, config: Config) -> dict[str, str]:
        """By topic."""
        exact = config.core.dtype == "float32"
        limit = 0.1 if not exact else 1e-4 if jax.default_backend() == "cpu" else 1e-2
        found = {}
        if self.replay_error > limit:
            found["replay"] = (
                f"losses/replay_error is {self.replay_error:.2g} in update {self.update}, above "
                f"{limit:g}: the learner does not reproduce the actor. Do the core's step and "
                "__call__ agree? gtrxl.testing.check_core tells."
            )
        return found


def blank_health(model: Model, observation: Observation) -> Health:
    faults = jax.eval_shape(
        model.spec.faults, observation.obs, observation.reward, observation.mask
    )
    no, zero = jnp.bool(False), jnp.float32(0)
    return Health(jnp.int32(0), dict.fromkeys(faults, no), dict.fromkeys(CHECKED, no), zero)


def non_finite(checked: Mapping[str, PyTree]) -> dict[str, Array]:
    def found(tree: PyTree) -> Array:
        floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
        return ~jnp.isfinite(jnp.concatenate([jnp.zeros(1), *map(jnp.ravel, floats)])).all()

    return {name: found(checked.get(name)) for name in CHECKED}
