"""Whatever exists only for speed. Each kernel is tested equal to the plain code that it replaces.

Beside each trick is how much longer the core's gradient, or its acting, takes without it: on one
core of a CPU, at a shape of docs/performance.md. Gradients are 80 to 90% of an update.
"""

from typing import Any

import jax

from gtrxl import backend


def stored(x: Any) -> Any:
    """`x`, computed once and kept, as is its gradient.

    XLA's CPU compiler would compute it again within each operation that reads it, and would do the
    same for all that it comes from. In a profile of the small shape, that is a seventh of learning.
    """
    return x if backend.on_accelerator() else jax.lax.optimization_barrier(x)
