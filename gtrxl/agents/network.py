"""An actor-critic: an encoder, a core and two heads."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import flax.linen as nn
import jax
from flax import struct
from jax import Array

from gtrxl.agents.inputs import Encoder, Inputs, Normalizer
from gtrxl.data import View
from gtrxl.masks import PyTree
from gtrxl.nn import Core, Joint


@struct.dataclass
class Output:
    """What a network makes of each step. It unpacks as `policy, value`."""

    policy: Joint
    value: Array
    features: Array | None = None  # [..., D], the output of the actor's core

    def __iter__(self) -> Iterator[Any]:
        return iter((self.policy, self.value))

    @classmethod
    def of(cls, result: Any) -> Self:
        """From an `Output`, or a tuple of its fields."""
        return result if isinstance(result, cls) else cls(*result)


class Network(Core):
    """A core whose input is its views, and whose output is a policy, a value and their features.

    Attributes:
        encoder: `(inputs, valid, train)` to [B, T, D]. `inputs` holds a `Window` for each view.
        core: any `Core`.
        policy, value: `(y, valid, train)` to a `Joint`, and to [B, T].
        views: names and views of the columns "obs", "action" and "reward", and at shift 0 of
            "position", the step's place in its episode.
        normalizer: `(inputs, valid, train)` to inputs, before the encoder.
        critic_encoder, critic_core: the critic's own; without either, it shares the actor's.
        shortcut: `(policy.discrete, y, inputs, seen)` to a new `Categorical`. It gets the inputs
            as they were before the normalizer, and whether the core is sure to see them all.
    """

    encoder: nn.Module
    core: Core
    policy: nn.Module
    value: nn.Module
    views: tuple[tuple[str, View], ...] = (("obs", View("obs", range(1))),)
    normalizer: nn.Module | None = None
    critic_encoder: nn.Module | None = None
    critic_core: Core | None = None
    _: KW_ONLY
    shortcut: nn.Module | None = None

    @property
    def cores(self) -> tuple[Core, ...]:
        """The actor's, and the critic's if it has a memory of its own."""
        if self.critic_core is None and self.critic_encoder is None:
            return (self.core,)
        return self.core, self.critic_core or self.core

    @property
    def span(self) -> int:
        return max(core.span for core in self.cores)

    @nn.nowrap
    def initial_memory(self, batch_size: int) -> PyTree:
        return tuple(core.initial_memory(batch_size) for core in self.cores)

    @nn.nowrap
    def remember(
        self,
        memory: PyTree,
        records: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
    ) -> PyTree:
        towers = zip(self.cores, memory, records, strict=True)
        return tuple(core.remember(m, r, episode_start, valid) for core, m, r in towers)

    def __call__(
        self,
        x: Inputs,
        memory: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
        train: bool = False,
    ) -> tuple[Output, PyTree]:
        towers = zip(self.cores, self._encode(x, valid, train), memory, strict=True)
        ys, memory = zip(*(core(e, m, episode_start, valid) for core, e, m in towers), strict=True)
        valid = valid if train else None  # the core has blanked the padding; statistics skip it
        return self._heads(ys, x, valid, train), memory

    def prefill(self, memory: PyTree) -> PyTree:
        return tuple(core.prefill(m) for core, m in zip(self.cores, memory, strict=True))

    def step(
        self, x: Inputs, cache: PyTree, episode_start: Array | None = None
    ) -> tuple[Output, PyTree, PyTree]:
        x = jax.tree.map(lambda a: a[:, None], x)
        towers = zip(self.cores, self._encode(x, None, False), cache, strict=True)
        steps = (core.step(e[:, 0], c, episode_start) for core, e, c in towers)
        ys, cache, record = zip(*steps, strict=True)
        heads = self._heads([y[:, None] for y in ys], x, None, False)
        return jax.tree.map(lambda a: a[:, 0], heads), cache, record

    def _heads(
        self, ys: Sequence[Array], inputs: Inputs, valid: Array | None, train: bool
    ) -> Output:
        policy = self.policy(ys[0], valid, train)
        if self.shortcut is not None:
            usual = type(self) is Network and type(self.encoder) is Encoder
            seen = usual and isinstance(self.normalizer, Normalizer | None)
            policy = policy.replace(discrete=self.shortcut(policy.discrete, ys[0], inputs, seen))
        return Output(policy, self.value(ys[-1], valid, train), ys[0])

    def _encode(self, inputs: Inputs, valid: Array | None, train: bool) -> list[Array]:
        if self.normalizer is not None:
            inputs = self.normalizer(inputs, valid, train)
        encoded = self.encoder(inputs, valid, train)
        if self.critic_encoder is None:
            return [encoded] * len(self.cores)
        return [encoded, self.critic_encoder(inputs, valid, train)]
