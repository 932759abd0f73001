"""The CEC 2013 niching suite, and the competition's count of the global optima that were found."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxevo.common.peaks import ACCURACY_LEVELS, count_distinct_optima
from jaxevo.common.validation import check_integer
from jaxevo.problems import multimodal_functions as functions
from jaxevo.problems.multimodal_functions import COMPOSITIONS, Composition

_IOH_DATA_PATH = "static/cec_transformations/2013"


class _Definition(NamedTuple):
    function: Callable[[jax.Array], jax.Array] | Composition
    dimension: int
    evaluations: int
    optimum_count: int
    optimum: float = 0.0
    lower: Any = -5.0
    upper: Any = 5.0
    radius: float = 0.01


_DEFINITIONS = (
    _Definition(functions.compute_uneven_trap, 1, 50_000, 2, 200.0, 0, 30),
    _Definition(functions.compute_equal_maxima, 1, 50_000, 5, 1.0, 0, 1),
    _Definition(functions.compute_decreasing_maxima, 1, 50_000, 1, 1.0, 0, 1),
    _Definition(functions.compute_himmelblau, 2, 50_000, 4, 200.0, -6, 6),
    _Definition(
        functions.compute_camel_back, 2, 50_000, 2, 1.031628453489877, (-1.9, -1.1), (1.9, 1.1), 0.5
    ),
    _Definition(functions.compute_shubert, 2, 200_000, 18, 186.7309088310239, -10, 10, 0.5),
    _Definition(functions.compute_vincent, 2, 200_000, 36, 1.0, 0.25, 10, 0.2),
    _Definition(functions.compute_shubert, 3, 400_000, 81, 2709.093505572820, -10, 10, 0.5),
    _Definition(functions.compute_vincent, 3, 400_000, 216, 1.0, 0.25, 10, 0.2),
    _Definition(functions.compute_modified_rastrigin, 2, 200_000, 12, -2.0, 0, 1),
    _Definition(COMPOSITIONS[0], 2, 200_000, 6),
    _Definition(COMPOSITIONS[1], 2, 200_000, 8),
    _Definition(COMPOSITIONS[2], 2, 200_000, 6),
    _Definition(COMPOSITIONS[2], 3, 400_000, 6),
    _Definition(COMPOSITIONS[3], 3, 400_000, 8),
    _Definition(COMPOSITIONS[2], 5, 400_000, 6),
    _Definition(COMPOSITIONS[3], 5, 400_000, 8),
    _Definition(COMPOSITIONS[2], 10, 400_000, 6),
    _Definition(COMPOSITIONS[3], 10, 400_000, 8),
    _Definition(COMPOSITIONS[3], 20, 400_000, 8),
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Multimodal:
    """An objective to maximize, which has `optimum_count` global optima of the value `optimum`."""

    function: int = field(metadata={"static": True})
    shifts: Any = None  # (optimum_count, dimension): the global optima of a composition function
    rotations: Any = None  # (optimum_count, dimension, dimension)

    maximize = True

    @property
    def _definition(self) -> _Definition:
        return _DEFINITIONS[self.function - 1]

    @property
    def dimension(self) -> int:
        return self._definition.dimension

    @property
    def evaluations(self) -> int:
        """The competition's budget."""
        return self._definition.evaluations

    @property
    def optimum(self) -> float:
        return self._definition.optimum

    @property
    def optimum_count(self) -> int:
        return self._definition.optimum_count

    @property
    def radius(self) -> float:
        """The distance within which the competition counts two points as one optimum."""
        return self._definition.radius

    @property
    def lower(self) -> np.ndarray:
        return np.full(self.dimension, self._definition.lower, float)

    @property
    def upper(self) -> np.ndarray:
        return np.full(self.dimension, self._definition.upper, float)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """The value at one point. The accuracy levels need float64."""
        x, function = jnp.asarray(x), self._definition.function
        if x.shape != (self.dimension,):
            raise ValueError(f"x has shape {x.shape}, but the dimension is {self.dimension}.")
        x = x if x.dtype == jnp.float64 else x.astype(jnp.float32)
        if isinstance(function, Composition):
            return function.compute_value(x, self.shifts, self.rotations)
        return function(x)


