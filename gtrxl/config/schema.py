"""Every setting of a run: frozen, typed and validated. docs/config.md lists them."""

import inspect
import json
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from gtrxl.built_in import PARTS, built_in
from gtrxl.config.environment import EnvConfig, EvalConfig
from gtrxl.config.files import flatten, merge, read_file
from gtrxl.config.implied import STEPS, implied
from gtrxl.config.learning import (
    ALGORITHM_KEYS,
    AuxConfig,
    ImitationConfig,
    OptimizerConfig,
    PPOConfig,
    PQNConfig,
    VMPOConfig,
)
from gtrxl.config.mistakes import explain
from gtrxl.config.network import (
    CORE_KEYS,
    CORE_PARTS,
    ActorCriticConfig,
    CoreConfig,
    EncoderConfig,
    InputsConfig,
)
from gtrxl.config.presets import PAPER, PRESETS, expand
from gtrxl.config.section import Count, Kwargs, Section, Size, SizeOrAuto, nest, part, setting_of
from gtrxl.errors import UsageError

# The auxiliary losses that are on unless they are turned off.
LOSSES = {"reward": AuxConfig(weight=2.0), "rnd": AuxConfig(bonus=(0.015, 0.0, 0.5))}


def as_checkpoint_name(value: Any) -> int | str:
    name = str(value).strip().lower().removesuffix(".0")
    if name.isdecimal() or name in ("last", "best"):
        return int(name) if name.isdecimal() else name
    raise UsageError("expected last, best, or an update's number")


class RolloutConfig(Section):
    num_envs: Size = 16
    """Environments stepped side by side."""
    num_steps: Size = 320
    """Steps of each environment between updates; by default 5,120 in all, or less in short runs."""
    seq_len: Size = 320
    """Steps in a training sequence: how far gradients flow."""
    layout: Literal["packed", "padded"] = "packed"
    """Cut sequences on a fixed grid, or keep to one episode in each."""


def _default_losses() -> dict[str, Any]:
    return flatten({"aux": {k: x.model_dump(exclude_defaults=True) for k, x in LOSSES.items()}})


