"""What learns from a rollout. None of it knows the model."""

from gtrxl.algorithms.algorithm import Algorithm, Experience
from gtrxl.algorithms.auxiliary import NextObsLoss, RewardLoss, RNDLoss
from gtrxl.algorithms.imitation import Imitation
from gtrxl.algorithms.ppo import PPO
from gtrxl.algorithms.pqn import PQN
from gtrxl.algorithms.update import Learner, Update
from gtrxl.algorithms.vmpo import VMPO

__all__ = [
    "PPO",
    "PQN",
    "VMPO",
    "Algorithm",
    "Experience",
    "Imitation",
    "Learner",
    "NextObsLoss",
    "RNDLoss",
    "RewardLoss",
    "Update",
]
