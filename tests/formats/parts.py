"""The parts that the stored runs name."""

import flax.linen as nn
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Text


class Orders(gymnasium.Env):
    """Episodes of one step, with text, a number and a choice to see."""

    observation_space = Dict(mission=Text(9), seen=Box(0, 9, (1,)), sign=Discrete(2))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        return self.look(), {}

    def step(self, action):
        return self.look(), float(action == self.sign), True, False, {}

    def look(self):
        seen = self.np_random.uniform(0, 9, 1).astype(np.float32)
        return {"mission": "go", "seen": seen, "sign": self.sign}


class OnlySeen(nn.Module):
    embed_dim: int

    @nn.compact
    def __call__(self, inputs, valid, train):
        return nn.Dense(self.embed_dim)(inputs["obs"].values["seen"][:, :, -1])
