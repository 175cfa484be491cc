"""An actor-critic: an encoder, a core and two heads."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import flax.linen as nn
import jax
from flax import struct
from jax import Array

from gtrxl.agents.inputs import Encoder, Inputs, Normalizer
from gtrxl.data import View
from gtrxl.masks import PyTree
from gtrxl.nn import Categorical, Core, Joint
from gtrxl.nn.stack import Composite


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

    def for_pointer(self, inputs: Inputs) -> tuple[Any, ...]:
        return self.policy.discrete, self.features, inputs["pointed"]

    def with_choices(self, choices: Categorical) -> Self:
        return replace(self, policy=self.policy.replace(discrete=choices))


class Network(Composite):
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
        pointer: a core from `(policy.discrete, y, inputs["pointed"])` to a new `Categorical`.
            That view, of the last action, is served whatever `views` holds.
        privileged: `(y, inputs["privileged"], valid, train)` to the input of `value`. A view of
            that column reaches this and the critic's own encoder, and nothing else.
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
    pointer: Core | None = None
    privileged: nn.Module | None = None

    @property
    def cores(self) -> tuple[Core, ...]:
        """All that have a memory: the actor's, the critic's if it has its own, and the pointer."""
        shared = self.critic_core is None and self.critic_encoder is None
        critic = None if shared else self.critic_core or self.core
        return tuple(core for core in (self.core, critic, self.pointer) if core is not None)

    def __call__(
        self,
        x: Inputs,
        memory: PyTree,
        episode_start: Array | None = None,
        valid: Array | None = None,
        train: bool = False,
    ) -> tuple[Output, PyTree]:
        towers = zip(self.cores, self._encode(x, valid, train), memory, strict=False)
        ys, after = zip(*(core(e, m, episode_start, valid) for core, e, m in towers), strict=True)
        # The core has blanked the padding, so only statistics need to skip it.
        out = self._heads(ys, x, valid if train else None, train)
        if self.pointer is None:
            return out, after
        choices, last = self.pointer(out.for_pointer(x), memory[-1], episode_start, valid)
        return out.with_choices(choices), (*after, last)

    def step(
        self, x: Inputs, cache: PyTree, episode_start: Array | None = None
    ) -> tuple[Output, PyTree, PyTree]:
        sequence = jax.tree.map(lambda a: a[:, None], x)
        towers = zip(self.cores, self._encode(sequence, None, False), cache, strict=False)
        steps = (core.step(e[:, 0], c, episode_start) for core, e, c in towers)
        ys, after, record = zip(*steps, strict=True)
        out = self._heads([y[:, None] for y in ys], sequence, None, False)
        out = jax.tree.map(lambda a: a[:, 0], out)
        if self.pointer is None:
            return out, after, record
        choices, last, write = self.pointer.step(out.for_pointer(x), cache[-1], episode_start)
        return out.with_choices(choices), (*after, last), (*record, write)

    def _heads(
        self, ys: Sequence[Array], inputs: Inputs, valid: Array | None, train: bool
    ) -> Output:
        policy = self.policy(ys[0], valid, train)
        if self.shortcut is not None:
            usual = type(self) is Network and type(self.encoder) is Encoder
            seen = usual and isinstance(self.normalizer, Normalizer | None)
            choices = self.shortcut(policy.discrete, ys[0], self._for_actor(inputs), seen)
            policy = policy.replace(discrete=choices)
        critic = ys[-1]
        if self.privileged is not None:
            critic = self.privileged(critic, inputs["privileged"], valid, train)
        return Output(policy, self.value(critic, valid, train), ys[0])

    def _for_actor(self, inputs: Inputs) -> Inputs:
        hidden = {name for name, view in self.views if view.column == "privileged"}
        return {name: x for name, x in inputs.items() if name not in hidden}

    def _encode(self, inputs: Inputs, valid: Array | None, train: bool) -> list[Array]:
        """The input of the actor's core, and of the critic's."""
        seen = self._for_actor(inputs)
        if self.normalizer is not None:
            seen = self.normalizer(seen, valid, train)
        encoded = self.encoder(seen, valid, train)
        if self.critic_encoder is None:
            return [encoded] * (1 if self.critic_core is None else 2)
        hidden = {name: inputs[name] for name in inputs.keys() - self._for_actor(inputs).keys()}
        return [encoded, self.critic_encoder(hidden | seen, valid, train)]
