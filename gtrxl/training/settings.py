"""A run's real-valued settings, as arrays: runs that differ only in them share compiled code."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.algorithms import PPO, VMPO, Algorithm
from gtrxl.algorithms.protocol import is_static
from gtrxl.config.learning import TRAINER_KEYS, PPOConfig, Schedule, VMPOConfig
from gtrxl.config.names import find_part
from gtrxl.config.parts import make_part
from gtrxl.config.schema import Config
from gtrxl.envs import Spec
from gtrxl.errors import UsageError

ALGORITHMS = {"ppo": PPO, "vmpo": VMPO}
AlgorithmLike = Algorithm | type[Algorithm]


class Settings(NamedTuple):
    """Any number in it may be a `Schedule`."""

    algorithm: Algorithm
    learning_rate: Any
    gamma: Any
    max_grad_norm: Any
    aux_weights: Mapping[str, Any]
    num_updates: Any

    @classmethod
    def of(cls, config: Config, algorithm: Algorithm, aux_weights: Mapping[str, Schedule]) -> Self:
        ppo, rate = config.ppo, config.ppo.schedules()["learning_rate"]
        settings = cls(
            algorithm, rate, ppo.gamma, ppo.max_grad_norm, aux_weights, config.num_updates
        )
        return jax.tree.map(lambda x: np.float32(x) if isinstance(x, int | float) else x, settings)

    def at(self, update: Array | int) -> Self:
        """With each schedule's value in the update that follows `update` finished ones."""

        def value(x: Any) -> Any:
            if not isinstance(x, Schedule):
                return x
            done = jnp.minimum(jnp.float32(update) / self.num_updates / x.until, 1)
            return x.start + (x.end - x.start) * done

        return jax.tree.map(value, self, is_leaf=lambda x: isinstance(x, Schedule))

    def logged(self, now: Self) -> dict[str, Array]:
        """The values that the schedules have `now`."""
        fields = (name for name, x in vars(self.algorithm).items() if isinstance(x, Schedule))
        return (
            {name: getattr(now.algorithm, name) for name in fields}
            | {f"aux_{name}_weight": weight for name, weight in now.aux_weights.items()}
            | {"learning_rate": now.learning_rate}
        )


def make_algorithm(config: Config, spec: Spec, given: AlgorithmLike | None) -> Algorithm:
    """A class gets the keys of `ppo` and `vmpo` that are fields of it, and `algorithm_kwargs`."""
    kind = given or find_part("algorithm", config.algorithm, ALGORITHMS)
    kwargs = config.algorithm_kwargs
    if given is not None and config.algorithm != "ppo":
        warnings.warn(f"algorithm= takes the place of {config.algorithm}", stacklevel=2)
        kwargs = {}
    keys = [f"ppo.{key}" for key in PPOConfig.model_fields if key not in TRAINER_KEYS]
    keys += [f"vmpo.{key}" for key in VMPOConfig.model_fields]
    if isinstance(kind, Algorithm):
        if kwargs:
            raise UsageError("algorithm_kwargs cannot apply to an algorithm that is already made")
        if unread := [key for key in keys if attrgetter(key)(config) != attrgetter(key)(Config())]:
            warnings.warn(
                f"an algorithm that is already made ignores {', '.join(unread)}", stacklevel=2
            )
        return kind
    if not (isinstance(base := getattr(kind, "func", kind), type) and issubclass(base, Algorithm)):
        raise UsageError(f"the algorithm is {kind!r:.80}, not a gtrxl.algorithms.Algorithm")
    types = {f.name: str(f.type) for f in dataclasses.fields(base) if not is_static(f)}
    numbers = {name for name in types if not re.search("tuple|list|Sequence|Array", types[name])}
    schedules = {
        name: Schedule(*value)
        for name, value in kwargs.items()
        if name in numbers and isinstance(value, list) and len(value) == 2
    }
    context = {key: getattr(config.ppo, key) for key in TRAINER_KEYS} | {
        key: schedule
        for key, schedule in config.ppo.schedules().items()
        if key in types and (schedule or "None" in types[key])
    }
    return make_part(
        kind, "algorithm_kwargs", config, keys, kwargs | schedules, spec=spec, **context
    )
