import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import jaxevo
from jaxevo.evaluation.workers import WorkerError, WorkerPool

SLEEP_COMMAND = [sys.executable, "-c", "import time; time.sleep(600)"]


def wait_until(predicate):
    deadline = time.monotonic() + 60
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process_id):
    try:
        return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def create_fault(name, path):
    """A call that starts a process of its own, records both ids in `path`, and then fails."""
    command = SLEEP_COMMAND

    def run_fault(_):
        path.write_text(f"{os.getpid()} {subprocess.Popen(command).pid}\n")
        if name == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if name == "exit":
            sys.exit(3)
        time.sleep(600)

    return run_fault


@pytest.mark.parametrize(
    ("name", "message"), [("crash", "SIGKILL"), ("exit", "SystemExit"), ("hang", "timeout of 3 ")]
)
def test_a_fault_fails_one_call_and_leaves_no_process(name, message, tmp_path):
    pool = WorkerPool(jaxevo.Workers(2, timeout=3 if name == "hang" else None), 10)
    try:
        failed = pool.submit(create_fault(name, tmp_path / "ids"))
        others = [pool.submit(pow, exponent) for exponent in range(4)]
        with pytest.raises(WorkerError, match=message):
            failed.result()
        assert [future.result() for future in others] == [1, 10, 100, 1000]
        wait_until(lambda: all(has_ended(int(x)) for x in (tmp_path / "ids").read_text().split()))
    finally:
        pool.close()


def test_close_ends_a_hung_call(tmp_path):
    pool, path = WorkerPool(jaxevo.Workers(1), None), tmp_path / "ids"
    futures = [pool.submit(create_fault("hang", path)) for _ in range(3)]
    wait_until(lambda: path.exists() and path.read_text().endswith("\n"))
    pool.close()
    assert all(future.done() for future in futures)
    wait_until(lambda: all(has_ended(int(x)) for x in path.read_text().split()))


def test_an_idle_process_that_was_killed_fails_no_call():
    pool = WorkerPool(jaxevo.Workers(1), "os.getpid()")
    try:
        namespace = {"os": os}
        os.kill(first := pool.submit(eval, namespace).result(), signal.SIGKILL)
        assert pool.submit(eval, namespace).result() != first
    finally:
        pool.close()


def test_workers_end_when_their_parent_is_killed():
    code = """if True:
        import os, time
        from jaxevo.evaluation.workers import WorkerPool, Workers
        pool = WorkerPool(Workers(1), None)
        pool.submit(lambda _: print(os.getpid(), flush=True) or time.sleep(600)).result()
    """
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], **streams) as parent:
        worker_id = int(parent.stdout.readline())
        parent.kill()
    wait_until(lambda: has_ended(worker_id))


def test_an_object_that_cannot_be_copied_is_named():
    with pytest.raises(TypeError, match=r"cannot copy the objective.*lock"):
        WorkerPool(jaxevo.Workers(1), threading.Lock())


@pytest.mark.parametrize(
    "settings", [{"count": 0}, {"count": 1.5}, {"timeout": 0}, {"timeout": "5"}, {"timeout": True}]
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        jaxevo.Workers(**settings)
