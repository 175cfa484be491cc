"""A video of one episode: as the environment renders it, or else as the agent saw it."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np

from gtrxl.agents.agent import Agent
from gtrxl.agents.images import as_image, image_shape
from gtrxl.agents.opening import open_factory
from gtrxl.agents.player import Player
from gtrxl.agents.timeline import timeline
from gtrxl.envs import spaces
from gtrxl.envs.factory import EnvFactory, EnvLike
from gtrxl.envs.foreign import is_game
from gtrxl.envs.lease import Lease
from gtrxl.envs.meta import JaxEpisodes
from gtrxl.errors import UsageError, require_packages
from gtrxl.storage.files import PathLike, output_file, write_file

FPS = 8  # unless the environment has a render_fps
LEAST_SIDE = 256  # smaller pictures are enlarged
MAX_BYTES = 2**29  # of frames, which are held in memory


class Video(NamedTuple):
    frames: list[np.ndarray]  # each [height, width, 3], of bytes
    fps: float

    def write(self, path: Path) -> None:
        from imageio import v3

        suffix, frames = path.suffix.lower(), self.frames
        options: dict[str, Any]
        if suffix == ".gif":  # players slow down whatever is faster than 20 ms
            options = {"plugin": "pillow", "duration": max(1000 / self.fps, 20), "loop": 0}
        else:  # H.264 needs even sides
            os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # else it forks JAX
            options = {"plugin": "FFMPEG", "fps": self.fps, "macro_block_size": 2}
            edges = [(0, side % 2) for side in frames[0].shape[:2]] + [(0, 0)]
            frames = [np.pad(frame, edges, "edge") for frame in frames]
        write_file(path, v3.imwrite("<bytes>", frames, extension=suffix, **options))


def video_file(name: PathLike) -> Path:
    """Refuse a video that could not be written."""
    path = output_file(name, ".gif", ".mp4")
    plugins = ["imageio-ffmpeg"] if path.suffix.lower() == ".mp4" else []
    require_packages(f"a {path.suffix} video", "imageio", *plugins)
    return path


def film(
    agent: Agent,
    env: EnvLike,
    env_kwargs: Mapping[str, Any] | None,
    seed: int,
    deterministic: bool,
    max_steps: int,
) -> Video:
    """The first episode of an evaluation with these arguments."""

    def play(factory: EnvFactory) -> Iterator[Any]:
        """Each step's observation, action, reward and next observation."""
        with closing(Player(factory, 1, 1, False)) as player:
            names, how = ("obs", "action", "reward", "next_obs"), bool(deterministic)
            for columns, live, _ in player.first_episodes(
                agent.model, agent.variables, seed, 0, max_steps, deterministic=how, extras=()
            ):
                steps = [columns[name] for name in names]
                for at in zip(*np.nonzero(live), strict=True):
                    yield jax.tree.map(itemgetter(at), steps)

    factory, kwargs, _ = open_factory(agent, env, env_kwargs)
    task: Any = factory.jax_env.env if isinstance(factory.jax_env, JaxEpisodes) else factory.jax_env
    space, fps = factory.spec.observation_space, FPS
    mode, metadata = _rendering(factory)
    if mode != "rgb_array" and "rgb_array" in metadata.get("render_modes", ()):
        try:
            factory, *_ = open_factory(agent, env, {**kwargs, "render_mode": "rgb_array"})
        except UsageError as error:
            raise UsageError(f'a video needs render_mode="rgb_array", but {error}') from error
        mode = "rgb_array"
    if mode == "rgb_array":
        frames, fps = _from_gymnasium(factory, play), metadata.get("render_fps") or FPS
    elif hasattr(task, "render"):
        frames = _from_jax(factory, task, play)
    elif any(image_shape(leaf) for _, leaf, _ in spaces.leaves(space)):
        frames = _from_observations(space, play(factory))
    elif type(task).__module__.startswith("gtrxl.tasks."):
        frames = timeline(factory.spec, [step[:3] for step in play(factory)])
    else:
        raise UsageError(
            "a video needs an environment that renders (a single one of gymnasium's with the mode "
            '"rgb_array", or a JaxEnv with render(state)), or an image in the observation'
        )
    return Video(_collected(frames), fps)


