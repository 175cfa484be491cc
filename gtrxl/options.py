"""The choices and defaults that the modules and the config share. It loads neither."""

from typing import Final, Literal

NormPosition = Literal["pre", "post"]
Implementation = Literal["auto", "plain"]
Activation = Literal["relu", "tanh", "gelu", "silu", "elu", "none"]
Norm = Literal["none", "layer", "batch"]
Padding = Literal["same", "valid"]
Pool = Literal["none", "max", "avg"]

EMBED_DIM: Final = 64
NUM_LAYERS: Final = 2
NUM_HEADS: Final = 4
MEMORY_LENGTH: Final = 32
GATE: Final = "gru"
POSITION: Final = "relative"
NORM_POSITION: Final = "pre"
HIDDEN_DIMS: Final = (64,)
CONV_FILTERS: Final = ((16, 3, 2), (32, 3, 2))
LOG_STD_BOUNDS: Final = (-20.0, 3.0)
