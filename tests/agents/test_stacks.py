"""Stacks from a config, and all that works on a single core."""

import flax.linen as nn
import jax.numpy as jnp
import pytest

import gtrxl
from gtrxl import UsageError, viz
from gtrxl.agents.build import build_core
from gtrxl.nn import RecurrentCore
from gtrxl.nn.weighing import Sink
from tests.helpers import Ragged, assert_close, assert_same, tiny, train

OWN = "tests.parts:Leaky"


def members(settings):
    return build_core(tiny(settings)).cores


def test_each_core_takes_the_keys_that_it_has_and_can_be_given_its_own():
    own = {
        "num_layers": 2,
        "gtrxl": {"num-heads": 1.0, "gate": "Input", "qk_norm": "no"},
        "3": {"num_heads": 4},
    }
    own["3"]["attention"] = "gtrxl.nn.weighing:Sink"
    settings = {
        "kind": " Conv + lstm+gtrxl+gtrxl",
        "kernel_size": 2,
        "forget_bias": 5,
        "kwargs": own,
    }
    conv, lstm, lower, upper = members({"core": settings})
    assert (conv.kernel_size, conv.num_layers, lstm.forget_bias, lstm.embed_dim) == (2, 2, 5, 8)
    assert [(core.num_heads, core.gate) for core in (lower, upper)] == [(1, "input"), (4, "input")]
    assert (lower.attention, upper.attention, upper.memory_length) == ("softmax", Sink, 3)
    assert "core.attention[3]" in tiny({"core": settings}).imports()
    assert lower.qk_norm is False
    gated = {"kind": "conv+gtrxl", "gate": "residual", "gate_bias": 5, "kwargs.gtrxl.gate": "gru"}
    assert members({"core": gated})[1].gate_bias == 5
    odd = {"kind": "gtrxl+gru", "kwargs": {"gtrxl": {"gate": "own:Gate", "a b": 1}}}
    assert list(tiny({"core": odd}).imports().values()) == ["own:Gate"]
    assert "core.gate" in tiny({"core.kind": "conv+delta"}).ignored()
    assert "core.num_heads" not in tiny({"core.kind": "conv+delta"}).ignored()


class Wide(RecurrentCore):
    kernel_size: int = 7

    @nn.nowrap
    def initial_memory(self, batch_size):
        return jnp.zeros((batch_size, 0))


def test_a_key_that_is_unset_leaves_a_core_its_own_default(recwarn):
    assert members({"core.kind": [Wide, "gtrxl"]})[0].kernel_size == 7
    assert members({"core": {"kind": [Wide, "gtrxl"], "kernel_size": 4}})[0].kernel_size == 4
    assert not recwarn


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "detla+gtrxl"}, "'detla' is unknown, expected gtrxl, lstm"),
        ({"kind": "delta+"}, "'' is unknown"),
        ({"kind": "delta+math:pi"}, "math:pi, which is not a subclass of gtrxl.nn.Core"),
        (
            {"kind": "delta+gru", "kwargs.lstm.num_layers": 1},
            "cannot make Delta .* argument 'lstm'",
        ),
        ({"kind": "delta+gru", "kwargs.gru.num_heads": 1}, "cannot make GRU .*num_heads"),
        ({"kind": "delta+gru", "kwargs.gru.dtype": "bf16"}, "gru in core.kind: dtype is 'bf16'"),
        ({"kind": "delta+gru", "num_heads": 3}, "cannot make Delta: num_heads .3. must divide"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        members({"core": settings})


@pytest.mark.parametrize("cores", [[], gtrxl.GTrXL(), [gtrxl.GTrXL], ["gtrxl"]], ids=lambda _: "")
def test_the_module_takes_only_cores(cores):
    with pytest.raises(ValueError, match="Stack takes"):
        gtrxl.nn.Stack(cores)


def test_a_stack_with_ones_own_core_is_traced_probed_resumed_and_started_from(tmp_path):
    kwargs = {"2": {"num_heads": 1, "memory_length": 2}}
    stack = {"core": {"kind": f"gtrxl+{OWN}+gtrxl", "gate": "residual", "kwargs": kwargs}}
    run = train(stack | {"total_timesteps": 48}, tmp_path, env=Ragged())
    trace = run.agent.trace(Ragged())
    steps = len(trace.rewards)
    assert (trace.attention.shape, trace.gates.shape) == ((steps, 2, 2, 4), (steps, 2, 2, 8))
    assert_close(trace.attention.sum(-1).mean(0), jnp.array([[1, 1], [1, 0]]))
    assert not trace.attention[:, 1, :, 3].any()
    head = run.agent.variables["params"]["value"]["value"]
    assert_close(trace.features @ head["kernel"][:, 0] + head["bias"], trace.values)
    assert len(viz.plot_attention(trace).axes) == 5

    shorter = run.agent.with_memory_length(1)
    assert build_core(shorter.config) == shorter.network.core
    assert [getattr(core, "memory_length", 9) for core in shorter.network.core.cores] == [1, 9, 1]
    assert run.agent.with_memory_length(3).network == run.agent.network
    assert gtrxl.probe_memory(run.agent, Ragged(), [0], 1).returns.shape == (1, 1)

    with pytest.raises(UsageError, match=rf"core.kind\[1\] is {OWN}.*allow_import"):
        gtrxl.load(tmp_path).agent  # noqa: B018
    with pytest.raises(UsageError, match=rf"core.kind\[1\] of init_from.* is {OWN}"):
        gtrxl.Trainer({"init_from": tmp_path}, env=Ragged())
    more = stack | {"init_from": tmp_path, "total_timesteps": 48, "ppo.learning_rate": 0}
    assert_same(train(more, env=Ragged()).agent.variables["params"], run.agent.variables["params"])
    resumed = gtrxl.resume(run, env=Ragged(), total_timesteps=96, progress=False)
    assert resumed.metrics["losses/replay_error"].max() < 1e-5
