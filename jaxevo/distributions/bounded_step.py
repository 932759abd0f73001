"""Minimize a quadratic model within a radius and within the bounds of the genes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.distributions.quadratic_model import Model, normalize_rows

_NEWTON_ITERATIONS = 4
_MIN_DAMPING = 1e-9  # gradient norms per unit of whitened distance
_MIN_LENGTH = 0.7  # radii: a step that bounds cut to less is solved again with less damping


class _ActiveSet(NamedTuple):
    step: Array  # in the Hessian's eigenvectors
    sides: Array  # for each gene: -1 on its lower bound, 1 on its upper bound, and 0 if it is free
    damping: Array
    iteration: Array
    is_solved: Array


def solve_bounded_step(
    model: Model, eigenvalues: Array, eigenvectors: Array, radius: Array, lower: Array, upper: Array
) -> Array:
    """Return the row that minimizes `model`, with the magnitudes of its Hessian's `eigenvalues`.

    The step is damped to the whitened `radius` (Moré and Sorensen, 1983). Clipping it would leave a
    narrow valley, so a primal active-set method handles the bounds.
    """
    norm, start = jnp.linalg.norm(model.gradient), jnp.clip(model.center, lower, upper)
    curvature = divide_or_zero(abs(eigenvalues), norm)
    gradient = divide_or_zero(model.gradient @ eigenvectors, norm)
    directions, deviation = normalize_rows(model.factor)
    basis, unit = directions @ eigenvectors, jnp.where(deviation > 0, deviation, 1)
    below, above = (lower - start) / unit, (upper - start) / unit
    regularizer = 16 * jnp.finfo(start.dtype).eps

    def improve_step(state: _ActiveSet) -> _ActiveSet:
        step, sides, damping, iteration, _ = state
        is_active, inverse = sides != 0, 1 / (curvature + damping)
        coupling = (basis * inverse[None]) @ basis.T
        diagonal = jnp.where(is_active, regularizer * jnp.diag(coupling), 1)
        coupling = jnp.where(is_active[:, None] & is_active[None], coupling, 0) + jnp.diag(diagonal)
        excess = -basis @ (inverse * gradient) - jnp.where(sides > 0, above, below)
        multipliers = jnp.linalg.solve(coupling, jnp.where(is_active, excess, 0))

        # Move towards the minimum on the active bounds, as far as the other bounds allow.
        change = -inverse * (gradient + multipliers @ basis) - step
        rates = basis @ change
        is_moving = ~is_active & (rates != 0)
        room = jnp.where(rates > 0, above, below) - basis @ step
        fractions = jnp.where(is_moving, room / jnp.where(is_moving, rates, 1), jnp.inf)
        blocking, loosest = jnp.argmin(fractions), jnp.argmin(multipliers * sides)
        step += jnp.clip(fractions[blocking], 0, 1) * change

        is_blocked = fractions[blocking] < 1
        is_released = ~is_blocked & ((multipliers * sides)[loosest] < 0)
        sides = jnp.where(is_blocked, sides.at[blocking].set(jnp.sign(rates[blocking])), sides)
        sides = jnp.where(is_released, sides.at[loosest].set(0), sides)
        length = jnp.linalg.norm(step) / radius
        is_short = ~is_blocked & ~is_released & (length < _MIN_LENGTH)
        is_short &= damping > jnp.maximum(curvature.min() / 3, _MIN_DAMPING)
        damping = jnp.where(is_short, damping * jnp.clip(length, 0.1, 0.5), damping)
        is_solved = ~(is_blocked | is_released | is_short)
        return _ActiveSet(step, sides, damping, iteration + 1, is_solved)

    zeros, damping = jnp.zeros_like(start), _find_damping(gradient, curvature, radius)
    step, sides, *_ = lax.while_loop(
        lambda state: ~state.is_solved & (state.iteration < 3 * start.size + 8),
        improve_step,
        _ActiveSet(zeros, zeros, damping, jnp.int32(0), jnp.array(False)),
    )
    row = jnp.clip(start + deviation * (basis @ step), lower, upper)
    return jnp.where(sides == 0, row, jnp.where(sides > 0, upper, lower))


def _find_damping(gradient: Array, curvature: Array, radius: Array) -> Array:
    """Return the least μ with ‖gradient / (curvature + μ)‖ ≤ radius, by Newton's method."""
    damping = jnp.maximum(jnp.max(abs(gradient) / radius - curvature), _MIN_DAMPING)
    for _ in range(_NEWTON_ITERATIONS):
        squares = (gradient / (curvature + damping)) ** 2
        slope = jnp.sum(squares / (curvature + damping))
        change = (jnp.sqrt(squares.sum()) / radius - 1) * divide_or_zero(squares.sum(), slope)
        damping = jnp.maximum(damping + change, _MIN_DAMPING)
    return damping
