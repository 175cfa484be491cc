"""A run's real-valued settings, as arrays: runs that differ only in them share compiled code."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.algorithms import Update
from gtrxl.config.learning import ALGORITHM_KEYS, TRAINER_KEYS, AuxConfig, PPOConfig, Schedule
from gtrxl.config.parts import find_part, make_part
from gtrxl.config.schema import Config
from gtrxl.envs import Spec
from gtrxl.errors import UsageError

AlgorithmLike = Update | type[Update]
_REAL = (float, float | None, Any, "float", "float | None")  # types of field that take a schedule


class Settings(NamedTuple):
    """Any number in it may be a `Schedule`."""

    algorithm: Mapping[str, Any]  # its fields that hold a float
    aux_weights: Mapping[str, Any]
    aux_bonuses: Mapping[str, Any]  # of the losses that have one
    learning_rate: Any
    gamma: Any
    max_grad_norm: Any
    num_updates: Any

    @classmethod
    def of(
        cls, ppo: PPOConfig, algorithm: Update, aux: Mapping[str, AuxConfig], num_updates: int
    ) -> Self:
        own = {name: x for name, x in vars(algorithm).items() if isinstance(x, float | Schedule)}
        rate = ppo.schedules()["learning_rate"]
        weights = {name: Schedule.of(x.weight) for name, x in aux.items()}
        bonuses = {name: Schedule.of(x.bonus) for name, x in aux.items()}
        bonuses = {name: x for name, x in bonuses.items() if x.start or x.end}
        settings = cls(own, weights, bonuses, rate, ppo.gamma, ppo.max_grad_norm, num_updates)
        return jax.tree.map(np.float32, settings)

    def at(self, update: Array | int) -> Self:
        """With each schedule's value in the update that follows `update` finished ones."""

        def value(x: Any) -> Any:
            if not isinstance(x, Schedule):
                return x
            done = jnp.minimum(jnp.float32(update) / self.num_updates / x.until, 1)
            return x.start + (x.end - x.start) * done

        return jax.tree.map(value, self, is_leaf=lambda x: isinstance(x, Schedule))

    def logged(self, now: Self, with_rate: bool) -> dict[str, Array]:
        """The values that the schedules have `now`."""
        scheduled = (name for name, x in self.algorithm.items() if isinstance(x, Schedule))
        return (
            {f"charts/{name}": now.algorithm[name] for name in scheduled}
            | {f"charts/aux_{name}_weight": weight for name, weight in now.aux_weights.items()}
            | {f"charts/aux_{name}_bonus": bonus for name, bonus in now.aux_bonuses.items()}
            | ({"charts/learning_rate": now.learning_rate} if with_rate else {})
        )


def build_algorithm(config: Config, spec: Spec, passed: AlgorithmLike | None) -> Update:
    """A class gets the keys of `ppo`, `vmpo` and `pqn` that it has, and `algorithm_kwargs`."""
    kind, kwargs = passed or find_part("algorithm", config.algorithm), config.algorithm_kwargs
    if isinstance(kind, Update):
        if kwargs:
            raise UsageError("algorithm_kwargs cannot apply to an algorithm that is already made")
        if unread := [key for key in config.changed() if key in {*ALGORITHM_KEYS} & config.given]:
            message = f"an algorithm that is already made ignores {', '.join(unread)}"
            warnings.warn(message, stacklevel=2)
        return kind
    if not (isinstance(base := getattr(kind, "func", kind), type) and issubclass(base, Update)):
        raise UsageError(
            f"the algorithm is {kind!r:.80}, not a gtrxl.algorithms.Algorithm or Update"
        )
    real = {field.name for field in dataclasses.fields(base) if field.type in _REAL}
    pairs = (name for name, x in kwargs.items() if isinstance(x, list) and len(x) == 2)
    own = {**kwargs, **{name: Schedule.of(kwargs[name]) for name in pairs if name in real}}
    context = {key: getattr(config.ppo, key) for key in TRAINER_KEYS}
    schedules = config.ppo.schedules() | (config.pqn.schedules() if base.epsilon_greedy else {})
    context |= {key: x for key, x in schedules.items() if key in real}
    # `epsilon` is a common name, so an algorithm that explores otherwise keeps its own.
    keys = [key for key in ALGORITHM_KEYS if base.epsilon_greedy or key != "pqn.epsilon"]
    return make_part(kind, "algorithm_kwargs", config, keys, own, spec=spec, **context)
