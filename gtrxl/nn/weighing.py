"""How attention turns scores into weights.

A weighing is any Flax module `(scores, mask) -> weights`, all [B, H, Q, W], though the mask may
broadcast. Each layer has its own. The mask is true where a query may see a key, and every query
sees at least itself. The order of the keys, the masked ones and other queries must not matter.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array


class Softmax(nn.Module):
    def __call__(self, scores: Array, mask: Array) -> Array:
        return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf), axis=-1)


class Sink(nn.Module):
    """A softmax with one more slot, which has a learned score and no value.

    So a head can attend to nothing, and its output tells how many keys matched.
    """

    @nn.compact
    def __call__(self, scores: Array, mask: Array) -> Array:
        sink = self.param("sink", nn.initializers.zeros, (scores.shape[1],), jnp.float32)
        sink = sink[None, :, None, None]
        scores = jnp.where(mask, scores, -jnp.inf)
        largest = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), sink))
        shares = jnp.exp(scores - largest)
        return shares / (shares.sum(-1, keepdims=True) + jnp.exp(sink - largest))
