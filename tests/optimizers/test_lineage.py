import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo import operators

SIZE = 6
SELECTIONS = {"mask": None, "indices": lambda key, outcome: jax.random.randint(key, SIZE, -12, 12)}


def sphere(x):
    return (x**2).sum(-1)


def create_optimizer(selection, **options):
    """A child differs from its parent by at most one in each gene, and no two members are close."""

    def cross_pair(key, better, worse):
        return better + 0.25, worse - 0.25

    mutation = operators.gaussian_mutation(0.1)
    optimizer = jaxevo.genetic(
        SIZE, cross_pair, mutation, SELECTIONS[selection], scale=1, **options
    )
    return optimizer, optimizer.init_population(0, 10.0 * np.arange(3 * SIZE).reshape(SIZE, 3))


@pytest.mark.parametrize("rescore", [True, False])
@pytest.mark.parametrize("selection", SELECTIONS)
def test_indices_locate_each_survivor_in_the_told_order(selection, rescore):
    optimizer, state = create_optimizer(selection, rescore=rescore)
    for seed in range(5):
        before = np.asarray(optimizer.population(state)[0])
        stepped = optimizer.step(state, sphere, lineage=True)[1]
        candidates, state = optimizer.ask(state)
        order = np.random.default_rng(seed).permutation(len(candidates))
        candidates = np.asarray(candidates)[order]
        state, info = optimizer.tell(state, candidates, sphere(candidates), lineage=True)

        after = np.asarray(optimizer.population(state)[0])
        parents, rows = np.asarray(info["parent_indices"]), np.asarray(info["candidate_indices"])
        assert np.abs(after - before[parents]).max() < 1
        sources = np.where(rows[:, None] < 0, before[parents], candidates[rows])
        np.testing.assert_array_equal(after, sources)
        assert rows.min() >= 0 or not rescore
        # Identical rows are interchangeable, so their indices may differ from those of `step`.
        np.testing.assert_array_equal(before[stepped["parent_indices"]], before[parents])
        asked = candidates[np.argsort(order)][stepped["candidate_indices"]]
        np.testing.assert_array_equal(asked[rows >= 0], after[rows >= 0])


def test_lineage_changes_no_search_and_works_on_a_mesh():
    mesh = jax.make_mesh((min(4, jax.device_count()),), ("members",))
    results = []
    for options in ({}, {"mesh": mesh}):
        optimizer, state = create_optimizer("mask", **options)
        (plain, info), (traced, lineage) = (
            optimizer.step(state, sphere, lineage=x) for x in (False, True)
        )
        jax.tree.map(np.testing.assert_array_equal, plain, traced)
        assert lineage.keys() - info.keys() == {"parent_indices", "candidate_indices"}
        results.append(lineage["candidate_indices"])
    np.testing.assert_array_equal(*results)


def test_a_search_without_parents_refuses_lineage():
    optimizer = jaxevo.mirrored(SIZE)
    with pytest.raises(ValueError, match="lineage=True needs a genetic search"):
        optimizer.step(optimizer.init(0, jnp.ones(3)), sphere, lineage=True)
