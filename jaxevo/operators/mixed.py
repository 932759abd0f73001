"""Extend a mutation that has a covariance to typed leaves, as in CatCMA with Margin.

That mutation samples the reals and the integers, which are then rounded. Bits and choices come
from categorical distributions, and permutations are moves from those of the best member.
"""

import math
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxevo.core.gene_types import GeneTypes, Segment
from jaxevo.core.search_space import clip, get_bounds
from jaxevo.distributions import categorical
from jaxevo.distributions.cma import CmaState
from jaxevo.distributions.numerics import divide_or_zero
from jaxevo.kernels import random, ranking
from jaxevo.kernels.population import select_tree
from jaxevo.operators.base import Context, Operator, Outcome, get_distribution, get_restart_count
from jaxevo.operators.discrete_moves import mutate_permutations

ORDERED_KINDS = ("integer", "real")

_PERMUTATION_PROBABILITY = 0.4  # that a mutant has a move in a permutation
_LEARNING_RATE = 0.7  # of the probabilities, over the square root of their degrees of freedom
_MAX_LEARNING_RATE = 0.2


class MixedState(NamedTuple):
    main: Any
    latent: Array  # (N, ordered genes), the latest proposals of `main` before rounding
    probabilities: list[Array]  # (genes, options), for each leaf of bits or choices


def extend_mutation(main: Operator, types: GeneTypes) -> Operator:
    """`main` for the integers and reals of `types`, of which there must be some."""
    apply, init, update = (Partial(each, main, types) for each in (_mutate, _init, _update))
    return Operator(apply, init, update, main.move and Partial(_move, main, types), main.config)


def _get_categorical_segments(types: GeneTypes) -> list[Segment]:
    return types.get_segments("binary", "choice")


def _compute_margin(types: GeneTypes) -> float:
    return categorical.compute_margin(max(1, types.get_columns("binary", "choice", "integer").size))


def _select_ordered(types: GeneTypes, values: Array) -> Array:
    columns = types.get_columns(*ORDERED_KINDS)
    return values if columns.size == types.size else values[..., columns]


def _encode_rows(types: GeneTypes, rows: Array) -> Array:
    return _select_ordered(types, types.convert_to_latent(rows))


def _decode_rows(types: GeneTypes, latent: Array, rows: Array, context: Context) -> Array:
    """`rows` with the integers and reals of `latent`."""
    columns = types.get_columns(*ORDERED_KINDS)
    if columns.size < types.size:
        latent = types.convert_to_latent(rows).at[:, columns].set(latent)
    return types.round_rows(types.convert_from_latent(latent, rows), context.space)


def _create_main_context(types: GeneTypes, context: Context) -> Context:
    space = types.select_latent_space(context.space, *ORDERED_KINDS)
    return context._replace(**space._asdict(), types=None)


def _init(main: Operator, types: GeneTypes, population: Array) -> MixedState:
    latent, segments = _encode_rows(types, population), _get_categorical_segments(types)
    probabilities = [categorical.init_probabilities(x.size, x.option_count) for x in segments]
    return MixedState(main.init(latent), latent, probabilities)


def _mutate(
    main: Operator, types: GeneTypes, key: Array, rows: Array, state: MixedState, context: Context
) -> tuple[Array, MixedState]:
    segments, main_context = _get_categorical_segments(types), _create_main_context(types, context)
    key_main, key_mask, key_moves, *keys = random.split(key, 3 + len(segments))
    latent, main_state = main.apply(key_main, _encode_rows(types, rows), state.main, main_context)
    latent = clip(latent, main_context.lower, main_context.upper)
    children = _decode_rows(types, latent, rows, context)
    for segment, own_key, probabilities in zip(segments, keys, state.probabilities, strict=True):
        options = categorical.sample_options(own_key, probabilities, len(rows))
        children = children.at[:, segment.columns].set(options.astype(rows.dtype))
    if types.get_segments("permutation"):
        best = rows[jnp.argmin(context.fitness)]
        children = jnp.where(types.get_mask("permutation")[None], best[None], children)
        is_moved = random.bernoulli(random.bits(key_mask, (len(rows),)), _PERMUTATION_PROBABILITY)
        children = mutate_permutations(key_moves, children, is_moved, types)
    return children, state._replace(main=main_state, latent=latent)


