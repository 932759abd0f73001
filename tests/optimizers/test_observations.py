"""`RunningStatistics` in params, merged from an objective's `Observed`, in every interface."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo import Observed, RunningStatistics

DATA = np.array([[1, 30], [2, 10], [4, 50]], np.float32)
MESH = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("members",))
OPTIMIZERS = {
    "published": jaxevo.published(7),
    "chunks": jaxevo.published(7, chunk_size=3),
    "mesh": jaxevo.published(7, mesh=MESH),
    "mirrored": jaxevo.mirrored(7, chunk_size=2),
    "mirrored-mesh": jaxevo.mirrored(7, mesh=MESH),
    "low-rank": jaxevo.published(7, encoding=jaxevo.low_rank(1)),
}
SMALL = OPTIMIZERS["published"]


def create_params(shape=(2, 2)):
    return {"statistics": RunningStatistics.create(2), "weights": jnp.full(shape, 0.5)}


def get_samples(params):
    return DATA + params["weights"].ravel()[0]


def compute_loss(params):
    inputs = params["statistics"].normalize(get_samples(params))
    return jnp.sum((inputs @ params["weights"] - 1) ** 2)


def observe(params):
    return Observed(compute_loss(params), RunningStatistics.from_samples(get_samples(params)))


def observe_or_fail(params):
    fitness, statistics = observe(params)
    return Observed(jnp.where(params["weights"].ravel()[0] > 0.5, jnp.nan, fitness), statistics)


def assert_trees_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def assert_trees_close(first, second):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4), first, second)


def check_generations(optimizer, params):
    step = jax.jit(lambda state: optimizer.step(state, observe_or_fail)[0])
    state, samples = optimizer.init(0, params), np.zeros((0, 2))
    for generation in range(3):
        candidates, _ = optimizer.ask(state)
        state = step(state)
        best, fitness = optimizer.best(state)
        assert best["statistics"].count == len(samples)
        if generation:
            expected = RunningStatistics(len(samples), samples.mean(0), samples.var(0))
            assert_trees_close(best["statistics"], expected)
        assert_trees_close(candidates["statistics"], best["statistics"])
        assert_trees_equal(optimizer.population(state)[0]["statistics"], best["statistics"])
        np.testing.assert_allclose(compute_loss(jax.device_get(best)), fitness, rtol=1e-4)
        offsets = np.asarray(candidates["weights"]).reshape(state.candidate_count, -1)[:, 0]
        assert 0 < np.sum(offsets > 0.5) < len(offsets) or generation
        samples = np.concatenate([samples, *(DATA + x for x in offsets[offsets <= 0.5])])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_successful_evaluation_is_merged_once_and_one_generation_later(name):
    check_generations(OPTIMIZERS[name], create_params((2, 8)))


def test_the_search_without_stored_genes_merges_too():
    optimizer, params = jaxevo.adaptive(8), create_params((2, 2**18))
    assert not optimizer.init(0, params).spec.encoding.has_genes
    check_generations(optimizer, params)


@pytest.mark.parametrize("name", ["chunks", "mirrored"])
def test_tell_and_a_batched_objective_match_step(name):
    optimizer = OPTIMIZERS[name]
    state = optimizer.init(0, create_params())
    observe_all = jax.jit(jax.vmap(observe_or_fail, (optimizer.in_axes(state),)))
    stepped = told = batched = state
    for order in (slice(None), slice(None, None, -1), slice(None)):
        stepped, _ = optimizer.step(stepped, jax.jit(observe_or_fail))
        batched, _ = optimizer.step(batched, observe_all, batched=True)
        candidates, told = optimizer.ask(told)
        candidates = candidates | {"weights": candidates["weights"][order]}
        told, _ = optimizer.tell(told, candidates, observe_all(candidates))
    assert optimizer.best(stepped)[0]["statistics"].count > 0
    for other in (told, batched):
        assert_trees_close(other.observations, stepped.observations)


def test_best_keeps_its_statistics_through_failures():
    def objective(params, failed):
        fitness, statistics = observe(params)
        is_failed = jnp.all((params["weights"] == failed) | jnp.isnan(failed))
        return Observed(jnp.where(is_failed, jnp.nan, fitness), statistics), {"loss": fitness}

    step = jax.jit(lambda state, failed: SMALL.step(state, objective, failed, has_aux=True))
    state, counts = SMALL.init(0, create_params()), []
    for failure in ("none", "all", "none", "none", "best", "best", "none"):
        value = {"none": jnp.inf, "all": jnp.nan, "best": SMALL.best(state)[0]["weights"]}[failure]
        state, info = step(state, jnp.zeros((2, 2)) + value)
        best, fitness = SMALL.best(state)
        np.testing.assert_allclose([compute_loss(best), info["loss"]], fitness, rtol=1e-4)
        counts.append(int(best["statistics"].count))
    assert counts[:4] == [0, 0, 42, 84]


def test_statistics_are_never_searched_and_stay_fixed_with_a_plain_fitness():
    params = create_params() | {"statistics": RunningStatistics.from_samples(DATA)}
    optimizer = jaxevo.published(7, mask=jax.tree.map(lambda _: True, params), rescore=False)
    result = jaxevo.minimize(compute_loss, params, optimizer, key=0, generations=3)
    assert result.state.spec.gene_count == 4
    assert_trees_equal(result.best["statistics"], params["statistics"])


@pytest.mark.parametrize(("name", "map"), [("chunks", None), ("mirrored", None), ("chunks", map)])
def test_minimize_hands_out_consistent_models_and_resumes_exactly(name, map, tmp_path):
    optimizer, results = OPTIMIZERS[name].replace(budget=1000), []

    def run(generations, params=None, **options):
        options = {"key": 0, "map": map, "every": 2, "validate": jax.jit(observe)} | options
        params = params or create_params()
        return jaxevo.minimize(observe, params, optimizer, generations=generations, **options)

    whole = run(6, callback=results.append)
    per_generation = len(DATA) * whole.state.candidate_count
    for result in [*results, whole]:
        np.testing.assert_allclose(compute_loss(result.best), result.fitness, rtol=1e-4)
        np.testing.assert_allclose(compute_loss(result.best), result.validation, rtol=1e-4)
        latest = optimizer.best(result.state)[0]["statistics"]
        assert latest.count == (result.generations - 1) * per_generation

    first = run(4, checkpoint_dir=tmp_path)
    loaded = jaxevo.load(tmp_path, optimizer.init(0, create_params()))
    assert_trees_equal(loaded.observations, first.state.observations)
    resumed = run(6, checkpoint_dir=tmp_path)
    assert_trees_equal((resumed.best, resumed.history), (whole.best, whole.history))
    for result in (resumed, run(2, first.best, state=first.state, key=None)):
        assert_trees_equal(result.state.observations, whole.state.observations)


def test_a_start_that_normalization_makes_worse_is_returned_with_its_own_statistics():
    def objective(params):
        fitness, statistics = observe(params)
        return Observed(fitness + 1e6 * params["statistics"].count, statistics)

    result = jaxevo.minimize(objective, create_params(), SMALL, key=0, generations=3)
    assert_trees_equal(result.best, create_params())
    np.testing.assert_allclose(result.fitness, compute_loss(result.best), rtol=1e-5)


def test_several_statistics_are_merged_in_order_and_saved_with_the_weights(tmp_path):
    params = create_params() | {"rewards": [RunningStatistics.create(())]}

    def objective(params):
        fitness, statistics = observe(params)
        return Observed(fitness, (RunningStatistics.from_samples(jnp.array([2, 4])), statistics))

    best = jaxevo.minimize(objective, params, SMALL, key=0, generations=2).best
    assert_trees_close(best["rewards"][0], RunningStatistics(28, 3, 1))
    jaxevo.save_weights(tmp_path / "best", best)
    for like in (None, params):
        assert_trees_equal(jaxevo.load_weights(tmp_path / "best", like), best)
    memory = jaxevo.estimate_memory(SMALL, params, objective)
    assert memory.state > jaxevo.estimate_memory(SMALL, {"weights": params["weights"]}).state


@pytest.mark.parametrize("map", [None, map])
@pytest.mark.parametrize(
    ("statistics", "options", "message"),
    [
        (None, {}, "Observed has 1 RunningStatistics, but params has 0"),
        (RunningStatistics.create(3), {}, "must have a count of shape"),
        (RunningStatistics.create(2), {"rescore": False}, "cannot go with rescore=False"),
        (RunningStatistics(0, DATA[0], DATA[0]), {}, "must hold arrays of one dtype"),
        (RunningStatistics(DATA[0], DATA[0], DATA[0]), {}, "must have a scalar count"),
    ],
)
def test_statistics_that_cannot_be_merged_are_refused(statistics, options, message, map):
    def objective(params):
        return Observed(params["weights"].sum(), RunningStatistics.from_samples(DATA))

    params, optimizer = create_params() | {"statistics": statistics}, SMALL.replace(**options)
    with pytest.raises(ValueError, match=message):
        jaxevo.minimize(objective, params, optimizer, key=0, generations=1, map=map)


def test_misplaced_outputs_are_refused():
    state = SMALL.init(0, create_params())
    with pytest.raises(TypeError, match="must return a pair"):
        SMALL.step(state, observe, has_aux=True)
    with pytest.raises(TypeError, match="must hold RunningStatistics"):
        SMALL.step(state, lambda params: Observed(compute_loss(params), DATA))
    candidates, state = SMALL.ask(state)
    with pytest.raises(ValueError, match=r"count of shape \(14,\)"):
        SMALL.tell(state, candidates, Observed(np.ones(14), RunningStatistics.from_samples(DATA)))


def test_as_optax_reads_the_given_statistics_and_refuses_observed():
    transformation, params = jaxevo.as_optax(SMALL, 0), create_params()
    state = transformation.init(params)
    params["statistics"] = RunningStatistics.from_samples(DATA)
    with pytest.raises(TypeError, match="as_optax cannot merge"):
        transformation.update(None, state, params, value_fn=observe)
    _, state = transformation.update(None, state, params, value_fn=compute_loss)
    best, fitness = SMALL.best(state.search)
    assert_trees_equal(best["statistics"], params["statistics"])
    np.testing.assert_allclose(compute_loss(best), fitness, rtol=1e-5)
