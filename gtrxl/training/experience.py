"""What the trainer adds to a rollout: sums over episodes, the rewards' scale and bootstraps."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from gtrxl.agents.model import Model
from gtrxl.data import Trajectory
from gtrxl.data.views import INFO
from gtrxl.masks import PyTree, blank_out, select
from gtrxl.nn.norms import Moments
from gtrxl.storage.metrics import mean_where
from gtrxl.training.budget import chunk_size

ENDS = ("terminated", "truncated", "recorded", "idle")  # the columns that say where episodes end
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

    def through(
        self, reward: Array, ended: Array, gamma: Array
    ) -> tuple["EpisodeSums", "EpisodeSums"]:
        """The sums after all of the steps [B, T], and after each of them."""

        def step(old: EpisodeSums, x: tuple[Array, Array]) -> tuple[EpisodeSums, EpisodeSums]:
            reward, ended = x
            total = old.total + (added := reward - old.rounding)
            rounding = (total - old.total) - added
            new = EpisodeSums(total, rounding, old.length + 1, gamma * old.discounted + reward)
            return blank_out(~ended, new), new

        last, each = jax.lax.scan(step, self, (reward.T, ended.T))
        return last, jax.tree.map(jnp.transpose, each)


def episode_metrics(_: str, steps: Mapping[str, Any], sums: EpisodeSums) -> dict[str, Array]:
    """Means over the episodes that ended, NaN if none did; and over those that go on, so far.

    The environment's own count wins.
    """
    ended = _ends(steps)
    total, length = sums.total, sums.length
    if recorded := steps["recorded"]:
        total, length = select(recorded.length < 0, (total, length), recorded[1:])
    going = ~(ended | steps["terminated"] | steps["truncated"])[:, -1]
    idle = {} if steps["idle"] is None else {"charts/idle_steps": steps["idle"].sum()}
    return idle | {
        "charts/episodic_return": mean_where(total, ended, jnp),
        "charts/episodic_length": mean_where(length, ended, jnp),
        "charts/episodes": ended.sum(),
        "charts/running_return": mean_where(total[:, -1], going, jnp),
        "charts/running_length": mean_where(length[:, -1], going, jnp),
    }


def info_metrics(scores: Mapping[str, Scores], xp: Any, task: str, steps: Any) -> dict[str, Any]:
    """The means of `info` over the episodes that ended, and the scores that follow from them."""
    ended, names = xp.asarray(_ends(steps)), (name for name in steps if name.startswith(INFO))
    means = {name.removeprefix(INFO): mean_where(steps[name], ended, xp) for name in names}
    found = scores[task](means) if means and task in scores else {}
    logged = {INFO + key: x for key, x in means.items() if key not in found}
    return logged | {f"charts/{key}": x for key, x in found.items()}


def by_task(
    metrics: Callable[..., dict[str, Any]], rows: Mapping[str, Any], *batches: PyTree
) -> dict[str, Any]:
    """`metrics(name, *batches)` of all rows, and as KEY/NAME of the `rows` of each task."""
    found = metrics("", *batches)
    for name, own in rows.items():
        theirs = metrics(name, *jax.tree.map(itemgetter(own), batches))
        found |= {f"{key}/{name}": x for key, x in theirs.items()}
    return found


def _ends(steps: Mapping[str, Any]) -> Array:
    recorded, idle = steps["recorded"], steps["idle"]
    ended = recorded.ended if recorded else steps["terminated"] | steps["truncated"]
    return ended if idle is None else ended & ~idle


def reward_scale(returns: Moments) -> Array:
    """The deviation of the discounted return; where that is only rounding, its size; or 1."""
    square = jnp.where(returns.var > 1e-10 * returns.mean**2, returns.var, returns.mean**2)
    return jnp.sqrt(jnp.where(square > 0, square, 1))


def next_values(
    model: Model, variables: PyTree, trajectory: Trajectory, truncates: bool = True
) -> Array:
    """The value of what each step led to, [B, T].

    Mostly that is the next step's. Only where an episode is cut, by a truncation or by the
    rollout's end, does the network run again: on the next observation, with that episode's memory.
    Unless it `truncates`, the number of cuts is known, so the loop waits for no host.
    """
    cut = (trajectory["truncated"] & ~trajectory["terminated"]).at[:, -1].set(True)
    batch, steps = cut.shape
    size = chunk_size(model.network.span, 1, batch)
    rows, at = jnp.nonzero(
        cut, size=batch * (steps if truncates else 1) + size, fill_value=(batch, steps)
    )

    def fill(i: Array, values: Array) -> Array:
        row, t = (jax.lax.dynamic_slice_in_dim(x, i * size, size) for x in (rows, at))
        history = trajectory.history(model.views, row, t)
        after = trajectory["next_obs"], trajectory["next_privileged"]
        value = model.value(variables, history, *jax.tree.map(lambda x: x[row, t], after))
        return values.at[row, t].set(value, mode="drop")

    following = jnp.roll(trajectory["value"], -1, axis=1)
    return jax.lax.fori_loop(0, -(-(cut.sum() if truncates else batch) // size), fill, following)
