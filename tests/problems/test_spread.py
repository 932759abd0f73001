import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.problems import from_hyperedges, read_hypergraph
from jaxevo.problems.spread import (
    _spread_by_rounds,
    add_seeds,
    degree_seeds,
    greedy_seeds,
    spread,
    threshold_model,
)
from tests.problems.influence_reference import Reference, generate_hyperedges

SHARED = Path(__file__).parents[2] / "../shared/data/hypergraphs"


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
@pytest.mark.parametrize(
    ("name", "degree", "greedy"),
    [
        ("restaurant", [42, 54, 73], [32, 112, 132]),
        ("algebra", [24, 82, 417], [37, 80, 155]),
        ("music", [10, 22, 32], [47, 57, 67]),
    ],
)
def test_baselines_give_the_reference_figures(name, degree, greedy):
    model = threshold_model(read_hypergraph(SHARED / f"{name}.json"))
    assert [degree_seeds(model, k).spread for k in (10, 20, 30)] == degree
    assert [greedy_seeds(model, k).spread for k in (10, 20, 30)] == greedy


def add_seeds_by_rounds(model, needs, seeds):
    return _spread_by_rounds(model.hypergraph, needs, seeds)


@pytest.mark.parametrize("add", [add_seeds, add_seeds_by_rounds])
@pytest.mark.parametrize("fractions", [(0.5, 0.5), (0.25, 0.75), (1, 0.25)])
def test_every_cascade_agrees_with_the_reference(add, fractions):
    hyperedges = generate_hyperedges()
    model = threshold_model(from_hyperedges(hyperedges), *fractions)
    reference, rng = Reference(hyperedges, *fractions), np.random.default_rng(0)
    ids, add = np.array(reference.ids), jax.jit(add)
    needs, picked = jnp.tile(model.thresholds[:, None], (1, 3)), []
    for _ in range(40):
        inactive = np.asarray(needs)[: len(ids)] > 0
        picked.append((rng.random(inactive.shape) * inactive).argmax(0).astype(np.int32))
        needs = add(model, needs, picked[-1])
        for seeds, column in zip(ids[picked].T, np.asarray(needs).T, strict=True):
            active, edge_need, _ = reference.propagate(np.isin(ids, seeds))
            np.testing.assert_array_equal(column <= 0, np.r_[active, edge_need <= 0])
            assert spread(model, seeds.tolist()) == active.sum()


def test_thresholds_are_exact_where_floats_are_not():
    graph = from_hyperedges([range(100), *[[0]] * 99])
    model = threshold_model(graph, edge_fraction=0.29, node_fraction=0.07)
    assert model.thresholds[np.array([0, 1, 100, 101])].tolist() == [7, 1, 29, 1]


def test_baselines_use_the_ids_and_break_ties_towards_the_lowest():
    model = threshold_model(from_hyperedges([["d", "c"], ["c", "b"], ["z", "a"]]))
    assert degree_seeds(model, 2) == (["c", "a"], 5)
    assert greedy_seeds(model, 3) == (["b", "a", "c"], 5)


def test_a_cascade_propagates_along_a_long_path():
    model = threshold_model(from_hyperedges(itertools.pairwise(range(3000))))
    assert spread(model, [0, 0]) == 3000
    assert spread(model, []) == 0
    assert (add_seeds(model, model.thresholds[:, None], jnp.int32([0])) <= 0).all()


def test_bad_arguments_are_named():
    graph = from_hyperedges([[1, 2, 3]])
    model = threshold_model(graph)
    for name, value in itertools.product(("edge_fraction", "node_fraction"), (0, 1.5, np.nan, "1")):
        with pytest.raises(ValueError, match=name):
            threshold_model(graph, **{name: value})
    for baseline, k in itertools.product((degree_seeds, greedy_seeds), (0, 4, 1.0, True)):
        with pytest.raises(ValueError, match="k must be an integer from 1 to the node count, 3"):
            baseline(model, k)
    with pytest.raises(ValueError, match="seeds contains '1'"):
        spread(model, ["1"])
