"""A small task for models of any library."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from jaxevo.core.parameter_layout import infer_layout

X = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)


def compute_error(outputs):
    return jnp.mean((outputs[:, 0] - X[:, 0] - 1) ** 2)


def get_searched_names(model, mask=None):
    return [leaf.name for leaf in infer_layout(model, mask).searched]


def evolve_model(model, objective):
    """The best model after a search. Asserts that it has the same structure and a lower loss."""
    optimizer = jaxevo.published(8, rescore=False)

    arrays, constants = eqx.partition(model, eqx.is_array)

    @jax.jit
    def run_search(arrays):
        model = eqx.combine(arrays, constants)
        state = optimizer.init(0, model)
        state, _ = jax.lax.scan(
            lambda state, _: optimizer.step(state, objective), state, length=150
        )
        best, fitness = optimizer.best(state)
        candidates, _ = optimizer.ask(state)
        scores = jax.vmap(objective, [optimizer.in_axes(state)])(candidates)
        chex.assert_shape(scores, (8,))
        best_arrays, best_constants = eqx.partition(best, eqx.is_array)
        assert eqx.tree_equal(best_constants, constants)
        return best_arrays, fitness, objective(best), objective(model)

    best, fitness, after, before = run_search(arrays)
    best = eqx.combine(best, constants)
    assert jax.tree.structure(best) == jax.tree.structure(model)
    chex.assert_trees_all_equal_shapes_and_dtypes(
        *(eqx.filter(x, eqx.is_array) for x in (best, model))
    )
    np.testing.assert_allclose(fitness, after, rtol=1e-2)
    assert after < before / 2
    return best
