"""The one list of built-in parts: for each setting that names a part, its choices.

A part is imported when it is asked for, so a config can be checked without loading JAX.
"""

from pkgutil import resolve_name
from typing import Any

PARTS = {
    "core.kind": {
        "gtrxl": "gtrxl.nn:GTrXL",
        "lstm": "gtrxl.nn:LSTM",
        "gru": "gtrxl.nn:GRU",
        "lru": "gtrxl.nn:LRU",
        "mingru": "gtrxl.nn:MinGRU",
        "delta": "gtrxl.nn:Delta",
        "conv": "gtrxl.nn:Conv",
        "none": "gtrxl.nn:Memoryless",
    },
    "core.attention": {"softmax": "gtrxl.nn.weighing:Softmax", "sink": "gtrxl.nn.weighing:Sink"},
    "core.gate": {
        "residual": "gtrxl.nn.gates:Residual",
        "input": "gtrxl.nn.gates:InputGate",
        "output": "gtrxl.nn.gates:OutputGate",
        "highway": "gtrxl.nn.gates:HighwayGate",
        "sigtanh": "gtrxl.nn.gates:SigTanhGate",
        "gru": "gtrxl.nn.gates:GRUGate",
    },
    "core.position": {
        "relative": "gtrxl.nn.positions:Relative",
        "rotary": "gtrxl.nn.positions:Rotary",
        "alibi": "gtrxl.nn.positions:ALiBi",
        "anchored": "gtrxl.nn.positions:Anchored",
        "anchored_lag": "gtrxl.nn.positions:AnchoredLag",
        "none": "gtrxl.nn.positions:Position",
    },
    "encoder.kind": {
        "default": "gtrxl.agents.inputs:default_encoder",
        "set": "gtrxl.agents.sets:set_encoder",
    },
    "network": {},
    "algorithm": {
        "ppo": "gtrxl.algorithms:PPO",
        "vmpo": "gtrxl.algorithms:VMPO",
        "pqn": "gtrxl.algorithms:PQN",
        "imitation": "gtrxl.algorithms:Imitation",
    },
    "aux.NAME.kind": {
        "reward": "gtrxl.algorithms:RewardLoss",
        "next_obs": "gtrxl.algorithms:NextObsLoss",
        "rnd": "gtrxl.algorithms:RNDLoss",
    },
    "optimizer.kind": {
        "adam": "gtrxl.training.optimizers:adam",
        "adamw": "gtrxl.training.optimizers:adamw",
        "muon": "gtrxl.training.optimizers:muon",
    },
    "loggers": {
        "tensorboard": "gtrxl.runs.trackers:TensorBoard",
        "wandb": "gtrxl.runs.trackers:WandB",
        "mlflow": "gtrxl.runs.trackers:MLflow",
    },
}


def built_in(key: str, name: str) -> Any:
    """The class or function that the setting `key` calls `name`."""
    if name not in PARTS[key]:
        raise ValueError(f"{key} is {name!r}, expected one of {', '.join(PARTS[key])}")
    return resolve_name(PARTS[key][name])
