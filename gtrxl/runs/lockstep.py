"""Runs that differ only in their seed, as one program under `vmap`."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp

from gtrxl import backend
from gtrxl.runs.loop import Loop
from gtrxl.runs.run import Run
from gtrxl.signals import deferred_signals
from gtrxl.training.learning import State
from gtrxl.training.trainer import Trainer


def gains() -> bool:
    """Whether this is the faster way here. A CPU's core is kept busy by one seed."""
    return backend.on_accelerator()


def run_together(loops: Sequence[Loop], on_end: Callable[[int, Run | Exception], Any]) -> None:
    """Each loop evaluates, logs and saves as it would alone, and one that fails ends alone.

    What stops them all, such as a signal or a program that does not fit, is raised once they have
    saved. They may be at different updates.
    """
    trainer = loops[0].trainer
    step = trainer.compile(lambda states: _step_all(trainer, states))
    with deferred_signals() as stop, ExitStack() as stack:
        going = dict(enumerate(loops))
        for loop in loops:
            loop.open(stop, stack)
            stack.callback(loop.save)

        def end(i: int, error: Exception | None = None) -> None:
            if error:
                going.pop(i).salvage(error)
            else:
                going.pop(i).save()
            on_end(i, error or loops[i].result(0))

        for i in [i for i, loop in going.items() if loop.done]:
            end(i)
        while going:
            with stop.at_once():
                started, other = time.monotonic(), next(iter(going.values()))
                # The place of a run that has ended is kept filled, so that nothing compiles again.
                states = [going.get(i, other).state for i in range(len(loops))]
                results = jax.block_until_ready(step(states))
                seconds = time.monotonic() - started
            for i, loop in list(going.items()):
                state, metrics = results[i]
                try:
                    goes_on = loop.advance(stop, state, metrics, seconds)
                except Exception as error:
                    end(i, error)
                else:
                    if not goes_on:
                        end(i)
        stop.poll()


def _step_all(trainer: Trainer, states: list[State]) -> list[tuple[State, dict[str, Any]]]:
    results = jax.vmap(trainer.step)(jax.tree.map(lambda *xs: jnp.stack(xs), *states))
    return [jax.tree.map(lambda x, i=i: x[i], results) for i in range(len(states))]
