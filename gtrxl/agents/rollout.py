"""Act in a batch of environments: a scan for a JAX environment, a loop for gymnasium's."""

from collections.abc import Callable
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
from gtrxl.envs.vector import Observation, VectorEnv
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
    pure = env.pure
    act: Any = partial(model.act, **how) if pure else model.jit(Model.act, 1, **how)

    def step(actor: Actor, _: None) -> tuple[Actor, Columns]:
        seen = actor.observation
        carry, chosen = act(variables, actor.carry, seen, epsilon)
        if not pure and model.spec.continuous and np.isnan(chosen["sample"].continuous).any():
            raise DivergedError("the policy went non-finite: its action is NaN.")
        state, observation, transition = env.step(actor.env, chosen["action"])
        columns = {"obs": seen.obs, "mask": seen.mask, "episode_start": seen.episode_start}
        columns |= {"privileged": seen.privileged} | chosen | transition._asdict()
        info = {INFO + key: x for key, x in columns.pop("info").items()}
        return Actor(state, observation, carry), columns | info

    if not pure:
        return _loop(step, actor, num_steps)
    actor, columns = jax.lax.scan(step, actor, length=num_steps)
    return actor, _swapped(columns)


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


def _loop(step: Callable[..., Any], actor: Actor, num_steps: int) -> tuple[Actor, Columns]:
    steps, info = [], dict[str, np.ndarray]()
    for t in range(num_steps):
        actor, columns = step(actor, None)
        for name, values in split_info(columns).items():
            if name not in info:
                info[name] = np.full((len(values), num_steps), np.nan, np.float32)
            info[name][:, t] = values
        steps.append(columns)
    return actor, jax.tree.map(lambda *xs: np.stack(xs, axis=1), *steps) | info


def _joined(model: Model, before: History, columns: Columns) -> tuple[Trajectory, History]:
    """The steps behind their history, and the history after them."""
    trajectory = Trajectory.from_steps(columns, columns["episode_start"], before)
    kept = {name: View(name, range(-steps_in(x), 0)) for name, x in before.columns.items()}
    return trajectory.with_columns(position=trajectory.position), trajectory.history(kept)
