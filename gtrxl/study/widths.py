"""The width at which one variant has as many parameters as another. Nothing is compiled."""

import math
import re
import warnings
from bisect import bisect_left
from contextlib import closing
from typing import TYPE_CHECKING

from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.formats.studies import counted_with

if TYPE_CHECKING:
    from gtrxl.envs import Spec

WIDTH, MAX_WIDTH = "core.embed_dim", 2**14
TOLERANCE = 0.05
_SHAPING = {"inputs", "encoder", "core", "actor_critic", "network"}
_EVEN_HEADS = ("anchored", "anchored_lag", "rotary")


class Widths:
    """It remembers its counts, since most trials of a study differ in nothing that shapes them."""

    def __init__(self, version: int) -> None:
        self._version, self._counts = version, dict[tuple["Spec", str], int]()
        self._specs: dict[str, Spec] = {}

    def count(self, config: Config) -> int:
        config = config.updated(counted_with(self._version))
        if (env := config.env.model_dump_json()) not in self._specs:
            self._specs[env] = _spec(config)
        if (
            key := (self._specs[env], config.model_dump_json(include=_SHAPING))
        ) not in self._counts:
            self._counts[key] = _count(config, self._specs[env])
        return self._counts[key]

    def match(self, config: Config, target: int) -> Config:
        """The config at the width whose count is nearest to `target`."""
        core = config.core
        heads = [n for k, n in config.flat().items() if re.fullmatch(r"core\.(.*\.)?num_heads", k)]
        step = 1 if core.head_dim or "core.num_heads" in config.ignored() else math.lcm(*heads)
        if not core.head_dim and "core.position" not in config.ignored():
            step *= 2 if any(x.position in _EVEN_HEADS for x in core.members()) else 1

        def count(width: int) -> int:
            return self.count(config.updated({WIDTH: width}))

        low, high = step, max(step, core.embed_dim // step * step)
        while count(high) < target:
            low, high = high, 2 * high
            if high > MAX_WIDTH:
                raise UsageError(f"no {WIDTH} up to {MAX_WIDTH:,} gives {target:,} parameters")
        widths = range(low, high + 1, step)
        above = bisect_left(widths, target, key=count)
        width = min(widths[max(above - 1, 0) : above + 1], key=lambda w: abs(count(w) - target))
        if abs(count(width) - target) > TOLERANCE * target:
            warnings.warn(
                f"match_params asks for {target:,} parameters, and the nearest that {core.kind} "
                f"gets is {count(width):,}, with {WIDTH} = {width}",
                stacklevel=2,
            )
        return config.updated({WIDTH: width})


def _spec(config: Config) -> "Spec":
    import jax

    from gtrxl.envs.factory import open_as

    with (
        jax.default_device("cpu"),  # a GPU's memory is for the workers
        closing(open_as(config.env, *next(iter(config.env.tasks().values())))) as factory,
    ):
        return factory.spec


def _count(config: Config, spec: "Spec") -> int:
    import jax

    from gtrxl.agents.build import build_model

    with jax.default_device("cpu"):
        return sum(
            leaf.size for leaf in jax.tree.leaves(build_model(config, spec).shapes["params"])
        )
