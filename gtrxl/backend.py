"""What JAX runs on."""

import jax

OLDER_CODEGEN = jax.__version_info__ < (0, 11)  # whether XLA still has its older one for a CPU


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def compute_capability() -> float | None:
    """Of an NVIDIA card: 8 and above is Ampere or later. None on anything else."""
    device = jax.local_devices()[0]
    return float(device.compute_capability) if "cuda" in device.client.platform_version else None
