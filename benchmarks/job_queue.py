"""Measure `TrialQueue` with jobs that end in random order: `python -m benchmarks.job_queue`.

The parts are `bbob`, `typed`, `earlier` and `time`. The search was tuned on the seeds from 100 on.
"""

import argparse
import tempfile
import time

import jax
import numpy as np

import jaxevo
from benchmarks.bbob_surrogate_peers import BOUND, DIMENSION, FINAL_TARGET, RecordedProblem
from benchmarks.job_queue_problems import create_tour_problem, create_tuning_problem

TARGETS = np.logspace(2, -8, 51)
BOX = {"lower": -BOUND, "upper": BOUND}


def run_jobs(queue, objective, count, worker_count, seed, is_solved=lambda: False):
    """Each running job is equally likely to end next, as with exponential durations."""
    generator, running = np.random.default_rng(seed), []
    for remaining_count in range(count, 0, -1):
        running += queue.ask(min(worker_count, remaining_count) - len(running))
        trial = running.pop(generator.integers(len(running)))
        queue.tell(trial, objective(trial.params))
        if is_solved():
            break
    return queue


def measure_bbob_share(function, instance, worker_count):
    problem = RecordedProblem(function, instance)
    queue = jaxevo.TrialQueue(problem.sample_start(), jaxevo.adaptive(**BOX), key=instance)
    arguments = 100 * DIMENSION, worker_count, instance, lambda: problem.gaps[-1] <= FINAL_TARGET
    run_jobs(queue, problem, *arguments)
    return np.mean(min(problem.gaps) <= TARGETS)


def report_bbob(options):
    print(f"Share of 51 targets at 100 D, f{options.functions}, instances {options.instances}")
    for worker_count in (1, 8):
        shares = [
            np.mean([measure_bbob_share(function, x, worker_count) for x in options.instances])
            for function in options.functions
        ]
        print(f"  {worker_count} pending: {np.mean(shares):.3f}", np.round(shares, 2).tolist())


def print_quartiles(label, losses):
    low, median, high = np.percentile(losses, [25, 50, 75])
    print(f"  {label}: median {median:.3g} (quartiles {low:.3g}, {high:.3g})", flush=True)


def report_typed(options):
    for create_problem, count in ((create_tuning_problem, 300), (create_tour_problem, 400)):
        print(f"{create_problem.__name__}: loss after {count} evaluations, {options.seeds} seeds")
        problems = [(seed, *create_problem(seed)) for seed in range(options.seeds)]
        results = (
            jaxevo.minimize(objective, space, key=seed, evaluations=count, map=map, progress=False)
            for seed, space, objective in problems
        )
        print_quartiles("minimize", [result.fitness for result in results])
        for worker_count in (1, 8, 32):
            queues = (
                run_jobs(jaxevo.TrialQueue(space, key=seed), objective, count, worker_count, seed)
                for seed, space, objective in problems
            )
            print_quartiles(f"{worker_count} pending", [queue.best.fitness for queue in queues])


def create_rosenbrock_problem(seed):
    problem = RecordedProblem(8, seed + 1)
    return problem.sample_start(), lambda x: problem(x) - problem.optimum


def sample_earlier_models(params, seed, count):
    """Uniform samples: the initial population of `published`, without the start."""
    optimizer = jaxevo.published(count + 1, **({} if isinstance(params, dict) else BOX))
    queue = jaxevo.TrialQueue(params, optimizer, key=seed + 1000)
    return [trial.params for trial in queue.ask(count + 1)[1:]]


def report_earlier(options):
    for create_problem, bounds in ((create_tuning_problem, {}), (create_rosenbrock_problem, BOX)):
        print(f"{create_problem.__name__}: loss after 100 new trials with 8 pending")
        for earlier_count in (0, 3, 200):
            losses = []
            for seed in range(options.seeds):
                params, objective = create_problem(seed)
                queue = jaxevo.TrialQueue(params, jaxevo.adaptive(**bounds), key=seed)
                models = sample_earlier_models(params, seed, 200)[:earlier_count]
                queue.add(models, [*map(objective, models)])
                losses.append(run_jobs(queue, objective, 100, 8, seed).best.fitness)
            print_quartiles(f"{earlier_count} earlier trials", losses)


def measure_seconds(function, *args, **kwargs):
    start_time = time.process_time()
    return function(*args, **kwargs), time.process_time() - start_time


def report_time(options):
    """Run it alone, in a new process, so that nothing has been compiled."""
    jax.config.update("jax_enable_compilation_cache", False)
    cases = {
        "10 reals": (*create_rosenbrock_problem(0), BOX),
        "8 typed leaves": (*create_tuning_problem(0), {}),
    }
    for name, (params, objective, bounds) in cases.items():
        with tempfile.TemporaryDirectory() as directory:
            arguments = jaxevo.TrialQueue, params, jaxevo.adaptive(**bounds)
            queue, creation = measure_seconds(*arguments, directory=directory)
            first = measure_seconds(run_jobs, queue, objective, 1, 1, 0)[1]
            warmup = measure_seconds(run_jobs, queue, objective, 99, 8, 0)[1]
            steady = measure_seconds(run_jobs, queue, objective, 900, 8, 0)[1]
            queue, opening = measure_seconds(*arguments, directory=directory)
            replay = measure_seconds(queue.ask)[1]
        print(
            f"{name}, CPU time: creation {creation:.1f} s, first trial {first:.1f} s, next 99 "
            f"{warmup:.1f} s, then {steady / 900 * 1000:.2f} ms a trial; reopening 1,000 trials "
            f"{opening:.2f} s and their replay {replay:.1f} s"
        )


PARTS = {"time": report_time, "bbob": report_bbob, "typed": report_typed, "earlier": report_earlier}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--functions", type=int, nargs="+", default=[*range(1, 25)])
    parser.add_argument("--instances", type=int, nargs="+", default=[1])
    parser.add_argument("--seeds", type=int, default=20)
    parsed = parser.parse_args()
    for part in parsed.parts or PARTS:
        PARTS[part](parsed)
