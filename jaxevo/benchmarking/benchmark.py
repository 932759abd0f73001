"""Run every optimizer on every problem."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxevo.benchmarking.cores import Job, run_concurrently
from jaxevo.benchmarking.pairs import Cache, Pair, read_optimizer
from jaxevo.benchmarking.problem import Problem, StackedProblem, read_instances
from jaxevo.benchmarking.report import Report
from jaxevo.benchmarking.runs import INDICATOR_TARGETS, TARGETS, Runs, read_targets
from jaxevo.benchmarking.study import Study
from jaxevo.common import validation

_MAX_RUN_COUNT = 100_000  # of one optimizer on one problem, all in memory at once


def bench(
    optimizers: Mapping[str, Any],
    problems: Mapping[str, Any],
    *,
    evaluations: int | None = None,
    seeds: int | Sequence[int] = 5,
    targets: ArrayLike | Sequence[float] | None = None,
    out: str | os.PathLike[str] | None = None,
    callback: Callable[[Runs], Any] | None = None,
) -> Report:
    """Run optimizers × problems × seeds, at equal evaluations with rescoring counted.

    All the instances and seeds of a problem run at once under `vmap`. Problems that differ only in
    the values of arrays share their compiled programs, as do optimizers that differ only in their
    operators' numbers.

    >>> import jaxevo
    >>> from jaxevo.benchmarking import Problem
    >>> sphere = Problem(lambda x: x @ x, dimension=3, lower=-5, upper=5, optimum=0)
    >>> report = jaxevo.bench({"GA": jaxevo.published(16)}, {"sphere": sphere}, evaluations=800)
    >>> report.runs[0].fitness[..., -1].shape  # instances, seeds
    (1, 5)

    Args:
        optimizers: By name: an `Optimizer`, an evosax class or a partial of one, an
            `EvosaxOptimizer` or a `HostOptimizer`. The others are tested against the first.
        problems: By name: a `Problem`, anything with its attributes, or a list of instances.
        evaluations: The budget of every run. By default, each problem's own.
        seeds: How many, or which.
        targets: Gaps to the optimum. A run that reaches the last one is finished. By default
            `TARGETS`, or `INDICATOR_TARGETS` if every problem has an indicator.
        out: A directory for `Report.save`, to which runs are written as they finish. Runs that it
            already has are not repeated, and its other optimizers on the same problems are kept.
        callback: Called with the `Runs` of each optimizer on each problem, as they finish.
    """
    _check_names("optimizers", optimizers)
    _check_names("problems", problems)
    seeds = _read_seeds(seeds)
    all_instances = {name: read_instances(name, value) for name, value in problems.items()}
    if targets is None:
        has_indicators = all(each[0].has_indicator for each in all_instances.values())
        targets = INDICATOR_TARGETS if has_indicators else TARGETS
    suite, targets = [], read_targets(targets)
    for name, instances in all_instances.items():
        if len(instances) * len(seeds) > _MAX_RUN_COUNT:
            raise ValueError(f"Instances × seeds of {name!r} must be at most {_MAX_RUN_COUNT:,}.")
        budget = _resolve_budget(name, instances[0], evaluations)
        suite.append(StackedProblem.create(name, instances, seeds, budget, float(targets[-1])))

    # Every pair is validated before the first one runs.
    groups, cache = [], Cache()
    for label, value in optimizers.items():
        optimizer, start_time, pairs = read_optimizer(label, value), time.perf_counter(), []
        for problem in suite:
            with _name_pair_in_errors(label, problem.name):
                pairs.append(pair := Pair(label, optimizer, problem, cache))
                if out is not None:
                    pair.compute_entry()
        groups.append((pairs, time.perf_counter() - start_time))

    finished: dict[tuple[str, str], Runs] = {}
    with _open_study(out, [pair for pairs, _ in groups for pair in pairs], targets) as study:
        for pairs, setup_seconds in groups:  # one optimizer at a time, so that each is timed alone
            stopwatch = _Stopwatch(setup_seconds)
            with run_concurrently(_create_jobs(pairs, study, stopwatch)) as results:
                for runs in itertools.chain.from_iterable(results):
                    finished[runs.optimizer, runs.problem] = runs
                    if callback is not None:
                        callback(runs)
    return Report(tuple(finished[x] for x in itertools.product(optimizers, problems)), targets)


class _Stopwatch:
    """Splits the wall time among concurrent jobs: each takes the time since the last one ended."""

    def __init__(self, elapsed_seconds: float) -> None:
        self._start_time, self._lock = time.perf_counter() - elapsed_seconds, threading.Lock()

    def take_seconds(self) -> float:
        with self._lock:
            previous, self._start_time = self._start_time, time.perf_counter()
            return self._start_time - previous


def _create_jobs(
    pairs: list[Pair], study: Study | None, stopwatch: _Stopwatch
) -> Iterator[Job[Any]]:
    """Jobs that each end with a list of `Runs`, in the order of their first pairs."""
    stored = {x for x in pairs if study is not None and study.has_runs(x.compute_entry())}
    pending: dict[Hashable, list[Pair]] = {}
    for pair in pairs:
        if pair not in stored:
            pending.setdefault(pair.group_key, []).append(pair)
    group_sizes = Cache()
    for pair in pairs:
        if study is not None and pair in stored:
            yield Job(iter([[study.read_runs(pair.compute_entry())]]), is_small=True)
        elif (queue := pending[key := pair.group_key]) and queue[0] is pair:
            with _name_pair_in_errors(pair.label, pair.problem.name):
                size = group_sizes.get_or_create(key, pair.compute_group_size, len(queue))
            group, pending[key] = queue[:size], queue[size:]
            yield _create_group_job(group, size, study, stopwatch)


def _create_group_job(
    group: list[Pair], group_size: int, study: Study | None, stopwatch: _Stopwatch
) -> Job[list[Runs] | None]:
    """The job stores its runs without waiting for earlier jobs."""
    first = group[0]
    with _name_pair_in_errors(first.label, first.problem.name):
        job = first.create_job(group, group_size, study)

    def iterate_steps() -> Iterator[list[Runs] | None]:
        with _name_pair_in_errors(first.label, first.problem.name):
            while (traces := next(job.steps)) is None:
                yield None
        seconds, results = stopwatch.take_seconds() / len(group), []
        for pair, trace in zip(group, traces, strict=True):
            results.append(runs := pair.create_runs(trace, seconds))
            if study is not None:
                study.write_runs(pair.compute_entry(), runs)
        yield results

    return Job(iterate_steps(), job.is_small)


@contextlib.contextmanager
def _open_study(
    out: str | os.PathLike[str] | None, pairs: Sequence[Pair], targets: np.ndarray
) -> Iterator[Study | None]:
    """Lock the directory, and on any exit write the report of the runs that it then has."""
    if out is None:
        yield None
        return
    study = Study(directory := Path(os.path.expanduser(out)))
    with study.acquire_lock():
        study.extend_index([pair.compute_entry() for pair in pairs], targets)
        try:
            yield study
        except BaseException as error:
            if study.read_index()[0]:
                Report.load(directory).write_files(directory)
            error.add_note(f"Finished runs are in {directory}. To continue, repeat with that out.")
            raise
        Report.load(directory).write_files(directory)


@contextlib.contextmanager
def _name_pair_in_errors(label: str, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"This is optimizer {label!r} on problem {name!r}.")
        raise


def _check_names(name: str, value: Any) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(each, str) for each in value):
        raise TypeError(f'{name} must be a dict with string keys, as in {{"mine": ...}}.')
    if not value:
        raise ValueError(f"{name} is empty.")


def _read_seeds(seeds: Any) -> tuple[int, ...]:
    is_count = not hasattr(seeds, "__len__")
    count = validation.check_count("seeds", seeds if is_count else len(seeds))
    if count > _MAX_RUN_COUNT:
        raise ValueError(f"seeds must be at most {_MAX_RUN_COUNT:,}, but there are {count:,}.")
    seeds = range(count) if is_count else [validation.check_count("A seed", s, 0) for s in seeds]
    if len(set(seeds)) < count or max(seeds) >= 2**32:
        raise ValueError("seeds must all differ, and be below 2**32.")
    return tuple(seeds)


def _resolve_budget(name: str, problem: Problem, evaluations: int | None) -> int:
    budget = problem.evaluations if evaluations is None else evaluations
    if budget is None:
        raise ValueError(f"Problem {name!r} has no budget: pass evaluations= to bench.")
    if validation.check_count("evaluations", budget) >= 2**31:
        raise ValueError(f"evaluations must be below 2**31, but it is {budget}.")
    return int(budget)
