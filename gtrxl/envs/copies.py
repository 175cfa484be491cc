"""Copies of a single environment, or of a game, as a gymnasium vector environment."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from gymnasium.vector import AutoresetMode, VectorEnv

from gtrxl.envs import foreign, spaces, workers
from gtrxl.envs.lease import HELD, InUseError, Lease
from gtrxl.envs.rows import Game, Rows, Single
from gtrxl.envs.sandbox import Sandbox
from gtrxl.envs.spec import Spec


class Copies(VectorEnv[Any, Any, Any]):
    """In this process or in workers. Observations and infos come as one for each row.

    Unlike gymnasium's own it keeps the copies' random numbers apart, casts no value to the type of
    another row's, and says why a worker died.
    """

    autoreset_mode = AutoresetMode.SAME_STEP

    def __init__(self, spec: Spec, size: int, agents: int = 1):
        self.ours, self.num_envs, self.agents = spec, size, agents
        self.leases: list[Lease] = []
        self.here: list[Rows] = []  # the first copies; the others are in workers
        self.workers: list[workers.Worker] = []

    def open_here(self, make: Callable[[], Lease], seed: int) -> None:
        """As many copies as the simulator allows in one process."""
        for index in range(self.num_envs // self.agents):
            try:
                lease, rows = _open(make, self.ours, seed, index)
            except Exception as error:
                if not HELD or isinstance(error, InUseError):
                    raise
                warnings.warn(
                    f"this process cannot open another environment ({error!r}), so the others "
                    "run in workers, as under env.async_workers",
                    stacklevel=2,
                )
                return
            self.leases.append(lease)
            self.here.append(rows)

    def open_in_workers(self, make: Callable[[], Lease], seed: int) -> None:
        """The copies that are not open here."""
        for index in range(len(self.here), self.num_envs // self.agents):
            self.workers.append(workers.Worker(partial(_open, make, self.ours, seed, index), index))
        for made in [worker.wait() for worker in self.workers]:
            made()

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self._ask("reset", seed[:: self.agents])

    def step(self, actions: Any) -> Any:
        rows = spaces.unstack(self.ours.action_space, actions, self.num_envs)
        starts = range(0, self.num_envs, self.agents)
        return self._ask("step", [rows[start : start + self.agents] for start in starts])

    def close_extras(self, **kwargs: Any) -> None:
        workers.stop(self.workers)
        for lease in self.leases:
            lease.close()

    def _ask(self, method: str, arguments: Sequence[Any]) -> tuple[Any, ...]:
        theirs = zip(self.workers, arguments[len(self.here) :], strict=True)
        awaited = [worker.start(method, x) for worker, x in theirs]
        answers = [getattr(rows, method)(x) for rows, x in zip(self.here, arguments, strict=False)]
        answers += [answer() for answer in awaited]
        return tuple(zip(*chain(*answers), strict=True))


def _open(make: Callable[[], Lease], spec: Spec, seed: int, index: int) -> tuple[Lease, Rows]:
    with Sandbox(seed, index):
        lease = make()
    return lease, (Game if foreign.is_game(lease.env) else Single)(lease.env, spec)
