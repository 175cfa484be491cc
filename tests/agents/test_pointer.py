"""The pointer against its equation, and the encoder that shares its weights."""

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from scipy.signal import correlate2d

from gtrxl.agents import pointer
from gtrxl.data import Window
from gtrxl.envs import Spec
from gtrxl.nn import Categorical
from gtrxl.nn.distributions import Combined
from tests.helpers import Sampled, assert_close, randomized, untrained


def test_the_pointer_is_the_mean_score_of_what_followed_each_option(monkeypatch):
    monkeypatch.setattr(pointer, "CHUNK", 4)
    rng, spec = (
        np.random.default_rng(0),
        Spec.of(Sampled(Discrete(2), Discrete(3, start=5)), {}, None),
    )
    core, y = pointer.Pointer(spec, (1, 3), key_dim=2), np.float32(rng.normal(size=(1, 11, 4)))
    last, starts = rng.integers(3, size=(1, 11)), np.isin(np.arange(11), [0, 7])[None]
    policy = Categorical(np.zeros((1, 11, 1, 3), np.float32), np.ones((1, 11, 1, 3), bool))
    arguments = (policy, y, Window(last + 5, ~starts)), core.initial_memory(1), starts
    variables = randomized(core, *arguments)
    q, k = (y[0] @ p["kernel"] + p["bias"] for p in map(variables["params"].get, ("query", "key")))
    expected = np.zeros((11, 3))
    for t, a in np.ndindex(11, 3):
        followed = [j for j in range(8 if t >= 7 else 1, t + 1) if last[0, j] == a]
        n = len(followed)
        expected[t, a] = sum(q[t, :2] @ k[j] for j in followed) / max(n, 1)
        expected[t, a] += q[t, 2:] @ [1 / (1 + n), np.log1p(n), t in followed]
    assert_close(jax.jit(core.apply)(variables, *arguments)[0].logits[0, :, 0], expected, 1e-5)


def test_it_points_at_combinations_and_further_back_than_any_window():
    settings = {"core.kind": "none", "actor_critic": {"pointer": True, "max_combinations": 6}}
    agent = untrained(settings, Sampled(Discrete(2), MultiDiscrete([2, 3])))

    def last_logits(obs):
        def act(state, x):
            out, state = agent.step(x, state)
            return state, out.policy.discrete.logits

        return jax.lax.scan(act, agent.initial_state(), obs)[1][-1]

    plain, marked = jax.jit(jax.vmap(last_logits))(np.int32([[0] * 60, [0, 1] + [0] * 58]))
    assert plain.shape == (1, 6)
    assert abs(plain - marked).max() > 1e-4


@pytest.mark.parametrize("space", [MultiDiscrete([4] * 5), Box(0, 4, (5, 3))], ids=str)
def test_a_set_has_no_order_and_shows_what_changed(space):
    settings = {"core.kind": "none", "encoder.kind": "set", "inputs.frame_stack": 2}
    settings |= {"inputs.normalize_obs": True, "actor_critic.max_skip_weights": 999}
    agent = untrained(settings, Sampled(Dict(set=space, other=Discrete(2)), Discrete(3)))

    def frames(*entries):
        rows = np.transpose(np.broadcast_to(entries, (*space.shape[1:], 5)))
        return rows.astype(space.dtype)

    first = np.stack([frames(0, 0, 1, 2, 3), frames(3, 2, 1, 0, 0), frames(0, 0, 1, 2, 3)])
    second = np.stack([frames(0, 1, 1, 2, 3), frames(3, 2, 1, 1, 0), frames(1, 1, 0, 2, 3)])
    state = agent.initial_state(3)
    for obs in (first, second):
        out, state = agent.step({"set": obs, "other": np.zeros(3, int)}, state)
    same, reordered, changed_otherwise = out.policy.discrete.logits
    assert_close(same, reordered, 1e-5)
    assert abs(same - changed_otherwise).max() > 1e-3


def test_the_number_of_entries_changes_no_weight():
    agents = (
        untrained({"encoder.kind": "set"}, Sampled(MultiDiscrete([4] * n), Discrete(3)))
        for n in (5, 50)
    )
    assert len({agent.num_params for agent in agents}) == 1


def test_neighbours_are_a_convolution_that_stops_at_the_edge():
    rng, module = np.random.default_rng(0), pointer.Neighbours((3, 4), radius=1)
    n = np.float32(rng.integers(3, size=(1, 12)))
    sums = [np.float32(rng.normal(size=(1, 12))) * n for _ in range(pointer.SHARED)]
    variables = randomized(module, sums, n)
    facts = np.reshape([*(x / np.maximum(n, 1) for x in sums), n > 0], (-1, 3, 4))
    kernel = variables["params"]["kernel"].reshape(-1, 3, 3)
    expected = sum(correlate2d(x, k, "same") for x, k in zip(facts, kernel, strict=True))
    assert_close(module.apply(variables, sums, n).reshape(3, 4), module.GAIN * expected)


@pytest.mark.parametrize(("radius", "reached"), [(0, [0]), (1, [0, 1, 4, 5])])
def test_what_a_cell_showed_reaches_its_neighbours_alone(radius, reached):
    heads = {"pointer": True, "max_combinations": 12, "pointer_radius": radius}
    env = Sampled(Discrete(2), MultiDiscrete([3, 4]))
    core = untrained({"actor_critic": heads}, env).network.pointer
    policy = Combined(np.zeros((2, 2, 1, 12), np.float32), np.ones((2, 2, 1, 12), bool), (3, 4))
    y = np.float32([[[0], [1]], [[5], [1]]])  # two rows, which differ in what the corner showed
    last = Window(np.int32([[[0, 0], [2, 3]]] * 2), np.ones((2, 2), bool))
    arguments = (policy, y, last), core.initial_memory(2)
    first, second = core.apply(randomized(core, *arguments), *arguments)[0].logits[:, 1, 0]
    assert np.flatnonzero(abs(first - second) > 1e-5).tolist() == reached
