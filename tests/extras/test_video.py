"""A video shows the evaluation's first episode, from its first state to its last."""

import json
import sys
from dataclasses import dataclass

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from imageio import v3

import gtrxl
from gtrxl import UsageError
from gtrxl.agents import video
from gtrxl.cli import main
from gtrxl.envs import TimeStep
from tests.helpers import Constant, Counter, train, untrained

NONE = {"core.kind": "none"}


class Painter(Counter):
    """Renders its count as a shade of red, into one buffer."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode, self.canvas = render_mode, np.zeros((257, 301, 3), np.uint8)

    def render(self):
        self.canvas[..., 0] = 60 * self.buffer[0]
        return self.canvas if self.render_mode else None


@dataclass(frozen=True)
class Walk:
    """Begins at a random place, and takes 20 steps of 1 to 3. The return is where it ends."""

    observation_space = Dict(a=Box(0, 1, (2,)), picture=Box(0, 255, (1, 4, 6), np.uint8))
    action_space = Discrete(3)

    def reset(self, key):
        place = jax.random.randint(key, (), 0, 100)
        return (place, 0), TimeStep(self.seen(place))

    def step(self, key, state, action):
        place, t = state[0] + action + 1, state[1] + 1
        return (place, t), TimeStep(self.seen(place), place * (t == 20), t == 20)

    def seen(self, place):
        return {"a": jnp.zeros(2), "picture": jnp.full((1, 4, 6), place, jnp.uint8)}


class DrawnWalk(Walk):
    def render(self, state):
        return np.full((4, 6, 3), (state[0] + 1) / 255)


@pytest.mark.parametrize(("suffix", "error"), [(".gif", 0), (".mp4", 4)])
def test_a_gymnasium_environment_renders(suffix, error, tmp_path):
    path = tmp_path / f"out{suffix}"
    gtrxl.evaluate(untrained(NONE, Painter()), Painter, 2, video=path)
    frames = v3.imread(path, index=None)
    np.testing.assert_allclose(frames[:, 9, 9, 0].astype(int), [0, 60, 120, 180], atol=error)
    meta = v3.immeta(path)
    assert (1000 / meta["duration"] if suffix == ".gif" else meta["fps"]) == 5


@pytest.mark.parametrize(("env", "offset"), [(Walk(), 0), (DrawnWalk(), 1)])
def test_a_jax_environment_shows_its_render_or_else_its_image(env, offset, tmp_path):
    agent = untrained(NONE | {"encoder.conv_filters": [[1, 2, 2]]}, env)
    result = gtrxl.evaluate(agent, env, 3, 5, deterministic=False, video=tmp_path / "out.gif")
    frames = v3.imread(tmp_path / "out.gif", index=None)
    assert frames.shape == (21, 172, 258, 3)
    places = frames[:, 0, 0, 0].astype(int) - offset
    assert set(np.diff(places)) <= {1, 2, 3}
    assert places[-1] == result.returns[0]


def test_a_long_video_is_cut_with_a_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(video, "MAX_BYTES", 300_000)
    with pytest.warns(UserWarning, match="cut off at 2 frames"):
        result = gtrxl.evaluate(untrained(NONE, Painter()), Painter, 1, video=tmp_path / "out.gif")
    assert (len(v3.imread(tmp_path / "out.gif", index=None)), result.lengths[0]) == (2, 3)


def test_refusals_come_before_any_step(tmp_path, monkeypatch):
    def refused(match, example, env, name="out.gif"):
        with pytest.raises(UsageError, match=match):
            gtrxl.evaluate(untrained(NONE, example), env, video=tmp_path / name)
        assert not list(tmp_path.iterdir())

    monkeypatch.setattr(video, "Player", None)
    refused("an environment that renders", Constant(), Constant())
    refused("an environment that renders", Counter(), Counter)
    refused("render_mode", Painter(), lambda: Painter())
    refused(r"\.gif or \.mp4", Painter(), Painter, "out.avi")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    refused("pip install imageio-ffmpeg", Painter(), Painter, "out.mp4")
    monkeypatch.setitem(sys.modules, "imageio", None)
    refused("pip install imageio", Painter(), Painter)


def test_cartpole(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    agent = untrained(NONE, gymnasium.make("CartPole-v1"))
    result = gtrxl.evaluate(agent, "CartPole-v1", 2, max_steps=500, video=tmp_path / "out.mp4")
    assert v3.imread(tmp_path / "out.mp4").shape == (result.lengths[0] + 1, 400, 600, 3)


def test_the_command_on_a_longer_task(tmp_path, capsys, monkeypatch):
    kwargs = {"length": 3, "active": True}
    train({"env.id": "gtrxl/TMaze-v0", "env.kwargs": kwargs, "total_timesteps": 1}, tmp_path / "a")
    monkeypatch.chdir(tmp_path)
    before, calls, evaluate = set(tmp_path.rglob("*")), [], gtrxl.evaluate

    def cli(flags):
        code = main(f"--no-compile-cache evaluate a --num-episodes 2 {flags}".split())
        return code, *capsys.readouterr()

    for flags, message in {
        "--core.embed-dim 4": "core.embed_dim cannot be set",
        "--num-episode 4": "num_episode cannot be set",
        "--core.memory-length -1": "core.memory_length",
        "--env.kwargs.lenth 5": "lenth",
        "--env.kwargs.length": "needs a value",
        "--checkpoint best": "best",
        "--checkpoint newest": "newest",
        "--seed -1": "seed",
    }.items():
        code, _, error = cli(f"--video clips/out.gif {flags}")
        assert (code, message in error) == (2, True), error
    assert set(tmp_path.rglob("*")) == before

    def noted(agent, *args, **options):
        calls.append((options["env_kwargs"]["length"], agent.config.core.memory_length))
        return evaluate(agent, *args, **options)

    monkeypatch.setattr("gtrxl.agents.evaluation.evaluate", noted)
    _, out, _ = cli(
        "--env.kwargs.length 9 --core.memory-length 12 --checkpoint 1 --json --video v.gif"
    )
    assert calls == [(9, 12)]
    assert len(v3.imread("v.gif", index=None)) == json.loads(out)["lengths"][0] > 9
