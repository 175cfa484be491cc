"""No setting does nothing, and a number is no reason to compile."""

import re

import jax
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import gtrxl
from gtrxl import Config
from gtrxl.agents.build import build_model
from gtrxl.config.files import flatten
from gtrxl.config.section import fields
from gtrxl.envs import Spec
from tests.helpers import Ragged, Sampled, compilations, tiny, trainer_for

NETWORK_KEYS = {
    "inputs": {"prev_actions": 1, "prev_rewards": 1, "frame_stack": 2, "normalize_obs": True}
    | {"clock": True, "counts": 2, "symbols": True},
    "encoder": {"hidden_dims": [3], "activation": "tanh", "use_bias": False, "norm": "layer"}
    | {"conv_filters": [[2, 2, 1]], "conv_padding": "valid", "pool": "max"},
    "core": {"kind": "lstm", "embed_dim": 4, "num_layers": 2, "num_heads": 1, "memory_length": 2}
    | {"head_dim": 3, "mlp_dim": 3, "gate": "input", "gate_bias": 0.5, "norm_position": "post"}
    | {"position": "none", "dtype": "bfloat16", "remat": True, "attention_scale": 2}
    | {"implementation": "plain", "num_kv_heads": 1, "attention": "sink", "qk_norm": True},
    "actor_critic": {"hidden_dims": [3], "activation": "tanh", "use_bias": False, "norm": "layer"}
    | {"shared": False, "free_log_std": False, "log_std_init": -1, "log_std_bounds": [-2, 1]}
    | {"max_combinations": 4, "max_skip_weights": 12, "pointer": True},
}
PROGRAM_KEYS = {
    "rollout": {"num_envs": 2, "num_steps": 6, "seq_len": 2, "layout": "padded"},
    "ppo": {"update_epochs": 1, "num_minibatches": 1, "clip_vloss": True, "norm_adv": False}
    | {"normalize_reward": False, "adaptive_gae": True},
}
NUMBER_KEYS = {
    "seed": 1,
    "total_timesteps": 96,
    "ppo": {"learning_rate": 0.01, "anneal_lr": False, "gamma": 0.5, "gae_lambda": 0.5}
    | {"clip_coef": 1e-3, "ent_coef": 1, "vf_coef": 5, "max_grad_norm": 1e-4}
    | {"target_kl": 1e-12, "kl_coef": 9, "kl_coef_target": 1e-9, "barrier_coef": 9}
    | {"kl_limit": 1e-9},
}
ELSEWHERE = {"checkpoint_every", "num_devices", "check_memory", "loggers", "network"}
ELSEWHERE |= {"core.kwargs", "encoder.kind", "encoder.kwargs", "algorithm", "algorithm_kwargs"}
ELSEWHERE |= {"keep_every", "keep_checkpoints", "init_from", "init_checkpoint", "freeze"}
ELSEWHERE |= {"inputs.normalize_prev_rewards", "actor_critic.skip_around_encoder"}
ELSEWHERE |= {"core.kernel_size", "core.forget_bias"}
ELSEWHERE |= {"inputs.symbol_counts", "actor_critic.pointer_radius"}
SECTIONS_ELSEWHERE = ("env.", "eval.", "vmpo.", "pqn.", "imitation.", "optimizer.", "aux.")


def changes(table):
    return flatten(table).items()


def test_every_key_is_tried():
    tried = {
        key for table in (NETWORK_KEYS, PROGRAM_KEYS, NUMBER_KEYS) for key, _ in changes(table)
    }
    assert {k for k in fields(Config) if not k.startswith(SECTIONS_ELSEWHERE)} == tried | ELSEWHERE


def test_each_key_of_the_network_changes_its_computation():
    observations = Dict(x=Box(0, 1, (2,)), image=Box(0, 1, (32, 32, 1)), kind=Discrete(3))
    actions = Tuple([Discrete(2), Discrete(2), Box(0, 1, (1,))])
    spec = Spec.of(Sampled(observations, actions), {}, None)
    base = tiny({"actor_critic.hidden_dims": [4]})

    def computation(config):
        model = build_model(config, spec)

        def initialised(key):
            inputs = jax.tree.map(lambda x: x[:, None], model._blank_inputs(1))
            return model.network.init_with_output(key, inputs, model.network.initial_memory(1))

        return re.sub("0x[0-9a-f]+", "", str(jax.make_jaxpr(initialised)(jax.random.key(0))))

    plain = computation(base)
    assert computation(base) == plain
    assert [k for k, v in changes(NETWORK_KEYS) if computation(base.updated({k: v})) == plain] == []


def test_each_shape_and_switch_changes_what_is_compiled():
    def computation(change):
        trainer = gtrxl.Trainer(tiny({"core.kind": "none"} | change), env=Ragged())
        state = jax.eval_shape(trainer.init, jax.random.key(0))
        return re.sub("0x[0-9a-f]+", "", str(jax.make_jaxpr(trainer.step)(state)))

    plain = computation({})
    assert computation({"seed": 1}) == plain
    assert [k for k, v in changes(PROGRAM_KEYS) if computation({k: v}) == plain] == []


def test_each_number_changes_the_weights_without_compiling():
    ppo = {"kl_coef": 0.2, "clip_coef": 0.01, "target_kl": 9, "kl_limit": 9, "barrier_coef": 0.01}
    base = flatten({"core.kind": "none", "ppo": ppo})
    trainer, _ = trainer_for(base, Ragged())

    def weights(change, trainer=None):
        own = gtrxl.Trainer(tiny(base | change), env=Ragged())
        state = own.init(jax.random.key(own.config.seed))
        for _ in range(2):
            state, _ = (trainer or own).step(state)
        return state.learner.variables["params"]["encoder"]["project"]["kernel"].tolist()

    plain = weights({}, trainer)
    with compilations() as compiled:
        assert weights({}) == plain != weights({"ppo.ent_coef": [0.01, 9]})
        assert [k for k, v in changes(NUMBER_KEYS) if weights({k: v}, trainer) == plain] == []
    assert not compiled
