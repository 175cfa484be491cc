"""Small environments and configs with known answers."""

import contextlib
import os
from dataclasses import dataclass

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import gtrxl
from gtrxl.agents.build import build_model
from gtrxl.envs import Spec, TimeStep

TINY = {
    "preset": "paper",
    "total_timesteps": 4 * 48,
    "rollout": {"num_envs": 4, "num_steps": 12, "seq_len": 5},
    "core": {"embed_dim": 8, "num_layers": 1, "num_heads": 2, "memory_length": 3},
    "encoder.hidden_dims": [8],
    "actor_critic.hidden_dims": [],
    "ppo": {"update_epochs": 2, "num_minibatches": 2, "kl_coef": 1.0},
}


def tiny(settings=None):
    return gtrxl.Config.from_dict(TINY).updated(settings or {})


def train(settings=None, run_dir=None, **options):
    return gtrxl.train(tiny(settings), run_dir, progress=False, **options)


def trainer_for(settings, env, **parts):
    """A trainer and its first state."""
    trainer = gtrxl.Trainer(tiny(settings), env=env, **parts)
    return trainer, trainer.init(jax.random.key(0))


def randomized(module, *args, seed=0, scale=0.4):
    """Variables for `module` in which nothing is zero or one, so that every term counts."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(module.init, jax.random.key(0), *args)
    return jax.tree.map(lambda x: rng.normal(0, scale, x.shape).astype(np.float32), shapes)


def assert_close(a, b, tolerance=1e-4):
    """Pytrees that are finite and equal within an absolute plus relative tolerance."""
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert np.shape(x) == np.shape(y)
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(a, b):
    assert_close(a, b, 0)


@contextlib.contextmanager
def compilations():
    """A list that gets an entry whenever XLA compiles."""
    seen = []

    def listen(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@dataclass(frozen=True)
class Ragged:
    """Noisy episodes of any length, which end by termination, by truncation or by both."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(3)

    def reset(self, key):
        return jnp.int32(0), TimeStep(5 + 2 * jax.random.normal(key, (3,)))

    def step(self, key, t, action):
        noise = jax.random.normal(key, (5,))
        ends = noise[3] > 1.4, (noise[4] > 1.4) | (t >= 20)
        return t + 1, TimeStep(5 + 2 * noise[:3], action + noise[0], *ends, {"steps": t + 1})


@dataclass(frozen=True)
class Constant:
    """Reward 1 for ever, cut off after 5 steps."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(1)

    def reset(self, key):
        return jnp.int32(0), TimeStep(jnp.ones(1))

    def step(self, key, t, action):
        return t + 1, TimeStep(jnp.ones(1), 1.0, truncated=t + 1 == 5)


class Counter(gymnasium.Env):
    """Counts 0, 1, 2, 3 in one buffer that it reuses. `fault` spoils step number `at`."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, fault=None, at=1):
        self.buffer, self.fault, self.at, self.steps = np.zeros(1, np.float32), fault, at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[:] = 0
        return self.buffer, {}

    def step(self, action):
        self.buffer += 1
        self.steps += 1
        obs, reward, count = self.buffer, float(self.buffer[0]), int(self.buffer[0])
        match self.fault if self.steps == self.at else None:
            case "raise":
                raise RuntimeError("the simulator broke")
            case "nan obs":
                obs = obs * np.nan
            case "nan reward":
                reward = np.nan
            case "wide obs":
                obs = np.zeros(2)
            case "wide reward":
                reward = np.zeros(2)
            case "huge reward":
                reward = 1e30
        info = {"success": True, "pid": os.getpid(), "note": "text"} if count == 3 else {}
        return obs, reward, False, count == 3, info


class Sampled(gymnasium.Env):
    """Random observations of any space. It refuses an action outside its space or its mask."""

    def __init__(self, observation_space, action_space, mask_in=None, length=7):
        self.observation_space, self.action_space = observation_space, action_space
        self.mask_in, self.length = mask_in, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self._observe()

    def step(self, action):
        assert action in self.action_space, action
        assert self.mask_in is None or self.mask[action]
        self.t += 1
        obs, info = self._observe()
        return obs, float(self.np_random.normal()), self.t == self.length, False, info

    def _observe(self):
        obs = self.observation_space.sample()
        if self.mask_in is None:
            return obs, {}
        self.mask = self.np_random.integers(2, size=self.action_space.n, dtype=np.int8)
        self.mask[self.np_random.integers(self.action_space.n)] = 1
        masked = {"action_mask": self.mask}
        return (obs | masked, {}) if self.mask_in == "obs" else (obs, masked)


def untrained(settings, env, network=None):
    """An agent for an environment, with weights in which every term counts. Nothing is compiled."""
    config, rng = tiny(settings), np.random.default_rng(0)
    info = env.reset(seed=0)[1] if isinstance(env, gymnasium.Env) else {}
    model = build_model(config, Spec.of(env, info, "action_mask"), network)

    def draw(path, x):
        drawn = rng.normal(0, 0.4, x.shape).astype(np.float32)
        return 0.5 + abs(drawn) if path[0].key == "batch_stats" else drawn

    return gtrxl.Agent(config, jax.tree.map_with_path(draw, model.shapes), model)
