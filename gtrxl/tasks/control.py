"""Classic control with Gymnasium's dynamics, and the velocities hidden."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from gtrxl.envs import TimeStep
from gtrxl.tasks._common import time_step

_MAX_X = 2.4
_MAX_TILT = math.radians(12)
_MAX_TORQUE = 2.0
_CART_BOUNDS = np.array([2 * _MAX_X, np.inf, 2 * _MAX_TILT, np.inf], np.float32)


class _CartPoleState(NamedTuple):
    x: jax.Array
    velocity: jax.Array
    angle: jax.Array
    spin: jax.Array
    time: jax.Array


class _PendulumState(NamedTuple):
    angle: jax.Array
    spin: jax.Array
    time: jax.Array


def _push_cart(state: _CartPoleState, force: jax.Array) -> _CartPoleState:
    """One explicit Euler step of the frictionless cart and pole."""
    gravity, pole_mass, total_mass, half_length, dt = 9.8, 0.1, 1.1, 0.5, 0.02
    x, velocity, angle, spin, time = state
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    share = pole_mass / total_mass
    drive = force / total_mass + share * half_length * spin**2 * sin
    angular_acceleration = (gravity * sin - drive * cos) / (half_length * (4 / 3 - share * cos**2))
    acceleration = drive - share * half_length * angular_acceleration * cos
    return _CartPoleState(
        x + dt * velocity,
        velocity + dt * acceleration,
        angle + dt * spin,
        spin + dt * angular_acceleration,
        time + 1,
    )


def _swing(state: _PendulumState, torque: jax.Array) -> _PendulumState:
    """One semi-implicit Euler step of a rod of unit mass and length, upright at angle 0."""
    gravity, inertia, max_spin, dt = 10.0, 1 / 3, 8.0, 0.05
    angular_acceleration = (gravity / 2 * jnp.sin(state.angle) + torque) / inertia
    spin = jnp.clip(state.spin + dt * angular_acceleration, -max_spin, max_spin)
    angle = (state.angle + dt * spin + math.pi) % math.tau - math.pi
    return _PendulumState(angle, spin, state.time + 1)


@dataclass(frozen=True)
class CartPole:
    """Balance a pole on a cart for 500 steps, seeing the whole state, as in CartPole-v1."""

    observation_space = Box(-_CART_BOUNDS, _CART_BOUNDS)
    action_space: ClassVar[Discrete] = Discrete(2)

    def reset(self, key: jax.Array) -> tuple[_CartPoleState, TimeStep]:
        x, velocity, angle, spin = jax.random.uniform(key, (4,), jnp.float32, -0.05, 0.05)
        state = _CartPoleState(x, velocity, angle, spin, jnp.int32(0))
        return state, time_step(self._observe(state), **self._hidden(state))

    def step(
        self, key: jax.Array, state: _CartPoleState, action: jax.Array
    ) -> tuple[_CartPoleState, TimeStep]:
        state = _push_cart(state, force=jnp.where(action == 1, 10.0, -10.0))
        failed = (jnp.abs(state.x) > _MAX_X) | (jnp.abs(state.angle) > _MAX_TILT)
        ends = failed, state.time >= 500
        return state, time_step(self._observe(state), 1.0, *ends, **self._hidden(state))

    def _hidden(self, state: _CartPoleState) -> dict[str, jax.Array]:
        return {}

    def _observe(self, state: _CartPoleState) -> jax.Array:
        return jnp.stack([state.x, state.velocity, state.angle, state.spin])


@dataclass(frozen=True)
class StatelessCartPole(CartPole):
    """Balance a pole on a cart for 500 steps, seeing position and angle but no velocity."""

    observation_space = Box(-_CART_BOUNDS[::2], _CART_BOUNDS[::2])

    def _observe(self, state: _CartPoleState) -> jax.Array:
        return jnp.stack([state.x, state.angle])

    def _hidden(self, state: _CartPoleState) -> dict[str, jax.Array]:
        return {"velocity": state.velocity, "spin": state.spin}


@dataclass(frozen=True)
class StatelessPendulum:
    """Swing a pendulum up and hold it there, seeing its angle but not its speed.

    The observation is the angle's cosine and sine. Episodes are truncated after 200 steps.
    """

    observation_space = Box(-1.0, 1.0, (2,))
    action_space = Box(-_MAX_TORQUE, _MAX_TORQUE, (1,))

    def reset(self, key: jax.Array) -> tuple[_PendulumState, TimeStep]:
        half_turns, spin = jax.random.uniform(key, (2,), jnp.float32, -1.0, 1.0)
        state = _PendulumState(math.pi * half_turns, spin, jnp.int32(0))
        return state, time_step(self._observe(state), spin=state.spin)

    def step(
        self, key: jax.Array, state: _PendulumState, action: jax.Array
    ) -> tuple[_PendulumState, TimeStep]:
        torque = jnp.clip(action[0], -_MAX_TORQUE, _MAX_TORQUE).astype(jnp.float32)
        cost = state.angle**2 + 0.1 * state.spin**2 + 0.001 * torque**2
        state = _swing(state, torque)
        over = state.time >= 200
        return state, time_step(self._observe(state), -cost, truncated=over, spin=state.spin)

    def _observe(self, state: _PendulumState) -> jax.Array:
        return jnp.stack([jnp.cos(state.angle), jnp.sin(state.angle)])
