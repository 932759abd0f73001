"""A model of the fitness near a center: a quadratic and a remainder, fitted by kernel regression.

With few rows it is the quadratic of least Frobenius change (Powell, 2004), and with many a weighted
least-squares fit (Hansen, 2019). Its coordinates are whitened: `factor⁻¹ (row − center)`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxevo.distributions.hyperparameters import SURROGATE, KernelWeights
from jaxevo.distributions.numerics import compute_row_norms, divide_or_zero

_MAX_SQUARED_DISTANCE = 1e8  # whitened; its fourth power is within the range of float32
_MIN_EXPONENT = 1e-3  # in magnitude; the transform is then a logarithm


class Prior(NamedTuple):
    """What one fit passes to the next."""

    hessian: Array  # (D, D), whitened. Only its shape matters: its norm is √D.
    exponent: Array  # of the Box-Cox transform of the fitness


class Model(NamedTuple):
    center: Array
    factor: Array
    inverse: Array  # of `factor`
    gradient: Array  # whitened, like the next two, and in arbitrary units of transformed fitness
    hessian: Array
    offsets: Array  # (K, D), of the fitted rows
    coefficients: Array  # (K,), of the Matérn kernel at each offset
    exponent: Array  # for the next fit
    is_ready: Array  # whether it has more than D rows, with different scores
    is_flat: Array  # whether it has more than D rows, and all have the same score

    def whiten_rows(self, rows: Array) -> Array:
        return (rows - self.center[None]) @ self.inverse.T

    def predict_scores(self, rows: Array) -> Array:
        """Values that only rank `rows`. They are no fitness."""
        offsets = self.whiten_rows(rows)
        quadratic = offsets @ self.gradient + _compute_curvatures(offsets, self.hessian) / 2
        return quadratic + _compute_matern(offsets, self.offsets) @ self.coefficients

    def create_prior(self, old: Prior, change: Array) -> Prior:
        """The prior for a fit with the factor `self.factor @ change`."""
        hessian = change.T @ self.hessian @ change
        norm = jnp.linalg.norm(hessian) / len(hessian) ** 0.5
        is_valid = self.is_ready & (norm > 0) & (norm < jnp.inf)
        hessian = jnp.where(is_valid, divide_or_zero(hessian, norm), old.hessian)
        return Prior(hessian, self.exponent)


def init_prior(like: Array) -> Prior:
    return Prior(jnp.eye(like.size, dtype=like.dtype), jnp.ones((), like.dtype))


def count_fitted_rows(gene_count: int) -> int:
    """Return K: somewhat more rows than a quadratic has coefficients, within limits."""
    coefficient_count = (gene_count + 1) * (gene_count + 2) // 2
    fewest, most = SURROGATE.fitted_row_range
    return max(fewest, min(round(SURROGATE.rows_per_coefficient * coefficient_count), most))


def normalize_rows(factor: Array) -> tuple[Array, Array]:
    """Return `factor` without the genes' units, and those units. A zero row becomes an axis."""
    deviation = compute_row_norms(factor)
    axes = jnp.eye(len(factor), dtype=factor.dtype)
    normalized = divide_or_zero(factor, deviation[:, None])
    return jnp.where(deviation[:, None] > 0, normalized, axes), deviation


