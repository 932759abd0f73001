"""The preset for an objective that returns a vector."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp

from jaxevo.common import validation
from jaxevo.optimizers.optimizer import VECTOR_DIRECTION_MESSAGE, Optimizer
from jaxevo.optimizers.presets import genetic
from jaxevo.strategies.pareto import PARETO, ParetoStrategy

type Direction = Literal["min", "max"]

_SIGNS = {"min": 1, "max": -1}
_MAX_OBJECTIVE_COUNT = 10


def pareto(
    directions: Sequence[Direction],
    population_size: int | None = None,
    *,
    archive_size: int | None = None,
    **common: Any,
) -> Optimizer:
    """A search for the best trade-offs between the entries of a vector objective.

    The result's `solutions` are the non-dominated models, stacked, and its `scores` are their
    vectors. Survivors are selected by non-dominated front, and then by their contribution to the
    hypervolume. Children come from differential, Gaussian and coordinate-wise moves with adaptive
    shares, and from restarted runs of CMA-ES. docs/pareto.md has the details.

    >>> import jax.numpy as jnp, jaxevo
    >>> def compute_scores(x):
    ...     return x @ x, (x - 1) @ (x - 1)
    >>> optimizer = jaxevo.pareto(["min", "min"], archive_size=50)
    >>> result = jaxevo.minimize(compute_scores, jnp.ones(3), optimizer, key=0, generations=50)
    >>> result.solutions.shape, result.scores.shape
    ((50, 3), (50, 2))

    Args:
        directions: "min" or "max" for each of the objective's 2 to 10 entries.
        population_size: N, the evaluations in a generation: at least 4, and by default 32.
        archive_size: The most solutions to return. By default 100, or N if that is larger. The
            state stores the larger of this number and N models.
        common: The keyword arguments of `genetic`, such as `lower`, `upper`, `mask` and `mesh`,
            except `maximize`, `crossing_share`, `rescore=True` and `dtype=jnp.bfloat16`.

    References: Beume, Naujoks and Emmerich, 2007 (SMS-EMOA); Shang, Ishibuchi and Ni, 2020
    (R2-based hypervolume contributions); Deb et al., 2002 (constrained domination).
    """
    signs = parse_directions(directions)
    for name in ("crossover", "mutation", "selection", "crossing_share"):
        if name in common:
            raise TypeError(
                f"pareto takes no {name}: it has its own moves, and adapts their shares."
            )
    checked = genetic(
        PARETO.population_size if population_size is None else population_size, **common
    )
    if checked.maximize:
        raise ValueError(VECTOR_DIRECTION_MESSAGE)
    if checked.rescore:
        raise ValueError(
            "pareto cannot rescore: its archive keeps one score for each model, so it needs an "
            "objective without noise. Fix the objective's data and key, and leave rescore out."
        )
    if checked.dtype is not None and jnp.dtype(checked.dtype) == jnp.bfloat16:
        raise ValueError("pareto cannot store its genes as dtype bfloat16. Leave dtype out.")
    if archive_size is not None:
        archive_size = validation.check_count("archive_size", archive_size, len(signs))
    return checked.replace(strategy=ParetoStrategy(signs, archive_size))


def parse_directions(directions: Any) -> tuple[int, ...]:
    if isinstance(directions, str) or not isinstance(directions, Sequence):
        raise TypeError(
            'directions must be a sequence with "min" or "max" for each objective, such as '
            f'["max", "min"], but it is {directions!r}.'
        )
    if not 2 <= len(directions) <= _MAX_OBJECTIVE_COUNT:
        raise ValueError(
            f"directions must have 2 to {_MAX_OBJECTIVE_COUNT} entries, but it has "
            f"{len(directions)}. For one objective, use minimize or maximize without pareto."
        )
    return tuple(
        _SIGNS[validation.check_choice(f"directions[{index}]", direction, _SIGNS)]
        for index, direction in enumerate(directions)
    )
