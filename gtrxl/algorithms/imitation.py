"""Behaviour cloning."""

from jax import Array

from gtrxl.algorithms.algorithm import Algorithm, Experience
from gtrxl.algorithms.update import Terms
from gtrxl.nn.distributions import Action, Joint


class Imitation(Algorithm):
    """Makes the actions of a trajectory likelier. `gtrxl.imitate` gives it recorded ones."""

    def prepare(self, experience: Experience) -> Action:
        return experience.action

    def loss(self, policy: Joint, value: Array, targets: Action) -> tuple[Array, Terms]:
        loss = -policy.log_prob(targets)
        return loss, {"policy_loss": loss, "entropy": policy.entropy()}
