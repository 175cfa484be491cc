"""A user's gate and positions, and how long positions stay exact."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtrxl import GTrXL
from gtrxl.nn import Gate, Position
from gtrxl.nn.positions import AnchoredLag
from gtrxl.testing import check_core
from tests.helpers import Ragged, assert_close, randomized, untrained
from tests.nn.running import draw

SMALL = (4, 1, 2, 3)


class ReZero(nn.Module):
    @nn.compact
    def __call__(self, x, y):
        return x + self.param("alpha", nn.initializers.zeros, ()) * y


class Mix(Gate):
    bias: float = 1.0

    @nn.compact
    def __call__(self, x, y):
        z = self.openness(nn.sigmoid(-self.offset(self.bias, x)))
        return (1 - z) * x + z * y


class Learned(Position):
    """Learns both a rate of turning and a bias for each lag."""

    @nn.compact
    def turn(self, x, places):
        angles = (self.param("rate", nn.initializers.ones, ()) * places)[None, None]
        (a, b), sin, cos = jnp.unstack(x, axis=-1), jnp.sin(angles), jnp.cos(angles)
        return jnp.stack([a * cos - b * sin, a * sin + b * cos], -1)

    @nn.compact
    def bias(self, lags, num_heads):
        return self.param("table", nn.initializers.zeros, (num_heads, len(lags)))[:, lags]


class TwoBack(Position):
    def bias(self, lags, num_heads):
        return np.tile(np.where(lags == 2, 50.0, 0.0), (num_heads, 1))


class Sigmoid(nn.Module):
    @nn.compact
    def __call__(self, scores, mask):
        return mask * nn.sigmoid(scores + self.param("shift", nn.initializers.zeros, ()))


def test_own_parts_keep_the_laws():
    check_core(GTrXL(*SMALL, gate=ReZero, position=Learned, attention=Sigmoid, remat=True))


def test_a_config_names_a_weighing():
    agent = untrained({"core.attention": Sigmoid}, Ragged())
    assert "core/layers_0/attention/weighing " in agent.summary()


def test_each_layer_has_its_own_parts_and_they_learn():
    core = GTrXL(4, 2, 2, 3, gate=ReZero, position=Learned)
    variables, x, memory, _ = draw(core, steps=3)
    gradients = jax.jit(jax.grad(lambda v: core.apply(v, x, memory)[0].sum()))(variables)
    for layer in gradients["params"].values():
        position = layer["attention"]["position"]
        assert all(np.any(position[name]) for name in ("rate", "table"))
    assert all(np.any(gradients["params"][f"layers_{i}"]["gate1"]["alpha"]) for i in range(2))


def test_traces_show_what_own_parts_do():
    core = GTrXL(*SMALL, gate=Mix, gate_bias=np.log(3), position=TwoBack)
    _, x, memory, _ = draw(core, steps=3)

    @jax.jit
    def traces(key):
        variables = core.init(key, x, memory)
        cache = core.apply(variables, memory, method="prefill")
        whole = core.apply(variables, x, memory, mutable="intermediates")
        return whole[1], core.apply(variables, x[:, 0], cache, method="step", mutable=True)[1]

    for sown in jax.device_get(traces(jax.random.key(0))):
        layer = sown["intermediates"]["layers_0"]
        np.testing.assert_allclose(layer["attention"]["weights"][0][0, ..., 2], 1)
        for gate in ("gate1", "gate2"):
            np.testing.assert_allclose(layer[gate]["openness"][0], 0.25, 1e-6)


@pytest.mark.parametrize("position", ["rotary", "alibi"])
def test_a_millionth_step_is_as_exact_as_the_tenth(position):
    core = GTrXL(2, 1, 1, 3, gate="residual", position=position)
    x = np.random.default_rng(0).normal(size=(1, 10, 2)).astype(np.float32)
    variables = randomized(core, x, core.initial_memory(1), scale=1)

    @jax.jit
    def last_output(steps):
        def step(t, state):
            return core.apply(variables, jnp.asarray(x)[:, t % 10], state[1], method="step")[:2]

        cache = core.apply(variables, core.initial_memory(1), method="prefill")
        return jax.lax.fori_loop(0, steps, step, (x[:, 0], cache))[0]

    assert_close(last_output(1_000_000), last_output(10), 1e-6)


class Absolute(Position):
    def turn(self, x, places):
        return x + places[None, None, :, None]


class OneForAllHeads(Position):
    def bias(self, lags, num_heads):
        return -lags


class Misspelt(Position):
    def rotate(self, x, places):
        return -x


def weighing(function):
    class Odd(nn.Module):
        @nn.compact
        def __call__(self, scores, mask):
            return function(scores, mask, self.param("p", nn.initializers.zeros, ()))

    return {"attention": Odd}


class Joins(nn.Module):
    def __call__(self, x, y):
        return jnp.concatenate([x, y], -1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gate": ReZero()}, "gate is an instance of ReZero"),
        ({"gate": lambda x, y: x + y}, "must make a module when called with no arguments"),
        ({"gate": partial(nn.Dense, 4)}, r"gate Dense cannot be called with \(x, y\)"),
        ({"gate": Joins}, r"gate Joins returned \(2, 3, 8\)"),
        ({"gate": ReZero, "gate_bias": 1.0}, "gate ReZero takes no `bias`"),
        ({"position": ReZero}, "expected a gtrxl.nn.Position"),
        ({"position": Misspelt}, "Misspelt has none of the methods"),
        ({"position": Absolute}, "Absolute turns .* not on their lag alone"),
        ({"position": OneForAllHeads}, r"OneForAllHeads returned \(4,\) for bias"),
        ({"attention": "sparse"}, "attention is 'sparse', expected one of softmax, sink"),
        ({"attention": partial(nn.Dense, 4)}, r"Dense cannot be called with \(scores, mask\)"),
        (weighing(lambda x, mask, p: x[:, :1]), r"attention Odd returned \(2, 1, 3, 27\)"),
        (weighing(lambda x, mask, p: nn.softmax(x)), "Odd gives weight to a masked slot"),
        (weighing(lambda x, mask, p: mask + p * x), "Odd gives weight to a masked slot"),
        (weighing(lambda x, mask, p: mask * jnp.log(x)), "Odd gives weights that are not finite"),
        (weighing(lambda x, mask, p: mask * nn.softmax(x)), "Odd depends on .* masked slots"),
        (weighing(lambda x, mask, p: mask * x / x.shape[-1]), "Odd depends on .* masked slots"),
        (weighing(lambda x, mask, p: mask * (mask * x).cumsum(-1)), "Odd depends on the order"),
        (weighing(lambda x, mask, p: mask * nn.softmax(x, 2)), "Odd depends on .* other queries"),
        ({"position": "rotary", "head_dim": 3}, "even head_dim"),
        ({"position": "anchored", "head_dim": 3}, "even head_dim"),
    ],
)
def test_a_part_that_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(ValueError, match=message):
        draw(GTrXL(*SMALL, **settings), steps=3)


def test_far_lags_share_one_learned_bias_so_the_weights_fit_any_memory():
    position, lags = AnchoredLag(), np.arange(1000)
    short = position.init(jax.random.key(0), lags[:4], 2, method="bias")["params"]
    table = np.arange(short["by_lag"].size, dtype=np.float32)
    bias = position.apply({"params": {"by_lag": table}}, lags, 2, method="bias")
    assert_close(bias[1, np.array([0, 64, 255, 999])], 6.0 * (256 + np.array([0, 64, 255, 255])))
