import itertools
import os
import threading

import pytest

from jaxevo.benchmarking.cores import Job, run_concurrently


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)


def test_small_jobs_run_concurrently_and_return_in_order():
    second_has_run = threading.Event()

    def first():
        yield "early"
        yield second_has_run.wait(60)

    def second():
        second_has_run.set()
        yield "second"

    jobs = [Job(steps, True) for steps in (first(), second(), *([n] for n in range(7)))]
    with run_concurrently(jobs) as results:
        assert list(results) == [True, "second", *range(7)]


def test_a_large_job_finishes_before_the_next_is_created():
    log = []

    def jobs():
        for number in range(3):
            log.append("made")
            yield Job((log.append("ran") or number for _ in range(1)), False)

    with run_concurrently(jobs()) as results:
        assert list(results) == [0, 1, 2]
    assert log == ["made", "ran"] * 3


def test_an_error_stops_a_concurrent_infinite_job():
    jobs = [Job((1 / n for n in [0]), True), Job(itertools.count(), True)]
    with pytest.raises(ZeroDivisionError), run_concurrently(jobs) as results:
        next(results)
