"""POPGym Arcade: games in pixels, which `partial_obs` makes need memory."""

from typing import Any

import jax
import jax.numpy as jnp
from popgym_arcade import registration
from popgym_arcade.environments.cartpole import CartPole

from gtrxl.envs.gymnax import Gymnax
from gtrxl.envs.jax_env import TimeStep


def names() -> list[str]:
    return list(registration.REGISTERED_ENVIRONMENTS)


class Arcade(Gymnax):
    """The games' own transitions, without the `step` of whichever gymnax is installed."""

    def __init__(self, name: str, /, **kwargs: Any):
        # The games read no parameter that they only inherit.
        own = vars(type(registration.make(name)[1])).get("__annotations__", ())
        changes = {key: kwargs.pop(key) for key in own if key in kwargs}
        env, params = registration.make(name, **kwargs)
        env.is_terminated = env.is_terminal  # the name under which gymnax 1.x asks
        super().__init__(env, params.replace(**changes))

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, TimeStep]:
        key = jax.random.split(key)[0]  # as gymnax's step does
        obs, after, reward, done, info = self.env.step_env(key, state, action, self.params)
        lost, late = info["terminated"], info["truncated"]
        if isinstance(self.env, CartPole):  # it judges the old state, and counts its time limit in
            lost = self.env.is_terminal(state.replace(time=0), self.params)
        truncated = jnp.logical_and(done, late)
        terminated = jnp.logical_and(done, jnp.logical_or(lost, ~truncated))
        return after, TimeStep(obs, reward, terminated, truncated)


make = Arcade
