"""The kernels equal the definition, as it stands and after an edit."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtrxl import GTrXL, backend
from gtrxl.nn import CNN, PolicyHead, Position
from gtrxl.nn.attention import Attention
from gtrxl.nn.kernels import attention as fast_attention
from gtrxl.nn.kernels import layers
from gtrxl.nn.weighing import Softmax
from tests.helpers import assert_close, randomized
from tests.nn.running import draw, step_by_step

SMALL = (4, 1, 2, 3)


def outputs_and_gradients(f, *arguments):
    def loss(arguments):
        y = f(*arguments)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(y)), y

    return jax.jit(jax.grad(loss, has_aux=True))(arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "gate": "sigtanh",
            "position": "rotary",
            "norm_position": "post",
            "remat": True,
            "num_kv_heads": 1,
        },
    ],
    ids=["default", "other"],
)
def test_gtrxl_whole_in_blocks_and_through_the_cache(settings, monkeypatch):
    fast = GTrXL(*SMALL, **settings)
    plain = fast.clone(implementation="plain", remat=False)
    variables, x, memory, starts = draw(fast, steps=7)

    def run(f):
        return outputs_and_gradients(lambda v, x: f(v, x, memory, starts)[0], variables, x)

    expected = run(plain.apply)
    assert_close(run(lambda *arguments: step_by_step(fast, *arguments)), expected, 2e-5)
    monkeypatch.setattr(fast_attention, "BLOCK", 4)
    assert_close(run(fast.apply), expected, 2e-5)


@pytest.mark.parametrize(
    ("block", "settings"),
    [(12, {}), (5, {"position": "alibi", "remat": True}), (5, {"position": "rotary"})],
    ids=str,
)
def test_skipping_empty_memory_changes_nothing(block, settings, monkeypatch):
    """The lengths lie on each side of the memories that are tried: 2, 6 and 16 slots."""
    monkeypatch.setattr(fast_attention, "LEAST_SLOTS", 2)
    monkeypatch.setattr(fast_attention, "BLOCK", block)
    fast = GTrXL(4, 1, 2, 16, gate="residual", **settings)
    variables, x, memory, starts = draw(fast, steps=12)
    assert "cond[" in str(jax.make_jaxpr(fast.apply)(variables, x, memory))

    def compiled(core):
        return jax.jit(
            lambda memory, starts: outputs_and_gradients(
                lambda v, x: core.apply(v, x, memory, starts)[0], variables, x
            )
        )

    got, expected = compiled(fast), compiled(fast.clone(implementation="plain"))
    often = np.broadcast_to(np.arange(12) % 4 == 2, starts.shape)
    for length in (0, 2, 3, 6, 7, 16):
        held = memory.replace(length=np.array([length, 1], np.int32))
        for flags in (starts, often):
            assert_close(got(held, flags), expected(held, flags), 2e-5)


def test_a_step_that_skips_empty_memory_changes_nothing(monkeypatch):
    """Episodes grow past each of the memories that are tried, and around the ring."""
    monkeypatch.setattr(fast_attention, "LEAST_SLOTS", 2)
    fast = GTrXL(4, 1, 2, 16, gate="residual")
    variables, x, memory, _ = draw(fast, steps=40)
    arguments = variables, x, memory, np.broadcast_to(np.isin(np.arange(40), (0, 14)), (2, 40))
    plain = fast.clone(implementation="plain")
    got, expected = jax.jit(
        lambda: (step_by_step(fast, *arguments)[0], plain.apply(*arguments)[0])
    )()
    assert_close(got, expected, 2e-5)


def lag_and_content(self, q, k, i, j, *rest, score=Attention.score):
    """The score with one more term."""
    slope = jnp.cos(i[:, None] - j[None, :])[None, None]
    return score(self, q, k, i, j, *rest) + slope * q[..., :1].swapaxes(1, 2)


def test_a_term_added_to_the_definition_counts_on_every_path(monkeypatch):
    auto = GTrXL(*SMALL, gate="residual")
    plain = auto.clone(implementation="plain")
    arguments = draw(auto, steps=7)
    before = jax.jit(lambda: plain.apply(*arguments)[0])()
    monkeypatch.setattr(Attention, "score", lag_and_content)
    monkeypatch.setattr(fast_attention, "BLOCK", 4)

    def paths(core):
        return [core.apply(*arguments)[0], step_by_step(core, *arguments)[0]]

    expected, *others = jax.jit(lambda: paths(plain) + paths(auto))()
    assert np.abs(expected - before).max() > 0.01
    assert_close(others, [expected] * 3, 2e-5)


def test_the_relative_shift_gives_way_to_other_lags():
    rng, j = np.random.default_rng(0), np.arange(6)
    q, r = (rng.normal(size=shape).astype("f") for shape in [(1, 3, 2, 2), (2, 2, 4)])
    halved = (j[3:, None] - j).clip(0, 3) // 2
    module = fast_attention.FastAttention(4, 2, 2, 2, 3, Position, Softmax, False, 1.0, jnp.float32)
    got, _ = module.init_with_output(jax.random.key(0), q, r, halved, method="dot_at_lags")
    assert_close(got, np.einsum("bqhk,hkqw->bhqw", q, r[..., halved]))


class LearnedBias(Position):
    @nn.compact
    def bias(self, lags, num_heads):
        return self.param("table", nn.initializers.zeros, (num_heads, len(lags)))


@pytest.mark.parametrize(
    ("position", "groups", "edited", "fuses"),
    [
        ("rotary", 1, False, True),
        ("alibi", 2, False, True),
        ("none", 4, True, False),
        ("relative", 2, False, False),
        (LearnedBias, 4, False, False),
    ],
)
def test_an_accelerator_fuses_only_what_equals_plain(position, groups, edited, fuses, monkeypatch):
    auto = GTrXL(
        8, 1, 4, 3, gate="residual", position=position, attention_scale=2, num_kv_heads=groups
    )
    variables, x, memory, starts = draw(auto, steps=7)
    if edited:
        monkeypatch.setattr(Attention, "score", lag_and_content)

    def run(core):
        return outputs_and_gradients(lambda v, x: core.apply(v, x, memory, starts)[0], variables, x)

    expected = run(auto.clone(implementation="plain"))
    queries, real = [], jax.nn.dot_product_attention
    monkeypatch.setattr(backend, "on_accelerator", lambda: True)
    monkeypatch.setattr(fast_attention, "BLOCK", 4)
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda q, *rest, **options: queries.append(q.shape[1]) or real(q, *rest, **options),
    )
    assert_close(run(auto), expected, 2e-5)
    assert (4 in queries) == fuses


@pytest.mark.parametrize("name", ["Dense", "Conv"])
def test_layers_equal_those_of_flax(name):
    arguments = (3,) if name == "Dense" else (3, (3, 3), 2)
    ours, theirs = (getattr(module, name)(*arguments) for module in (layers, nn))
    x = np.random.default_rng(0).normal(size=(2, 5, 6, 2)).astype(np.float32)
    variables = randomized(theirs, x)
    got, expected = (outputs_and_gradients(m.apply, variables, x) for m in (ours, theirs))
    assert_close(got, expected, 2e-5)


@pytest.mark.parametrize("module", [CNN(((3, 3, 2),)), PolicyHead((2, 3), 2)], ids=["CNN", "head"])
def test_encoders_and_heads_take_forward_mode_and_64_bits(module):
    x = np.ones((2, 5, 6, 2))
    with jax.enable_x64():
        variables = jax.eval_shape(module.init, jax.random.key(0), x)
        gradients, _ = jax.eval_shape(
            lambda v: outputs_and_gradients(module.apply, v, x), variables
        )
        y, dy = jax.eval_shape(
            lambda v: jax.jvp(lambda v: module.apply(v, x), (v,), (v,)), variables
        )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(gradients[0])} == {"float32"}
    assert jax.tree.map(jnp.shape, y) == jax.tree.map(jnp.shape, dy)


def test_forward_mode_through_plain_equals_reverse_mode_through_auto():
    fast = GTrXL(*SMALL, gate="output")
    variables, x, memory, starts = draw(fast, steps=3)

    def jacobian(mode, core):
        return jax.jit(mode(lambda x: core.apply(variables, x, memory, starts)[0]))(x)

    plain = fast.clone(implementation="plain")
    assert_close(jacobian(jax.jacfwd, plain), jacobian(jax.jacrev, fast), 2e-5)
