"""Indicators of the quality of a set of score vectors. moocore computes them, on the host."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from jaxevo.optimizers.pareto import Direction, parse_directions


def compute_hypervolume(
    scores: ArrayLike, reference: ArrayLike, directions: Sequence[Direction] | None = None
) -> float:
    """The exact volume between `scores` and a worse `reference` point. Higher is better.

    A row that is not finite, or not better than `reference` in every objective, adds nothing. The
    time grows exponentially with the number of objectives.

    >>> compute_hypervolume([[1, 2], [2, 1]], reference=[3, 3])
    3.0

    Args:
        scores: (n, M), such as `result.scores`.
        reference: (M,), in the same units.
        directions: As for `pareto`. By default all objectives are minimized.
    """
    import moocore

    points, reference = _parse_points(scores, "reference", reference, 1, directions)
    return float(moocore.hypervolume(points, ref=reference)) if len(points) else 0.0


def compute_igd_plus(
    scores: ArrayLike, front: ArrayLike, directions: Sequence[Direction] | None = None
) -> float:
    """IGD+: the mean distance from a point of `front` to the region that `scores` dominate.

    Lower is better. Rows that are not finite are left out, and without any row the result is inf.
    The distance is Euclidean, so bring the objectives to one scale first.

    >>> compute_igd_plus([[1, 2], [2, 1]], front=[[1, 1]])
    1.0

    Args:
        scores: (n, M), such as `result.scores`.
        front: (K, M), points on the Pareto front.
        directions: As for `pareto`. By default all objectives are minimized.
    """
    import moocore

    points, front = _parse_points(scores, "front", front, 2, directions)
    return float(moocore.igd_plus(points, ref=front)) if len(points) else np.inf


def _parse_points(
    scores: ArrayLike,
    name: str,
    other: ArrayLike,
    rank: int,
    directions: Sequence[Direction] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The finite rows of `scores`, and `other`, with all objectives minimized."""
    points, other = np.asarray(scores, float), np.asarray(other, float)
    if points.ndim != 2 or points.shape[1] < 2:
        raise ValueError(f"scores must have shape (n, M) with M ≥ 2, but it has {points.shape}.")
    count = points.shape[1]
    if other.ndim != rank or other.shape[-1] != count or not other.size:
        expected = f"({count},)" if rank == 1 else f"(K, {count}) with K ≥ 1"
        raise ValueError(f"{name} must have shape {expected}, but it has {other.shape}.")
    if not np.isfinite(other).all():
        raise ValueError(f"{name} must be finite.")
    signs = np.ones(count) if directions is None else np.array(parse_directions(directions))
    if len(signs) != count:
        raise ValueError(f"directions has {len(signs)} entries, but scores has {count} columns.")
    return signs * points[np.isfinite(points).all(1)], signs * other
