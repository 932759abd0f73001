import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxevo
from jaxevo.core.search_space import SearchSpace
from jaxevo.operators import guided_mutation

pytestmark = pytest.mark.usefixtures("optimized")

GENES, GENERATIONS = 300, 500
UNBOUNDED = {"lower": -np.inf, "upper": np.inf}  # the same program as with bounds
SPHERE = {"optimum": 1.0, "factor": 1.0, "noise": 0.0, "failures": 0.0, "curvatures": 1.0}
SPHERE |= {"units": 1.0, "plateau_width": 0.0}
IS_GATE = np.arange(GENES) >= GENES - 5
CURVATURES = np.logspace(0, 2, GENES, dtype=np.float32)


def objective(x, key, optimum, factor, noise, failures, curvatures, units, plateau_width):
    """One objective for many tests, so that they share a compiled program."""
    offsets = (x - optimum) / units
    rounded = plateau_width * jnp.round(offsets / jnp.where(plateau_width > 0, plateau_width, 1))
    score = factor * jnp.mean(curvatures * jnp.where(plateau_width > 0, rounded, offsets) ** 2)
    score += noise * jnp.mean(x * jax.random.normal(key, x.shape))
    return jnp.where(jnp.sin(1e6 * x.sum()) > jnp.cos(jnp.pi * failures), jnp.nan, score)


@functools.partial(jax.jit, static_argnums=0)
def _run_search(optimizer, state, settings):
    def step(state, _):
        state, info = optimizer.step(state, functools.partial(objective, **settings))
        return state, info["best_fitness"]

    return jax.lax.scan(step, state, length=GENERATIONS)


def run_search(optimizer, state, **changes):
    settings = SPHERE | changes
    settings = {name: np.asarray(value, np.float32) for name, value in settings.items()}
    for name in ("optimum", "curvatures", "units"):
        settings[name] = np.broadcast_to(settings[name], GENES)
    state, scores = _run_search(optimizer, state, settings)
    return state, np.asarray(scores)


def create_optimizer(size, rescore, guide=None):
    return jaxevo.genetic(
        size, mutation=guided_mutation(guide), crossing_share=0, rescore=rescore, **UNBOUNDED
    )


FIXED, RESCORED = create_optimizer(32, False), create_optimizer(16, True)
with_and_without_rescoring = pytest.mark.parametrize(
    "optimizer", [FIXED, RESCORED], ids=["fixed", "rescored"]
)


def create_state(optimizer, value=0.0, seed=0, **changes):
    state = optimizer.replace(**changes).init(seed, np.full(GENES, value, np.float32))
    if optimizer is not FIXED:
        return state
    # All runs of FIXED get bounds for each gene, so that they share a compiled program.
    space = SearchSpace(*(np.broadcast_to(each, GENES) for each in state.constants.space))
    return state.replace_constants(space=space)


def compute_error(state, optimum=1):
    return np.mean((np.asarray(state.best.row) - optimum) ** 2)


@with_and_without_rescoring
@pytest.mark.parametrize(
    ("changes", "reduction"),
    [({}, 1e-7), ({"optimum": 1000}, 1e-5), ({"curvatures": CURVATURES}, 1e-2)],
    ids=["sphere", "far", "ellipsoid"],
)
def test_it_converges_from_zeros_and_the_best_never_gets_worse(optimizer, changes, reduction):
    _, scores = run_search(optimizer, create_state(optimizer), **changes)
    assert scores[-1] < reduction * scores[0]
    assert np.all(scores[1:] <= scores[:-1] * (1 + 1e-5))


@with_and_without_rescoring
def test_it_improves_a_start_that_is_far_better_than_the_first_samples(optimizer):
    _, scores = run_search(optimizer, create_state(optimizer, 1.001))
    assert scores[25] < scores[0]
    assert scores[-1] < 1e-4 * scores[0]


