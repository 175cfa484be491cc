"""Local worker processes, as an `Executor`.

Unlike in `ProcessPoolExecutor`, a worker that dies fails only the call it had, workers never
import the caller's main module, and they stop when their parent does, however it ends. Unlike in
loky, a worker is not replaced, and its compiled code lost, when its memory grows.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from gtrxl import machine

GRACE = 10  # seconds in which a stopped worker may save its run
WORKER_BYTES = 2**30  # about what one takes, with JAX and a small model compiled

_START = "import sys; sys.path[:] = sys.argv[1:]; from gtrxl.study.workers import work; work()"


class WorkerDied(Exception):
    """A worker process ended in the middle of a call."""


def default_count() -> int:
    """A worker for each card, or else for each core, as far as the memory goes."""
    wanted = len(machine.cards()) or machine.available_cores()
    return max(1, min(wanted, machine.available_memory() // WORKER_BYTES))


def core_ids() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def shares(ids: list[Any], count: int) -> list[list[Any]]:
    """Each worker's cores or cards. With fewer of them than workers, several have the same one."""
    return [ids[i % max(len(ids), 1) :: count] for i in range(count)]


def _search_path() -> list[str]:
    """`sys.path` without the current folder, whose files must not stand in for libraries."""
    here, home = Path.cwd().resolve(), Path(machine.__file__).resolve().parents[1]
    return [str(entry) for entry in sys.path if here == home or Path(entry).resolve() != here]


class Workers(Executor):
    """`count` processes that share out cores and cards. Shutting down stops their calls."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._workers = list(
            map(_Worker, shares(core_ids(), count), shares(machine.cards(), count))
        )
        self._threads = ThreadPoolExecutor(count)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._call, pickle.dumps((function, args, kwargs)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.dismiss()
        for worker in self._workers:
            worker.reap()
        self._threads.shutdown()

    def _call(self, request: bytes) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(request)
        finally:
            self._idle.put(worker)


class _Worker:
    """One process at a time, which is replaced if it dies."""

    def __init__(self, cores: list[Any], cards: list[Any]) -> None:
        self._cores, self._dismissed, self._lock = cores, False, threading.Lock()
        self._env = {
            machine.PREALLOCATE: "false",  # so that workers can share a card
            "JAX_NUM_CPU_DEVICES": str(len(cores)),  # a later trial may ask for them
            **os.environ,
            **({"CUDA_VISIBLE_DEVICES": ",".join(cards)} if cards else {}),
        }
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, *_search_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._env,
            start_new_session=True,  # Ctrl-C goes to the parent alone, which then stops us
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        if hasattr(os, "sched_setaffinity"):
            with suppress(OSError):  # long before XLA sizes its thread pools by it
                os.sched_setaffinity(self._process.pid, self._cores)

    def call(self, request: bytes) -> Any:
        try:
            with self._lock:
                if self._process.poll() is not None and not self._dismissed:
                    self.reap()
                    self._start()
            pickle.dump(request, self._requests)
            self._requests.flush()
            error, value = pickle.load(self._replies)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            code = self.reap()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            hint = ", perhaps for want of memory" if code == -9 else ""
            raise WorkerDied(f"the worker process {how}{hint}") from None
        if error:
            raise error
        return value

    def dismiss(self) -> None:
        with self._lock, suppress(OSError):
            self._dismissed = True
            self._requests.close()

    def reap(self) -> int:
        with suppress(OSError):
            self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE + 1)
        self._process.kill()
        self._replies.close()
        return self._process.wait()


def work() -> None:
    """A worker's main loop: answer calls until the parent's end of the pipe closes."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # an environment's prints must not land among the replies
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                inbox.put(pickle.load(requests))
        signal.raise_signal(signal.SIGTERM)  # the trainer saves, then exits
        time.sleep(GRACE)
        os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        request = inbox.get()
        try:
            function, args, kwargs = pickle.loads(request)
            reply = pickle.dumps((None, function(*args, **kwargs)))
        except Exception as error:
            reply = pickle.dumps((error, None))
        try:
            replies.write(reply)
            replies.flush()
        except BrokenPipeError:
            os._exit(1)
