"""The two halves of a generation, with checks of what changed between them."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxevo.common import pytrees, validation
from jaxevo.common.pytrees import PyTree
from jaxevo.core.contracts import Arrays, Candidates, Info, Scores, Strategy
from jaxevo.core.observations import check_observed, reduce_observed
from jaxevo.core.sharding import StackedArrays, jit_on_mesh
from jaxevo.core.state import State
from jaxevo.encodings.fixed_columns import FixedColumns, expand_genes, select_genes
from jaxevo.evaluation.staleness import replace_scores
from jaxevo.kernels.population import take_rows
from jaxevo.optimizers.generation import get_groups, propose_candidates, update_state
from jaxevo.optimizers.row_order import (
    compute_fingerprints,
    find_row_order,
    hash_members,
    match_hashes,
)

_RELATIVE_TOLERANCE = 1e-5  # a smaller change of a constant is attributed to rounding
# From this size, a second compiled update costs less than reordering rows that are in order.
_MIN_BRANCHED_BYTES = 16 << 20
_CHANGED_SEED_MESSAGE = (
    "candidates has a member that ask did not return with this state. mirrored, and adaptive on a "
    "large search, store no genes and cannot store a repaired member. Score the repaired members "
    "but tell the original ones, or store genes with adaptive(crossing_share=0.0)."
)


type _PartitionedStrategy = tuple[list[Any], pytrees.StaticTree]


class _AskRecord(NamedTuple):
    arrays: list[weakref.ref[Array]]
    previous_fingerprints: Array


class _WeakIdentityMap[T]:
    """A map by object identity, whose entries are removed when their keys are freed."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return entry[0] if entry else None

    def __setitem__(self, key: object, value: T) -> None:
        entries, identifier = self._entries, id(key)
        entries[identifier] = value, weakref.ref(key, lambda _: entries.pop(identifier, None))


_ask_records = _WeakIdentityMap[_AskRecord]()  # by the fingerprints that `ask` returned
_partitioned_strategies = _WeakIdentityMap[_PartitionedStrategy]()


def ask_candidates(strategy: Strategy, state: State) -> tuple[PyTree, State]:
    asked, searched = _propose_arrays(state, _partition_strategy(strategy, state))
    # Remember which array objects these are, without keeping them alive.
    _ask_records[asked.fingerprints] = _AskRecord([*map(weakref.ref, searched)], state.fingerprints)
    return asked.combine_params(searched), asked


def tell_scores(
    strategy: Strategy,
    state: State,
    candidates: PyTree,
    scores: Scores,
    labels: Array | None,
) -> tuple[State, Info]:
    searched, frozen = state.spec.layout.partition_params(candidates)
    _check_constants(state, candidates)
    if scores.statistics is not None:
        check_observed(state, scores.statistics, scores.fitness.shape)
    record, partitioned = _ask_records.get(state.fingerprints), _partition_strategy(strategy, state)
    state, scores = _adopt_frozen_arrays(state, strategy, frozen, scores)
    if record and all(ref() is array for ref, array in zip(record.arrays, searched, strict=True)):
        # The array objects that `ask` returned need no check. With the old fingerprints restored, a
        # compiled loop does not even compute the new ones.
        state = state.replace(fingerprints=record.previous_fingerprints)
        return _update_in_order(state, partitioned, searched, scores, labels)
    if not state.spec.encoding.has_genes:
        state, scores, is_changed = _restore_order(state, searched, scores)
        scores = _reject_rows(scores, is_changed, _CHANGED_SEED_MESSAGE)
        return _update_in_order(state, partitioned, searched, scores, labels)
    if isinstance(state.population.shared, FixedColumns):
        message = "candidates changed an element that lower == upper fixes. Repair only the others."
        scores = _reject_rows(scores, _find_changed_fixed_rows(state, searched), message)
    if state.spec.layout.types:
        scores = reject_invalid_rows(state, searched, scores, "candidates")
    return _update_in_any_order(state, partitioned, searched, scores, labels)


def _partition_strategy(strategy: Strategy, state: State) -> _PartitionedStrategy:
    """Cached, or each call would hash its functions and copy its numbers to the device."""
    if validation.is_traced(state.key):
        return pytrees.partition_tree(strategy)
    if cached := _partitioned_strategies.get(strategy):
        return cached
    arrays, static_tree = pytrees.partition_tree(strategy)
    with jax.ensure_compile_time_eval():
        # A float32 scalar is a validated setting: a private copy, and the same in 64-bit mode.
        arrays = [jnp.asarray(x) if (x.shape, x.dtype) == ((), np.float32) else x for x in arrays]
    _partitioned_strategies[strategy] = arrays, static_tree
    return arrays, static_tree


_jit_array_function = functools.partial(jit_on_mesh, filters_args=False)


