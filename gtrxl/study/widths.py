"""The width at which one variant has as many parameters as another. Nothing is compiled."""

import warnings
from bisect import bisect_left
from contextlib import closing

from gtrxl.config.schema import Config
from gtrxl.errors import UsageError
from gtrxl.formats.studies import counted_with

WIDTH, MAX_WIDTH = "core.embed_dim", 2**14
TOLERANCE = 0.05
_SHAPING = {"env", "inputs", "encoder", "core", "actor_critic", "network"}


class Widths:
    """It remembers its counts, since most trials of a study differ in nothing that shapes them."""

    def __init__(self, version: int) -> None:
        self._version, self._counts = version, dict[str, int]()

    def count(self, config: Config) -> int:
        if (key := config.model_dump_json(include=_SHAPING)) not in self._counts:
            self._counts[key] = _count(config.updated(counted_with(self._version)))
        return self._counts[key]

    def match(self, config: Config, target: int) -> Config:
        """The config at the width whose count is nearest to `target`."""
        core = config.core
        step = 1 if core.head_dim or "core.num_heads" in config.ignored() else core.num_heads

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


def _count(config: Config) -> int:
    import jax

    from gtrxl.agents.build import build_model
    from gtrxl.envs.factory import open_as

    with (
        jax.default_device("cpu"),  # a GPU's memory is for the workers
        closing(open_as(config.env, str(config.env.id), config.env.kwargs)) as factory,
    ):
        shapes = build_model(config, factory.spec).shapes
    return sum(leaf.size for leaf in jax.tree.leaves(shapes["params"]))
