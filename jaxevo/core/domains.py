"""Typed leaves: declarations in `params` of the values that a leaf may take."""

import dataclasses
import functools
import numbers
import zlib
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxevo.common import pytrees, validation
from jaxevo.common.pytrees import PyTree

type Kind = Literal["binary", "integer", "choice", "permutation", "real"]
type Shape = int | tuple[int, ...]

MAX_INTEGER = 2**24  # A gene is a float32, which holds every integer up to this magnitude.
_MAX_DESCRIPTION_LENGTH = 200  # characters


@dataclasses.dataclass(frozen=True, eq=False)
class Domain:
    """The values of a typed leaf. A gene holds the value, or for a choice the option's index."""

    kind: Kind
    shape: tuple[int, ...]
    lower: np.ndarray  # of the genes, like `upper`. Both broadcast to `shape`.
    upper: np.ndarray
    log: bool = False
    options: tuple[Any, ...] = ()

    @functools.cached_property
    def _identity(self) -> Hashable:
        bounds = [(x.shape, x.tobytes()) for x in (self.lower, self.upper)]
        return self.kind, self.shape, *bounds, self.log, *map(pytrees.get_hash_key, self.options)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Domain) and self._identity == other._identity)

    def __repr__(self) -> str:
        """The same text in every process, for checkpoints."""
        match self.kind:
            case "binary" | "permutation":
                return f"{self.kind}({self.shape})"
            case "choice":
                text = _describe_option(list(self.options))
            case _:
                text = f"{self.lower.tolist()}, {self.upper.tolist()}"
        if len(text) > _MAX_DESCRIPTION_LENGTH:
            text = f"{text[:40]}... with CRC-32 {zlib.crc32(ascii(text).encode()):08x}"
        return f"{self.kind}({text}, shape={self.shape}{', log=True' if self.log else ''})"

    @functools.cached_property
    def option_values(self) -> np.ndarray | None:
        """The options of a choice as an array, if they are all numbers or all booleans."""
        is_boolean = [isinstance(option, bool | np.bool_) for option in self.options]
        if any(is_boolean) or not self.options:
            return np.array(self.options, bool) if self.options and all(is_boolean) else None
        if all(isinstance(option, numbers.Integral) for option in self.options):
            return np.array(self.options, np.int32)
        is_numeric = all(isinstance(option, numbers.Real) for option in self.options)
        return np.array(self.options, float) if is_numeric else None

    @property
    def dtype(self) -> np.dtype:
        """Of the arrays that a traced objective gets. JAX narrows float64 outside 64-bit mode."""
        if self.option_values is not None:
            return self.option_values.dtype
        return np.dtype({"binary": bool, "real": float}.get(self.kind, np.int32))

    def encode_values(self, values: Any) -> Any:
        """The genes of an array. A number that is no option gets the index of a nearby one."""
        if self.option_values is None:
            return values
        values, order = jnp.asarray(values), np.argsort(self.option_values)
        dtype = values.dtype if self.dtype == float else np.int32
        table = jnp.asarray(self.option_values[order].astype(dtype))
        return jnp.take(order, jnp.searchsorted(table, values.astype(dtype)), mode="clip")

    def decode_genes(self, genes: Array, dtype: Any) -> Array:
        if self.option_values is None:
            return genes.astype(dtype)
        return jnp.take(self.option_values.astype(dtype), genes.astype(jnp.int32), mode="clip")

    def convert_to_host(self, values: np.ndarray) -> Any:
        """What a host objective gets: the options themselves, and Python scalars unless stacked."""
        if self.kind != "choice":
            return values if values.ndim else values.item()
        if self.option_values is not None:
            if values.ndim:
                return values
            return self.options[np.argmax(self.option_values.astype(values.dtype) == values)]
        return np.fromiter(self.options, object, len(self.options))[values]

    def convert_from_host(self, value: Any, name: str) -> np.ndarray:
        """The inverse of `convert_to_host`, which checks that `value` is in the domain."""
        if validation.is_traced(*jax.tree.leaves(value)):
            raise TypeError(f"{name} cannot be traced. Use init_population for a traced start.")
        if self.kind == "choice":
            value = self._find_options(value, len(self.shape), name)
        genes = _read_numbers(name, value, self.kind != "real")
        try:
            genes = np.broadcast_to(genes, self.shape)
        except ValueError:
            raise ValueError(f"{name} must have shape {self.shape}, not {genes.shape}.") from None
        # A value of a float32 run may be a bound that was rounded to float32.
        dtype = np.float32 if self.kind == "real" else float
        with np.errstate(over="ignore"):
            lower, upper, rounded = (x.astype(dtype) for x in (self.lower, self.upper, genes))
        is_valid = np.all((lower <= rounded) & (rounded <= upper))
        if not is_valid or (self.kind == "permutation" and np.unique(genes).size < genes.size):
            raise ValueError(f"{name} must be a value of {self}, but it is {value!r:.200}.")
        if self.option_values is not None:
            return np.asarray(self.option_values[genes.astype(np.int32)])
        return genes.astype(self.dtype)

    def create_leaf(self, value: Any, name: str) -> "TypedLeaf":
        """A leaf that starts from a value as a host objective gets it, or as a traced one does."""
        is_index = pytrees.is_array(value) and value.dtype == np.int32
        if is_index and self.options and self.option_values is None:
            indices = dataclasses.replace(self, kind="integer", options=())
            return TypedLeaf(self, indices.convert_from_host(value, name))
        return TypedLeaf(self, self.convert_from_host(value, name))

    def _find_options(self, value: Any, rank: int, name: str) -> Any:
        """Nested lists of indices. Only `rank` levels are axes, since an option may be a list."""
        if not rank or not (isinstance(value, list | tuple) or np.ndim(value)):
            return self._find_option(value, name)
        items = np.asarray(value) if isinstance(value, Array) else value
        return [self._find_options(item, rank - 1, name) for item in items]

    def _find_option(self, value: Any, name: str) -> int:
        is_number = isinstance(value, numbers.Real) or (pytrees.is_array(value) and not value.ndim)
        if self.option_values is not None and is_number:
            is_single = getattr(value, "dtype", None) == np.float32
            table = self.option_values.astype(np.float32) if is_single else self.option_values
            matches = np.flatnonzero(table == np.asarray(value)).tolist()
        else:
            matches = [i for i, option in enumerate(self.options) if _are_equal(option, value)]
        if not matches:
            raise ValueError(f"{name} must be an option of {self}, but it is {value!r:.200}.")
        return matches[0]


