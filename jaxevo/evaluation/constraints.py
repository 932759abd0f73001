"""Read a user's constraints, in any accepted form, as one function whose values must be <= 0."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.common import pytrees, validation
from jaxevo.common.model_libraries import forbid_state_updates, is_instance_of
from jaxevo.common.pytrees import PyTree
from jaxevo.core.parameter_layout import ParameterLayout

# An equality `h(x) == b` holds within this times max(1, |b|). It becomes two inequalities.
EQUALITY_TOLERANCE = 1e-4


class _Term(NamedTuple):
    """`lower <= function(params, *args) <= upper`, for each entry."""

    function: Callable[..., Any]
    lower: np.ndarray
    upper: np.ndarray
    args: Sequence[Any] = ()

    def compute_values(self, params: PyTree) -> Iterator[Any]:
        """The excess over each finite bound."""
        output = self.function(params, *self.args)
        if not all(map(_is_number, jax.tree.leaves(output, is_leaf=lambda x: x is None))):
            raise TypeError(
                "constraints must return real numbers that are <= 0 where they hold, such as "
                f"`x.sum() - 5` for `x.sum() <= 5`, but it returned {output!r}."
            )
        values = _concatenate(jax.tree.leaves(output))
        if self.lower.size not in (1, len(values)):
            raise ValueError(
                f"A constraint has {self.lower.size} bounds in lb and ub, but {len(values)} values."
            )
        for sign, bounds in ((-1, self.lower), (1, self.upper)):
            bounds = np.broadcast_to(bounds, values.shape)
            if (indices := np.flatnonzero(np.isfinite(bounds))).size:
                selected = values if indices.size == len(values) else values[indices]
                yield sign * (selected - bounds[indices].astype(values.dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class Constraints:
    """It uses NumPy unless a value is traced, so a worker process starts no JAX backend."""

    terms: tuple[_Term, ...]

    def __call__(self, params: PyTree) -> Any:
        """One vector for one model."""
        with forbid_state_updates(params):
            return _concatenate([x for term in self.terms for x in term.compute_values(params)])

    def count_values(self, layout: ParameterLayout, params: PyTree) -> int:
        """The length of that vector, by tracing."""

        def compute_values(searched: list[Any], frozen: list[Any]) -> Any:
            return self(layout.combine_params(searched, frozen))

        shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in layout.searched]
        try:
            return jax.eval_shape(compute_values, shapes, layout.partition_params(params)[1]).size
        except jax.errors.JAXTypeError as error:
            error.add_note(
                "If JAX cannot trace constraints, pass map=map to minimize, or give init their "
                "number and tell their values."
            )
            raise


def parse_constraints(given: Any) -> Constraints | None:
    """From a function, a constraint of scipy.optimize, or a list of those. None without any."""
    if given is None or isinstance(given, Constraints):
        return given
    terms = tuple(map(_parse_term, given if isinstance(given, list | tuple) else [given]))
    return Constraints(terms) if terms else None


def _parse_term(given: Any) -> _Term:
    if isinstance(given, Mapping):
        kind = str(given.get("type")).lower()
        if kind not in ("eq", "ineq") or not callable(given.get("fun")):
            raise ValueError(
                f"A dict in constraints needs a 'type', 'eq' or 'ineq', and a function 'fun', but "
                f"it is {given}."
            )
        return _create_term(given["fun"], 0, 0 if kind == "eq" else np.inf, given.get("args", ()))
    if is_instance_of(given, "scipy", "NonlinearConstraint"):
        function = given.fun
    elif is_instance_of(given, "scipy", "LinearConstraint"):
        matrix = given.A if isinstance(given.A, np.ndarray) else given.A.toarray()
        function = functools.partial(_multiply_params, np.asarray(matrix, float))
    elif is_instance_of(given, "scipy", "Bounds"):
        function = _flatten_params
    elif callable(given):
        return _create_term(given, -np.inf, 0)
    else:
        raise TypeError(
            "constraints must be a function, a constraint of scipy.optimize, or a list of those, "
            f"but it has {given!r}."
        )
    if np.any(given.keep_feasible):
        raise ValueError(
            "constraints cannot honour keep_feasible=True, since infeasible members are evaluated. "
            "No member leaves the optimizer's lower and upper."
        )
    return _create_term(function, given.lb, given.ub)


def _create_term(function: Callable[..., Any], lower: Any, upper: Any, args: Any = ()) -> _Term:
    lower, upper = np.broadcast_arrays(*(np.asarray(x, float).ravel() for x in (lower, upper)))
    if not np.all((lower <= upper) & (lower < np.inf) & (upper > -np.inf)):
        raise ValueError(f"No value satisfies a constraint with lb={lower} and ub={upper}.")
    margin = np.where(lower == upper, EQUALITY_TOLERANCE * np.maximum(1, abs(lower)), 0)
    return _Term(function, lower - margin, upper + margin, tuple(args))


def _is_number(value: Any) -> bool:
    """A boolean is none: True for "it holds" would be a violation of 1."""
    if not pytrees.is_array(value):
        return isinstance(value, int | float) and not isinstance(value, bool)
    return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.floating, jnp.integer))


def _concatenate(arrays: list[Any]) -> Any:
    module: Any = jnp if validation.is_traced(*arrays) else np
    vectors = [module.asarray(array, float).ravel() for array in arrays]
    return vectors[0] if len(vectors) == 1 else module.concatenate(vectors or [np.zeros(0)])


def _flatten_params(params: PyTree) -> Any:
    """All numbers of a model in the order of its leaves, which is scipy's `x`."""
    leaves = (x for x in jax.tree.leaves(params) if not pytrees.is_key(x))
    return _concatenate([x for x in leaves if pytrees.is_array(x) or isinstance(x, int | float)])


def _multiply_params(matrix: np.ndarray, params: PyTree) -> Any:
    vector = _flatten_params(params)
    if matrix.shape[1] != len(vector):
        raise ValueError(
            f"A LinearConstraint has {matrix.shape[1]} columns in A, but params has "
            f"{len(vector)} elements."
        )
    if isinstance(vector, np.ndarray):
        return matrix @ vector
    return jnp.matmul(matrix.astype(vector.dtype), vector, precision="highest")