def cec2013_niching(
    function: int, instance: int = 0, data_directory: str | os.PathLike[str] | None = None
) -> Multimodal:
    """One of the 20 functions of the CEC 2013 niching competition.

    Args:
        function: From 1 to 20. From 11 on, they are compositions of shifted components.
        instance: 0 for the competition's shifts and rotations, which are read from files. Any
            other number is the seed of new ones. Functions 1 to 10 have only instance 0.
        data_directory: The competition's `optima.dat` and `CF*_M_D*.dat`. By default, the copies
            in the installed package `ioh`.
    """
    function = check_integer("function", function, 1, len(_DEFINITIONS))
    composition, dimension, _, count, *_ = _DEFINITIONS[function - 1]
    if not isinstance(composition, Composition):
        check_integer(f"instance of function {function}", instance, 0, 0)
        return Multimodal(function)
    rotations = np.tile(np.eye(dimension), (count, 1, 1))
    if check_integer("instance", instance, 0):
        generator = np.random.default_rng([function, instance])
        shifts = generator.uniform(-5, 5, (count, dimension))
        if composition.is_rotated:
            rotations = np.linalg.qr(generator.normal(size=rotations.shape)).Q
        return Multimodal(function, shifts, rotations)
    directory = _find_ioh_data() if data_directory is None else Path(data_directory)
    if composition.is_rotated:
        path = directory / f"CF{COMPOSITIONS.index(composition) + 1}_M_D{dimension}.dat"
        rotations = _read_matrix(path, count * dimension, dimension).reshape(rotations.shape)
    return Multimodal(function, _read_matrix(directory / "optima.dat", count, dimension), rotations)


def _find_ioh_data() -> Path:
    spec = importlib.util.find_spec("ioh")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            "Functions 11 to 20 need the competition's data: run `pip install ioh`, or pass "
            "data_directory. With instance=1 or more, they need no data."
        )
    return Path(spec.origin).parent / _IOH_DATA_PATH


def _read_matrix(path: Path, row_count: int, column_count: int) -> np.ndarray:
    """The upper left block of a table of numbers."""
    message = f"{path} must have at least {row_count} rows of {column_count} finite numbers"
    try:
        matrix = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")[:row_count, :column_count]
    except ValueError as error:
        raise ValueError(f"{message}: {error}") from None
    if matrix.shape != (row_count, column_count) or not np.isfinite(matrix).all():
        raise ValueError(f"{message}.")
    return matrix


def count_peaks(
    problem: Multimodal,
    solutions: ArrayLike,
    scores: ArrayLike,
    accuracy_levels: Sequence[float] = ACCURACY_LEVELS,
) -> np.ndarray:
    """For each accuracy level, the number of distinct global optima among `solutions`.

    By the competition's rule, the solutions are taken from best to worst. One counts if no better
    counted one is within `problem.radius`, and its score is within the level of the optimum.
    """
    points, values = np.asarray(solutions, float), np.asarray(scores, float)
    if values.ndim != 1 or points.shape != (len(values), problem.dimension):
        raise ValueError(
            f"solutions and scores must have the shapes (n, {problem.dimension}) and (n,), but "
            f"they have {points.shape} and {values.shape}."
        )
    errors = problem.optimum - values
    counts = count_distinct_optima(points, errors, problem.radius, accuracy_levels)
    return np.minimum(counts, problem.optimum_count)


def compute_peak_ratio(
    problem: Multimodal,
    solutions: ArrayLike,
    scores: ArrayLike,
    accuracy_levels: Sequence[float] = ACCURACY_LEVELS,
) -> float:
    """The fraction of the global optima that are in `solutions`, averaged over the levels."""
    counts = count_peaks(problem, solutions, scores, accuracy_levels)
    return float(counts.mean() / problem.optimum_count)
