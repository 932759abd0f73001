"""Take one run through every kind of fault, each in a process of its own, and print the results.

This process only imports modules. Each attempt is a fork of it, which starts JAX for itself.
Where a kill lands may vary with the machine's load, but nothing in the report that is tested does.
"""

import gc
import hashlib
import json
import os
import random
import resource
import signal
import sys
import threading
import warnings
from pathlib import Path

import filelock
import jax

import jaxevo.loop.checkpointing  # noqa: F401
from tests.loop.common import get_snapshot, run_noisy, validate_distance

ROOT = Path(sys.argv[1])
DIRECTORY, REPORT_PATH = ROOT / "run", ROOT / "attempt.json"
EVERY, CHECKPOINT_EVERY, GENERATIONS = 5, 11, 250
LAST_CALL = 5  # An attempt that is to be killed ends by this callback, short of the limit.


def run_attempt(inject_fault=None, directory=DIRECTORY):
    """Run in a new process, which calls `inject_fault(generation, calls)` at each callback."""
    REPORT_PATH.write_text("{}")
    earlier_paths = _list_unfinished()
    if (child := os.fork()) == 0:
        try:
            _run_search(inject_fault, directory)
        except BaseException as error:
            _record_fields(error=str(error))
        os._exit(0)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finished = sorted(DIRECTORY.glob("checkpoint-0*/checkpoint.json"))
    return json.loads(REPORT_PATH.read_text()) | {
        "exit": exit_code,
        "was_saving": bool(_list_unfinished() - earlier_paths),
        "saved": finished and json.loads(finished[-1].read_text())["run"]["paused_at"],
    }


def _list_unfinished():
    return {path for path in DIRECTORY.glob("checkpoint-unfinished-*") if path.is_dir()}


def _record_fields(**fields):
    REPORT_PATH.write_text(json.dumps(json.loads(REPORT_PATH.read_text()) | fields))


def _run_search(inject_fault, directory):
    calls = []

    def callback(result):
        calls.append(result.generations)
        if inject_fault:
            inject_fault(result.generations, len(calls))

    result = run_noisy(
        generations=GENERATIONS,
        validate=validate_distance,
        callback=callback,
        every=EVERY,
        checkpoint_dir=directory,
        checkpoint_every=CHECKPOINT_EVERY if directory and inject_fault else None,
    )
    digest = hashlib.sha256(repr(get_snapshot(result)).encode()).hexdigest()
    _record_fields(digest=digest, stop_reason=result.stop_reason)


def _kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_after_delay(delay):
    def inject_fault(generation, calls):
        if calls == 3:
            threading.Timer(delay, _kill_process).start()
        if calls == LAST_CALL:
            threading.Event().wait()

    return inject_fault


def kill_in_a_callback(call):
    return lambda generation, calls: _kill_process() if calls == call else None


def kill_at_a_file_operation(count):
    """Counted from the creation of a save's directory. Over 25 pass before it is renamed."""
    seen = []

    def watch(event, args):
        begins_a_save = event == "os.mkdir" and "checkpoint-unfinished" in str(args[0])
        if begins_a_save or (seen and event in ("open", "os.rename", "os.remove", "os.rmdir")):
            seen.append(event)
            if len(seen) > count:
                _kill_process()

    def inject_fault(generation, calls):
        if calls == 1:
            sys.addaudithook(watch)
        if calls == LAST_CALL:
            _kill_process()

    return inject_fault


def send_signal(number):
    def inject_fault(generation, calls):
        if generation % CHECKPOINT_EVERY:
            _record_fields(signalled_at=generation)
            signal.raise_signal(number)

    return inject_fault


def fill_the_disk(generation, calls):
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))


if __name__ == "__main__":
    gc.disable()  # A collection in a fork would copy all of this process's objects.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    warnings.simplefilter("error", RuntimeWarning)
    cache_directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(ROOT / "cache"))
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rng = random.Random(0)
    kills = [kill_after_delay(rng.uniform(0, 0.1) ** 2 * 10) for _ in range(2)]
    kills += [kill_at_a_file_operation(count) for count in rng.sample(range(1, 26), 2)]
    kills += [kill_at_a_file_operation(count) for count in rng.sample(range(26, 90), 2)]
    kills += [kill_in_a_callback(rng.randint(1, LAST_CALL))]
    rng.shuffle(kills)

    report = {
        "uninterrupted": run_attempt(directory=None),
        "kills": [run_attempt(kill) for kill in kills],
    }
    report["terminated"] = run_attempt(send_signal(signal.SIGTERM))
    report["interrupted"] = run_attempt(send_signal(signal.SIGINT))
    report["full"] = run_attempt(fill_the_disk)
    with filelock.FileLock(DIRECTORY / "lock"):
        report["concurrent"] = run_attempt()
    report["resumed"] = run_attempt()
    report["left"] = sorted(path.name for path in DIRECTORY.glob("checkpoint-*"))
    print(json.dumps(report))
