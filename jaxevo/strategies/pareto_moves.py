"""The moves that make the children of a Pareto search, and the adaptation of their shares."""

import dataclasses
import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxevo.core.gene_types import GeneTypes
from jaxevo.core.search_space import SearchSpace, clip, get_bounds, reflect, sample_population
from jaxevo.distributions.numerics import compute_max_step, divide_or_zero
from jaxevo.kernels import random
from jaxevo.kernels.population import materialize_on_cpu, take_rows
from jaxevo.operators.discrete_moves import (
    SCALAR_KINDS,
    GeneMove,
    apply_gene_moves,
    move_permutations,
)
from jaxevo.operators.mixed import ORDERED_KINDS
from jaxevo.operators.permutation_moves import PermutationMove


class RealMove(enum.IntEnum):
    """Moves of reals and integers. Those from `CROSSOVER` on change only some genes."""

    GAUSSIAN = 0  # with a step size that follows its success rate
    LOCAL_DIFFERENCE = 1  # of two members that are near the parent in objective space
    GLOBAL_DIFFERENCE = 2  # of two random members
    GUIDED_DIFFERENCE = 3  # the same, and a step towards a member of high rank
    CROSSOVER = 4  # uniform, with a random member
    GENE_STEP = 5  # of log-uniform length
    GENE_DIFFERENCE = 6  # of two random members
    GENE_RESET = 7  # to a sample of the initial distribution
    GENE_REPLAY = 8  # a step whose length was successful before


type Move = RealMove | GeneMove | PermutationMove


@dataclasses.dataclass(frozen=True)
class MoveConfig:
    """Tuned on the problems that benchmarks/pareto.py lists for tuning."""

    uniform_share: float = 0.3  # of the moves, which are drawn regardless of their credit
    credit_rate: float = 0.05  # per generation
    max_difference_factor: float = 1.0
    max_crossover_rate: float = 0.7
    initial_step_size: float = 0.3  # in units of scale, like the next
    gene_step_range: tuple[float, float] = (2.5e-3, 2.5)
    step_size_spread: float = 0.7  # the deviation of its logarithm among children
    target_success_rate: float = 0.2
    replay_count: int = 8  # step lengths
    min_replay_length: float = 0.1  # in units of scale


MOVES = MoveConfig()
_MIN_STEP_SIZE = 1e-12


class MoveState(NamedTuple):
    indices: Array  # (N,), each child's move in `list_moves`, or -1 for none
    parents: Array  # (N,), each child's parent in the pool
    credits: Array  # for each move, with exponential decay
    trial_counts: Array
    step_size: Array
    replay_lengths: Array


class Relatives(NamedTuple):
    """For each child, indices into the pool."""

    parents: Array  # (N,)
    guides: Array  # (N,), of high rank
    neighbours: Array  # (2, N), near the parent in objective space
    strangers: Array  # (2, N), drawn uniformly


class Progress(NamedTuple):
    """What each child achieved, in normalized objectives, or else in relative violation."""

    front_gain: Array  # its margin over the earlier leaders, or 0
    parent_gain: Array  # its improvement on its parent, or 0 unless it dominates that


def list_moves(types: GeneTypes | None) -> list[Move]:
    if types is None:
        return [*RealMove]
    has_permutation = any(x.size > 1 for x in types.get_segments("permutation"))
    moves: list[Move] = [*RealMove] if types.get_segments(*ORDERED_KINDS) else []
    moves += [*GeneMove] if types.get_segments(*SCALAR_KINDS) else []
    return [*moves, *PermutationMove] if has_permutation or not moves else moves


def init_moves(size: int, move_count: int) -> MoveState:
    indices, ones = jnp.zeros(size, jnp.int32), jnp.ones(move_count, jnp.float32)
    lengths = jnp.ones(MOVES.replay_count, jnp.float32)
    step_size = jnp.float32(MOVES.initial_step_size)
    share = ones / move_count
    return MoveState(indices, indices, share, size * share, step_size, lengths)


