"""`pareto` finds fronts, and its solutions are the same through every interface."""

import functools
import itertools
import re

import chex
import jax
import jax.numpy as jnp
import moocore
import numpy as np
import pytest
from scipy.optimize import LinearConstraint, NonlinearConstraint

import jaxevo
from jaxevo import problems
from jaxevo.benchmarking.indicators import compute_hypervolume, compute_igd_plus

START = np.float32([0.9, -0.4, 0.3])
SETTINGS = {"population_size": 12, "archive_size": 30, "lower": -2.0, "upper": 2.0}
OPTIMIZER = jaxevo.pareto(["max", "min"], **SETTINGS)


def compute_scores(x, units=(1.0, 1.0), xp=jnp):
    """The Pareto set is the diagonal from 0 to 1. The objective fails in a part of the space."""
    scores = xp.stack([-xp.sum(x * x), xp.sum((x - 1) ** 2)]) * xp.asarray(units, x.dtype)
    return xp.where(x[0] < -0.5, xp.nan, scores)


def run_search(generations=60, objective=compute_scores, units=(1, 1), **options):
    options = {"key": 0, "optimizer": OPTIMIZER, "args": (np.float32(units),), **options}
    return jaxevo.minimize(objective, START, generations=generations, **options)


get_result = functools.cache(run_search)


def check_front(solutions, scores, tolerance=0.05):
    solutions, scores = np.asarray(solutions), np.asarray(scores)
    expected = [compute_scores(x, xp=np) for x in solutions]
    np.testing.assert_allclose(scores, expected, rtol=1e-5, atol=1e-7)
    assert moocore.is_nondominated(scores, maximise=[True, False]).all()
    assert np.all(np.diff(scores[:, 0]) < 0)
    front = [compute_scores(np.full(3, t), xp=np) for t in np.linspace(0, 1, 50)]
    assert compute_igd_plus(scores, front, ["max", "min"]) < tolerance


def test_minimize_fills_the_archive_along_the_front():
    result = get_result()
    check_front(result.solutions, result.scores)
    assert result.solutions.shape == (30, 3)
    assert result.history["front_size"][-1] == 30
    assert result.history["failures"].sum() > 0
    np.testing.assert_array_equal(result.best, result.solutions[0])
    assert result.fitness == result.scores[0, 0]


def test_the_units_of_the_objectives_change_nothing():
    scaled = run_search(units=(2.0**-40, 2.0**50))
    np.testing.assert_array_equal(scaled.solutions, get_result().solutions)


def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path):
    run_search(25, checkpoint_dir=tmp_path)
    resumed = run_search(checkpoint_dir=tmp_path)
    chex.assert_trees_all_equal(resumed.state.strategy, get_result().state.strategy)
    other = jaxevo.pareto(["max", "min"], **SETTINGS | {"archive_size": 40})
    with pytest.raises(ValueError, match="archive_size"):
        run_search(70, optimizer=other, checkpoint_dir=tmp_path)


def test_a_changed_objective_scores_the_whole_archive_again():
    before = get_result()
    after = run_search(3, units=(1, 2), state=before.state, key=None)
    check_front(after.solutions, np.asarray(after.scores) / [1, 2])
    assert len(after.solutions) == 30


def test_map_finds_the_front():
    result = run_search(objective=functools.partial(compute_scores, xp=np), map=map)
    check_front(result.solutions, result.scores)


