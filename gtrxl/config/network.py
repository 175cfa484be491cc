"""The settings that shape the network."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from gtrxl import options
from gtrxl.built_in import PARTS
from gtrxl.config.mistakes import explain
from gtrxl.config.section import Count, Kwargs, Positive, Section, Size, SwitchOrAuto, part
from gtrxl.options import Activation, Norm


class InputsConfig(Section):
    prev_actions: Count = 1
    """Earlier actions that the network sees."""
    prev_rewards: Count = 0
    """Earlier rewards that the network sees; with env.episodes_per_task, by default 1."""
    frame_stack: Size = 1
    """Observations that the network sees, counting the current one."""
    normalize_obs: SwitchOrAuto = "auto"
    """Standardise by running statistics: auto does each Box but for bytes; true, choices too."""
    normalize_prev_rewards: bool = True
    """Standardise the earlier rewards that the network sees, by their running statistics."""
    symbols: bool = True
    """Have the default encoder count the symbols of a board, and auto standardise choices."""
    symbol_counts: Count = 320
    """Earlier steps over which the default encoder counts a small discrete observation's values."""
    clock: bool = True
    """Add sinusoids of the step's place in its episode to the core's input."""
    counts: Count = 0
    """Earlier steps over which the policy is told each option's count and rewards."""


