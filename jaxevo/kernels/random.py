"""Random numbers from an integer hash of the key and the position.

`jax.random` costs about 10 ns a number on a CPU, fifty times a pass over memory. These cost a few
multiplications, fuse into the pass that uses them, and do not depend on how an array is sharded.
They are good for search, and not for cryptography.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxevo.kernels import ranking
from jaxevo.kernels.population import materialize_on_cpu

_GOLDEN_RATIO = np.uint32(0x9E3779B9)  # 2**32 / φ, the increment of a Weyl sequence
_MAX_EXACT_SHUFFLE = 256  # indices; ranking them takes quadratic time
_SHUFFLE_ROUND_COUNT = 2  # passes the independence tests in tests/kernels/test_random.py


def _mix_bits(word: Array) -> Array:
    """A bijection of 32-bit words in which each input bit flips about half of the output."""
    word = (word ^ (word >> 16)) * np.uint32(0x21F0AAAD)
    word = (word ^ (word >> 15)) * np.uint32(0x735A2D97)
    return word ^ (word >> 15)


def _multiply_high(first: Array, second: ArrayLike) -> Array:
    """The upper word of a product of two words. `lax.mulhi` does not compile on a mesh."""
    (a, b), (c, d) = ((word >> 16, word & 0xFFFF) for word in (first, jnp.asarray(second)))
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16)


def _get_words(key: Array) -> tuple[Array, Array]:
    data = jax.random.key_data(key)
    return data[0], data[1]


def wrap_key(words: Array) -> Array:
    """Two 32-bit words as a key that `jax.random` accepts too."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def split(key: Array, count: int = 2) -> Array:
    """`count` independent keys."""
    low, high = _get_words(key)
    counter = jnp.arange(1, 2 * count + 1, dtype=jnp.uint32).reshape(count, 2) * _GOLDEN_RATIO
    return wrap_key(materialize_on_cpu(_mix_bits(_mix_bits(_mix_bits(low + counter) ^ high) + low)))


def sample_bits_at(key: Array, row: ArrayLike, column: ArrayLike | None = None) -> Array:
    """32 random bits for each position. Without columns, no two rows get the same bits.

    Rows and columns are hashed separately, so nothing overflows when their product passes 2**32.
    """
    low, high = _get_words(key)
    seed = _mix_bits(_mix_bits(jnp.asarray(row).astype(jnp.uint32) * _GOLDEN_RATIO + low) ^ high)
    if column is None:
        return seed
    column = jnp.asarray(column).astype(jnp.uint32)
    return _mix_bits(materialize_on_cpu(seed) ^ (column * _GOLDEN_RATIO + high))


def bits(key: Array, shape: tuple[int] | tuple[int, int]) -> Array:
    """A vector or a matrix of random 32-bit words."""
    return sample_bits_at(key, *jnp.indices(shape, jnp.uint32, sparse=True))


def uniform(bits: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Uniform on (0, 1), excluding the endpoints."""
    return ((bits >> 9).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-23


def normal(bits: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """Standard normal, by Box and Muller: 21 bits give the radius and 11 the angle."""
    radius = ((bits >> 11).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-21
    angle = (((bits & 2047).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-11 - 0.5) * math.pi
    sine = jnp.ones_like(angle)
    for order in range(11, 1, -2):  # Taylor's series, since XLA:CPU does not vectorize its own sine
        sine = 1 - sine * angle * angle * (1 / (order * (order - 1)))
    return (jnp.sqrt(-2 * jnp.log(radius)) * angle * sine).astype(dtype)


def bernoulli(bits: Array, probability: ArrayLike) -> Array:
    """True with the given probability, which may be as small as 2**-31."""
    return (bits >> 1) < (jnp.asarray(probability, jnp.float32) * 2.0**31).astype(jnp.uint32)


def sample_integers(bits: Array, limit: ArrayLike) -> Array:
    """An integer in [0, limit), with probabilities that are equal to within `limit / 2**32`."""
    return _multiply_high(bits, jnp.asarray(limit).astype(jnp.uint32)).astype(jnp.int32)


def round_to_bfloat16(bits: Array, values: Array) -> Array:
    """Stochastic rounding, which is unbiased, so that small steps accumulate."""
    word = lax.bitcast_convert_type(values, jnp.uint32) + (bits >> 16)
    rounded = lax.bitcast_convert_type((word >> 16).astype(jnp.uint16), jnp.bfloat16)
    return jnp.where(jnp.isnan(values), values.astype(jnp.bfloat16), rounded)


def shuffle(key: Array, index: Array, size: ArrayLike) -> Array:
    """Where a random permutation of `range(size)` sends each index. `size` may be traced.

    `index` has each number of that range once. The result for any other entry is unspecified.
    """
    size = jnp.asarray(size, jnp.int32)
    is_inside = (index >= 0) & (index < size)
    if index.size <= _MAX_EXACT_SHUFFLE:
        # The bits are distinct, so their ranks are a uniform permutation.
        return ranking.rank_distinct(jnp.where(is_inside, bits(key, (index.size,)), ~np.uint32(0)))

    # No sort: rotate, interleave the halves, and permute a power-of-two window at each end.
    width = 31 - lax.clz(size).astype(jnp.uint32)
    window, end = (1 << width) - 1, size.astype(jnp.uint32)
    draws = bits(key, (_SHUFFLE_ROUND_COUNT, 3))
    is_shift = np.arange(3)[None] == 0
    draws = materialize_on_cpu(jnp.where(is_shift, _multiply_high(draws, end), draws))

    def permute(target: Array, draw: Array) -> Array:
        mixed = ((target ^ (draw >> 16)) * (draw | 1)) & window
        mixed = ((mixed ^ (mixed >> ((width + 1) >> 1))) * _GOLDEN_RATIO) & window
        return jnp.where(target <= window, mixed ^ (mixed >> ((width + 1) >> 1)), target)

    target = jnp.where(is_inside, index, 0).astype(jnp.uint32)
    for shift, first, last in draws:
        target = jnp.minimum(target + shift, target + shift - end)
        target = jnp.where(2 * target < end, 2 * target, 2 * target + 1 - (end + (end & 1)))
        target = materialize_on_cpu(permute(end - 1 - permute(target, first), last))
    return target.astype(jnp.int32)


def sample_sparse_indices(
    key: Array, shape: tuple[int, int], probability: float
) -> tuple[Array, Array, Array]:
    """Rows and columns that select each cell of a matrix independently, and a validity mask.

    A Poisson number of uniform samples misses a cell with probability exp(-rate), so a sparse mask
    costs only as much as it has entries. A cell may be sampled twice.
    """
    expected = -math.log1p(-probability) * math.prod(shape)
    count = np.arange(1, int(expected + 7 * math.sqrt(expected)) + 12)  # to 7 standard deviations
    mass = np.exp(np.cumsum(np.log(expected / count)) - expected)
    is_valid = bernoulli(sample_bits_at(key, 0), np.cumsum(mass[::-1])[::-1].astype(np.float32))
    sample = jnp.arange(count.size)
    row, column, low_word = (sample_bits_at(key, 3 * sample + part) for part in (1, 2, 3))
    # 32 bits alone would favour some of 10**8 columns by 2%, so a second word carries into them.
    column_count = np.uint32(shape[1])
    carry = (column * column_count > ~_multiply_high(low_word, column_count)).astype(jnp.int32)
    row, column = sample_integers(row, shape[0]), sample_integers(column, column_count) + carry
    return materialize_on_cpu((row, column, is_valid))
