"""Whatever exists only for speed. Each kernel is tested equal to the plain code that it replaces.

Beside each trick is how much longer an update takes without it, on one core of a CPU, at the
shape of docs/performance.md where it matters most.
"""

import jax


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"
