"""Whatever exists only for speed. Each kernel is tested equal to the plain code that it replaces.

Beside each trick is how much longer the core's gradient, or its acting, takes without it: on one
core of a CPU, at a shape of docs/performance.md. Gradients are 80 to 90% of an update.
"""

import jax


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"
