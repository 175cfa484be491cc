"""Laws 1 to 3 for every core: the window, replay, and inert padding."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtrxl import GTrXL
from gtrxl.nn import GRU, LRU, LSTM, Conv, Delta, Memoryless, MinGRU, Stack, delta
from gtrxl.nn.gates import Residual
from gtrxl.nn.kernels import attention as fast
from gtrxl.nn.positions import Relative
from gtrxl.nn.weighing import Sink
from gtrxl.testing import check_core
from tests.helpers import assert_close, randomized
from tests.nn.running import draw, step_by_step

M, D = 3, 4
CORES = {
    "gru": GTrXL(D, 1, 2, M),
    "trxl": GTrXL(D, 2, 2, M, gate="residual", norm_position="post"),
    "input, rotary": GTrXL(D, 1, 1, M, gate="input", position="rotary"),
    "output, alibi": GTrXL(D, 1, 2, M, gate="output", position="alibi", remat=True),
    "residual, anchored": GTrXL(D, 1, 2, M, gate="residual", position="anchored_lag"),
    "highway, plain": GTrXL(D, 1, 2, M, gate="highway", position="none", implementation="plain"),
    "sigtanh, no memory": GTrXL(D, 1, 2, 0, gate="sigtanh"),
    "LSTM": LSTM(D, 2),
    "GRU": GRU(D, 2),
    "LRU": LRU(D, 2),
    "none": Memoryless(),
    "minGRU": MinGRU(D, 2),
    "conv": Conv(D, 2, 3),
    "delta": Delta(D, 2, 1, 3),
    "stack, sink, normed": Stack(
        [Conv(D, 1, 2), GTrXL(D, 1, 2, M, gate="residual", attention="sink", qk_norm=True)]
    ),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CORES)))
def test_every_core_keeps_the_laws(seed, name, monkeypatch):
    monkeypatch.setattr(fast, "BLOCK", 8)  # the whole sequence takes blocks, and its halves do not
    monkeypatch.setattr(delta, "CHUNK", 7)
    core = CORES[name]
    variables = randomized(core, np.ones((1, 1, D), np.float32), core.initial_memory(1), seed=seed)
    monkeypatch.setattr(type(core), "init", lambda *_: variables)  # which is slow to compile
    check_core(core, embed_dim=D, seed=seed)


@pytest.mark.parametrize(("name", "reach"), [("trxl", 2 * M), ("LRU", 99)])
def test_gradients_fill_the_window_and_stop_at_memory(name, reach):
    core = CORES[name]
    variables, x, memory, starts = draw(core, steps=9)

    def outputs(x, memory):
        return jnp.sin(core.apply(variables, x, memory, starts)[0]).sum((0, 2))

    by_input, by_memory = jax.jit(jax.jacrev(outputs, (0, 1), allow_int=True))(x, memory)
    lag, episode = np.subtract.outer(range(9), range(9)), starts.cumsum(1)
    seen = (lag >= 0) & (lag <= reach) & (episode[:, :, None] == episode[:, None])
    np.testing.assert_array_equal(np.any(np.asarray(by_input), -1).swapaxes(0, 1), seen)
    assert not np.any(jax.tree.leaves(by_memory)[0])


@pytest.mark.parametrize("name", ["gru", "GRU", "LRU"])
def test_padding_may_lie_on_the_left_or_between_steps(name):
    core = CORES[name]
    variables, x, memory, starts = draw(core, steps=7)
    valid = np.array([[0, 0, 1, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0, 0]], bool)
    last = np.sort(valid)[:, ::-1]
    spread_x, spread_starts = np.full_like(x, np.nan), np.ones_like(starts)
    spread_x[valid], spread_starts[valid] = x[last], starts[last]
    apply = jax.jit(core.apply)
    expected, after = apply(variables, x, memory, starts, last)
    y, got = jax.device_get(apply(variables, spread_x, memory, spread_starts, valid))
    assert_close((y[valid], got), (np.asarray(expected)[last], after))
    assert not y[~valid].any()

    records = jax.jit(step_by_step, static_argnums=0)(core, variables, x, memory, starts)[1]
    spread = np.full_like(records, np.nan)
    spread[valid] = np.asarray(records)[last]
    assert_close(jax.jit(core.remember)(memory, spread, spread_starts, valid), after)


def test_weights_run_with_another_memory_length_under_vmap_and_in_bfloat16():
    core = CORES["gru"]
    variables, x, _, starts = draw(core, steps=M + 1)
    longer, half = core.clone(memory_length=9), core.clone(dtype=jnp.bfloat16)
    one = jax.vmap(lambda x, s: longer.apply(variables, x[None], longer.initial_memory(1), s[None]))
    expected = jax.jit(core.apply)(variables, x, core.initial_memory(2), starts)[0]
    assert_close(jax.jit(one)(x, starts)[0][:, 0], expected)
    y, memory = jax.jit(half.apply)(variables, x, half.initial_memory(2), starts)
    assert y.dtype == memory.states.dtype == jnp.float32
    assert 1e-5 < np.abs(y - expected).max() < 0.1


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("name", ["gru", "LSTM", "LRU", "delta"])
def test_types_hold_in_bfloat16_and_with_64_bits_enabled(name, x64):
    core = CORES[name].clone(dtype=jnp.float32 if x64 else jnp.bfloat16)

    def everything(x):
        memory, flags = core.initial_memory(2), jnp.ones((2, 3), bool)
        variables = core.init(jax.random.key(0), x, memory)

        def loss(variables):
            y, after = core.apply(variables, x, memory, flags, flags)
            stepped = step_by_step(core, variables, x, memory, flags)[0]
            return (y + stepped).sum(), (y, stepped, after)

        return jax.grad(loss, has_aux=True)(variables)

    with jax.enable_x64(x64):
        shapes = jax.eval_shape(everything, np.zeros((2, 3, D)))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(shapes)} <= {"float32", "int32"}


class OwnGate(Residual):
    pass


class OwnWeighing(Sink):
    pass


class OwnPosition(Relative):
    pass


def test_work_grows_linearly_with_sequence_and_memory_length_with_own_parts_too():
    def flops(steps, slots):
        model = GTrXL(8, 1, 2, slots, gate=OwnGate, position=OwnPosition, attention=OwnWeighing)
        args = jax.eval_shape(lambda: (jnp.zeros((1, steps, 8)), model.initial_memory(1)))
        grad = jax.grad(lambda v, x, m: model.apply(v, x, m)[0].sum())
        program = jax.jit(grad).lower(randomized(model, *args), *args).compile()
        return program.cost_analysis()["flops"]

    base = flops(256, 64)
    assert 5 < flops(2560, 64) / base < 10.5
    assert flops(256, 640) / base < 10


@pytest.mark.parametrize("name", ["gru", "LRU"])
@pytest.mark.parametrize(
    ("shape", "rows", "starts", "message"),
    [
        ((2, 3, 5), 2, None, "last axis of 4"),
        ((2, 3, 4), 1, None, r"memory holds .* expected \[\(2, "),
        ((2, 3, 4), 2, [1, 0], "episode_start"),
    ],
)
def test_bad_arguments_are_named(name, shape, rows, starts, message):
    core = CORES[name]
    with pytest.raises(ValueError, match=message):
        core.init(jax.random.key(0), np.ones(shape), core.initial_memory(rows), starts)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"gate": "lstm"}, "one of residual"),
        ({"position": "rope"}, "one of relative"),
        ({"implementation": "fast"}, "one of auto, plain"),
        ({"gate": "residual", "gate_bias": 1.0}, "gate 'residual' takes no `bias`"),
        ({"num_heads": 3}, "must divide"),
        ({"num_layers": 0}, "num_layers is 0"),
    ],
)
def test_bad_settings_are_named(setting, message):
    with pytest.raises(ValueError, match=message):
        GTrXL(**setting)


def test_the_module_imports_alone_and_changes_no_setting():
    code = (
        "import sys, jax; before = dict(jax.config.values); from gtrxl import GTrXL;"
        "assert all(jax.config.values[k] == v for k, v in before.items());"
        "print({'gymnasium', 'matplotlib', 'pydantic', 'gtrxl.training'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
