"""The gap to the optimum on mixed-integer linear programs, scored as black boxes.

    python -m benchmarks.mixed_integer

Each program has bits, and reals from 0 to 1. Each seed has its own instance, whose optimum is
that of `scipy.optimize.milp`. The peer is scipy's `differential_evolution` with its default
population, and without the gradient search at its end.
"""

import argparse
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxevo
from benchmarks.timing import print_table

TOLERANCE = 1e-5  # of a constraint, since jaxevo computes it in float32


class Program(NamedTuple):
    """Minimize `costs @ x` where `matrix @ x <= limits`. The bits come first in x."""

    costs: np.ndarray
    matrix: np.ndarray
    limits: np.ndarray
    bit_count: int

    @property
    def integrality(self):
        return np.arange(len(self.costs)) < self.bit_count


def create_unit_commitment(generator, count=8):
    """Power plants meet a demand. One that is on has a fixed cost, and a minimum load of 30%."""
    capacities, identity = generator.uniform(0.5, 1.5, count), np.eye(count)
    costs = np.r_[generator.uniform(1, 5, count), generator.uniform(5, 12, count) * capacities]
    supply = np.r_[np.zeros(count), -capacities]
    matrix = np.r_[np.c_[-identity, identity], np.c_[0.3 * identity, -identity], [supply]]
    return Program(costs, matrix, np.r_[np.zeros(2 * count), -0.45 * capacities.sum()], count)


def create_facility_location(generator, site_count=4, client_count=5):
    """Open sites ship to clients, each up to 60% of the total demand."""
    demands, sites = generator.uniform(0.5, 1, client_count), np.eye(site_count)
    shipping = generator.uniform(0, 3, site_count * client_count)
    loads = np.c_[-0.6 * demands.sum() * sites, np.kron(sites, np.ones(client_count))]
    deliveries = np.pad(np.tile(-np.eye(client_count), site_count), ((0, 0), (site_count, 0)))
    costs = np.r_[generator.uniform(2, 4, site_count), shipping]
    limits = np.r_[np.zeros(site_count), -demands]
    return Program(costs, np.r_[loads, deliveries], limits, site_count)


def create_mixed_knapsack(generator, count=12, resource_count=5):
    """Whole and divisible items share several resources."""
    weights = generator.uniform(0, 1, (resource_count, 2 * count))
    return Program(-generator.uniform(1, 2, 2 * count), weights, 0.4 * weights.sum(1), count)


def create_lot_sizing(generator, count=10):
    """Production has a setup cost in each period, and stock a holding cost until the end."""
    demands, identity = generator.uniform(0.1, 0.5, count), np.eye(count)
    costs = np.r_[generator.uniform(1, 3, count), 1 + 0.5 * np.arange(count, 0, -1)]
    matrix = np.r_[np.c_[-identity, identity], np.c_[0 * identity, -np.tri(count)]]
    return Program(costs, matrix, np.r_[np.zeros(count), -demands.cumsum()], count)


FAMILIES = {
    "Unit commitment": create_unit_commitment,
    "Facility location": create_facility_location,
    "Mixed knapsack": create_mixed_knapsack,
    "Lot sizing": create_lot_sizing,
}


def run_jaxevo(program, evaluation_count, seed):
    costs, matrix, limits = (jnp.asarray(each, jnp.float32) for each in program[:3])
    real_count = len(costs) - program.bit_count
    result = jaxevo.minimize(
        lambda x: costs @ jnp.concatenate(x, dtype=float),
        (jaxevo.binary(program.bit_count), jaxevo.real(0, 1, real_count)),
        constraints=lambda x: matrix @ jnp.concatenate(x, dtype=float) - limits,
        evaluations=evaluation_count,
        key=seed,
    )
    return np.concatenate(result.best, dtype=float)


def run_differential_evolution(program, evaluation_count, seed):
    gene_count = len(program.costs)
    return optimize.differential_evolution(
        lambda x: program.costs @ x,
        [(0, 1)] * gene_count,
        constraints=optimize.LinearConstraint(program.matrix, ub=program.limits),
        integrality=program.integrality,
        maxiter=evaluation_count // (15 * gene_count) - 1,
        tol=0,
        polish=False,
        rng=seed,
    ).x


def compute_gap(program, x):
    """It is inf for an infeasible point."""
    costs, matrix, limits, _ = program
    optimum = optimize.milp(
        costs,
        integrality=program.integrality,
        bounds=optimize.Bounds(0, 1),
        constraints=optimize.LinearConstraint(matrix, ub=limits),
        options={"mip_rel_gap": 0},
    ).fun
    is_feasible = (matrix @ x <= limits + TOLERANCE).all()
    return max(0, costs @ x - optimum) / abs(optimum) if is_feasible else np.inf


def measure_gaps(family, evaluation_count, seed_count):
    row = {"Program": family, "Evaluations": f"{evaluation_count:,}"}
    programs = [FAMILIES[family](np.random.default_rng([1, x])) for x in range(seed_count)]
    for name, run in {"`adaptive`": run_jaxevo, "DE": run_differential_evolution}.items():
        gaps = [compute_gap(x, run(x, evaluation_count, i)) for i, x in enumerate(programs)]
        row[f"{name}, median"] = f"{np.median(gaps):.1%}".replace("inf%", "infeasible")
        row[f"{name}, within 0.1%"] = int(np.sum(np.less(gaps, 1e-3)))
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, nargs="+", default=[4000, 40_000])
    parser.add_argument("--seeds", type=int, default=11)
    options = parser.parse_args()
    print_table(measure_gaps(x, n, options.seeds) for x in FAMILIES for n in options.evaluations)


if __name__ == "__main__":
    main()
