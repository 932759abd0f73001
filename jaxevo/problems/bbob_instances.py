"""The instances of the BBOB functions, drawn on the host as COCO draws them.

The generator and its seeds are those of BBOB 2009, which every later version has kept.
"""

from typing import Any, NamedTuple

import numpy as np

SCHWEFEL_SOLUTION = 4.2096874637 / 2
PEAKS = {21: 101, 22: 21}

_MODULUS = 2**31 - 1
_SHARED_SEEDS = {4: 3, 18: 17}
_SECOND_STREAM = 1_000_000


class Instance(NamedTuple):
    """The arrays of one instance. Their shapes depend on the dimension D alone.

    Attributes:
        optimum: The minimum value.
        solution: (D,), where that value is reached.
        r: (D, D), the rotation that COCO applies first in f10 to f18, and last in its RΛQ.
        q: (D, D), the other rotation.
        peaks: (101, D), Gallagher's peaks, rotated and relative to the solution; else zeros.
        peak_scales: (101, D), the diagonal of each peak's quadratic form; else zeros.
        solution_residual: (D,), what rounding `solution` to float32 removes from it.
    """

    optimum: Any
    solution: Any
    r: Any
    q: Any
    peaks: Any
    peak_scales: Any
    solution_residual: Any


def draw_instance(function: int, dimension: int, instance: int) -> Instance:
    """COCO's instance, in float64."""
    seed = _SHARED_SEEDS.get(function, function) + 10_000 * instance
    r, q = _draw_rotation(dimension, seed + _SECOND_STREAM), _draw_rotation(dimension, seed)
    peaks, peak_scales = np.zeros((2, max(PEAKS.values()), dimension))
    if function in PEAKS:
        count = PEAKS[function]
        centres = _draw_peak_centres(count, dimension, seed)
        solution = centres[0]
        peaks[:count] = (centres - solution) @ q.T
        peak_scales[:count] = _draw_peak_scales(count, dimension, seed)
    else:
        solution = _draw_solution(function, q, seed)
    residual = solution - solution.astype(np.float32)
    return Instance(_draw_optimum(seed), solution, r, q, peaks, peak_scales, residual)


def get_rosenbrock_scale(dimension: int) -> float:
    """The factor by which f8, f9 and f19 stretch their input."""
    return max(1.0, dimension**0.5 / 8)


def _draw_optimum(seed: int) -> np.float64:
    cauchy = _normal(1, seed)[0] / _normal(1, seed + 1)[0]
    return np.clip(np.floor(1e4 * cauchy + 0.5) / 100, -1000, 1000)


def _draw_solution(function: int, q: np.ndarray, seed: int) -> np.ndarray:
    dimension = len(q)
    uniform = _uniform(dimension, seed + _SECOND_STREAM if function == 12 else seed)
    point = 8 * np.floor(1e4 * uniform) / 1e4 - 4
    point[point == 0] = -1e-5
    match function:
        case 4:
            point[::2] = np.abs(point[::2])
        case 5:
            point = 5 * np.sign(point)
        case 8:
            point *= 0.75
        case 9 | 19:
            point = 0.5 * q.sum(axis=0) / get_rosenbrock_scale(dimension)
        case 20:
            point = np.copysign(SCHWEFEL_SOLUTION, uniform - 0.5)
        case 24:
            point = np.copysign(1.25, _normal(dimension, seed))
    return point


def _draw_peak_centres(count: int, dimension: int, seed: int) -> np.ndarray:
    radius = 5.0 if count == PEAKS[21] else 4.9
    centres = (2 * radius * _uniform(count * dimension, seed) - radius).reshape(count, dimension)
    centres[0] *= 0.8
    return centres


def _draw_peak_scales(count: int, dimension: int, seed: int) -> np.ndarray:
    highest = 0.5 if count == PEAKS[21] else 1.0
    conditions = 1000 ** np.append(highest, np.argsort(_uniform(count - 1, seed)) / (count - 2))
    orders = np.argsort([_uniform(dimension, seed + 1000 * peak) for peak in range(count)], axis=1)
    return conditions[:, None] ** (orders / (dimension - 1) - 0.5)


def _draw_rotation(dimension: int, seed: int) -> np.ndarray:
    """Gram–Schmidt on normal columns, which is QR with a positive diagonal."""
    basis, triangle = np.linalg.qr(_normal(dimension**2, seed).reshape(dimension, dimension).T)
    return basis * np.sign(np.diag(triangle))


def _normal(count: int, seed: int) -> np.ndarray:
    """Box and Muller's transform."""
    radius, angle = _uniform(2 * count, seed).reshape(2, count)
    return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)


def _uniform(count: int, seed: int) -> np.ndarray:
    """Park and Miller's generator, behind Bays and Durham's shuffle of 32 slots."""
    stream = [seed := seed * 16807 % _MODULUS for _ in range(40 + count)]
    slots = stream[39:7:-1]
    value, values = slots[0], []
    for replacement in stream[40:]:
        slot = value // (2**26 + 1)
        value, slots[slot] = slots[slot], replacement
        values.append(value)
    return np.array(values) / _MODULUS
