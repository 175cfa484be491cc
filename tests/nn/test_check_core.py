"""`check_core` names the law that a core breaks. Each core here has one mistake."""

import flax.linen as nn
import jax.numpy as jnp
import pytest

from gtrxl.nn import GTrXL, RecurrentCore
from gtrxl.testing import check_core


class Leaky(RecurrentCore):
    @nn.nowrap
    def initial_memory(self, batch_size):
        return jnp.zeros((batch_size, 8))

    def cell(self, carry, x):
        return (0.8 * carry + x,) * 2


class LooksAhead(Leaky):
    def __call__(self, x, *rest):
        return super().__call__(jnp.roll(x, -1, 1), *rest)


class MixesRows(Leaky):
    def cell(self, carry, x):
        return super().cell(carry, x - x.mean(0, keepdims=True))


class NeverResets(Leaky):
    def step(self, x, cache, episode_start=None):
        return super().step(x, cache)


class IgnoresValid(Leaky):
    def __call__(self, x, memory, episode_start=None, valid=None):
        return super().__call__(x, memory, episode_start)


class MasksTooLate(Leaky):
    @nn.compact
    def __call__(self, x, *rest):
        return super().__call__(x * self.param("gain", nn.initializers.ones, ()), *rest)


class KeepsOldMemory(Leaky):
    def __call__(self, x, memory, *rest):
        return super().__call__(x, memory, *rest)[0], memory


class ActsOtherwise(Leaky):
    def __call__(self, x, *rest):
        return super().__call__(2 * x, *rest)


class ClaimsNoSpan(Leaky):
    span = 0


class SeesTooFar(GTrXL):
    def __call__(self, x, memory, *_):
        return jnp.cumsum(x, 1), memory


class Overflows(Leaky):
    def cell(self, carry, x):
        return carry, jnp.log(x)


class NormOfNothing(Leaky):
    @nn.compact
    def cell(self, carry, x):
        return carry, x + jnp.linalg.norm(self.param("bias", nn.initializers.zeros, (2,)))


def test_the_core_without_a_mistake_passes():
    check_core(Leaky())


@pytest.mark.parametrize(
    ("core", "message"),
    [
        (LooksAhead(), "causality law: inputs from step 1 on .* row 0, step 0"),
        (MixesRows(), "causality law: one row's inputs"),
        (SeesTooFar(8, 1, 1, 2), "window law: .* row 0, step 3"),
        (NeverResets(), "reset law: an episode that starts at step 0 .* row 2, step 0"),
        (IgnoresValid(), "padding law: padding of 1e.30 changes outputs"),
        (MasksTooLate(), "padding law: padding of nan changes the gradient of params/gain"),
        (KeepsOldMemory(), "replay law: chunks of 5 steps .* row 0, step 5"),
        (ActsOtherwise(), "replay law: `prefill` and `step` differ"),
        (ClaimsNoSpan(), "replay law: the last `span` = 0 records"),
        (Overflows(), "an output that is not finite"),
        (NormOfNothing(), "gradient of params/bias that is not finite, with first weights"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_broken_law_is_named(core, message):
    with pytest.raises(AssertionError, match=f"{type(core).__name__} .*{message}"):
        check_core(core)


def test_a_class_is_refused():
    with pytest.raises(ValueError, match="an instance"):
        check_core(Leaky)
