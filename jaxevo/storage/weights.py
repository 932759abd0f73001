"""Save a model's weights as a safetensors file, and get the pytree back."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.tree_util import KeyPath

from jaxevo.common import model_libraries, pytrees
from jaxevo.common.model_libraries import Role
from jaxevo.common.pytrees import PyTree
from jaxevo.common.running_statistics import RunningStatistics
from jaxevo.core.domains import TypedLeaf, has_typed_leaves
from jaxevo.core.parameter_layout import convert_plain_start

FILE_NAME = "weights.safetensors"  # in the directory of a run

_VERSION = 1
_JSON_SCALAR_TYPES = (str, int, float, bool, type(None))
# The dtypes that safetensors writes from NumPy, but cannot read back into it.
_FLOAT8_DTYPES = {
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}

type Node = dict[str, Any]  # one entry, such as {"list": [...]}, of the structure in the header


def save_weights(path: str | os.PathLike[str], params: PyTree) -> None:
    """Write the arrays of any pytree, under names such as `layers/0/kernel`.

    Any safetensors reader can open the file. An existing file is replaced atomically.
    """
    tensors: dict[str, np.ndarray] = {}
    header = json.dumps({"version": _VERSION, "tree": _describe_node(params, (), tensors)})
    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: there is no directory {path.parent}.")
    try:
        content = safetensors.numpy.save(tensors, {"jaxevo": header})
    except safetensors.SafetensorError as error:
        raise ValueError(f"params has an array that safetensors cannot hold: {error}") from None
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        temporary_path.write_bytes(content)
        temporary_path.replace(path)


def load_weights(path: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """Read the weights that `save_weights` or `jaxevo run` wrote. Nothing is unpickled.

    Args:
        path: The file, or a run's directory. Another program's file gives a flat dict of arrays.
        like: A model with the same names and shapes. Its arrays, and its Python floats outside
            modules, and its typed leaves, are replaced by the saved values, and its tied NNX
            Variables stay tied.
            Without it, dicts, lists, tuples and `RunningStatistics` come back as themselves, any
            other node as a dict of its fields, and a leaf such as a function as None.
    """
    path = Path(path).expanduser()
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise FileNotFoundError(f"There is no weights file {path}.")
    try:
        header, arrays = _read_file(path)
        tree = dict(arrays) if header is None else _rebuild_node(_parse_header(header), arrays)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a safetensors file, or is truncated ({error}). "
            "jaxevo.save_weights writes one."
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as safetensors weights: {error}") from None
    return tree if like is None else _fill_model(like, tree, arrays, path)


def index_unstorable_options(params: PyTree, best: PyTree) -> PyTree:
    """`best`, with indices for each choice of `params` whose options a weights file cannot hold."""

    def convert_leaf(leaf: Any, value: Any) -> Any:
        if not isinstance(leaf, TypedLeaf) or all(map(_is_storable, leaf.options)):
            return value
        return leaf.domain.create_leaf(value, "best").initial

    return jax.tree.map(convert_leaf, params, best) if has_typed_leaves(params) else best


def _is_storable(option: Any) -> bool:
    if type(option) in (list, tuple, dict):
        return all(map(_is_storable, option.items() if isinstance(option, dict) else option))
    return type(option) in _JSON_SCALAR_TYPES


def _read_file(path: Path) -> tuple[str | None, dict[str, Any]]:
    """The header that `save_weights` wrote, if any, and the arrays by name."""
    with safetensors.safe_open(path, "numpy") as file:
        header, names = (file.metadata() or {}).get("jaxevo"), file.keys()
        is_float8 = {name: file.get_slice(name).get_dtype() in _FLOAT8_DTYPES for name in names}
        arrays = {name: _to_jax(file.get_tensor(name)) for name in names if not is_float8[name]}
    if any(is_float8.values()):
        for name, tensor in safetensors.deserialize(path.read_bytes()):
            if is_float8[name]:
                array = np.frombuffer(tensor["data"], _FLOAT8_DTYPES[tensor["dtype"]])
                arrays[name] = _to_jax(array.reshape(tensor["shape"]))
    return header, {name: arrays[name] for name in names}


def _create_name(path: KeyPath, used_names: dict[str, Any]) -> str:
    """A tensor's name, which is unique even where the keys "a/b" and "a", "b" both occur."""
    name = pytrees.format_path(path) or "weights"
    while name in used_names or name == "__metadata__":
        name += "'"
    return name


