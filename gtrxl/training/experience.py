"""From a rollout to what an algorithm learns from: episodes, scaled rewards and bootstraps."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.agents.model import Model
from gtrxl.data import Trajectory
from gtrxl.envs.vector import Episodes, Transition
from gtrxl.masks import PyTree, blank_out
from gtrxl.nn.norms import Moments
from gtrxl.storage.metrics import mean_where
from gtrxl.training.budget import chunk_size

Scores = Callable[[Mapping[str, Any]], dict[str, Any]]


class EpisodeSums(NamedTuple):
    """Of each row's episode so far."""

    total: Array
    rounding: Array  # what `total` has lost to float32, for Kahan's summation
    length: Array
    discounted: Array

    @classmethod
    def blank(cls, rows: int) -> Self:
        zeros = jnp.zeros(rows, jnp.float32)
        return cls(zeros, zeros, zeros.astype(jnp.int32), zeros)

    def through(self, steps: Transition, gamma: Array) -> tuple["EpisodeSums", "EpisodeSums"]:
        """The sums after all of the steps, and after each of them."""

        def step(old: EpisodeSums, x: tuple[Array, Array]) -> tuple[EpisodeSums, EpisodeSums]:
            reward, ended = x
            total = old.total + (added := reward - old.rounding)
            rounding = (total - old.total) - added
            new = EpisodeSums(total, rounding, old.length + 1, gamma * old.discounted + reward)
            return blank_out(~ended, new), new

        ended = steps.terminated | steps.truncated
        last, each = jax.lax.scan(step, self, (steps.reward.T, ended.T))
        return last, jax.tree.map(jnp.transpose, each)


def episode_metrics(steps: Transition, sums: EpisodeSums) -> dict[str, Array]:
    """Means over the episodes that ended; NaN if none did. The environment's own count wins.

    The running ones are means over the episodes that go on, so far.
    """
    ended, total, length = steps.recorded or Episodes(_ends(steps), sums.total, sums.length)
    going = ~(ended | steps.terminated | steps.truncated)[:, -1]
    return {
        "charts/running_return": mean_where(total[:, -1], going, jnp),
        "charts/running_length": mean_where(length[:, -1], going, jnp),
        "charts/episodic_return": mean_where(total, ended, jnp),
        "charts/episodic_length": mean_where(length, ended, jnp),
        "charts/episodes": ended.sum(),
    }


def info_metrics(steps: Transition, scores: Scores, xp: Any) -> dict[str, Any]:
    """The means of `info` over the episodes that ended, and the scores that follow from them."""
    means = {key: mean_where(x, _ends(steps), xp) for key, x in steps.info.items()}
    found = scores(means) if means else {}
    logged = {f"info/{key}": x for key, x in means.items() if key not in found}
    return logged | {f"charts/{key}": x for key, x in found.items()}


def _ends(steps: Transition) -> Array:
    ended = steps.recorded.ended if steps.recorded else steps.terminated | steps.truncated
    return ended if steps.idle is None else ended & ~steps.idle


def reward_scale(returns: Moments) -> Array:
    """The deviation of the discounted return; where that is only rounding, its size; or 1."""
    square = jnp.where(returns.var > 1e-10 * returns.mean**2, returns.var, returns.mean**2)
    return jnp.sqrt(jnp.where(square > 0, square, 1))


def next_values(
    model: Model, variables: PyTree, trajectory: Trajectory, values: Array, cut: Array
) -> Array:
    """The value of what each step led to, [B, T].

    Mostly that is the next step's. Only where an episode is `cut`, by a truncation or by the
    rollout's end, does the network run again: on the next observation, with that episode's memory.
    """
    batch, steps = cut.shape
    size = chunk_size(model.network.span, 1, batch)
    rows, at = jnp.nonzero(cut, size=batch * steps + size, fill_value=(batch, steps))

    def fill(i: Array, values: Array) -> Array:
        row, t = (jax.lax.dynamic_slice_in_dim(x, i * size, size) for x in (rows, at))
        history = trajectory.history(model.views, row, t)
        obs = jax.tree.map(lambda x: x[row, t], trajectory["next_obs"])
        return values.at[row, t].set(model.value(variables, history, obs), mode="drop")

    return jax.lax.fori_loop(0, -(-cut.sum() // size), fill, jnp.roll(values, -1, axis=1))
