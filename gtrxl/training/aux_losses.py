"""A run's auxiliary losses: made, given their views, and held to their contract."""

import zlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import flax.linen as nn
import jax
from jax import Array

from gtrxl.agents.model import Model
from gtrxl.config.files import flatten
from gtrxl.config.learning import AuxConfig
from gtrxl.config.parts import find_part, make_part
from gtrxl.config.schema import Config
from gtrxl.data import SequenceBatch, View, Window, make_sequences, plan_sequences
from gtrxl.envs import Spec
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree, select


def by_key(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """Losses that were passed in code, under their keys as a config spells them."""
    if not isinstance(given, Mapping | None):
        raise UsageError(f"aux must be a dict of modules by name, not a {type(given).__name__}")
    return flatten({"aux": given}) if given else {}


def build_losses(config: Config, spec: Spec, passed: Mapping[str, Any]) -> dict[str, nn.Module]:
    """By name: those of the config, and the modules or classes that were `passed` by key."""
    modules = {}
    for name in sorted({*config.aux, *(key.removeprefix("aux.") for key in passed)}):
        section, key = config.aux.get(name, AuxConfig()), f"aux.{name}"
        part = passed.get(key) or find_part(f"{key}.kind", section.kind or name)
        if not isinstance(part, nn.Module):
            part = make_part(part, f"{key}.kwargs", config, (), section.kwargs, spec=spec)
        elif section.kwargs:
            raise UsageError(f"{key}.kwargs cannot apply to a module that is already made")
        if not (isinstance(part, nn.Module) and hasattr(part, "views")):
            raise UsageError(f"{key} must be a Flax module with `views`")
        modules[name] = part
    return modules


class AuxLosses:
    """Modules from the `model`'s features and their own views to a loss for each step."""

    def __init__(self, modules: Mapping[str, Any], model: Model):
        self.modules, self.model = modules, model

    @cached_property
    def views(self) -> dict[str, View]:
        return {
            f"aux.{name}.{key}": view
            for name, module in self.modules.items()
            for key, view in dict(module.views).items()
        }

    def init(self, key: Array) -> dict[str, PyTree]:
        """The parameters of each. They depend on its name, and not on the other losses."""
        params = {}
        for name, module in self.modules.items():
            y, inputs = self._example(name)
            own_key = jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
            variables = module.lazy_init(own_key, y, inputs)
            if others := variables.keys() - {"params"}:
                raise UsageError(f"aux.{name} may have parameters, but no {', '.join(others)}")
            loss = jax.eval_shape(module.apply, variables, y, inputs)
            if (shape := getattr(loss, "shape", type(loss).__name__)) != (1, 1):
                raise UsageError(
                    f"aux.{name} must return a loss for each step, [B, T], but for one step of "
                    f"one row it returns {shape}"
                )
            params[name] = variables.get("params", {})
        return params

    def __call__(self, params: PyTree, features: Array, batch: SequenceBatch) -> dict[str, Array]:
        """Each loss [N, S].

        Padding holds a copy of a real step, so that a loss that divides by zero there, as a cosine
        would, cannot spoil the gradient.
        """

        def filled(tree: PyTree) -> PyTree:
            return select(batch.valid, tree, jax.tree.map(lambda x: x[:1, :1], tree))

        def served(key: str) -> Window:
            values, real = batch.inputs[key]
            return Window(values if self.views[key].per_sequence else filled(values), real)

        losses = {}
        for name, module in self.modules.items():
            inputs = {key: served(f"aux.{name}.{key}") for key in dict(module.views)}
            losses[name] = module.apply({"params": params[name]}, filled(features), inputs)
        return losses

    def _example(self, name: str) -> tuple[PyTree, dict[str, Window]]:
        """The shapes of the features and of one loss's views, for one step of one row."""
        if (features := self.model.step_shapes["features"]) is None:
            raise UsageError(f"aux.{name} reads the network's features, and it returns none")

        views = dict(self.modules[name].views)
        hidden = any(view.column.endswith("privileged") for view in views.values())
        if hidden and not self.model.spec.privileged_space:
            raise UsageError(f"aux.{name} reads the privileged state, but env.privileged is empty")

        def example() -> dict[str, Window]:
            steps = self.model.blank_trajectory(views, 1, 1)
            return make_sequences(steps, views, plan_sequences(steps, seq_len=1), ()).inputs

        try:
            return features.update(shape=(1, *features.shape)), jax.eval_shape(example)
        except ValueError as error:
            raise UsageError(f"cannot serve the views of aux.{name}: {error}") from error
