"""What one checkpoint holds: a manifest in JSON, and arrays that orbax stores."""

import itertools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as orbax

from jaxevo.common import pytrees, validation
from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Members
from jaxevo.core.state import State
from jaxevo.operators.config import find_config_difference
from jaxevo.optimizers import precision
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.storage import manifest
from jaxevo.storage.directory import ARRAYS_NAME, MANIFEST_NAME
from jaxevo.storage.manifest import Manifest

FORMAT_VERSION = 2
OPTIONAL_COUNTERS = ("/restart_count",)  # They do not affect the search, and are 0 if absent.


def write_checkpoint(
    path: Path,
    state: PyTree,
    optimizer: Optimizer | None,
    run: Manifest | None = None,
    extras: dict[str, PyTree] | None = None,
) -> None:
    """Fill an empty directory. `minimize` adds its own fields as `run`, and arrays as `extras`."""
    arrays = name_arrays({"state": state, **(extras or {})})
    if not any(array.size for array in arrays.values()) or validation.is_traced(*arrays.values()):
        raise TypeError("state must be a pytree that holds arrays, and be saved outside jax.jit.")
    fields = {
        "format": FORMAT_VERSION,
        "states": manifest.describe_states(state),
        "optimizer": optimizer and _get_config(optimizer, state),
        "width": _get_row_width(state),
        "arrays": [[name, str(array.dtype), array.shape] for name, array in arrays.items()],
        "run": run,
    }
    stored = {str(i): _to_storable(array) for i, array in enumerate(arrays.values()) if array.size}
    with _create_checkpointer() as checkpointer:
        checkpointer.save(path / ARRAYS_NAME, stored)
    if not jax.process_index():
        (path / MANIFEST_NAME).write_text(json.dumps(fields, indent=1), encoding="utf-8")


def _get_config(optimizer: Optimizer, tree: PyTree) -> Manifest:
    states = manifest.find_states(tree).values()
    return next(map(optimizer.get_strategy, states), optimizer.strategy).get_config()


class Checkpoint:
    """One complete checkpoint of the current format, open for reading."""

    def __init__(self, path: Path, fields: Manifest) -> None:
        if fields["format"] > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format {fields['format']}, but this jaxevo reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxevo to open it."
            )
        self._path, self._manifest = path, fields
        self.run: Manifest | None = fields["run"]
        self.states: list[Manifest] = fields["states"]
        self._arrays: dict[str, tuple[str, str, tuple[int, ...]]] = {
            name: (str(index), dtype, tuple(shape))
            for index, (name, dtype, shape) in enumerate(fields["arrays"])
        }

    def widen_state(self, like: State) -> State:
        """`like` with the 64-bit dtypes in which the run of a host objective stored its state."""
        stored = {name: dtype for name, (_, dtype, _) in self._arrays.items()}
        model = {name: text.split("[")[0] for name, text, _ in self.states[0]["model"]}
        dtypes = {
            "state": [stored.get(name, "") for name in name_arrays({"state": like})],
            "model": [model.get(leaf.name, "") for leaf in like.spec.layout.leaves],
        }
        return precision.widen_state(like, dtypes)

    def read_state(self, like: PyTree, optimizer: Optimizer | None) -> PyTree:
        """The saved state, on the devices of `like`, if both are of one model and optimizer."""
        differences = manifest.find_state_differences(self.states, like)
        self.check_match(next(differences, None))
        if config := self._manifest["optimizer"]:
            self.check_match(self._find_optimizer_difference(config, like, optimizer))
        has_own_mean = any(name.startswith("state/strategy/best/shared/") for name in self._arrays)
        if isinstance(like, State) and has_own_mean and like.best.shared is None:
            # A run that detected noise began without rescoring, so its best member has a copy.
            like = like.replace_strategy(best=like.best._replace(shared=like.population.shared))
        return self.read_tree("state", like)

    def read_tree(self, prefix: str, like: PyTree) -> PyTree:
        """The arrays under `prefix`. An axis as wide as the genes may be padded differently now."""
        expected = name_arrays({prefix: like})
        widths = self._manifest["width"], _get_row_width(like)

        def format_stored_type(name: str) -> str:
            _, dtype, shape = self._arrays[name]
            new_shape = expected[name].shape if name in expected else ()
            pairs = itertools.zip_longest(shape, new_shape[: len(shape)])
            return f"{dtype}{[new if (old, new) == widths else old for old, new in pairs]}"

        old = {x: format_stored_type(x) for x in self._arrays if f"{x}/".startswith(f"{prefix}/")}
        new = {name: manifest.format_type(array) for name, array in expected.items()}
        changed = {name: array for name, array in expected.items() if old.get(name) != new[name]}
        arrays = self._migrate_arrays(changed, {prefix: like})
        old |= {name: new[name] for name in arrays}
        self.check_match(next(manifest.find_differences(old, new), None))

        unread = {name: x for name, x in expected.items() if x.size and name not in arrays}
        arrays |= self._restore_arrays(unread)
        values = (_match_padding(arrays.get(name), x) for name, x in expected.items())
        return jax.tree.map(lambda x: _convert_like(x, next(values)) if is_data(x) else x, like)

    def check_match(self, difference: str | None) -> None:
        if difference is not None:
            raise ValueError(
                f"The checkpoint in {self._path.parent} is of another model or optimizer: "
                f"{difference}. Use the settings that made it, or another directory."
            )

    def _find_optimizer_difference(
        self, config: Manifest, like: PyTree, optimizer: Optimizer | None
    ) -> str | None:
        return optimizer and find_config_difference(config, _get_config(optimizer, like))

    def _migrate_arrays(self, likes: dict[str, Any], tree: PyTree) -> dict[str, Any]:
        """Those of the arrays `likes` of `tree` that an older format lacks, or stores narrower."""
        missing = (name for name in likes if name not in self._arrays)
        added = (name for name in missing if name.endswith(OPTIONAL_COUNTERS))
        return {x: place_like(np.zeros(likes[x].shape, likes[x].dtype), likes[x]) for x in added}

    def _restore_arrays(self, likes: dict[str, Any]) -> dict[str, Any]:
        requests = {self._arrays[name][0]: _create_request(like) for name, like in likes.items()}
        if not requests:
            return {}
        arguments = orbax.args.PyTreeRestore(
            dict.fromkeys(requests, 0), restore_args=requests, partial_restore=True
        )
        with _create_checkpointer() as checkpointer:
            stored = checkpointer.restore(self._path / ARRAYS_NAME, arguments)
        return {name: stored[self._arrays[name][0]] for name in likes}


