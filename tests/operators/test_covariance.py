import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.operators import covariance_mutation, restarts

pytestmark = pytest.mark.usefixtures("optimized")

GENES = 4
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(GENES, GENES)))[0].astype(np.float32)
ZEROS, ONES = np.zeros(GENES, np.float32), np.ones(GENES, np.float32)
MUTATION = covariance_mutation()


def sphere(x):
    return jnp.sum((x - 3) ** 2)


def ellipsoid(x):
    return jnp.sum(np.geomspace(1, 1e6, GENES, dtype=np.float32) * (ROTATION @ (x - 3)) ** 2)


def rastrigin(x):
    return jnp.sum((x - 3) ** 2 + 20 * jnp.sin(np.pi * (x - 3)) ** 2)


def two_basins(x):
    return jnp.minimum(1 + jnp.sum((x + 3) ** 2), 2 * sphere(x))


def step_function(x):
    return jnp.sum(jnp.round(x / 5 - 7) ** 2)


def feasible_box(x):
    return jnp.where(jnp.abs(x - 2.9).max() < 0.2, sphere(x), jnp.nan)


def linear(x):
    return jnp.sum(x)


def constant(x):
    return jnp.zeros_like(x[0])


def always_nan(x):
    return x[0] * jnp.nan


def curved_valley(x):
    return 1e4 * jnp.sum((x[1:] - x[0] ** 2 / 3) ** 2) + (x[0] - 3) ** 2


OBJECTIVES = [
    sphere,
    ellipsoid,
    rastrigin,
    two_basins,
    step_function,
    feasible_box,
    linear,
    constant,
    always_nan,
]
OBJECTIVES += [curved_valley]


def create_optimizer(size, **settings):
    return jaxevo.genetic(size, mutation=MUTATION, crossing_share=0.0, **settings)


@jax.jit
def _run_search(objective_index, start, lower, upper, scale, factor, noise, units, generations):
    """One program for nearly all the tests: eight seeds, with rescoring, under vmap."""
    optimizer = create_optimizer(12, lower=lower, upper=upper, scale=scale)

    def objective(x, key):
        member_key = jax.random.fold_in(key, jax.lax.bitcast_convert_type(x.sum(), jnp.uint32))
        draws = jnp.stack([jax.random.normal(each) for each in (key, member_key)])
        score = factor * jax.lax.switch(objective_index, OBJECTIVES, x / units)
        return score * (1 + noise[2] * draws[1]) + noise[:2] @ draws

    def run_generation(_, carry):
        state, phases = carry
        state, _ = optimizer.step(state, objective)
        return state, phases.at[state.strategy.internal.operators.mutation.phase].add(1)

    def run(seed):
        first = optimizer.init(seed, start), jnp.zeros(5, int)
        return jax.lax.fori_loop(0, generations, run_generation, first)

    return jax.vmap(run)(jnp.arange(8))


@jax.jit
def compute_default_scale(start, lower, upper):
    return create_optimizer(12, lower=lower, upper=upper).init(0, start).constants.space.scale


def run_search(
    objective,
    start=ZEROS,
    lower=-np.inf,
    upper=np.inf,
    scale=1,
    factor=1,
    noise=(0, 0, 0),
    units=1,
    steps=600,
):
    """Return the final states, and the generations that each seed spent in each phase.

    `noise` is the deviation of shared, independent and relative noise. A `scale` of None is the
    default scale.
    """
    start, lower, upper, units = (ONES * np.float32(each) for each in (start, lower, upper, units))
    scale = (
        compute_default_scale(start, lower, upper) if scale is None else ONES * np.float32(scale)
    )
    settings = start, lower, upper, scale, np.float32(factor), np.float32(noise), units
    state, phases = _run_search(OBJECTIVES.index(objective), *settings, steps)
    mutation_state = state.strategy.internal.operators.mutation
    for array in (state.population.rows, mutation_state.proposed, *mutation_state.distribution):
        assert np.isfinite(array).all()
    return state, phases


def compute_error(state, solution=3):
    return np.abs(state.best.row - np.float32(solution) * ONES[None]).max()


def test_it_learns_a_rotated_valley():
    assert compute_error(run_search(ellipsoid, steps=250)[0]) < 1e-3


