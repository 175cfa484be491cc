import os
import subprocess
import sys
import time

import psutil
import pytest

from gtrxl import machine
from gtrxl.study.workers import WorkerDied, Workers, core_ids, default_count, shares


def test_a_dead_worker_fails_only_its_own_call():
    with Workers(1) as pool:
        first = pool.submit(os.getpid).result()
        with pytest.raises(WorkerDied, match="status 3"):
            pool.submit(os._exit, 3).result()
        with pytest.raises(ValueError, match="invalid literal"):
            pool.submit(int, "x").result()
        assert pool.submit(print, "noise on stdout", flush=True).result() is None
        second = pool.submit(os.getpid).result()
    assert first != second
    assert not psutil.pid_exists(second)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system pins no process")
@pytest.mark.skipif(len(core_ids()) < 2, reason="needs two cores")
def test_each_worker_is_given_its_cores_and_cards(monkeypatch):
    monkeypatch.setattr(machine, "cards", lambda: ["4", "5", "7"])
    with Workers(2) as pool:
        a, b = (pool.submit(core_ids).result() for _ in range(2))
        cards = [pool.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() for _ in range(2)]
    assert (sorted(a + b), cards) == (core_ids(), ["4,7", "5"])


def test_there_is_a_worker_for_each_card_and_more_workers_share_them(monkeypatch):
    monkeypatch.setattr(machine, "cards", lambda: ["4", "5", "7"])
    assert default_count() == 3
    assert shares(machine.cards(), 3) == [["4"], ["5"], ["7"]]
    assert shares(machine.cards(), 4) == [["4"], ["5"], ["7"], ["4"]]


def test_workers_stop_when_their_parent_is_killed():
    code = (
        "import os, time; from gtrxl.study.workers import Workers; pool = Workers(1);"
        "pid = pool.submit(os.getpid).result(); call = pool.submit(time.sleep, 300);"
        "print(pid, flush=True); call.result()"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()

    def alive():
        try:
            return worker.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while alive() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive()
