"""The accelerator's forms of breeding and replacement agree with the CPU's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxevo
from jaxevo.kernels import replacement
from jaxevo.kernels.sparse import edit_and_measure
from jaxevo.operators import replacement as breeding


@pytest.mark.parametrize("is_swap", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_sparse_edits_give_the_distances_of_dense_rows(seed, is_swap):
    rng = np.random.default_rng(seed)
    parents, children = rng.normal(3, 1, (2, 6, 9)).astype(np.float32)
    mate, row_index = np.int32([0, 4, 5, 3, 1, 2]), np.arange(6)
    if is_swap:
        is_swapped = rng.random(parents.shape)[np.minimum(mate, row_index)] < 0.5
        children = np.where(is_swapped, parents[mate], parents)
    children[mate == row_index] = parents[mate == row_index]
    # Many edits repeat a position with another value, and those in row 6 are dropped.
    rows, columns = rng.integers(0, 7, 40, np.int32), rng.integers(0, 9, 40, np.int32)
    values = rng.normal(size=40).astype(np.float32)
    edited, (centroid, squares) = jax.jit(edit_and_measure, static_argnums=4)(
        parents, children, mate, (rows, columns, values), is_swap
    )

    children = children.copy()  # The asynchronous call may still be reading the original.
    for row, column, value in zip(rows, columns, values, strict=True):
        if row < 6:
            children[row, column] = value
    np.testing.assert_array_equal(edited, children)
    expected = np.concatenate([parents, children]).mean(0, dtype=float)
    np.testing.assert_allclose(centroid, expected, rtol=1e-5)
    differences = children - parents, parents - expected, children - expected
    np.testing.assert_allclose(squares, [(each**2).sum(1) for each in differences], rtol=1e-4)


def trace_search(monkeypatch, platform, optimizer, state):
    monkeypatch.setattr(
        lax, "platform_dependent", lambda *args, **branches: branches[platform](*args)
    )

    def run_generation(state, _):
        with jax.disable_jit():  # so that no cached trace hides the other form
            return optimizer.step(state, lambda x: sum(jnp.sum(y**2) for y in jax.tree.leaves(x)))

    return jax.jit(lambda state: lax.scan(run_generation, state, length=10)).trace(state)


def test_wide_search_is_the_same_in_both_forms(monkeypatch):
    monkeypatch.setattr(breeding, "_MIN_SPARSE_ENTRIES", 0)
    monkeypatch.setattr(replacement, "_MIN_SCATTER_ENTRIES", 0)
    optimizer = jaxevo.published(8, rescore=False, lower=-2, upper=2)
    state = optimizer.init(0, jnp.ones(1000))
    dense, sparse = (trace_search(monkeypatch, x, optimizer, state) for x in ("cpu", "default"))
    assert str(sparse.jaxpr).count("scatter[") > str(dense.jaxpr).count("scatter[")
    results = (each.lower().compile()(state) for each in (sparse, dense))
    chex.assert_trees_all_close(*results, rtol=1e-5)


def test_guided_search_is_the_same_in_both_forms(monkeypatch):
    optimizer = jaxevo.adaptive(12, rescore=False)
    state = optimizer.init(0, [jnp.ones(250), jnp.full(50, 1e-4)])  # with a class to probe
    searches = [trace_search(monkeypatch, x, optimizer, state) for x in ("cpu", "default")]
    results = (each.lower().compile()(state) for each in searches)
    chex.assert_trees_all_close(*results, rtol=1e-3, atol=1e-5)
