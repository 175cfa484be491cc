"""Encoders for vectors and images. Both take any leading axes, which `valid` masks."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from gtrxl import options
from gtrxl.masks import blank_out
from gtrxl.nn.core import check_choice
from gtrxl.nn.kernels.layers import Conv, Dense
from gtrxl.nn.norms import BatchNorm

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "tanh": nn.tanh,
    "gelu": nn.gelu,
    "silu": nn.silu,
    "elu": nn.elu,
    "none": lambda x: x,
}
HE = nn.initializers.he_normal()


def check_width(module: nn.Module, layer: str, x: Array, unit: str = "features") -> None:
    """Refuse an input of another width than the one that `layer`'s weights were made for."""
    if module.has_variable("params", layer):
        width: int = module.get_variable("params", layer)["kernel"].shape[-2]
        if x.shape[-1] != width:
            name = type(module).__name__
            raise ValueError(f"{name} got shape {x.shape}, expected {width} {unit}")


class Layers(nn.Module):
    """The options of a stack of layers, each followed by `norm` and then `activation`."""

    _: KW_ONLY
    activation: str = "relu"
    use_bias: bool = True
    norm: str = "none"  # or "layer" or "batch", over the last axis
    dtype: Any = jnp.float32

    def activate(self, x: Array, layer: int, valid: Array | None, train: bool) -> Array:
        check_choice("norm", self.norm, options.Norm)
        check_choice("activation", self.activation, options.Activation)
        match self.norm:
            case "layer":
                x = nn.LayerNorm(use_fast_variance=False, name=f"norm_{layer}")(x)
            case "batch":
                x = BatchNorm(name=f"norm_{layer}")(x, valid, train)
        return ACTIVATIONS[self.activation](x)

    def check(self, x: Array, axes: tuple[str, ...], first: str, valid: Array | None) -> None:
        """Refuse an input without these last `axes`, or of another width than the weights'."""
        name, leading = type(self).__name__, x.shape[: -len(axes)]
        if x.ndim <= len(axes):
            raise ValueError(f"{name} got shape {x.shape}, expected [B, ..., {', '.join(axes)}]")
        if valid is not None and valid.shape != leading[: valid.ndim]:
            raise ValueError(f"{name} got valid of shape {valid.shape}, expected {leading}")
        check_width(self, first, x, axes[-1])


class MLP(Layers):
    """[..., features] to [..., hidden_dims[-1]]. With no `hidden_dims` it is the identity."""

    hidden_dims: Sequence[int] = options.HIDDEN_DIMS

    @nn.compact
    def __call__(self, x: Array, valid: Array | None = None, train: bool = False) -> Array:
        self.check(x, ("features",), "dense_0", valid)
        x = blank_out(valid, x)
        for i, width in enumerate(self.hidden_dims):
            x = Dense(width, self.use_bias, self.dtype, kernel_init=HE, name=f"dense_{i}")(x)
            x = self.activate(x, i, valid, train)
        return x.astype(jnp.float32)


class FeedForward(nn.Module):
    """x + MLP(LN(x)), with which a layer of a linear recurrence ends."""

    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        u = nn.LayerNorm(use_fast_variance=False, name="norm")(x)
        hidden = nn.relu(Dense(x.shape[-1], dtype=self.dtype, name="mlp1")(u))
        return x + Dense(x.shape[-1], dtype=self.dtype, name="mlp2")(hidden)


class CNN(Layers):
    """[..., height, width, channels] to [..., features]: convolutions, flattened.

    Attributes:
        filters: (channels, kernel size, stride) for each layer.
        padding: "same" or "valid".
        pool: "none", or "max" or "avg" for 2x2 pooling after each layer.
    """

    filters: Sequence[tuple[int, int, int]] = options.CONV_FILTERS
    padding: str = "same"
    pool: str = "none"

    @nn.compact
    def __call__(self, x: Array, valid: Array | None = None, train: bool = False) -> Array:
        self.check(x, ("height", "width", "channels"), "conv_0", valid)
        check_choice("padding", self.padding, options.Padding)
        check_choice("pool", self.pool, options.Pool)
        size, x = x.shape[-3:-1], blank_out(valid, x)
        for i, (channels, kernel, stride) in enumerate(self.filters):
            x = Conv(
                channels,
                (kernel, kernel),
                stride,
                self.padding.upper(),
                use_bias=self.use_bias,
                dtype=self.dtype,
                kernel_init=HE,
                name=f"conv_{i}",
            )(x)
            if min(x.shape[-3:-1]) < (1 if self.pool == "none" else 2):
                raise ValueError(
                    f"an image of {size[0]}x{size[1]} has no pixel left after layer {i + 1} of the "
                    "CNN: use fewer or smaller filters, 'same' padding, or no pooling"
                )
            x = self.activate(x, i, valid, train)
            if self.pool != "none":
                rows, columns = x.shape[-3] // 2, x.shape[-2] // 2
                cells = x[..., : 2 * rows, : 2 * columns, :]
                cells = cells.reshape(*x.shape[:-3], rows, 2, columns, 2, channels)
                x = cells.max((-4, -2)) if self.pool == "max" else cells.mean((-4, -2))
        return x.reshape(*x.shape[:-3], -1).astype(jnp.float32)
