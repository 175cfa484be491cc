"""The laws of a core, checked on random weights, inputs and episodes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.masks import PyTree
from gtrxl.nn import Core, Memory, recall

ROWS = 4


def check_core(
    core: Core, *, embed_dim: int | None = None, tolerance: float = 1e-4, seed: int = 0
) -> None:
    """Raise an `AssertionError` that names the first law that `core` breaks, and where.

    - Outputs and gradients are finite, also with the first weights and a blank memory.
    - Causality: an output depends on no later step and on no other row.
    - Window: with a `Memory` of L layers and M slots, on no step more than L x M back.
    - Reset: after `episode_start`, outputs are those of a blank memory.
    - Padding: right padding and empty slots, even of NaN, change no output, memory or gradient.
    - Replay: a sequence gives the same outputs whole, in chunks and through the cache. `remember`
      rebuilds the memory from the records, and the last `span` of them are enough.

    Args:
        core: reads and writes arrays [B, T, D].
        embed_dim: D; by default the core's own, or 8 if it has none.
        tolerance: absolute plus relative. Products in bfloat16 need about 0.1.
        seed: of the weights, the inputs and the episodes.
    """
    if not isinstance(core, Core):
        raise ValueError(f"check_core takes an instance of gtrxl.nn.Core, and got {core!r}")
    with jax.default_matmul_precision("highest"):
        check = _Check(core, embed_dim or getattr(core, "embed_dim", 0) or 8, tolerance, seed)
        check.causality()
        check.window()
        check.reset()
        check.padding()
        check.chunks()
        check.cache()


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


class _Check:
    """One sequence `x`, read from a used `memory`, and its outputs `y` to compare others with."""

    def __init__(self, core: Core, width: int, tolerance: float, seed: int) -> None:
        self.core, self.tolerance, self.rng = core, tolerance, np.random.default_rng(seed)
        self.blank = core.initial_memory(ROWS)
        self.windowed = isinstance(self.blank, Memory)
        self.reach = int(np.prod(self.blank.states.shape[1:3])) if self.windowed else core.span
        self.steps = 2 * (self.reach // 2 + 5)
        self.shape, self.t = (ROWS, self.steps, width), np.arange(self.steps)
        self.x, self.later = self.noise(), self.noise()
        # Row 0 is one long episode. Row 1 has several, row 2 starts one at each end, 3 is random.
        self.starts = np.zeros(self.shape[:2], bool)
        self.starts[1, [2, 3, self.steps // 2]] = self.starts[2, [0, -1]] = True
        self.starts[3, self.rng.choice(self.steps, 3)] = True
        self.no_starts, self.all_valid = np.zeros_like(self.starts), np.ones_like(self.starts)

        variables = jax.jit(core.init)(jax.random.key(seed), self.x[:, :1], self.blank)
        params = jax.tree.map(self.shaken, variables.get("params", {}))
        self.variables = {**variables, "params": params}
        self.run = jax.jit(self._outputs_and_gradients)
        self.memory = self.call(self.noise(), self.blank, self.starts[[0, 2, 1, 3]])[1]
        self.y, self.after = self.call(self.x, self.memory, self.starts)
        self.finite("first weights and a blank memory", variables, self.blank)
        self.finite("random weights and a used memory", self.variables, self.memory)

    def finite(self, case: str, variables: PyTree, memory: PyTree) -> None:
        variables = {"params": {}, **variables}
        y, _, gradients = self.run(variables, self.x, memory, self.starts, self.all_valid)
        results = {"an output": y} | {
            f"a gradient of {_name(path)}": x for path, x in jax.tree.leaves_with_path(gradients)
        }
        for what, x in results.items():
            if not np.isfinite(x).all():
                name = type(self.core).__name__
                raise AssertionError(f"{name} gives {what} that is not finite, with {case}")

    def causality(self) -> None:
        for t in range(1, self.steps, max(1, self.steps // 16)):
            kept = np.broadcast_to(self.t < t, self.starts.shape)
            y, _ = self.call(self.changed(~kept), self.memory, self.starts)
            self.expect("causality", f"inputs from step {t} on change earlier outputs", y, kept)
        for row in range(ROWS):
            kept = np.broadcast_to(np.arange(ROWS)[:, None] == row, self.starts.shape)
            y, _ = self.call(self.changed(~kept), self.memory, self.starts)
            self.expect("causality", "one row's inputs change another's outputs", y, kept)

    def window(self) -> None:
        if self.windowed:
            y, _ = self.call(self.changed(self.t == 0), self.memory, self.starts)
            what = f"step 0 changes outputs more than L x M = {self.reach} steps later"
            self.expect("window", what, y, self.t > self.reach)

    def reset(self) -> None:
        for t in np.flatnonzero(self.starts.any(0)):
            starts = np.roll(self.starts & (self.t > t)[None], -t, 1)
            y, _ = self.call(np.roll(self.x, -t, 1), self.blank, starts)
            what = f"an episode that starts at step {t} does not run as from a blank memory"
            self.expect("reset", what, np.roll(y, t, 1), np.outer(self.starts[:, t], self.t >= t))

    def padding(self) -> None:
        valid = self.t[None] < np.array(
            [[self.steps - 3], [1], [0], [self.rng.integers(self.steps)]]
        )
        y, after, gradients = self.run(self.variables, self.x, self.memory, self.starts, valid)
        self.expect("padding", "`valid` changes the outputs of real steps", y, valid)
        for junk in np.array([1e30, np.nan], np.float32):
            x = np.where(valid[..., None], self.x, junk)
            cases = {f"padding of {junk:g}": (x, self.memory, self.starts | ~valid)}
            if self.windowed:
                slots = np.arange(self.memory.states.shape[2], 0, -1)
                empty = (slots > np.asarray(self.memory.length)[:, None])[:, None, :, None]
                memory = self.memory.replace(states=np.where(empty, junk, self.memory.states))
                cases[f"{junk:g} in empty memory slots"] = self.x, memory, self.starts
            for case, arguments in cases.items():
                got = self.run(self.variables, *arguments, valid)
                self.expect("padding", f"{case} changes outputs", got[0], expected=y)
                self.expect_memory("padding", f"{case} changes the memory", got[1], after)
                leaves = jax.tree.leaves_with_path(got[2]), jax.tree.leaves(gradients)
                for (path, a), b in zip(*leaves, strict=True):
                    if not self.close(a, b).all():
                        self.fail("padding", f"{case} changes the gradient of {_name(path)}")

    def chunks(self) -> None:
        half = self.steps // 2
        apply = jax.jit(self.core.apply)
        first, memory = apply(self.variables, self.x[:, :half], self.memory, self.starts[:, :half])
        second, memory = apply(self.variables, self.x[:, half:], memory, self.starts[:, half:])
        y = np.concatenate([first, second], 1)
        self.expect("replay", f"chunks of {half} steps differ from the whole sequence", y)
        self.expect_memory("replay", "chunks leave another memory", memory, self.after)

        memory, t = self.memory, 0
        for size in (1, 0, 3, self.steps - 4):
            valid = np.broadcast_to(self.t < size, self.starts.shape)
            y, memory = self.call(
                np.roll(self.x, -t, 1), memory, np.roll(self.starts, -t, 1), valid
            )
            what = "padded chunks differ from the whole sequence"
            self.expect("replay", what, np.roll(y, t, 1), np.roll(valid, t, 1))
            t += size

    def cache(self) -> None:
        y, remembered, first, recalled = jax.jit(self._step_by_step)(self.variables, self.memory)
        self.expect("replay", "`prefill` and `step` differ from the whole sequence", y)
        what = "`remember` does not rebuild the memory from the records of `step`"
        self.expect_memory("replay", what, remembered, self.after)
        after_one = self.call(self.x, self.memory, self.starts, self.all_valid & (self.t < 1))[1]
        self.expect_memory("replay", f"with `valid`, {what}", first, after_one)
        what = f"the last `span` = {self.core.span} records do not determine the memory"
        self.expect_memory("replay", what, recalled, self.after)

    def _step_by_step(self, variables: PyTree, memory: PyTree) -> tuple[PyTree, ...]:
        core, starts = self.core, jnp.asarray(self.starts)

        def step(cache: PyTree, now: Any) -> tuple[PyTree, PyTree]:
            stepped: Any = core.apply(variables, now[0], cache, now[1], method="step")
            return stepped[1], (stepped[0], stepped[2])

        cache: PyTree = core.apply(variables, memory, method="prefill")
        _, out = jax.lax.scan(step, cache, (self.x.swapaxes(0, 1), starts.T))
        y, records = jax.tree.map(lambda a: a.swapaxes(0, 1), out)
        latest = self.t[max(0, self.steps - core.span) :]
        real = latest[None] >= (self.starts * self.t).max(1, keepdims=True)
        return (
            y,
            core.remember(memory, records, starts),
            core.remember(memory, records, starts, jnp.asarray(self.all_valid & (self.t < 1))),
            recall(core, jax.tree.map(lambda a: a[:, latest], records), jnp.asarray(real)),
        )

    def _outputs_and_gradients(self, variables: PyTree, x: Array, *arguments: Any) -> PyTree:
        def loss(at: PyTree) -> tuple[Array, PyTree]:
            y, memory = self.core.apply(variables | {"params": at["params"]}, at["x"], *arguments)
            return jnp.sin(y).mean(), (y, memory)

        gradients, (y, memory) = jax.grad(loss, has_aux=True)(
            {"params": variables["params"], "x": x}
        )
        return y, memory, gradients

    def call(self, x: Any, memory: PyTree, starts: Any, valid: Any = None) -> tuple[Any, PyTree]:
        valid = self.all_valid if valid is None else valid
        y, memory, _ = self.run(self.variables, x, memory, starts, valid)
        return np.asarray(y), memory

    def noise(self) -> np.ndarray:
        return self.rng.normal(size=self.shape).astype(np.float32)

    def changed(self, where: np.ndarray) -> np.ndarray:
        return np.where(where[..., None], self.noise(), self.x)

    def shaken(self, weights: Array) -> np.ndarray:
        """So that what starts at zero counts too."""
        spread = 0.3 / np.sqrt(np.prod(weights.shape[:-1]))
        return (np.asarray(weights) + self.rng.normal(0, spread, weights.shape)).astype(
            weights.dtype
        )

    def close(self, a: Any, b: Any) -> np.ndarray:
        a, b = np.asarray(a, float), np.asarray(b, float)
        return np.isclose(a, b, self.tolerance, self.tolerance)

    def expect(self, law: str, what: str, y: Any, where: Any = True, expected: Any = None) -> None:
        """That `y` is as `expected`, by default the whole sequence's outputs, at steps `where`."""
        y, expected = np.asarray(y), np.asarray(self.y if expected is None else expected)
        if y.shape != expected.shape:
            self.fail(law, f"{what}: shape {y.shape}, expected {expected.shape}")
        wrong = ~self.close(y, expected).reshape(ROWS, self.steps, -1).all(-1) & where
        if wrong.any():
            t, row = np.argwhere(wrong.T)[0]
            gap = float(np.abs(y[row, t] - expected[row, t]).max())
            self.fail(law, f"{what}; first at row {row}, step {t}, by {gap:.2g}")

    def expect_memory(self, law: str, what: str, memory: PyTree, expected: PyTree) -> None:
        """Two memories are the same if what follows them is."""
        y, wanted = (self.call(self.later, m, self.no_starts)[0] for m in (memory, expected))
        self.expect(law, f"{what}, as the next sequence shows", y, expected=wanted)

    def fail(self, law: str, what: str) -> None:
        raise AssertionError(f"{type(self.core).__name__} breaks the {law} law: {what}")
