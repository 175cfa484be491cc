"""Batches of several tasks as one batch."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gtrxl.compiled import SharedJit
from gtrxl.envs.vector import Episodes, Observation, Transition, VectorEnv
from gtrxl.masks import PyTree


class Mixture:
    """The rows come in equal blocks, in each of which part i has `block[i]` of them.

    So a device or a host that takes whole blocks runs the same program as the others.
    """

    def __init__(self, parts: Sequence[VectorEnv], block: Sequence[int]):
        self.parts, self.block, self.spec = parts, block, parts[0].spec
        self.pure = all(part.pure for part in parts)
        self.xp: Any = jnp if self.pure else np
        self._resets = [self._callable(part, part.reset) for part in parts]
        self._steps = [self._callable(part, part.step) for part in parts]

    def reset(self, seeds: Any) -> tuple[Any, Observation]:
        results = (reset(x) for reset, x in zip(self._resets, self._split(seeds), strict=True))
        states, observations = zip(*results, strict=True)
        return states, self._join(observations)

    def step(self, state: Any, action: Any) -> tuple[Any, Observation, Transition]:
        each = zip(self._steps, state, self._split(action), strict=True)
        states, observations, steps = zip(*(step(s, a) for step, s, a in each), strict=True)
        return states, self._join(observations), self._join([self._filled(x, steps) for x in steps])

    def hurried(self) -> AbstractContextManager[None]:
        return nullcontext()  # its parts' sandboxes cannot all be open

    def close(self) -> None:
        with ExitStack() as stack:
            for part in self.parts:
                stack.callback(part.close)

    def _callable(self, part: VectorEnv, method: Any) -> Any:
        """Beside gymnasium's environments, one in JAX is compiled on its own."""
        return SharedJit(method) if part.pure and not self.pure else method

    def _filled(self, step: Transition, steps: Sequence[Transition]) -> Transition:
        """With whatever another task's step has."""
        xp, ended = self.xp, step.terminated | step.truncated
        unknown = xp.full(len(ended), np.nan, np.float32)
        step = step._replace(info={k: step.info.get(k, unknown) for x in steps for k in x.info})
        if step.idle is None and any(x.idle is not None for x in steps):
            step = step._replace(idle=xp.zeros_like(ended))
        if step.recorded is None and any(x.recorded for x in steps):
            step = step._replace(recorded=Episodes(ended, unknown, xp.full(len(ended), -1, "i")))
        return step

    def _split(self, rows: PyTree) -> list[PyTree]:
        def of_part(i: int, x: Any) -> Any:
            return self.xp.asarray(x)[np.flatnonzero(owners(self.block, len(x)) == i)]

        return [jax.tree.map(lambda x, i=i: of_part(i, x), rows) for i in range(len(self.parts))]

    def _join(self, parts: Sequence[PyTree]) -> PyTree:
        def join(*xs: Any) -> Any:
            x = self.xp.concatenate(xs)
            return x[owners(self.block, len(x)).argsort(kind="stable").argsort()]

        return jax.tree.map(join, *parts)


def owners(block: Sequence[int], size: int) -> np.ndarray:
    """The part that each of `size` rows belongs to."""
    return np.resize(np.repeat(np.arange(len(block)), block), size)


def share_out(shares: Sequence[int], size: int) -> list[int]:
    """Rows for each task, as near to its share as whole numbers allow, and one at least."""
    wanted = [Fraction(size * share, sum(shares)) for share in shares]
    counts = [max(1, int(x)) for x in wanted]
    while gap := size - sum(counts):
        step = 1 if gap > 0 else -1
        free = (i for i, count in enumerate(counts) if count + step)
        counts[max(free, key=lambda i: step * (wanted[i] - counts[i]))] += step
    return counts
