"""Every accepted form of a constraint gives values that are <= 0 exactly where it holds."""

import pickle

import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint

from jaxevo.evaluation.constraints import parse_constraints

POINT = np.array([1.0, 2.0, 3.0])
MATRIX = np.array([[1, 1, 0], [0, 0, 2]])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (lambda x: x[0] - 3, [-2]),
        (lambda x: {"a": x[:2], "b": (x[2], -1)}, [1, 2, 3, -1]),
        (LinearConstraint(MATRIX, [4, -np.inf], [5, 7]), [1, -2, -1]),
        (LinearConstraint(sparse.csr_array(MATRIX), ub=4), [-1, 2]),
        (NonlinearConstraint(lambda x: x @ x, 20, np.inf), [6]),
        (NonlinearConstraint(lambda x: x[1], 100, 100), [97.99, -98.01]),
        (Bounds([0, 3, -np.inf], np.inf), [-1, 1]),
        ({"type": "ineq", "fun": lambda x, low: x[0] - low, "args": (4,)}, [3]),
        ({"type": "eq", "fun": lambda x: x[0] - 1}, [-1e-4, -1e-4]),
        ([lambda x: x[2], Bounds(ub=2)], [3, -1, 0, 1]),
    ],
)
def test_values_are_the_excess_over_each_finite_bound(given, expected):
    constraints = parse_constraints(given)
    values = constraints(POINT)
    assert values.dtype == np.float64
    np.testing.assert_allclose(values, expected)
    np.testing.assert_allclose(jax.jit(constraints)(POINT), expected, 1e-6)


def test_a_linear_constraint_reads_all_leaves_in_order_and_can_be_pickled():
    constraints = pickle.loads(pickle.dumps(parse_constraints(LinearConstraint(MATRIX, ub=0))))
    np.testing.assert_array_equal(constraints({"b": 3, "a": POINT[:2]}), [3, 6])


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (lambda x: x.sum() <= 5, TypeError, "real numbers that are <= 0"),
        (lambda x: None, TypeError, "returned None"),
        ("x < 1", TypeError, "must be a function"),
        ({"type": "less", "fun": sum}, ValueError, "'eq' or 'ineq'"),
        (NonlinearConstraint(sum, 2, 1), ValueError, "No value satisfies"),
        (NonlinearConstraint(sum, np.nan, 1), ValueError, "No value satisfies"),
        (NonlinearConstraint(abs, [0, 0], 1), ValueError, "2 bounds in lb and ub, but 3 values"),
        (LinearConstraint(np.ones(4), 0, 1), ValueError, "4 columns in A, but params has 3"),
        (Bounds(0, 1, keep_feasible=True), ValueError, "keep_feasible"),
    ],
)
def test_invalid_constraints_are_rejected(given, error, message):
    with pytest.raises(error, match=message):
        parse_constraints(given)(POINT)
