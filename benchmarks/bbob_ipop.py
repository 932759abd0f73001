"""IPOP-CMA-ES from the `cma` package on `ioh`'s BBOB functions, as a peer for benchmarks.bbob."""

import cma
import ioh
import numpy as np

FINAL_TARGET = 1e-8


def run_ipop(function, dimension, instance, seed, budget, step=2.0, size_factor=1):
    """The least gap to the optimum after each evaluation.

    As in its authors' BBOB runs there are no bounds, each start is uniform in [-4, 4], and each
    restart doubles the population. `size_factor` multiplies the first, default population.
    """
    problem = ioh.get_problem(function, instance, dimension)
    random = np.random.default_rng([function, instance, seed])
    size, gaps = size_factor * (4 + int(3 * np.log(dimension))), []
    best = np.inf
    while len(gaps) < budget and best > FINAL_TARGET:
        options = {"popsize": size, "seed": int(random.integers(1, 2**31)), "verbose": -9}
        strategy = cma.CMAEvolutionStrategy(random.uniform(-4, 4, dimension), step, options)
        while len(gaps) < budget and best > FINAL_TARGET and not strategy.stop():
            points = strategy.ask()
            values = problem(np.array(points))
            strategy.tell(points, values)
            gaps.extend(value - problem.optimum.y for value in values)
            best = min(best, *gaps[-size:])
        size *= 2
    return np.minimum.accumulate(np.pad(gaps, (0, budget), "edge")[:budget])
