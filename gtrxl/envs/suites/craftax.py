"""Craftax and Craftax-Classic."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from craftax.craftax_env import make_craftax_env_from_name

from gtrxl.envs.gymnax import Gymnax
from gtrxl.envs.jax_env import TimeStep
from gtrxl.envs.suites import share_out


def names() -> list[str]:
    games = "Craftax", "Craftax-Classic"
    return [f"{game}-{view}-v1" for game in games for view in ("Symbolic", "Pixels")]


class Craftax(Gymnax):
    """Its `done` includes the time limit, which is a truncation here."""

    def __init__(self, name: str, /, **kwargs: Any):
        env = make_craftax_env_from_name(name, auto_reset=False)
        static, params = env.default_static_params(), env.default_params
        sizes, changes = share_out(kwargs, vars(static), vars(params))
        super().__init__(type(env)(static.replace(**sizes)), params.replace(**changes))
        self.classic = "Classic" in name

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, TimeStep]:
        obs, state, reward, _, info = self.env.step(key, state, action, self.params)
        terminated = self.env.is_terminal(state.replace(timestep=0), self.params)
        truncated = state.timestep >= self.params.max_timesteps
        # Its own "score" is of one episode, and the mean of those is not the papers' score.
        rates = {key: x for key, x in info.items() if key.startswith("Achievements/")}
        return state, TimeStep(obs, reward, terminated, truncated, rates)

    def scores(self, means: Mapping[str, Any]) -> dict[str, Any]:
        """In percent: Crafter's geometric mean of the rates, or the share of the full reward."""
        if self.classic:
            rates = jnp.array([x for key, x in means.items() if key.startswith("Achievements/")])
            return {"score": jnp.expm1(jnp.log1p(rates).mean())}
        from craftax.craftax.constants import ACHIEVEMENT_REWARD_MAP, Achievement

        ordered = sorted(Achievement, key=lambda x: x.value)
        rates = jnp.array([means[f"Achievements/{x.name.lower()}"] for x in ordered])
        return {"score": jnp.average(rates, weights=ACHIEVEMENT_REWARD_MAP)}


make = Craftax
