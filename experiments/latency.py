"""The cache against projecting the memory again, the cost of `predict`, and start-up.

python experiments/latency.py [cache] [predict] [startup]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import gtrxl


def medians(*jobs: Callable[[], Any], repeats: int) -> list[float]:
    """Seconds for each job, in interleaved repeats after one to warm up."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats + 1):
        for job, taken in zip(jobs, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(job())
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken[1:]) for taken in times]


def cache() -> None:
    model = gtrxl.GTrXL(embed_dim=256, num_heads=8, num_layers=2, mlp_dim=256, memory_length=128)
    xs = jax.random.normal(jax.random.key(0), (128, 32, 256))
    memory = model.initial_memory(32)
    variables = jax.jit(model.init)(jax.random.key(1), xs[0][:, None], memory)

    @jax.jit
    def cached(variables: Any, cache: Any, xs: jax.Array) -> jax.Array:
        def step(cache: Any, x: jax.Array) -> tuple[Any, jax.Array]:
            y, cache, _ = model.apply(variables, x, cache, method="step")
            return cache, y

        return jax.lax.scan(step, cache, xs)[1]

    @jax.jit
    def projected(variables: Any, memory: gtrxl.Memory, xs: jax.Array) -> jax.Array:
        def step(memory: gtrxl.Memory, x: jax.Array) -> tuple[gtrxl.Memory, jax.Array]:
            y, memory = model.apply(variables, x[:, None], memory)
            return memory, y[:, 0]

        return jax.lax.scan(step, memory, xs)[1]

    first = jax.jit(partial(model.apply, method="prefill"))(variables, memory)
    jobs = [partial(cached, variables, first, xs), partial(projected, variables, memory, xs)]
    np.testing.assert_allclose(jobs[0](), jobs[1](), atol=1e-3)
    fast, slow = medians(*jobs, repeats=5)
    print(
        f"cache: {fast / 0.128:.1f} ms a step against {slow / 0.128:.1f}, {slow / fast:.1f} times"
    )


def predict() -> None:
    agent = gtrxl.train(
        {"preset": "paper", "env.id": "CartPole-v1", "total_timesteps": 1}, progress=False
    ).agent
    model, variables = gtrxl.GTrXL(), {"params": agent.variables["params"]["core"]}
    step = jax.jit(partial(model.apply, method="step"))
    x, obs = np.ones((1, 64), np.float32), np.zeros(4, np.float32)

    def bare() -> None:
        cache = blank
        for _ in range(200):
            y, cache, _ = step(variables, x, cache)
            y.block_until_ready()

    def ours() -> None:
        state = None
        for _ in range(200):
            _, state = agent.predict(obs, state)

    blank = model.apply(variables, model.initial_memory(1), method="prefill")
    full, core = (5000 * t for t in medians(ours, bare, repeats=15))
    print(
        f"predict: {full:.0f} us against the core's bare step, {core:.0f}: {full / core:.2f} times"
    )


def startup() -> None:
    def gtrxl_command(*words: str, **options: Any) -> None:
        command = [sys.executable, "-m", "gtrxl", *words]
        subprocess.run(command, check=True, capture_output=True, **options)

    print(f"--help: {medians(lambda: gtrxl_command('--help'), repeats=5)[0]:.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        times = []
        for name in ("first", "second"):
            start, words = time.time(), ["gtrxl/RepeatAfterMe-v0", "--total-timesteps", "1"]
            env = os.environ | {"XDG_CACHE_HOME": folder}
            gtrxl_command("train", *words, "--run-dir", name, cwd=folder, env=env)
            times.append(Path(folder, name, "metrics.jsonl").stat().st_mtime - start)
    print(f"to the first update: {times[0]:.1f} s, then {times[1]:.1f}: {times[1] / times[0]:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (cache, predict, startup)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
