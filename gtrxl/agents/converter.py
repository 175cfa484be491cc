"""From a JAX function to ONNX, by jax2onnx in a process of its own.

jax2onnx replaces parts of JAX and Flax, some of them for good, and configures `logging`.
"""

import logging
import os
import pickle
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import jax
import loky
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import batching

from gtrxl.config.names import starting_python
from gtrxl.errors import UsageError

Arrays = dict[str, Any]
OPSET = 21
IDLE_SECONDS = 30  # the process stays for another export, as importing takes most of the time

_executors: list[Any] = []


def to_onnx(function: Callable[[Arrays], Arrays], inputs: Arrays, notes: dict[str, str]) -> bytes:
    """A model of `vmap(function)` for any batch size. `inputs` has the shapes of one row.

    `notes` describe some of them, in the file's metadata.
    """
    try:
        job = cloudpickle.dumps((function, inputs, notes))
    except Exception as error:
        raise UsageError(f"cannot export a network that cannot be pickled: {error}") from error
    with starting_python():
        if not _executors:
            options = {"timeout": IDLE_SECONDS, "env": {"JAX_PLATFORMS": "cpu"}}
            prepare = partial(_prepare, os.getpid())
            _executors.append(loky.ProcessPoolExecutor(1, initializer=prepare, **options))
        converted = _executors[0].submit(_convert, job)
    try:
        return converted.result()
    except (KeyboardInterrupt, loky.BrokenProcessPool):
        _executors.pop().shutdown(kill_workers=True)
        raise
    except Exception as error:
        raise UsageError(f"cannot export this network: {error!r:.400}") from error


def _prepare(parent: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    logging.disable(logging.WARNING)
    # JAX 0.12 dropped two private names, which jax2onnx and its import of flax.nnx still ask for.
    vars(jax._src.core).setdefault("ClosedJaxpr", ClosedJaxpr)
    vars(jax._src.tree_util).setdefault("_registry", {})
    rules: Any = batching.fancy_primitive_batchers
    rules[lax.pad_p] = partial(_pad_batch, rules[lax.pad_p])


def _convert(job: bytes) -> bytes:
    function, inputs, notes = pickle.loads(job)
    outputs: list[str] = []

    def listed(*arrays: Array) -> list[Array]:
        named = function(dict(zip(inputs, arrays, strict=True)))
        outputs.extend(named)
        return list(named.values())

    # Traced first and for one row, the network meets neither the patches nor a symbolic size.
    traced = jax.make_jaxpr(listed)(*inputs.values())
    import jax2onnx
    from onnx_ir import from_proto, to_proto
    from onnx_ir.passes.common import RemoveUnusedNodesPass

    model: Any = jax2onnx.to_onnx(
        jax.vmap(jaxpr_as_fun(traced)),
        [jax.ShapeDtypeStruct(("batch", *x.shape), x.dtype) for x in inputs.values()],
        model_name="policy",
        opset=OPSET,
        input_names=list(inputs),
        output_names=outputs,
    )
    model = from_proto(model)
    model.metadata_props.update(notes)
    RemoveUnusedNodesPass()(model)  # onnxruntime would warn of each unused constant
    return to_proto(model).SerializeToString()


def _pad_batch(rule: Any, axis: Any, args: Any, dims: Any, *, padding_config: Any) -> Any:
    """jax2onnx cannot pad an array that has a symbolic size, but it can concatenate."""

    def pad(x: Array, value: Array) -> Array:
        for i, (before, after, _) in enumerate(padding_config):
            ends = (
                lax.broadcast(value, (*x.shape[:i], n, *x.shape[i + 1 :])) for n in (before, after)
            )
            parts = [next(ends), x, next(ends)]
            x = lax.concatenate([part for part in parts if part.shape[i]] or [x], i)
        return x

    if dims[0] is None or any(min(ends) < 0 or between for *ends, between in padding_config):
        return rule(axis, args, dims, padding_config=padding_config)
    return jax.vmap(pad, tuple(dims))(*args), 0
