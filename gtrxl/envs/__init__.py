"""Environments behind one vector interface."""

from gtrxl.envs.gymnax import Gymnax
from gtrxl.envs.jax_env import JaxEnv, TimeStep
from gtrxl.envs.spec import Spec
from gtrxl.envs.text import encode_text

__all__ = ["Gymnax", "JaxEnv", "Spec", "TimeStep", "encode_text"]
