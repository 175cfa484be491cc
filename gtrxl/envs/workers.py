"""An environment in a process of its own. However the process fails, the trainer learns why."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import psutil

from gtrxl.config.names import SAFE_PATH, starting_python
from gtrxl.envs.lease import GRACE, Lease
from gtrxl.envs.rows import Rows
from gtrxl.envs.sandbox import Sandbox
from gtrxl.errors import UsageError

PATIENCE = 60  # seconds of silence, after which a worker is named in a notice


class Failure(NamedTuple):
    """An exception on its way from a worker, as text too in case it does not survive."""

    pickled: bytes
    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        return cls(pickled, f"{type(error).__name__}: {error}", traceback.format_exc())

    def rebuilt(self, where: str) -> Exception:
        error = None
        with suppress(Exception):
            error = cloudpickle.loads(self.pickled)
        if not isinstance(error, Exception):
            error = RuntimeError(f"{where} raised {self.summary}")
        error.add_note(f"In {where}:\n{self.traceback}")
        return error


class Worker:
    """Starts at once. `wait` for it before the first request."""

    def __init__(self, make: Callable[[], tuple[Lease, Rows]], index: int):
        self.name, self.running = f"the worker of environment {index}", False
        try:
            pickled = cloudpickle.dumps(make)
        except Exception as error:
            raise UsageError(f"the environment cannot be sent to a worker: {error}") from error
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.pickled = pickled
        with closing(theirs), starting_python() as changed:
            self.process = context.Process(target=_serve, args=(theirs, changed), daemon=True)
            self.process.start()

    def wait(self) -> Callable[[], Any]:
        """Once the process is up, asks it for its environment. Call the result to await that."""
        self._answer()
        self.running = True
        return self.start("make", self.pickled)

    def start(self, method: str, argument: Any) -> Callable[[], Any]:
        """Sends a request. Call the result for the answer."""
        with suppress(ConnectionError):  # the answer says what became of the worker
            self.pipe.send((method, argument))
        return self._answer

    def _answer(self) -> Any:
        for seconds in count(1):
            if self.pipe.poll(1):
                break
            if not self.process.is_alive() and not self.pipe.poll():
                raise self._death()  # a child of the worker holds the pipe open
            if seconds == PATIENCE:
                warnings.warn(f"{self.name} has not answered for {PATIENCE} s", stacklevel=2)
        try:
            answer = self.pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(answer, Failure):
            raise answer.rebuilt(self.name)
        return answer

    def _death(self) -> Exception:
        if not self.running:
            return UsageError(
                "an environment's worker died as it started. Workers import the main script again, "
                'so a script must train under `if __name__ == "__main__":`'
            )
        self.process.join(GRACE)
        if (code := self.process.exitcode) is not None and code < 0:
            cause = f"signal {-code} ({signal.strsignal(-code)})"
            return RuntimeError(f"{self.name} was killed by {cause}")
        return RuntimeError(f"{self.name} exited with status {code}")


def stop(workers: Sequence[Worker]) -> None:
    """Hang up on all, and kill those that do not then end, with whatever they started."""
    deadline, stuck = time.monotonic() + GRACE, []
    try:
        for worker in workers:
            worker.pipe.close()
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            if worker.process.is_alive():
                stuck.append(worker.name)
                _kill_family(worker.process.pid)
                worker.process.join(1)
    if stuck:
        warnings.warn(f"{', '.join(stuck)} hung, and was killed", stacklevel=2)


def _kill_family(pid: int | None) -> None:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.Error):
                process.kill()


def _serve(pipe: Connection, changed_path: bool) -> None:
    if changed_path:  # a simulator's own scripts import what lies beside them
        del os.environ[SAFE_PATH]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    threading.Thread(target=_outlive_no_parent, daemon=True).start()
    lease, rows, answer = None, None, None
    with Sandbox(0), suppress(EOFError, OSError):  # until the trainer hangs up
        while True:
            pipe.send(answer)
            method, argument = pipe.recv()
            try:
                if method == "make":
                    (lease, rows), answer = cloudpickle.loads(argument)(), None
                else:
                    answer = getattr(rows, method)(argument)
            except BaseException as error:
                answer = Failure.of(error)
    if lease is not None:
        lease.close()


def _outlive_no_parent() -> None:
    """For a worker that hangs while the trainer is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        time.sleep(GRACE)
        _kill_family(os.getpid())
