"""What reaches the policy, and in what form."""

import hashlib

import flax.linen as nn
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple
from minigrid.core.mission import MissionSpace

import gtrxl
from gtrxl import UsageError
from gtrxl.agents.build import build_encoder, build_normalizer
from gtrxl.data import Window
from gtrxl.envs import Spec, encode_text
from tests.helpers import Sampled, assert_close, assert_same, tiny, untrained

RIDDLE = Sampled(Dict(seen=Discrete(2), answer=Discrete(2)), Discrete(2))
SKIP = {"core.kind": "none", "inputs.counts": 2, "actor_critic.max_skip_weights": 999}


class OnlySeen(nn.Module):
    @nn.compact
    def __call__(self, inputs, valid, train):
        return nn.Embed(2, 8)(inputs["obs"].values["seen"][:, :, -1])


class Hiding(nn.Module):
    def __call__(self, inputs, valid, train):
        values, real = inputs["obs"]
        return inputs | {"obs": Window(values | {"answer": 0 * values["answer"]}, real)}


def replacing(**parts):
    return lambda config, spec: gtrxl.build_network(config, spec).clone(**parts)


def logits(agent, obs):
    return agent.step(obs, agent.initial_state(), reward=0.0)[0].policy.discrete.logits


@pytest.mark.parametrize(
    ("settings", "network", "sees"),
    [
        ({}, None, True),
        ({"encoder.kind": OnlySeen, "encoder.hidden_dims": [64]}, None, False),
        ({}, lambda config, spec: gtrxl.build_network(config, spec, encoder=OnlySeen()), False),
        ({}, replacing(encoder=OnlySeen()), False),
        ({}, replacing(normalizer=Hiding()), False),
        ({"actor_critic.shared": False}, replacing(encoder=OnlySeen()), False),
    ],
)
def test_law_10_the_actor_sees_only_what_its_encoder_reads(settings, network, sees):
    agent = untrained(SKIP | settings, RIDDLE, network)
    first, answered, seen = (
        logits(agent, {"seen": s, "answer": a}) for s, a in [(0, 0), (0, 1), (1, 0)]
    )
    assert (first != answered).any() == sees
    assert (first != seen).any()


def normalized(space, x, settings=None, usual_encoder=True):
    """Observations and rewards `x` [T], after the statistics have seen them."""
    spec = Spec.of(Sampled(space, Discrete(2)), {}, None)
    inputs = tiny({"inputs.prev_rewards": 1} | (settings or {})).inputs
    normalizer = build_normalizer(
        inputs, spec, build_encoder(tiny(), spec) if usual_encoder else OnlySeen()
    )
    window = Window(np.reshape(x, (1, -1, 1)), np.ones((1, len(x), 1), bool))
    given = {"obs": window, "prev_rewards": window._replace(values=np.float32(window.values))}
    variables = normalizer.init(jax.random.key(0), given, None, False)
    out, _ = normalizer.apply(variables, given, None, True, mutable="batch_stats")
    return out["obs"].values.ravel(), out["prev_rewards"].values.ravel()


@pytest.mark.parametrize(("low", "high"), [(0, 1), (101_300, 101_800), (-1e9, 1e9), (1e-7, 3e-7)])
@pytest.mark.parametrize("usual_encoder", [True, False])
def test_the_units_of_observations_and_rewards_do_not_matter(low, high, usual_encoder):
    x = np.float32([low, high, high, low])
    for seen in normalized(Box(-np.inf, np.inf, ()), x, None, usual_encoder):
        assert_close(seen, np.array([-1, 1, 1, -1]), 1e-3)


def test_bytes_choices_and_an_own_encoders_whole_numbers_stay_as_they_are():
    x, counts = np.float32([2, 8]), Box(0, 9, (), np.int64)
    assert_close(normalized(counts, x)[0], np.array([-1, 1]))
    assert_same(normalized(counts, x, usual_encoder=False)[0], x)
    assert_same(normalized(Box(0, 9, ()), x, {"inputs.normalize_obs": False})[0], x)
    assert_same(normalized(Box(0, 9, (), np.uint8), np.uint8(x))[0], x)
    assert_same(normalized(Discrete(9), np.int32(x))[0], x)


def test_text_is_the_sum_of_its_words_and_their_pairs():
    def signs(token):
        bits = f"{hashlib.shake_128(token).digest(1)[0]:08b}"
        return np.array([2 * int(bit) - 1 for bit in bits])

    assert_close(encode_text(" go\nup", 8), sum(map(signs, [b"go", b"up", b"go up"])) / 3**0.5)
    assert not encode_text("").any()
    long = "walk on " * 500
    for a, b in [("red key, blue door", "blue key, red door"), (long + "up", long + "down")]:
        assert (encode_text(a) != encode_text(b)).any()


@pytest.mark.parametrize(
    ("space", "nest"),
    [
        (Text(9), lambda text, number: text),
        (Tuple([Text(9), Discrete(2)]), lambda text, number: (text, number)),
        (Dict(n=Discrete(2), m=MissionSpace(lambda: "go")), lambda m, n: {"m": m, "n": n}),
    ],
)
def test_text_reaches_the_policy(space, nest):
    agent = untrained({"core.kind": "none"}, Sampled(space, Box(-np.inf, np.inf, (1,))))
    both, _ = agent.predict(nest(["go left", "go right"], [0, 0]), deterministic=True)
    assert both[0] != both[1]
    for given in ("go right", encode_text("go right")):
        assert_close(agent.predict(nest(given, 0), deterministic=True)[0], both[1])
    with pytest.raises(UsageError, match="is None, but its space is Text"):
        agent.predict(nest(None, 0))


def test_a_dict_with_keys_of_two_kinds_is_refused():
    space = Dict([(1, Discrete(2)), ("a", Discrete(2))])
    with pytest.raises(UsageError, match=r"has the keys \[1, 'a'\]: make them all text"):
        Spec.of(Sampled(space, Discrete(2)), {}, None)
