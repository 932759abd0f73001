import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from tests.loop.common import CENTRE, distance, get_snapshot, run_fixed

ADAPTIVE = jaxevo.adaptive()
TOLERANCES = ["fitness_tolerance", "parameter_tolerance"]


def run_adaptive(objective=distance, **options):
    return run_fixed(objective, optimizer=ADAPTIVE, **{"generations": 2000} | options)


@pytest.mark.parametrize("map", [None, map])
@pytest.mark.parametrize("name", TOLERANCES)
def test_a_tolerance_stops_a_converged_run_and_a_tighter_one_continues_it(name, map, tmp_path):
    loose, tight = (run_adaptive(map=map, **{name: x}) for x in (1e-2, 1e-4))
    assert (loose.stop_reason, tight.stop_reason, tight.success) == (name, name, True)
    # Under map, the surrogate's model of a sphere is exact, and meets both tolerances at once.
    assert loose.generations < tight.generations + (map is not None)
    if name == "fitness_tolerance":
        assert tight.history["fitness_spread"][-1] <= 1e-4
        assert np.ptp(tight.history["best_fitness"][-16:]) <= 1e-4 >= tight.fitness
    else:
        assert np.argmax(tight.history["max_deviation"] <= 1e-4) == tight.generations - 1
        np.testing.assert_allclose(tight.best, CENTRE, atol=1e-3)

    options = {"map": map, "checkpoint_dir": tmp_path}
    run_adaptive(**options, **{name: 1e-2}, generations=loose.generations - 3)
    for _ in range(2):
        assert get_snapshot(run_adaptive(**options, **{name: 1e-2})) == get_snapshot(loose)
    continued = run_adaptive(**options, **{name: 1e-4})
    assert (continued.stop_reason, continued.generations >= tight.generations) == (name, True)


def test_copies_of_the_best_member_are_no_convergence():
    """After a coordinate search, most survivors equal a member that is not a local minimum."""

    def rastrigin(x):
        return jnp.sum(x**2 + 10 * (1 - jnp.cos(2 * jnp.pi * x)))

    for seed in range(8):
        result = jaxevo.minimize(rastrigin, jnp.full(10, 3.3), key=seed, fitness_tolerance=1e-8)
        assert np.abs(jax.grad(rastrigin)(result.best)).max() < 0.5


def test_a_tolerance_below_the_resolution_is_met_and_the_direction_does_not_matter():
    options = {"key": 0, "fitness_tolerance": 0, "generations": 2000}
    result = jaxevo.maximize(lambda x: 5 - distance(x, CENTRE), jnp.ones(3), **options)
    assert (result.stop_reason, result.fitness) == ("fitness_tolerance", pytest.approx(5))


def test_parameter_tolerance_does_not_depend_on_units():
    def run_in_unit(unit):
        start, options = jnp.full(3, unit), {"key": 0, "parameter_tolerance": 1e-3}
        return jaxevo.minimize(lambda x: distance(x / unit, CENTRE), start, **options).generations

    assert run_in_unit(2.0**-20) == pytest.approx(run_in_unit(2.0**20), rel=0.3)


def test_noise_above_the_tolerance_is_no_convergence():
    def noisy(x, centre, key):
        return distance(x, centre) + 0.1 * jax.random.normal(key)

    assert run_adaptive(noisy, fitness_tolerance=1e-3, generations=300).stop_reason == "generations"


def test_failures_are_no_convergence():
    def isolated(x, centre):
        return jnp.where(jnp.all(x == 1), 1.0, jnp.nan)

    options = {"fitness_tolerance": 1.0, "parameter_tolerance": 1e-2, "generations": 30}
    assert run_adaptive(lambda x, centre: x[0] * jnp.nan, **options).stop_reason == "failed"
    assert run_adaptive(isolated, **options).stop_reason != "fitness_tolerance"


@pytest.mark.parametrize("name", TOLERANCES)
def test_a_mirrored_search_converges(name):
    result = run_fixed(optimizer=jaxevo.mirrored(), generations=5000, **{name: 1e-3})
    assert (result.stop_reason, result.fitness < 1e-3) == (name, True)


@pytest.mark.parametrize("value", [-1, np.nan, "0.1"])
@pytest.mark.parametrize("name", TOLERANCES)
def test_an_invalid_tolerance_is_refused(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        run_fixed(**{name: value})
