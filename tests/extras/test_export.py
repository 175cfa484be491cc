"""The exported file, run in onnxruntime, acts as `predict` does."""

import contextlib
import logging
import re
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import psutil
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import gtrxl
from gtrxl import UsageError
from gtrxl.agents import export
from gtrxl.cli import main
from gtrxl.envs import spaces
from gtrxl.nn import GRU
from gtrxl.nn.distributions import Combined
from tests.helpers import Sampled, assert_close, untrained

VECTOR, IMAGE = Box(-2, 2, (3,)), Box(0, 255, (8, 8, 3), np.uint8)
PAST = {"prev_actions": 2, "prev_rewards": 1, "frame_stack": 2, "normalize_obs": True}
CONV = {"encoder.conv_filters": [[2, 3, 2]]}
NESTED = Dict(image=IMAGE, note=Text(3), parts=Tuple([Discrete(3, start=1), MultiBinary(2)]))
MIXED = Dict(pick=MultiDiscrete([2, 3]), push=Box(0, 5, (2,)))

# Settings, the environment, and the names of the inputs and outputs that are not always there.
CASES = {
    "relative": (
        {"core.num_layers": 2, "inputs": PAST},
        Sampled(VECTOR, Discrete(4), "info"),
        "obs reward action_mask action logits",
    ),
    "rotary": (
        {"core.position": "rotary", "inputs": PAST | {"clock": True}} | CONV,
        Sampled(NESTED, MIXED),
        "obs_image obs_note obs_parts_0 obs_parts_1 reward action_pick action_push logits mean "
        "log_std",
    ),
    "alibi": (
        {"core.position": "alibi", "actor_critic.shared": False, "core.norm_position": "post"},
        Sampled(Dict(x=VECTOR, action_mask=MultiBinary(4)), Discrete(4), "obs"),
        "obs_x obs_action_mask action logits",
    ),
    "no positions": (
        {"core.position": "none", "core.implementation": "plain", "encoder.pool": "max"} | CONV,
        Sampled(IMAGE, Discrete(3)),
        "obs action logits",
    ),
    "anchored": (
        {"core.position": "anchored_lag", "inputs.counts": 4}
        | {"actor_critic": {"max_combinations": 6, "max_skip_weights": 999}},
        Sampled(Discrete(5), MultiDiscrete([2, 3])),
        "obs reward action logits",
    ),
    "no window": ({"core.memory_length": 0}, Sampled(VECTOR, Discrete(3)), "obs action logits"),
    "lstm": ({"core.kind": "lstm"}, Sampled(VECTOR, Box(-1, 3, (2,))), "obs action mean log_std"),
    "gru": ({"core.kind": "gru"}, Sampled(Discrete(5), Discrete(3)), "obs action logits"),
    "lru": ({"core.kind": "lru"}, Sampled(VECTOR, MultiBinary(2)), "obs action logits"),
    "stack, pointer, set": (
        {"core": {"kind": "conv+delta+mingru+gtrxl", "attention": "sink", "qk_norm": True}}
        | {"actor_critic.pointer": True, "encoder.kind": "set", "inputs.frame_stack": 2},
        Sampled(MultiDiscrete([3] * 4), MultiDiscrete([2, 3])),
        "obs action logits",
    ),
    "general, choices": (
        {"preset": "general", "core.memory_length": 3, "inputs.symbol_counts": 4},
        Sampled(Tuple([Discrete(3), MultiBinary(8)]), MultiDiscrete([2, 3])),
        "obs_0 obs_1 action logits",
    ),
    "general, bytes": (
        {"preset": "general", "core.memory_length": 3},
        Sampled(Box(0, 30, (4, 4, 2), np.uint8), Discrete(3)),
        "obs action logits",
    ),
    "none": ({"core.kind": "none"}, Sampled(VECTOR, Discrete(3, start=-1)), "obs action logits"),
}


def blank(session, rows):
    kinds = {"tensor(float)": np.float32, "tensor(int32)": np.int32, "tensor(uint8)": np.uint8}
    states = [x for x in session.get_inputs() if x.name.startswith("state_")]
    return {x.name: np.zeros((rows, *x.shape[1:]), kinds[x.type]) for x in states}


