"""Recorded episodes in the place of environments: each row plays one after another."""

import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, count
from operator import itemgetter
from typing import Any

import jax
import numpy as np

from gtrxl.agents.model import Model
from gtrxl.agents.rollout import Actor, Columns, replay
from gtrxl.config.schema import Config
from gtrxl.data.views import Views
from gtrxl.envs.dataset import Dataset, open_dataset, recorded_settings, spec_of
from gtrxl.envs.factory import EnvLike
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree
from gtrxl.training.environments import Environments

MOST_HELD_OUT = 256


class Demonstrations:
    """A trainer's source of rollouts, as `Environments` is. The split is the same for every seed.

    An environment, if there is one, gives the spaces and the evaluations.
    """

    pure = False

    def __init__(self, config: Config, env: EnvLike | None, episodes: Any):
        if episodes is None and config.imitation.dataset is None:
            raise UsageError(
                "imitation needs episodes: set imitation.dataset, or use gtrxl.imitate"
            )
        if config.env.mix or config.env.curriculum.values:
            raise UsageError("imitation plays no tasks, so it takes no env.mix or env.curriculum")
        self.episodes = open_dataset(config.imitation.dataset if episodes is None else episodes)
        hidden = recorded_settings(self.episodes).get("privileged")
        if hidden and not (config.env.privileged or "env.privileged" in config.given):
            raise UsageError(
                f"the dataset's {hidden} were privileged: set env.privileged to them, or to [] "
                "for the actor to see those of the observation"
            )
        own = spec_of(self.episodes, config.env) if hasattr(self.episodes, "action_space") else None
        self.scores, self.evaluation = dict[str, Any](), dict[str, Any]()
        if own and env is None and not (config.env.id or config.eval.every):
            self.spec = own
        else:
            with closing(environments := Environments(config, env)):
                self.spec, self.evaluation = environments.spec, environments.evaluation
            self.spec.require_spaces(own or self.spec)
        if missing := set(config.env.privileged) - self.spec.privileged_space.keys():
            raise UsageError(f"the dataset lacks the privileged key {min(missing)!r}")
        size = len(self.episodes)
        if (held := min(math.ceil(config.imitation.held_out * size), MOST_HELD_OUT)) == size:
            raise UsageError(f"imitation.held_out leaves none of {size} episodes to learn from")
        self.held_out, self.training = np.split(np.random.default_rng(0).permutation(size), [held])
        self.shape = config.rollout.num_envs // jax.process_count(), config.rollout.num_steps

    def check(self, views: Views) -> None:
        needs_rewards = any(view.column.endswith("reward") for view in views.values())
        self.dataset = Dataset(self.episodes, self.spec, needs_rewards)

    def rows(self, size: int) -> dict[str, np.ndarray]:
        return {}

    def enter(self, stage: int) -> None:
        pass

    def reset(self, seeds: Any) -> tuple[Any, Any]:
        """Each training episode is taken once, in a random order, before any is taken again."""
        random = np.random.default_rng(np.asarray(seeds))
        epochs = (random.permutation(self.training) for _ in count())
        self._stream = self._rollouts(chain.from_iterable(epochs))
        return None, None

    def play(
        self, model: Model, variables: PyTree, actor: Actor, **how: Any
    ) -> tuple[Actor, Columns]:
        carry, columns = model.jit(replay, **how)(variables, actor.carry, next(self._stream))
        return actor._replace(carry=carry), columns | {"idle": None}

    def logged(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """The returns are the demonstrator's, and so say nothing of the agent."""
        del metrics["losses/explained_variance"]
        return metrics | {key: np.float32("nan") for key in metrics if key.endswith("_return")}

    def close(self) -> None:
        pass

    def held_out_loss(self, model: Model, variables: PyTree) -> float:
        """The mean of -log p over the actions of the held-out episodes, each played whole."""
        rows, total, steps = self.shape[0], 0.0, 0
        history = model.jit(Model.blank_history, batch_size=rows)()
        carry = model.jit(Model.begin)(variables, history, np.zeros((rows, 2), np.uint32))
        for columns in self._rollouts(self.held_out):
            carry, loss = model.jit(_losses)(variables, carry, columns)
            total += np.asarray(loss).sum(where=~columns["idle"], dtype=float)
            steps += (~columns["idle"]).sum()
        return float(total / steps)

    def _rollouts(self, order: Iterable[int]) -> Iterator[Columns]:
        """[B, T, ...]. Once the episodes run out, a row is `idle`."""
        episodes = (self.dataset[int(i)] for i in order)
        rows, steps = self.shape
        first = jax.tree.map(lambda x: x[:1].repeat(steps, axis=0), self.dataset[0])
        padding = first | {"idle": np.ones(steps, bool)}
        waiting: list[Any] = [None] * rows  # the rest of each row's episode

        def next_steps(row: int) -> Columns:
            parts, left = [], steps
            while left:
                episode = waiting[row] or next(episodes, padding)
                taken = min(left, length := len(episode["reward"]))
                parts.append(jax.tree.map(itemgetter(slice(taken)), episode))
                rest = jax.tree.map(itemgetter(slice(taken, None)), episode)
                waiting[row], left = rest if taken < length else None, left - taken
            return jax.tree.map(lambda *xs: np.concatenate(xs), *parts)

        while True:
            batch = jax.tree.map(lambda *xs: np.stack(xs), *map(next_steps, range(rows)))
            if batch["idle"].all():
                return
            yield batch


def _losses(model: Model, variables: PyTree, carry: Any, columns: Columns) -> tuple[Any, Any]:
    carry, steps = replay(model, variables, carry, columns)
    return carry, -steps["policy"].log_prob(steps["sample"])
