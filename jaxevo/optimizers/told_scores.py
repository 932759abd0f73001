"""Read the scores that a user passes to `tell` or to `init_population`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common import validation
from jaxevo.core.contracts import Scores
from jaxevo.core.state import SearchSpec
from jaxevo.evaluation.objective import (
    VECTOR_ADVICE,
    add_constraints,
    create_vector_scores,
    read_vectors,
    split_observed,
)


def read_told_scores(spec: SearchSpec, count: int, fitness: Any, constraints: Any) -> Scores:
    """The scores of `count` members. `fitness` may be an `Observed`."""
    fitness, statistics = split_observed(fitness)
    if spec.objective_count is None:
        scores = Scores(_read_fitness(fitness, count), {})
    else:
        rows = fitness if isinstance(fitness, tuple) else jnp.asarray(fitness, float)
        scores = create_vector_scores(read_vectors("fitness", rows, (count,), spec.objective_count))
    values = None if constraints is None else _read_constraints(constraints, count)
    return add_constraints(scores._replace(statistics=statistics), values, spec.constraint_count)


def _read_fitness(fitness: Any, count: int) -> Array:
    # For a small population, a redundant conversion and check cost a tenth of a generation.
    is_array = isinstance(fitness, Array)
    if not (is_array and fitness.dtype == jax.dtypes.canonicalize_dtype(float)):
        fitness = jnp.asarray(fitness, float)
    if fitness.shape == (count,):
        return fitness
    is_vector = fitness.ndim == 2 and len(fitness) == count and fitness.shape[1] > 1
    advice = VECTOR_ADVICE if is_vector else ""
    raise ValueError(f"fitness must have shape {(count,)}, but it has {fitness.shape}.{advice}")


def _read_constraints(constraints: Any, count: int) -> Array:
    """A row for each member. A vector is one constraint."""
    if callable(constraints) or (values := jnp.asarray(constraints)).dtype == bool:
        raise TypeError(
            "constraints must be the candidates' values here: real numbers that are <= 0 where "
            "they hold, with a row for each candidate."
        )
    values = values[:, None] if values.ndim == 1 else values
    validation.check_shape("constraints", values, (count, *(values.shape[-1:] or (1,))))
    return values.astype(float)