def test_ask_and_tell_in_any_order_keep_the_best_of_all_scores():
    state, all_scores = OPTIMIZER.init(0, START), []
    assert OPTIMIZER.get_solutions(state)[1].shape == (0, 2)
    for generation in range(40):
        candidates, asked = OPTIMIZER.ask(state)
        candidates = np.asarray(candidates)
        assert abs(candidates).max() <= 2
        assert generation or np.array_equal(candidates[0], START)
        scores = np.stack([compute_scores(x, xp=np) for x in candidates])
        state, _ = OPTIMIZER.tell(asked, candidates[::-1], scores[::-1])
        chex.assert_trees_all_equal(state, OPTIMIZER.tell(asked, candidates, scores)[0])
        all_scores += [x * [-1, 1] for x in scores if np.isfinite(x).all()]
        found = np.asarray(OPTIMIZER.get_solutions(state)[1]) * [-1, 1]
        np.testing.assert_array_equal(found.min(0), np.min(all_scores, 0))
        if generation < 5:  # The archive is not yet full.
            expected = np.unique(moocore.filter_dominated(np.array(all_scores)), axis=0)
            np.testing.assert_array_equal(found, expected)


def test_the_search_recovers_from_generations_that_fail_entirely():
    state, seen = OPTIMIZER.init(0, START), set()
    for generation in range(70):
        candidates, state = OPTIMIZER.ask(state)
        scores = np.stack([compute_scores(x, xp=np) for x in np.asarray(candidates)])
        has_failed = generation < 6 or 20 <= generation < 24
        state, info = OPTIMIZER.tell(state, candidates, scores * (np.nan if has_failed else 1))
        assert not (has_failed and info["improved"])
        if generation == 5:
            assert info["front_size"] == 0
        if generation <= 5:
            seen |= {x.tobytes() for x in np.asarray(candidates)}
    assert len(seen) == 6 * 12
    check_front(*OPTIMIZER.get_solutions(state))


def test_a_constant_objective_has_one_solution_and_stops_improving():
    result = run_search(units=(0, 0), patience=5)
    assert (result.stop_reason, len(result.solutions)) == ("patience", 1)


def test_step_runs_under_scan_and_vmap_without_a_callback():
    def run_seed(key):
        step = lambda state, _: (OPTIMIZER.step(state, compute_scores)[0], None)  # noqa: E731
        return jax.lax.scan(step, OPTIMIZER.init(key, START), length=60)[0]

    keys = jax.random.split(jax.random.key(0))
    lowered = jax.jit(jax.vmap(run_seed)).lower(keys)
    assert "callback" not in lowered.as_text()
    states = lowered.compile()(keys)
    for index in range(2):
        check_front(*OPTIMIZER.get_solutions(jax.tree.map(lambda x, i=index: x[i], states)))


def test_a_mesh_finds_the_front():
    mesh = jax.make_mesh((min(4, jax.device_count()),), ("members",))
    result = run_search(optimizer=OPTIMIZER.replace(mesh=mesh, chunk_size=8))
    check_front(result.solutions, result.scores)


def test_a_given_population_with_its_scores_is_the_first_archive():
    population = np.linspace(0, 1, 12, dtype=np.float32)[:, None].repeat(3, 1)
    scores = np.stack([compute_scores(x, xp=np) for x in population])
    state = OPTIMIZER.init_population(0, population[::-1], scores[::-1])
    chex.assert_trees_all_equal(OPTIMIZER.get_solutions(state), (population, scores))


@pytest.mark.parametrize(
    "space",
    [(np.full(20, 0.5, np.float32), {"lower": 0, "upper": 1}), (jaxevo.real(0, 1, 20), {})],
    ids=["array", "typed leaf"],
)
def test_portfolios_whose_weights_sum_to_one(space):
    """With equal independent risks, the best weights are a clipped linear function of returns."""
    (start, bounds), returns = space, np.linspace(0, 1, 20, dtype=np.float32)
    result = jaxevo.minimize(
        lambda x: (x @ x, 1 - x @ returns),
        start,
        jaxevo.pareto(["min", "min"], **bounds),
        key=0,
        evaluations=20_000,
        constraints=LinearConstraint(np.ones((1, 20)), 1, 1),
    )
    weights = np.maximum(returns[None] - (1 - np.geomspace(0.05, 100, 200))[:, None], 0)
    weights /= weights.sum(1, keepdims=True)
    front = np.stack([np.sum(weights**2, 1), 1 - weights @ returns], 1)
    assert compute_igd_plus(result.scores, front) < 0.003
    np.testing.assert_allclose(result.solutions.sum(1), 1, atol=1.01e-4)