@dataclasses.dataclass(frozen=True, eq=False)
class TypedLeaf:
    """A leaf of `params`, from `binary`, `integer`, `choice`, `permutation` or `real`."""

    domain: Domain
    initial: np.ndarray  # as a traced objective gets it

    @property
    def options(self) -> tuple[Any, ...]:
        """The options of a choice, for looking up an index."""
        return self.domain.options

    def __hash__(self) -> int:
        return hash(self.domain)

    def __eq__(self, other: object) -> bool:
        is_same_domain = isinstance(other, TypedLeaf) and self.domain == other.domain
        return is_same_domain and np.array_equal(self.initial, other.initial)  # pyright: ignore

    def __repr__(self) -> str:
        return repr(self.domain)


def has_typed_leaves(params: PyTree) -> bool:
    return any(isinstance(leaf, TypedLeaf) for leaf in jax.tree.leaves(params))


def binary(shape: Shape = (), *, initial: ArrayLike | None = None) -> TypedLeaf:
    """A leaf of booleans. Without `initial`, the first member has them all false.

    >>> import jaxevo
    >>> result = jaxevo.maximize(lambda bits: bits.sum(), jaxevo.binary(20), key=0, target=20)
    >>> bool(result.best.all())
    True
    """
    domain = Domain("binary", _read_shape(shape), np.array(0), np.array(1))
    return _create_leaf(domain, False if initial is None else initial)