def _move(
    main: Operator, types: GeneTypes, key: Array, rows: Array, state: MixedState, context: Context
) -> Array:
    assert main.move is not None
    latent = main.move(
        key, _encode_rows(types, rows), state.main, _create_main_context(types, context)
    )
    return _decode_rows(types, latent, rows, context)


def _update(main: Operator, types: GeneTypes, state: MixedState, outcome: Outcome) -> MixedState:
    context, main_context = outcome.context, _create_main_context(types, outcome.context)
    parents, children = _encode_rows(types, outcome.parents), _encode_rows(types, outcome.children)
    # Rounding is no repair, so `main` gets its own proposal for a gene that was only rounded.
    is_integer = _select_ordered(types, jnp.asarray(types.get_mask("integer")))
    is_mutant = context.mate == jnp.arange(len(parents), dtype=context.mate.dtype)
    is_rounded = is_integer[None] & is_mutant[:, None] & (abs(state.latent - children) <= 0.5)
    children, centre = (
        jnp.where(is_rounded, state.latent, children),
        (parents + children).mean(0) / 2,
    )
    changes = {"parents": parents, "children": children, "centre": centre, "context": main_context}
    main_state = main.update(state.main, outcome._replace(**changes))
    if types.get_segments("integer"):
        widen = Partial(_apply_integer_margin, is_integer, _compute_margin(types), main_context)
        main_state = jax.tree.map(
            lambda x: widen(x) if _is_cma(x) else x, main_state, is_leaf=_is_cma
        )

    old, new = (get_distribution(main, parents, x, main_context) for x in (state.main, main_state))
    has_restarted = get_restart_count(new) != get_restart_count(old)
    probabilities = _update_probabilities(types, state.probabilities, outcome)
    uniform = [categorical.init_probabilities(*each.shape) for each in probabilities]
    return MixedState(main_state, state.latent, select_tree(has_restarted, uniform, probabilities))


def _update_probabilities(types: GeneTypes, tables: list[Array], outcome: Outcome) -> list[Array]:
    segments, mutants = _get_categorical_segments(types), outcome.context.mutants
    ranks = ranking.compute_ranks(outcome.fitness[len(outcome.parents) + mutants])
    freedom = max(1, sum(x.size * (x.option_count - 1) for x in segments))
    rate = min(_LEARNING_RATE / math.sqrt(freedom), _MAX_LEARNING_RATE)
    options = (outcome.children[mutants, x.columns].astype(jnp.int32) for x in segments)
    return [
        categorical.update_probabilities(table, own, ranks, rate, _compute_margin(types))
        for table, own in zip(tables, options, strict=True)
    ]


def _is_cma(node: object) -> bool:
    return isinstance(node, CmaState)


def _apply_integer_margin(
    is_integer: Array, margin: float, context: Context, state: CmaState
) -> CmaState:
    """Widen integer genes until a sample leaves the mean's integer with probability `margin`."""
    # The deviation that suffices at the integer itself suffices anywhere in its interval.
    lowest = jnp.full_like(state.mean, 0.5 / NormalDist().inv_cdf(1 - margin / 2))
    growth = jnp.where(is_integer, jnp.maximum(divide_or_zero(lowest, state.deviation), 1), 1)
    state = state._replace(factor=growth[:, None] * state.factor)
    lower, upper = get_bounds(context.lower, context.upper, jnp.arange(lowest.size), lowest.dtype)
    mean = jnp.where(is_integer, jnp.clip(state.mean, lower + 0.5, upper - 0.5), state.mean)
    # A mean that is held at an end of its range is pushed outwards in every generation. That part
    # of the evolution path is removed, or it would inflate the step size.
    outward = divide_or_zero(jnp.sign(state.mean - mean), state.deviation)[:, None] * state.factor
    push = jnp.sum(jnp.maximum(jnp.sum(outward * state.path[None], 1), 0)[:, None] * outward, 0)
    fraction = jnp.minimum(divide_or_zero(jnp.sum(push * state.path), jnp.sum(push**2)), 1)
    return state._replace(mean=mean, path=state.path - fraction * push)