def run(session, inputs):
    names = [x.name for x in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, inputs), strict=True))
    return outputs, {name[5:]: x for name, x in outputs.items() if name.startswith("next_")}


def flat(name, value):
    if not isinstance(value, dict | tuple):
        return {name: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: x for at, part in parts for key, x in flat(f"{name}_{at}", part).items()}


def assert_acts_alike(agent, env, path, rows=7):
    """Over 12 steps, with a memory of 3. Row 1 is reset by its flag, and row 2 by zeros alone."""
    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    wanted, space = {x.name for x in session.get_inputs()}, agent.spec.observation_space
    state, alone, theirs = blank(session, rows), blank(session, 1), None
    pure = agent.initial_state(rows)
    for t in range(12):
        seen = [env.reset() for _ in range(rows)]
        raw = jax.tree.map(lambda *xs: np.array(xs), *(obs for obs, _ in seen))
        extra = {"reward": rng.normal(size=rows).astype(np.float32)}
        if env.mask_in == "info":
            extra["action_mask"] = np.array([info["action_mask"] for _, info in seen], bool)
        flag, zeroed = (np.arange(rows) == 1) & (t in (5, 6)), (np.arange(rows) == 2) & (t == 7)
        for array in state.values():
            array[zeroed] = 0
        obs = spaces.conform(space, raw, (rows,))
        inputs = flat("obs", obs) | extra | {"episode_start": flag}
        inputs = {name: x for name, x in inputs.items() if name in wanted}
        outputs, state = run(session, inputs | state)
        first, alone = run(session, {name: x[:1] for name, x in inputs.items()} | alone)
        assert_close(first, {name: x[:1] for name, x in outputs.items()})

        action, theirs = agent.predict(raw, theirs, flag | zeroed, deterministic=True, **extra)
        assert_close(
            {name: outputs[name] for name in flat("action", action)}, flat("action", action)
        )
        (_, policy, value), pure = agent.step(raw, pure, flag | zeroed, **extra)
        assert_close(outputs["value"], value)
        if agent.spec.continuous:
            assert_close((outputs["mean"], outputs["log_std"]), policy.continuous)
        combined = isinstance(policy.discrete, Combined)
        ends = np.cumsum([6] if combined else agent.spec.choices, dtype=int)
        for i, logits in enumerate(np.split(outputs["logits"], ends[:-1], 1) if ends.size else ()):
            chances = np.exp(logits - logits.max(1, keepdims=True))
            expected = np.asarray(policy.discrete.probs)[:, i, : logits.shape[1]]
            assert_close(chances / chances.sum(1, keepdims=True), expected)
    return {x.name for x in session.get_inputs() + session.get_outputs() if "state_" not in x.name}


@pytest.mark.parametrize("case", CASES)
def test_it_acts_as_predict_does(case, tmp_path, capfd):
    settings, env, names = CASES[case]
    agent = untrained(settings, env)
    before = jnp.cumsum, nn.Dense.__call__, list(logging.root.handlers)
    path = gtrxl.export(agent, tmp_path / "policy.onnx")
    assert (jnp.cumsum, nn.Dense.__call__, logging.root.handlers) == before
    assert "jax2onnx" not in sys.modules
    assert list(tmp_path.iterdir()) == [path]
    assert assert_acts_alike(agent, env, path) == {*names.split(), "episode_start", "value"}
    assert "onnxruntime" not in capfd.readouterr().err


