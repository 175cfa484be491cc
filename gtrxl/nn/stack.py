"""Several cores as one."""

from collections.abc import Callable, Iterator, Sequence

import flax.linen as nn
from jax import Array

from gtrxl.masks import PyTree
from gtrxl.nn.core import Core


class Composite(Core):
    """A core that holds other `cores`. Its memory, cache and record are tuples of theirs."""

    @property
    def span(self) -> int:
        return max(core.span for core in self.cores)

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> PyTree:
        return tuple(core.initial_memory(batch_size) for core in self.cores)

    @nn.nowrap
    def remember(
        self,
        memory: PyTree,
        records: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> PyTree:
        each = zip(self.cores, memory, records, strict=True)
        return tuple(core.remember(m, r, episode_start, valid) for core, m, r in each)

    def prefill(self, memory: PyTree) -> PyTree:
        return tuple(core.prefill(m) for core, m in zip(self.cores, memory, strict=True))


class Stack(Composite):
    """Any `cores`, from the input upwards: each reads the output of the one before.

    Their parameters lie under `cores_N`.
    """

    cores: Sequence[Core]

    def __post_init__(self) -> None:
        if not isinstance(self.cores, list | tuple) or not self.cores:
            raise ValueError(f"Stack takes a list of one core or more, and got {self.cores!r:.80}")
        for core in self.cores:
            if not isinstance(core, Core):
                raise ValueError(f"Stack takes instances of gtrxl.nn.Core, and got {core!r:.80}")
        self.cores = tuple(self.cores)
        super().__post_init__()

    @property
    def embed_dim(self) -> int | None:
        return next(filter(None, (getattr(core, "embed_dim", None) for core in self.cores)), None)

    def __call__(
        self,
        x: Array,
        memory: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> tuple[Array, PyTree]:
        memories = []
        for core, before in zip(self.cores, memory, strict=True):
            x, after = core(x, before, episode_start, valid)
            memories.append(after)
        return x, tuple(memories)

    def step(
        self, x: Array, cache: PyTree, episode_start: Array | None = None
    ) -> tuple[Array, PyTree, PyTree]:
        caches, records = [], []
        for core, before in zip(self.cores, cache, strict=True):
            x, after, record = core.step(x, before, episode_start)
            caches.append(after)
            records.append(record)
        return x, tuple(caches), tuple(records)


def members(core: Core) -> Iterator[Core]:
    """The core, or each that it stacks."""
    if not isinstance(core, Stack):
        yield core
    for inner in core.cores if isinstance(core, Stack) else ():
        yield from members(inner)


def with_members(core: Core, change: Callable[[Core], Core]) -> Core:
    if isinstance(core, Stack):
        return core.clone(cores=[with_members(inner, change) for inner in core.cores])
    return change(core)
