"""Moves keep rows valid, and do what their names say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.distributions import categorical
from jaxevo.operators import Context, best_distance, compare, nearest_distance, pairwise_distance
from jaxevo.operators.discrete_moves import GeneMove, apply_gene_moves
from jaxevo.operators.permutation_moves import (
    PermutationMove,
    apply_permutation_moves,
    cross_orders,
)
from jaxevo.operators.typed_distance import measure_typed_geometry

KEY = jax.random.key(0)
apply_moves = jax.jit(apply_permutation_moves, static_argnums=3)


def sample_permutations(count, size):
    return np.argsort(np.random.default_rng(size).random((count, size)), 1).astype(np.int32)


def get_edges(row):
    return {frozenset(pair) for pair in zip(row.tolist(), np.roll(row, 1).tolist(), strict=True)}


def sample_state(params, size):
    state = jaxevo.published(size).init(0, params)
    return state.population.rows, state.spec.layout.types, state.constants.space


@pytest.mark.parametrize("size", [2, 3, 12])
def test_every_permutation_move_gives_another_permutation(size):
    rows = sample_permutations(900, size)
    moves = np.arange(900, dtype=np.int32) % 9 - 1
    children = np.asarray(apply_moves(KEY, rows, moves, True))
    assert (np.sort(children, 1) == np.arange(size)).all()
    assert ((children != rows).any(1) == (moves >= 0)).all()
    is_swap = (moves == PermutationMove.SWAP) | (moves == PermutationMove.COPY_POSITION)
    assert ((children != rows).sum(1)[is_swap] == 2).all()


@pytest.mark.parametrize(
    ("move", "max_new_edges", "max_foreign_edges"),
    [
        (PermutationMove.INVERSION, 2, 2),
        (PermutationMove.INSERTION, 3, 3),
        (PermutationMove.COPY_EDGE_BY_INSERTION, 3, 2),
        (PermutationMove.COPY_ONE_EDGE, 2, 1),
        (PermutationMove.COPY_TWO_EDGES, 3, 1),
        (PermutationMove.COPY_THREE_EDGES, 4, 1),
    ],
)
def test_crossover_takes_its_new_edges_from_the_donors(move, max_new_edges, max_foreign_edges):
    rows = np.tile(sample_permutations(100, 30)[:1], (400, 1))
    rows[1:] = sample_permutations(100, 30)[1]
    new_counts, foreign_counts = [], []
    for seed in range(60):
        child = np.asarray(apply_moves(jax.random.key(seed), rows, np.full(400, move, "i4"), True))
        new_edges = get_edges(child[0]) - get_edges(rows[0])
        new_counts.append(len(new_edges))
        foreign_counts.append(len(new_edges - get_edges(rows[1])))
    assert (max(new_counts), max(foreign_counts)) == (max_new_edges, max_foreign_edges)


def test_order_crossover_keeps_a_stretch_and_the_order_of_the_mate():
    rows, mate = sample_permutations(40, 9), np.arange(40, dtype=np.int32) ^ 1
    children = np.asarray(jax.jit(cross_orders)(KEY, rows, mate))
    assert (children != rows).any()
    for child, own, other in zip(
        children.tolist(), rows.tolist(), rows[mate].tolist(), strict=True
    ):

        def cross(start, stop, own=own, other=other):
            rest = [item for item in other if item not in own[start:stop]]
            return rest[:start] + own[start:stop] + rest[start:]

        assert any(cross(a, b) == child for a in range(9) for b in range(a + 1, 10))


def test_gene_moves_change_valid_rows_into_other_valid_rows():
    params = (
        jaxevo.binary(8),
        jaxevo.choice([*"abc"], 6),
        jaxevo.integer(-2, 50, 4),
        jaxevo.permutation(4),
    )
    rows, types, space = sample_state(params, 700)
    moves = np.arange(700, dtype=np.int32) % 7 - 1
    children = jax.jit(apply_gene_moves)(KEY, rows, moves, types, space)
    np.testing.assert_array_equal(children, types.repair_rows(children, space))
    rows, children = np.asarray(rows), np.asarray(children)
    counts = (children != rows).sum(1)
    assert ((counts > 0) == (moves >= 0)).all()
    assert (children[:, -4:] == rows[:, -4:]).all()
    assert (counts[moves == GeneMove.ONE_GENE] == 1).all()
    assert (
        counts[moves == GeneMove.TWO_GENES].max() == 2 < counts[moves == GeneMove.MANY_GENES].max()
    )
    is_exchange = (moves == GeneMove.EXCHANGE) & (counts == 2)
    assert is_exchange.sum() > 80
    assert (np.sort(children[is_exchange], 1) == np.sort(rows[is_exchange], 1)).all()
    steps = (children - rows)[moves <= GeneMove.MANY_GENES, 14:18]
    assert {-1, 1} < set(steps.ravel().tolist())
    assert np.median(abs(steps[steps != 0])) <= 3 < abs(steps).max()


def test_distances_equal_their_definitions():
    params = (
        jaxevo.binary(5),
        jaxevo.choice([*"abcd"], 3),
        jaxevo.permutation(7),
        jaxevo.integer(0, 9),
        jaxevo.real(1, 100, log=True),
    )
    rows, types, space = sample_state(params, 12)
    fitness = jnp.arange(12.0)[::-1]
    context = Context(fitness[:6], jnp.arange(6), jnp.arange(6), *space, types=types)

    @jax.jit
    def measure(parents, children):
        geometry = measure_typed_geometry(parents, children, context)
        outcome = compare(parents, children, fitness, context, geometry)
        return outcome.step, *(
            x(outcome) for x in (pairwise_distance, nearest_distance, best_distance)
        )

    def measure_square(a, b):
        counts = (a[:8] != b[:8]).sum() + len(get_edges(a[8:15]) - get_edges(b[8:15]))
        return counts + ((a[15] - b[15]) / 10) ** 2 + (np.log10(a[16] / b[16]) / 2) ** 2

    squares = np.array([[measure_square(a, b) for b in np.asarray(rows)] for a in np.asarray(rows)])
    nearest = (squares + np.diag([np.inf] * 12)).min(1)
    expected = np.diag(squares, 6), squares.sum(1) / 11, nearest, squares[-1]
    for actual, square in zip(measure(rows[:6], rows[6:]), expected, strict=True):
        np.testing.assert_allclose(actual, np.sqrt(square), 1e-4)


def test_margin_keeps_every_option_possible():
    probabilities, margin = categorical.init_probabilities(2, 4), categorical.compute_margin(2)
    options, ranks = jnp.full((8, 2), 3), jnp.arange(8)
    for _ in range(40):
        probabilities = categorical.update_probabilities(probabilities, options, ranks, 0.2, margin)
    np.testing.assert_allclose(probabilities, [[margin / 3] * 3 + [1 - margin]] * 2, 1e-4)
    samples = np.asarray(categorical.sample_options(KEY, probabilities, 5000))
    assert (samples == 3).all(1).mean() == pytest.approx(0.73, abs=0.02)
    assert set(samples.ravel().tolist()) == {0, 1, 2, 3}
