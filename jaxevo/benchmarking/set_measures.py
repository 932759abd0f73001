"""The indicators that score a run by its set of solutions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from jax.typing import ArrayLike

from jaxevo.benchmarking.indicators import compute_hypervolume, compute_igd_plus
from jaxevo.common import pytrees, validation
from jaxevo.common.peaks import ACCURACY_LEVELS, count_distinct_optima
from jaxevo.common.pytrees import PyTree
from jaxevo.optimizers.pareto import Direction, parse_directions

_REFERENCE_MARGIN = 0.1  # beyond the nadir, as a fraction of each objective's range on the front
_FRONT_SIZE = 1000  # of IGD+
# With more objectives, a sample of this size would understate the hypervolume of the front.
_DENSE_FRONT_SIZE, _MAX_DENSE_OBJECTIVE_COUNT = 20_000, 3
_MAX_HYPERVOLUME_OBJECTIVE_COUNT = 6  # Its time grows exponentially with their number.


class Indicator(Protocol):
    """The quality of a set as one number, which `bench` records in place of a fitness."""

    @property
    def name(self) -> str: ...

    @property
    def maximize(self) -> bool: ...

    @property
    def optimum(self) -> float | None:
        """The best value, if it is known. Targets are gaps to it."""
        ...

    def compute_value(
        self, solutions: PyTree, scores: np.ndarray, directions: Sequence[Direction]
    ) -> float:
        """Of a `Result`'s two fields, which may have no rows, and a direction for each score."""
        ...


@dataclasses.dataclass(frozen=True, eq=False)
class Hypervolume:
    """The volume between the scores and `reference`, with each objective in units of `scale`."""

    reference: ArrayLike | Sequence[float]
    scale: ArrayLike | Sequence[float] = 1.0
    optimum: float | None = None
    name, maximize = "hypervolume", True

    def compute_value(
        self, solutions: PyTree, scores: np.ndarray, directions: Sequence[Direction]
    ) -> float:
        scale = _read_scale(self.scale, len(directions))
        volume = compute_hypervolume(scores, np.asarray(self.reference), directions)
        return volume / float(scale.prod())


@dataclasses.dataclass(frozen=True, eq=False)
class IgdPlus:
    """IGD+ to the points in `front`, with each objective in units of `scale`."""

    front: ArrayLike
    scale: ArrayLike | Sequence[float] = 1.0
    name, maximize, optimum = "IGD+", False, 0.0

    def compute_value(
        self, solutions: PyTree, scores: np.ndarray, directions: Sequence[Direction]
    ) -> float:
        scale, front = _read_scale(self.scale, len(directions)), np.asarray(self.front)
        if front.dtype.kind not in "iuf":
            raise TypeError(f"front must be an array of numbers, but it is {self.front!r:.100}.")
        # `compute_igd_plus` reports a front of any other shape.
        front = front / scale if front.shape[1:] == scale.shape else front
        return compute_igd_plus(scores / scale, front, directions)


@dataclasses.dataclass(frozen=True, eq=False)
class PeakRatio:
    """The fraction of the global optima in the set, as a mean over `accuracy_levels`.

    Attributes:
        best_fitness: The objective's value at its global optima.
        optimum_count: Their number.
        radius: The Euclidean distance up to which two solutions are one optimum.
        accuracy_levels: The errors in the fitness up to which a solution counts.
    """

    best_fitness: float
    optimum_count: int
    radius: float = 0.01
    accuracy_levels: Sequence[float] = ACCURACY_LEVELS
    name, maximize, optimum = "peak ratio", True, 1.0

    def __post_init__(self) -> None:
        validation.check_count("optimum_count", self.optimum_count)
        if not math.isfinite(self.best_fitness):
            raise ValueError(f"best_fitness must be finite, but it is {self.best_fitness}.")
        for name, value in (("radius", self.radius), ("accuracy_levels", self.accuracy_levels)):
            if not np.size(value) or not np.all(np.isfinite(value) & (np.asarray(value) > 0)):
                raise ValueError(f"{name} must be positive and finite, but it is {value}.")

    def compute_value(
        self, solutions: PyTree, scores: np.ndarray, directions: Sequence[Direction]
    ) -> float:
        if not len(scores):
            return 0.0
        arrays = pytrees.get_arrays(solutions)
        if any(array.shape[:1] != scores.shape for array in arrays):
            raise ValueError("PeakRatio needs params in which every array is searched.")
        points = np.hstack([np.asarray(x, float).reshape(len(scores), -1) for x in arrays])
        errors = (scores.astype(float) - self.best_fitness) * (-1 if "max" in directions else 1)
        counts = count_distinct_optima(points, errors, self.radius, self.accuracy_levels)
        return float(np.minimum(counts, self.optimum_count).mean() / self.optimum_count)


def check_indicator(indicator: Any, directions: Sequence[Direction] | None) -> None:
    """Raise unless `indicator` can score a problem with these `directions`, or a scalar one."""
    count = 1 if directions is None else len(parse_directions(directions))
    if indicator is None:
        if directions is not None:
            raise ValueError(
                "A problem with directions needs an indicator: Hypervolume(reference) or "
                "IgdPlus(front)."
            )
        return
    if not all(hasattr(indicator, x) for x in ("name", "maximize", "optimum", "compute_value")):
        raise TypeError(
            "indicator must be a Hypervolume, an IgdPlus, a PeakRatio, or an object with name, "
            f"maximize, optimum and compute_value, but it is {indicator!r:.100}."
        )
    if indicator.optimum is not None and not np.isfinite(indicator.optimum):
        raise ValueError(f"The indicator's optimum must be finite, not {indicator.optimum}.")
    if isinstance(indicator, PeakRatio) and directions is not None:
        raise ValueError("PeakRatio is for one objective, so it cannot go with directions.")
    if isinstance(indicator, Hypervolume | IgdPlus):
        if directions is None:
            raise ValueError(f"The indicator {indicator.name} needs the problem's directions.")
        indicator.compute_value(None, np.zeros((0, count)), directions)  # checks the shapes


def create_indicators(problem: Any) -> dict[str, Indicator]:
    """By name, the indicators that the attributes of a built-in problem define, default first."""
    indicators: list[Indicator] = []
    if hasattr(problem, "optimum_count") and hasattr(problem, "radius"):
        indicators.append(PeakRatio(problem.optimum, problem.optimum_count, problem.radius))
    elif hasattr(problem, "ideal") and hasattr(problem, "nadir"):
        scale, has_front = problem.nadir - problem.ideal, getattr(problem, "front_sampler", None)
        volume = Hypervolume(problem.nadir + _REFERENCE_MARGIN * scale, abs(scale))
        if has_front and len(scale) <= _MAX_DENSE_OBJECTIVE_COUNT:
            front = problem.sample_front(_DENSE_FRONT_SIZE)
            optimum = volume.compute_value(None, front, problem.directions)
            volume = dataclasses.replace(volume, optimum=optimum)
        if not has_front or len(scale) <= _MAX_HYPERVOLUME_OBJECTIVE_COUNT:
            indicators.append(volume)
        if has_front:
            indicators.append(IgdPlus(problem.sample_front(_FRONT_SIZE), abs(scale)))
    return {indicator.name: indicator for indicator in indicators}


def _read_scale(given: Any, count: int) -> np.ndarray:
    scale = np.asarray(given, float)
    if scale.shape not in ((), (count,)) or not np.all(np.isfinite(scale) & (scale > 0)):
        raise ValueError(f"scale must be 1 or {count} positive, finite numbers, but it is {given}.")
    return np.broadcast_to(scale, count)
