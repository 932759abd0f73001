"""Project the children of a Pareto search onto a linear model of the constraints.

Without this, almost no move would stay on an equality. The model's Jacobian is learned from the
secants between parents and children, so it costs no evaluation. Where the constraints curve, a
promising child that is still infeasible is projected again from its own values, as in Newton's
method.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxevo.core.contracts import StrategyContext
from jaxevo.core.search_space import SearchSpace, clip, get_bounds
from jaxevo.core.state import SearchSpec
from jaxevo.distributions.numerics import compute_max_step, divide_or_zero
from jaxevo.kernels import random
from jaxevo.kernels.domination import find_covered
from jaxevo.kernels.population import take_rows
from jaxevo.strategies.pareto_selection import VectorScores


@dataclasses.dataclass(frozen=True)
class ProjectionConfig:
    """Tuned on small problems with one linear or curved constraint."""

    max_genes: int = 1024  # with more, the Jacobian takes too many secants to learn
    share: float = 0.8  # of the children
    iteration_count: int = 12  # each of which satisfies one constraint
    max_secant_count: int = 64  # in a generation
    max_compared_count: int = 1024  # of the pool's rows, so that the time is linear in its size
    damping: float = 0.01  # of a typical secant's squared length: a shorter one is mostly rounding
    max_violation_ratio: float = 0.9  # of a retry to its origin, for a further retry
    max_slack_fraction: float = 0.5  # of the solutions' mean distance inside a constraint


PROJECTION = ProjectionConfig()


class ConstrainedRows(NamedTuple):
    rows: Array  # (P, D)
    values: Array  # (P, C), of the constraints
    is_solution: Array  # (P,)


class ProjectionState(NamedTuple):
    """Its rows are in latent coordinates."""

    jacobian: Array  # (C, D), per scale
    origins: Array  # (N, D), the scored row that each child derives from
    values: Array  # (N, C), the constraints there, and inf for a child without an origin
    is_retried: Array  # (N,), whether that row is an infeasible child, in place of a parent


def init_projection(rows: Array, constraint_count: int, dtype: DTypeLike) -> ProjectionState:
    return ProjectionState(
        jacobian=jnp.zeros((constraint_count, rows.shape[1]), dtype),
        origins=rows,
        values=jnp.full((len(rows), constraint_count), jnp.inf, dtype),
        is_retried=jnp.zeros(len(rows), bool),
    )


def can_project(spec: SearchSpec) -> bool:
    is_real = not spec.layout.types or spec.layout.types.is_real
    return spec.constraint_count > 0 and is_real and spec.gene_count <= PROJECTION.max_genes


def project_children(
    key: Array,
    state: ProjectionState,
    context: StrategyContext,
    children: Array,
    is_free: Array,
    parents: Array,
    pool: ConstrainedRows,
) -> tuple[Array, ProjectionState]:
    """The rows to score. Only those that are `is_free` change. `parents` index `pool`."""
    types, space, is_retried = context.spec.layout.types, context.space, state.is_retried & is_free
    start, origins = children, take_rows(pool.rows, parents)
    if types:
        start, origins = types.convert_to_latent(start), types.convert_to_latent(origins)
        space = types.get_latent_space(space)
    start, origins, values = (
        jnp.where(is_retried[:, None], *pair)
        for pair in (
            (state.origins, start),
            (state.origins, origins),
            (state.values, jnp.where(is_free[:, None], take_rows(pool.values, parents), jnp.inf)),
        )
    )
    # The solutions' slack shows how far inside a constraint to aim, also in a narrow equality.
    slack = jnp.nan_to_num(-jnp.mean(pool.values, 0, where=pool.is_solution[:, None]), posinf=0)
    choices, fractions = random.uniform(random.bits(key, (2, len(start))), slack.dtype)
    targets = -PROJECTION.max_slack_fraction * fractions[:, None] * slack[None]
    rows = _satisfy_model(state.jacobian, start, origins, values, targets, space)

    is_changed = (is_retried | (choices < PROJECTION.share)) & jnp.isfinite(rows).all(1)
    is_changed &= (rows != start).any(1) & (rows != origins).any(1)
    if types:
        rows = clip(types.convert_from_latent(rows, children), *context.space[1:])
    state = ProjectionState(state.jacobian, origins, values, is_retried & is_changed)
    return jnp.where(is_changed[:, None], rows, children), state


def _satisfy_model(
    jacobian: Array, rows: Array, origins: Array, values: Array, targets: Array, space: SearchSpace
) -> Array:
    """Step along the gradient of the most violated constraint, in the genes that no bound holds."""
    scale, genes = space.scale.reshape(1, -1), jnp.arange(rows.shape[1])[None]
    lower, upper = get_bounds(space.lower, space.upper, genes, rows.dtype)
    norms, limit = jnp.linalg.norm(jacobian, axis=1)[None], compute_max_step(scale)
    normals = divide_or_zero(jacobian, norms.T)

    def take_step(_: Array, rows: Array) -> Array:
        steps = ((rows - origins) / scale).astype(jacobian.dtype)
        predicted = values + jnp.matmul(steps, jacobian.T, precision="highest")
        excess = jnp.where((predicted > 0) & (values < jnp.inf), predicted - targets, 0)
        distances = divide_or_zero(excess, norms)
        direction = -take_rows(normals, distances.argmax(1))
        direction = jnp.where(jnp.where(direction < 0, rows > lower, rows < upper), direction, 0)
        length = divide_or_zero(distances.max(1), jnp.sum(direction**2, 1))
        step = scale * (length[:, None] * direction).astype(rows.dtype)
        return clip(rows + jnp.clip(step, -limit, limit), *space[1:])

    return lax.fori_loop(0, PROJECTION.iteration_count, take_step, rows)


def update_projection(
    state: ProjectionState,
    context: StrategyContext,
    children: Array,
    scores: VectorScores,
    pool_scores: VectorScores,
) -> ProjectionState:
    """Learn from the children's scores, and choose those to project again."""
    types, space, (objectives, violation, values) = context.spec.layout.types, context.space, scores
    assert values is not None
    if types:
        children, space = types.convert_to_latent(children), types.get_latent_space(space)
    latest = slice(-PROJECTION.max_secant_count, None)
    steps = ((children - state.origins) / space.scale.reshape(1, -1)).astype(values.dtype)
    jacobian = _fit_secants(state.jacobian, steps[latest], (values - state.values)[latest])

    sample = slice(None, None, -(-len(pool_scores.violation) // PROJECTION.max_compared_count))
    is_feasible = pool_scores.violation[sample] == 0
    is_promising = ~find_covered(objectives, pool_scores.objectives[sample], is_feasible)
    limit = PROJECTION.max_violation_ratio * jnp.maximum(state.values, 0).sum(1)
    is_converging = (violation > 0) & (violation < jnp.where(state.is_retried, limit, jnp.inf))
    return ProjectionState(jacobian, children, values, is_promising & is_converging)


def _fit_secants(jacobian: Array, steps: Array, changes: Array) -> Array:
    """Broyden's update for one secant after another. It converges on linear constraints."""
    squares = jnp.sum(steps**2, 1)
    is_valid = (squares > 0) & jnp.isfinite(squares)
    typical = jnp.exp(jnp.mean(jnp.log(squares), where=is_valid))

    def fit_secant(jacobian: Array, secant: tuple[Array, Array, Array]) -> tuple[Array, None]:
        step, change, square = secant
        residual = change - jnp.sum(jacobian * step[None], 1)
        fitted = jacobian + residual[:, None] * step[None] / (square + PROJECTION.damping * typical)
        return jnp.where(jnp.isfinite(fitted).all(1, keepdims=True), fitted, jacobian), None

    return lax.scan(fit_secant, jacobian, (steps, changes, squares))[0]
