"""An environment in a process of its own. However the process fails, the trainer learns why."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import psutil

from gtrxl.config.names import SAFE_PATH, starting_python
from gtrxl.envs.lease import GRACE
from gtrxl.envs.sandbox import Sandbox
from gtrxl.errors import UsageError
from gtrxl.machine import sharing_cards

PATIENCE = 60  # seconds of silence, after which a worker is named in a notice


class Worker:
    """Serves one object. The first request, "open", is a pickled function that makes it."""

    def __init__(self, index: int):
        self.name, self.has_answered = f"the worker of environment {index}", False
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        with closing(theirs), starting_python() as changed_path, sharing_cards():
            arguments = theirs, self.name, changed_path
            self.process = context.Process(target=_serve, args=arguments, daemon=True)
            self.process.start()

    def send(self, method: str, argument: Any) -> None:
        with suppress(ConnectionError):  # `receive` will say what became of the worker
            self.pipe.send((method, argument))

    def receive(self) -> Any:
        """What the method returned. What it raised is raised here."""
        for seconds in count(1):
            if self.pipe.poll(1):
                break
            if not self.process.is_alive() and not self.pipe.poll():
                raise self._death()  # a child of the worker holds the pipe open
            if seconds == PATIENCE:
                warnings.warn(f"{self.name} has not answered for {PATIENCE} s", stacklevel=2)
        try:
            answer, trace = self.pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if trace:
            error = cloudpickle.loads(answer)
            error.add_note(f"In {self.name}:\n{trace}")
            raise error
        self.has_answered = True
        return answer

    def _death(self) -> Exception:
        self.process.join(GRACE)
        if (code := self.process.exitcode or 0) < 0:
            cause = f"signal {-code} ({signal.strsignal(-code)})"
            return RuntimeError(f"{self.name} was killed by {cause}")
        if self.has_answered:
            return RuntimeError(f"{self.name} exited with status {code}")
        return UsageError(
            f"{self.name} exited with status {code} as it started. Workers import the main script "
            'again, so a script must train under `if __name__ == "__main__":`'
        )


def stop(workers: Sequence[Worker]) -> None:
    """Hang up on all, and kill those that do not then end, with whatever they started."""
    deadline = time.monotonic() + GRACE
    try:
        for worker in workers:
            worker.pipe.close()
        for worker in workers:
            worker.process.join(max(deadline - time.monotonic(), 0))
    finally:
        stuck = [worker for worker in workers if worker.process.is_alive()]
        for worker in stuck:
            _kill_family(worker.process.pid)
            worker.process.join(1)
    if stuck:
        warnings.warn(f"{', '.join(x.name for x in stuck)} hung, and was killed", stacklevel=2)


def _kill_family(pid: int | None) -> None:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in [*parent.children(recursive=True), parent]:
            with suppress(psutil.Error):
                process.kill()


def _serve(pipe: Connection, name: str, changed_path: bool) -> None:
    """The worker's life. Each answer is a result and None, or a pickled error and its traceback."""
    if changed_path:  # a simulator's own scripts import what lies beside them
        del os.environ[SAFE_PATH]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle
    threading.Thread(target=_die_with_parent, daemon=True).start()
    served = None
    with Sandbox(0), suppress(EOFError, OSError):  # until the trainer hangs up
        while True:
            method, argument = pipe.recv()
            try:
                if method == "open":
                    served, result = cloudpickle.loads(argument)(), None
                else:
                    result = getattr(served, method)(argument)
                pipe.send((result, None))
            except BaseException as error:
                pipe.send((_pickled(error, name), traceback.format_exc()))
    if served is not None:
        served.close()


def _pickled(error: BaseException, name: str) -> bytes:
    """A RuntimeError stands in for one that cannot be unpickled, or would end the trainer."""
    with suppress(Exception):
        if isinstance(cloudpickle.loads(pickled := cloudpickle.dumps(error)), Exception):
            return pickled
    return cloudpickle.dumps(RuntimeError(f"{name} raised {type(error).__name__}: {error}"))


def _die_with_parent() -> None:
    """For a worker that hangs while the trainer is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        time.sleep(GRACE)
        _kill_family(os.getpid())
