"""Time `gtrxl.train` on CartPole, unless `env.id` is set. It runs with any release of gtrxl."""

import argparse
import json
import time
from typing import Any

import jax  # noqa: F401 (importing is not part of the time to the first update)
import protocol
from episodes import Episodes

from gtrxl import Config, train
from gtrxl.config.presets import PRESETS
from gtrxl.tasks.control import CartPole


def make_config(args: argparse.Namespace) -> Config:
    if args.preset:  # whose own shape takes the place of the flags'
        config = Config.from_dict({"preset": args.preset, "total_timesteps": 10**9})
        args.num_envs, args.num_steps = config.rollout.num_envs, config.rollout.num_steps
        return config.updated(dict(args.set))

    def picked(*names: str) -> dict[str, float]:
        return {name: getattr(args, name) for name in names}

    return Config.from_dict(
        {
            "preset": "paper" if "paper" in PRESETS else None,  # it used to be the default
            "total_timesteps": 10**9,
            "rollout": picked("num_envs", "num_steps", "seq_len"),
            "core": picked("embed_dim", "num_heads", "num_layers", "memory_length"),
            "encoder.hidden_dims": [],
            "actor_critic.hidden_dims": [args.embed_dim] * 2,
            "ppo": picked("num_minibatches", "update_epochs", "learning_rate", "gamma"),
            "ppo.kl_coef": 0,  # plain clipped PPO, as the peers run
        }
    ).updated(dict(args.set))


def setting(text: str) -> tuple[str, Any]:
    key, value = text.split("=", 1)
    return key, json.loads(value) if value[0].isdigit() else value


def tell(row: dict[str, Any], _: Any) -> None:
    protocol.tell(row["global_step"], row["charts/episodic_return"])


def main() -> None:
    parser = protocol.parser(__doc__)
    parser.add_argument("--set", type=setting, nargs="+", action="extend", default=[])
    parser.add_argument("--episode-length", type=int, help="by default they grow as it learns")
    parser.add_argument("--preset")
    args, began = parser.parse_args(), time.perf_counter()
    config, length = make_config(args), args.episode_length
    if args.solve is not None:
        config = config.updated({"env.id": protocol.TASK, "seed": args.solve})
        train(config, progress=False, callback=tell)
    env = None if config.env.id else Episodes(length) if length else CartPole()
    clock = protocol.clock(args, began, warm_up=2 * (length or 0) // args.num_steps)
    train(config, env=env, progress=False, callback=lambda *_: next(clock, False))


if __name__ == "__main__":
    main()
