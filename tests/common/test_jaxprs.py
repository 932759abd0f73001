import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxevo.common.jaxprs import trace_program
from jaxevo.loop.scalars import convert_scalars
from tests.loop.common import CENTRE, distance, record_compilations, run_fixed

X = jnp.array([-1.0, 2.0])
run_program = jax.jit(lambda program: program(X))

CLOSURE_FACTORIES = {
    "number": lambda c: lambda x: x * (1 + c * 2.0**-22),
    "sign of zero": lambda c: lambda x: 1 / (x * (-0.0 if c else 0.0)),
    "array": lambda c: lambda x: x + np.float32([c, 1]),
    "array in a jit": lambda c: jax.jit((c * X).__add__),
    "host array in a jit": lambda c: jax.jit(lambda x: x + np.float32([c, 1])),
    "loop body": lambda c: lambda x: jax.lax.fori_loop(0, 2, lambda _, y: y + c, x),
    "branch": lambda c: lambda x: jax.lax.cond(x[0] < 0, lambda: x + c, lambda: x),
    "setting": lambda c: lambda x: x ** (2 + c),
    "operand order": lambda c: lambda x: (x - jnp.sin(x)) if c else (jnp.sin(x) - x),
    "custom derivative": lambda c: lambda x: jax.nn.relu(x + c),
}


@pytest.mark.parametrize("create_closure", CLOSURE_FACTORIES.values(), ids=CLOSURE_FACTORIES)
def test_a_changed_closure_is_never_stale(create_closure):
    results = [run_program(trace_program(create_closure(c), X)) for c in (0, 1)]
    assert not np.array_equal(*results)
    np.testing.assert_array_equal(results[1], create_closure(1)(X))


@pytest.mark.parametrize(
    "name", ["number", "array", "array in a jit", "loop body", "branch", "custom derivative"]
)
def test_equal_closures_share_their_code(name):
    assert (
        trace_program(CLOSURE_FACTORIES[name](1), X).code
        is trace_program(CLOSURE_FACTORIES[name](1), X).code
    )


def test_a_nested_host_callback_is_detected_but_printing_is_not():
    assert trace_program(jax.jit(lambda x: jax.pure_callback(np.sin, x, x)), X).calls_host
    assert not trace_program(lambda x: jax.debug.print("{}", x), X).calls_host


def test_new_python_scalars_compile_nothing_and_closed_over_data_is_released():
    def run_search(weight, shift):
        data = [jnp.asarray(CENTRE + offset) for offset in (0, 1)]
        helper = jax.jit(lambda x: distance(x, data[1]))

        def objective(x, weight, repeats, shift):
            return (
                sum(weight * distance(x, data[0]) for _ in range(repeats)) + 0 * helper(x) + shift
            )

        result = run_fixed(objective, args=(weight, 2, shift), generations=3)
        expected = 2 * weight * distance(np.asarray(result.best), CENTRE) + shift
        assert result.fitness == pytest.approx(expected)
        return [weakref.ref(array) for array in data]

    references = run_search(0.5, 3)
    with record_compilations() as compiled:
        references += run_search(0.25, 4)
    assert not compiled
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


@pytest.mark.parametrize(
    ("function", "args", "is_jitted", "expected"),
    [
        (lambda size, rate: jnp.ones(size) * rate, (3, 0.1), False, [False, True]),
        (lambda limit, rate: rate if limit > 0 else 0, (0.5, 0.1), False, [False, True]),
        (
            lambda *sizes: jnp.ones(sizes[:-1]) * sizes[-1],
            (1,) * 6 + (0.1,),
            False,
            [False] * 6 + [True],
        ),
        (lambda *values: sum(values), (1.7e9 + 0.5, 6.6e-34, 2**40, True), False, [False] * 4),
        (lambda size, rate: jnp.ones(size, rate.dtype), (3, 1e9), True, [False, True]),
    ],
)
def test_scalars_stay_static_only_where_necessary(function, args, is_jitted, expected):
    converted = convert_scalars(args, lambda args: trace_program(function, *args), is_jitted)
    assert [isinstance(value, jax.Array) for value in converted] == expected


@pytest.mark.parametrize("options", [{}, {"map": map}])
def test_debug_nans_accepts_a_finite_objective(options):
    with jax.debug_nans(True):
        assert run_fixed(generations=3, validate=np.sum, every=2, **options).success