class Config(Section):
    """Build one with `from_dict` or `from_file`, and vary it with `updated`."""

    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Seeds the weights, the actions, the minibatches and the environments."""
    total_timesteps: Size = 200_000
    """Environment steps, rounded down to whole updates, of which there is at least one."""
    checkpoint_every: Size = 20
    """Updates between checkpoints."""
    keep_every: Count = 0
    """Also keep a checkpoint of each multiple of this many updates; 0 for none."""
    keep_checkpoints: tuple[Count, ...] = ()
    """Also keep a checkpoint of each of these updates."""
    init_from: str | None = None
    """A run folder, from whose weights and statistics this run starts."""
    init_checkpoint: Annotated[Count | str, BeforeValidator(as_checkpoint_name)] = "last"
    """Which of its checkpoints: last, best, or an update's number."""
    freeze: tuple[str, ...] = ()
    """Parts of the network that stay as they start, such as encoder or core/cores_0."""
    num_devices: SizeOrAuto = "auto"
    """Devices to train on, data-parallel, counted over all hosts; or auto, for the fastest."""
    check_memory: bool = True
    """Refuse a run whose estimated memory exceeds what is available."""
    loggers: tuple[Annotated[str, part("loggers")], ...] = ()
    """Where else the metrics go: tensorboard, wandb, mlflow, or package.module:Name."""
    network: Annotated[str, part("network")] | None = None
    """A function of the config and the spec that returns your own network."""
    algorithm: Annotated[str, part("algorithm")] = "ppo"
    """What learns from a rollout."""
    algorithm_kwargs: Kwargs = Field(default={})
    """Arguments of your own algorithm."""
    env: EnvConfig = EnvConfig()
    rollout: RolloutConfig = RolloutConfig()
    inputs: InputsConfig = InputsConfig()
    encoder: EncoderConfig = EncoderConfig()
    core: CoreConfig = CoreConfig()
    actor_critic: ActorCriticConfig = ActorCriticConfig()
    ppo: PPOConfig = PPOConfig()
    vmpo: VMPOConfig = VMPOConfig()
    pqn: PQNConfig = PQNConfig()
    imitation: ImitationConfig = ImitationConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    aux: dict[str, AuxConfig] = Field(default=LOSSES)
    eval: EvalConfig = EvalConfig()
    _given: frozenset[str] | None = None
    _implied: frozenset[str] = frozenset({STEPS})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_devices != "auto" and self.rollout.num_envs % self.num_devices:
            raise ValueError(
                f"num_devices ({self.num_devices}) must divide rollout.num_envs "
                f"({self.rollout.num_envs})"
            )
        if self.init_checkpoint != "last" and self.init_from is None:
            raise ValueError("init_checkpoint is for the config's own init_from, which is not set")
        if self.imitation.dataset and self.algorithm != "imitation":
            raise ValueError(f"imitation.dataset is set, but algorithm is {self.algorithm}")
        return self

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], *, beneath: Mapping[str, Any] = {}) -> Self:
        """From nested keys, dotted keys or a mix. They override those of a "preset".

        `beneath` holds settings that take the place of the defaults.
        """
        return cls._laid_over(merge(_default_losses(), flatten(beneath)), frozenset(), settings)

    @classmethod
    def _laid_over(
        cls, base: dict[str, Any], given: frozenset[str], settings: Mapping[str, Any]
    ) -> Self:
        changes = flatten(settings)
        nested, mistakes = nest(cls, chosen := merge(base, expand(changes)))
        try:
            config = cls.model_validate(nested)
        except ValidationError as error:
            mistakes += explain(error)
        if mistakes:
            raise UsageError("\n".join(mistakes))
        config._given = given.union(changes) - {"preset"}
        wanted = implied(config, has_steps=STEPS in chosen)
        config._implied = frozenset(wanted) - config.given
        for key in config._implied:
            section, name = key.split(".")
            changed = getattr(config, section).model_copy(update={name: wanted[key]})
            config = config.model_copy(update={section: changed})
        return config.without_default_losses() if config.algorithm == "imitation" else config

    def without_default_losses(self) -> Self:
        """A copy with only the auxiliary losses that were asked for."""
        asked = {key.split(".")[1] for key in self.given if key.startswith("aux.")}
        aux = {name: x for name, x in self.aux.items() if name in asked or name not in LOSSES}
        return self.model_copy(update={"aux": aux})

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        """From a TOML, YAML or JSON file."""
        return cls.from_dict(read_file(path))

    def to_dict(self) -> dict[str, Any]:
        """Every setting, nested, as JSON's types."""
        settings = self.model_dump(mode="json")
        if self.aux:  # an empty table turns all off
            settings["aux"] = dict.fromkeys(LOSSES, False) | settings["aux"]
        return settings

    def flat(self) -> dict[str, Any]:
        """Every setting, by dotted key."""
        return flatten(self.to_dict())

    def changed(self) -> dict[str, Any]:
        """The settings that differ from the defaults, by dotted key."""
        defaults = Config().flat()
        return {k: x for k, x in self.flat().items() if k not in defaults or x != defaults[k]}

    def updated(self, settings: Mapping[str, Any]) -> Self:
        """A copy with some settings changed. A "preset" takes the place of the recipe."""
        following = self._implied - self.given
        base = {key: x for key, x in self.flat().items() if key not in following}
        if flatten(settings).get("preset") is not None:
            recipe = PAPER.keys() | (set().union(*PRESETS.values()) - self.given)
            base = merge({key: base[key] for key in base if key not in recipe}, _default_losses())
        return self._laid_over(base, self.given, settings)

    @property
    def given(self) -> frozenset[str]:
        """The dotted keys that were set, rather than left to a default or a preset."""
        if self._given is None:
            return frozenset(flatten(self.model_dump(exclude_unset=True)))
        return self._given

    def env_ids(self) -> dict[str, Any]:
        """The settings that may name an environment, by key."""
        return {key: x for key, x in self.flat().items() if setting_of(key).endswith(".id")}

    def imports(self) -> dict[str, str]:
        """The settings that are a `package.module:Name`, whose code a run imports."""
        names = self.env_ids() | {k: x for k, x in self.flat().items() if setting_of(k) in PARTS}
        names |= {f"aux.{name}.kind": aux.kind or name for name, aux in self.aux.items()}
        if len(members := self.core.members()) > 1:
            del names["core.kind"]
            for i, member in enumerate(members):
                names[f"core.kind[{i}]"] = member.kind
                names |= {f"core.{key}[{i}]": member.kwargs.get(key) for key in CORE_PARTS}
        names |= {f"loggers[{i}]": name for i, name in enumerate(self.loggers)}
        return {key: name for key, name in names.items() if isinstance(name, str) and ":" in name}

    def ignored(self) -> list[str]:
        """The keys for which this config's built-in core and algorithm have no parameter."""

        def unread(key: str, name: str, offered: Iterable[str]) -> list[str]:
            if ":" in name:
                return []
            takes = inspect.signature(built_in(key, name)).parameters
            return [key for key in offered if key.partition(".")[2] not in takes]

        keys = unread("algorithm", self.algorithm, ALGORITHM_KEYS)
        if self.network is None:
            read_elsewhere = ("core.embed_dim", "core.dtype")
            offered = [key for key in CORE_KEYS if key not in read_elsewhere]
            by_core = []
            for core in self.core.members():
                by_core.append(own := unread("core.kind", core.kind, offered))
                if "core.gate" not in own and unread("core.gate", core.gate, ["gate.bias"]):
                    own.append("core.gate_bias")
            keys += [key for key in offered if all(key in own for own in by_core)]
        return keys

    def effective(self) -> Self:
        """A copy in which the keys that it ignores have their defaults."""
        default = Config().flat()
        config = self.updated({key: default[key] for key in self.ignored()})
        config._given = self.given
        return config

    @property
    def batch_size(self) -> int:
        """Environment steps in one update."""
        return self.rollout.num_envs * self.rollout.num_steps

    @property
    def num_updates(self) -> int:
        return max(1, self.total_timesteps // self.batch_size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.seed, self.rollout, self.encoder, self.ppo))

    def _repr_markdown_(self) -> str:
        rows = ["| Setting | Value |", "|:--|:--|"]
        rows += [f"| `{key}` | `{json.dumps(value)}` |" for key, value in self.changed().items()]
        return "\n".join(["**Config**, where it differs from the defaults:", "", *rows])
