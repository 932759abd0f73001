"""Retrace a function on each use, and recompile it only if the trace has changed.

`jax.jit` caches by function identity, so it recompiles each new closure and keeps the old value of
a global that has changed. Here the cache key is a fingerprint of the jaxpr.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxevo.common import pytrees

# The size of the cache for each kind of program. A cached one retains the arrays that it embeds,
# and two traces with a host callback are never equal.
_CACHE_SIZES = {"plain": 64, "embeds_data": 4, "calls_host": 0}
_MIN_DATA_BYTES = 1024  # a smaller constant does not count as embedded data
_JIT_TYPE: Any = type(jax.jit(abs))
_HOST_CALLBACKS = ("pure_callback", "io_callback")
_DERIVATIVE_RULES = ("custom_jvp_call", "custom_vjp_call")
_CONTRACTIONS = ("dot_general", "conv_general_dilated")
_ITERATION_COST = 2**22  # the operations that an accelerator does while it launches a few kernels


@dataclasses.dataclass(frozen=True)
class _Trace:
    jaxpr: Any = dataclasses.field(compare=False)
    output: Any
    fingerprint: Hashable


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Code:
    """One object for all equal traces, so that `jax.jit` need not compare them at each call."""

    jaxpr: Any
    output: Any
    kind: str  # a key of `_CACHE_SIZES`


def _cache_by_kind[T](function: Callable[..., T]) -> dict[str, Callable[..., T]]:
    return {kind: functools.lru_cache(size)(function) for kind, size in _CACHE_SIZES.items()}


_CODE_CACHES = _cache_by_kind(lambda trace, kind: _Code(trace.jaxpr, trace.output, kind))
_JIT_CACHES = _cache_by_kind(
    lambda _, function, donated: jax.jit(functools.partial(function), donate_argnums=donated)
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function. It is a pytree of the arrays that the function closed over."""

    code: _Code
    constants: list[Any]

    def __call__(self, *args: Any) -> Any:
        constants = map(_match_axis_types, self.constants, self.code.jaxpr.in_avals)
        results = core.jaxpr_as_fun(self.code.jaxpr)(*constants, *pytrees.get_arrays(args))
        return self.code.output.unflatten(results)

    @property
    def calls_host(self) -> bool:
        return self.code.kind == "calls_host"


def calls_host(jaxpr: Any) -> bool:
    equations = (equation for each in _walk_jaxprs(jaxpr) for equation in each.eqns)
    return any(equation.primitive.name in _HOST_CALLBACKS for equation in equations)


def estimate_operation_count(jaxpr: Any) -> float:
    """The order of magnitude of a program's work on an accelerator, or inf with a `while_loop`."""

    def estimate_equation(equation: Any) -> float:
        name, inner = equation.primitive.name, list(core.jaxprs_in_params(equation.params))
        sizes = [getattr(x.aval, "size", 0) for x in (*equation.invars, *equation.outvars)]
        costs = [*map(estimate_operation_count, inner)]
        match name:
            case "while":
                return math.inf
            case "scan":
                return max(equation.params["length"], 1) * (sum(costs) + _ITERATION_COST)
            case _ if name in _CONTRACTIONS:
                return math.sqrt(math.prod(sizes))  # m·k·n, for a matrix product
        return max([*costs, *sizes], default=0)

    return sum(map(estimate_equation, jaxpr.eqns))


def count_value_bytes(jaxpr: Any) -> int:
    """The bytes of all inputs and intermediate values, with a loop's body counted once."""
    results = (x for each in _walk_jaxprs(jaxpr) for eqn in each.eqns for x in eqn.outvars)
    avals = (var.aval for var in (*jaxpr.invars, *results))
    return sum(aval.size * aval.dtype.itemsize for aval in avals if hasattr(aval, "dtype"))


def trace_program(function: Callable[..., Any], *args: Any) -> Program:
    """The program of `function` for arguments like `args`, whose other leaves are held fixed."""
    arrays, static_tree = pytrees.partition_tree(args)
    tracer = jax.make_jaxpr(lambda x: function(*static_tree.combine_arrays(x)), return_shape=True)
    closed, output = tracer(arrays)
    jaxpr, constants = _hoist_constants(closed)
    kind = "calls_host" if calls_host(jaxpr) else "embeds_data" if _embeds_data(jaxpr) else "plain"
    traced = _Trace(jaxpr, jax.tree.structure(output), _fingerprint_jaxpr(jaxpr))
    return Program(_CODE_CACHES[kind](traced, kind), [*map(move_to_device, constants)])