def _rendering(factory: EnvFactory) -> tuple[str | None, Mapping[str, Any]]:
    """The render mode and the metadata of a single gymnasium environment."""
    if factory.jax_env or factory.batched:
        return None, {}
    with closing(factory.lease()) as lease:
        return (None, {}) if is_game(lease.env) else (lease.env.render_mode, lease.env.metadata)


class _Filmed(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Renders within each step, since a reset may follow at once."""

    def __init__(self, env: Any, frames: list[Any]):
        super().__init__(env)
        self.frames, self.begun = frames, False

    def step(self, action: Any) -> Any:
        if not self.begun:
            self.frames.append(np.array(self.render()))
            self.begun = True
        result = self.env.step(action)
        self.frames.append(np.array(self.render()))
        return result


def _from_gymnasium(factory: EnvFactory, play: Callable[..., Iterator[Any]]) -> Iterator[Any]:
    frames: list[Any] = []

    def make() -> Lease:
        lease = factory.lease()
        lease.env = _Filmed(lease.env, frames)
        return lease

    for _ in play(replace(factory, make=make, spare=[])):
        yield from frames
        frames.clear()


@dataclass(frozen=True)
class _Watched:
    """A JAX environment that shows the host its state before and after each step."""

    env: Any
    show: Callable[[Any, Any], None]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, key: Any, state: Any, action: Any) -> Any:
        after, step = self.env.step(key, state, action)
        jax.debug.callback(self.show, state, after)
        return after, step


def _from_jax(factory: EnvFactory, task: Any, play: Callable[..., Iterator[Any]]) -> Iterator[Any]:
    pairs: list[Any] = []
    watched: Any = _Watched(factory.jax_env, lambda *pair: pairs.append(pair))
    for t, _ in enumerate(play(replace(factory, jax_env=watched))):
        jax.effects_barrier()
        for state in pairs.pop(0)[t > 0 :]:
            yield task.render(state if task is factory.jax_env else state.inner)


def _from_observations(space: Any, steps: Iterable[Any]) -> Iterator[np.ndarray]:
    """The first image in the observation. Unless it has 3 channels, their mean is shown."""
    for t, (obs, _, _, next_obs) in enumerate(steps):
        for each in (obs, next_obs)[t > 0 :]:
            _, leaf, x = next(part for part in spaces.leaves(space, each) if image_shape(part[1]))
            image = np.asarray(as_image(leaf, x[None, None, None]), float)[0, 0]
            low, high = float(leaf.low.min()), float(leaf.high.max())
            if not high - low < 1e6:
                low, high = image.min(), image.max()
            image = (image - low) / (high - low or 1)
            yield image if image.shape[-1] == 3 else image.mean(-1)


def _collected(pictures: Iterable[Any]) -> list[np.ndarray]:
    frames: list[np.ndarray] = []
    for picture in pictures:
        frames.append(frame := _as_frame(picture))
        if frame.shape != frames[0].shape:
            raise UsageError(f"the pictures change size, from {frames[0].shape} to {frame.shape}")
        if len(frames) * frame.nbytes > MAX_BYTES:
            warnings.warn(f"the video is cut off at {len(frames):,} frames", stacklevel=4)
            break
    return frames


def _as_frame(picture: Any) -> np.ndarray:
    """From grey, RGB or RGBA; in integers up to 255, or in floats up to 1."""
    x = np.asarray(picture)
    if x.ndim not in (2, 3) or x.shape[2:] not in ((), (1,), (3,), (4,)) or not x.size:
        raise UsageError(f"render gave {picture!r:.80}, expected an image [height, width, 3]")
    x = np.atleast_3d(x if x.dtype.kind in "iu" else np.round(255 * x.astype(float)))[..., :3]
    x = np.broadcast_to(x.clip(0, 255).astype(np.uint8), (*x.shape[:2], 3))
    zoom = math.ceil(LEAST_SIDE / max(x.shape[:2]))
    return x.repeat(zoom, 0).repeat(zoom, 1)
