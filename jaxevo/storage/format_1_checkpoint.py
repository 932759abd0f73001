"""Read a checkpoint of format 1 as if it had the current format."""

from typing import Any

import jax
import numpy as np

from jaxevo.common.pytrees import PyTree
from jaxevo.core.state import Counter, State
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.storage import manifest, migrations
from jaxevo.storage.checkpoint import Checkpoint, is_data, name_arrays, place_like
from jaxevo.storage.format_1_layout import adapt_to_format_1


class Format1Checkpoint(Checkpoint):
    def widen_state(self, like: State) -> State:
        """Format 1 stored a host objective's run in the caller's precision."""
        return like

    def read_state(self, like: PyTree, optimizer: Optimizer | None) -> PyTree:
        models = [state["model"] for state in self.states]
        return super().read_state(adapt_to_format_1(like, models, optimizer), optimizer)

    def read_tree(self, prefix: str, like: PyTree) -> PyTree:
        names = iter(name_arrays({prefix: like}))
        tree = jax.tree.map(lambda leaf: next(names) if is_data(leaf) else None, {prefix: like})
        current = migrations.map_array_names(tree)
        self._arrays = {current.get(name, name): entry for name, entry in self._arrays.items()}
        return super().read_tree(prefix, like)

    def read_history(self) -> dict[str, np.ndarray]:
        stored = self._restore_arrays({x: None for x in self._arrays if x.startswith("history/")})
        return {name.removeprefix("history/"): array for name, array in stored.items()}

    def _find_optimizer_difference(
        self, config: manifest.Manifest, like: PyTree, optimizer: Optimizer | None
    ) -> str | None:
        if optimizer:
            return migrations.find_operator_difference(config, optimizer.strategy.get_config())
        configs = (state["strategy"] for state in manifest.describe_states(like))
        differences = [migrations.find_operator_difference(config, each) for each in configs]
        return differences[0] if differences and all(differences) else None

    def _migrate_arrays(self, likes: dict[str, Any], tree: PyTree) -> dict[str, Any]:
        stored = {name: self._arrays[name][1:] for name in likes if name in self._arrays}
        names = [x for x in stored if migrations.is_convertible(x, *stored[x], likes[x])]
        arrays = self._restore_arrays(dict.fromkeys(names))
        for path, state in manifest.find_states(tree).items():
            low, high = (f"{path}/evaluation_count/{word}" for word in Counter._fields)
            if low in self._arrays:
                generation, extra = self._restore_arrays(
                    {f"{path}/generation": None, low: None}
                ).values()
                words = migrations.compute_evaluation_count(
                    generation, extra, state.candidate_count
                )
                arrays[low], arrays[high] = words
        for name in likes.keys() - self._arrays.keys():
            if (value := migrations.get_added_value(name)) is not None:
                arrays[name] = value
        for name, array in arrays.items():
            array = migrations.convert_array(np.asarray(array), likes[name])
            arrays[name] = place_like(array, likes[name])
        return arrays
