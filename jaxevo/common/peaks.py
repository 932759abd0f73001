"""Count the distinct global optima in a set, by the rule of the CEC 2013 niching competition."""

from collections.abc import Sequence

import numpy as np

ACCURACY_LEVELS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)


def count_distinct_optima(
    points: np.ndarray, errors: np.ndarray, radius: float, accuracy_levels: Sequence[float]
) -> np.ndarray:
    """For each level, the points with an error within it and no better counted point in `radius`.

    Args:
        points: (n, D).
        errors: (n,), by how much each point's score is worse than the optimum.
        radius: The Euclidean distance up to which two points are one optimum.
        accuracy_levels: Upper limits on the magnitude of an error.
    """
    distinct: list[int] = []
    for index in np.argsort(errors, kind="stable"):
        if np.all(np.linalg.norm(points[distinct] - points[index], axis=1) > radius):
            distinct.append(index)
    return (abs(errors[distinct]) <= np.array(accuracy_levels)[:, None]).sum(1)
