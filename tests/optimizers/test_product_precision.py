"""A GPU keeps three digits in a matrix product, unless the product asks for more."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend import core

import jaxevo

SEARCHES = {
    "covariance": (jaxevo.adaptive, (5,)),
    "surrogate": (lambda: jaxevo.adaptive(surrogate=True), (5,)),
    "guided": (jaxevo.adaptive, (3000,)),
    "pareto": (lambda: jaxevo.pareto(("min", "min")), (2,)),
    "niching": (jaxevo.niching, (5,)),
    "constrained": (jaxevo.adaptive, (5,)),
    "published": (lambda: jaxevo.published(8), (5,)),
    "nearest": (lambda: jaxevo.published(8, distance="nearest"), (5,)),
}


def find_products(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive is lax.dot_general_p:
            yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from find_products(inner)


@pytest.mark.parametrize("name", SEARCHES)
def test_every_product_of_a_search_has_the_highest_precision(name):
    create_optimizer, shape = SEARCHES[name]
    optimizer = create_optimizer()
    objective = jnp.square if name == "pareto" else jnp.sum
    options = {"constraints": jnp.negative if name == "constrained" else None}
    state = jax.eval_shape(lambda: optimizer.init(0, jnp.ones(shape), **options))
    with jax.default_matmul_precision(None):
        jaxpr = jax.make_jaxpr(lambda state: optimizer.step(state, objective, **options))(state)
    imprecise = [
        str(equation.source_info.traceback)
        for equation in find_products(jaxpr)
        if jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating)
        and equation.params["precision"] != (lax.Precision.HIGHEST,) * 2
    ]
    assert imprecise == []
