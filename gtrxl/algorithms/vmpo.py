"""V-MPO (Song et al. 2019), the learner of the GTrXL paper.

With D a minibatch's steps, D~ its half with the highest advantages, and sg no gradient:

    L_V     = mean over D of (V - G)^2 / 2,       G the n-step return to the rollout's end
    L_pi    = - sum over D~ of psi log pi(a | s),  psi = sg softmax over D~ of A / eta
    L_eta   = eta eps_eta + eta log(mean over D~ of exp(A / eta))
    L_alpha = mean over D of alpha (eps_alpha - sg KL) + sg(alpha) KL,  KL = KL(acting || learning)

A is G less the actor's value. The acting weights stay fixed for all of a rollout's gradient steps.
"""

from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from gtrxl.algorithms.algorithm import Algorithm, Experience
from gtrxl.algorithms.update import Terms
from gtrxl.envs import Spec
from gtrxl.nn.distributions import Joint
from gtrxl.ppo import Targets

_ADAM = optax.scale_by_adam()


class VMPO(Algorithm):
    """Its fields are `ppo.gamma`, the `vmpo` settings and the environment's spec."""

    spec: Spec
    gamma: float
    eps_eta: float
    eps_alpha: float
    eps_alpha_mean: float
    eps_alpha_std: float
    eta_init: float
    alpha_init: float
    multiplier_rate: float

    @property
    def bounds(self) -> dict[str, float]:
        """By the suffix of each KL and its multiplier: of choices, and of a Gaussian's parts."""
        gaussian = {"_mean": self.eps_alpha_mean, "_std": self.eps_alpha_std}
        discrete = {"": self.eps_alpha} if self.spec.choices else {}
        return discrete | (gaussian if self.spec.continuous else {})

    def initial_state(self) -> dict[str, Any]:
        starts = {"eta": self.eta_init} | {f"alpha{part}": self.alpha_init for part in self.bounds}
        return starts | {"adam": {name: _ADAM.init(jnp.float32(0)) for name in starts}}

    def prepare(self, experience: Experience) -> Targets:
        advantage, value = experience.advantages(self.gamma, 1.0), experience.value
        return Targets(experience.action, experience.policy, value, advantage, advantage + value)

    def before_minibatch(self, targets: Targets, chosen: Array) -> tuple[Self, Targets]:
        """Takes a step on L_eta, and puts |D| psi in place of the advantages."""
        better, eta = better_half(targets.advantage, chosen), self.state["eta"]
        psi = jax.nn.softmax(targets.advantage / eta, axis=None, where=better)
        slope = jax.grad(temperature_loss)(eta, targets.advantage, better, self.eps_eta)
        slope = jnp.where(chosen.any(), slope, 0)
        return self._descend("eta", slope), targets._replace(advantage=chosen.sum() * psi)

    def loss(self, policy: Joint, value: Array, targets: Targets) -> tuple[Array, Terms]:
        kls = split_kl(targets.policy, policy)
        terms = {
            "policy_loss": -targets.advantage * policy.log_prob(targets.action),
            "value_loss": 0.5 * (value - targets.returns) ** 2,
            "entropy": policy.entropy(),
        } | {f"kl{part}": kls[part] for part in self.bounds}
        penalty = sum(self.state[f"alpha{part}"] * kls[part] for part in self.bounds)
        return terms["policy_loss"] + terms["value_loss"] + penalty, terms

    def after_minibatch(self, means: Terms) -> Self:
        """Takes a step on each L_alpha."""
        moved = self
        for part, bound in self.bounds.items():
            moved = moved._descend(f"alpha{part}", bound - means[f"kl{part}"])
        return moved

    def _descend(self, name: str, slope: Array) -> Self:
        """Adam, on the logarithm: a multiplier's right size is not known to a power of ten."""
        direction, adam = _ADAM.update(jnp.float32(slope), self.state["adam"][name])
        moved = jnp.clip(self.state[name] * jnp.exp(-self.multiplier_rate * direction), 1e-8, 1e8)
        return self.with_state(**{name: moved}, adam=self.state["adam"] | {name: adam})


def better_half(advantage: Array, chosen: Array) -> Array:
    """D~: where a chosen step's advantage is at least their median. Ties are in or out together."""
    ranked = jnp.sort(jnp.where(chosen, advantage, jnp.inf), axis=None)
    return chosen & (advantage >= ranked[chosen.sum() // 2])


def temperature_loss(eta: Array, advantage: Array, better: Array, eps_eta: float) -> Array:
    """L_eta. The largest advantage is taken out first, which keeps its gradient exact."""
    best = advantage.max(where=better, initial=-jnp.inf)
    weights = jnp.exp(jnp.where(better, advantage - best, 0) / eta)
    return eta * eps_eta + best + eta * jnp.log(weights.mean(where=better))


def split_kl(acting: Joint, learning: Joint) -> Terms:
    """KL(acting || learning) if only the choices had moved, or the mean, or the deviation."""
    old, new = acting.continuous, learning.continuous
    return {
        "": acting.kl(replace(learning, continuous=old)),
        "_mean": acting.kl(replace(acting, continuous=replace(old, mean=new.mean))),
        "_std": acting.kl(replace(acting, continuous=replace(old, log_std=new.log_std))),
    }