def integer(
    lower: ArrayLike, upper: ArrayLike, shape: Shape = (), *, initial: ArrayLike | None = None
) -> TypedLeaf:
    """A leaf of ordered int32 values from `lower` to `upper`, both included.

    Args:
        lower: An integer or an array of integers, of magnitude at most 2**24, like `upper`.
        upper: The highest value.
        shape: The leaf's shape. By default it is that of the bounds.
        initial: The first member's value. By default it is the middle of the range.
    """
    low, high, shape = _read_bounds(lower, upper, shape, is_integer=True)
    if max(-low.min(), high.max()) > MAX_INTEGER:
        raise ValueError(
            f"integer needs lower and upper within ±2**24, the exact range of its float32 genes, "
            f"but they are {lower} and {upper}. Search an offset, or use real and round."
        )
    domain = Domain("integer", shape, low.astype(np.int64), high.astype(np.int64))
    return _create_leaf(domain, (low + high) // 2 if initial is None else initial)


def choice(options: Iterable[Any], shape: Shape = (), *, initial: Any = ...) -> TypedLeaf:
    """A leaf that is one of several options, which have no order.

    With `map`, the objective gets the option itself. A traced objective gets its value if all the
    options are numbers, and otherwise its index.

    Args:
        options: A sequence of distinct Python objects.
        shape: The shape of an array of independent choices among the same options.
        initial: The first member's option, or an array of options. By default it is the first.
    """
    if isinstance(options, str | bytes | Set | Mapping) or not isinstance(options, Iterable):
        raise TypeError(f"options must be a list, a tuple or a range, but it is {options!r:.200}.")
    if isinstance(options, range) and options[MAX_INTEGER:]:
        raise ValueError("options has more than 2**24 items, which is the limit.")
    options = tuple(np.asarray(options).tolist() if pytrees.is_array(options) else options)
    if not 0 < len(options) <= MAX_INTEGER:
        raise ValueError(f"options must have from 1 to 2**24 items, but it has {len(options)}.")
    if has_typed_leaves(options):
        raise TypeError("options cannot hold typed leaves. Put them beside the choice in params.")
    bounds = np.array(0), np.array(len(options) - 1)
    domain = Domain("choice", _read_shape(shape), *bounds, options=options)
    _check_options(domain)
    if initial is not ...:
        return _create_leaf(domain, initial)
    first = 0 if domain.option_values is None else options[0]
    return TypedLeaf(domain, np.full(domain.shape, first, domain.dtype))


def permutation(n: int, *, initial: ArrayLike | None = None) -> TypedLeaf:
    """A leaf that holds each of 0 to `n` − 1 once, as int32. `initial` is by default ascending."""
    n = validation.check_integer("n", n, 1, MAX_INTEGER)
    domain = Domain("permutation", (n,), np.array(0), np.array(n - 1))
    return _create_leaf(domain, np.arange(n) if initial is None else initial)


def real(
    lower: ArrayLike,
    upper: ArrayLike,
    shape: Shape = (),
    log: bool = False,
    *,
    initial: ArrayLike | None = None,
) -> TypedLeaf:
    """A leaf of floats from `lower` to `upper`.

    Args:
        lower: A finite number or an array of them, like `upper`.
        upper: The highest value.
        shape: The leaf's shape. By default it is that of the bounds.
        log: Whether to search the logarithm, so that every factor of ten gets equal effort.
        initial: The first member's value. By default it is the middle of the searched range.
    """
    validation.check_choice("log", log, (True, False))
    low, high, shape = _read_bounds(lower, upper, shape, is_integer=False)
    limits = np.finfo(np.float32)
    if max(-low.min(), high.max()) > float(limits.max):
        raise ValueError(f"lower and upper must be in the range of float32, not {lower}, {upper}.")
    if log and low.min() < float(limits.tiny):
        raise ValueError(f"log=True needs a positive lower of at least 1.2e-38, but it is {lower}.")
    middle = np.sqrt(low * high) if log else (low + high) / 2
    domain = Domain("real", shape, low, high, log)
    return _create_leaf(domain, middle if initial is None else initial)


def _create_leaf(domain: Domain, initial: Any) -> TypedLeaf:
    return TypedLeaf(domain, domain.convert_from_host(initial, "initial"))


def _read_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    sizes = tuple(validation.check_integer("Each size in shape", size) for size in sizes)
    if np.prod(sizes, dtype=float) >= 2**31:
        raise ValueError(f"shape {sizes} has more than 2**31 - 1 elements, which is the limit.")
    return sizes


def _read_numbers(name: str, value: Any, is_integer: bool) -> np.ndarray:
    if validation.is_traced(*jax.tree.leaves(value)):
        raise TypeError(f"{name} of a typed leaf is static, so it cannot be traced.")
    array = np.asarray(float(value) if isinstance(value, int) else value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise TypeError(f"{name} must be a number or an array of numbers, not {value!r:.200}.")
    array = array.astype(float)
    if not np.isfinite(array).all() or (is_integer and np.any(array % 1)):
        expected = "an integer" if is_integer else "finite"
        raise ValueError(f"{name} must be {expected}, but it is {value!r:.200}.")
    return array


def _read_bounds(
    lower: Any, upper: Any, shape: Any, is_integer: bool
) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    low, high = _read_numbers("lower", lower, is_integer), _read_numbers("upper", upper, is_integer)
    shape = _read_shape(shape)
    try:
        shape = shape or np.broadcast_shapes(low.shape, high.shape)
        is_reversed = np.broadcast_to(low, shape) > np.broadcast_to(high, shape)
    except ValueError:
        raise ValueError(
            f"lower of shape {low.shape} and upper of shape {high.shape} must broadcast to "
            f"{shape or 'one shape'}."
        ) from None
    if is_reversed.any():
        raise ValueError(f"lower must not be above upper, but they are {lower} and {upper}.")
    return low, high, shape


def _check_options(domain: Domain) -> None:
    try:
        values = domain.option_values
    except OverflowError:
        raise ValueError("options that are integers must be in the range of int32.") from None
    if values is None:
        distinct_count = len(set(map(pytrees.get_hash_key, domain.options)))
    elif not np.all(abs(values.astype(float)) <= np.finfo(np.float32).max, where=~np.isinf(values)):
        raise ValueError("options that are numbers must be in the range of float32, and not NaN.")
    else:
        distinct_count = np.unique(values.astype("f4") if values.dtype == float else values).size
    if distinct_count < len(domain.options):
        raise ValueError(f"options must be distinct, floats as float32 too, but {domain} repeats.")


def _are_equal(option: Any, value: Any) -> bool:
    if option is value:
        return True
    if pytrees.is_array(option):
        return np.array_equal(option, value)
    value = value.item() if isinstance(value, np.generic) else value
    is_comparable = isinstance(option, bool) == isinstance(value, bool)
    return is_comparable and not pytrees.is_array(value) and (option == value) is True


def _describe_option(option: Any) -> str:
    """Like `repr`, but without addresses, which differ between processes."""
    if isinstance(option, list | tuple | dict):
        items = option.items() if isinstance(option, dict) else option
        return f"[{', '.join(map(_describe_option, items))}]"
    if pytrees.is_array(option) and not pytrees.is_key(option):
        return repr(np.asarray(option).tolist())
    text = repr(option)
    if isinstance(option, str) or " at 0x" not in text:
        return text
    return getattr(option, "__qualname__", type(option).__qualname__)