@pytest.mark.parametrize(("start", "scale"), [(0, 1e-17), (1e-8, 1e-8), (1e4, 1e-2), (1e9, 1e9)])
def test_it_converges_from_an_extreme_start_and_scale(start, scale):
    assert compute_error(run_search(sphere, start, scale=scale)[0]) < 1e-4


@pytest.mark.parametrize(
    ("start", "units", "lower", "upper"),
    [
        ([2e12, 5, 1e-3, 4e-15], [1e12, 1, 1e-3, 1e-15], -np.inf, np.inf),
        (1e-30, 1e-30, -np.inf, np.inf),
        (1e25, 1e25, -np.inf, np.inf),
        (1e-30, 1, -np.inf, np.inf),
        ([1, 1e-9, 1e-20, 2], 1, -np.inf, np.inf),
        ([1e7, 0, 1, 1], 1, -np.inf, np.inf),
        (1, 1, -1e15, 1e15),
        (0, 1e10, -1e15, 1e15),
        (1e-9, 1e-9, 0, 1),
        (-5, 1, 1e-12, np.inf),
    ],
)
def test_the_default_scale_converges_at_any_magnitude(start, units, lower, upper):
    state, _ = run_search(sphere, start, lower, upper, scale=None, units=units)
    assert np.all(state.best.fitness < 1e-6)


@pytest.mark.parametrize(
    ("start", "units", "lower", "upper"),
    [
        (0.5, 1e-5, 0, 1),
        (0.5, 1e-9, 0, 1),
        (0, 1e-6, 0, 1),
        (0.5, [1e-6, 0.1, 1e-4, 0.2], 0, 1),
        (-0.5, -1e-5, -1, 0),
        (1, 1e-7, 0, np.inf),
    ],
)
def test_it_reaches_an_optimum_just_inside_a_bound(start, units, lower, upper):
    state, _ = run_search(sphere, start, lower, upper, scale=None, units=units)
    assert np.all(state.best.fitness < 1e-6)


@pytest.mark.parametrize("noise", [(0.1, 0, 0), (0, 0.1, 0)])
def test_it_reaches_a_noisy_optimum_just_inside_a_bound(noise):
    state, _ = run_search(sphere, 0.5, 0, 1, scale=None, noise=noise, units=1e-5, steps=1500)
    assert np.all(jax.vmap(sphere)(state.best.row / 1e-5) < 1)  # It is 36 on the bounds.


def test_a_near_optimal_start_improves_within_a_few_generations():
    state, _ = run_search(sphere, 3.001, scale=None, steps=12)
    assert np.all(state.best.fitness < 0.9 * sphere(3.001 * ONES))


def test_it_follows_a_curved_valley():
    assert compute_error(run_search(curved_valley, -ONES)[0]) < 1e-2


def test_rounding_error_does_not_accumulate_generations():
    state, phases = run_search(ellipsoid, noise=(0, 0, 5e-7), steps=300)
    assert compute_error(state) < 1e-3
    assert (
        phases[:, restarts.COORDINATE_SEARCH].min() > 0
    )  # It follows only an improvement without noise.


def test_it_reaches_an_optimum_with_many_active_bounds():
    slopes, expected = np.resize([8, 0, -8, 0], 40), np.resize([-1, 0.3, 1, -0.6], 40)
    slopes, expected = np.float32(slopes), np.float32(expected)
    optimizer = create_optimizer(26, lower=-1, upper=1, rescore=False)

    def run_generation(_, state):
        return optimizer.step(state, lambda x: (x - expected) @ (x - expected + slopes))[0]

    def run(seed):
        return jax.lax.fori_loop(
            0, 600, run_generation, optimizer.init(seed, jnp.zeros(40))
        ).best.row

    assert np.abs(jax.jit(jax.vmap(run))(jnp.arange(3)) - expected[None]).max() < 2e-3


def test_coordinate_search_solves_a_separable_problem():
    state, phases = run_search(rastrigin, -3 * ONES, scale=2, steps=400)
    assert np.sum(state.best.fitness < 0.5) >= 6  # the next basin has 0.99
    assert phases[:, restarts.COORDINATE_SEARCH].min() > 0


