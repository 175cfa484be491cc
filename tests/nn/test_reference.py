"""The module against a NumPy double loop, written from the equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gtrxl import GTrXL
from gtrxl.nn import LRU, LSTM, Conv, Delta, MinGRU, Stack, delta, recall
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


def rms_norm(p, x):
    return x / np.sqrt((x**2).mean() + 1e-6) * p["scale"]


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
        q = rms_norm(p["q_norm"], q) if model.qk_norm else q
        for lag, e in enumerate(reversed(seen)):
            k = e @ p["Wk"][:, shared]
            k = rms_norm(p["k_norm"], k) if model.qk_norm else k
            if model.position == "relative":
                w_r, u, v = (p["position"][name] for name in ("Wr", "u", "v"))
                scores.append((q + u[h]) @ k + (q + v[h]) @ (phi(lag) @ w_r[:, own]))
            elif model.position.startswith("anchored"):
                i, w = len(seen) - 1, p["position"]["W"][:, own]
                scores.append(q @ k + 7.5 * psi(i) @ w @ psi(i - lag))
            else:
                scores.append((rotated(q, lag) if model.position == "rotary" else q) @ k)
        slope = [1 / 4, 1 / 16, 1 / 64, 1 / 256][h] if model.position == "alibi" else 0
        scores = model.attention_scale * np.array(scores) / np.sqrt(K)
        w = np.exp(scores - slope * np.arange(len(seen)))
        if model.position.startswith("anchored"):
            w /= np.arange(1, len(seen) + 1) ** [1.5, 1, 0.5, 0][h]
        if model.position == "anchored_lag":
            w *= np.exp(6 * p["position"]["by_lag"][256 * h :][: len(seen)])
        sink = np.exp(p["weighing"]["sink"][h]) if model.attention == "sink" else 0
        weights[h, : len(w)] = w = w / (w.sum() + sink)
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
        (4, {"gate": "output", "position": "anchored_lag"}),
        (4, {"gate": "residual", "num_kv_heads": 2, "attention": "sink", "qk_norm": True}),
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


def mlp(p, x):
    return x + dense(p["mlp2"], relu(dense(p["mlp1"], norm(p["norm"], x))))


def test_mingru_against_a_loop():
    core = MinGRU(D, 1)
    variables, x, memory, starts = draw(core, T)
    p, expected = variables["params"]["layers_0"], np.zeros_like(x)
    for b in range(B):
        h = memory[b, 0]
        for t in range(T):
            u = norm(p["norm"], x[b, t])
            z = s(dense(p["z"], u))
            h = (1 - z) * h * ~starts[b, t] + z * dense(p["g"], u)
            expected[b, t] = mlp(p["mlp"], x[b, t] + dense(p["out"], h))
    y, after = jax.jit(core.apply)(variables, x, memory, starts)
    assert_close((y, after[-1, 0]), (expected, h), 2e-5)


def test_conv_against_a_loop():
    core = Conv(D, 1, kernel_size=3)
    variables, x, memory, starts = draw(core, T)
    p, expected = variables["params"]["layers_0"], np.zeros_like(x)
    for b in range(B):
        past = list(memory.states[b, 0, 2 - memory.length[b] :])
        for t in range(T):
            past = [x[b, t]] if starts[b, t] else [*past[-2:], x[b, t]]
            by_lag = zip(reversed(past), np.split(p["conv"]["kernel"], 3), strict=False)
            hidden = sum(norm(p["norm"], e) @ w for e, w in by_lag) + p["conv"]["bias"]
            expected[b, t] = x[b, t] + dense(p["out"], relu(hidden))
    assert_close(jax.jit(core.apply)(variables, x, memory, starts)[0], expected, 2e-5)


def test_delta_against_a_loop(monkeypatch):
    monkeypatch.setattr(delta, "CHUNK", 4)
    core = Delta(D, 1, H, K)
    variables, x, memory, starts = draw(core, T)
    p, expected = variables["params"]["layers_0"], np.zeros_like(x)
    for row in range(B):
        matrices, previous = memory[0][0].s[row].copy(), memory[0][1][row]
        for t in range(T):
            if starts[row, t]:
                matrices, previous = 0 * matrices, 0 * previous
            u, y = norm(p["norm"], x[row, t]), []
            qs, ks, vs = dense(p["qkv"], np.r_[u, previous]).reshape(3, H, K)
            for h, (a, b) in enumerate(
                zip(s(dense(p["a"], u)), 2 * s(dense(p["b"], u)), strict=True)
            ):
                q, k = qs[h] / np.linalg.norm(qs[h]), ks[h] / np.linalg.norm(ks[h])
                kept = a * matrices[h] @ (np.eye(K) - b * np.outer(k, k))
                matrices[h] = kept + b * np.outer(vs[h], k)
                y.append(matrices[h] @ q)
            expected[row, t], previous = mlp(p["mlp"], x[row, t] + dense(p["out"], np.ravel(y))), u
    y, after = jax.jit(core.apply)(variables, x, memory, starts)
    assert_close((y, after[0][0].s[-1]), (expected, matrices), 5e-5)


def test_reflections_through_a_whole_chunk_stay_exact():
    """With b at 2 and one key, each step flips the sign."""
    k, zeros = np.ones((1, 16, 1, 1), np.float32), np.zeros((1, 16, 1), np.float32)
    _, y = jax.jit(delta.delta_rule)(k[:, :1], k, k, 0 * k, zeros, zeros + 2, zeros[..., 0] > 0)
    assert_close(y.ravel(), (-1.0) ** np.arange(1, 17), 1e-6)


def test_deltas_records_are_vectors_and_give_back_a_matrix_of_any_age():
    core = Delta(D, 1, 1, 16)
    variables, x, memory, starts = draw(core, 40)
    memory, starts = core.initial_memory(B), starts & False

    @jax.jit
    def both(variables):
        records = step_by_step(core, variables, x, memory, starts)[1]
        latest = jax.tree.map(lambda a: a[:, -16:], records)
        return (
            latest,
            recall(core, latest, jnp.ones((B, 16), bool)),
            core.apply(variables, x, memory),
        )

    variables["params"]["layers_0"]["a"]["bias"] += 9  # so that nothing is forgotten
    latest, recalled, (_, after) = both(variables)
    assert sum(a[0, 0].size for a in jax.tree.leaves(latest)) == 3 * 16 + 2 + D
    assert_close(recalled[0][0].s, after[0][0].s)


def test_a_stack_is_its_cores_in_turn():
    first, second = Conv(D, 1, 2), MinGRU(D, 1)
    variables, x, memory, starts = draw(stack := Stack([first, second]), T)
    memory = (first.initial_memory(B), memory[1])

    @jax.jit
    def both(params):
        middle, one = first.apply({"params": params["cores_0"]}, x, memory[0], starts)
        y, two = second.apply({"params": params["cores_1"]}, middle, memory[1], starts)
        return stack.apply({"params": params}, x, memory, starts), (y, (one, two))

    assert_close(*both(variables["params"]), 1e-6)


@pytest.mark.parametrize(("settings", "start"), [({}, 1), ({"forget_bias": 3.0}, 3)])
def test_where_the_forget_bias_starts(settings, start):
    core = LSTM(2, 1, **settings)
    variables = jax.jit(core.init)(jax.random.key(0), jnp.ones((1, 2, 2)), core.initial_memory(1))
    biases = [variables["params"]["layers_0"][f"h{gate}"]["bias"].tolist() for gate in "ifgo"]
    assert biases == [[0, 0], [start, start], [0, 0], [0, 0]]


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
