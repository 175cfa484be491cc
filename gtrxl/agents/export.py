"""An agent's step as one ONNX file, with its state as inputs and outputs."""

import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from gtrxl.agents.agent import Agent, require_agent
from gtrxl.agents.build import build_model
from gtrxl.agents.converter import Arrays, to_onnx
from gtrxl.agents.step import StepState
from gtrxl.envs import spaces
from gtrxl.envs.text import TextFeatures
from gtrxl.errors import UsageError, require_packages
from gtrxl.nn.distributions import Combined
from gtrxl.nn.heads import option_grid
from gtrxl.storage.files import PathLike, output_file, write_file

CHECKED_ROWS, CHECKED_STEPS, TOLERANCE = 3, 8, 1e-3
TEXT = (
    r"A text as {0} numbers. Its tokens are the matches of the Unicode regular expression \w+|\S, "
    "and each two neighbours among those, joined by a space. A token stands for the first {0} bits "
    "of the SHAKE-128 hash of its UTF-8, the highest bit of each byte first, as -1 for 0 and 1 for "
    "1. Add these up, and divide by the square root of the number of tokens. No tokens give zeros."
)


def export(agent: Agent, out: PathLike) -> Path:
    """Write `agent.step` to an .onnx file, once onnxruntime has been seen to agree with it.

    `obs`, `episode_start` and `state_*` go in, with `reward` and `action_mask` if they are used.
    `action`, `logits` or `mean` and `log_std`, `value` and `next_state_*` come out. The file's
    metadata says how to turn each text into its input.
    """
    require_agent("export", agent)
    path = output_file(out, ".onnx")
    require_packages("export", "jax2onnx", "onnxruntime")
    step = NamedStep(_in_float32(agent))
    texts = {name: x.shape[0] for name, x in step.obs if isinstance(x, TextFeatures)}
    model = to_onnx(step, step.inputs, {name: TEXT.format(n) for name, n in texts.items()})
    _check(model, step)
    write_file(path, model)
    return path


class NamedStep:
    """The step of one row, from named arrays to named arrays."""

    def __init__(self, agent: Agent):
        self.agent, spec = agent, agent.spec
        self.state = jax.eval_shape(agent.initial_state)
        self.obs = _named("obs", spec.observation_space)
        self.actions = [name for name, _ in _named("action", spec.action_space)]
        inputs = [(name, leaf.shape, spaces.array_dtype(leaf)) for name, leaf in self.obs]
        inputs.append(("episode_start", (), np.dtype(bool)))
        if "reward" in self.state.history.columns:
            inputs.append(("reward", (), np.dtype(np.float32)))
        if spec.mask_in == "info":
            inputs.append(("action_mask", (sum(spec.choices),), np.dtype(bool)))
        names = Counter([name for name, *_ in inputs] + self.actions)
        if twice := [name for name, count in names.items() if count > 1]:
            raise UsageError(f"cannot export: two arrays would have the name {twice[0]}")
        self.inputs = {name: jax.ShapeDtypeStruct(*rest) for name, *rest in inputs}
        self.inputs |= _numbered("state", self.state)

    def __call__(self, given: Arrays) -> Arrays:
        spec = self.agent.spec
        obs = (given[name] for name, _ in self.obs)
        held = (given[name] for name in _numbered("state", self.state))
        (action, policy, value), state = self.agent.step(
            spaces.build(
                spec.raw_observation_space, lambda leaf: "" if spaces.is_text(leaf) else next(obs)
            ),
            jax.tree.map(lambda x: next(held) if x.size else jnp.zeros_like(x), self.state),
            given["episode_start"],
            reward=given.get("reward"),
            action_mask=given.get("action_mask"),
        )
        parts = (x for _, _, x in spaces.leaves(spec.action_space, action))
        outputs = dict(zip(self.actions, parts, strict=True))
        if spec.choices:
            logits = policy.discrete.logits
            logits = jnp.where(policy.discrete.mask, logits, jnp.finfo(logits.dtype).min)
            sizes = logits.shape[1:] if isinstance(policy.discrete, Combined) else spec.choices
            outputs["logits"] = logits.ravel()[np.flatnonzero(option_grid(sizes)[1])]
        if spec.continuous:
            outputs |= {"mean": policy.continuous.mean, "log_std": policy.continuous.log_std}
        outputs |= {} if self.agent.model.reads_privileged else {"value": value}
        return outputs | _numbered("next_state", state)


def _in_float32(agent: Agent) -> Agent:
    """onnxruntime lacks most operations in bfloat16. The weights are float32 in any case."""
    if agent.config.core.dtype == "float32" or "network" in agent._own_parts:
        return agent
    warnings.warn(
        f"core.dtype is {agent.config.core.dtype}, but the file computes in float32", stacklevel=3
    )
    config = agent.config.updated({"core.dtype": "float32"})
    return replace(agent, config=config, _model=build_model(config, agent.spec))


def _check(model: bytes, step: NamedStep) -> None:
    """Refuse a model that onnxruntime cannot run, or in which it computes something else."""
    import onnxruntime

    options, random = onnxruntime.SessionOptions(), np.random.default_rng(0)
    options.log_severity_level = 4  # its errors are raised too
    given = {name: np.zeros((CHECKED_ROWS, *x.shape), x.dtype) for name, x in step.inputs.items()}
    reference, trials = jax.jit(jax.vmap(step)), []
    for _ in range(CHECKED_STEPS):
        given = given | _random_inputs(step, random)
        with jax.default_matmul_precision("highest"):
            trials.append((given, wanted := jax.device_get(reference(given))))
        given = {name: wanted.get(f"next_{name}") for name in given}
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        results = [session.run(list(wanted), given) for given, wanted in trials]
    except Exception as error:
        raise UsageError(f"cannot export this network: onnxruntime says {error}") from error
    for (_, wanted), result in zip(trials, results, strict=True):
        for (name, x), y in zip(wanted.items(), result, strict=True):
            if x.shape != y.shape or not np.allclose(y, x, TOLERANCE, TOLERANCE):
                cause = "is NaN" if np.isnan(x).any() else "differs between onnxruntime and JAX"
                raise UsageError(f"cannot export this network: its {name} {cause}")


def _random_inputs(step: NamedStep, random: np.random.Generator) -> Arrays:
    """All but the state."""

    def draw(leaf: spaces.Leaf) -> np.ndarray:
        shape = (CHECKED_ROWS, *leaf.shape)
        if not isinstance(leaf, Box):
            first, count = spaces.options(leaf)
            return random.integers(first, first + count, shape)
        scale = 128 if leaf.dtype == np.uint8 else 1
        return random.normal(0, scale, shape).clip(leaf.low, leaf.high)

    drawn = {name: draw(leaf) for name, leaf in step.obs} | {
        "episode_start": random.random(CHECKED_ROWS) < 0.2,
        "reward": random.normal(size=CHECKED_ROWS),
        "action_mask": random.random((CHECKED_ROWS, sum(step.agent.spec.choices))) < 0.8,
    }
    return {name: drawn[name].astype(x.dtype) for name, x in step.inputs.items() if name in drawn}


def _named(name: str, space: Space[Any]) -> list[tuple[str, spaces.Leaf]]:
    """Each leaf, under `name` and the keys that lead to it."""
    if (parts := spaces.children(space)) is None:
        return [(name, space)]
    return [pair for key, part in parts for pair in _named(f"{name}_{key}", part)]


def _numbered(name: str, state: StepState) -> Arrays:
    """The arrays that hold anything."""
    return {f"{name}_{i}": x for i, x in enumerate(x for x in jax.tree.leaves(state) if x.size)}