def fit_model(
    rows: Array,
    fitness: Array,
    is_used: Array,
    center: Array,
    factor: Array,
    prior: Prior,
    weights: KernelWeights,
    new_row_count: Array,
) -> Model:
    """Fit the K nearest used rows. Among them, a failed one counts as the worst of the others."""
    gene_count, dtype = center.size, center.dtype
    directions, deviation = normalize_rows(factor)
    inverse = divide_or_zero(jnp.linalg.inv(directions), deviation[None])
    offsets = (rows - center[None]) @ inverse.T
    squares = jnp.sum(offsets**2, 1)
    squares = jnp.where(is_used & (squares < _MAX_SQUARED_DISTANCE), squares, jnp.inf)
    # A CPU has a fast `top_k` for float32 only.
    closeness, nearest = lax.top_k(-squares.astype(jnp.float32), count_fitted_rows(gene_count))
    is_used = closeness > -jnp.inf
    offsets, row_count = jnp.where(is_used[:, None], offsets[nearest], 0), is_used.sum(dtype=dtype)

    step = SURROGATE.exponent_step * jnp.sqrt(jnp.minimum(new_row_count, len(nearest)))
    exponents = prior.exponent + step * jnp.array([0, -1, 1], dtype)
    logarithms = _compute_logarithms(fitness[nearest], is_used, gene_count)
    powers = jnp.where(abs(exponents) < _MIN_EXPONENT, _MIN_EXPONENT, exponents)[None]
    targets = jnp.expm1(logarithms[:, None] * powers) / powers
    curvatures = _compute_curvatures(offsets, prior.hessian)
    solutions = _solve_system(_compute_kernel(offsets, curvatures, is_used, weights), targets)

    # The marginal likelihood of each exponent, with the Jacobian of its transform.
    residuals = jnp.maximum(jnp.sum(solutions * targets, 0), jnp.finfo(dtype).tiny)
    likelihoods = exponents * logarithms.sum() - row_count / 2 * jnp.log(residuals)
    exponent = jnp.clip(exponents[jnp.argmax(likelihoods)], *SURROGATE.exponent_range)

    solution, has_rows = solutions[:, 0], row_count > gene_count
    is_ready = has_rows & (logarithms.max() > 0) & jnp.isfinite(solutions).all()
    solution = jnp.where(is_ready & is_used, solution, 0)
    hessian = weights.prior * (solution @ curvatures) * prior.hessian
    hessian = 2 * (hessian + offsets.T @ (solution[:, None] * offsets))
    return Model(
        center,
        factor,
        inverse,
        weights.linear * (solution @ offsets),
        hessian,
        offsets,
        weights.matern * solution,
        jnp.where(is_ready, exponent, prior.exponent),
        is_ready,
        has_rows & (logarithms.max() == 0),
    )


def _compute_logarithms(fitness: Array, is_used: Array, gene_count: int) -> Array:
    """Return ln(1 + (f − min f) / s), for the mean s of that difference in the nearest 2 D rows."""
    is_finite = is_used & jnp.isfinite(fitness)
    halves = jnp.where(is_finite, fitness / 2, 0)  # so that no difference overflows
    lowest = jnp.where(is_finite.any(), halves.min(where=is_finite, initial=jnp.inf), 0)
    excess = jnp.where(is_finite, halves - lowest, 0)
    excess = jnp.where(is_used & ~is_finite, 1, divide_or_zero(excess, excess.max()))
    spread = excess[: 2 * gene_count].mean()
    # The floor keeps the highest power of a ratio, and its square, finite.
    floor = float(jnp.finfo(fitness.dtype).max) ** (-1 / 6)
    return jnp.log1p(excess / jnp.where(spread > 0, jnp.maximum(spread, floor), 1))


def _compute_curvatures(offsets: Array, hessian: Array) -> Array:
    return jnp.sum((offsets @ hessian) * offsets, 1)


def _compute_matern(first: Array, second: Array) -> Array:
    squares = jnp.sum(first**2, 1)[:, None] + jnp.sum(second**2, 1)[None] - 2 * first @ second.T
    distances = jnp.sqrt(jnp.maximum(squares, 0)) / SURROGATE.matern_length
    return (1 + distances) * jnp.exp(-distances)


def _compute_kernel(
    offsets: Array, curvatures: Array, is_used: Array, weights: KernelWeights
) -> Array:
    """The quadratic term has the weight 1. The noise grows with distance, as a remainder does."""
    products, squares = offsets @ offsets.T, jnp.sum(offsets**2, 1)
    kernel = weights.constant + products * (
        weights.linear + products * (1 + weights.cubic * products)
    )
    kernel += weights.prior * jnp.outer(curvatures, curvatures)
    kernel += weights.matern * _compute_matern(offsets, offsets)
    noise = weights.noise + weights.cubic_noise * squares**1.5 + weights.octic_noise * squares**4
    kernel = jnp.where(is_used[:, None] & is_used[None], kernel, 0)
    return kernel + jnp.diag(jnp.where(is_used, noise, 1))


def _solve_system(kernel: Array, targets: Array) -> Array:
    """The diagonal spans many orders of magnitude, so it is scaled to 1 first."""
    scale = lax.rsqrt(jnp.diag(kernel))[:, None]
    jitter = max(len(kernel) * float(jnp.finfo(kernel.dtype).eps) / 4, 1e-12)
    matrix = scale * kernel * scale.T + jitter * jnp.eye(len(kernel), dtype=kernel.dtype)
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    return scale * cho_solve((lower, True), scale * targets)