def test_a_front_on_a_curved_equality():
    result = jaxevo.minimize(
        lambda x: 1 - x[:2],
        np.ones(6, np.float32),
        jaxevo.pareto(["min", "min"], lower=-2, upper=2),
        key=0,
        evaluations=30_000,
        constraints=NonlinearConstraint(lambda x: x @ x, 1, 1),
    )
    angles = np.linspace(0, np.pi / 2, 100)
    front = 1 - np.stack([np.cos(angles), np.sin(angles)], 1)
    assert compute_igd_plus(result.scores, front) < 0.02


def test_constraints_cut_the_front_from_an_infeasible_start():
    def compute_constraints(x):
        return jnp.stack([jnp.sum((x - 0.7) ** 2) - 0.03, x[1] - 0.75])

    result = run_search(400, constraints=compute_constraints)
    assert result.history["front_size"][0] == 0
    assert len(result.solutions) == 30
    assert jax.vmap(compute_constraints)(result.solutions).max() <= 1e-7
    extremes = result.scores[0, 0], result.scores[-1, 1]
    np.testing.assert_allclose(extremes, [-3 * 0.6**2, 0.128], atol=0.02)


@pytest.mark.usefixtures("float64")
def test_unbounded_genes_reach_a_distant_front_in_float64_and_a_small_archive_is_cut():
    def objective(params):
        return jnp.stack([jnp.sum((params["x"] - 1e3) ** 2), jnp.sum((params["x"] - 1001) ** 2)])

    optimizer = jaxevo.pareto(["min", "min"], 16, archive_size=5)
    result = jaxevo.minimize(objective, {"x": np.ones(3)}, optimizer, key=0, generations=300)
    expected = np.linspace(1000, 1001, 5)[:, None].repeat(3, 1)
    np.testing.assert_allclose(result.solutions["x"], expected, atol=0.2)
    assert result.scores.dtype == np.float64


def test_discrete_leaves_give_the_exact_front():
    weights = np.float32([3, 1, 4, 1, 5, 9])

    def objective(params, xp=jnp):
        bits, order = (x.astype(np.float32) for x in params)
        disorder = xp.sum(abs(order - xp.arange(4, dtype=np.float32)))
        return xp.stack([xp.sum(bits * weights) - disorder, xp.sum(bits)])

    space = jaxevo.binary(6), jaxevo.permutation(4)
    result = jaxevo.minimize(
        objective, space, jaxevo.pareto(["max", "min"], 12), key=0, generations=40
    )
    np.testing.assert_array_equal(result.scores[::-1, 0], [0, 9, 14, 18, 21, 22, 23])
    for *solution, scores in zip(*result.solutions, result.scores, strict=True):
        np.testing.assert_array_equal(objective(map(np.asarray, solution), np), scores)


@pytest.mark.parametrize("has_choice", [False, True])
def test_mixed_leaves_stay_valid_and_reach_the_front(has_choice):
    def objective(params):
        count, error = params["count"].astype(float), (jnp.log10(params["rate"]) + 3) ** 2
        return jnp.stack([count, 1 / count + error + params.get("penalty", 0.0)])

    space = {"count": jaxevo.integer(1, 6), "rate": jaxevo.real(1e-6, 1.0, log=True)}
    space |= {"penalty": jaxevo.choice([2.0, 0.0, 1.0])} if has_choice else {}
    optimizer = jaxevo.pareto(["min", "min"], 12, archive_size=20)
    result = jaxevo.minimize(objective, space, optimizer, key=0, generations=80)
    np.testing.assert_array_equal(result.solutions["count"], np.arange(1, 7))
    np.testing.assert_allclose(result.scores[:, 1], 1 / np.arange(1, 7), atol=1e-2)


