"""Errors in a config that say what to write."""

from difflib import SequenceMatcher

from pydantic import ValidationError

MAX_MISTAKES = 50  # that one error lists
FOREIGN_KEYS = {
    "RLlib": {
        "use_attention": "core.kind",
        "attention_dim": "core.embed_dim",
        "attention_num_transformer_units": "core.num_layers",
        "attention_num_heads": "core.num_heads",
        "attention_head_dim": "core.head_dim",
        "attention_memory_inference": "core.memory_length",
        "attention_memory_training": "core.memory_length",
        "attention_position_wise_mlp_dim": "core.mlp_dim",
        "attention_init_gru_gate_bias": "core.gate_bias",
        "attention_use_n_prev_actions": "inputs.prev_actions",
        "attention_use_n_prev_rewards": "inputs.prev_rewards",
        "max_seq_len": "rollout.seq_len",
        "use_lstm": "core.kind",
        "lstm_cell_size": "core.embed_dim",
        "fcnet_hiddens": "encoder.hidden_dims",
        "vf_share_layers": "actor_critic.shared",
        "env_config": "env.kwargs",
        "num_envs_per_env_runner": "rollout.num_envs",
        "rollout_fragment_length": "rollout.num_steps",
        "train_batch_size": "rollout.num_steps times rollout.num_envs",
        "sgd_minibatch_size": "the batch over ppo.num_minibatches",
        "minibatch_size": "the batch over ppo.num_minibatches",
        "num_sgd_iter": "ppo.update_epochs",
        "num_epochs": "ppo.update_epochs",
        "lr": "ppo.learning_rate",
        "lambda": "ppo.gae_lambda",
        "lambda_": "ppo.gae_lambda",
        "clip_param": "ppo.clip_coef",
        "entropy_coeff": "ppo.ent_coef",
        "vf_loss_coeff": "ppo.vf_coef",
        "grad_clip": "ppo.max_grad_norm",
        "kl_coeff": "ppo.kl_coef",
        "kl_target": "ppo.kl_coef_target",
    },
    "an earlier release": {"tensorboard": 'loggers = ["tensorboard"]'},
    "Stable-Baselines3": {
        "n_envs": "rollout.num_envs",
        "n_steps": "rollout.num_steps",
        "n_timesteps": "total_timesteps",
        "n_epochs": "ppo.update_epochs",
        "batch_size": "the batch over ppo.num_minibatches",
        "clip_range": "ppo.clip_coef",
        "clip_range_vf": "ppo.clip_vloss",
        "normalize_advantage": "ppo.norm_adv",
        "net_arch": "actor_critic.hidden_dims",
        "lstm_hidden_size": "core.embed_dim",
        "env_kwargs": "env.kwargs",
    },
}


def unknown_key(key: str, known: list[str]) -> str:
    """Guesses only where the name is a slip of the keyboard, or in the wrong section."""
    key = key[:200]
    for name in key.split("."):
        for library, keys in FOREIGN_KEYS.items():
            if name in keys:
                return f"{name} is {library}'s name; here it is {keys[name]}"

    def likeness(candidate: str) -> tuple[float, float]:
        names = SequenceMatcher(None, key.rpartition(".")[2], candidate.rpartition(".")[2])
        return names.ratio(), SequenceMatcher(None, key, candidate).ratio()

    if likeness(nearest := max(known, key=likeness))[0] >= 0.82:
        return f"unknown setting {key}. Did you mean {nearest}?"
    return f"unknown setting {key}. `gtrxl train --help` lists them all."


def explain(error: ValidationError) -> list[str]:
    """One line for each bad value: its key, and what is allowed."""
    lines = []
    for problem in error.errors()[:MAX_MISTAKES]:
        message = (
            problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
        )
        if problem["type"] == "value_error" and isinstance(problem["input"], dict):
            lines.append(message)  # a rule over several keys names them itself
        else:
            key = ".".join(str(part) for part in problem["loc"][:3])
            lines.append(f"{key} is {problem['input']!r:.200}: {message.replace('tuple', 'list')}")
    return lines
