"""Many parameters as a few arrays, on which an optimiser compiles and runs sooner."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from gtrxl.masks import PyTree

VECTOR = "vector"


class Packing:
    """Of parameters with these `shapes`: a stack for each `group` of like ones, and one vector.

    `group` gives a name for an array's stack, or `VECTOR`.
    """

    def __init__(self, shapes: PyTree, group: Callable[[Any], Hashable]):
        self.leaves, self.names = jax.tree.leaves(shapes), shapes.keys()
        self.tree: Any = jax.tree.structure(shapes)
        self.places: dict[str, list[int]] = {}
        for i, x in enumerate(self.leaves):
            self.places.setdefault(str(group(x)), []).append(i)

    def pack(self, tree: PyTree, xp: Any = jnp) -> dict[str, Any]:
        """A part that an optimiser's state masks out stays so."""
        leaves = self.tree.flatten_up_to(tree)

        def joined(name: str, parts: list[Any]) -> Any:
            if isinstance(parts[0], optax.MaskedNode):
                return parts[0]
            return xp.concatenate([x.ravel() for x in parts]) if name == VECTOR else xp.stack(parts)

        return {name: joined(name, [leaves[i] for i in at]) for name, at in self.places.items()}

    def unpack(self, packed: dict[str, Any]) -> PyTree:
        leaves: list[Any] = [optax.MaskedNode()] * len(self.leaves)
        for name, x in packed.items():
            at, start = self.places[name], 0
            for n, i in enumerate([] if isinstance(x, optax.MaskedNode) else at):
                like = self.leaves[i]
                leaves[i] = (
                    x[start : start + like.size].reshape(like.shape) if name == VECTOR else x[n]
                )
                start += like.size
        return jax.tree.unflatten(self.tree, leaves)

    def around(
        self, inner: optax.GradientTransformation, axis: str | None
    ) -> optax.GradientTransformation:
        """The devices of `axis` share out each tall stack, which halves Muon's products on two."""

        def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
            whole = self.pack(grads), state, params and self.pack(params)
            count = jax.lax.axis_size(axis) if axis else 1

            def is_shared(x: Any) -> bool:
                return x.ndim == 3 and count > 1 and len(x) >= 2 * count

            def own(x: Any) -> Any:
                size = -(-len(x) // count)
                padded = jnp.pad(x, [(0, size * count - len(x)), (0, 0), (0, 0)])
                return jax.lax.dynamic_slice_in_dim(padded, jax.lax.axis_index(axis) * size, size)

            def gathered(x: Any, like: Any) -> Any:
                return (
                    jax.lax.all_gather(x, axis, tiled=True)[: len(like)] if is_shared(like) else x
                )

            results = inner.update(*jax.tree.map(lambda x: own(x) if is_shared(x) else x, whole))
            updates, state = jax.tree.map(gathered, results, whole[:2])
            return self.unpack(updates), state

        return optax.GradientTransformation(lambda params: inner.init(self.pack(params)), update)

    def by_parameter(self, state: PyTree) -> PyTree:
        """The state that the optimiser would have without packing, as a checkpoint holds it."""

        def is_packed(x: Any) -> bool:
            return isinstance(x, dict) and x.keys() == self.places.keys()

        state = jax.device_get(state)
        return jax.tree.map(
            lambda x: self.unpack(x) if is_packed(x) else x, state, is_leaf=is_packed
        )

    def packed(self, state: PyTree) -> PyTree:
        """The inverse of `by_parameter`."""

        def is_whole(x: Any) -> bool:
            return isinstance(x, dict) and x.keys() == self.names

        return jax.tree.map(
            lambda x: self.pack(x, np) if is_whole(x) else x, state, is_leaf=is_whole
        )
