"""Typed leaves check their arguments, and convert between values, genes and host objects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo import binary, choice, integer, permutation, real
from jaxevo.core.parameter_layout import infer_layout


@pytest.mark.parametrize(
    ("create", "error", "message"),
    [
        (lambda: choice([]), ValueError, "from 1 to"),
        (lambda: choice("abc"), TypeError, "list, a tuple or a range"),
        (lambda: choice({"a", "b"}), TypeError, "list, a tuple or a range"),
        (lambda: choice(["a", "a"]), ValueError, "distinct"),
        (lambda: choice([1, 1.0]), ValueError, "distinct"),
        (lambda: choice([1.0, 1 + 1e-12]), ValueError, "distinct"),
        (lambda: choice([0.5, np.nan]), ValueError, "not NaN"),
        (lambda: choice([1, 2**40]), ValueError, "range of int32"),
        (lambda: choice(range(10**12)), ValueError, "limit"),
        (lambda: choice([binary(), 1]), TypeError, "cannot hold typed leaves"),
        (lambda: choice(["a", "b"], initial="c"), ValueError, "initial must be an option"),
        (lambda: choice([1, 2], initial="c"), ValueError, "initial must be an option"),
        (lambda: integer(3, 2), ValueError, "lower must not be above upper"),
        (lambda: integer(0.5, 2), ValueError, "lower must be an integer"),
        (lambda: integer(0, 2**24 + 1), ValueError, r"2\*\*24"),
        (lambda: integer(0, 10**30), ValueError, r"2\*\*24"),
        (lambda: integer(0, "5"), TypeError, "upper must be a number"),
        (lambda: integer([0, 0], 5, 3), ValueError, "must broadcast"),
        (lambda: integer(0, 5, initial=6), ValueError, "initial must be a value"),
        (lambda: integer(0, 2**24, initial=2**24 + 1), ValueError, "initial must be a value"),
        (lambda: integer(0, 5, 2, initial=[1, 2, 3]), ValueError, "must have shape"),
        (lambda: real(0, 1, log=True), ValueError, "positive lower"),
        (lambda: real(0, np.inf), ValueError, "upper must be finite"),
        (lambda: real(0, 1e39), ValueError, "range of float32"),
        (lambda: real(2, 1), ValueError, "lower must not be above upper"),
        (lambda: binary(0), ValueError, "shape"),
        (lambda: binary((2**16, 2**16)), ValueError, "limit"),
        (lambda: binary(2, initial=[0, 2]), ValueError, "initial must be a value"),
        (lambda: permutation(0), ValueError, "n must be"),
        (lambda: permutation(2.5), TypeError, "n must be"),
        (lambda: permutation(3, initial=[0, 1, 1]), ValueError, "initial must be a value"),
        (lambda: jax.eval_shape(lambda x: real(0, x), 1.0), TypeError, "cannot be traced"),
    ],
)
def test_bad_space_is_refused(create, error, message):
    with pytest.raises(error, match=message):
        create()


@pytest.mark.parametrize(
    ("leaf", "traced", "host"),
    [
        (binary(), np.False_, False),
        (integer(-3, 8), np.int32(2), 2),
        (real(1, 100, log=True), np.float32(10), 10.0),
        (choice([0.3, 0.1, 2], initial=0.1), np.float32(0.1), 0.1),
        (choice([0.3, 2], initial=2), np.float32(2), 2),
        (choice([64, 2**30 + 1], initial=2**30 + 1), np.int32(2**30 + 1), 2**30 + 1),
        (choice([True, False]), np.True_, True),
        (choice([3, None], initial=None), np.int32(1), None),
        (choice([1, True], initial=True), np.int32(1), True),
        (choice([(64,), (64, 64)], initial=(64, 64)), np.int32(1), (64, 64)),
        (choice([{"a": 1}, {"a": 2}], initial={"a": 2}), np.int32(1), {"a": 2}),
        (choice([min, max], initial=max), np.int32(1), max),
    ],
)
def test_value_survives_conversion_to_genes_and_to_the_host(leaf, traced, host):
    layout = infer_layout({"x": leaf})
    genes = layout.flatten_arrays(layout.partition_params({"x": leaf})[0])
    (value,) = jax.device_get(layout.unflatten_genes(genes))
    assert (value.dtype, value) == (traced.dtype, traced)
    converted = layout.combine_host_params([value], [])
    assert (type(converted["x"]), converted["x"]) == (type(host), host)
    for params in (converted, {"x": jnp.asarray(value)}):
        np.testing.assert_allclose(layout.restore_typed_leaves(params)["x"].initial, value)


def test_array_of_choices_holds_the_options_on_the_host():
    leaf = choice(["a", (1, 2), (3, 4)], 2, initial=[(3, 4), (1, 2)])
    assert leaf.initial.tolist() == [2, 1]
    options = leaf.domain.convert_to_host(leaf.initial)
    assert options.tolist() == [(3, 4), (1, 2)]
    assert leaf.domain.create_leaf(options, "x") == leaf


def test_shape_follows_the_bounds():
    assert integer([0, 1], [[5], [6], [7]]).initial.shape == (3, 2)


def test_equal_spaces_share_a_layout_and_a_description_without_addresses():
    assert infer_layout(integer(0, 5, initial=1)) == infer_layout(integer(0, 5, initial=2))
    assert infer_layout(integer(0, 5)) != infer_layout(integer(0, 6))
    assert "0x" not in repr(choice([object(), lambda: 0]))
    assert repr(choice(range(1000))) != repr(choice([*range(999), 1000]))
