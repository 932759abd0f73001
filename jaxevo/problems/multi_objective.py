"""The ZDT, DTLZ and bbob-biobj benchmark problems, whose objectives are all minimised."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # Its subpackages load on first use.
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxevo.common.validation import check_choice, check_integer
from jaxevo.problems.bbob import BBOB, bbob

MAX_OBJECTIVE_COUNT = 10
_ZDT_DIMENSIONS = {1: 30, 2: 30, 3: 30, 4: 10, 6: 10}
_ZDT6_MINIMUM = 0.2807753191  # of the first objective
_DTLZ_DISTANCE_SIZES = {1: 5, 2: 10, 3: 10, 4: 10, 5: 10, 6: 10, 7: 20}  # genes
_DTLZ4_EXPONENT = 100
_BBOB_PAIRS = [*itertools.combinations_with_replacement((1, 2, 6, 8, 13, 14, 15, 17, 20, 21), 2)]
# COCO's instance k pairs the BBOB instances 2k + 1 and 2k + 2, apart from these.
_IRREGULAR_INSTANCES = {1: (2, 4), 2: (3, 5), 9: (19, 21), 15: (31, 34)}
_MAX_BIOBJ_INSTANCE = 15
_GRID_SIZE = 100_001  # on which the optimal intervals of a disconnected front are found


@dataclass(frozen=True, eq=False)
class MultiObjectiveProblem:
    """`problem(x)` is the vector of objectives at one point between `lower` and `upper`."""

    name: str
    objective: Callable[[ArrayLike], Array]
    lower: np.ndarray
    upper: np.ndarray
    ideal: np.ndarray  # the lowest value of each objective on the Pareto front
    nadir: np.ndarray  # and the highest
    front_sampler: Callable[[int], np.ndarray] | None = None

    def __call__(self, x: ArrayLike) -> Array:
        if jnp.shape(x) != self.lower.shape:
            raise ValueError(
                f"x must have shape {self.lower.shape}, but it has {jnp.shape(x)}. "
                "Use jax.vmap for several points."
            )
        return self.objective(x)

    @property
    def dimension(self) -> int:
        return len(self.lower)

    @property
    def directions(self) -> tuple[str, ...]:
        """The first argument of `jaxevo.pareto`."""
        return ("min",) * len(self.ideal)

    def sample_front(self, count: int = 1000) -> np.ndarray:
        """`count` objective vectors on the Pareto front, as a reference set for IGD+."""
        if self.front_sampler is None:
            raise ValueError(f"The Pareto front of {self.name} has no known closed form.")
        return self.front_sampler(check_integer("count", count, 2))


def zdt(function: int, dimension: int | None = None) -> MultiObjectiveProblem:
    """A problem of Zitzler, Deb and Thiele (2000), with two objectives.

    Args:
        function: 1, 2, 3, 4 or 6. ZDT5 is binary.
        dimension: At least 2. By default 30 for the first three, and 10 for the others.
    """
    function = check_choice("function", check_integer("function", function), _ZDT_DIMENSIONS)
    dimension = _ZDT_DIMENSIONS[function] if dimension is None else dimension
    lower = np.zeros(check_integer("dimension", dimension, 2))
    upper = lower + 1
    if function == 4:
        lower[1:], upper[1:] = -5, 5
    sampler = functools.partial(_sample_zdt_front, function)
    ideal, nadir = np.sort(sampler(_GRID_SIZE), 0)[[0, -1]]
    objective = Partial(functools.partial(_compute_zdt, function))
    return MultiObjectiveProblem(f"ZDT{function}", objective, lower, upper, ideal, nadir, sampler)


def dtlz(
    function: int, objective_count: int = 3, dimension: int | None = None
) -> MultiObjectiveProblem:
    """A problem of Deb, Thiele, Laumanns and Zitzler (2005), on the unit cube.

    For DTLZ5 and DTLZ6, `sample_front`, `ideal` and `nadir` describe the curve that those authors
    give. With more than three objectives, it is only a part of the Pareto front.

    Args:
        function: From 1 to 7.
        objective_count: From 2 to 10.
        dimension: At least `objective_count`. By default 4 more for DTLZ1, 19 more for DTLZ7, and
            9 more for the others.
    """
    function = check_integer("function", function, 1, len(_DTLZ_DISTANCE_SIZES))
    count = check_integer("objective_count", objective_count, 2, MAX_OBJECTIVE_COUNT)
    dimension = count - 1 + _DTLZ_DISTANCE_SIZES[function] if dimension is None else dimension
    lower = np.zeros(check_integer("dimension", dimension, count))
    sampler = functools.partial(_sample_dtlz_front, function, count)
    if function <= 4:
        ideal, nadir = np.zeros(count), np.full(count, 0.5 if function == 1 else 1.0)
    else:
        ideal, nadir = np.sort(sampler(2), 0)  # the two ends
    objective = Partial(functools.partial(_compute_dtlz, function, count))
    name = f"DTLZ{function}"
    return MultiObjectiveProblem(name, objective, lower, lower + 1, ideal, nadir, sampler)


def bbob_biobj(function: int, dimension: int, instance: int = 1) -> MultiObjectiveProblem:
    """A pair of BBOB functions from COCO's bbob-biobj suite, between the bounds -5 and 5.

    Each objective is the gap to its function's optimum, so `ideal` is zero.

    Args:
        function: From 1 to 55.
        dimension: From 2 to 1,000.
        instance: From 1 to 15.
    """
    function = check_integer("function", function, 1, len(_BBOB_PAIRS))
    instance = check_integer("instance", instance, 1, _MAX_BIOBJ_INSTANCE)
    instances = _IRREGULAR_INSTANCES.get(instance, (2 * instance + 1, 2 * instance + 2))
    first, second = map(bbob, _BBOB_PAIRS[function - 1], [dimension] * 2, instances)
    with jax.enable_x64(True):
        nadir = np.array([first.gap(second.solution), second.gap(first.solution)])
    lower, upper = np.full(dimension, BBOB.lower), np.full(dimension, BBOB.upper)
    objective = Partial(_compute_gaps, first, second)
    name = f"bbob-biobj f{function}"
    return MultiObjectiveProblem(name, objective, lower, upper, np.zeros(2), nadir)


def _compute_gaps(first: BBOB, second: BBOB, x: ArrayLike) -> Array:
    return jnp.stack([first.gap(x), second.gap(x)])


def _compute_zdt(function: int, x: ArrayLike) -> Array:
    first, rest = jnp.asarray(x)[0], jnp.asarray(x)[1:]
    if function == 4:
        distance = 1 + jnp.sum(rest**2 + 20 * jnp.sin(2 * np.pi * rest) ** 2)
    elif function == 6:
        first = 1 - jnp.exp(-4 * first) * jnp.sin(6 * np.pi * first) ** 6
        distance = 1 + 9 * rest.mean() ** 0.25
    else:
        distance = 1 + 9 * rest.mean()
    return jnp.stack([first, _compute_zdt_second(jnp, function, first, distance)])


def _compute_zdt_second(xp: Any, function: int, first: Any, distance: Any) -> Any:
    ratio = first / distance
    shape = ratio**2 if function in (2, 6) else xp.sqrt(ratio)
    if function == 3:
        shape += ratio * xp.sin(10 * np.pi * first)
    return distance * (1 - shape)


def _interpolate_optimal(grid: np.ndarray, costs: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Quantiles of the grid's values whose cost is below that of all lower ones."""
    optimal = grid[costs <= np.minimum.accumulate(costs)]
    return np.quantile(optimal, fractions, method="nearest")


