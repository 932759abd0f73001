"""A digest of code and data that is equal in every process, by which a study detects a change."""

import dis
import functools
import hashlib
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxevo.common import pytrees
from jaxevo.common.jaxprs import Program

_PLAIN_TYPES = (str, bytes, int, float, complex, np.dtype, types.NoneType)
# Attributes of a class that hold its position in a file, or that Python adds on first use.
_CLASS_BOOKKEEPING = re.compile(r"__(module|doc|firstlineno|slotnames|annotat\w+)__")


def compute_fingerprint(*values: Any) -> str:
    """The digest of traced programs, arrays and Python objects.

    A user's function or class counts by its code and by the variables that it refers to. An
    installed library's counts by its name and version.
    """
    digest, visited = hashlib.sha256(), {}
    stack: list[Any] = [values]
    while stack:
        value = stack.pop()
        if isinstance(value, _PLAIN_TYPES):
            digest.update(f"{value!r},".encode())
        elif pytrees.is_array(value):
            array = np.asarray(jax.random.key_data(value) if pytrees.is_key(value) else value)
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        elif type(value) in (tuple, frozenset) or id(value) not in visited:
            visited.setdefault(id(value), (len(visited), value))  # The reference reserves the id.
            parts = list(_list_parts(value))
            stack += [*parts, len(parts)]
        else:
            digest.update(f"@{visited[id(value)][0]},".encode())
    return digest.hexdigest()[:32]


def _get_library_version(module_name: str | None) -> str | None:
    """The version of the installed package with this module, or None for the user's own code."""
    name = (module_name or "").partition(".")[0]
    package = sys.modules.get(name)
    path = str(getattr(package, "__file__", None) or getattr(package, "__path__", ""))
    is_installed = name != "__main__" and re.search(r"(site|dist)-packages", path)
    if is_installed or name == "jaxevo" or name in sys.stdlib_module_names:
        return str(vars(package).get("__version__", "")) if package else ""
    return None


def _list_parts(value: Any) -> Iterable[Any]:
    match value:
        case Program():
            return _describe_jaxpr(value.code.jaxpr), value.constants
        case tuple() | list():
            return value if type(value) in (tuple, list) else (type(value), *value)
        case dict() | types.MappingProxyType():
            return value.items()
        case set() | frozenset():
            return sorted(map(compute_fingerprint, value))
        case types.CodeType():
            return value.co_code, value.co_consts, value.co_names
        case types.FunctionType():
            return _describe_function(value)
        case types.MethodType():
            return value.__func__, value.__self__
        case functools.partial():
            return value.func, value.args, value.keywords
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case types.ModuleType():
            version = _get_library_version(value.__name__)
            return value.__name__, version
        case type() if (version := _get_library_version(value.__module__)) is not None:
            return value.__module__, value.__qualname__, version
        case type():
            members = vars(value).items()
            return value.__bases__, [x for x in members if not _CLASS_BOOKKEEPING.fullmatch(x[0])]
    return _describe_object(value)


def _describe_object(value: Any) -> Any:
    if wrapped := getattr(value, "callback_func", None) or getattr(value, "__wrapped__", None):
        return [wrapped]  # a host callback of JAX, or a decorated function
    if type(value).__module__.partition(".")[0] in ("jax", "jaxlib"):
        return [re.sub(r"0x[0-9a-f]+", "", repr(value))]
    try:
        reduced = value.__reduce_ex__(4)  # the state that `pickle` would store
    except Exception:  # A resource, such as a lock or a pool, raises an error of its own choice.
        return [type(value)]
    return [list(x) if isinstance(x, Iterator) else x for x in reduced]


def _describe_function(function: types.FunctionType) -> Iterator[Any]:
    variables = [
        cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()
    ]
    if (version := _get_library_version(function.__module__)) is not None:
        yield function.__module__, function.__qualname__, version
        yield from variables
        yield getattr(function, "__wrapped__", None)
        return
    instructions = list(_walk_instructions(function.__code__))
    names = [each.argval for each in instructions if each.opname == "LOAD_GLOBAL"]
    variables += [function.__globals__.get(name) for name in dict.fromkeys(names)]
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    attributes = dict.fromkeys(each.argval for each in instructions if each.opname == "LOAD_ATTR")
    for variable in variables:
        yield variable
        is_module = isinstance(variable, types.ModuleType)
        if is_module and _get_library_version(variable.__name__) is None:
            yield from (vars(variable).get(name) for name in attributes)


def _walk_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _walk_instructions(constant)


def _describe_jaxpr(jaxpr: Any) -> tuple[Any, ...]:
    """Nested tuples, so that the digest does not depend on which objects JAX's caches share."""
    indices: dict[Any, int] = {}

    def describe_atom(atom: Any) -> Any:
        if isinstance(atom, core.Literal):
            return np.asarray(atom.val)
        return f"{indices.setdefault(atom, len(indices))}:{atom.aval}"

    def describe_setting(value: Any) -> Any:
        if hasattr(value, "eqns"):
            return _describe_jaxpr(value)
        if isinstance(value, tuple | list):
            return tuple(map(describe_setting, value))
        return value if isinstance(value, _PLAIN_TYPES) else compute_fingerprint(value)

    def describe_equation(equation: Any) -> tuple[Any, ...]:
        name, settings = equation.primitive.name, equation.params
        # Neither a derivative rule nor the name of a function affects the result.
        keys = (
            ["call_jaxpr"] if name.startswith("custom_") and "call_jaxpr" in settings else settings
        )
        described = [describe_setting(settings[key]) for key in sorted(keys) if key != "name"]
        return name, *map(describe_atom, (*equation.invars, *equation.outvars)), *described

    inputs = tuple(map(describe_atom, (*jaxpr.constvars, *jaxpr.invars)))
    equations = tuple(map(describe_equation, jaxpr.eqns))
    return inputs, equations, *map(describe_atom, jaxpr.outvars), *jaxpr.consts
