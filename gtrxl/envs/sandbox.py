"""Keeps an environment's code from the process that it runs in.

It gets global random generators of its own, and it cannot end the process by `sys.exit`.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

_numpy: Any = np.random  # its stubs do not cover every use below
draw_from = _numpy.set_bit_generator  # cheap enough to give each row a stream at each step


def _unless_none(seed: Callable[..., None]) -> Any:
    def seeded(*args: Any, **kwargs: Any) -> None:
        if any(x is not None for x in (*args, *kwargs.values())):
            seed(*args, **kwargs)

    return seeded


_SEEDERS = _unless_none(np.random.seed), _unless_none(random.seed)


class Sandbox:
    """Inside, `np.random` and `random` go on from where they last were inside.

    Seeding them with None does nothing there. Many a `reset` hands on its `seed`, which is None
    in every episode but the first.
    """

    def __init__(self, *seeds: int):
        self.bits = np.random.MT19937(seeds)
        self.python = random.Random(int(self.bits.random_raw())).getstate()

    def __enter__(self) -> None:
        self.outside = _numpy.get_bit_generator(), _numpy.get_state(legacy=False), random.getstate()
        self.seeders, (_numpy.seed, random.seed) = (_numpy.seed, random.seed), _SEEDERS
        draw_from(self.bits)
        random.setstate(self.python)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.python = random.getstate()
        _numpy.seed, random.seed = self.seeders
        bits, state, python = self.outside
        draw_from(bits)
        if state["has_gauss"]:  # a normal number drawn in advance, which a swap forgets
            _numpy.set_state(state)
        random.setstate(python)
        if isinstance(error, SystemExit):
            raise RuntimeError(f"the environment called sys.exit({error.code!r})") from error

    def fingerprint(self) -> Any:
        """Changes when a number is drawn inside."""
        state: Any = self.bits.state["state"]
        return state["pos"], state["key"].tobytes(), self.python
