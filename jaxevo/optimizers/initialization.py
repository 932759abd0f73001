"""The first state of a search."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxevo.common import pytrees, validation
from jaxevo.common.pytrees import PyTree
from jaxevo.core.bounds import Limits
from jaxevo.core.contracts import Arrays, Scores, Start, Strategy, StrategyContext
from jaxevo.core.observations import ObservationState, Statistics
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.state import Constants, Counter, SearchSpec, State
from jaxevo.evaluation.staleness import replace_scores
from jaxevo.kernels import random
from jaxevo.optimizers.row_order import create_empty_fingerprints


class ResolvedSettings(NamedTuple):
    """An optimizer's settings, resolved for one model."""

    spec: SearchSpec
    strategy: Strategy
    population_size: int
    limits: Limits
    fixed: PyTree
    budget: ArrayLike
    dtype: np.dtype


def check_finite(layout: ParameterLayout, searched: list[Any]) -> None:
    for leaf, array in zip(layout.searched, searched, strict=True):
        if not validation.is_traced(array):
            with jax.ensure_compile_time_eval():
                is_local = getattr(array, "is_fully_addressable", True)
                if not (np if is_local else jnp).isfinite(array).all():
                    raise ValueError(f"params must be finite, but {leaf.name or 'it'} is not.")


def get_population_arrays(layout: ParameterLayout, population: PyTree, size: int) -> Arrays:
    """The searched arrays of `size` stacked models. All of them start from a Python number."""
    pairs = zip(layout.searched, layout.partition_params(population)[0], strict=True)
    numbers = layout.number_names
    arrays = [jnp.broadcast_to(x, (size,)) if leaf.name in numbers else x for leaf, x in pairs]
    layout.check_shapes(arrays, (size,))
    return arrays


def get_first_member(stacked: ParameterLayout, population: PyTree, size: int) -> PyTree:
    """One model from a population, whose arrays that are not searched may be stacked or not."""
    searched, frozen = stacked.partition_params(population)
    if all(array.shape[:1] == (size,) for array in frozen):
        for leaf, array in zip(stacked.frozen, frozen, strict=True):
            is_known = jnp.issubdtype(array.dtype, jnp.number) and not validation.is_traced(array)
            if is_known and np.any(np.asarray(array) != np.asarray(array)[:1]):
                raise ValueError(
                    f"{leaf.name} is not searched, so it is stored once, but its {size} rows "
                    "differ. Pass like=, one model, to specify its value."
                )
        frozen = [array[0] for array in frozen]
    return stacked.combine_params([array[0] for array in searched], frozen)


@pytrees.filter_jit
def create_initial_state(
    key: Array,
    settings: ResolvedSettings,
    searched: Arrays,
    scores: Scores | None,
    statistics: Statistics,
) -> State:
    """From the searched arrays of one model, or of all N with their scores if those are known."""
    if shapes := [node.count.shape for node in statistics if node.count.shape]:
        raise ValueError(
            f"A RunningStatistics in params must have a scalar count, not {shapes[0]}."
        )
    inputs = (key, settings, searched, scores), statistics
    with settings.spec.sharding.use_auto_axes(inputs) as (arguments, statistics):
        observations = ObservationState.create(statistics) if statistics else None
        state = _create_state(*arguments).replace(observations=observations)
    return settings.spec.sharding.shard_state(state)


def _create_state(key: Array, settings: ResolvedSettings, searched: Arrays, scores: Any) -> State:
    key = random.wrap_key(jax.random.bits(key, (2,), jnp.uint32))
    key, key_strategy, key_encoding = random.split(key, 3)
    spec, strategy, size, limits, fixed, budget, dtype = settings
    members, space = spec.encoding.init_members(key_encoding, spec.layout, searched, limits, fixed)
    start = Start(members, size, dtype, all(scale is None for scale in limits[2]))
    context = StrategyContext(spec, space, jnp.int32(0), jnp.float32(0))
    state = State(
        generation=context.generation,
        key=jax.random.key_data(key),
        evaluation_count=Counter(jnp.uint32(0), jnp.uint32(0)),
        strategy=strategy.init_state(key_strategy, start, context),
        fingerprints=create_empty_fingerprints(spec, size * spec.group_count),
        constants=Constants(space, [], jnp.asarray(budget, jnp.float32)),
        spec=spec,
    )
    if spec.constraint_count:
        state = state.replace_strategy(best=state.best.discard_scores(is_constrained=True))
    if scores is None:
        return state
    # Scores are invalid if members were clipped or rounded.
    pairs = zip(state.decode_rows(state.population.rows), searched, strict=True)
    is_evaluated = jnp.stack([jnp.all(new == old.astype(new.dtype)) for new, old in pairs]).all()
    scores = scores._replace(fitness=jnp.where(is_evaluated, scores.fitness, jnp.inf))
    unknown = state.create_failed_scores(1)
    state = replace_scores(state, strategy, state.normalize_scores(scores), unknown)
    return state.replace_strategy(is_evaluated=is_evaluated)
