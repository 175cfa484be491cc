"""The module against a NumPy double loop, written from the equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtrxl import GTrXL
from gtrxl.nn import LRU
from gtrxl.nn.attention import window_mask
from gtrxl.nn.kernels import attention as fast
from tests.helpers import assert_close
from tests.nn.running import draw, step_by_step

B, T, M, D, H, K = 2, 6, 3, 6, 4, 4


def s(x):
    return 1 / (1 + np.exp(-x))


def relu(x):
    return np.maximum(x, 0)


def norm(p, x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-6) * p["scale"] + p["bias"]


def dense(p, x):
    return x @ p["kernel"] + p.get("bias", 0)


def gate(kind, p, x, y):
    match kind:
        case "residual":
            return x + y
        case "input":
            return s(dense(p["W"], x)) * x + y
        case "output":
            return x + s(dense(p["W"], x) - p["b"]) * y
        case "highway":
            return s(dense(p["W"], x) + p["b"]) * x + (1 - s(dense(p["W"], x) + p["b"])) * y
        case "sigtanh":
            return x + s(dense(p["W"], y) - p["b"]) * np.tanh(dense(p["U"], y))
    r = s(dense(p["Wr"], y) + dense(p["Ur"], x))
    z = s(dense(p["Wz"], y) + dense(p["Uz"], x) - p["b"])
    return (1 - z) * x + z * np.tanh(dense(p["Wg"], y) + dense(p["Ug"], r * x))


def phi(lag):
    angles = [lag / 10000 ** (2 * i / D) for i in range(D // 2)]
    return np.concatenate([np.sin(angles), np.cos(angles)])


def rotated(x, angle):
    z = (x[: K // 2] + 1j * x[K // 2 :]) * np.exp(1j * angle / 10000 ** (np.arange(0, K, 2) / K))
    return np.concatenate([z.real, z.imag])


def psi(place):
    angles = place * np.geomspace(2, 1 / 64, K // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)])


def attend(model, p, seen):
    """The output for the last of `seen`, and its weights by head and lag."""
    heads, weights = [], np.zeros((H, M + 1))
    for h in range(H):
        own = slice(h * K, (h + 1) * K)
        g = h // (H // (model.num_kv_heads or H))
        shared = slice(g * K, (g + 1) * K)
        q, scores = seen[-1] @ p["Wq"][:, own], []
        for lag, e in enumerate(reversed(seen)):
            k = e @ p["Wk"][:, shared]
            if model.position == "relative":
                w_r, u, v = (p["position"][name] for name in ("Wr", "u", "v"))
                scores.append((q + u[h]) @ k + (q + v[h]) @ (phi(lag) @ w_r[:, own]))
            elif model.position == "anchored":
                i, w = len(seen) - 1, p["position"]["W"][:, own]
                scores.append(q @ k + 7.5 * psi(i) @ w @ psi(i - lag))
            else:
                scores.append((rotated(q, lag) if model.position == "rotary" else q) @ k)
        slope = [1 / 4, 1 / 16, 1 / 64, 1 / 256][h] if model.position == "alibi" else 0
        scores = model.attention_scale * np.array(scores) / np.sqrt(K)
        w = np.exp(scores - slope * np.arange(len(seen)))
        if model.position == "anchored":
            w /= np.arange(1, len(seen) + 1) ** [1.5, 1, 0.5, 0][h]
        weights[h, : len(w)] = w = w / w.sum()
        heads.append(w @ np.stack(seen[::-1]) @ p["Wv"][:, shared])
    return np.concatenate(heads) @ p["Wo"], weights


def reference(model, params, x, memory, starts):
    out, weights = np.zeros(x.shape), np.zeros((model.num_layers, B, H, T, M + 1))
    for b in range(B):
        past = [list(states[M - memory.length[b] :]) for states in memory.states[b]]
        for t in range(T):
            e = x[b, t].astype(float)
            for i in range(model.num_layers):
                p = params[f"layers_{i}"]
                g1, g2 = p.get("gate1"), p.get("gate2")
                past[i] = [e] if starts[b, t] else [*past[i][-M:], e]
                if model.norm_position == "pre":
                    seen = [norm(p["norm1"], v) for v in past[i]]
                    a, w = attend(model, p["attention"], seen)
                    y = gate(model.gate, g1, e, relu(a))
                    f = dense(p["mlp2"], relu(dense(p["mlp1"], norm(p["norm2"], y))))
                    e = gate(model.gate, g2, y, relu(f))
                else:
                    a, w = attend(model, p["attention"], past[i])
                    y = norm(p["norm1"], gate(model.gate, g1, e, a))
                    f = dense(p["mlp2"], relu(dense(p["mlp1"], y)))
                    e = norm(p["norm2"], gate(model.gate, g2, y, f))
                weights[i, b, :, t] = w
            out[b, t] = e
    return out, weights


def check(model):
    variables, x, memory, starts = draw(model, T)

    @jax.jit
    def run(variables):
        (y, _), sown = model.apply(variables, x, memory, starts, mutable="intermediates")
        stepped = step_by_step(model, variables, x, memory, starts)[0]
        layers = sown["intermediates"].values()
        return y, stepped, jnp.stack([layer["attention"]["weights"][0] for layer in layers])

    y, stepped, weights = run(variables)
    expected, expected_weights = reference(model, variables["params"], x, memory, starts)
    assert_close((y, stepped, weights), (expected, expected, expected_weights), 2e-5)
    np.testing.assert_array_equal(weights == 0, expected_weights == 0)


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        (T, {"num_layers": 2}),
        (2, {"gate": "residual", "norm_position": "post", "num_layers": 2, "mlp_dim": 5}),
        (5, {"gate": "input", "position": "none", "remat": True}),
        (2, {"gate": "output", "position": "rotary", "attention_scale": 2.5, "num_kv_heads": 1}),
        (2, {"gate": "output", "position": "anchored", "attention_scale": 0.3}),
        (4, {"gate": "residual", "num_kv_heads": 2}),
        (4, {"gate": "highway", "position": "alibi", "attention_scale": 2.5}),
        (T, {"gate": "sigtanh", "attention_scale": 2.5, "implementation": "plain"}),
        (
            T,
            {
                "position": "rotary",
                "norm_position": "post",
                "implementation": "plain",
                "num_kv_heads": 2,
            },
        ),
    ],
    ids=str,
)
def test_every_gate_position_and_norm_position(block, settings, monkeypatch):
    monkeypatch.setattr(fast, "BLOCK", block)
    check(GTrXL(D, 1, H, M, head_dim=K).clone(**settings))


def test_lru_against_a_loop_in_complex_numbers():
    core = LRU(D, 1)
    variables, x, memory, starts = draw(core, T)
    p, expected = variables["params"]["layers_0"], np.zeros_like(x)
    decay = np.exp(-np.exp(p["nu_log"]) + 1j * np.exp(p["theta_log"]))
    into = p["B"]["kernel"][:, :D] + 1j * p["B"]["kernel"][:, D:]
    out_of = p["C"]["kernel"][:D] - 1j * p["C"]["kernel"][D:]
    for b in range(B):
        h = memory[b, 0, 0] + 1j * memory[b, 0, 1]
        for t in range(T):
            u = norm(p["norm"], x[b, t])
            h = decay * h * ~starts[b, t] + np.exp(p["gamma_log"]) * (u @ into)
            y = (h @ out_of).real + p["D"] * u
            y = dense(p["glu"], y * s(2 * np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))
            expected[b, t] = x[b, t] + y[:D] * s(y[D:])
    y, after = jax.jit(core.apply)(variables, x, memory, starts)
    assert_close((y, after[-1, 0]), (expected, np.stack([h.real, h.imag])), 2e-5)


def test_lru_starts_in_its_ring_with_a_state_of_unit_scale():
    core = LRU(64, 1)
    variables = jax.jit(core.init)(jax.random.key(0), np.ones((1, 1, 64)), core.initial_memory(1))
    p = variables["params"]["layers_0"]
    radius = np.exp(-np.exp(p["nu_log"]))
    assert 0.9 <= radius.min() < 0.91 < 0.99 < radius.max() <= 0.999
    assert_close(np.exp(p["gamma_log"]), np.sqrt(1 - radius**2))


def test_window_mask_written_out():
    reach = np.array([[1, 2, 0, 1]])  # one step in memory; an episode starts at the third step
    expected = [[0, 1, 1, 0, 0, 0], [0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 1, 0], [0, 0, 0, 0, 1, 1]]
    np.testing.assert_array_equal(window_mask(np.arange(2, 6), np.arange(6), reach)[0], expected)


@pytest.mark.parametrize(
    ("kind", "bias", "start"), [("gru", None, 2), ("output", None, 1), ("gru", 0, 0)]
)
def test_where_the_gate_bias_starts(kind, bias, start):
    model = GTrXL(4, 1, 1, 1, gate=kind, gate_bias=bias)

    def first_bias(key):
        variables = model.init(key, jnp.ones((1, 1, 4)), model.initial_memory(1))
        return variables["params"]["layers_0"]["gate1"]["b"]

    np.testing.assert_array_equal(jax.jit(first_bias)(jax.random.key(0)), [start] * 4)
