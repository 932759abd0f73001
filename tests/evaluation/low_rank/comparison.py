"""Compare a low-rank program with its function on materialized arrays."""

import jax
import numpy as np
from jax.extend import core

from jaxevo.core.low_rank import LowRankArray, materialize_array
from jaxevo.evaluation.low_rank import trace_low_rank

MEMBER_COUNT = 11  # the size of no other axis
MEMBER_AXES = LowRankArray(None, 0, 0)


def sample_normal(*shape, dtype=np.float32, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) / 2).astype(dtype)


def sample_members(base, rank=1, split=-1, seed=0, dtype=np.float32):
    """`MEMBER_COUNT` stacked members, around `base` or a random array of that shape."""
    if isinstance(base, tuple):
        base = sample_normal(*base, dtype=dtype, seed=seed)
    left = sample_normal(MEMBER_COUNT, *base.shape[:split], rank, seed=seed + 1)
    right = sample_normal(MEMBER_COUNT, rank, *base.shape[split:], seed=seed + 2)
    return LowRankArray(base, left, right)


def walk_equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from walk_equations(inner)


def get_output_shapes(jaxpr):
    return [var.aval.shape for equation in walk_equations(jaxpr) for var in equation.outvars]


def trace_members(function, arrays, args):
    """The program of one member, and the trace of its map over the stacked `arrays`."""
    programs = []

    def evaluate_member(arrays):
        programs.append(trace_low_rank(function, arrays, args))
        return programs[0](arrays, args)

    traced = jax.jit(map_members(evaluate_member, arrays)).trace(arrays)
    return programs[0], traced


def map_members(function, arrays):
    return jax.vmap(
        function, ([MEMBER_AXES if isinstance(x, LowRankArray) else None for x in arrays],)
    )


def assert_matches_dense(function, arrays, args=(), fallbacks=(), tolerance=1e-4):
    """Check the results, and that only the arrays at the indices `fallbacks` are materialized."""
    program, traced = trace_members(function, arrays, args)
    assert program.materialized == tuple(index in fallbacks for index in range(len(arrays)))
    shapes = [sorted(n for n in shape if n != 1) for shape in get_output_shapes(traced.jaxpr)]
    for index, array in enumerate(arrays):
        if isinstance(array, LowRankArray) and not fallbacks:
            assert sorted([MEMBER_COUNT, *array.base.shape]) not in shapes, index

    def evaluate_dense(arrays):
        with jax.numpy_dtype_promotion("standard"):
            arrays = [materialize_array(x) for x in arrays]
        return function(arrays, args)

    def assert_close(actual, expected):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        np.testing.assert_allclose(
            actual, expected, atol=tolerance * np.nanmax(abs(expected)), rtol=0
        )

    expected = jax.jit(map_members(evaluate_dense, arrays))(arrays)
    jax.tree.map(assert_close, traced.lower().compile()(arrays), expected)
    return traced.jaxpr
