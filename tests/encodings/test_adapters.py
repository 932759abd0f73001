import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo

RNG = np.random.default_rng(0)
SHAPES = {"tall": (12, 7), "wide": (2, 3, 9), "square": (5, 5), "narrow": (6, 2), "bias": (7,)}
START = {name: RNG.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()}


def compute_loss(params):
    return sum(jnp.sum((leaf - 1) ** 2) for leaf in params.values())


def create_optimizer(**settings):
    mutation, encoding = jaxevo.operators.gaussian_mutation(), jaxevo.low_rank(2, fold_every=4)
    return jaxevo.genetic(16, mutation=mutation, encoding=encoding, **settings)


@functools.cache
def run_search(rescore):
    """The first state, and for each generation the genes, the best and the population."""
    optimizer = create_optimizer(rescore=rescore)

    def run_generation(state, _):
        state, _ = optimizer.step(state, compute_loss)
        (best, fitness), (members, scores) = optimizer.best(state), optimizer.population(state)
        recomputed = compute_loss(best), jax.vmap(compute_loss)(members)
        return state, (state.population.rows, best, (fitness, scores), recomputed)

    state = optimizer.init(0, START)
    run_generations = jax.jit(lambda state: jax.lax.scan(run_generation, state, length=60)[1])
    return state, jax.device_get(run_generations(state))


def compute_change_rank(params):
    return np.linalg.matrix_rank(params["tall"] - START["tall"], tol=1e-4)


def test_members_start_as_low_rank_changes_of_the_model():
    optimizer = create_optimizer()
    state = optimizer.init(0, START)
    assert state.population.rows.shape == (16, 2 * (12 + 9 + 5) + 12 + 7)
    members = optimizer.population(state)[0]
    for name, leaf in START.items():
        np.testing.assert_array_equal(members[name][0], leaf)
    assert compute_change_rank({"tall": members["tall"][1]}) == 2


@pytest.mark.parametrize("rescore", [False, True])
def test_folds_exceed_the_rank_and_scores_match_their_members(rescore):
    _, (_, best, (fitness, scores), recomputed) = run_search(rescore)
    np.testing.assert_allclose(recomputed[0], fitness, rtol=1e-5)
    np.testing.assert_allclose(recomputed[1], scores, rtol=1e-5)
    assert np.all(fitness[1:] <= fitness[:-1] * (1 + 1e-5))
    assert fitness[-1] < 0.8 * compute_loss(START)
    assert compute_change_rank({"tall": best["tall"][-1]}) == 7


def test_tell_recovers_the_adapters_of_decoded_models():
    optimizer, (state, (genes, *_)) = create_optimizer(), run_search(True)

    @jax.jit
    def run_generation(state):
        candidates, state = optimizer.ask(state)
        return optimizer.tell(state, candidates, jax.vmap(compute_loss)(candidates))[0]

    np.testing.assert_allclose(run_generation(state).population.rows, genes[0], atol=1e-4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxevo.low_rank(0), "rank"),
        (lambda: jaxevo.published(encoding="low_rank"), "encoding"),
        (lambda: create_optimizer(lower=-1).init(0, START), "lower and upper"),
        (lambda: create_optimizer(scale=np.ones(7)).init(0, START["tall"]), "scale"),
        (lambda: create_optimizer().init_population(0, jnp.ones((16, 3))), "init"),
    ],
)
def test_unsupported_settings_are_rejected(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
