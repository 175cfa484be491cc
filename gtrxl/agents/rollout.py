"""Act in a batch of environments: a scan for a JAX environment, a loop for gymnasium's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gtrxl.agents.model import Carry, Model
from gtrxl.data import History, Trajectory, View
from gtrxl.data.views import INFO, steps_in
from gtrxl.envs import Spec
from gtrxl.envs.spec import raise_faults
from gtrxl.envs.vector import Observation, Transition, VectorEnv
from gtrxl.errors import DivergedError
from gtrxl.masks import PyTree, blank_out, select
from gtrxl.nn import Action

Columns = dict[str, PyTree]  # each [B, T, ...]


class Actor(NamedTuple):
    """What B rows carry from one step to the next."""

    env: PyTree
    observation: Observation
    carry: Carry


def collect(
    model: Model, variables: PyTree, actor: Actor, play: Callable[[Actor], tuple[Actor, Columns]]
) -> tuple[Actor, Trajectory]:
    """One rollout. Between rollouts the actor has no cache, as the weights will change."""
    before = actor.carry.history
    actor = actor._replace(carry=model.jit(Model.begin)(variables, before, actor.carry.keys))
    actor, columns = play(actor)
    info = split_info(columns)  # its keys may vary, so it stays out of what is compiled
    trajectory, after = model.jit(_joined)(before, columns)
    carry = Carry(after, None, actor.carry.keys)
    return actor._replace(carry=carry), trajectory.with_columns(**info)


def replay(
    model: Model, variables: PyTree, carry: Carry, given: Columns, **how: Any
) -> tuple[Carry, Columns]:
    """Add the actor's columns to steps whose observations and "sample" are `given`."""

    def step(carry: Carry, x: Columns) -> tuple[Carry, Columns]:
        seen = Observation(
            x["obs"], x["mask"], x["last_reward"], x["episode_start"], x["privileged"]
        )
        return model.act(variables, carry, seen, sample=Action(*x["sample"]), **how)

    carry, columns = jax.lax.scan(step, carry, _swapped(given))
    return carry, given | _swapped(columns) | {"recorded": None}


def play(
    model: Model,
    variables: PyTree,
    actor: Actor,
    env: VectorEnv,
    num_steps: int,
    epsilon: Array | None = None,
    **how: Any,
) -> tuple[Actor, Columns]:
    """`how` is for `Model.act`. On gymnasium's environments, `actor` cannot be used again."""
    if not env.pure:
        act = partial(model.jit(Model.act, 1, **how), variables)
        return _loop(lambda carry, seen: act(carry, seen, epsilon), actor, env, num_steps)

    def step(actor: Actor, _: None) -> tuple[Actor, Columns]:
        carry, chosen = model.act(variables, actor.carry, actor.observation, epsilon, **how)
        state, observation, transition = env.step(actor.env, chosen["action"])
        return Actor(state, observation, carry), _columns(actor.observation, chosen, transition)

    actor, columns = jax.lax.scan(step, actor, length=num_steps)
    return actor, _swapped(columns)


def _columns(seen: Observation, chosen: Columns, transition: Transition) -> Columns:
    columns = seen._asdict() | chosen | transition._asdict()  # with the step's own reward
    info = {INFO + key: x for key, x in columns.pop("info").items()}
    return columns | info


def _swapped(columns: Columns) -> Columns:
    return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), columns)


def split_info(columns: Columns) -> Columns:
    """Take the columns of `info` out of `columns`."""
    return {name: columns.pop(name) for name in list(columns) if name.startswith(INFO)}


def faults(spec: Spec, steps: Trajectory | Columns) -> dict[str, Array]:
    """What the environment may have done wrong, and whether it did.

    What follows an action that was not a number is not the environment's fault.
    """
    seen, reward = (steps["obs"], steps["privileged"], steps["mask"]), steps["reward"]
    after = steps["next_obs"], steps["next_privileged"]
    if spec.continuous:
        nan = jnp.isnan(steps["sample"].continuous).any(-1)
        so_far, first = nan.cumsum(axis=1), jax.tree.map(lambda x: x[:, :1], seen)
        seen = select(so_far > nan, first, seen)
        after, reward = select(so_far > 0, first[:2], after), blank_out(so_far == 0, reward)
    found = spec.faults(seen[0], reward, seen[2], seen[1])
    more = spec.faults(after[0], privileged=after[1])
    return {message: found[message] | more.get(message, False) for message in found}


def _loop(act: Callable[..., Any], actor: Actor, env: Any, num_steps: int) -> tuple[Actor, Columns]:
    """One compiled call for each step. The step before is stored while that call runs."""
    (state, seen, carry), table, done = actor, _Table(num_steps), list[Any]()
    with ExitStack() as stack:
        for t in range(num_steps):
            carry, chosen = act(carry, seen)
            if t == 1:  # by now all is compiled, which must not happen in the sandbox
                stack.enter_context(env.hurried())
            if done:
                table.add(_columns(*done))
            if env.spec.continuous and np.isnan(chosen["sample"].continuous).any():
                raise_faults(env.spec.faults(seen.obs, seen.reward, privileged=seen.privileged))
                raise DivergedError("the policy went non-finite: its action is NaN.")
            state, following, transition = env.step(state, chosen["action"])
            done, seen = [seen, chosen, transition], following
    table.add(_columns(*done))
    return Actor(state, seen, carry), table.columns()


class _Table:
    """Columns [B, T, ...] on the host, filled one step at a time."""

    def __init__(self, num_steps: int):
        self.num_steps, self.t, self.info = num_steps, 0, dict[str, np.ndarray]()

    def add(self, step: Columns) -> None:
        for name, values in split_info(step).items():
            if name not in self.info:
                self.info[name] = np.full((len(values), self.num_steps), np.nan, np.float32)
            self.info[name][:, self.t] = values
        leaves, self.tree = jax.tree.flatten(step)
        if self.t == 0:
            self.arrays = [
                np.empty((len(x), self.num_steps, *x.shape[1:]), x.dtype) for x in leaves
            ]
        for array, x in zip(self.arrays, leaves, strict=True):
            if array.size:
                array[:, self.t] = x
        self.t += 1

    def columns(self) -> Columns:
        return jax.tree.unflatten(self.tree, self.arrays) | self.info


def _joined(model: Model, before: History, columns: Columns) -> tuple[Trajectory, History]:
    """The steps behind their history, and the history after them."""
    trajectory = Trajectory.from_steps(columns, columns["episode_start"], before)
    kept = {name: View(name, range(-steps_in(x), 0)) for name, x in before.columns.items()}
    return trajectory.with_columns(position=trajectory.position), trajectory.history(kept)
