"""The preset that finds all global optima of one objective."""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxevo.common import validation
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.presets import genetic
from jaxevo.strategies.niching.config import NICHING
from jaxevo.strategies.niching.strategy import NichingStrategy, compute_niching_size

_GENETIC_SETTINGS = ("crossover", "mutation", "selection", "crossing_share", "encoding")


def niching(
    population_size: int | None = None,
    *,
    tolerance: ArrayLike = 0.0,
    capacity: int = NICHING.capacity,
    **common: Any,
) -> Optimizer:
    """Find all distinct global optima, as `result.solutions` and `result.scores`, best first.

    Several CMA-ES searches run side by side, and restart from random points and from the optima
    that they have found. Two optima are distinct if a point between them is worse than both.
    docs/niching.md describes the method.

    >>> import jax.numpy as jnp, jaxevo
    >>> def himmelblau(x):
    ...     return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2
    >>> optimizer = jaxevo.niching(lower=-6, upper=6)
    >>> result = jaxevo.minimize(himmelblau, jnp.zeros(2), optimizer, key=0, evaluations=20_000)
    >>> result.solutions.shape
    (4, 2)

    Args:
        population_size: N, at least 4. By default it is about 72, the rows of 3 to 12
            searches. A larger N runs more searches at once.
        tolerance: Also return the local optima whose fitness is within this amount of the best.
            Differences that rounding and incomplete convergence explain need no tolerance.
        capacity: The number of optima that can be stored. If more solutions are found, `minimize`
            warns.
        common: The keyword arguments of `genetic`, such as `lower`, `upper` and `maximize`, except
            those for its operators and `encoding`.

    References: Maree et al., 2018 (arXiv:1810.07085); Ahrari, Deb and Preuss, 2017.
    """
    for name in _GENETIC_SETTINGS:
        if name in common:
            raise TypeError(f"niching takes no {name}: it has its own search, on whole models.")
    strategy = NichingStrategy(
        validation.check_number("tolerance", tolerance, 0),
        validation.check_count("capacity", capacity),
    )
    checked = genetic(
        compute_niching_size if population_size is None else population_size, **common
    )
    if checked.dtype is not None and jnp.dtype(checked.dtype) == jnp.bfloat16:
        raise ValueError("dtype bfloat16 is too coarse for niching. Leave dtype out.")
    return checked.replace(strategy=strategy)
