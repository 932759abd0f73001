"""Score a chunk of rows with a traced objective: as decoded models, or as low-rank factors."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.batches import PerPair
from jaxevo.core.contracts import Scores
from jaxevo.core.state import State
from jaxevo.encodings.dense import DenseEncoding
from jaxevo.evaluation.low_rank import LowRankProgram, trace_low_rank
from jaxevo.evaluation.objective import ObjectiveSpec, add_constraints, call_objective, read_scores
from jaxevo.kernels import random

_decode_rows = jax.jit(State.decode_rows)


class Scorer(NamedTuple):
    score_rows: Callable[[Array], Scores]
    program: LowRankProgram | None = None  # if members share their base's products


def create_scorer(spec: ObjectiveSpec, key: Array, state: State) -> Scorer:
    """A scorer for rows that are relative to the `shared` of the state's population."""
    factored = None if spec.batched else factor_first_member(state)
    if factored is None:
        return _create_decoding_scorer(spec, key, state)
    encoding, layout = state.spec.encoding, state.spec.layout
    # Without rescoring, scores are compared between pairs, so all must be of the same data.
    pair_count = state.pair_count if state.spec.rescore else 0

    def score_arrays(arrays: list[Any], pair: Array) -> Scores:
        own_key = random.split(key, pair_count)[pair] if pair_count else key
        args = [arg.get_batch(pair) if isinstance(arg, PerPair) else arg for arg in spec.args]
        return _score_arrays(spec._replace(args=args), own_key, state, arrays)

    program = trace_low_rank(score_arrays, factored, jax.ShapeDtypeStruct((), jnp.int32))

    def score_row(row: Array, pair: Array) -> Scores:
        return program(encoding.factor_members(layout, state.population._replace(rows=row)), pair)

    return Scorer(lambda rows: jax.vmap(score_row)(rows, encoding.get_pair_indices(rows)), program)


def _score_arrays(spec: ObjectiveSpec, key: Array, state: State, searched: list[Any]) -> Scores:
    """The scores of one member, or of stacked ones if the objective is batched."""

    def combine_params(arrays: list[Any]) -> PyTree:
        return state.combine_params(arrays, state.population.statistics)

    def compute_constraints(arrays: list[Any]) -> Array | None:
        return spec.constraints and spec.constraints(combine_params(arrays))

    output = call_objective(spec.objective, combine_params(searched), spec.args, key)
    shape = searched[0].shape[:1] if spec.batched else ()
    scores = read_scores(output, spec.has_aux, shape, state.spec.objective_count)
    values = (jax.vmap(compute_constraints) if spec.batched else compute_constraints)(searched)
    return add_constraints(scores, values, state.spec.constraint_count)


def factor_first_member(state: State) -> list[Any] | None:
    """The shapes of `Encoding.factor_members`, or None for dense genes, which have no factors."""

    def factor_member(rows: Array, shared: Any) -> list[Any]:
        row = jnp.zeros(rows.shape[1:], rows.dtype)  # JAX cannot slice a row with Explicit axes.
        member = state.population._replace(rows=row, shared=shared)
        return state.spec.encoding.factor_members(state.spec.layout, member)

    rows, shared, _ = state.population
    return None if state.spec.encoding.is_dense else jax.eval_shape(factor_member, rows, shared)


def is_flat_model(state: State) -> bool:
    """Whether a row is the model's one vector, so that there is nothing to decode."""
    leaves = state.spec.layout.searched
    is_vector = len(leaves) == 1 and len(leaves[0].shape) == 1 and not leaves[0].is_complex
    is_vector &= leaves[0].domain is None
    return is_vector and state.spec.encoding == DenseEncoding() and state.population.shared is None


def _create_decoding_scorer(spec: ObjectiveSpec, key: Array, state: State) -> Scorer:
    score_arrays = functools.partial(_score_arrays, spec, key, state)

    def score_rows(rows: Array) -> Scores:
        # Outside `jit`, one call decodes all the leaves. For a flat model it would only copy.
        arrays = (State.decode_rows if is_flat_model(state) else _decode_rows)(state, rows)
        return (score_arrays if spec.batched else jax.vmap(score_arrays))(arrays)

    return Scorer(score_rows)
