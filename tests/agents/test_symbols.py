"""What the default encoder makes of symbols: their counts on a board, and over time."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Tuple

from gtrxl.agents import boards
from gtrxl.agents.counts import count_over_time, count_views
from gtrxl.data import Trajectory, make_sequences, plan_sequences
from gtrxl.envs import Spec
from tests.helpers import Sampled, untrained


def spec_of(space):
    return Spec.of(Sampled(space, Discrete(2)), {}, None)


@pytest.mark.parametrize("seq_len", [1, 5])
def test_counts_are_of_the_episodes_steps_in_the_window(seq_len):
    spec = spec_of(Tuple([Discrete(3, start=1), MultiDiscrete([2, 2])]))
    rng, starts = np.random.default_rng(0), np.isin(np.arange(15), [0, 8])[None]
    obs = rng.integers(1, 4, (1, 15), np.int32), rng.integers(0, 2, (1, 15, 2), np.int32)
    steps = Trajectory.from_steps({"obs": obs}, starts)
    steps = steps.with_columns(position=steps.position)
    batch = make_sequences(steps, count_views(spec, 4), plan_sequences(steps, seq_len=seq_len))
    found = count_over_time(spec, batch.inputs).reshape(15, 7)
    for t in range(15):
        seen = slice(max(t - 4, 8 if t >= 8 else 0), t + 1)
        choices = (obs[0][0, seen] - 1, 3), (obs[1][0, seen, 0], 2), (obs[1][0, seen, 1], 2)
        expected = [n * np.bincount(x, minlength=n) - len(x) for x, n in choices]
        assert found[t].tolist() == np.concatenate(expected).tolist()


@pytest.mark.parametrize("space", [Discrete(33), Tuple([Discrete(2), Box(0, 1, (1,))])], ids=str)
def test_only_a_small_discrete_observation_is_counted(space):
    assert count_views(spec_of(space), 4) == {}


@pytest.mark.parametrize(
    ("space", "cells"),
    [
        (MultiDiscrete([3] * 9), 9),
        (MultiBinary([2, 4]), 8),
        (Box(0, 255, (7, 7, 3), np.uint8), 49),
        (Box(0, 255, (3, 7, 7), np.uint8), 49),
        (MultiDiscrete([[3] * 4, [4] * 4], np.uint8), 0),
        (MultiDiscrete([3] * 7), 0),
        (MultiDiscrete([3] * 8 + [4]), 0),
        (Box(0, 255, (10, 10, 3), np.uint8), 0),
        (Box(0, 1, (7, 7, 3)), 0),
    ],
    ids=str,
)
def test_what_a_board_is(space, cells):
    assert boards.count_cells(space) == cells


def test_no_two_bytes_are_read_alike():
    space = Box(0, 255, (16, 16), np.uint8)
    cells = boards.as_cells(space, np.arange(256, dtype=np.uint8).reshape(1, 1, 1, 16, 16))
    assert len(np.unique(cells[0, 0, 0], axis=0)) == 256


def test_a_grid_is_read_alike_with_channels_first_or_last():
    last = np.random.default_rng(0).integers(20, size=(2, 3, 2, 5, 5, 3), dtype=np.uint8)
    grids = last, np.moveaxis(last, -1, 3)
    cells = [boards.as_cells(Box(0, 255, x.shape[3:], np.uint8), x) for x in grids]
    assert cells[0].shape == (2, 3, 2, 25, 48)
    assert np.array_equal(*cells)


def test_a_board_keeps_its_order_and_shows_what_changed():
    settings = {"core.kind": "none", "inputs.symbols": True}
    agent = untrained(settings, Sampled(MultiDiscrete([3] * 8), Discrete(3)))
    blank, left, right = np.int32([[0] * 8, [1] + [0] * 7, [0] * 7 + [1]])
    state = agent.initial_state(3)
    for obs in ([blank, blank, left], [left, right, left]):
        out, state = agent.step(np.stack(obs), state)
    appeared, elsewhere, stayed = out.policy.discrete.logits
    assert min(abs(appeared - elsewhere).max(), abs(appeared - stayed).max()) > 1e-3
