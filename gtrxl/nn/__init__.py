"""Flax modules that know nothing of environments, configs or PPO."""

from gtrxl.nn.conv import Conv
from gtrxl.nn.core import Core, recall
from gtrxl.nn.delta import Delta
from gtrxl.nn.distributions import Action, Categorical, Gaussian, Joint
from gtrxl.nn.encoders import CNN, MLP
from gtrxl.nn.gates import Gate
from gtrxl.nn.heads import PolicyHead, ValueHead
from gtrxl.nn.lru import LRU
from gtrxl.nn.memory import Memory
from gtrxl.nn.mingru import MinGRU
from gtrxl.nn.positions import Position
from gtrxl.nn.recurrent import GRU, LSTM, Memoryless, RecurrentCore
from gtrxl.nn.stack import Stack
from gtrxl.nn.transformer import GTrXL

__all__ = [
    "CNN",
    "GRU",
    "LRU",
    "LSTM",
    "MLP",
    "Action",
    "Categorical",
    "Conv",
    "Core",
    "Delta",
    "GTrXL",
    "Gate",
    "Gaussian",
    "Joint",
    "Memory",
    "Memoryless",
    "MinGRU",
    "PolicyHead",
    "Position",
    "RecurrentCore",
    "Stack",
    "ValueHead",
    "recall",
]
