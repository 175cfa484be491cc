"""Paths around the core to the logits, for facts about each of many options.

A core's stream is too narrow to say, of each of a hundred cells, whether it has been tried.
"""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jax import Array

from gtrxl.agents.inputs import Inputs
from gtrxl.data import Window
from gtrxl.envs import Spec, spaces
from gtrxl.envs.encoding import as_numbers
from gtrxl.nn import Categorical

FEW_OPTIONS = 8  # for these, comparing with each is faster than a scatter
SKIP_GAIN = 4  # its inputs are few and small, so at the others' pace it would lag behind


class Shortcut(nn.Module):
    """Adds two terms to a policy's logits. Both start at zero.

    With the views "counted_actions" and "counted_rewards": for each option, functions of how often
    it was taken and what it paid, weighted by the core's output `y`. All options share the weights,
    so a lesson such as "never twice" is learned once.

    If it takes at most `max_skip_weights`: a linear map of those counts, and of the observation's
    discrete parts. It reads those only if the encoder is `seen` to read them all too, or with
    `around_encoder`.
    """

    spec: Spec
    max_skip_weights: int = 0
    around_encoder: bool = False

    @nn.compact
    def __call__(self, policy: Categorical, y: Array, inputs: Inputs, seen: bool) -> Categorical:
        logits, facts = policy.logits, list[Array]()
        if "counted_actions" in inputs:
            n, paid = count_options(
                self.spec, policy, inputs["counted_actions"], inputs["counted_rewards"]
            )
            terms = jnp.stack([1 / (1 + n), jnp.log1p(n), paid / (1 + n), paid / jnp.sqrt(1 + n)])
            weights = nn.Dense(len(terms), kernel_init=nn.initializers.zeros, name="weights")(y)
            logits += jnp.einsum("fbtco,btf->btco", terms, weights)
            facts += [paid / (1 + n), n / (1 + n)]
        for _, leaf, x in spaces.leaves(self.spec.observation_space, inputs["obs"].values):
            if (seen or self.around_encoder) and not isinstance(leaf, Box):
                facts.append(as_numbers(leaf, x[:, :, -1]))
        shape = (sum(x[0, 0].size for x in facts), logits[0, 0].size)
        if 0 < shape[0] * shape[1] <= self.max_skip_weights:
            x = jnp.concatenate([x.reshape(*y.shape[:2], -1) for x in facts], axis=-1)
            skip = self.param("skip", nn.initializers.zeros, shape, jnp.float32)
            logits += SKIP_GAIN * (x @ skip).reshape(logits.shape)
        return policy.replace(logits=logits)


def options_taken(spec: Spec, policy: Categorical, actions: Window) -> Array:
    """[..., C]: where each action of a window is, in each row of the logits."""
    chosen = [
        (x - jnp.broadcast_to(spaces.options(leaf)[0], x.shape)).reshape(*actions.real.shape, -1)
        for _, leaf, x in spaces.leaves(spec.action_space, actions.values)
        if not isinstance(leaf, Box)
    ]
    return policy.index(jnp.concatenate(chosen, axis=-1))


def count_options(
    spec: Spec, policy: Categorical, actions: Window, rewards: Window
) -> tuple[Array, Array]:
    """How often each option was taken in the window, and the sum of its rewards, like the logits.

    Rewards are in units of the window's largest, so that their scale does not matter.
    """
    taken = options_taken(spec, policy, actions)  # [B, T, window, C]
    options = policy.logits.shape[-1]

    def total(each: Array) -> Array:
        each = jnp.broadcast_to(each[..., None], taken.shape).astype(policy.logits.dtype)
        # An export, which is of one step of one row, cannot convert a scatter.
        if options <= FEW_OPTIONS or taken.shape[:2] == (1, 1):
            chosen = (
                taken.swapaxes(2, 3)[..., None, :] == np.arange(options)[None, None, None, :, None]
            )
            return jnp.where(chosen, each.swapaxes(2, 3)[..., None, :], 0).sum(-1)
        b, t, _, c = jnp.indices(taken.shape, sparse=True)
        flat = jnp.ravel_multi_index((b, t, c, taken), policy.logits.shape, mode="clip")
        return (
            jnp.zeros(policy.logits.size, each.dtype)
            .at[flat]
            .add(each, wrap_negative_indices=False)
            .reshape(policy.logits.shape)
        )

    largest = jnp.maximum(abs(rewards.values).max(-1, keepdims=True), 1e-30)
    return total(actions.real), total(rewards.values / largest)
