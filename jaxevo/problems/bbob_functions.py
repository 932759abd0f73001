"""The 24 noiseless BBOB functions (Hansen, Finck, Ros and Auger, 2009), minus their optimum.

Each takes the shift d = x − solution and the instance, in one dtype. Where a definition subtracts
nearly equal terms at the optimum, an identity such as 1 − cos 2a = 2 sin² a replaces it, so that
small gaps keep their digits in float32.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.problems.bbob_instances import PEAKS, SCHWEFEL_SOLUTION, Instance, get_rosenbrock_scale


def _sphere(d: Array, _: Instance) -> Array:
    return jnp.sum(d**2)


def _separable_ellipsoid(d: Array, _: Instance) -> Array:
    return jnp.sum(_geomspace_like(1e6, d) * _t_osz(d) ** 2)


def _separable_rastrigin(d: Array, _: Instance) -> Array:
    return _rastrigin(_lambda_alpha(10, _t_asy(0.2, _t_osz(d))))


def _bueche_rastrigin(d: Array, arrays: Instance) -> Array:
    z = _lambda_alpha(10, _t_osz(d))
    z = jnp.where((z > 0) & (np.arange(len(z)) % 2 == 0), 10 * z, z)
    return _rastrigin(z) + 100 * _f_pen(d + arrays.solution)


def _linear_slope(d: Array, arrays: Instance) -> Array:
    return jnp.sum(_geomspace_like(10, d) * jnp.maximum(0, -jnp.sign(arrays.solution) * d))


def _attractive_sector(d: Array, arrays: Instance) -> Array:
    z = _r_lambda_q(10, d, arrays)
    return _t_osz(jnp.sum(jnp.where(z * arrays.solution > 0, 100 * z, z) ** 2)) ** 0.9


def _step_ellipsoid(d: Array, arrays: Instance) -> Array:
    smooth = _lambda_alpha(10, _rotate(arrays.q, d))
    steps = jnp.where(abs(smooth) > 0.5, jnp.floor(smooth + 0.5), jnp.floor(10 * smooth + 0.5) / 10)
    ellipsoid = jnp.sum(_geomspace_like(100, d) * _rotate(arrays.r, steps) ** 2)
    return 0.1 * jnp.maximum(abs(smooth[0]) / 1e4, ellipsoid) + _f_pen(d + arrays.solution)


def _rosenbrock(d: Array, _: Instance) -> Array:
    return jnp.sum(_rosenbrock_terms(d))


def _rotated_rosenbrock(d: Array, arrays: Instance) -> Array:
    return jnp.sum(_rosenbrock_terms(_rotate(arrays.q, d)))


def _ellipsoid(d: Array, arrays: Instance) -> Array:
    return _separable_ellipsoid(_rotate(arrays.r, d), arrays)


def _discus(d: Array, arrays: Instance) -> Array:
    z = _t_osz(_rotate(arrays.r, d))
    return 1e6 * z[0] ** 2 + jnp.sum(z[1:] ** 2)


def _bent_cigar(d: Array, arrays: Instance) -> Array:
    z = _rotate(arrays.r, _t_asy(0.5, _rotate(arrays.r, d)))
    return z[0] ** 2 + 1e6 * jnp.sum(z[1:] ** 2)


def _sharp_ridge(d: Array, arrays: Instance) -> Array:
    z = _r_lambda_q(10, d, arrays)
    return z[0] ** 2 + 100 * jnp.linalg.norm(z[1:])


def _different_powers(d: Array, arrays: Instance) -> Array:
    powers = jnp.asarray(np.linspace(2, 6, len(d)), d.dtype)
    return jnp.sqrt(jnp.sum(abs(_rotate(arrays.r, d)) ** powers))


def _rotated_rastrigin(d: Array, arrays: Instance) -> Array:
    return _rastrigin(_r_lambda_q(10, _t_asy(0.2, _t_osz(_rotate(arrays.r, d))), arrays))


def _weierstrass(d: Array, arrays: Instance) -> Array:
    z = _r_lambda_q(0.01, _t_osz(_rotate(arrays.r, d)), arrays)
    k = np.arange(12)[:, None]
    waves = jnp.sin(jnp.asarray(np.pi * 3.0**k, d.dtype) * z[None]) ** 2
    mean = jnp.sum(jnp.asarray(2 * 0.5**k, d.dtype) * waves) / len(d)
    return 10 * mean**3 + 10 / len(d) * _f_pen(d + arrays.solution)


def _schaffers(condition: float, d: Array, arrays: Instance) -> Array:
    z = _lambda_alpha(condition, _rotate(arrays.q, _t_asy(0.5, _rotate(arrays.r, d))))
    s = jnp.sqrt(z[:-1] ** 2 + z[1:] ** 2)
    mean = jnp.mean(jnp.sqrt(s) * (1 + jnp.sin(50 * s**0.2) ** 2))
    return mean**2 + 10 * _f_pen(d + arrays.solution)


def _griewank_rosenbrock(d: Array, arrays: Instance) -> Array:
    s = _rosenbrock_terms(_rotate(arrays.q, d))
    return 10 * jnp.mean(s / 4000 + 2 * jnp.sin(s / 2) ** 2)


def _schwefel(d: Array, arrays: Instance) -> Array:
    best = 200 * SCHWEFEL_SOLUTION
    mirrored = 2 * jnp.sign(arrays.solution) * d
    shift = 100 * _lambda_alpha(10, mirrored + 0.25 * jnp.pad(mirrored[:-1], (1, 0)))
    z = best + shift
    root = jnp.sqrt(abs(z))
    # z sin √|z| minus its value at `best`, by sin a − sin b = 2 cos((a + b)/2) sin((a − b)/2).
    root_sum = root + math.sqrt(best)
    root_difference = jnp.where(z > 0, shift, -z - best) / root_sum
    gain = shift * jnp.sin(root) + 2 * best * jnp.cos(root_sum / 2) * jnp.sin(root_difference / 2)
    return 100 * _f_pen(z / 100) - jnp.mean(gain) / 100


def _gallagher(count: int, d: Array, arrays: Instance) -> Array:
    heights = jnp.asarray(np.append(10, np.linspace(1.1, 9.1, count - 1)), d.dtype)
    offsets = _rotate(arrays.q, d)[None] - arrays.peaks[:count]
    distances = jnp.sum(arrays.peak_scales[:count] * offsets**2, axis=1) / (2 * len(d))
    depth = jnp.min((10 - heights) - heights * jnp.expm1(-distances))
    return _t_osz(depth) ** 2 + _f_pen(d + arrays.solution)


def _katsuura(d: Array, arrays: Instance) -> Array:
    scales = jnp.asarray(2.0 ** np.arange(1, 33)[:, None], d.dtype)
    scaled = scales * _r_lambda_q(100, d, arrays)[None]
    distances = jnp.sum(abs(scaled - jnp.round(scaled)) / scales, axis=0)
    logarithm = jnp.sum(jnp.log1p(jnp.arange(1, len(d) + 1, dtype=d.dtype) * distances))
    penalty = _f_pen(d + arrays.solution)
    return 10 / len(d) ** 2 * jnp.expm1(10 / len(d) ** 1.2 * logarithm) + penalty


def _lunacek(d: Array, arrays: Instance) -> Array:
    s = 1 - 1 / (2 * math.sqrt(len(d) + 20) - 8.2)
    offset = 2.5 + math.sqrt((2.5**2 - 1) / s)
    mirrored = 2 * jnp.sign(arrays.solution) * d
    funnels = jnp.minimum(jnp.sum(mirrored**2), len(d) + s * jnp.sum((mirrored + offset) ** 2))
    cosines = _sum_cosines(_r_lambda_q(100, mirrored, arrays))
    return funnels + cosines + 1e4 * _f_pen(d + arrays.solution)


FUNCTIONS: tuple[Callable[[Array, Instance], Array], ...] = (
    _sphere,
    _separable_ellipsoid,
    _separable_rastrigin,
    _bueche_rastrigin,
    _linear_slope,
    _attractive_sector,
    _step_ellipsoid,
    _rosenbrock,
    _rotated_rosenbrock,
    _ellipsoid,
    _discus,
    _bent_cigar,
    _sharp_ridge,
    _different_powers,
    _rotated_rastrigin,
    _weierstrass,
    partial(_schaffers, 10),
    partial(_schaffers, 1000),
    _griewank_rosenbrock,
    _schwefel,
    partial(_gallagher, PEAKS[21]),
    partial(_gallagher, PEAKS[22]),
    _katsuura,
    _lunacek,
)


def _rotate(matrix: Array, z: Array) -> Array:
    return jnp.matmul(matrix, z, precision=jax.lax.Precision.HIGHEST)


def _geomspace_like(last: float, like: Array) -> Array:
    return jnp.asarray(np.geomspace(1, last, len(like)), like.dtype)


def _lambda_alpha(condition: float, z: Array) -> Array:
    """Λ^condition z."""
    return _geomspace_like(math.sqrt(condition), z) * z


def _r_lambda_q(condition: float, z: Array, arrays: Instance) -> Array:
    """R Λ^condition Q z."""
    return _rotate(arrays.r, _lambda_alpha(condition, _rotate(arrays.q, z)))


def _t_osz(z: Array) -> Array:
    """T_osz."""
    log = jnp.log(jnp.where(z == 0, 1, abs(z)))
    first, second = jnp.where(z > 0, 10 * log, 5.5 * log), jnp.where(z > 0, 7.9 * log, 3.1 * log)
    return z * jnp.exp(0.049 * (jnp.sin(first) + jnp.sin(second)))


def _t_asy(beta: float, z: Array) -> Array:
    """T_asy^beta."""
    positive = jnp.where(z > 0, z, 1)
    slopes = jnp.asarray(np.linspace(0, beta, len(z)), z.dtype)
    return z * positive ** (slopes * jnp.sqrt(positive))


def _f_pen(x: Array) -> Array:
    """f_pen."""
    return jnp.sum(jnp.maximum(0, abs(x) - 5) ** 2)


def _sum_cosines(z: Array) -> Array:
    """10 (D − Σ cos 2πz)."""
    return 20 * jnp.sum(jnp.sin(math.pi * z) ** 2)


def _rastrigin(z: Array) -> Array:
    return _sum_cosines(z) + jnp.sum(z**2)


def _rosenbrock_terms(d: Array) -> Array:
    """100 (zᵢ² − zᵢ₊₁)² + (zᵢ − 1)², in w = z − 1."""
    w = get_rosenbrock_scale(len(d)) * d
    return 100 * (w[:-1] * (w[:-1] + 2) - w[1:]) ** 2 + w[:-1] ** 2
