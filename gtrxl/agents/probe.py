"""What an agent's features hold of a state that it cannot see."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax
import numpy as np

from gtrxl.agents import rollout
from gtrxl.agents.agent import Agent, require_agent
from gtrxl.agents.model import Model
from gtrxl.agents.opening import open_factory
from gtrxl.agents.player import Player
from gtrxl.envs import spaces
from gtrxl.envs.encoding import as_numbers
from gtrxl.envs.factory import EnvLike
from gtrxl.errors import UsageError
from gtrxl.masks import PyTree

COLUMNS = ("obs", "mask", "privileged", "sample", "reward", "features")
RIDGE = 1e-4  # for each step, on standardised features
CHUNK = 256  # steps that the untrained network is given at once


@dataclass(frozen=True, repr=False)
class StateProbe:
    """By key, on held-out episodes. A score is R², as a mean over the key's numbers that vary."""

    scores: dict[str, float]
    untrained: dict[str, float]  # of the same network with new weights, on the same steps
    truth: dict[str, np.ndarray]  # [steps, numbers], with choices one-hot
    predicted: dict[str, np.ndarray]

    def __repr__(self) -> str:
        each = (f"{k} {x:.3f} (untrained {self.untrained[k]:.3f})" for k, x in self.scores.items())
        return f"held-out R²: {', '.join(each)}"


def probe_state(
    agent: Agent,
    env: EnvLike,
    keys: str | Sequence[str] | None = None,
    num_episodes: int = 64,
    seed: int = 0,
    deterministic: bool = False,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    max_steps: int = 10_000,
) -> StateProbe:
    """Fit a linear map from the actor's features to each key, and test it on every fourth episode.

    Args:
        keys: of a Dict observation or of `info`. By default the agent's `env.privileged`; or if it
            had none, all the numbers in the `info` of a reset.
    """
    require_agent("probe_state", agent)
    if num_episodes < 2:
        raise UsageError(f"num_episodes is {num_episodes}, expected at least 2: one is held out")
    if agent.model.step_shapes["features"] is None:
        raise UsageError("probe_state reads the network's features, and it returns none")
    seen = dict(spaces.children(agent.spec.observation_space) or ())
    keys = [keys] if isinstance(keys, str) else keys or agent.config.env.privileged
    if not keys:
        with closing(open_factory(agent, env, env_kwargs)[0]) as factory:
            keys = [key for key in factory.keys if key not in seen]
    if not keys:
        raise UsageError("there is nothing to probe: the info of a reset holds no numbers")
    hidden = [key for key in keys if key not in seen]
    with closing(open_factory(agent, env, env_kwargs, hidden)[0]) as factory:
        factory.require_privileged(hidden)
        with closing(Player(factory, num_episodes, agent.config.rollout.num_envs, False)) as player:
            played = player.episodes(agent, COLUMNS, seed, deterministic, max_steps, ("features",))
            episodes = list(islice(played, num_episodes))

    steps = jax.tree.map(lambda *xs: np.concatenate(xs), *episodes)
    episode = np.repeat(np.arange(num_episodes), [len(x["reward"]) for x in episodes])
    untrained, held = _untrained_features(agent, steps, episode, seed), episode % 4 == 1
    result = StateProbe({}, {}, {}, {})
    for key in keys:
        space = seen[key] if key in seen else factory.spec.privileged_space[key]
        parts = spaces.leaves(space, steps["obs" if key in seen else "privileged"][key])
        state = np.hstack([np.reshape(as_numbers(s, x), (len(x), -1)) for _, s, x in parts])
        result.truth[key], result.predicted[key] = state[held], _fit(steps["features"], state, held)
        result.scores[key] = r_squared(state[held], result.predicted[key])
        result.untrained[key] = r_squared(state[held], _fit(untrained, state, held))
    return result


def r_squared(truth: np.ndarray, predicted: np.ndarray) -> float:
    """NaN if no number varies."""
    if not (varies := np.ptp(truth, axis=0) > 0).any():
        return np.nan
    errors = ((truth - predicted) ** 2).mean(axis=0)
    return float(1 - (errors[varies] / truth.var(axis=0, dtype=float)[varies]).mean())


def _fit(features: np.ndarray, state: np.ndarray, held: np.ndarray) -> np.ndarray:
    """What a ridge regression on the other steps predicts for the `held` ones."""
    x, y = features.astype(float), state[~held].astype(float)
    x = (x - x[~held].mean(axis=0)) / (x[~held].std(axis=0) + 1e-12)
    gram = x[~held].T @ x[~held] + RIDGE * len(y) * np.eye(x.shape[1])
    return x[held] @ np.linalg.solve(gram, x[~held].T @ y) + y.mean(axis=0)


def _untrained_features(agent: Agent, steps: Any, episode: np.ndarray, seed: int) -> np.ndarray:
    """New weights and the agent's statistics, taken through the agent's episodes in one row."""
    model, size = agent.model, len(episode)
    key = jax.random.fold_in(jax.random.PRNGKey(seed), 1)
    variables = agent.variables | {"params": model.init(key)["params"]}
    start = np.diff(episode, prepend=-1) > 0
    given = {name: steps[name] for name in ("obs", "mask", "sample")} | {"privileged": None}
    given |= {"episode_start": start, "last_reward": np.roll(steps["reward"], 1) * ~start}
    history = model.jit(Model.blank_history, batch_size=1)()
    carry, features = model.jit(Model.begin)(variables, history, np.zeros(2, np.uint32)), []
    for at in np.arange(size + -size % CHUNK).reshape(-1, CHUNK):
        chunk = jax.tree.map(lambda x, at=at: x.take(at, axis=0, mode="clip")[None], given)
        carry, found = model.jit(_features)(variables, carry, chunk)
        features.append(found[0])
    return np.concatenate(features)[:size]


def _features(model: Model, variables: PyTree, carry: Any, given: Any) -> tuple[Any, Any]:
    carry, steps = rollout.replay(model, variables, carry, given, extras=("features",))
    return carry, steps["features"]