@pytest.mark.parametrize("encoding", [None, jaxevo.low_rank(2)])
def test_a_network_trades_its_error_against_its_norm(encoding):
    inputs = jax.random.normal(jax.random.key(0), (32, 20))
    start = problems.init_mlp(jax.random.key(1), (20, 16, 1))

    def objective(layers):
        error = jnp.mean((problems.mlp(layers, inputs) - inputs[:, :1]) ** 2)
        return jnp.stack([error, sum(abs(layer["weight"]).sum() for layer in layers)])

    optimizer = jaxevo.pareto(["min", "min"], 16, archive_size=16, encoding=encoding)
    result = jaxevo.minimize(objective, start, optimizer, key=0, generations=100)
    np.testing.assert_allclose(jax.vmap(objective)(result.solutions), result.scores, rtol=1e-4)
    assert np.any(
        np.all(np.asarray(result.scores) < objective(start)[None] * np.float32([[0.5, 1]]), 1)
    )


def test_ten_objectives_converge_and_keep_their_whole_range():
    problem = problems.dtlz(2, 10)
    optimizer = jaxevo.pareto(problem.directions, archive_size=40, lower=0.0, upper=1.0)
    start = np.zeros(problem.dimension, np.float32)
    scores = jaxevo.minimize(problem, start, optimizer, key=0, evaluations=10_000).scores
    assert np.median(np.linalg.norm(scores, axis=1)) < 1.01
    assert np.max(scores, 0).min() > 0.7
    assert compute_hypervolume(scores, np.full(10, 1.1)) > 2.1


def test_a_rotated_ill_conditioned_front_is_reached():
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]
    matrix = np.float32(np.logspace(0, 2, 6)[:, None] * rotation)
    centre = np.float32(np.eye(6)[0])  # One optimum is along the flattest axis from the other.

    def objective(x):
        return jnp.sum((matrix @ x) ** 2), jnp.sum((matrix @ x - centre) ** 2)

    optimizer = jaxevo.pareto(["min", "min"])
    result = jaxevo.minimize(objective, jnp.ones(6), optimizer, key=0, evaluations=10_000)
    assert compute_hypervolume(result.scores, [1, 1]) > 0.98 * 5 / 6


@pytest.mark.parametrize("objective_count", [2, 3])
def test_no_array_of_a_large_generation_is_quadratic(objective_count):
    size = 20_000
    optimizer = jaxevo.pareto(["min"] * objective_count, size)
    state = jax.eval_shape(optimizer.init, 0, START)
    step = jax.jit(lambda state: optimizer.step(state, lambda x: x[:objective_count]))
    shapes = set(re.findall(r"tensor<([\dx]+)x\D", step.lower(state).as_text()))
    assert max(np.prod([*map(int, shape.split("x"))]) for shape in shapes) < size**2 / 64


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("min",), {}, "must be a sequence"),
        ((2,), {}, "must be a sequence"),
        ((["min"],), {}, "2 to 10 entries"),
        (([*itertools.repeat("min", 11)],), {}, "2 to 10 entries"),
        ((["min", "low"],), {}, r"directions\[1\]"),
        ((["min", "max"], 3), {}, "population_size"),
        ((["min", "max"],), {"archive_size": 1}, "archive_size"),
        ((["min", "max"],), {"maximize": True}, "maximize"),
        ((["min", "max"],), {"rescore": True}, "noise"),
        ((["min", "max"],), {"dtype": jnp.bfloat16}, "bfloat16"),
        ((["min", "max"],), {"crossing_share": 0.1}, "crossing_share"),
    ],
)
def test_bad_settings_are_refused_by_name(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxevo.pareto(*arguments, **options)


def test_noise_and_lineage_are_refused_by_name():
    with pytest.raises(ValueError, match="key"):
        jaxevo.minimize(lambda x, key: compute_scores(x), START, OPTIMIZER, key=0, generations=1)
    with pytest.raises(ValueError, match="lineage"):
        OPTIMIZER.step(OPTIMIZER.init(0, START), compute_scores, lineage=True)
