"""pymoo's NSGA-II and NSGA-III with their default operators, for benchmarks/pareto.py."""

from pathlib import Path

import cocoex
import numpy as np
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.core.problem import Problem
from pymoo.problems import get_problem
from pymoo.util.ref_dirs import get_reference_directions

EVALUATIONS = 20_000
BBOB_DIMENSION = 10
# For each number of objectives, the lattice of NSGA-III with at least 100 directions.
PARTITION_COUNTS = {2: 99, 3: 13, 4: 7, 5: 5}


def get_directions(objective_count):
    partition_count = PARTITION_COUNTS[objective_count]
    return get_reference_directions("das-dennis", objective_count, n_partitions=partition_count)


def get_coco_problem(function, instance):
    options = f"dimensions:{BBOB_DIMENSION} function_indices:{function}"
    return cocoex.Suite("bbob-biobj", f"instances:{instance}", options)[0]


class CocoProblem(Problem):
    def __init__(self, function, instance):
        super().__init__(n_var=BBOB_DIMENSION, n_obj=2, xl=-5.0, xu=5.0)
        self.coco_problem = get_coco_problem(function, instance)

    def _evaluate(self, points, out):
        out["F"] = np.array([self.coco_problem(point) for point in points])


def create_problem(family, number, variant):
    """`variant` is the instance of a bbob-biobj function, and otherwise the objective count."""
    if family == "biobj":
        return CocoProblem(number, variant)
    if family == "zdt":
        return get_problem(f"zdt{number}")
    dimension = variant - 1 + {1: 5, 7: 20}.get(number, 10)
    return get_problem(f"dtlz{number}", n_var=dimension, n_obj=variant)


def run_peer(name, case, seed, cache_directory):
    """The objectives of the whole last population. A run is stored, and never repeated."""
    path = Path(cache_directory, "-".join(map(str, (name, *case, seed))) + ".npy")
    if not path.exists():
        problem = create_problem(*case)
        directions = get_directions(problem.n_obj)
        algorithm = NSGA2(len(directions)) if name == "NSGA-II" else NSGA3(directions)
        algorithm.setup(problem, termination=("n_eval", EVALUATIONS), seed=seed).run()
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, algorithm.pop.get("F"))
    return np.load(path)