def _describe_node(node: PyTree, path: KeyPath, tensors: dict[str, np.ndarray]) -> Node:
    """The structure of `node` in JSON's terms. Its arrays go into `tensors`."""
    if pytrees.is_array(node) or isinstance(node, complex):
        name = _create_name(path, tensors)
        is_key = pytrees.is_key(node)
        tensors[name] = np.asarray(jax.random.key_data(node) if is_key else node, order="C")
        return {"key": [name, str(jax.random.key_impl(node))]} if is_key else {"array": name}
    if isinstance(node, np.ndarray) and node.dtype == object:  # the options of an array of choices
        node = node.tolist()
    if isinstance(node, TypedLeaf):
        raise TypeError(f"params holds {node}, which is no value. Save result.best instead.")
    if node is None or jax.tree_util.all_leaves([node]):
        return {"value": node if isinstance(node, _JSON_SCALAR_TYPES) else None}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    pairs = [[_to_json(key), _describe_node(x, (*path, key), tensors)] for (key,), x in children]
    if type(node) in (list, tuple):
        return {type(node).__name__: [child for _, child in pairs]}
    if isinstance(node, RunningStatistics):
        return {"dict": pairs, "type": "RunningStatistics"}
    return {"dict": pairs}


def _to_json(step: Any) -> Any:
    is_scalar = isinstance(step, jax.tree_util.DictKey) and isinstance(step.key, _JSON_SCALAR_TYPES)
    return step.key if is_scalar else pytrees.format_path((step,))


def _parse_header(header: str) -> Node:
    content = json.loads(header)
    if content["version"] != _VERSION:
        raise ValueError(f"its format has version {content['version']}; upgrade jaxevo")
    return content["tree"]


def _rebuild_node(node: Node, arrays: dict[str, Any]) -> PyTree:
    """The inverse of `_describe_node`. Random keys get their type back, in `arrays` too."""
    match node:
        case {"array": name}:
            return arrays[name]
        case {"key": [name, kind]}:
            arrays[name] = jax.random.wrap_key_data(arrays[name], impl=kind)
            return arrays[name]
        case {"list": children}:
            return [_rebuild_node(child, arrays) for child in children]
        case {"tuple": children}:
            return tuple(_rebuild_node(child, arrays) for child in children)
        case {"dict": pairs, "type": "RunningStatistics"}:
            return RunningStatistics(**_rebuild_node({"dict": pairs}, arrays))
        case {"dict": pairs}:
            return {key: _rebuild_node(child, arrays) for key, child in pairs}
        case _:
            return node["value"]


def _to_jax(array: np.ndarray) -> Any:
    """An array of 64-bit numbers stays with NumPy if JAX would round it."""
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jnp.asarray(array) if fits else array


def _fill_model(like: PyTree, tree: PyTree, arrays: dict[str, Any], path: Path) -> PyTree:
    """`like` with the saved `arrays`, and with the Python floats of the saved `tree`."""
    if pytrees.is_array(tree):
        like = convert_plain_start(like)
    numbers = {
        pytrees.format_path(key_path) or "weights": value
        for key_path, value in jax.tree.leaves_with_path(tree)
        if isinstance(value, float)
    }
    pairs, structure = jax.tree.flatten_with_path(like)
    expected: dict[str, Any] = {}
    values = []
    for (key_path, value), role in zip(pairs, model_libraries.get_leaf_roles(like), strict=True):
        name = _create_name(key_path, expected)
        is_parameter = role is not Role.SETTING and isinstance(value, int | float | complex)
        if isinstance(value, TypedLeaf):
            saved = _get_saved_node(tree, key_path)
            value.domain.create_leaf(saved, f"{name!r} in {path}")  # checks the value
            used = {id(leaf) for leaf in jax.tree.leaves(saved)}
            arrays, value = (
                {x: array for x, array in arrays.items() if id(array) not in used},
                saved,
            )
        elif pytrees.is_array(value) or (is_parameter and name in arrays):
            expected[name], value = value, arrays.get(name)
        elif is_parameter:
            value = numbers.get(name, value)
        values.append(value)
    for name in expected | arrays:
        saved, given = (
            f"shape {np.shape(side[name])}" if name in side else "nothing"
            for side in (arrays, expected)
        )
        if saved != given:
            raise ValueError(
                f"{path} holds another model: for {name!r} it has {saved}, and this one {given}."
            )
    ties, names = model_libraries.find_variable_ties(like), model_libraries.get_leaf_names(like)
    for index, original in ties:
        value = values[index]
        if pytrees.is_array(value) and _get_bytes(value) != _get_bytes(values[original]):
            raise ValueError(
                f"{names[original]!r} and {names[index]!r} are tied in like, but differ in {path}."
            )
    return model_libraries.tie_variables(structure.unflatten(values), ties)


def _get_saved_node(tree: PyTree, key_path: KeyPath) -> Any:
    """The part of a rebuilt `tree` at a path of the model, or `...` if it has none."""
    for step in key_path:
        if isinstance(tree, dict):
            tree = tree.get(_to_json(step), ...)
        elif isinstance(tree, list | tuple) and getattr(step, "idx", len(tree)) < len(tree):
            tree = tree[step.idx]
        else:
            return ...
    return tree


def _get_bytes(array: Any) -> bytes:
    return np.asarray(jax.random.key_data(array) if pytrees.is_key(array) else array).tobytes()
