"""What resets cost: the speed of collection, against the same with no episode ever ending.

python experiments/resets.py [ID] [--num-envs 64] [--repeats 8]
"""

import argparse
import time
from typing import Any

import jax

import gtrxl
from gtrxl.config.environment import EnvConfig
from gtrxl.envs import JaxEnv, TimeStep
from gtrxl.envs.factory import open_as


class Unended:
    """Never reports an end, so it is never reset."""

    def __init__(self, env: JaxEnv):
        self.env, self.reset = env, env.reset
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, TimeStep]:
        state, step = self.env.step(key, state, action)
        return state, step._replace(terminated=False, truncated=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("id", nargs="?", default="craftax/Craftax-Classic-Symbolic-v1")
    parser.add_argument("--num-envs", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=8)
    args = parser.parse_args()
    if (env := open_as(EnvConfig(action_mask_key=None), args.id, {}).jax_env) is None:
        parser.error(f"{args.id} is no JAX environment")
    config = gtrxl.Config.from_dict(
        {"preset": "paper", "rollout.num_envs": args.num_envs, "core.num_layers": 1}
    )
    envs = {"none": Unended(env), "when needed": env}
    trainers = {name: gtrxl.Trainer(config, env=x) for name, x in envs.items()}
    states = dict.fromkeys(envs, trainers["none"].init(jax.random.key(0)))
    wall, cpu, episodes = dict.fromkeys(envs, 0.0), dict.fromkeys(envs, 0.0), 0
    for repeat in range(-3, args.repeats):  # the first compile, and let the episodes drift apart
        for name, trainer in trainers.items():
            began = time.perf_counter(), time.process_time()
            actor, rollout = jax.block_until_ready(trainer.collect(states[name]))
            states[name] = states[name]._replace(actor=actor)
            if repeat >= 0:
                wall[name] += time.perf_counter() - began[0]
                cpu[name] += time.process_time() - began[1]
                episodes += int(rollout.episode_start.sum())
    steps = args.repeats * config.batch_size
    print(f"{args.id}, {args.num_envs} environments: {episodes} episodes in {steps:,} steps")
    print("| Resets | Steps a second | Share of the speed with none | By CPU time |")
    print("|---|--:|--:|--:|")
    for name in envs:
        shares = (f"{spent['none'] / spent[name]:.0%}" for spent in (wall, cpu))
        print(f"| {name} | {steps / wall[name]:,.0f} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