def _compute_earned_shares(state: MoveState) -> Array:
    rates = state.credits / jnp.maximum(state.trial_counts, 1) + 1e-30
    return rates / rates.sum()


def compute_dense_share(state: MoveState, moves: list[Move]) -> Array:
    """The share of credit of the moves that change all genes. It is low on a separable problem."""
    is_dense = [isinstance(x, RealMove) and x < RealMove.CROSSOVER for x in moves]
    return jnp.sum(_compute_earned_shares(state), where=jnp.array(is_dense))


def sample_move_indices(key: Array, state: MoveState) -> Array:
    """Each move's probability follows its credit per trial."""
    earned = _compute_earned_shares(state)
    shares = (1 - MOVES.uniform_share) * earned + MOVES.uniform_share / earned.size
    draws = random.uniform(random.bits(key, (state.indices.size,)))
    return jnp.sum(draws[None] > jnp.cumsum(shares)[:-1, None], 0, dtype=jnp.int32)


def create_children(
    key: Array,
    pool: Array,
    relatives: Relatives,
    state: MoveState,
    moves: list[Move],
    types: GeneTypes | None,
    space: SearchSpace,
) -> Array:
    """Apply each child's move, `moves[state.indices]`, to its parent in `pool`."""
    key_reals, key_genes, key_order = random.split(key, 3)

    def select_moves(move_type: type[Move]) -> Array:
        table = jnp.array([x if isinstance(x, move_type) else -1 for x in moves], jnp.int32)
        return materialize_on_cpu(take_rows(table, state.indices))

    if types is None:
        return _apply_real_moves(key_reals, pool, relatives, select_moves(RealMove), state, space)
    rows = take_rows(pool, relatives.parents)
    if (columns := types.get_columns(*ORDERED_KINDS)).size:
        real_moves, latent_space = (
            select_moves(RealMove),
            types.select_latent_space(space, *ORDERED_KINDS),
        )
        latent = types.convert_to_latent(pool)[:, columns]
        latent = _apply_real_moves(key_reals, latent, relatives, real_moves, state, latent_space)
        latent = types.convert_to_latent(rows).at[:, columns].set(latent)
        moved = types.round_rows(types.convert_from_latent(latent, rows), space)
        rows = jnp.where(real_moves[:, None] >= 0, moved, rows)
    if types.get_segments(*SCALAR_KINDS):
        rows = apply_gene_moves(key_genes, rows, select_moves(GeneMove), types, space)
    return move_permutations(key_order, rows, select_moves(PermutationMove), types, True)


