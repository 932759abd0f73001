import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.core.low_rank import LowRankArray
from jaxevo.encodings.seeds import PAIR, SEED, SIGN, create_rows

SHAPES = [(), (7,), (12, 9), (9, 1), (3, 3, 4, 8), (16, 4, 3, 3)]


@pytest.fixture(scope="module")
def state():
    return jaxevo.mirrored(4002).init(0, [jnp.full(shape, 2.0) for shape in SHAPES])


@pytest.fixture(scope="module")
def offsets(state):
    """Of each pair's first member, in units of the leaf's deviation."""
    members = jaxevo.mirrored().population(state)[0]
    pairs = zip(members, state.population.shared.deviations.tolist(), strict=True)
    return [(np.asarray(x) - 2)[2::2].reshape(2000, -1) / deviation for x, deviation in pairs]


@pytest.mark.parametrize("size", [4, 5, 8, 9])
def test_rows_are_the_mean_and_mirrored_pairs(size):
    seeds = jnp.arange(10, 10 + (size - 1) // 2)
    rows = np.asarray(create_rows(seeds, size))
    centre, pairs = np.split(rows, [2 - size % 2])
    assert not centre[:, SIGN].any()
    assert centre[:, PAIR].tolist() == [index % len(seeds) for index in range(len(centre))]
    expected = [[seed, sign, seed - 10] for seed in seeds.tolist() for sign in (1, -1)]
    assert pairs[:, [SEED, SIGN, PAIR]].tolist() == expected


def test_members_are_symmetric_around_the_exact_mean(state):
    for leaf in jaxevo.mirrored().population(state)[0]:
        assert (leaf[:2] == 2).all()
        np.testing.assert_allclose(leaf[2::2] + leaf[3::2], 4, rtol=1e-6)


def test_perturbations_have_the_identity_as_covariance(offsets):
    columns = np.concatenate(offsets, 1)
    moments = columns.T @ columns / len(columns)
    assert abs(moments - np.eye(len(moments))).max() < 5.5 / len(columns) ** 0.5


def test_a_matrix_has_the_smallest_factors_of_rank_one(state, offsets):
    member = state.population._replace(rows=state.population.rows[2])
    arrays = state.spec.encoding.factor_members(state.spec.layout, member)
    shapes = [(x.left.shape, x.right.shape) for x in arrays if isinstance(x, LowRankArray)]
    assert shapes == [((12, 1), (1, 9)), ((3, 3, 1), (1, 4, 8)), ((16, 1), (1, 4, 3, 3))]
    assert np.linalg.matrix_rank(offsets[2][0].reshape(12, 9), tol=1e-2) == 1


def test_the_update_sums_the_perturbations_that_were_evaluated(state, offsets):
    seeds, weights = state.population.rows[2::2, SEED], jax.random.normal(jax.random.key(0), 2000)
    for total, rows in zip(
        state.spec.encoding.sum_perturbations(state.spec.layout, seeds, weights),
        offsets,
        strict=True,
    ):
        np.testing.assert_allclose(total.ravel(), np.asarray(weights) @ rows, atol=0.02)


def test_the_update_of_a_long_vector_is_the_same_sum():
    optimizer = jaxevo.mirrored(41, scale=50.0)
    state = optimizer.init(0, jnp.zeros(70_000))
    weights = jnp.arange(20.0)
    (total,) = state.spec.encoding.sum_perturbations(
        state.spec.layout, state.population.rows[1::2, SEED], weights
    )
    np.testing.assert_allclose(total, weights @ optimizer.population(state)[0][1::2], atol=1e-3)


def test_an_array_of_scales_is_refused():
    with pytest.raises(ValueError, match="scale must be one number"):
        jaxevo.mirrored(scale=jnp.ones(3)).init(0, jnp.ones(3))