@with_and_without_rescoring
@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_the_scale_of_the_objective_does_not_matter(optimizer, factor):
    plain, scaled = (
        run_search(optimizer, create_state(optimizer), factor=each)[0] for each in (1, factor)
    )
    np.testing.assert_array_equal(scaled.best.row, plain.best.row)


MAGNITUDES = 10 ** np.random.default_rng(0).uniform(-9, 9, GENES)
SCALE_CASES = {  # the initial values, the optimum, the genes' units, and the bounds
    "mixed_units": (MAGNITUDES, 2 * MAGNITUDES, MAGNITUDES, {}),
    "near_zero_gate": (np.where(IS_GATE, 1e-7, 2), 1, 1, {}),
    "near_zero_gate_at_a_bound": (np.where(IS_GATE, 1e-7, 2), 1, 1, {"lower": 0}),
    "gate_in_small_units": (*[np.where(IS_GATE, 1e-7, 1) * each for each in (2, 1, 1)], {}),
    "near_zero_start": (1e-30, 1, 1, {}),
    "tiny_units": (1e-30, 2e-30, 1e-30, {}),
    "huge_units": (1e25, 2e25, 1e25, {}),
    "loose_bounds": (2, 1, 1, {"lower": -1e15, "upper": 1e15}),
    "start_on_the_bounds": (0, np.resize([-3, -1, 0.2], GENES), 1, {"lower": 0}),
    "small_start_with_active_bounds": (1e-4, np.resize([-1, 1], GENES), 1, {"lower": 0}),
}


@pytest.mark.parametrize("name", SCALE_CASES)
def test_it_converges_at_any_scale(name):
    value, optimum, units, bounds = SCALE_CASES[name]
    expected = np.maximum(optimum, bounds.get("lower", -np.inf))
    for seed in range(3):
        state = create_state(FIXED, value, seed, **bounds)
        for _ in range(3):
            state, _ = run_search(FIXED, state, optimum=optimum, units=units)
        assert np.abs((np.asarray(state.best.row) - expected) / units).max() < 0.05


def test_it_reaches_an_optimum_just_inside_a_bound():
    for seed in range(3):
        state = create_state(FIXED, 0.5, seed, lower=0)
        for _ in range(5):
            state, _ = run_search(FIXED, state, optimum=3e-9, units=1e-9)
        np.testing.assert_allclose(state.best.row, 3e-9, rtol=0.01)


def test_genes_with_a_scale_of_zero_do_not_affect_the_others():
    """Traced equal bounds give such a scale."""
    state = create_state(FIXED, 2.0)
    lower, upper = (np.float32(np.where(IS_GATE, 2, bound)) for bound in (-np.inf, np.inf))
    state = state.replace_constants(space=SearchSpace(np.float32(~IS_GATE), lower, upper))
    population = state.population._replace(rows=jnp.where(IS_GATE[None], 2, state.population.rows))
    state, _ = run_search(FIXED, state.replace_strategy(population=population))
    np.testing.assert_allclose(state.best.row, np.where(IS_GATE, 2, 1), atol=1e-2)


@with_and_without_rescoring
@pytest.mark.parametrize("plateau_width", [0.25, 2])
def test_it_descends_a_step_function(optimizer, plateau_width):
    for seed in range(3):
        state = create_state(optimizer, 8.0, seed)
        state, first_scores = run_search(optimizer, state, plateau_width=plateau_width)
        _, scores = run_search(optimizer, state, plateau_width=plateau_width)
        assert scores[-1] < 0.03 * first_scores[0]


@with_and_without_rescoring
def test_it_ignores_failed_members(optimizer):
    assert compute_error(run_search(optimizer, create_state(optimizer), failures=0.3)[0]) < 1e-3


def test_a_small_population_does_not_mistake_a_chance_elite_for_divergence():
    optimizer = create_optimizer(8, False)
    starts = (optimizer.init(seed, np.zeros(GENES, np.float32)) for seed in range(5))
    assert max(compute_error(run_search(optimizer, state)[0]) for state in starts) < 0.05