def _apply_real_moves(
    key: Array,
    pool: Array,
    relatives: Relatives,
    moves: Array,
    state: MoveState,
    space: SearchSpace,
) -> Array:
    """A move that would leave its parent as it is takes a `GENE_STEP` instead."""
    key_rows, key_normal, key_mask, key_reset = random.split(key, 4)
    count, width, dtype = len(moves), pool.shape[1], pool.dtype
    bits = materialize_on_cpu(random.bits(key_rows, (5, count)))[:, :, None]
    fraction, factor = random.uniform(bits[0], dtype), random.uniform(bits[1], dtype)
    sign = jnp.where(bits[2] & 1, 1, -1).astype(dtype)
    is_local, moves = moves == RealMove.LOCAL_DIFFERENCE, moves[:, None]
    donors = materialize_on_cpu(
        jnp.where(is_local[None], relatives.neighbours, relatives.strangers)
    )
    parents, guides, first, second = (
        take_rows(pool, index) for index in (relatives.parents, relatives.guides, *donors)
    )
    genes, scale = jnp.arange(width, dtype=jnp.int32)[None], space.scale.reshape(1, -1)
    is_chosen = genes == random.sample_integers(bits[3], width)

    shortest, longest = MOVES.gene_step_range
    gene_step = sign * longest * (shortest / longest) ** fraction
    replayed = take_rows(state.replay_lengths, random.sample_integers(bits[0], MOVES.replay_count))
    deviation = state.step_size * jnp.exp(MOVES.step_size_spread * random.normal(bits[4]))
    is_difference = (moves > RealMove.GAUSSIAN) & (moves < RealMove.CROSSOVER)
    length = jnp.where(moves == RealMove.GENE_REPLAY, sign * replayed.astype(dtype), 0)
    factor = jnp.where(is_difference, MOVES.max_difference_factor * factor, 0)
    deviation, length, difference_factor, attraction = materialize_on_cpu(
        (
            jnp.where(moves == RealMove.GAUSSIAN, deviation.astype(dtype), 0),
            jnp.where(moves == RealMove.GENE_STEP, gene_step, length),
            jnp.where(moves == RealMove.GENE_DIFFERENCE, 1, factor),
            jnp.where(moves == RealMove.GUIDED_DIFFERENCE, fraction, 0),
        )
    )
    normal = random.normal(random.bits(key_normal, (count, width)), dtype)
    steps = scale * (deviation * normal + length) + difference_factor * (first - second)
    limit = compute_max_step(scale)
    moved = parents + jnp.clip(steps + attraction * (guides - parents), -limit, limit)

    resets = sample_population(key_reset, pool[0], count, space, True)
    moved = jnp.where(moves == RealMove.GENE_RESET, resets, moved)
    moved = jnp.where(moves == RealMove.CROSSOVER, first, moved)
    rate = jnp.where(moves == RealMove.CROSSOVER, MOVES.max_crossover_rate * fraction, 0)
    is_changed = random.bernoulli(random.bits(key_mask, (count, width)), rate)
    is_changed |= is_chosen | (moves < RealMove.CROSSOVER)
    children = clip(jnp.where(is_changed, moved, parents), space.lower, space.upper)

    stepped = reflect(parents + scale * gene_step, *get_bounds(*space[1:], genes, dtype))
    is_unchanged = jnp.all(children == parents, 1, keepdims=True)
    return jnp.where(is_unchanged & is_chosen, clip(stepped, *space[1:]), children)


def update_moves(
    state: MoveState, moves: list[Move], progress: Progress, steps: Array
) -> MoveState:
    """Learn from the last `len(steps)` children. `steps` are in units of scale."""
    indices, (front_gain, parent_gain) = state.indices[-len(steps) :], progress
    is_used = indices[None] == jnp.arange(len(moves), dtype=jnp.int32)[:, None]
    # Only convergence earns credit: moves along the front would always win the rest.
    credit = jnp.where(parent_gain > 0, jnp.sqrt(front_gain), 0)
    credits = jnp.where(is_used, credit[None], 0).sum(1)
    decay = 1 - MOVES.credit_rate
    state = state._replace(
        credits=decay * state.credits + divide_or_zero(credits, credits.sum()),
        trial_counts=decay * state.trial_counts + is_used.sum(1, dtype=jnp.float32),
    )
    if moves[0] is not RealMove.GAUSSIAN:
        return state

    is_success = (front_gain > 0) | (parent_gain > 0)
    excess = jnp.sum(is_success.astype(jnp.float32) - MOVES.target_success_rate, where=is_used[0])
    step_size = state.step_size * jnp.exp(excess / (is_used[0].sum(dtype=jnp.float32) + 4))

    # Short steps succeed often, and would displace those that lead from one basin to the next.
    lengths = jnp.minimum(abs(steps).max(1), 1 / _MIN_STEP_SIZE).astype(jnp.float32)
    is_long = (jnp.count_nonzero(steps, axis=1) == 1) & (lengths > MOVES.min_replay_length)
    gains = jnp.where(is_long, parent_gain, 0)
    replay_lengths = jnp.append(state.replay_lengths[1:], lengths[gains.argmax()])
    return state._replace(
        step_size=jnp.clip(step_size, _MIN_STEP_SIZE, 1 / _MIN_STEP_SIZE),
        replay_lengths=jnp.where(gains.max() > 0, replay_lengths, state.replay_lengths),
    )
