"""Each skill's two ends: a player who remembers scores 1, and none without memory beats 0."""

from collections import Counter, defaultdict

import gymnasium
import jax
import numpy as np
import pytest

from gtrxl.study.card import SIZES, SKILLS, _tasks
from gtrxl.tasks import TASKS

EPISODES = 1500


def lag(seen, n):
    return seen[-1 - n][1] - 1


def cue(seen, n):
    assert len(seen) == n + 2
    return seen[0][1] - 1


def association(seen, n):
    return seen[[key for key, _, _ in seen].index(seen[-1][0]) + 1][1] - 1


def count(seen, n):
    return sum(key == seen[-1][0] for key, _, _ in seen[:n])


def overwrite(seen, n):
    return [value for key, value, _ in seen if value and key == seen[-1][0]][-1] - 1


def tracking(seen, n):
    for key, value, _ in seen:
        if value:
            cups = [cup == value - 1 for cup in range(3)]
        else:
            a, b = {0, 1, 2} - {key - 1}
            cups[a], cups[b] = cups[b], cups[a]
    return cups.index(True)


def player(task):
    """From each episode's actions to its observations and its steps."""
    key = jax.random.key(0)
    steps = len(jax.eval_shape(task.reset, key)[0].script)

    def play(key, actions):
        state, first = task.reset(key)
        _, after = jax.lax.scan(lambda s, action: task.step(key, s, action), state, actions)
        return jax.numpy.vstack([first.obs[None], after.obs[:-1]]), after

    batched = jax.jit(lambda actions: jax.vmap(play)(jax.random.split(key, EPISODES), actions))
    return (lambda actions: jax.device_get(batched(actions))), np.zeros((EPISODES, steps), np.int32)


@pytest.mark.parametrize("skill", SKILLS)
def test_both_ends_of_the_score(skill):
    [env] = (task["env"] for task in _tasks([skill], ["middle"]).values())
    n, task = env["kwargs"]["n"], TASKS[env["id"]](**env["kwargs"])
    play, actions = player(task)
    seen, _ = play(actions)
    asked, lists = seen[..., 2] == 1, seen.tolist()
    for row, t in zip(*np.nonzero(asked), strict=True):
        actions[row, t] = globals()[skill](lists[row][: t + 1], n)
    _, steps = play(actions)
    np.testing.assert_allclose(steps.info["score"][:, -1], 1, 1e-5)
    assert (steps.terminated.argmax(axis=1) == actions.shape[1] - 1).all()

    # The best table from the time, the observation and the last action, fitted on one half.
    tables, half = defaultdict(Counter), EPISODES // 2
    for row, t in zip(*np.nonzero(asked), strict=True):
        table = tables[t, *lists[row][t], actions[row, t - 1]]
        if row < half:
            table[actions[row, t]] += 1
        else:
            actions[row, t] = max(table, key=table.get, default=0)
    assert abs(play(actions)[1].info["score"][half:, -1].mean()) < 0.07

    # An action is free only at a question. One that follows a question follows no news.
    free = steps.info["action_mask"].sum(-1)[:, :-1] > 1
    assert (free == asked[:, 1:]).all()
    twice = asked[:, 1:] & asked[:, :-1]
    assert skill in ("association", "count") or not twice.any()
    assert not seen[:, :-1][twice][:, 1].any()


def test_carrying_the_cue_in_the_action_ends_the_episode():
    env = gymnasium.make("gtrxl/Cue-v0", n=3)
    _, info = env.reset(seed=0)
    assert info["action_mask"].tolist() == [1] + [0] * 8
    _, reward, terminated, _, info = env.step(2)
    assert (reward, terminated, info["score"]) == (0, True, 0)


def test_all_sizes_have_the_same_spaces():
    envs = [task["env"] for task in _tasks(SKILLS, SIZES).values()]
    tasks = [TASKS[env["id"]](**env["kwargs"]) for env in envs]
    assert len(tasks) == 18
    assert len({str((task.observation_space, task.action_space)) for task in tasks}) == 1
    assert TASKS["gtrxl/Count-v0"](n=40).action_space.n == 11
