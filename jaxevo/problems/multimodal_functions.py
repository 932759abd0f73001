"""The functions of the CEC 2013 niching suite, all to be maximized.

Reference: Li, Engelbrecht and Epitropakis, "Benchmark Functions for CEC'2013 Special Session and
Competition on Niching Methods for Multimodal Function Optimization", 2013.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_TRAP_POSITIONS = (0, 2.5, 5, 7.5, 12.5, 17.5, 22.5, 27.5, 30)
_TRAP_VALUES = (200, 0, 160, 0, 140, 0, 160, 0, 200)
_WEIERSTRASS_TERM_COUNT = 21
_COMPONENT_HEIGHT = 2000  # of each component, at a distance of 5 in every coordinate


def compute_uneven_trap(x: Array) -> Array:
    knots = (jnp.array(each, x.dtype) for each in (_TRAP_POSITIONS, _TRAP_VALUES))
    return jnp.interp(x[0], *knots)


def compute_equal_maxima(x: Array) -> Array:
    return jnp.sin(5 * jnp.pi * x[0]) ** 6


def compute_decreasing_maxima(x: Array) -> Array:
    return 4 ** -(((x[0] - 0.08) / 0.854) ** 2) * compute_equal_maxima(x**0.75 - 0.05)


def compute_himmelblau(x: Array) -> Array:
    return 200 - (x[0] ** 2 + x[1] - 11) ** 2 - (x[0] + x[1] ** 2 - 7) ** 2


def compute_camel_back(x: Array) -> Array:
    first, second = x**2
    return -((4 - 2.1 * first + first**2 / 3) * first + x[0] * x[1] + 4 * (second - 1) * second)


def compute_shubert(x: Array) -> Array:
    return -jnp.prod(sum(j * jnp.cos((j + 1) * x + j) for j in range(1, 6)))


def compute_vincent(x: Array) -> Array:
    return jnp.mean(jnp.sin(10 * jnp.log(x)))


def compute_modified_rastrigin(x: Array) -> Array:
    return -jnp.sum(10 + 9 * jnp.cos(2 * jnp.pi * jnp.array([3, 4], x.dtype) * x))


# The components are zero at the origin. Each takes a stack of points, with coordinates last.


def _compute_sphere(z: Array) -> Array:
    return jnp.sum(z**2, -1)


def _compute_rastrigin(z: Array) -> Array:
    return jnp.sum(z**2 + 20 * jnp.sin(jnp.pi * z) ** 2, -1)


def _compute_griewank(z: Array) -> Array:
    divisors = np.sqrt(np.arange(1, z.shape[-1] + 1, dtype=z.dtype))[None]
    return _compute_sphere(z) / 4000 + (1 - jnp.prod(jnp.cos(z / divisors), -1))


def _compute_weierstrass(z: Array) -> Array:
    """Σ 2⁻ᵏ (1 − cos(2π 3ᵏ z)). Cubing a unit complex number triples its angle without a cosine."""

    def add_term(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        real, imaginary, total = carry
        real_square, imaginary_square = real**2, imaginary**2
        norm_correction = 2.5 - 1.5 * (real_square + imaginary_square)  # of the rounding error
        return (
            real * (real_square - 3 * imaginary_square) * norm_correction,
            imaginary * (3 * real_square - imaginary_square) * norm_correction,
            2 * total + imaginary_square,
        )

    angle, count = jnp.pi * (z - jnp.round(z)), _WEIERSTRASS_TERM_COUNT
    carry = jnp.cos(angle), jnp.sin(angle), jnp.zeros_like(z)
    return jnp.sum(lax.fori_loop(0, count, add_term, carry)[2], -1) * 0.5 ** (count - 2)


def _compute_griewank_rosenbrock(z: Array) -> Array:
    inner = 100 * ((z + 1) ** 2 - jnp.roll(z + 1, -1, -1)) ** 2 + z**2
    return jnp.sum(inner**2 / 4000 + (1 - jnp.cos(inner)), -1)


class Composition(NamedTuple):
    """A weighted mean of components, each of which has one global optimum at its shift."""

    functions: tuple[Callable[[Array], Array], ...]  # each is used for two components
    stretches: tuple[float, ...]  # λ, for each component
    widths: tuple[float, ...]  # σ of each component's weight
    is_rotated: bool

    def compute_value(self, x: Array, shifts: Any, rotations: Any) -> Array:
        offsets = x[None] - jnp.asarray(shifts, x.dtype)
        variances = x.size * np.square(self.widths, dtype=x.dtype)
        weights = jnp.exp(-_compute_sphere(offsets) / (2 * variances))
        weights *= jnp.where(weights == weights.max(), 1, 1 - weights.max() ** 10)
        rotations = jnp.asarray(rotations, x.dtype)
        heights = self._compute_components(jnp.full_like(offsets, 5), rotations)
        values = _COMPONENT_HEIGHT * self._compute_components(offsets, rotations) / heights
        return -jnp.sum(weights * values) / weights.sum()

    def _compute_components(self, offsets: Array, rotations: Array) -> Array:
        stretched = offsets / np.array(self.stretches, offsets.dtype)[:, None]
        z = jnp.einsum("ci,cij->cj", stretched, rotations, precision="highest")
        pairs = zip(self.functions, jnp.split(z, len(self.functions)), strict=True)
        return jnp.concatenate([function(pair) for function, pair in pairs])


COMPOSITIONS = (
    Composition(
        (_compute_griewank, _compute_weierstrass, _compute_sphere),
        (1, 1, 8, 8, 1 / 5, 1 / 5),
        (1,) * 6,
        False,
    ),
    Composition(
        (_compute_rastrigin, _compute_weierstrass, _compute_griewank, _compute_sphere),
        (1, 1, 10, 10, 1 / 10, 1 / 10, 1 / 7, 1 / 7),
        (1,) * 8,
        False,
    ),
    Composition(
        (_compute_griewank_rosenbrock, _compute_weierstrass, _compute_griewank),
        (1 / 4, 1 / 10, 2, 1, 2, 5),
        (1, 1, 2, 2, 2, 2),
        True,
    ),
    Composition(
        (_compute_rastrigin, _compute_griewank_rosenbrock, _compute_weierstrass, _compute_griewank),
        (4, 1, 4, 1, 1 / 10, 1 / 5, 1 / 10, 1 / 40),
        (1, 1, 1, 1, 1, 2, 2, 2),
        True,
    ),
)
