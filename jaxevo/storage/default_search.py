"""Open what `adaptive` stored with another search than the one that `init` now starts."""

import jax

from jaxevo.common.pytrees import PyTree
from jaxevo.core.members import get_elites, get_model
from jaxevo.core.state import State
from jaxevo.operators.config import format_names
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.presets import adaptive
from jaxevo.optimizers.surrogate import convert_to_surrogate
from jaxevo.storage.manifest import Manifest, describe_encoding
from jaxevo.strategies.surrogate import SurrogateStrategy


def select_stored_search(optimizer: Optimizer, stored: Manifest) -> Optimizer:
    """`optimizer` without the alternative searches that cannot have made the `stored` state."""
    config = stored.get("strategy", {"name": "genetic"})
    kept = [
        x
        for x in optimizer.alternatives
        if describe_encoding(x.encoding) == stored["encoding"] and x.matches_config(config)
    ]
    if kept and kept[0].encoding.has_genes:  # The first call's limits chose it, and its size.
        size = stored["population_size"]
        kept = [kept[0]._replace(is_preferred=lambda _: True, population_size=lambda *_: size)]
    return optimizer.replace(alternatives=tuple(kept), is_episodic=stored["encoding"] == "episodic")


def adapt_to_stored_search(
    like: PyTree, stored_states: list[Manifest], optimizer: Optimizer | None
) -> PyTree:
    """`like`, with the search that `adaptive` stored in each state.

    Any other difference is left for the caller to refuse.
    """
    descriptions = iter(stored_states)

    def adapt_node(node: object) -> object:
        if not isinstance(node, State) or (stored := next(descriptions, None)) is None:
            return node
        given, spec = optimizer or adaptive(node.fitness.shape[-1]), node.spec
        given = given.replace(constraint_count=spec.constraint_count)
        encodings = describe_encoding(spec.encoding), stored["encoding"]
        started = given.replace(is_episodic=encodings[0] == "episodic").specialize(spec.layout)
        earlier = select_stored_search(given, stored).specialize(spec.layout)
        is_own = format_names(started.strategy.get_config()) == spec.strategy_names
        is_surrogate = isinstance(earlier.strategy, SurrogateStrategy)
        is_other = earlier.encoding != spec.encoding or (is_surrogate and bool(given.alternatives))
        if not (is_own and started.encoding == spec.encoding and is_other):
            return node
        if is_surrogate or (optimizer is None and "episodic" in encodings):  # They choose a size.
            earlier = earlier.replace(population_size=stored["population_size"])
        if isinstance(node.fitness, jax.ShapeDtypeStruct):
            return jax.eval_shape(lambda state: _recreate_state(state, earlier), node)
        return _recreate_state(node, earlier)

    return jax.tree.map(adapt_node, like, is_leaf=lambda node: isinstance(node, State))


def _recreate_state(state: State, optimizer: Optimizer) -> State:
    """The state that `optimizer` creates for the model and the settings of `state`."""
    if state.fitness.ndim > 1:
        return jax.vmap(lambda each: _recreate_state(each, optimizer))(state)
    if isinstance(optimizer.strategy, SurrogateStrategy):
        return convert_to_surrogate(state, optimizer)
    spec, params = state.spec, get_model(state, get_elites(state, 1))
    optimizer = optimizer.replace(
        maximize=spec.maximize, rescore=spec.rescore, mesh=spec.sharding.requested_mesh
    )
    return optimizer.create_state(0, optimizer.resolve_settings(spec.layout, params), params)
