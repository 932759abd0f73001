"""A constrained search finds the optimum, and never presents an infeasible member as its result."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import NonlinearConstraint

import jaxevo
from jaxevo.strategies.constrained.merit import Generation, RawScores
from jaxevo.strategies.constrained.strategy import MIXED_MERIT
from tests.mirrored_task import assert_trees_equal, create_guided

START, MATRIX = np.full(4, 3, np.float32), np.full((8, 6), 0.1, np.float32)
OPTIMUM = 1  # of `compute_loss` under `compute_excess`, for `START`
BOTH_EVALUATORS = pytest.mark.parametrize("options", [{}, {"map": map}], ids=["traced", "map"])


def compute_loss(x):
    return ((x - 1) ** 2).sum()


def compute_excess(x):
    """Every element is 0.5 at the optimum. The second constraint is inactive."""
    return (x**2).mean() - 0.25, x.sum() - 100


def run_search(objective=compute_loss, params=START, optimizer=None, **options):
    options = {"key": 0, "constraints": compute_excess} | options
    return jaxevo.minimize(objective, params, optimizer, **options)


def check_feasible(result):
    assert (result.success, result.violation) == (True, 0)
    assert max(compute_excess(np.asarray(result.best))) <= 1e-7


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(
    ("optimizer", "params", "tolerance"),
    [
        (jaxevo.adaptive(), START, 1e-4),
        (jaxevo.published(32, lower=-3, upper=3), START, 0.15),
        (create_guided(16), START, 0.01),
        (jaxevo.mirrored(16), MATRIX, 0.01),
        (jaxevo.adaptive(16, encoding=jaxevo.low_rank(2)), MATRIX, 0.01),
    ],
    ids=["covariance", "published", "guided", "mirrored", "low_rank"],
)
def test_each_search_reaches_the_constrained_optimum(optimizer, params, tolerance):
    result = run_search(params=params, optimizer=optimizer, generations=600)
    check_feasible(result)
    assert result.fitness == pytest.approx(compute_loss(np.asarray(result.best)), 1e-5)
    assert result.fitness == pytest.approx(params.size / 4, tolerance)
    history = result.history
    np.testing.assert_array_equal(np.isinf(history["best_fitness"]), history["violation"] > 0)
    np.testing.assert_array_equal(
        history["best_fitness"], np.minimum.accumulate(history["best_fitness"])
    )


@pytest.mark.parametrize("params", [START, jaxevo.integer(-5, 5, 4)], ids=["real", "integer"])
def test_the_search_depends_on_no_unit(params):
    optimizer = jaxevo.adaptive(rescore=False)

    @jax.jit
    def run_generations(units):
        def compute_values(x):
            x = x.astype(float)
            return units[1] * (x[0] + 2), units[2] * (1 - x[1] * x[2])

        def compute_fitness(x):
            return units[0] * compute_loss(x.astype(float))

        def run_step(state, _):
            return optimizer.step(state, compute_fitness, constraints=compute_values)[0], None

        state = optimizer.init(0, params, constraints=compute_values)
        return optimizer.population(jax.lax.scan(run_step, state, length=40)[0])[0]

    scaled = run_generations(2.0 ** np.array([-20, 30, -25]))
    np.testing.assert_array_equal(scaled, run_generations(np.ones(3)))


@pytest.mark.parametrize("rescore", [False, True])
def test_best_is_the_best_of_all_that_was_told(rescore):
    optimizer, generator = jaxevo.adaptive(maximize=True, rescore=rescore), np.random.default_rng(0)
    state, expected = optimizer.init(0, START, constraints=2), (np.inf, np.inf)
    for _ in range(30):
        candidates, state = optimizer.ask(state)
        candidates = generator.permutation(np.asarray(candidates))
        losses = np.array([*map(compute_loss, candidates)])
        values = np.array([*map(compute_excess, candidates)])
        values[is_failed := candidates[:, 3] > 3, 1] = np.nan
        state, info = optimizer.tell(state, candidates, -losses, constraints=values)
        violations = values.clip(0).sum(1)
        expected = min(expected, *zip(violations[~is_failed], losses[~is_failed], strict=True))
        best, fitness = optimizer.best(state)
        assert info["failures"] == is_failed.sum()
        assert (info["violation"], compute_loss(np.asarray(best))) == expected
        assert fitness == (-np.inf if expected[0] else -expected[1])
        members, scores = map(np.asarray, optimizer.population(state))
        np.testing.assert_allclose(
            -scores[np.isfinite(scores)], ((members - 1) ** 2).sum(1)[np.isfinite(scores)], 1e-6
        )
    assert expected[0] == 0


@BOTH_EVALUATORS
def test_without_a_feasible_member_the_result_is_the_least_violating(options):
    validated, stops = [], {"target": 1e9, "fitness_tolerance": 1e9, "parameter_tolerance": 1e9}
    result = run_search(
        constraints=lambda x: x @ x + 2,
        validate=lambda x: validated.append(x) or 0.0,
        generations=60,
        **stops,
        **options,
    )
    assert (result.stop_reason, result.success, result.validation) == ("generations", False, None)
    assert result.violation == pytest.approx(2, 1e-2) == result.best @ result.best + 2
    assert result.fitness == pytest.approx(float(compute_loss(result.best)))
    assert np.isinf(result.history["best_fitness"]).all()
    assert len(validated) <= 1  # the start, before its constraints are known


def test_patience_counts_a_lower_violation_as_an_improvement():
    result = run_search(constraints=lambda x: x @ x + 2, patience=8)
    assert result.stop_reason == "patience"
    assert result.generations > 16
    assert len(np.unique(result.history["violation"][-9:])) == 1


@BOTH_EVALUATORS
def test_validation_never_selects_an_infeasible_start(options):
    result = run_search(
        validate=lambda x: -x.sum(), target=1.01 * OPTIMUM, generations=200, **options
    )
    check_feasible(result)
    assert result.stop_reason == "target"


@pytest.mark.usefixtures("optimized")
def test_a_noisy_run_ends_with_a_feasible_member():
    result = run_search(
        lambda x, key: compute_loss(x) + 0.1 * x @ jax.random.normal(key, (4,)), generations=300
    )
    check_feasible(result)
    assert compute_loss(result.best) < 1.2 * OPTIMUM


@pytest.mark.usefixtures("optimized")
def test_an_equality_holds_within_its_tolerance():
    result = run_search(
        jnp.sum, constraints=NonlinearConstraint(lambda x: x @ x, 1, 1), generations=300
    )
    assert result.success
    assert abs(result.best @ result.best - 1) <= 1.01e-4
    np.testing.assert_allclose(result.best, -0.5, atol=5e-3)


@pytest.mark.usefixtures("optimized")
def test_a_nonconvex_lagrangian_does_not_keep_the_steps_long():
    """The least area of a can. With a weak curvature, the margin and the steps feed each other."""
    for seed in range(4):
        result = run_search(
            lambda x: x[0] * (x[0] + x[1]),
            np.ones(2, np.float32),
            jaxevo.adaptive(lower=0),
            key=seed,
            constraints=lambda x: (100 - x[0] ** 2 * x[1], x[0] - 3),
            generations=300,
        )
        assert result.fitness == pytest.approx(9 + 100 / 3, 1e-3)


def test_a_start_on_many_boundaries_does_not_collapse_the_steps():
    """An increasing fit to decreasing data. At any step size, almost no sample is feasible."""
    targets = -np.arange(40, dtype=np.float32)
    result = jaxevo.minimize(
        lambda x: jnp.sum((x - targets) ** 2),
        np.zeros(40, np.float32),
        key=1,
        constraints=lambda x: -jnp.diff(x),
        generations=30,
    )
    assert result.history["step_size"].min() > 1e-3


@pytest.mark.usefixtures("optimized")
def test_a_small_knapsack_is_solved_exactly():
    profits, weights = np.random.default_rng(0).integers(1, 100, (2, 14), np.int32)
    subsets = np.array([*itertools.product((0, 1), repeat=14)])
    result = jaxevo.maximize(
        lambda bits: profits @ bits.astype(int),
        jaxevo.binary(14),
        key=0,
        constraints=lambda bits: weights @ bits.astype(int) - 200,
        evaluations=4000,
    )
    assert result.fitness == (subsets @ profits)[subsets @ weights <= 200].max()
    assert weights @ np.asarray(result.best) <= 200


@pytest.mark.usefixtures("optimized")
def test_bits_that_gate_reals_select_the_best_subset():
    targets = np.float32([0.3, 2, 0.5, -1.5, 0.2, -0.4, 1.8, 0.1])

    def compute_constraints(params):
        bits = params[0].astype(float)
        return abs(params[1]) - 3 * bits - 1e-3, bits.sum() - 3

    for seed in range(3):
        result = jaxevo.minimize(
            lambda params: jnp.sum((params[1] - targets) ** 2),
            (jaxevo.binary(8), jaxevo.real(-3, 3, 8)),
            key=seed,
            constraints=compute_constraints,
            evaluations=40_000,
        )
        np.testing.assert_array_equal(result.best[0], abs(targets) > 1)
        assert result.fitness == pytest.approx(np.sum(targets[abs(targets) < 1] ** 2), 0.01)


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("noise", [0, 0.1])
def test_a_short_mixed_run_finds_a_small_feasible_region(noise):
    def compute_sum(params, key):
        return params[0].astype(float).sum() + params[1].sum() + noise * jax.random.normal(key)

    result = jaxevo.minimize(
        compute_sum,
        (jaxevo.integer(0, 9, 3), jaxevo.real(-5, 5, 6)),
        key=0,
        constraints=lambda x: (
            jnp.sum((x[0].astype(float) - 2) ** 2) + jnp.sum((x[1] - 3) ** 2) - 0.01
        ),
        evaluations=6000,
    )
    assert result.violation == 0
    np.testing.assert_array_equal(result.best[0], 2)


def test_a_short_run_with_feasible_samples_keeps_a_soft_penalty():
    weights = MIXED_MERIT.init_weights(1, jnp.float32)

    def compute_log_growth(constraints):
        samples = RawScores(jnp.arange(4.0), jnp.array(constraints)[:, None])
        generation = Generation(samples, samples, jnp.int32(100), jnp.int32(0), 0, 0.5, 10)
        return MIXED_MERIT.update_weights(weights, generation).log_growth

    assert compute_log_growth([3.0, 2.0, 1.0, 0.0]) == pytest.approx(0.025)
    assert compute_log_growth([4.0, 3.0, 2.0, 1.0]) == pytest.approx(0.025 + 0.15)


def test_map_calls_the_constraints_with_the_objective_and_survives_their_errors():
    calls = []

    def compute_fitness(x):
        calls.append(("objective", x.tobytes()))
        return compute_loss(x)

    def compute_values(x):
        if x[0] >= 3:  # including the start
            raise ValueError("out of range")
        calls.append(("constraints", x.tobytes()))
        return compute_excess(x)

    with pytest.warns(RuntimeWarning, match="out of range"):
        result = run_search(
            compute_fitness,
            START.astype(float),
            constraints=compute_values,
            map=map,
            generations=40,
        )
    check_feasible(result)
    assert result.best.dtype == np.float64
    pairs = zip(calls[1::2], calls[2::2], strict=True)  # The first call counts the values.
    assert all(first == ("constraints", second[1]) for first, second in pairs)


@BOTH_EVALUATORS
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_resumed_run_equals_an_uninterrupted_one(options, tmp_path):
    expected = run_search(generations=40, **options)
    for count in (2, 25):  # before and after the first feasible member
        first = run_search(generations=count, checkpoint_dir=tmp_path / str(count), **options)
        assert first.success == (count > 2)
        resumed = run_search(generations=40, checkpoint_dir=tmp_path / str(count), **options)
        continued = run_search(generations=40 - count, state=first.state, **options)
        for result in (resumed, continued):
            assert_trees_equal(result.state.strategy, expected.state.strategy)
        np.testing.assert_equal(resumed.history, expected.history)
    with pytest.raises(ValueError, match="number of constraint values was 2, and is now 0"):
        run_search(generations=41, checkpoint_dir=tmp_path / "2", constraints=None, **options)
    other = run_search(generations=2, state=expected.state, map=None if options else map)
    assert other.fitness <= expected.fitness + 1e-6


@BOTH_EVALUATORS
def test_a_changed_constraint_discards_the_earlier_best(options, tmp_path):
    def compute_values(x):
        return compute_excess(x)[0], x[0] - 0.1

    first = run_search(generations=40, checkpoint_dir=tmp_path, **options)
    options = options | {"constraints": compute_values}
    with pytest.warns(RuntimeWarning, match="or a constraint has changed"):
        resumed = run_search(generations=80, checkpoint_dir=tmp_path, **options)
    for result in (resumed, run_search(generations=40, state=first.state, **options)):
        assert result.violation == pytest.approx(
            np.maximum(compute_values(result.best), 0).sum(), abs=1e-6
        )
        assert result.fitness > first.fitness


@pytest.mark.parametrize("create_optimizer", [jaxevo.adaptive, jaxevo.mirrored])
def test_a_mesh_gives_the_scores_of_one_device(create_optimizer):
    mesh, start = (
        jax.make_mesh((min(4, jax.device_count()),), ("members",)),
        np.full(5, 0.55, np.float32),
    )
    expected, actual = (
        run_search(
            params=start, optimizer=create_optimizer(10, mesh=x, chunk_size=4), generations=6
        )
        for x in (None, mesh)
    )
    np.testing.assert_allclose(actual.best, expected.best, 1e-3)
    assert actual.violation == pytest.approx(expected.violation, abs=1e-4)


def test_inconsistent_uses_are_refused():
    optimizer = jaxevo.published(8)
    plain, constrained = (optimizer.init(0, START, constraints=x) for x in (None, compute_excess))
    with pytest.raises(
        ValueError, match="gives 2 values for each member, but the state was made for 0"
    ):
        optimizer.step(plain, compute_loss, constraints=compute_excess)
    with pytest.raises(ValueError, match="gives 0 values"):
        optimizer.step(constrained, compute_loss)
    candidates, state = optimizer.ask(constrained)
    with pytest.raises(ValueError, match="gives 0 values"):
        optimizer.tell(state, candidates, candidates[:, 0])
    with pytest.raises(TypeError, match="real numbers"):
        optimizer.tell(state, candidates, candidates[:, 0], constraints=candidates[:, :2] < 0)
    with pytest.raises(ValueError, match="fitness cannot go with constraints"):
        optimizer.init_population(0, candidates[:8], np.zeros(8), constraints=2)
    transformation = jaxevo.as_optax(optimizer, 0)
    with pytest.raises(TypeError, match="as_optax takes no constraints"):
        transformation.update(
            None,
            transformation.init(START),
            START,
            value_fn=compute_loss,
            constraints=compute_excess,
        )
