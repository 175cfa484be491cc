"""Named starting points. docs/config.md says what each is for."""

from typing import Any

from gtrxl.config.files import flatten, merge
from gtrxl.errors import UsageError

PRESETS: dict[str, dict[str, Any]] = {
    "general": {
        "env": {"bootstrap_truncated": False},
        "rollout": {"num_envs": 16, "num_steps": 320, "seq_len": 320},
        "inputs": {"clock": True, "prev_actions": 1, "normalize_obs": True, "counts": 320},
        "encoder": {"activation": "elu"},
        "core": {"num_layers": 1, "num_heads": 2, "memory_length": 320, "gate": "output"}
        | {"norm_position": "post", "position": "anchored", "attention_scale": 0.3},
        "actor_critic": {"max_combinations": 256, "max_skip_weights": 250_000},
        "ppo": {"learning_rate": 2e-3, "update_epochs": 2, "num_minibatches": 8, "kl_coef": 0.0}
        | {"ent_coef": [0.04, 0.0], "barrier_coef": 0.003}
        | {"gae_lambda": 0.95, "adaptive_gae": True},
        "optimizer": {"kind": "muon"},
        "aux": {"reward": {"weight": 2.0}},
    },
    "recall": {
        "rollout": {"num_steps": 128, "seq_len": 128},
        "inputs": {"clock": True},
        "core": {"num_layers": 1, "memory_length": 128},
        "ppo": {"gamma": 0.0, "kl_coef": 0.0, "update_epochs": 2, "num_minibatches": 8},
    },
    "cue": {
        "rollout": {"num_envs": 8, "num_steps": 256, "seq_len": 128},
        "encoder": {"hidden_dims": [32]},
        "core": {"embed_dim": 32, "num_layers": 1, "memory_length": 256, "attention_scale": 4.0},
        "actor_critic": {"hidden_dims": [32]},
        "ppo": {"learning_rate": 2e-3, "gamma": 0.5, "kl_coef": 0.0, "update_epochs": 2}
        | {"ent_coef": 0.0, "vf_coef": 0.02, "norm_adv": False},
    },
    "control": {
        "rollout": {"num_envs": 32},
        "inputs": {"prev_actions": 1, "normalize_obs": True},
        "core": {"num_layers": 1, "memory_length": 8},
        "ppo": {"gae_lambda": 0.9, "ent_coef": 0.0, "kl_coef": 0.0},
    },
    "skills": {
        "rollout": {"num_envs": 32, "num_steps": 64, "seq_len": 64},
        "encoder": {"hidden_dims": []},
        "core": {"embed_dim": 48, "memory_length": 64, "gate": "output"},
        "ppo": {"learning_rate": 3e-3, "gamma": 0.0, "update_epochs": 2, "kl_coef": 0.0}
        | {"ent_coef": [0.02, 0.0], "barrier_coef": 0.003},
        "optimizer": {"kind": "muon"},
        "aux": {"reward": {"weight": 2.0}},
    },
}
PRESETS["large"] = merge(
    flatten(PRESETS["general"]),
    flatten(
        {
            "total_timesteps": 100_000_000,
            "rollout": {"num_envs": 1024, "num_steps": 128, "seq_len": 128},
            "inputs": {"counts": 128},
            "encoder": {"hidden_dims": [256]},
            "core": {"embed_dim": 256, "num_layers": 2, "num_heads": 4, "memory_length": 256}
            | {"position": "rotary", "attention_scale": 1.0, "norm_position": "pre"}
            | {"dtype": "bfloat16"},
            "actor_critic": {"hidden_dims": [256]},
            "ppo": {"learning_rate": 1e-3},
        }
    ),
)


def expand(settings: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys, with their "preset" replaced by what it sets and they do not."""
    rest = dict(settings)
    if (name := rest.pop("preset", None)) is None:
        return rest
    if (preset := PRESETS.get(str(name).strip().lower())) is None:
        raise UsageError(f"preset is {name!r}: expected one of {', '.join(PRESETS)}")
    return merge(flatten(preset), rest)
