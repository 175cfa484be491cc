"""Data parallelism: rows act on their own device, and all devices share out each minibatch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gtrxl import backend
from gtrxl.compiled import is_traced
from gtrxl.errors import UsageError
from gtrxl.machine import available_cores

AXIS = "data"
LEAST_STEPS = 128  # of a minibatch, for a core: with fewer, it would mostly wait for the others
ROWS, WHOLE = PartitionSpec(AXIS), PartitionSpec()


class Devices:
    """A mesh of `wanted` devices, for so many `rows`, or blocks of them, and such a minibatch.

    With one, every method does the plain thing.
    """

    def __init__(self, wanted: int | str, rows: int, sequences: float, seq_len: int):
        count = _fastest(rows, sequences, seq_len) if wanted == "auto" else int(wanted)
        if rows % count:  # the config has checked the rows themselves
            raise UsageError(f"num_devices ({count}) must divide the rows of each task of env.mix")
        _split_cpu(count)
        found = jax.devices()
        if count > len(found) or (jax.process_count() > 1 and count != len(found)):
            raise UsageError(
                f"num_devices is {count}, but JAX has {len(found)} on {jax.process_count()} "
                "host(s). Over several hosts all must be used. "
                "Once JAX has started, only JAX_NUM_CPU_DEVICES can split a CPU into more."
            )
        self.mesh = Mesh(np.array(found[:count]), (AXIS,)) if count > 1 else None
        self.count, self.axis = count, AXIS if self.mesh else None

    def spread(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        if self.mesh is None:
            return function
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False
        )

    def place(self, tree: Any, spec: PartitionSpec) -> Any:
        """Lay out arrays of which every host has the same whole."""
        if is_traced(tree):
            return tree
        if self.mesh is None:
            return jax.device_put(tree)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, self._sharding(x, spec), x.__getitem__),
            jax.device_get(tree),
        )

    def described(self, shapes: Any, spec: PartitionSpec) -> Any:
        """The shapes of what `place` gives."""
        return jax.tree.map(lambda x: x.update(sharding=self._sharding(x, spec)), shapes)

    def _sharding(self, x: Any, spec: PartitionSpec) -> Any:
        """XLA gives every device the whole of an empty array."""
        return self.mesh and NamedSharding(self.mesh, spec if x.size else WHOLE)

    def local(self, tree: Any) -> Any:
        """Arrays that every device has whole, on the first device of this host."""
        return jax.tree.map(lambda x: x.addressable_data(0) if self.mesh else x, tree)


def _fastest(rows: int, sequences: float, seq_len: int) -> int:
    """The most devices, or cores of a CPU, that share out the rows and each get enough to do."""

    def most(limit: float) -> int:
        return max(n for n in range(1, max(1, int(limit)) + 1) if rows % n == 0)

    cores = most(min(available_cores(), sequences, sequences * seq_len / LEAST_STEPS))
    _split_cpu(cores)
    found = jax.device_count()
    if jax.process_count() > 1:
        if rows % found:
            raise UsageError(f"the hosts' {found} devices must divide rollout.num_envs ({rows})")
        return found
    if backend.on_accelerator():
        return most(min(found, sequences))
    return most(min(found, cores))


def _split_cpu(count: int) -> None:
    if count > 1 and jax.config.values["jax_num_cpu_devices"] < count:
        with suppress(RuntimeError):  # too late once JAX has started
            if not jax.distributed.is_initialized():
                jax.config.update("jax_num_cpu_devices", count)


def require_dtype(dtype: str) -> None:
    if dtype == "bfloat16" and (found := backend.compute_capability() or 8) < 8:
        raise UsageError(
            f"core.dtype is bfloat16, but this card, of compute capability {found}, has no such "
            "products: they came with 8.0. Set it to float32"
        )


def is_first_host() -> bool:
    """The one that writes and reports. Asking does not start JAX."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def own_rows(num_envs: int) -> slice:
    """The gymnasium environments that this host steps."""
    share = num_envs // jax.process_count()
    return slice(jax.process_index() * share, (jax.process_index() + 1) * share)


def all_rows(tree: Any) -> Any:
    """Every host's rows, joined."""
    return multihost_utils.process_allgather(tree, tiled=True) if jax.process_count() > 1 else tree


def largest_of_hosts(number: int) -> int:
    """Every host must call it."""
    return int(np.max(all_rows(np.array([number], np.int32))))
