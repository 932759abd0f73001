"""Certified results reached on NIST's nonlinear regression files, beside pycma and Nelder-Mead.

python -m benchmarks.nist DIRECTORY [--seeds 9] [--optimizers adaptive ...]

Each file is fitted from both of its starts, in float64, with 20,000 evaluations and no bounds. A
run succeeds if its residual sum of squares (RSS) matches the certified one to six digits.
"""

import argparse
import functools
from pathlib import Path

import cma
import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxevo
from benchmarks.nist_problems import MODELS, read_regression
from benchmarks.timing import describe_machine, print_table

EVALUATIONS = 20_000
RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-20  # Lanczos1's certified RSS, 1.4e-25, is the rounding error of its data
CMA_STEP, CMA_RESTARTS = 0.3, 9


def compute_host_rss(regression, params):
    with np.errstate(all="ignore"):
        rss = float(regression.compute_rss(np, np.asarray(params)))
    return rss if np.isfinite(rss) else np.finfo(float).max


@functools.cache
def create_objective(regression):
    """Return one function for each file, so that all of its runs share a compiled program."""
    return lambda params: regression.compute_rss(jnp, params)


def run_adaptive(regression, start, seed):
    objective = create_objective(regression)
    return jaxevo.minimize(objective, start, key=seed, evaluations=EVALUATIONS).best


def run_pycma(regression, start, seed):
    """Run IPOP-CMA-ES with deviations in proportion to the start, and no early stop on the RSS."""
    options = {"CMA_stds": abs(start), "maxfevals": EVALUATIONS, "tolfun": 0, "tolfunhist": 0}
    options |= {"seed": seed + 1, "verbose": -9}
    evaluations = []

    def record_rss(params):
        evaluations.append((compute_host_rss(regression, params), np.array(params)))
        return evaluations[-1][0]

    with np.errstate(all="ignore"):
        cma.fmin2(record_rss, start, CMA_STEP, options, restarts=CMA_RESTARTS)
    return min(evaluations[:EVALUATIONS], key=lambda pair: pair[0])[1]


def run_nelder_mead(regression, start, seed):
    """Run it without tolerances, so that it may use the whole budget. It is deterministic."""
    options = {"maxfev": EVALUATIONS, "maxiter": EVALUATIONS, "xatol": 0, "fatol": 0}
    objective = functools.partial(compute_host_rss, regression)
    return optimize.minimize(objective, start, method="Nelder-Mead", options=options).x


OPTIMIZERS = {"adaptive": run_adaptive, "pycma": run_pycma, "Nelder-Mead": run_nelder_mead}


def measure_successes(run, regressions, seed_count):
    """Return booleans of shape (files, starts, seeds)."""

    def is_success(regression, start, seed):
        limit = regression.certified_rss * (1 + RELATIVE_TOLERANCE) + ABSOLUTE_TOLERANCE
        return compute_host_rss(regression, run(regression, start, seed)) <= limit

    seeds = range(1 if run is run_nelder_mead else seed_count)
    return np.array(
        [
            [[is_success(regression, start, seed) for seed in seeds] for start in regression.starts]
            for regression in regressions
        ]
    )


def summarize_successes(name, regressions, successes):
    totals = successes.sum((0, 1))
    failures = (
        f"{regressions[file].name}/{start + 1} ({np.sum(~successes[file, start])})"
        for file, start in np.argwhere(~successes.all(2))
    )
    return {
        "Optimizer": name,
        f"Median of {successes[..., 0].size}": f"{np.median(totals):g}",
        "For each seed": " ".join(map(str, totals)),
        "Failures, as file/start (seeds)": ", ".join(failures),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory with NIST's .dat files")
    parser.add_argument("--seeds", type=int, default=9)
    parser.add_argument("--optimizers", nargs="+", default=list(OPTIMIZERS), choices=OPTIMIZERS)
    options = parser.parse_args(arguments)
    paths = [options.directory / f"{name}.dat" for name in MODELS]
    if missing := [path.name for path in paths if not path.is_file()]:
        parser.error(f"{options.directory} lacks {', '.join(missing)}.")
    jax.config.update("jax_enable_x64", True)
    print(describe_machine(), end="\n\n")
    regressions = [read_regression(path) for path in paths]
    print_table(
        summarize_successes(
            name, regressions, measure_successes(OPTIMIZERS[name], regressions, options.seeds)
        )
        for name in options.optimizers
    )


if __name__ == "__main__":
    main()