def test_restarts_find_another_basin_and_keep_the_best():
    state, phases = run_search(two_basins, -3 * ONES, -5, 5, scale=0.5, steps=1500)
    assert compute_error(state) < 1e-4
    assert phases[:, [restarts.LARGE_POPULATION_RESTART, restarts.RANDOM_RESTART]].min() > 0


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_the_scale_of_the_objective_changes_nothing(factor):
    plain, scaled = (run_search(rastrigin, factor=each)[0] for each in (1, factor))
    np.testing.assert_array_equal(plain.population.rows, scaled.population.rows)


def test_bounds_may_be_one_sided_or_of_zero_width_or_far_narrower_than_the_scale():
    lower, upper = [4, -np.inf, 1, 2.999], [np.inf, 2, 1, 3.001]
    state, _ = run_search(sphere, ONES, lower, upper, scale=10)
    assert compute_error(state, [4, 2, 1, 3]) < 1e-3


@pytest.mark.parametrize("lower", [-np.inf, 0])
def test_it_crosses_plateaus(lower):
    assert np.all(run_search(step_function, lower=lower, scale=0.01)[0].best.fitness == 0)


def test_it_recovers_from_failed_evaluations():
    assert compute_error(run_search(feasible_box, 2.8 * ONES, scale=100)[0]) < 1e-4


@pytest.mark.parametrize("objective", [linear, constant, always_nan, sphere])
def test_nothing_overflows_in_a_long_run(objective):
    state, _ = run_search(objective, steps=1500)
    assert np.abs(state.population.rows).max() < 1e17


def test_noise_that_all_members_share_does_not_stop_it():
    assert compute_error(run_search(ellipsoid, noise=(1, 0, 0))[0]) < 1e-2


def test_it_accumulates_generations_under_noise():
    state, _ = run_search(sphere, noise=(0, 1, 0), steps=1500)
    distribution = state.strategy.internal.operators.mutation.distribution
    assert distribution.accumulation_factor.min() >= 4
    assert np.median(jax.vmap(sphere)(distribution.mean)) < 0.25  # the noise has a deviation of 1


@pytest.mark.parametrize(("size", "genes"), [(4, 1), (301, 3)])
def test_any_population_with_repair_in_float64(float64, size, genes):
    optimizer = create_optimizer(size, rescore=False)

    def run_generation(_, state):
        candidates, state = optimizer.ask(state)
        repaired = candidates / jnp.maximum(1, jnp.linalg.norm(candidates, axis=1, keepdims=True))
        return optimizer.tell(state, repaired, jnp.sum((repaired - 0.5) ** 2, 1))[0]

    run = jax.jit(functools.partial(jax.lax.fori_loop, 0, 300, run_generation))
    for seed in range(3):
        best, _ = optimizer.best(run(optimizer.init(seed, np.zeros(genes))))
        np.testing.assert_allclose(best, 0.5, atol=1e-12)


@pytest.mark.parametrize(
    ("repair", "optimum"),
    [(lambda rows: jnp.clip(rows, 0, 1), 3e-5 * ONES), (jnp.round, np.float32([1, 4, 7, -9]))],
    ids=["clipping", "rounding"],
)
def test_it_reaches_the_optimum_through_a_repair(repair, optimum):
    optimizer = create_optimizer(12, rescore=False)

    def run_generation(_, state):
        candidates, state = optimizer.ask(state)
        rows = repair(candidates)
        return optimizer.tell(state, rows, jnp.sum((rows / optimum[None] - 1) ** 2, 1))[0]

    def run(seed):
        return jax.lax.fori_loop(0, 600, run_generation, optimizer.init(seed, ONES / 2)).best

    assert np.all(jax.jit(jax.vmap(run))(jnp.arange(4)).fitness < 1e-6)


@pytest.mark.parametrize("without", [["mirroring", "shape", "pooling", "restarts"], "one_gene"])
def test_parts_can_be_disabled(without):
    optimizer = jaxevo.genetic(9, mutation=covariance_mutation(without))
    state = jax.eval_shape(optimizer.init, 0, ZEROS)
    assert jax.eval_shape(lambda state: optimizer.step(state, sphere)[0], state) == state


def test_invalid_settings_are_rejected():
    with pytest.raises(ValueError, match="without must be one of"):
        covariance_mutation(["mirror"])
    with pytest.raises(ValueError, match="at most 4,096 genes"):
        create_optimizer(4).init(0, np.zeros(5000, np.float32))
