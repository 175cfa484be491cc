"""What learns from a rollout. None of it knows the model."""

from gtrxl.algorithms.algorithm import Algorithm, Experience
from gtrxl.algorithms.auxiliary import NextObsLoss, RewardLoss
from gtrxl.algorithms.ppo import PPO
from gtrxl.algorithms.update import Learner, Update
from gtrxl.algorithms.vmpo import VMPO

__all__ = [
    "PPO",
    "VMPO",
    "Algorithm",
    "Experience",
    "Learner",
    "NextObsLoss",
    "RewardLoss",
    "Update",
]
