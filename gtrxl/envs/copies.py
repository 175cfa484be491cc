"""Copies of a single environment, or of a game, as a gymnasium vector environment."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import cloudpickle
from gymnasium.vector import AutoresetMode, VectorEnv

from gtrxl.envs import foreign, spaces, workers
from gtrxl.envs.lease import HELD, InUseError, Lease
from gtrxl.envs.rows import Game, Rows, Single
from gtrxl.envs.sandbox import Sandbox
from gtrxl.envs.spec import Spec
from gtrxl.errors import UsageError


class Copies(VectorEnv[Any, Any, Any]):
    """In this process or in workers. Observations and infos come as lists, with one for each row.

    Unlike gymnasium's own it keeps the copies' random numbers apart, casts no value to the type of
    another row's, and says why a worker died.
    """

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, spec: Spec, size: int, agents: int = 1):
        self.row_spec, self.num_envs, self.agents = spec, size, agents
        self.here: list[Rows] = []  # the first copies; the others are in workers
        self.workers: list[workers.Worker] = []

    def open_here(self, make: Callable[[], Lease], seed: int) -> None:
        """As many copies as the simulator allows in one process."""
        try:
            for index in range(self.num_envs // self.agents):
                self.here.append(_open(make, self.row_spec, seed, index))
        except Exception as error:
            if not HELD or isinstance(error, InUseError):  # no other one is in its way
                raise
            warnings.warn(
                f"this process cannot open another environment ({error!r}), so the others run in "
                "workers, as under env.async_workers",
                stacklevel=2,
            )

    def open_in_workers(self, make: Callable[[], Lease], seed: int) -> None:
        """The copies that are not open here."""
        indices = range(len(self.here), self.num_envs // self.agents)
        try:
            jobs = [
                cloudpickle.dumps(partial(_open, make, self.row_spec, seed, i)) for i in indices
            ]
        except Exception as error:
            raise UsageError(f"the environment cannot be sent to a worker: {error}") from error
        self.workers.extend(map(workers.Worker, indices))
        for worker, job in zip(self.workers, jobs, strict=True):
            worker.send("open", job)
        for worker in self.workers:
            worker.receive()

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self._call("reset", seed[:: self.agents])

    def step(self, actions: Any) -> Any:
        rows = spaces.unstack(self.row_spec.action_space, actions, self.num_envs)
        starts = range(0, self.num_envs, self.agents)
        return self._call("step", [rows[start : start + self.agents] for start in starts])

    def close_extras(self, **kwargs: Any) -> None:
        workers.stop(self.workers)
        for rows in self.here:
            rows.close()

    def _call(self, method: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """Each copy's method on its own argument. The answers come as columns, over all rows."""
        for worker, x in zip(self.workers, arguments[len(self.here) :], strict=True):
            worker.send(method, x)
        answers = [getattr(rows, method)(x) for rows, x in zip(self.here, arguments, strict=False)]
        answers += [worker.receive() for worker in self.workers]
        return tuple(zip(*chain(*answers), strict=True))


def _open(make: Callable[[], Lease], spec: Spec, seed: int, index: int) -> Rows:
    with Sandbox(seed, index):
        lease = make()
    return (Game if foreign.is_game(lease.env) else Single)(lease.env, spec, lease.close)
