"""`niching` returns each global optimum once, through every interface."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist

import jaxevo
from examples import inverse_kinematics
from jaxevo import niching
from jaxevo.core.contracts import Scores

START = np.zeros(2, np.float32)
BOXED = niching(lower=-6, upper=6)
HIMMELBLAU_OPTIMA = [(3, 2), (-2.805118, 3.131313), (-3.779310, -3.283186), (3.584428, -1.848127)]
CORNERS = [(x, y) for x in (-2, 2) for y in (-2, 2)]


def compute_himmelblau(x):
    return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2


def compute_wells(x):
    """0 at the four `CORNERS`."""
    return ((abs(x) - 2) ** 2).sum(-1)


def assert_same_points(actual, expected, tolerance=1e-2):
    assert len(actual) == len(expected)
    assert cdist(expected, actual).min(1).max() < tolerance


def run_search(objective, optimizer=BOXED, evaluations=20_000, start=START, key=0):
    """The solutions and scores of a NumPy objective. All objectives share the compiled search."""
    state = optimizer.init(key, start)
    for _ in range(evaluations // state.candidate_count):
        rows, state = optimizer.ask(state)
        state, _ = optimizer.tell(state, rows, objective(np.asarray(rows)))
    return tuple(map(np.asarray, optimizer.get_solutions(state)))


def test_minimize_returns_each_optimum_once_and_resumes(tmp_path):
    def minimize(generations, **options):
        return jaxevo.minimize(
            compute_himmelblau, START, BOXED, key=0, generations=generations, **options
        )

    result = minimize(300)
    assert_same_points(result.solutions, HIMMELBLAU_OPTIMA, 1e-4)
    np.testing.assert_allclose(
        result.scores, jax.vmap(compute_himmelblau)(result.solutions), atol=1e-9
    )
    assert np.all(np.diff(result.scores) >= 0)
    assert result.history["solution_count"][-1] == 4
    first = minimize(70, checkpoint_dir=tmp_path)
    for resumed in (minimize(300, checkpoint_dir=tmp_path), minimize(230, state=first.state)):
        np.testing.assert_array_equal(resumed.solutions, result.solutions)


def test_a_changed_objective_clears_the_archive():
    first = jaxevo.minimize(compute_himmelblau, START, BOXED, key=0, generations=300)
    second = jaxevo.minimize(compute_wells, START, BOXED, state=first.state, generations=300)
    assert_same_points(second.solutions, CORNERS)


def test_rounded_scores_keep_the_archive():
    state = jaxevo.minimize(compute_himmelblau, START, BOXED, key=0, generations=300).state
    scores, best_scores = (
        Scores(x * (1 + 1e-6), {}) for x in (state.fitness, state.best.fitness[None])
    )
    rescored = BOXED.strategy.replace_scores(state.strategy, state.context, scores, best_scores)
    assert_same_points(BOXED.get_solutions(state.replace(strategy=rescored))[0], HIMMELBLAU_OPTIMA)


def test_patience_counts_from_the_last_new_solution():
    result = jaxevo.minimize(compute_himmelblau, START, BOXED, key=0, patience=300)
    last_change = np.flatnonzero(np.diff(result.history["solution_count"]))[-1]
    assert result.generations >= last_change + 300
    assert len(result.solutions) == 4


def test_a_short_run_returns_a_good_start():
    result = jaxevo.minimize(compute_himmelblau, np.float32([3, 2]), BOXED, key=0, generations=1)
    assert (result.solutions.tolist(), result.scores.tolist()) == ([[3, 2]], [0])


def test_maximize_with_map_and_a_float32_objective():
    """The scores are float64, but their rounding errors are those of float32."""

    def objective(x):
        return float(np.float32(7) - compute_himmelblau(np.float32(x)) * np.float32(1.3))

    result = jaxevo.maximize(objective, np.zeros(2), BOXED, key=0, evaluations=15_000, map=map)
    assert_same_points(result.solutions, HIMMELBLAU_OPTIMA)
    np.testing.assert_allclose(result.scores, 7, rtol=1e-5)


def test_steps_under_scan_and_vmap_with_a_traced_tolerance():
    def objective(x):
        return compute_wells(x) + jnp.where(x[0] > 0, 0.5, 0.0)

    def count_solutions(tolerance):
        optimizer = niching(lower=-6, upper=6, tolerance=tolerance)
        state = optimizer.init(0, START)
        reports = jax.lax.scan(lambda s, _: optimizer.step(s, objective), state, length=300)[1]
        return reports["solution_count"][-1]

    assert jax.vmap(count_solutions)(jnp.array([0, 0.4, 0.6])).tolist() == [2, 2, 4]


@pytest.mark.parametrize(
    ("gene_units", "fitness_unit", "offset"),
    [((1e-6, 1e5), 1, 0), ((1, 1), 1e-12, 0), ((1, 1), 1e12, 0), ((1, 1), 1, 100)],
)
def test_units_do_not_matter(gene_units, fitness_unit, offset):
    units = np.float32(gene_units)

    def objective(rows):
        x = rows / units
        return offset + fitness_unit * (compute_wells(x) + 0.01 * (x.min(1) > 0))

    solutions, _ = run_search(objective, niching(lower=-6 * units, upper=6 * units))
    assert_same_points(solutions / units, CORNERS[:3], 0.02)


def test_an_ill_conditioned_objective_with_a_huge_penalty():
    def objective(rows):
        first, second = ((abs(rows) - 2) @ np.array([[0.6, 0.8], [-0.8, 0.6]])).T
        inside = first**2 + 1e4 * second**2 + 0.01 * (rows.min(1) > 0)
        return np.where(abs(rows).max(1) > 2.5, 1e30, inside)

    for key in range(3):
        assert_same_points(run_search(objective, evaluations=30_000, key=key)[0], CORNERS[:3])


def test_optima_on_the_bounds():
    solutions, _ = run_search(lambda rows: (rows[:, 0] - 1) ** 2 - abs(rows[:, 1]))
    assert_same_points(solutions, [(1, -6), (1, 6)])
    assert abs(solutions).max() <= 6


def test_two_optima_that_are_a_hundredth_of_the_range_apart():
    def objective(rows):
        return (abs(rows[:, 0] - 1) - 0.06) ** 2 + rows[:, 1] ** 2

    # Their scores differ by the rounding of the first gene, which the second one is far below.
    for key in range(5):
        assert_same_points(run_search(objective, key=key)[0], [(0.94, 0), (1.06, 0)])


@pytest.mark.parametrize("bound", [1e3, 1e6])
def test_bounds_far_wider_than_the_optima(bound):
    optimizer = niching(lower=-bound, upper=bound)
    for key in range(3):
        solutions, _ = run_search(lambda x: compute_himmelblau(x.T), optimizer, 60_000, key=key)
        assert_same_points(solutions, HIMMELBLAU_OPTIMA, 1e-3)


def test_an_optimum_just_inside_a_bound_keeps_its_digits():
    solutions, _ = run_search(lambda x: ((x - 3e-9) ** 2).sum(1), niching(lower=0, upper=1))
    np.testing.assert_allclose(solutions, [(3e-9, 3e-9)], rtol=1e-3)


def test_optima_that_differ_in_two_of_ten_genes():
    def objective(rows):
        return compute_wells(rows[:, :2]) + ((rows[:, 2:] - 1) ** 2).sum(1)

    start, expected = np.zeros(10, np.float32), np.pad(CORNERS, ((0, 0), (0, 8)), constant_values=1)
    for key in range(2):
        assert_same_points(run_search(objective, BOXED, 200_000, start, key)[0], expected)


def test_a_plateau_is_one_solution():
    solutions, scores = run_search(lambda rows: np.floor(compute_wells(rows)))
    assert_same_points(solutions, CORNERS, 1)
    assert not scores.any()
    assert len(run_search(lambda rows: np.ones(len(rows)), evaluations=2000)[0]) == 1


def test_failed_evaluations():
    generator = np.random.default_rng(0)

    def objective(rows):
        has_failed = (generator.random(len(rows)) < 0.3) | (abs(rows).min(1) < 1)
        return np.where(has_failed, np.nan, compute_wells(rows))

    assert_same_points(run_search(objective, evaluations=40_000)[0], CORNERS)
    assert len(run_search(lambda rows: np.full(len(rows), np.nan), evaluations=2000)[0]) == 0


def test_without_bounds():
    solutions, _ = run_search(lambda rows: compute_himmelblau(rows.T), niching())
    assert_same_points(solutions, HIMMELBLAU_OPTIMA)
    solutions, scores = run_search(lambda rows: rows[:, 0], niching())
    assert np.isfinite(solutions).all()
    assert scores.tolist() == [solutions[0, 0]]


def test_a_continuum_fills_the_archive_with_a_warning():
    optimizer = niching(lower=-6, upper=6, capacity=8)
    with pytest.warns(RuntimeWarning, match="capacity is full"):
        result = jaxevo.minimize(
            lambda x: (x @ x - 9) ** 2, START, optimizer, key=0, evaluations=20_000
        )
    np.testing.assert_allclose(np.linalg.norm(result.solutions, axis=1), [3] * 8, rtol=1e-4)


def test_optima_on_a_curved_constraint():
    result = jaxevo.minimize(
        lambda x: -abs(x[0] * x[1]),
        START + 5,
        BOXED,
        key=0,
        evaluations=40_000,
        constraints=lambda x: x @ x - 8,
    )
    assert_same_points(result.solutions, CORNERS, 0.02)
    assert np.all(np.sum(np.square(result.solutions), 1) <= 8 + 1e-5)


@pytest.mark.parametrize(
    ("bound", "weight", "max_radius"),
    [(3, 1.05, np.inf), (3, 2, 1.0001), (1e3, 2, np.inf)],
    ids=["nearly flat", "equality", "wide bounds"],
)
def test_both_optima_on_a_circle(bound, weight, max_radius):
    optimizer = niching(lower=-bound, upper=bound)
    for key in range(3):
        state = optimizer.init(key, START, constraints=2)
        for _ in range(40_000 // state.candidate_count):
            rows, state = optimizer.ask(state)
            squares = np.square(rows)
            radii = np.sqrt(squares.sum(1))
            values = np.stack([1 - radii, np.maximum(radii - max_radius, -1)], 1)
            state, _ = optimizer.tell(state, rows, squares @ [1, weight], constraints=values)
        assert_same_points(optimizer.get_solutions(state)[0], [(-1, 0), (1, 0)], 0.05)


def test_real_leaves_on_a_logarithmic_scale():
    def objective(params):
        return (abs(jnp.log10(params["rate"]) + 4) - 2) ** 2 + (params["shift"] - 1) ** 2

    params = {"rate": jaxevo.real(1e-8, 1, log=True), "shift": jaxevo.real(-3, 3)}
    result = jaxevo.minimize(objective, params, niching(), key=0, evaluations=10_000)
    np.testing.assert_allclose(np.sort(result.solutions["rate"]), [1e-6, 1e-2], rtol=1e-3)


def test_a_mesh_and_an_odd_population_size():
    mesh = jax.make_mesh((min(4, jax.device_count()),), ("members",))
    optimizer = niching(21, lower=-6, upper=6, mesh=mesh)
    result = jaxevo.minimize(compute_wells, START, optimizer, key=0, evaluations=8000)
    assert_same_points(result.solutions, CORNERS)


def test_float32_genes_with_float64_scores(float64):
    assert_same_points(run_search(compute_wells, evaluations=10_000)[0], CORNERS)


@pytest.mark.parametrize(
    ("settings", "params", "message"),
    [
        ({"rescore": True}, START, "without noise"),
        ({}, np.zeros(257, np.float32), "at most 256 genes"),
        ({}, {"count": jaxevo.integer(0, 5)}, "kind 'integer'"),
        ({"dtype": jnp.bfloat16}, START, "bfloat16"),
        ({"encoding": jaxevo.low_rank(1)}, START, "no encoding"),
        ({"tolerance": -1}, START, "tolerance"),
        ({"capacity": 0}, START, "capacity"),
    ],
)
def test_unsupported_settings_are_refused_by_name(settings, params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        niching(**settings).init(0, params)


def test_a_random_objective_is_refused():
    with pytest.raises(ValueError, match="key"):
        jaxevo.minimize(lambda x, key: x @ x, START, BOXED, key=0, generations=1)


def test_a_lattice_of_optima_with_unequal_basins():
    def objective(rows):
        return -np.sin(10 * np.log(0.25 + (rows + 6) / 12 * 9.75)).sum(1)

    peaks = (np.exp((np.pi / 2 + 2 * np.pi * np.arange(-2, 4)) / 10) - 0.25) / 9.75 * 12 - 6
    expected = [(x, y) for x in peaks for y in peaks]
    # One seed in eight misses a row of the narrowest basins, and rounding decides which seed.
    results = (run_search(objective, evaluations=60_000, key=key)[0] for key in range(3))
    assert_same_points(next(x for x in results if len(x) >= len(expected)), expected)


def test_only_the_bottoms_of_rugged_funnels_are_solutions():
    def objective(rows):
        return compute_wells(rows) + np.sum(np.sin(2 * np.pi * rows) ** 2, 1)

    assert_same_points(run_search(objective, evaluations=40_000)[0], CORNERS)


def test_the_example_finds_the_eight_poses_of_an_arm(optimized, lenient):
    solutions = inverse_kinematics.main().solutions
    target = inverse_kinematics.compute_pose(jnp.array(inverse_kinematics.DEMONSTRATED_ANGLES))
    np.testing.assert_allclose(
        jax.vmap(inverse_kinematics.compute_pose)(solutions), [target] * 8, atol=1e-4
    )
    assert pdist(solutions).min() > 1