def _create_checkpointer() -> orbax.Checkpointer:
    """Genes are close to random bits, so compressing them would only cost time."""
    return orbax.Checkpointer(orbax.PyTreeCheckpointHandler(use_compression=False))


def _get_row_width(tree: PyTree) -> int | None:
    states = [x for x in manifest.find_states(tree).values() if x.spec.encoding.has_genes]
    populations = [tree] if isinstance(tree, Members) else [state.population for state in states]
    return populations[0].rows.shape[-1] if populations else None


def is_data(leaf: Any) -> bool:
    return pytrees.is_array(leaf) or isinstance(leaf, int | float)


def name_arrays(tree: PyTree) -> dict[str, Any]:
    """Each array or number of a tree, as a numeric array, under a unique name."""
    data = jax.tree.map(lambda leaf: leaf if is_data(leaf) else None, tree)
    return {name: _convert_leaf(leaf) for name, leaf in pytrees.name_leaves(data).items()}


def _convert_leaf(leaf: Any) -> Any:
    if not pytrees.is_key(leaf):
        return np.asarray(leaf) if isinstance(leaf, int | float | np.generic) else leaf
    is_abstract = isinstance(leaf, jax.ShapeDtypeStruct)
    return jax.eval_shape(jax.random.key_data, leaf) if is_abstract else jax.random.key_data(leaf)


def _convert_like(leaf: Any, array: Any) -> Any:
    if pytrees.is_key(leaf):
        return jax.random.wrap_key_data(array, dtype=leaf.dtype)
    if isinstance(leaf, int | float | np.generic):
        return type(leaf)(array.item())
    return array


def _to_storable(array: Any) -> Any:
    """Among several processes, orbax takes a local array only as NumPy, from the first of them."""
    is_local = isinstance(array, jax.Array) and array.is_fully_addressable
    return np.asarray(array) if is_local and jax.process_count() > 1 else array


def is_committed(like: Any) -> bool:
    """Whether an array is committed to devices. Committing one that was not would recompile."""
    return getattr(like, "sharding", None) is not None and getattr(like, "committed", True)


def place_like(array: np.ndarray, like: Any) -> Any:
    return jax.device_put(array, like.sharding) if is_committed(like) else array


def _create_request(like: Any) -> orbax.RestoreArgs:
    if is_committed(like):
        return orbax.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape, strict=False)
    return orbax.RestoreArgs(restore_type=np.ndarray)


def _match_padding(stored: Any, like: Any) -> Any:
    """A restored array with the padding of `like`, which orbax applies to a committed one."""
    if not like.size:  # Orbax does not store an empty array.
        is_abstract = isinstance(like, jax.ShapeDtypeStruct)
        return jnp.zeros(like.shape, like.dtype, device=like.sharding) if is_abstract else like
    if is_committed(like):
        return stored
    if stored.shape != like.shape:
        stored = stored[tuple(map(slice, like.shape))]
        stored = np.pad(stored, [(0, a - b) for a, b in zip(like.shape, stored.shape, strict=True)])
    return stored if isinstance(like, np.ndarray) else jnp.asarray(stored)
