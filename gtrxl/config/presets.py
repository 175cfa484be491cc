"""Named starting points. docs/config.md says what each is for."""

from typing import Any

from gtrxl import options
from gtrxl.config.files import flatten, merge
from gtrxl.errors import UsageError

PAPER = flatten(
    {
        "rollout": {"num_steps": 64, "seq_len": 32},
        "inputs": {"prev_actions": 0, "symbols": False, "symbol_counts": 0, "clock": False},
        "encoder": {"activation": "relu"},
        "core": {
            "kind": "gtrxl",
            "num_layers": options.NUM_LAYERS,
            "num_heads": options.NUM_HEADS,
            "memory_length": options.MEMORY_LENGTH,
            "gate": options.GATE,
            "norm_position": options.NORM_POSITION,
            "position": options.POSITION,
            "attention_scale": 1.0,
        },
        "actor_critic": {"max_combinations": 0, "pointer": False},
        "ppo": {"learning_rate": 1e-3, "update_epochs": 4, "num_minibatches": 4, "clip_coef": 0.2}
        | {"gae_lambda": 0.8, "adaptive_gae": False, "ent_coef": 0.01, "barrier_coef": 0.0}
        | {"kl_limit": None},
        "optimizer": {"kind": "adam"},
        "aux": {"reward": False, "rnd": False},
    }
)
_CUE = {
    "rollout": {"num_envs": 8, "num_steps": 256, "seq_len": 128},
    "encoder": {"hidden_dims": [32]},
    "core": {"embed_dim": 32, "num_layers": 1, "memory_length": 256, "attention_scale": 4.0},
    "actor_critic": {"hidden_dims": [32]},
    "ppo": {"learning_rate": 2e-3, "gamma": 0.5, "update_epochs": 2}
    | {"ent_coef": 0.0, "vf_coef": 0.02, "norm_adv": False},
}
_LARGE = {
    "total_timesteps": 100_000_000,
    "rollout": {"num_envs": 1024, "num_steps": 128, "seq_len": 128},
    "encoder": {"hidden_dims": [256]},
    "core": {"kind": "gtrxl", "embed_dim": 256, "num_layers": 2, "num_heads": 4}
    | {"memory_length": 256, "position": "rotary", "attention_scale": 1.0}
    | {"norm_position": "pre", "dtype": "bfloat16"},
    "actor_critic": {"hidden_dims": [256]},
    "ppo": {"learning_rate": 1e-3},
}
PRESETS: dict[str, dict[str, Any]] = {
    "general": {},  # the defaults
    "paper": PAPER,
    "cue": PAPER | flatten(_CUE),
    "large": flatten(_LARGE),
}


def expand(settings: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys, with their "preset" replaced by what it sets and they do not."""
    rest = dict(settings)
    if (name := rest.pop("preset", None)) is None:
        return rest
    if (preset := PRESETS.get(str(name).strip().lower())) is None:
        raise UsageError(
            f"preset is {name!r}: expected one of {', '.join(PRESETS)}, or none for the first"
        )
    return merge(preset, rest)
