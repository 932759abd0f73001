"""The peers of benchmarks.bbob_surrogate, each with its default settings, on `ioh`'s BBOB."""

import contextlib
import time
import warnings

import ioh
import numpy as np

DIMENSION, BOUND, FINAL_TARGET = 10, 5.0, 1e-8


class BudgetSpentError(Exception):
    pass


class RecordedProblem:
    """A BBOB instance that records the gap to the optimum at each evaluation."""

    def __init__(self, function, instance, dimension=DIMENSION):
        self._problem, self.gaps = ioh.get_problem(function, instance, dimension), []
        self.optimum, self.dimension = self._problem.optimum.y, dimension
        self.generator = np.random.default_rng([function, instance])

    def __call__(self, x):
        value = self._problem(np.asarray(x, np.float64))
        self.gaps.append(value - self.optimum)
        return value

    def sample_start(self):
        return self.generator.uniform(-4, 4, self.dimension)

    def get_lowest_gaps(self, budget):
        return np.minimum.accumulate(np.pad(self.gaps, (0, budget), "edge")[:budget])


def run_lq_cma(problem, budget):
    """As in its author's BBOB runs: no bounds, a step size of 2, and IPOP restarts."""
    import cma

    def evaluate_point(x):
        if len(problem.gaps) >= budget or (problem.gaps and problem.gaps[-1] <= FINAL_TARGET):
            raise BudgetSpentError
        return problem(x)

    options = {"seed": int(problem.generator.integers(1, 2**31)), "verbose": -9}
    with contextlib.suppress(BudgetSpentError):
        cma.fmin_lq_surr2(evaluate_point, problem.sample_start, 2.0, options, restarts=9)


def run_optuna(sampler_name, problem, budget):
    import optuna

    def evaluate_trial(trial):
        names = (f"x{index}" for index in range(problem.dimension))
        return problem([trial.suggest_float(name, -BOUND, BOUND) for name in names])

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = getattr(optuna.samplers, sampler_name)(seed=int(problem.generator.integers(2**31)))
    optuna.create_study(sampler=sampler).optimize(evaluate_trial, n_trials=budget)


PEERS = {
    "lq-CMA-ES": run_lq_cma,
    "Optuna TPE": lambda *args: run_optuna("TPESampler", *args),
    "Optuna GP": lambda *args: run_optuna("GPSampler", *args),
}


def load_peer_run(cache, name, function, instance, budget):
    """The lowest gap after each evaluation, and the CPU seconds for each evaluation."""
    path = cache / f"{name}_f{function}_i{instance}_{budget}.npz"
    if not path.exists():
        problem, start_time = RecordedProblem(function, instance), time.process_time()
        with warnings.catch_warnings(action="ignore"):
            PEERS[name](problem, budget)
        seconds = (time.process_time() - start_time) / len(problem.gaps)
        np.savez(path, gaps=problem.get_lowest_gaps(budget), seconds=seconds)
    with np.load(path) as stored:
        return stored["gaps"], float(stored["seconds"])
