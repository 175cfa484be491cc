"""`Attention.attend` as one operation, for a GPU or a TPU. cuDNN stores no scores."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl import backend
from gtrxl.nn import parts
from gtrxl.nn.attention import Attention, window_mask
from gtrxl.nn.weighing import Softmax


def attend(module: Attention, q: Array, k: Array, v: Array, i: Any, j: Any, reach: Array) -> Array:
    """It knows of a `turn` and a `bias`, and of nothing else in the score."""
    q, k = parts.turn(module.position, q, i), parts.turn(module.position, k, j)
    if (bias := module.encoding().bias) is not None:
        bias = module.at_lags(bias, i[:, None] - j[None, :])[None]
    fits = module.head_dim % 8 == 0 and module.head_dim <= 128 and len(i) % 2 == len(j) % 2 == 0
    # cuDNN would round a bias to bfloat16, which acting does not.
    cudnn = fits and bias is None and jnp.dtype(module.dtype) == jnp.bfloat16
    cudnn = cudnn and (backend.compute_capability() or 0) >= 8
    # Under `vmap`, JAX's rule for cuDNN needs a mask for each head, which is mapped as `q` is.
    mask = window_mask(i, j, reach)[:, None] | (abs(q[:, 0, :, :1, None]) < 0)
    return jax.nn.dot_product_attention(
        q.astype(module.dtype),
        k.astype(module.dtype),
        v.astype(module.dtype),
        bias,
        mask,
        scale=module.attention_scale / module.head_dim**0.5,
        implementation="cudnn" if cudnn else "xla",
    ).astype(q.dtype)


def equals_definition(module: Attention) -> bool:
    """Tried on random numbers while tracing, so that no term of the definition is dropped.

    A result that depends on parameters is not known by then, and counts as different.
    """
    if type(module.weighing) is not Softmax:
        return False
    slots, random = module.memory_length, np.random.default_rng(0)
    j = np.arange(slots + 2)
    with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
        q = jnp.float32(random.normal(size=(2, 2, module.num_heads, module.head_dim)))
        k, v = jnp.float32(random.normal(size=(2, 2, len(j), module.num_kv_heads, module.head_dim)))
        reach = jnp.array([[slots, slots], [0, min(1, slots)]])
        expected, _ = Attention.attend(module, q, k, v, j[-2:], j, reach, module.encoding())
        gap = jnp.abs(attend(module, q, k, v, j[-2:], j, reach) - expected).max()
    tolerance = 1e-4 if jnp.finfo(module.dtype).bits >= 32 else 0.05
    return not isinstance(gap, jax.core.Tracer) and float(gap) < tolerance
