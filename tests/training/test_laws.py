"""The laws as the whole trainer keeps them."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gtrxl
from gtrxl.envs.vector import Observation
from gtrxl.nn import GRU
from gtrxl.training.experience import next_values
from tests.helpers import (
    Constant,
    Counter,
    Ragged,
    assert_close,
    assert_same,
    compilations,
    train,
    trainer_for,
)

VIEWS = {"inputs": {"prev_actions": 2, "prev_rewards": 1, "frame_stack": 3, "clock": True}}
NORMS = {"inputs.normalize_obs": True, "encoder.norm": "batch"}
NORMS |= {"actor_critic": {"hidden_dims": [4], "norm": "batch"}}
READ = ("obs", "episode_start", "action", "reward", "next_obs")
PADDED = {"rollout.layout": "padded"}
VARIANTS = {
    "gtrxl": {},
    "gtrxl, padded": PADDED,
    "trxl, memory beyond the rollout": {
        "core": {"gate": "residual", "norm_position": "post", "memory_length": 15, "num_layers": 2}
    },
    "input gate, rotary, views": {"core": {"gate": "input", "position": "rotary"}} | VIEWS | PADDED,
    "output gate, alibi, norms": {"core": {"gate": "output", "position": "alibi"}} | NORMS,
    "anchored, counts": {"core.position": "anchored", "inputs.counts": 5, "ppo.adaptive_gae": True}
    | {"actor_critic.max_skip_weights": 999},
    "lstm, own critic": {"core.kind": "lstm", "actor_critic.shared": False} | VIEWS,
    "stack, pointer": {"core.kind": "delta+gtrxl", "actor_critic.pointer": True} | VIEWS | PADDED,
    "lru, vmpo": {"core.kind": "lru", "algorithm": "vmpo", "encoder.norm": "layer"} | PADDED,
}


@pytest.mark.parametrize("name", VARIANTS)
def test_the_learner_replays_the_actor_at_flat_cost(name):
    cost = []
    with compilations() as compiled:

        def measure(metrics, agent):
            cost.append((len(compiled), len(jax.live_arrays()), threading.active_count()))

        run = train(VARIANTS[name] | {"total_timesteps": 8 * 48}, env=Ragged(), callback=measure)
    assert run.metrics["losses/replay_error"].max() < 1e-5
    assert run.metrics["losses/kl"].min() > 0
    assert cost[-1][0] == cost[0][0] > 0
    assert cost[-1][1] <= cost[1][1]
    assert cost[-1][2] <= cost[1][2]


def test_both_layouts_give_the_same_losses_at_fixed_weights():
    frozen = {"ppo.learning_rate": 0}
    packed, padded = (train(frozen | layout, env=Ragged()).metrics for layout in ({}, PADDED))
    for key in ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac"):
        assert_close(packed[f"losses/{key}"], padded[f"losses/{key}"], 1e-5)
    assert packed["losses/approx_kl"].max() < 1e-9


def test_a_core_whose_paths_disagree_is_reported_once():
    class Inconsistent(GRU):
        def __call__(self, *args):
            y, memory = super().__call__(*args)
            return y + 1, memory

    def network(config, spec):
        return gtrxl.build_network(config, spec, core=Inconsistent(8))

    with pytest.warns(UserWarning, match="replay_error") as caught:
        run = train(env=Ragged(), network=network)
    assert len([w for w in caught if "replay_error" in str(w.message)]) == 1
    assert run.metrics["losses/replay_error"].min() > 0.01


@pytest.mark.parametrize("name", ["stack, pointer", "lstm, own critic"])
def test_bootstrap_values_are_those_of_acting_on_in_the_same_episode(name):
    trainer, state = trainer_for(VARIANTS[name], Ragged())
    state, _ = trainer.step(state)  # so that the rollout has a past, from older weights
    _, steps = trainer.collect(state)
    model, variables = trainer.model, state.learner.variables

    def step(carry, now):
        seen = Observation(now["obs"], None, now["paid"], now["episode_start"])
        carry, _ = model.act(variables, carry, seen, deterministic=True)
        columns = carry.history.columns
        taken = columns | {"action": columns["action"].at[:, -1].set(now["action"])}
        carry = carry._replace(history=carry.history.replace(columns=taken))
        ahead = Observation(now["next_obs"], None, now["reward"], np.zeros(4, bool))
        return carry, model.act(variables, carry, ahead, deterministic=True)[1]["value"]

    @jax.jit
    def both(steps, actor):
        start = model.begin(variables, actor.carry.history, None)
        each = {name: steps[name].swapaxes(0, 1) for name in READ}
        each["paid"] = jnp.vstack([actor.observation.reward, each["reward"][:-1]])
        return jax.lax.scan(step, start, each)[1].T, next_values(model, variables, steps)

    going = ~np.asarray(steps["terminated"])
    expected, values = jax.device_get(both(steps, state.actor))
    assert (steps["truncated"] & going)[:, :-1].sum() > 1
    assert_close(values[going], expected[going], 1e-5)


@pytest.mark.parametrize(("bootstrap", "low", "high"), [(True, 9.9, 10.1), (False, 2, 3.2)])
def test_a_time_limit_is_not_an_ending(bootstrap, low, high):
    settings = {"core.kind": "none", "env.bootstrap_truncated": bootstrap, "total_timesteps": 9600}
    ppo = {"gamma": 0.9, "normalize_reward": False, "learning_rate": 0.02}
    run = train(settings | {"ppo": ppo}, env=Constant())
    assert low < run.agent.trace(Constant()).values.mean() < high


def test_statistics_move_once_for_each_rollout_and_never_in_evaluation():
    trainer, state = trainer_for(VARIANTS["output gate, alibi, norms"], Ragged())
    seen = []
    for _ in range(2):
        seen.append(trainer.collect(state)[1]["obs"])
        state, _ = trainer.step(state)
    agent = trainer.agent(state)
    stats, obs = agent.variables["batch_stats"], np.concatenate(seen).reshape(-1, 3)
    expected = {"count": 96, "mean": obs.mean(0), "var": obs.var(0)}
    assert_close(stats["normalizer"]["leaf_0"]["moments"], expected)
    assert stats["value"]["hidden"]["norm_0"]["moments"]["count"] == 96
    assert agent.num_statistics == 7 + 17 + 9 + 9

    @dataclasses.dataclass(frozen=True)
    class Far(Ragged):
        """One observation for ever, from which statistics that moved would drift."""

        def reset(self, key):
            return jnp.int32(0), gtrxl.envs.TimeStep(jnp.full(3, 9.0))

        def step(self, key, t, action):
            return t, gtrxl.envs.TimeStep(jnp.full(3, 9.0))

    def values(stats):
        changed = dataclasses.replace(agent, variables=agent.variables | {"batch_stats": stats})
        return changed.trace(Far(), max_steps=40).values

    played = values(stats)
    assert_close(played[4:], np.full(36, played[4]), 1e-6)  # from when the window is full
    assert abs(values(jax.tree.map(lambda x: 1.1 * x, stats))[4] - played[4]) > 1e-3


def test_evaluating_during_a_run_does_not_change_it():
    settings = VARIANTS["output gate, alibi, norms"]
    plain = train(settings, env=Ragged())
    watched = train(settings | {"eval": {"every": 1, "num_episodes": 1}}, env=Ragged())
    assert_same(watched.agent.variables, plain.agent.variables)
    last = gtrxl.evaluate(plain.agent, Ragged(), 1)
    assert watched.metrics["eval/episodic_return"][-1] == last.returns[0]
    assert watched.metrics["eval/steps"][-1] == last.lengths[0]


def test_layer_inputs_are_stored_once_for_each_step():
    trainer, state = trainer_for(VARIANTS["trxl, memory beyond the rollout"], Ragged())
    (records,) = trainer.collect(state)[1].columns["record"]
    assert records.shape == (4, 15 + 12, 2, 8)


def test_a_non_finite_update_stops_the_run_and_keeps_the_last_good_state(tmp_path):
    settings = {"core.kind": "none", "ppo.normalize_reward": False}
    with pytest.raises(gtrxl.DivergedError, match=r"update 3 went non-finite in .*the value loss"):
        train(settings, tmp_path, env=lambda: Counter("huge reward", at=30))
    run = gtrxl.load(tmp_path)
    assert run.metrics["global_step"].tolist() == [48, 96]
    assert_same(
        run.agent.variables,
        train(settings, env=Counter, callback=lambda m, a: m["global_step"] < 96).agent.variables,
    )
