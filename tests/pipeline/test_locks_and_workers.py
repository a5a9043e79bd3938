"""Locks work across machines, workers end with their driver, and memory limits are respected."""

import json
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
from support import write

from defrag import DefragError
from defrag.support import files as locking
from defrag.support import workers
from defrag.support.files import WriterLock


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """The lock of a run on another machine."""
    monkeypatch.setattr(locking, "_LOCK_TIMEOUT_SECONDS", 0.5)
    return write(tmp_path / "lock", json.dumps({"machine": "other", "pid": 1, "since": 0}))


def test_a_lock_from_another_machine_stays_held_while_its_heartbeat_continues(elsewhere):
    (timer := threading.Timer(0.15, os.utime, [elsewhere])).start()
    with (
        pytest.raises(DefragError, match="another run is writing to out"),
        WriterLock(elsewhere, "out"),
    ):
        pass
    timer.join()
    assert WriterLock(elsewhere, "out").is_held() is None  # so a follower waits
    with WriterLock(elsewhere, "out") as lock:
        assert lock.is_ours()
    assert not elsewhere.exists()


def test_a_stale_lock_is_free_even_if_its_process_id_was_reused(tmp_path):
    holder = {"machine": locking._get_machine_id(), "pid": os.getpid(), "since": time.time()}
    os.utime(path := write(tmp_path / "lock", json.dumps(holder)), (0, 0))
    assert WriterLock(path, "out").is_held() is False


def test_a_run_that_lost_its_lock_publishes_and_deletes_nothing(pack, tmp_path):
    def texts():
        write(tmp_path / "packed-0/.defrag-lock", "another's")
        yield "a text"

    with pytest.raises(DefragError, match="has taken over"):
        pack(texts(), strategy="pad")
    assert sorted(os.listdir(tmp_path / "packed-0")) == [".defrag-lock", ".defrag-work"]


DRIVER = """
import os, time
from defrag.support import workers
workers._MAX_THREADS = 1
with workers.start_workers(2) as threads, threads.sized_for(lambda: 1 << 40) as pool:
    print(pool.run("", os.getpid, [()])[0], flush=True)
    pool.run("", time.sleep, [(600,)] * 2)
"""


@pytest.mark.full
def test_no_worker_outlives_a_killed_driver():
    with subprocess.Popen([sys.executable, "-c", DRIVER], stdout=subprocess.PIPE) as driver:
        worker = int(driver.stdout.readline())
        children = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    assert worker in [child.pid for child in children]
    deadline = time.monotonic() + 30
    while any(locking._get_process_start_time(own.pid) for own in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_usable_memory_respects_a_cgroup_limit(tmp_path, group, file):
    write(tmp_path / "proc/self/cgroup", f"3:cpu:/job\n{group}\n")
    write(tmp_path / "sys/fs/cgroup/job/step/memory.max", "max\n")
    assert workers.usable_memory(tmp_path) == psutil.virtual_memory().total
    write(tmp_path / "sys/fs/cgroup" / file, "1000\n")
    assert workers.usable_memory(tmp_path) == 1000


def test_no_more_buffers_are_planned_at_once_than_fit_in_memory(pack, records, monkeypatch):
    from defrag.plan import planner as planning

    real, busy, most = planning.plan_and_save_buffer, set(), []

    def watched(*task):
        busy.add(threading.get_ident())
        time.sleep(0.02)
        most.append(len(busy))
        busy.remove(threading.get_ident())
        return real(*task)

    monkeypatch.setattr(planning, "plan_and_save_buffer", watched)
    monkeypatch.setattr(workers, "usable_memory", lambda: 5 << 30)
    pack(records, buffer_size=50, workers=4, strategy="best-fit")
    assert len(most) == 12 and max(most) <= 2
