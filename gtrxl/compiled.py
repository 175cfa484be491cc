"""`jax.jit`, with compiled code shared between functions that trace to the same program.

Each function is traced afresh, so it computes what its code says now. The key is the whole traced
program with its constants, so sharing cannot change a result.
"""

import gc
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.stages import Compiled, Lowered

from gtrxl import backend, compile_cache

# For our own programs on a CPU, and each gives way to XLA_FLAGS.
CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,  # compiles in a quarter less time, and runs as fast
    "xla_cpu_prefer_vector_width": 512,  # where there is AVX-512
    "xla_disable_hlo_passes": "cse_barrier_expander",  # which would undo `kernels.stored`
}
if backend.OLDER_CODEGEN:  # it compiles in half the time
    CPU_OPTIONS["xla_cpu_use_fusion_emitters"] = False
# Where each core is a device, or a call is one step, sharing out a loop costs more than it earns.
ONE_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner,cse_barrier_expander"}
RUN_ONCE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
LARGE = 2**18  # numbers in an array that is passed to a program, and not compiled into it


@dataclass(frozen=True)
class _Program:
    key: tuple[Any, ...]
    work: list[Callable[[], Compiled]] = field(compare=False)  # emptied once done, as it is large


@lru_cache(maxsize=24)
def _compile(program: _Program) -> Compiled:
    return program.work.pop()()


class SharedJit:
    """`inspect` is shown each compiled program before it first runs, and may raise."""

    def __init__(
        self,
        function: Callable[..., Any],
        inspect: Callable[[Compiled], None] | None = None,
        donate: tuple[int, ...] = (),
        options: Mapping[str, Any] = {},
    ):
        # Were unused arguments dropped, the program's text would not say which ones it reads.
        self._jit = partial(jax.jit, donate_argnums=donate, keep_unused=True)
        self.jitted = self._jit(lambda *args: function(*args))
        self._inspect, self._options = inspect, options
        self._compiled: list[tuple[Compiled, list[Any]]] = []
        self._coming: tuple[Future[Compiled], list[Any]] | None = None

    def __call__(self, *args: Any) -> Any:
        if coming := self._coming:
            self._coming = None
            self._add(coming[0].result(), coming[1])
        for compiled, constants in self._compiled:
            with suppress(TypeError, ValueError):  # it is for other arguments
                return compiled(*args, *constants)
        if is_debugging() or is_traced(args):
            return self.jitted(*args)
        lowered, constants = self.lower(*args)
        self._add(_compiler(lowered, args, self._options)(), constants)
        compiled, constants = self._compiled[-1]
        return compiled(*args, *constants)

    def prepare(self, *args: Any) -> Any:
        """Begin to compile on another thread. `args` and the result are shapes."""
        (lowered, constants), thread = self.lower(*args), ThreadPoolExecutor(1)
        self._coming = thread.submit(_compiler(lowered, args, self._options)), constants
        thread.shutdown(wait=False)
        return lowered.out_info

    def lower(self, *args: Any) -> tuple[Lowered, list[Any]]:
        """The program; and the large arrays that it closes over, as its last arguments."""
        with _without_collecting():
            traced = self.jitted.trace(*args)
            jaxpr, constants = traced.jaxpr.jaxpr, dict(enumerate(traced.jaxpr.consts))
            if not (large := {i: x for i, x in constants.items() if np.size(x) >= LARGE}):
                return traced.lower(), []

            def function(*given: Any) -> Any:
                known = constants | dict(zip(large, given[len(args) :], strict=True))
                run = jaxpr_as_fun(ClosedJaxpr(jaxpr, list(known.values())))
                results = run(*jax.tree.leaves(given[: len(args)]))
                return jax.tree.unflatten(jax.tree.structure(traced.out_info), results)

            arrays = [np.asarray(x) for x in large.values()]
            return self._jit(function).lower(*args, *arrays), arrays

    def _add(self, compiled: Compiled, constants: list[Any]) -> None:
        if self._inspect:
            self._inspect(compiled)
        places = compiled.input_shardings[0][::-1] if constants else ()
        self._compiled.append((compiled, list(map(jax.device_put, constants[::-1], places))[::-1]))


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def is_debugging() -> bool:
    return jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Tracing makes many objects and little garbage, so looking for that only slows it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _compiler(lowered: Lowered, args: Any, more: Mapping[str, Any]) -> Callable[[], Compiled]:
    compile_cache.enable()
    text, places = lowered.as_text(), [_sharding(x) for x in jax.tree.leaves(args)]
    options: dict[str, Any] = {}
    if jax.default_backend() == "cpu":
        mesh = any(place and place.num_devices > 1 for place in places)
        wanted = CPU_OPTIONS | (ONE_THREAD if mesh else {}) | dict(more)
        options = {k: x for k, x in wanted.items() if k not in os.environ.get("XLA_FLAGS", "")}
    work = partial(lowered.compile, options)
    if "callback" in text or jax.config.values.get("jax_use_simplified_jaxpr_constants"):
        return work  # it holds Python functions or arrays that the text lacks
    devices = jax.config.values["jax_default_device"], *places
    key = hashlib.sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree, devices
    return partial(_compile, _Program((*key, *options.items()), [work]))


def _sharding(x: Any) -> Any:
    placed = isinstance(x, jax.ShapeDtypeStruct) or getattr(x, "committed", False)
    return x.sharding if placed else None
