"""A short causal convolution. Below attention, it lets each slot hold the steps before it too."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gtrxl.masks import blank_out
from gtrxl.nn.core import check_positive
from gtrxl.nn.kernels.layers import Dense
from gtrxl.nn.window import WindowCore


class Layer(nn.Module):
    """x_t + W ReLU(sum over lags of W_lag LN(x_(t - lag))), within the episode."""

    dtype: Any

    @nn.compact
    def __call__(self, e: Array, mem: Array, reach: Array) -> Array:
        (_, steps, width), slots = e.shape, mem.shape[1]
        u = nn.LayerNorm(use_fast_variance=False, name="norm")(jnp.concatenate([mem, e], axis=1))
        by_lag = [
            blank_out(reach >= lag, u[:, slots - lag :][:, :steps]) for lag in range(slots + 1)
        ]
        hidden = Dense(width, dtype=self.dtype, name="conv")(jnp.concatenate(by_lag, axis=-1))
        return e + Dense(width, dtype=self.dtype, name="out")(nn.relu(hidden))

    def prefill(self, mem: Array) -> Array:
        return mem

    def step(self, e: Array, mem: Array, reach: Array) -> tuple[Array, Array]:
        y = self(e[:, None], mem, reach[:, None])
        return y[:, 0], jnp.concatenate([mem, e[:, None]], axis=1)[:, 1:]


class Conv(WindowCore):
    """Stacked layers, each of which reads `kernel_size` steps, counting the current one."""

    kernel_size: int = 4
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        check_positive(self, "embed_dim", "num_layers", "kernel_size")
        super().__post_init__()

    def setup(self) -> None:
        self.layers = [Layer(self.dtype) for _ in range(self.num_layers)]

    @property
    def span(self) -> int:
        return self.kernel_size - 1