@_jit_array_function
def _propose_arrays(state: State, partitioned: _PartitionedStrategy) -> tuple[State, StackedArrays]:
    strategy = partitioned[1].combine_arrays(partitioned[0])
    state, candidates, _ = propose_candidates(state, strategy)
    searched = state.decode_rows(jnp.concatenate([x.rows for x in get_groups(state, candidates)]))
    # Without the barrier, XLA could compute the candidates twice and round them differently.
    searched = lax.optimization_barrier(searched)
    state = state.replace(fingerprints=_compute_fingerprints(state, searched))
    return state, StackedArrays(searched)


@_jit_array_function
def _update_in_order(state: State, *args: Any) -> tuple[State, Info]:
    return _update_from_arrays(state, *args, is_ordered=True)


@_jit_array_function
def _update_in_any_order(state: State, *args: Any) -> tuple[State, Info]:
    return _update_from_arrays(state, *args, is_ordered=False)


@_jit_array_function
def _restore_order(state: State, searched: Arrays, scores: PyTree) -> tuple[State, PyTree, Array]:
    """For rows without genes: `scores` in the order of `ask`, and which members were changed."""
    state.spec.layout.check_shapes(searched, (state.candidate_count,))
    told = state.spec.sharding.replicate_tree(_compute_fingerprints(state, searched))
    order, is_equal = match_hashes(state.fingerprints[:, 0], told[:, 0])
    scores = jax.tree.map(lambda x: x[order], state.spec.sharding.replicate_tree(scores))
    return state.replace(fingerprints=jnp.zeros_like(told)), scores, ~is_equal


def _update_from_arrays(
    state: State,
    partitioned: _PartitionedStrategy,
    searched: Arrays,
    scores: Scores,
    labels: Array | None,
    is_ordered: bool,
) -> tuple[State, Info]:
    strategy = partitioned[1].combine_arrays(partitioned[0])
    spec, size = state.spec, state.fitness.size
    spec.layout.check_shapes(searched, (state.candidate_count,))
    rows = spec.encoding.encode_members(spec.layout, searched, state.population)
    rows = spec.sharding.shard_rows(rows, pad=False) if spec.encoding.has_genes else rows
    if spec.layout.types and not is_ordered:  # A rejected row may survive, so it must be valid.
        rows = spec.layout.types.repair_rows(rows, state.constants.space)
    observed, scores = scores.statistics, scores._replace(statistics=None)
    statistics = observed and reduce_observed(state, observed, jnp.isfinite(scores.fitness))

    def update_from_rows(state: State, rows: Array, scores: Scores, labels: Any) -> Any:
        if spec.group_count == 2:
            state = state.replace_rows(rows[:size], state.best.row)
        scores = scores._replace(statistics=statistics)
        return update_state(state, strategy, Candidates(rows[-size:]), scores, labels)

    if is_ordered:
        return update_from_rows(state, rows, scores, labels)
    told = spec.sharding.replicate_tree(_compute_fingerprints(state, searched))
    order = find_row_order(state.fingerprints, told, scores.fitness, spec.layout.dtype)
    state = state.replace(fingerprints=jnp.zeros(state.fingerprints.shape, jnp.uint32))

    def reorder_and_update(state: State, *told: Any) -> Any:
        return update_from_rows(state, *jax.tree.map(lambda x: take_rows(x, order), told))

    if rows.nbytes < _MIN_BRANCHED_BYTES or spec.sharding.mesh is not None:
        return reorder_and_update(state, rows, scores, labels)
    is_unchanged = jnp.all(order == jnp.arange(len(order), dtype=order.dtype))
    return lax.cond(is_unchanged, update_from_rows, reorder_and_update, state, rows, scores, labels)


def _compute_fingerprints(state: State, searched: Arrays) -> Array:
    layout = state.spec.layout
    if not state.spec.encoding.has_genes:
        hash_arrays: Any = functools.partial(hash_members, layout)
        if jax.sharding.get_abstract_mesh().explicit_axes:  # JAX cannot flatten such an array.
            hash_arrays = jax.sharding.auto_axes(hash_arrays, out_sharding=jax.P())
        return hash_arrays(searched)[:, None]
    columns = layout.flatten_arrays(searched, (state.candidate_count,))
    return compute_fingerprints(layout, searched, select_genes(state.population.shared, columns))