def test_the_manuals_program_acts_on_text_without_gtrxl(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
    blocks = re.findall(r"```py\n(.*?)```", manual, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    gtrxl.export(untrained({"core.kind": "gru"}, gymnasium.make("CartPole-v1")), "policy.onnx")
    exec("\n".join(blocks), names := {})
    assert names["over"]
    assert names["state"]["state_0"].any()

    agent = untrained({"core.kind": "none"}, Sampled(Dict(say=Text(9)), Box(-9, 9, (2,))))
    session = onnxruntime.InferenceSession(gtrxl.export(agent, "text.onnx"))
    assert (
        "first 128 bits of the SHAKE-128" in session.get_modelmeta().custom_metadata_map["obs_say"]
    )
    for text in ("go to the red door", "Öffne die Tür, bitte!", ""):
        inputs = {"obs_say": names["encode"](text)[None], "episode_start": np.array([True])}
        outputs, _ = run(session, inputs | blank(session, 1))
        assert_close(outputs["action"][0], agent.predict({"say": text}, deterministic=True)[0])


def test_the_converter_ends_when_its_parent_is_killed():
    code = (
        "import os, time; from gtrxl.agents.converter import to_onnx;"
        "to_onnx(lambda _: print(os.getpid(), flush=True) or time.sleep(600), {}, {})"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        converter = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        try:
            assert parent.communicate(timeout=60)[0] == b""  # each child holds the pipe open
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                converter.kill()


def with_parts(**parts):
    return lambda config, spec: gtrxl.build_network(config, spec, **parts)


def test_zeros_are_blank_for_a_core_that_starts_from_ones(tmp_path):
    class Ones(GRU):
        @nn.nowrap
        def initial_memory(self, batch_size):
            return jnp.ones((batch_size, 1, 8))

    env = Sampled(VECTOR, Box(-9, 9, (1,)))
    agent = untrained({}, env, with_parts(core=Ones(8)))
    assert_acts_alike(agent, env, gtrxl.export(agent, tmp_path / "policy.onnx"))


def test_bfloat16_is_exported_in_float32(tmp_path):
    env, settings = Sampled(VECTOR, Box(-9, 9, (1,))), {"core.kind": "none"}
    agent = untrained(settings | {"core.dtype": "bfloat16"}, env)
    with pytest.warns(UserWarning, match="computes in float32"):
        path = gtrxl.export(agent, tmp_path / "policy.onnx")
    assert_acts_alike(untrained(settings, env), env, path)


def test_what_cannot_be_exported_is_named(tmp_path, monkeypatch):
    class OnHost(nn.Module):
        def __call__(self, inputs, valid=None, train=False):
            x = inputs["obs"].values[:, :, 0]
            return jax.pure_callback(np.sin, jax.typeof(x), x, vmap_method="expand_dims")

    def refused(match, agent, out="policy.onnx"):
        with pytest.raises(UsageError, match=match):
            gtrxl.export(agent, tmp_path / out)
        assert not list(tmp_path.iterdir())

    env, settings = Sampled(VECTOR, Discrete(2)), {"core.kind": "none"}
    agent = untrained(settings, env)
    refused("pure_callback", untrained(settings, env, with_parts(encoder=OnHost())))
    clash = Sampled(Dict(a=Dict(b=VECTOR), a_b=VECTOR), Discrete(2))
    refused("obs_a_b", untrained(settings, clash))
    refused(r"must end in \.onnx", agent, "config.json")
    other = export.NamedStep(untrained(settings | {"encoder.activation": "tanh"}, env))
    wrong = export.to_onnx(other, other.inputs, {})
    monkeypatch.setattr(export, "to_onnx", lambda *_: wrong)
    refused("differs between onnxruntime and JAX", agent)
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    refused("pip install jax2onnx", agent)


def test_the_command(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/v1", tmp_path / "run")
    command, before = ["--no-compile-cache", "export", str(folder)], set(tmp_path.rglob("*"))
    for flags, message in [
        (["--out", str(folder / "config.json/policy.onnx")], "not a folder"),
        (["--checkpoint", "77"], "77"),
    ]:
        assert main(command + flags) == 2
        assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before
    assert main(command) == 0
    assert capsys.readouterr().out == f"{folder / 'policy.onnx'}\n"
    agent = gtrxl.load(folder).agent
    env = Sampled(agent.spec.observation_space, agent.spec.action_space)
    env.reset(seed=0)
    assert_acts_alike(agent, env, folder / "policy.onnx")
