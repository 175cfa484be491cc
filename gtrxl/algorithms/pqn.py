"""Parallelised Q-network (Gallici et al. 2024): Q(lambda) with no replay buffer or target network.

The network is read as a dueling one (Wang et al. 2016), with its logits for A:

    Q(s, a) = V(s) + A(s, a) - max over allowed b of A(s, b)

So V is the largest Q, and the Q(lambda) return is the one that GAE gives:

    G_t = r_t + gamma ((1 - lambda) V(s_t+1) + lambda G_t+1)

Several choices that are made apart each add their own term to Q.
"""

import jax.numpy as jnp
from jax import Array

from gtrxl.algorithms.algorithm import Algorithm, Experience
from gtrxl.algorithms.update import Terms
from gtrxl.envs import Spec
from gtrxl.nn.distributions import Categorical, Joint


class PQN(Algorithm):
    """Its fields are `ppo.gamma`, the `pqn` settings and the environment's spec."""

    spec: Spec
    gamma: float
    q_lambda: float
    epsilon: float
    epsilon_until: float | None = None  # already in the schedule of `epsilon`
    epsilon_greedy = True

    def __post_init__(self) -> None:
        if self.spec.continuous:
            raise ValueError(
                f"it needs discrete actions, but {self.spec.action_space} has a Box. Use ppo"
            )

    def prepare(self, experience: Experience) -> tuple[Array, Array]:
        returns = experience.advantages(self.gamma, self.q_lambda) + experience.value
        return experience.action.discrete, returns

    def loss(
        self, policy: Joint, value: Array, targets: tuple[Array, Array]
    ) -> tuple[Array, Terms]:
        action, returns = targets
        q = q_value(policy.discrete, value, action)
        loss = 0.5 * (q - returns) ** 2
        return loss, {"value_loss": loss, "q_values": q}


def q_value(choices: Categorical, value: Array, action: Array) -> Array:
    """Q(s, a), for an action [..., C]."""
    taken = jnp.take_along_axis(choices.logits, choices.index(action)[..., None], axis=-1)[..., 0]
    best = jnp.where(choices.mask, choices.logits, jnp.finfo(taken.dtype).min).max(-1)
    return value + (taken - best).sum(-1)