@with_and_without_rescoring
@pytest.mark.parametrize("changes", [{"failures": 0.999}, {"factor": 0}, {"factor": -1}])
def test_it_stays_finite_on_failures_on_a_constant_and_without_a_minimum(optimizer, changes):
    state, _ = run_search(optimizer, create_state(optimizer), **changes)
    assert all(
        np.isfinite(leaf).all() for leaf in jax.tree.leaves(state.strategy.internal.operators)
    )
    assert np.isfinite(state.population.rows).all()


@with_and_without_rescoring
def test_it_converges_with_half_of_the_genes_on_a_bound(optimizer):
    optimum = np.where(np.arange(GENES) % 2, 2, 0.5)
    errors = []
    for seed in range(4):
        state = create_state(optimizer, seed=seed, lower=-1, upper=1)
        for _ in range(2):
            state, _ = run_search(optimizer, state, optimum=optimum)
        errors.append(compute_error(state, np.minimum(optimum, 1)))
        assert np.abs(state.population.rows).max() <= 1
    # One gene that stays on a bound by mistake makes an error of 8e-4.
    assert max(errors) < 1e-4


@with_and_without_rescoring
def test_a_steep_block_of_genes_gets_a_lower_block_scale(optimizer):
    steep = np.arange(GENES) >= 256
    state, scores = run_search(
        optimizer, create_state(optimizer), curvatures=np.where(steep, 100, 1)
    )
    block_scales = state.strategy.internal.operators.mutation.block_scales
    assert block_scales[2] < block_scales[:2].min() / 3
    assert scores[-1] < 1e-7 * scores[0]


def test_it_follows_an_optimum_that_moves_after_convergence():
    state, _ = run_search(RESCORED, run_search(RESCORED, create_state(RESCORED))[0])
    assert compute_error(state) < 1e-10
    assert compute_error(run_search(RESCORED, state, optimum=2)[0], 2) < 1e-2


def test_stagnation_resets_sigma():
    state, _ = run_search(FIXED, create_state(FIXED, 1.0))  # Nothing can beat this start.
    internal, sigmas = state.strategy.internal, []
    for count in (0, 50):  # so that the runs end 0 and 50 generations after a reset
        mutation = internal.operators.mutation._replace(stagnation_count=jnp.int32(count))
        changed = internal._replace(operators=internal.operators._replace(mutation=mutation))
        after, _ = run_search(FIXED, state.replace_strategy(internal=changed))
        sigmas.append(after.strategy.internal.operators.mutation.sigma)
    assert sigmas[0] > 0.1 > 1e-3 > sigmas[1]


def test_under_noise_a_budget_helps_and_is_not_needed():
    def compute_final_error(budget):
        return compute_error(
            run_search(RESCORED, create_state(RESCORED, budget=budget), noise=1)[0]
        )

    unplanned, planned, overrun = map(
        compute_final_error, (None, 32 * GENERATIONS, 16 * GENERATIONS)
    )
    assert max(planned, overrun) < unplanned < 0.1


def test_the_smallest_population_learns_under_vmap_with_an_optax_guide():
    def compute_last_score(rate):
        needs_value = optax.contrib.reduce_on_plateau(factor=0.9, patience=50)
        optimizer = create_optimizer(4, False, optax.chain(optax.adam(rate), needs_value))
        return _run_search.__wrapped__(optimizer, optimizer.init(0, jnp.zeros(3)), SPHERE)[1][-1]

    assert np.all(jax.jit(jax.vmap(compute_last_score))(jnp.array([0.01, 0.03])) < 1e-2)


def test_a_guide_must_be_an_optax_optimizer():
    with pytest.raises(TypeError, match="guide must be an optax optimizer"):
        guided_mutation(optax.adam)


def test_a_guide_with_a_line_search_is_rejected_by_name(lenient):
    optimizer = create_optimizer(4, False, optax.lbfgs())
    with pytest.raises(TypeError, match="guide must work with update"):
        jax.eval_shape(lambda: optimizer.step(optimizer.init(0, jnp.ones(3)), jnp.sum))
