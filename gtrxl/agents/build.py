"""From a config to its network."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from gtrxl.agents.boards import count_cells
from gtrxl.agents.counts import count_views
from gtrxl.agents.inputs import Encoder, Normalizer, PrivilegedEncoder
from gtrxl.agents.model import Model
from gtrxl.agents.network import Network
from gtrxl.agents.pointer import Pointer
from gtrxl.agents.sets import SetEncoder, count_entries
from gtrxl.agents.shortcut import Shortcut
from gtrxl.config.network import CORE_KEYS, CORE_PARTS, ENCODER_KEYS, OPTIONAL_KEYS, InputsConfig
from gtrxl.config.parts import find_part, make_part
from gtrxl.config.schema import Config
from gtrxl.data import View
from gtrxl.envs import Spec, spaces
from gtrxl.errors import UsageError
from gtrxl.nn import MLP, Core, PolicyHead, Stack, ValueHead

NetworkLike = Network | Callable[[Config, Spec], Network]


def build_model(config: Config, spec: Spec, network: NetworkLike | None = None) -> Model:
    """Of `network`, or else of the one that the config names or describes."""
    make: Any = network or (config.network and find_part("network", config.network))
    made = make if isinstance(make, Core) else (make or build_network)(config, spec)
    if not (isinstance(made, Core) and hasattr(made, "views")):
        raise UsageError("network must be a Network, or a function of (config, spec) to one")
    return Model(cast(Network, made), spec)


def build_network(
    config: Config, spec: Spec, *, encoder: nn.Module | None = None, core: Core | None = None
) -> Network:
    """The network that `config` describes, with your own `encoder` or `core` if given."""
    seen, heads = config.inputs, config.actor_critic
    views = {"obs": View("obs", range(1 - seen.frame_stack, 1))}
    if seen.prev_actions:
        views["prev_actions"] = View("action", range(-seen.prev_actions, 0))
    if seen.prev_rewards:
        views["prev_rewards"] = View("reward", range(-seen.prev_rewards, 0))
    if seen.clock:
        views["clock"] = View("position")
    if seen.counts and spec.choices:
        views["counted_actions"] = View("action", range(-seen.counts, 0))
        views["counted_rewards"] = View("reward", range(-seen.counts, 0))
    if spec.privileged_space:
        views["privileged"] = View("privileged")
    pointer, combined = None, math.prod(spec.choices) <= heads.max_combinations
    if heads.pointer and spec.choices:
        sizes = [math.prod(spec.choices)] if combined else spec.choices
        radius = heads.pointer_radius if combined and len(spec.choices) == 2 else 0
        pointer = Pointer(spec, (len(sizes), max(sizes)), radius=radius)
    shortcut = Shortcut(spec, heads.max_skip_weights, heads.skip_around_encoder)
    encoder, core = encoder or build_encoder(config, spec), core or build_core(config)
    parts = [leaf for _, leaf, _ in spaces.leaves(spec.observation_space)]
    if _reads_symbols(seen, encoder) and any(map(count_cells, parts)):
        views["changes"] = View("obs", range(-1, 1))
    if type(encoder) is Encoder:
        views |= count_views(spec, seen.symbol_counts)
    layers = heads.model_dump(include={"hidden_dims", "activation", "use_bias", "norm"})
    hidden = partial(MLP, dtype=jnp.dtype(config.core.dtype), **layers)
    return Network(
        encoder=encoder,
        core=core,
        policy=PolicyHead(
            spec.choices,
            spec.continuous,
            hidden(),
            heads.free_log_std,
            heads.log_std_init,
            heads.log_std_bounds,
            combined=combined,
        ),
        value=ValueHead(hidden()),
        views=tuple(views.items()),
        normalizer=build_normalizer(seen, spec, encoder),
        critic_encoder=None if heads.shared else _twin(encoder),
        critic_core=None if heads.shared else _twin(core),
        shortcut=shortcut if spec.choices and (seen.counts or heads.max_skip_weights) else None,
        pointer=pointer,
        privileged=PrivilegedEncoder(spec, hidden()) if "privileged" in views else None,
    )


def _reads_symbols(seen: InputsConfig, encoder: nn.Module) -> bool:
    return seen.symbols and type(encoder) is Encoder


def build_normalizer(seen: InputsConfig, spec: Spec, encoder: nn.Module) -> Normalizer | None:
    def is_standardized(leaf: spaces.Leaf) -> bool:
        if _reads_symbols(seen, encoder) and count_cells(leaf):
            return False  # the encoder does that
        if isinstance(encoder, SetEncoder) and count_entries(leaf) > 1:
            return False  # likewise
        if seen.normalize_obs != "auto":
            return seen.normalize_obs
        if not isinstance(leaf, Box):
            return _reads_symbols(seen, encoder)
        if type(leaf) is not Box or leaf.dtype == np.uint8:
            return False
        # Another encoder may well use whole numbers as indices, so it gets them as they are.
        return isinstance(encoder, Encoder) or np.issubdtype(leaf.dtype, np.floating)

    parts = enumerate(spaces.leaves(spec.observation_space))
    leaves = tuple(i for i, (_, leaf, _) in parts if is_standardized(leaf))
    rewards = seen.normalize_prev_rewards and seen.prev_rewards > 0
    return Normalizer(spec, leaves, rewards) if leaves or rewards else None


def build_encoder(config: Config, spec: Spec) -> nn.Module:
    section, core = config.encoder, config.core
    context = {"spec": spec, "embed_dim": core.embed_dim, "core_dtype": jnp.dtype(core.dtype)}
    kind = find_part("encoder.kind", section.kind)
    made = make_part(kind, "encoder.kwargs", config, ENCODER_KEYS, section.kwargs, **context)
    if not isinstance(made, nn.Module):
        raise UsageError(f"encoder.kind is {section.kind}, which does not make a Flax module")
    return made


def build_core(config: Config) -> Core:
    """A core gets each key of the section that is a field of its class, and its `kwargs`."""
    sections = config.core.members()
    kinds = [_core_class(section.kind) for section in sections]
    cores, known = [], {name for kind in kinds for name in kind.__dataclass_fields__}
    for section, kind in zip(sections, kinds, strict=True):
        own, takes = config.model_copy(update={"core": section}), kind.__dataclass_fields__
        for_others = known.difference(takes)
        kwargs = {
            name: value
            for name, value in section.kwargs.items()
            if not (name in for_others and name in config.core.kwargs)
        }
        context = section.model_dump(include={"embed_dim", "dtype"})  # the encoder reads these too
        for name in CORE_PARTS:
            if name in takes and ":" in (named := getattr(section, name) or ""):
                context[name] = find_part(f"core.{name}", named)
                if kwargs.get(name) == named:
                    kwargs[name] = context[name]
        left_out = {*own.ignored(), *(f"core.{name}" for name in for_others)}
        left_out |= {key for key in OPTIONAL_KEYS if attrgetter(key)(own) is None}
        keys = [key for key in CORE_KEYS if key not in left_out]
        cores.append(make_part(kind, "core.kwargs", own, keys, kwargs, **context))
    return cores[0] if len(cores) == 1 else Stack(cores)


def _core_class(name: str) -> type[Core]:
    if not (isinstance(kind := find_part("core.kind", name), type) and issubclass(kind, Core)):
        raise UsageError(f"core.kind is {name}, which is not a subclass of gtrxl.nn.Core")
    return kind


def _twin(module: Any) -> Any:
    """An equal module that shares no parameters with the first, nor do its parts."""
    parts = {
        f.name: getattr(module, f.name) for f in dataclasses.fields(module) if f.name != "parent"
    }

    def is_module(x: Any) -> bool:
        return isinstance(x, nn.Module)

    twins = jax.tree.map(lambda x: _twin(x) if is_module(x) else x, parts, is_leaf=is_module)
    return type(module)(**twins)