def _check_constants(state: State, candidates: PyTree) -> None:
    """Reject a change to a number or a string that is part of the model's static structure."""
    layout = state.spec.layout
    constants = layout.static_tree.others
    if all(constant is None for constant in constants):
        return
    values = layout.flatten_params(candidates)
    if len(values) != len(constants):
        return
    for index, (value, constant) in enumerate(zip(values, constants, strict=True)):
        if value is constant or validation.is_traced(value):
            continue
        if isinstance(constant, str):
            is_same = np.all(np.asarray(value) == constant)
        elif isinstance(constant, int | float | complex):
            tolerance = 0 if isinstance(constant, int) else _RELATIVE_TOLERANCE
            is_same = np.allclose(value, constant, tolerance, 0, equal_nan=True)
        else:
            continue
        if not is_same:
            name = pytrees.format_path(jax.tree.leaves_with_path(candidates)[index][0])
            raise ValueError(
                f"candidates changed the constant {name!r} from {constant!r} to {value!r}. To "
                "change it during a search, make it an array in the params of init."
            )


def _find_differences(first: Array, second: Array) -> Array:
    """Elementwise, with NaN equal to NaN."""
    differs = first != second
    return differs if pytrees.is_key(first) else differs & ((first == first) | (second == second))


@jax.jit
def have_different_values(first: Sequence[Array], second: Sequence[Array]) -> Array:
    differences = [_find_differences(*pair).any() for pair in zip(first, second, strict=True)]
    return jnp.array(differences, bool).any()


@jit_on_mesh
def _find_changed_fixed_rows(state: State, searched: Arrays) -> Array:
    columns = state.spec.layout.flatten_arrays(searched, (state.candidate_count,))
    expected = expand_genes(state.population.shared, select_genes(state.population.shared, columns))
    return ~jnp.isclose(columns, expected, _RELATIVE_TOLERANCE, 0, equal_nan=True).all(1)


def reject_invalid_rows(state: State, searched: Arrays, scores: Scores, name: str) -> Scores:
    message = f"{name} has a value that is not in the domain of its typed leaf."
    return _reject_rows(scores, _find_invalid_rows(state, searched), message)


@jit_on_mesh
def _find_invalid_rows(state: State, searched: Arrays) -> Array:
    layout, count = state.spec.layout, len(searched[0])
    assert layout.types is not None
    rows = layout.flatten_arrays(searched, (count,))
    repaired = layout.unflatten_genes(layout.types.repair_rows(rows, state.constants.space))
    triples = zip(layout.searched, searched, repaired, strict=True)
    # A float64 value is compared as a real leaf holds it, but a fraction is no integer.
    differences = [
        x.astype(y.dtype) != y
        if leaf.dtype.kind == "f"
        else (x.astype(y.dtype) != y) | (y.astype(x.dtype) != x)
        for leaf, x, y in triples
        if leaf.domain
    ]
    return jnp.concatenate([x.reshape(count, -1) for x in differences], 1).any(1)


def _reject_rows(scores: Scores, is_rejected: Array, message: str) -> Scores:
    """Raise `ValueError`. A compiled program cannot, so there the rows count as failed."""
    if validation.is_traced(is_rejected):
        return scores._replace(fitness=jnp.where(is_rejected, jnp.inf, scores.fitness))
    if np.any(jax.device_get(is_rejected)):
        raise ValueError(message)
    return scores


def _adopt_frozen_arrays(
    state: State, strategy: Strategy, told: list[Any], scores: Scores
) -> tuple[State, Scores]:
    """The state with the told arrays that are not searched, and `scores` for the valid rows."""
    leaves, frozen, changes = state.spec.layout.frozen, list(state.get_frozen_arrays()), []
    for index, (leaf, old, new) in enumerate(zip(leaves, frozen, told, strict=True)):
        if new is old:
            continue
        if not (isinstance(new, Array) and new.dtype == old.dtype):
            new = jnp.asarray(new, old.dtype)
        if new.shape == (len(scores.fitness), *old.shape):
            is_different = _find_differences(new, new[:1]).any(range(1, new.ndim))
            message = f"{leaf.name} is not searched, so it is stored once, but its rows differ."
            new, scores = new[0], _reject_rows(scores, is_different, message)
        validation.check_shape(leaf.name, new, old.shape)
        is_changed = have_different_values([new], [old])
        if validation.is_traced(is_changed) or is_changed:
            frozen[index] = new
            changes.append(is_changed)
    if not changes:
        return state, scores
    state = state.replace_frozen_arrays(frozen)
    if state.spec.rescore:
        return state, scores
    return _discard_scores(state, strategy, jnp.stack(changes).any()), scores


@jit_on_mesh
def _discard_scores(state: State, strategy: Strategy, is_stale: Array) -> State:
    """The parents and the best member were scored in another model, if `is_stale`."""
    unknown = map(state.create_failed_scores, (len(state.fitness), 1))
    pair = replace_scores(state, strategy, *unknown).strategy, state.strategy
    merged = jax.tree.map(
        lambda new, old: old if new is old else jnp.where(is_stale, new, old), *pair
    )
    return state.replace(strategy=merged)
