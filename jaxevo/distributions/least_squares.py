"""Non-negative least squares in a fixed number of steps, without a matrix decomposition."""

import jax.numpy as jnp
from jax import Array, lax

from jaxevo.distributions.numerics import divide_or_zero

_GRADIENT_STEP_COUNT, _CONJUGATE_STEP_COUNT = 16, 8
_RIDGE = 1e-6  # of a column's squared length, so that rounding errors are not fitted


def improve_solution(matrix: Array, target: Array, costs: Array, start: Array) -> Array:
    """Lower |target + matrix @ x|² / 2 + costs · x over x >= 0, for columns of length 1 or 0.

    Accelerated projected gradient steps find the positive entries. Conjugate gradients on those
    then cross the narrow valleys that nearly parallel columns make.
    """
    x = _run_projected_gradient(matrix, target, costs, jnp.where(matrix.any(0), start, 0))
    gradient = jnp.where(x > 0, _multiply_twice(matrix, x, target) + costs, 0)
    step = _run_conjugate_gradient(jnp.where(x[None] > 0, matrix, 0), -gradient)
    fraction = jnp.min(divide_or_zero(x, -step), where=step < 0, initial=1)
    return jnp.maximum(x + fraction * step, 0)


def _multiply_twice(matrix: Array, x: Array, offset: Array | int = 0) -> Array:
    """`matrix.T @ (offset + matrix @ x)`, by sums, which a GPU does not round to TF32."""
    return jnp.sum(matrix * (offset + jnp.sum(matrix * x[None], 1))[:, None], 0)


def _run_projected_gradient(matrix: Array, target: Array, costs: Array, start: Array) -> Array:
    # The row sums of |A|ᵀ |A| bound the Hessian, so their inverses are safe step sizes.
    ones = jnp.ones_like(start)
    step_sizes = divide_or_zero(ones, _multiply_twice(abs(matrix), ones))

    def take_step(index: Array, points: tuple[Array, Array]) -> tuple[Array, Array]:
        count = jnp.asarray(index).astype(start.dtype)
        x = points[0] + count / (count + 3) * (points[0] - points[1])
        gradient = _multiply_twice(matrix, x, target) + costs
        return jnp.maximum(x - step_sizes * gradient, 0), points[0]

    return lax.fori_loop(0, _GRADIENT_STEP_COUNT, take_step, (start, start))[0]


def _run_conjugate_gradient(matrix: Array, residual: Array) -> Array:
    def take_step(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, direction = carry
        product = _multiply_twice(matrix, direction) + _RIDGE * direction
        norm = jnp.sum(residual**2)
        length = divide_or_zero(norm, jnp.sum(direction * product))
        residual = residual - length * product
        conjugate = residual + divide_or_zero(jnp.sum(residual**2), norm) * direction
        return x + length * direction, residual, conjugate

    start = jnp.zeros_like(residual), residual, residual
    return lax.fori_loop(0, _CONJUGATE_STEP_COUNT, take_step, start)[0]
