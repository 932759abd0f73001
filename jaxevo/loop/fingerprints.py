"""Fingerprints of a run's key, start and data, by which a checkpoint detects another run."""

import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.parameter_layout import get_initial_value
from jaxevo.core.state import State

type RunOrigin = dict[str, Any]  # as JSON: what a run started from

_SAMPLE_COUNT = 64
_RECOMPUTATION_TOLERANCE = 2e-6  # of each value, for a start computed again on the same backend
_BACKEND_TOLERANCE = 1e-2  # of the largest value, for one computed on another backend


def get_backend_name() -> str:
    """Two backends with the same name round alike."""
    return f"{jax.local_devices()[0].device_kind}, jax {jax.__version__}"


def compute_checksum(tree: PyTree) -> int:
    """The CRC-32 of the arrays, numbers and text in `tree`."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, str | bytes | int | float):
            leaf = np.frombuffer(repr(leaf).encode(), np.uint8)
        if _is_numeric_array(leaf):
            checksum = zlib.crc32(_copy_to_host(leaf).reshape(-1).view(np.uint8), checksum)
    return checksum


def describe_origin(key: Any, params: PyTree) -> RunOrigin:
    """The origin of a run that starts from a typed `key` and a model."""
    checksum, samples = 0, []
    for values in _generate_values(params):
        checksum = zlib.crc32(values, checksum)
        samples.extend(_sample_evenly(values))
    return {
        "key": np.asarray(jax.random.key_data(key)).tolist(),
        "checksum": checksum,
        "samples": _sample_evenly(np.nan_to_num(samples)),
        "backend": get_backend_name(),
    }


def describe_state(state: State) -> RunOrigin:
    """The origin of a run that continues `state`, whose key depends on seed and generation."""
    return {"key": np.asarray(state.key).tolist(), "state": compute_checksum(state.fitness)}


def find_origin_difference(saved: RunOrigin, given: RunOrigin) -> str | None:
    """The argument of `minimize` that differs, if one does."""
    if "state" in saved or "state" in given:
        return None if saved == given else "state"
    if saved["key"] != given["key"]:
        return "key"
    return None if _is_same_start(saved, given) else "params"


def _is_same_start(saved: RunOrigin, given: RunOrigin) -> bool:
    old, new = np.array(saved["samples"]), np.array(given["samples"])
    if saved["checksum"] == given["checksum"]:
        return True
    if old.shape != new.shape:
        return False
    if saved["backend"] != given["backend"]:
        return np.allclose(new, old, rtol=0, atol=_BACKEND_TOLERANCE * np.abs(old).max())
    # Rounding would show in the samples, so equal ones mean that some other value was changed.
    return bool(np.any(old != new)) and np.allclose(new, old, rtol=_RECOMPUTATION_TOLERANCE, atol=0)


def _generate_values(params: PyTree) -> Iterator[np.ndarray]:
    """Each numeric leaf as a float64 vector, so that a list equals an array of the same values."""
    for leaf in map(get_initial_value, jax.tree.leaves(params)):
        if isinstance(leaf, int | float | complex) or _is_numeric_array(leaf):
            values = _copy_to_host(leaf).reshape(-1)
            yield values.astype(complex if np.iscomplexobj(values) else float).view(float)


def _is_numeric_array(leaf: Any) -> bool:
    return pytrees.is_array(leaf) and not pytrees.is_key(leaf)


def _sample_evenly(values: np.ndarray) -> list[float]:
    return values[:: max(1, -(-len(values) // _SAMPLE_COUNT))].tolist()


def _copy_to_host(array: Any) -> np.ndarray:
    if not getattr(array, "is_fully_addressable", True):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.ascontiguousarray(array)
