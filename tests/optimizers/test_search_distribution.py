import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo import operators
from tests.strategies import seed_strategy

ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0].astype(np.float32)


def sum_squares(params):
    return jnp.sum((params["weights"] - 0.5) ** 2)


def test_the_covariance_becomes_the_inverse_hessian_in_the_structure_of_params():
    curvatures = np.array([1, 30, 1000], np.float32)

    def ellipsoid(params):
        return curvatures @ (ROTATION @ jnp.append(params["a"], params["b"][1:])) ** 2

    params = {"a": jnp.array(1.0), "b": jnp.array([7.0, 1, 1]), "count": jnp.int32(3)}
    bounds = [{"a": None, "b": np.array([7, x, x]), "count": None} for x in (-np.inf, np.inf)]
    optimizer = jaxevo.adaptive(lower=bounds[0], upper=bounds[1])
    result = jaxevo.minimize(ellipsoid, params, optimizer, key=0, target=1e-12)
    mean, deviation, _ = distribution = optimizer.get_distribution(result.state)

    assert (mean["b"][0], deviation["b"][0], mean["count"], deviation["count"]) == (7, 0, 3, 0)
    assert ellipsoid(mean) < 1e-9
    covariance = np.asarray(distribution.covariance, float)
    deviations = np.append(deviation["a"], deviation["b"])
    np.testing.assert_allclose(np.diag(covariance), deviations**2, rtol=1e-4)
    covariance = np.delete(np.delete(covariance, 1, 0), 1, 1)
    eigenvalues = np.linalg.eigvals(covariance @ ROTATION.T @ np.diag(curvatures) @ ROTATION).real
    assert eigenvalues.max() < 30 * eigenvalues.min()
    assert distribution.condition_number == pytest.approx(np.linalg.cond(covariance), rel=0.01)

    history = result.history
    assert (history["step_size"][0], history["restarts"].max()) == (1, 0)
    assert history["step_size"][-1] < 1e-4
    assert 1 < history["diagonal_condition"][-1] < distribution.condition_number


def test_restarts_under_noise_only_add_up():
    """Exploration initializes the covariance mutation again, with its own count."""
    mutation = jaxevo.Operator(
        lambda key, rows, count, context: (rows + 1e3, count),
        init=lambda rows: jnp.int32(0),
        update=lambda count, outcome: count + 1,
        get_distribution=lambda rows, count, context: operators.Distribution(
            rows[0], jnp.ones(2), info={"restarts": count}
        ),
    )
    optimizer = jaxevo.genetic(8, mutation=operators.scouting_mutation(mutation))
    result = jaxevo.minimize(
        lambda x, key: x @ x + jax.random.normal(key), jnp.ones(2), optimizer, key=0, generations=40
    )
    assert set(np.diff(result.history["restarts"])) == {0, 1, 2}


def test_restarts_are_counted():
    result = jaxevo.minimize(lambda x: 1 + x @ x, jnp.ones(2), key=0, generations=600)
    restarts, steps = result.history["restarts"], result.history["step_size"]
    assert set(np.diff(restarts)) == {0, 1}
    first = np.argmax(restarts > 0)
    assert steps[first + 1] > 100 * steps[:first].min()


@pytest.mark.parametrize(
    ("optimizer", "shape"),
    [
        (jaxevo.genetic(64, mutation=operators.guided_mutation(), crossing_share=0), (4, 5)),
        (jaxevo.adaptive(64), (256, 256)),
        (jaxevo.mirrored(64), (4, 5)),
    ],
    ids=["guided_mutation", "guided", "mirrored"],
)
def test_the_deviation_is_that_of_the_next_candidates(optimizer, shape):
    state = optimizer.replace(rescore=False).init(0, {"weights": jnp.full(shape, 3.0)})
    step = jax.jit(lambda state: optimizer.step(state, sum_squares))
    for _ in range(4):
        state, _ = step(state)
    mean, deviation, factor = optimizer.get_distribution(state)
    candidates = optimizer.ask(state)[0]["weights"]
    assert (mean["weights"].shape, factor) == (shape, None)
    measured = [candidates.std(0).mean(), 3 * step(state)[1]["step_size"]]
    np.testing.assert_allclose(measured, deviation["weights"].mean(), rtol=0.2)


@pytest.mark.parametrize(
    "mesh", [None, jax.make_mesh((min(4, jax.device_count()),), ("genes",))], ids=["plain", "mesh"]
)
def test_without_an_adaptive_mutation_it_describes_the_population(mesh):
    optimizer = jaxevo.published(8, mesh=mesh)
    state = optimizer.init(0, {"weights": jnp.ones(3), "phase": jnp.ones(2, jnp.complex64)})
    members = jax.device_get(optimizer.population(state)[0])
    mean, deviation, _ = optimizer.get_distribution(state)
    for name, rows in members.items():
        np.testing.assert_allclose(mean[name], rows.mean(0), atol=1e-5)
        np.testing.assert_allclose(deviation[name], rows.real.std(0) + 1j * rows.imag.std(0), 1e-4)


def test_low_rank_has_a_mean_but_no_deviation():
    optimizer = jaxevo.published(8, encoding=jaxevo.low_rank(1))
    state = optimizer.init(0, {"weights": jnp.ones((8, 8))})
    distribution = optimizer.get_distribution(state)
    assert (distribution.mean["weights"].shape, distribution.deviation) == ((8, 8), None)


def test_a_strategy_without_a_distribution_is_refused_by_name():
    optimizer = jaxevo.Optimizer(
        8, seed_strategy.SeedStrategy(), encoding=seed_strategy.SeedEncoding()
    )
    with pytest.raises(ValueError, match="SeedStrategy has no search distribution"):
        jaxevo.minimize(jnp.sum, jnp.ones(3), optimizer, key=0, parameter_tolerance=0.1)
