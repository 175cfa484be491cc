"""Proximal policy optimisation (Schulman et al. 2017), with an adaptive KL penalty."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from gtrxl.algorithms.algorithm import Algorithm, Experience
from gtrxl.algorithms.update import Terms
from gtrxl.ppo.advantages import lean_to_one_step, standardize
from gtrxl.ppo.loss import Distribution, Targets, step_losses


class PPO(Algorithm):
    """Its fields are the `ppo` settings of the same names."""

    gamma: float
    gae_lambda: float
    norm_adv: bool
    clip_coef: float
    clip_vloss: bool
    vf_coef: float
    ent_coef: float
    barrier_coef: float | None
    kl_coef: float
    kl_coef_target: float
    target_kl: float | None
    adaptive_gae: bool = False
    kl_limit: float | None = None

    def initial_state(self) -> dict[str, Any]:
        return {"kl_coef": 1.0 * self.kl_coef}

    def prepare(self, experience: Experience) -> Targets:
        advantage = experience.advantages(self.gamma, self.gae_lambda)
        if self.adaptive_gae:
            one_step = experience.advantages(self.gamma, 0.0)
            advantage = lean_to_one_step(advantage, one_step, experience.reward, experience.real)
        return Targets(
            action=experience.action,
            policy=experience.policy,
            value=experience.value,
            advantage=standardize(advantage, experience.real) if self.norm_adv else advantage,
            returns=advantage + experience.value,
        )

    def loss(self, policy: Distribution, value: Array, targets: Targets) -> tuple[Array, Terms]:
        loss, terms = step_losses(
            policy,
            value,
            targets,
            clip_coef=self.clip_coef,
            vf_coef=self.vf_coef,
            ent_coef=self.ent_coef,
            kl_coef=self.state["kl_coef"],
            kl_limit=self.kl_limit,
            barrier_coef=self.barrier_coef,
            clip_vloss=self.clip_vloss,
        )
        return loss, terms._asdict()

    def stop(self, means: Terms) -> ArrayLike:
        return False if self.target_kl is None else means["approx_kl"] > self.target_kl

    def after_update(self, means: Terms) -> Self:
        kl_coef = adapt_kl_coef(self.state["kl_coef"], means["kl"], self.kl_coef_target)
        return self.with_state(kl_coef=kl_coef)


def adapt_kl_coef(kl_coef: Array, kl: Array, target: float) -> Array:
    """RLlib's rule: half as much again above twice the target, and half below half of it.

    The bounds keep it from reaching zero or infinity, from which it could not come back.
    """
    factor = jnp.where(kl > 2 * target, 1.5, jnp.where(kl < 0.5 * target, 0.5, 1.0))
    return jnp.where(kl_coef > 0, jnp.clip(kl_coef * factor, 1e-8, 1e8), 0)
