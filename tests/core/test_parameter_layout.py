import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.core.parameter_layout import infer_layout

PARAMS = {
    "batch_stats": {"mean": np.zeros(2, np.float32)},
    "body": [np.ones((2, 3), np.float32), np.full(3, 2, jnp.bfloat16)],
    "empty": np.zeros((0, 4), np.float32),
    "head": np.float16(3),
    "name": "net",
    "nothing": None,
    "steps": np.arange(5, dtype=np.int32),
}


def create_mask(**chosen):
    return dict.fromkeys(PARAMS, False) | {"nothing": None} | chosen


@pytest.mark.parametrize(
    ("mask", "names"),
    [
        (None, ["body/0", "body/1", "head"]),
        (True, ["body/0", "body/1", "head"]),
        (create_mask(body=True), ["body/0", "body/1"]),
        (create_mask(body=[False, True], steps=True), ["body/1"]),
        (lambda name: not name.startswith("body"), ["head"]),
        (create_mask(batch_stats={"mean": True}), ["batch_stats/mean"]),
    ],
)
def test_the_mask_selects_among_floating_leaves(mask, names):
    assert [leaf.name for leaf in infer_layout(PARAMS, mask).searched] == names


def test_model_round_trips_through_its_genes():
    layout = infer_layout(PARAMS)
    searched, frozen = layout.partition_params(PARAMS)
    genes = jax.jit(layout.flatten_arrays)(searched)
    np.testing.assert_array_equal(genes, [1] * 6 + [2] * 3 + [3])
    decoded = layout.combine_params(layout.unflatten_genes(np.asarray(genes)), frozen)
    assert decoded.pop("name") == "net"
    expected = {name: leaf for name, leaf in PARAMS.items() if name != "name"}
    chex.assert_trees_all_equal(decoded, expected)
    chex.assert_trees_all_equal_shapes_and_dtypes(decoded, expected)


def test_frozen_arrays_are_stored_once():
    params = {"frozen": np.zeros(100_000, np.float32), "head": np.ones(3, np.float32)}
    optimizer = jaxevo.published(64, mask=lambda name: name == "head")
    state = jax.eval_shape(optimizer.init, 0, params)
    assert 100_000 < sum(leaf.size for leaf in jax.tree.leaves(state)) < 101_000
    candidates, _ = jax.eval_shape(optimizer.ask, state)
    assert (candidates["frozen"].shape, candidates["head"].shape) == ((100_000,), (128, 3))
    assert optimizer.in_axes(state) == {"frozen": None, "head": 0}


@pytest.mark.parametrize(
    "start",
    [
        [4.0, -1.0, 0.0],
        (4, -1, 0),
        [4, np.float64(-1), 0.0],
        list(np.array([4.0, -1, 0])),
        np.array([4, -1, 0]),
        jnp.array([4, -1, 0], jnp.int8),
    ],
)
def test_plain_start_is_one_float_vector(start):
    optimizer = jaxevo.published(8)
    expected = optimizer.init(0, np.float32([4, -1, 0]))
    chex.assert_trees_all_equal(optimizer.init(0, start), expected, strict=True)


def test_python_float_in_a_population_is_searched_only_with_like():
    optimizer, population = jaxevo.published(8), {"rate": 0.5, "x": np.ones((8, 2), np.float32)}
    assert optimizer.population(optimizer.init_population(0, population))[0]["rate"] == 0.5
    state = optimizer.init_population(0, population, like={"rate": 0.0, "x": np.ones(2)})
    np.testing.assert_array_equal(state.population.rows, np.tile([0.5, 1, 1], (8, 1)))


def test_nested_lists_are_a_population_and_candidates():
    optimizer, rows = jaxevo.published(8, rescore=False), [[index, 1, 2] for index in range(8)]
    state, _ = optimizer.tell(optimizer.init_population(0, rows), rows, range(8))
    np.testing.assert_array_equal(optimizer.population(state)[0], rows)


@pytest.mark.parametrize(
    ("params", "names"),
    [
        (3, [""]),
        ({"gain": 0.5, "depth": 3, "flag": True, "w": np.ones(2)}, ["gain", "w"]),
        ({"x": 0, "y": [1, 2.5]}, ["x", "y/0", "y/1"]),
        ([[1.0], [2.0, 3j]], ["0/0", "1/0", "1/1"]),
        ({"layer": jax.tree_util.Partial(max, np.ones(2), 0.5), "t": 1.0}, ["layer/0/0", "t"]),
        ({"params": {"cache": {"w": 1.0}}, "cache": {"k": 1.0}}, ["params/cache/w"]),
        ({"cache": {"size": 1.0}}, ["cache/size"]),
    ],
)
def test_which_python_numbers_are_searched(params, names):
    assert [leaf.name for leaf in infer_layout(params).searched] == names


@pytest.mark.parametrize(
    "start", [1e9 + 0.1, [1e9 + 0.1], np.array([1e9 + 0.1]), {"t": 1e9 + 0.1}, [2**40 + 1]]
)
def test_start_is_not_rounded_in_64_bit_mode(float64, start):
    optimizer = jaxevo.published(4)
    (best,) = jax.tree.leaves(optimizer.best(optimizer.init(0, start))[0])
    assert best.item() == np.asarray(jax.tree.leaves(start)).item()


def test_complex_leaves_have_two_genes_for_each_element():
    params = {"matrix": np.complex64([[1 + 2j, 3 + 4j]]), "real": 5.0, "scalar": 6 + 7j}
    lower = {"matrix": np.array([0, 3 + 4j]), "real": None, "scalar": 6}
    optimizer = jaxevo.published(8, lower=lower)
    state = optimizer.init(0, params)
    np.testing.assert_array_equal(state.population.rows[0], np.arange(1, 8))
    assert np.all(np.asarray(state.population.rows) >= [0, 0, 3, 4, -np.inf, 6, 6])
    members = optimizer.population(state)[0]
    assert members["matrix"].dtype == members["scalar"].dtype == np.complex64
    assert {name: np.asarray(leaf)[0].tolist() for name, leaf in members.items()} == {
        **params,
        "matrix": params["matrix"].tolist(),
    }
    np.testing.assert_array_equal(
        state.spec.layout.flatten_arrays(state.spec.layout.partition_params(members)[0], (8,)),
        state.population.rows,
    )


@pytest.mark.parametrize(
    ("params", "mask", "error", "message"),
    [
        ({}, None, ValueError, "nothing to search"),
        ({"steps": np.arange(3)}, None, ValueError, "nothing to search.*jaxevo.integer"),
        (jax.tree_util.Partial(max, 1.0), None, ValueError, "wrap it in jnp.array"),
        (PARAMS, False, ValueError, "nothing to search under this mask"),
        (PARAMS, {"body": True}, ValueError, "mask does not match"),
        (PARAMS, "body", TypeError, "mask must give one boolean"),
        (np.ones(2), np.array([True, False]), TypeError, "mask must give one boolean"),
    ],
)
def test_unsearchable_params_and_invalid_masks_are_rejected(params, mask, error, message):
    with pytest.raises(error, match=message):
        infer_layout(params, mask)


def test_too_many_genes_are_rejected():
    with pytest.raises(ValueError, match="the limit"):
        jaxevo.published(8).init(0, jax.ShapeDtypeStruct((2**31,), np.float32))