class EncoderConfig(Section):
    kind: Annotated[str, part("encoder.kind")] = "default"
    """What turns the views into the core's input. set shares weights among like entries."""
    kwargs: Kwargs = Field(default={})
    """Arguments of your own encoder."""
    hidden_dims: tuple[Size, ...] = options.HIDDEN_DIMS
    """Widths of the MLP for vectors."""
    activation: Activation = "elu"
    """After each layer of the MLP and the CNN."""
    use_bias: bool = True
    """Whether layers have biases."""
    norm: Norm = "none"
    """Before each activation."""
    conv_filters: Annotated[tuple[tuple[Size, Size, Size], ...], Field(min_length=1)] = (
        options.CONV_FILTERS
    )
    """Channels, kernel size and stride of each layer of the CNN for images."""
    conv_padding: options.Padding = "same"
    """Padding of the convolutions."""
    pool: options.Pool = "none"
    """2x2 pooling after each convolution."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kwargs and ":" not in self.kind:
            raise ValueError("encoder.kwargs is for an encoder of your own: set encoder.kind")
        return self


class CoreConfig(Section):
    kind: Annotated[str, part("core.kind", stacks=True)] = "gtrxl+delta"
    """The sequence model, or a stack of them from the input upwards, joined by +."""
    kwargs: Kwargs = Field(default={})
    """Arguments of your own core; in a stack, also a table for each core under its name."""
    embed_dim: Size = options.EMBED_DIM
    """Width of the core's inputs and outputs."""
    num_layers: Size = 1
    """Layers of the core, or of each in a stack."""
    num_heads: Size = 2
    """Heads of attention, and of the delta rule."""
    num_kv_heads: Size | None = None
    """Heads of keys and values, which the others share; by default num_heads."""
    memory_length: Count = 320
    """Earlier steps that attention reaches, in each layer."""
    head_dim: Size | None = None
    """Width of a head; by default embed_dim / num_heads, and for delta at most 16."""
    mlp_dim: Size | None = None
    """Hidden width of each layer's MLP; by default embed_dim."""
    gate: Annotated[str, part("core.gate")] = "output"
    """What stands in place of residual connections."""
    gate_bias: float | None = None
    """Where the gate's bias starts; by default 2 for gru and otherwise 1."""
    norm_position: options.NormPosition = "post"
    """Layer norm before each sub-layer, or after each gate."""
    position: Annotated[str, part("core.position")] = "anchored_lag"
    """Position encoding: Transformer-XL's, RoPE, ALiBi and others."""
    attention_scale: Positive = 0.3
    """Multiplies attention's scores. Above 1, one slot can stand out of a long memory."""
    attention: Annotated[str, part("core.attention")] | None = None
    """What turns attention's scores into weights; by default softmax."""
    qk_norm: bool | None = None
    """Normalise attention's queries and keys; by default, not."""
    kernel_size: Size | None = None
    """Steps that each layer of conv reads; by default 4."""
    forget_bias: float | None = None
    """Where the bias of the LSTM's forget gate starts; by default 1."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the matrix products. Parameters, softmax and the loss stay float32."""
    remat: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    implementation: options.Implementation = "auto"
    """Of attention: the fast kernels, or the definition as it is written."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "gtrxl" and self.head_dim is None and self.embed_dim % self.num_heads:
            raise ValueError(
                f"core.num_heads ({self.num_heads}) must divide core.embed_dim "
                f"({self.embed_dim}), unless core.head_dim is set"
            )
        if self.kind == "gtrxl" and self.num_heads % (self.num_kv_heads or 1):
            raise ValueError(
                f"core.num_kv_heads ({self.num_kv_heads}) must divide core.num_heads "
                f"({self.num_heads})"
            )
        if self.kwargs and self.kind in PARTS["core.kind"]:
            raise ValueError(
                f"core.kwargs is for a core of your own or a stack, not for {self.kind}"
            )
        self.members()  # which checks their settings
        return self

    def members(self) -> list["CoreConfig"]:
        """This section, or one for each core of a stack, with that core's own settings.

        A member's `kwargs` are those outside any table, under the table of its name, under that
        of its place.
        """
        if len(names := self.kind.split("+")) == 1:
            return [self]
        labels = [(name.rpartition(":")[2], str(i)) for i, name in enumerate(names)]
        kwargs: dict[str, Any] = self.kwargs
        tables = {k: x for k, x in kwargs.items() if isinstance(x, dict) and k in sum(labels, ())}
        shared, found = {key: x for key, x in kwargs.items() if key not in tables}, []
        for name, (label, place) in zip(names, labels, strict=True):
            given = shared | tables.get(label, {}) | tables.get(place, {})
            own = {key.replace("-", "_"): x for key, x in given.items()}
            settings = {key: x for key, x in own.items() if f"core.{key}" in CORE_KEYS}
            try:
                member = self.model_validate(vars(self) | settings | {"kind": name, "kwargs": {}})
            except ValidationError as error:
                raise ValueError(f"{label} in core.kind: {explain(error)[0]}") from None
            own |= member.model_dump(include=set(settings))
            found.append(member.model_copy(update={"kwargs": own}))
        return found


class ActorCriticConfig(Section):
    hidden_dims: tuple[Size, ...] = options.HIDDEN_DIMS
    """Widths of the hidden layers of each head."""
    activation: Activation = "relu"
    """After each hidden layer."""
    use_bias: bool = True
    """Whether layers have biases."""
    norm: Norm = "none"
    """Before each activation."""
    shared: bool = True
    """Whether the critic shares the actor's encoder and core."""
    free_log_std: bool = True
    """Learn the log deviation as a parameter, not as a function of the state."""
    log_std_init: float = 0.0
    """Where the log deviation starts. Box bounds stand at -1 and 1."""
    log_std_bounds: tuple[float, float] = options.LOG_STD_BOUNDS
    """Where the log deviation is clipped."""
    max_combinations: Count = 256
    """Make several discrete choices as one, if they have at most this many combinations."""
    max_skip_weights: Count = 0
    """Map counts and discrete observations straight to the logits, if this many weights do."""
    skip_around_encoder: bool = False
    """Let that map read the observation even where an encoder of your own might hide it."""
    pointer: bool = True
    """Let the policy attend to what followed each discrete option, and so choose by that."""
    pointer_radius: Count = 2
    """If two choices are combined, as a row and a column, it also reads cells this far away."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.log_std_bounds[0] <= self.log_std_init <= self.log_std_bounds[1]:
            raise ValueError(
                f"actor_critic.log_std_init ({self.log_std_init}) must lie within "
                f"actor_critic.log_std_bounds {self.log_std_bounds}, lowest first"
            )
        return self


# The keys that are offered to an encoder and to a core.
ENCODER_KEYS, CORE_KEYS = (
    tuple(f"{name}.{key}" for key in section.model_fields if key not in ("kind", "kwargs"))
    for name, section in (("encoder", EncoderConfig), ("core", CoreConfig))
)
# While these are unset, a core keeps its own default.
OPTIONAL_KEYS = ("core.attention", "core.qk_norm", "core.kernel_size", "core.forget_bias")
CORE_PARTS = ("gate", "position", "attention")  # the keys of `core` that name a part