def _sample_zdt_front(function: int, count: int) -> np.ndarray:
    grid = np.linspace(_ZDT6_MINIMUM if function == 6 else 0, 1, _GRID_SIZE)
    costs = _compute_zdt_second(np, function, grid, 1)
    first = _interpolate_optimal(grid, costs, np.linspace(0, 1, count))
    return np.stack([first, _compute_zdt_second(np, function, first, 1)], 1)


def _compute_dtlz(function: int, objective_count: int, x: ArrayLike) -> Array:
    position, rest = jnp.split(jnp.asarray(x), [objective_count - 1])
    if function in (1, 3):
        # 1 - cos 2a = 2 sin² a, which keeps the precision of a distance near zero.
        distance = 100 * jnp.sum((rest - 0.5) ** 2 + 2 * jnp.sin(10 * np.pi * (rest - 0.5)) ** 2)
    elif function == 6:
        distance = jnp.sum(rest**0.1)
    else:
        distance = 9 * rest.mean() if function == 7 else jnp.sum((rest - 0.5) ** 2)
    return _compute_dtlz_shape(jnp, function, position, distance)


def _compute_dtlz_shape(xp: Any, function: int, position: Any, distance: Any) -> Any:
    if function == 7:
        last = (len(position) + 1) * (2 + distance) + _compute_dtlz7_costs(xp, position).sum()
        return xp.append(position, last)
    if function == 4:
        position = position**_DTLZ4_EXPONENT
    elif function in (5, 6):
        position = xp.append(position[0], (0.5 + distance * position[1:]) / (1 + distance))
    # The cosine is a sine of the complement, which is exactly zero at the upper bound.
    factors = (position, 1 - position)
    along, across = factors if function == 1 else (xp.sin(np.pi / 2 * x) for x in factors[::-1])
    shape = xp.cumprod(xp.append(1, along)) * xp.append(across, 1)
    return (1 + distance) * (0.5 if function == 1 else 1) * shape[::-1]


def _compute_dtlz7_costs(xp: Any, position: Any) -> Any:
    return -position * (1 + xp.sin(3 * np.pi * position))


def _sample_dtlz_front(function: int, objective_count: int, count: int) -> np.ndarray:
    fractions = scipy.stats.qmc.Halton(objective_count - 1, scramble=False).random(count)
    fractions[:, 0] = np.linspace(0, 1, count)
    fractions[-1] = 1
    if function <= 4:
        weights = np.diff(np.sort(fractions, 1), prepend=0, append=1)  # uniform on the simplex
        return weights / (2 if function == 1 else np.linalg.norm(weights, axis=1, keepdims=True))
    if function == 7:
        grid = np.linspace(0, 1, _GRID_SIZE)
        fractions = _interpolate_optimal(grid, _compute_dtlz7_costs(np, grid), fractions)
    return np.stack([_compute_dtlz_shape(np, function, x, 0.0) for x in fractions])
