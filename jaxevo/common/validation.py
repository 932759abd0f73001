"""Checks of settings. A traced value passes, so that settings can be swept under `vmap`."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import chex
import jax
import numpy as np

from jaxevo.common import pytrees


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)  # pyright: ignore


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> Any:
    """A finite number from `low` to `high`, as an array: changing it causes no recompilation."""
    array = value if is_traced(value) else np.asarray(value)
    if array.shape or array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number, but it is {value!r}.")
    if is_traced(value):
        return value
    if not (low <= array <= high and np.isfinite(array)):
        raise ValueError(f"{name} must be a finite number in [{low}, {high}], but it is {value}.")
    return array.astype(np.float32)


def check_count(name: str, value: Any, minimum: int = 1) -> int:
    """An integer-valued number that is static."""
    if is_traced(value):
        raise TypeError(f"{name} sets the size of arrays, so it cannot be traced.")
    scalar = np.asarray(value)[()]
    if not isinstance(scalar, numbers.Real) or not float(scalar).is_integer():
        raise TypeError(f"{name} must be an integer, but it is {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but it is {value}.")
    return int(value)


def check_integer(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int, or raise an error that names it."""
    allowed = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    message = f"{name} must be an integer {allowed}, got {value!r}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(message)
    number = int(value)
    if number < minimum or (maximum is not None and number > maximum):
        raise ValueError(message)
    return number


def check_choice[T](name: str, value: T, options: Collection[T]) -> T:
    if not any(type(value) is type(option) and value == option for option in options):
        raise ValueError(f"{name} must be one of {list(options)}, but it is {value!r}.")
    return value


def check_shape(name: str, array: Any, expected: tuple[int, ...]) -> None:
    try:
        chex.assert_shape(array, expected)
    except AssertionError:
        raise ValueError(f"{name} must have shape {expected}, but it has {array.shape}.") from None


def _create_key(seed: int) -> jax.Array:
    """A key that depends on every bit of `seed`. Without 64-bit mode, JAX reads only 32."""
    if -(2**31) <= seed < 2**32:
        return jax.random.key(seed)
    words = jax.numpy.asarray(np.array(divmod(seed % 2**64, 2**32), np.uint32))
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    for shift in range(64, seed.bit_length(), 32):
        key = jax.random.fold_in(key, np.uint32((seed >> shift) % 2**32))
    return key


def _get_default_key_shape() -> tuple[int, ...]:
    # A new function each time, because the tracing cache ignores a change of the default generator.
    return jax.eval_shape(lambda: jax.random.PRNGKey(0)).shape


def parse_key(key: Any) -> jax.Array:
    """A typed key from a typed key, an old-style `PRNGKey` or an integer seed of any size."""
    dtype, shape = getattr(key, "dtype", np.dtype(type(key))), np.shape(key)
    if pytrees.is_key(key):
        if not shape:
            return key
    elif np.issubdtype(dtype, np.integer) and not shape:
        return jax.random.key(key) if isinstance(key, jax.Array) else _create_key(int(key))
    elif dtype == np.uint32 and shape == _get_default_key_shape():
        return jax.random.wrap_key_data(key)
    elif dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key, impl="threefry2x32")
    raise TypeError(f"key must be one JAX random key or an integer seed, but it is {key!r}.")