def jit_program(code: _Code, function: Callable[..., Any], donated: tuple[int, ...]) -> Any:
    """`jax.jit` of a function that runs one program. Cache eviction frees its memory."""
    return _JIT_CACHES[code.kind](code, function, donated)


def unwrap_jit(function: Any) -> Any:
    """`jax.jit` would keep its first trace, and turn closed-over arrays into constants."""
    return function.__wrapped__ if type(function) is _JIT_TYPE else function


def move_to_device(leaf: Any) -> Any:
    """Move a host array once, or each call of a program would move it again."""
    is_on_host = not isinstance(leaf, jax.Array) and hasattr(leaf, "__array__")
    return jnp.asarray(leaf) if is_on_host and pytrees.is_array(np.asarray(leaf)) else leaf


def _match_axis_types(constant: Any, aval: Any) -> Any:
    """Under `jax.set_mesh` an argument takes explicit axes, which its traced constant lacked."""
    mesh = jax.typeof(constant).sharding.mesh
    if not mesh.explicit_axes or aval.sharding.mesh.explicit_axes:
        return constant
    mesh = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(constant, NamedSharding(mesh, PartitionSpec()))


def _walk_jaxprs(jaxpr: Any) -> Iterator[Any]:
    yield jaxpr
    for equation in jaxpr.eqns:
        for inner in core.jaxprs_in_params(equation.params):
            yield from _walk_jaxprs(inner)


def _embeds_data(jaxpr: Any, min_bytes: int = _MIN_DATA_BYTES) -> bool:
    avals = (var.aval for each in _walk_jaxprs(jaxpr) for var in each.constvars)
    return any(aval.size * aval.dtype.itemsize >= min_bytes for aval in avals)


def _hoist_constants(jaxpr: Any) -> tuple[Any, list[Any]]:
    """An equal jaxpr whose leading arguments are the closed-over arrays, and those arrays.

    A jaxpr owns the arrays that it closes over, so a cached one would keep them alive. Calls of
    `jax.jit` functions that close over arrays are inlined, to reach those too.
    """
    constants: dict[Any, Any] = {}
    equations = []

    def inline_jaxpr(jaxpr: Any, operands: list[Any]) -> list[Any]:
        constant_vars = [core.Var(var.aval) for var in jaxpr.constvars]
        constants.update(zip(constant_vars, jaxpr.consts, strict=True))
        variables = [*jaxpr.constvars, *jaxpr.invars]
        renamed = dict(zip(variables, constant_vars + operands, strict=True))

        def rename_atoms(atoms: list[Any]) -> list[Any]:
            return [atom if isinstance(atom, core.Literal) else renamed[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            inputs = rename_atoms(equation.invars)
            if equation.primitive.name == "jit" and _embeds_data(equation.params["jaxpr"], 0):
                outputs = inline_jaxpr(equation.params["jaxpr"], inputs)
            else:
                outputs = [core.Var(var.aval) for var in equation.outvars]
                equations.append(equation.replace(invars=inputs, outvars=outputs))
            renamed.update(zip(equation.outvars, outputs, strict=True))
        return rename_atoms(jaxpr.outvars)

    outputs = inline_jaxpr(jaxpr, list(jaxpr.invars))
    inputs = [*constants, *jaxpr.invars]
    hoisted = jaxpr.replace(constvars=[], invars=inputs, outvars=outputs, eqns=equations)
    return hoisted, list(constants.values())


def _fingerprint_jaxpr(jaxpr: Any) -> Hashable:
    """Equal for two traces only if they compute the same function, up to variable names."""
    indices: dict[Any, int] = {}

    def encode_atom(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, _fingerprint_value(atom.val)
        return atom.aval, indices.setdefault(atom, len(indices))

    def encode_equation(equation: Any) -> Hashable:
        settings = equation.params
        if equation.primitive.name in _DERIVATIVE_RULES:  # new in each trace, and never run
            settings = {"call_jaxpr": settings["call_jaxpr"]}
        atoms = tuple(map(encode_atom, (*equation.invars, *equation.outvars)))
        return equation.primitive, atoms, _fingerprint_value(tuple(settings.items()))

    inputs = tuple(map(encode_atom, jaxpr.constvars)), tuple(map(encode_atom, jaxpr.invars))
    return inputs, tuple(map(encode_equation, jaxpr.eqns)), tuple(map(encode_atom, jaxpr.outvars))


def _fingerprint_value(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        return _fingerprint_jaxpr(value), _fingerprint_value(tuple(getattr(value, "consts", ())))
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint_value, value))
    if isinstance(value, np.ndarray | np.generic | float | complex):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return id(value)  # the jaxpr keeps it alive
    return value
