"""Typed leaves through every interface: they work, or are refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import jaxevo
from jaxevo import binary, choice, integer, permutation, real
from jaxevo.benchmarking import Problem

DISCRETE = {
    "bits": binary(6),
    "name": choice(["a", None, (1, 2)]),
    "order": permutation(5),
    "rate": choice([0.5, 0.0, 2]),
    "size": integer(-9, 9, 2),
}
MIXED = DISCRETE | {"step": real(1e-6, 1, log=True), "weights": jnp.ones(2)}
SEARCHES = {
    "discrete": (DISCRETE, jaxevo.adaptive()),
    "mixed": (MIXED, jaxevo.adaptive()),
    "published": (DISCRETE, jaxevo.published(16)),
}


def compute_cost(x):
    count = jnp.sum(~x["bits"]) + jnp.where(x["name"] == 2, 0, 1) + abs(x["size"] - 9).sum()
    cost = (count + abs(x["order"] - jnp.array([3, 0, 4, 1, 2])).sum()).astype(float)
    cost += x["rate"].astype(float)
    if "step" in x:
        cost += (jnp.log10(x["step"]) + 4) ** 2 + jnp.sum((x["weights"] + 1) ** 2).astype(float)
    return cost


def check_members(members):
    members = jax.device_get(members)
    assert (members["bits"].dtype, members["size"].dtype) == (bool, np.int32)
    assert (np.sort(members["order"]) == np.arange(5)).all()
    assert (abs(members["size"]) <= 9).all()
    assert np.isin(members["name"], [0, 1, 2]).all()
    assert np.isin(members["rate"], [0.5, 0, 2]).all()


def assert_equal_trees(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("name", SEARCHES)
def test_search_reaches_the_optimum_and_resumes_exactly(name, tmp_path, optimized):
    (params, optimizer), options = SEARCHES[name], {"key": 0, "checkpoint_dir": tmp_path}
    whole = jaxevo.minimize(compute_cost, params, optimizer, key=0, generations=400)
    assert whole.fitness < 1e-3
    assert whole.fitness == pytest.approx(float(compute_cost(whole.best)), abs=1e-6)
    check_members(optimizer.population(whole.state)[0])

    part = jaxevo.minimize(compute_cost, params, optimizer, generations=5, **options)
    resumed = jaxevo.minimize(compute_cost, params, optimizer, generations=400, **options)
    continued = jaxevo.minimize(
        compute_cost, part.best, optimizer, state=part.state, generations=395
    )
    for result in (resumed, continued):
        assert_equal_trees(result.state.strategy, whole.state.strategy)
    other = params | {"name": choice([None, "a", (1, 2)])}
    with pytest.raises(ValueError, match="typed leaf 'name' was"):
        jaxevo.minimize(compute_cost, other, optimizer, generations=400, **options)
    with pytest.raises(ValueError, match="state has the typed leaves"):
        jaxevo.minimize(compute_cost, other, optimizer, state=part.state, generations=1)


@pytest.mark.parametrize("name", ["discrete", "published"])
def test_ask_and_tell_equal_step_in_any_order(name):
    params, optimizer = SEARCHES[name]
    stepped = told = optimizer.init(0, params)
    for _ in range(3):
        stepped, _ = optimizer.step(stepped, compute_cost)
        candidates, told = optimizer.ask(told)
        check_members(candidates)
        candidates = jax.tree.map(lambda x: np.asarray(x)[::-1], candidates)
        fitness = jax.vmap(compute_cost)(candidates)
        asked, (told, _) = told, optimizer.tell(told, candidates, fitness)
    np.testing.assert_allclose(np.sort(told.fitness), np.sort(stepped.fitness), 1e-5)
    for leaf, value in (("order", 0), ("size", 10), ("size", 0.5), ("rate", 0.25)):
        invalid = candidates | {leaf: np.full(candidates[leaf].shape, value)}
        with pytest.raises(ValueError, match="not in the domain"):
            optimizer.tell(asked, invalid, fitness)


@pytest.mark.parametrize("name", ["discrete", "mixed"])
def test_host_objective_gets_options_and_python_scalars(name, tmp_path):
    params, seen = SEARCHES[name][0] | {"depth": integer(1, 3), "flag": binary()}, []

    def compute_host_cost(x):
        seen.append(x)
        return (x["name"] != (1, 2)) + x["rate"] + len(range(x["depth"])) + x["flag"]

    result = jaxevo.minimize(compute_host_cost, params, key=0, generations=12, map=map)
    assert {x["name"] for x in seen} == {"a", None, (1, 2)}
    assert {(type(x["depth"]), type(x["flag"])) for x in seen} == {(int, bool)}
    assert compute_host_cost(result.best) == result.fitness == 1
    for start in (params, result.best, None):
        more = jaxevo.minimize(compute_host_cost, start, state=result.state, generations=1, map=map)
        assert more.best["name"] == (1, 2)
    jaxevo.save_weights(tmp_path / "best", result.best)
    loaded = jaxevo.load_weights(tmp_path / "best", like=params)
    assert compute_host_cost(loaded) == 1
    assert loaded["order"].tolist() == result.best["order"].tolist()


@pytest.mark.parametrize(
    ("params", "optimizer"),
    [
        ((binary(4), choice([*"abc"]), permutation(4)), None),
        ((integer(0, 9), integer(0, 9), integer(0, 9)), None),
        ((binary(4), choice([*"abc"]), permutation(4)), jaxevo.published(8)),
    ],
)
def test_small_budget_is_not_spent_on_duplicates(params, optimizer):
    optimizer = (optimizer or jaxevo.adaptive()).replace(rescore=False)
    state, seen = optimizer.init(0, params), []
    while len(seen) < 200:
        candidates, state = optimizer.ask(state)
        rows = np.column_stack(jax.device_get(candidates))
        seen += map(tuple, rows.tolist())
        state, _ = optimizer.tell(state, candidates, rows.sum(1))
    assert len(set(seen)) >= 0.98 * len(seen)


def test_restarts_add_groups_and_keep_the_best_under_rescoring():
    optimizer = jaxevo.adaptive(16)

    def step(state, _):
        state, info = optimizer.step(state, lambda x: x.sum(), lineage=True)
        return state, info

    _, history = jax.lax.scan(step, optimizer.init(0, binary(8, initial=True)), length=100)
    assert sorted(set(history["groups"].tolist())) == [1, 4, 16]
    assert (np.diff(history["best_fitness"]) <= 0).all()
    assert history["best_fitness"][-1] == 0
    assert history["parent_indices"].shape == (100, 16)


def test_outage_under_rescoring_loses_no_member():
    optimizer = jaxevo.adaptive()
    state, _ = optimizer.step(optimizer.init(0, DISCRETE), compute_cost)
    after, _ = optimizer.step(state, lambda x: jnp.nan * x["rate"])
    assert_equal_trees(optimizer.best(after), optimizer.best(state))
    assert_equal_trees(after.population.rows, state.population.rows)


@pytest.mark.parametrize("name", ["discrete", "mixed"])
def test_mesh_gives_the_same_search(name):
    params, optimizer = SEARCHES[name]
    results = []
    for mesh in (None, Mesh(np.array(jax.devices()[:2]), ("genes",))):
        sharded = optimizer.replace(mesh=mesh, rescore=False)
        state = sharded.init(0, params)
        for _ in range(3):
            state, _ = sharded.step(state, compute_cost)
        results.append(sharded.population(state))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-6), *results)


def test_mask_freezes_a_typed_leaf_and_bounds_apply_to_plain_arrays():
    params = {"fixed": choice(["a", "b"], initial="b"), "n": integer(-9, 9), "w": jnp.ones(2)}
    optimizer = jaxevo.adaptive(mask=lambda name: name != "fixed", lower=0.5)
    result = jaxevo.minimize(
        lambda x: x["n"] + x["w"].sum(), params, optimizer, key=0, generations=40, map=map
    )
    assert (result.best["fixed"], result.best["n"]) == ("b", -9)
    np.testing.assert_allclose(result.best["w"], 0.5)


def test_leaves_with_one_value_are_searched_as_constants():
    params = integer(3, 3), choice(["a"]), permutation(1), real(2, 2), real(0, 1)
    for space in (params, params[:3]):
        result = jaxevo.minimize(lambda x: x[-1].sum(), space, key=0, generations=30)
        assert [x.sum() for x in result.best[:4]] == [3, 0, 0, 2][: len(space)]
        assert result.fitness < 1e-3


def test_large_plain_array_mixes_with_typed_leaves():
    params = {"n": integer(0, 20, 2), "use": binary(3), "w": jnp.ones(300)}

    def compute_loss(x):
        return jnp.mean(x["w"] ** 2) + (abs(x["n"] - 3).sum() + jnp.sum(~x["use"])).astype(float)

    assert jaxevo.minimize(compute_loss, params, key=0, generations=400).fitness < 0.3


def test_own_operators_are_repaired():
    def add_noise(key, genes):
        return genes + 3 * jax.random.normal(key, genes.shape)

    optimizer = jaxevo.genetic(8, lambda key, a, b: ((a + b) / 2, a - b), add_noise)
    check_members(optimizer.ask(optimizer.init(0, DISCRETE))[0])


def test_init_population_takes_arrays_like_the_typed_leaves():
    optimizer = jaxevo.published(16)
    members, _ = optimizer.population(optimizer.init(0, DISCRETE))
    state = optimizer.init_population(1, members, jnp.arange(16.0), like=DISCRETE)
    assert_equal_trees(optimizer.population(state), (members, jnp.arange(16.0)))
    with pytest.raises(ValueError, match="not in the domain"):
        optimizer.init_population(1, members | {"order": 0 * members["order"]}, like=DISCRETE)


def test_bench_runs_typed_problems():
    problem = Problem(lambda x: x.sum(), binary(12, initial=True), optimum=0)
    report = jaxevo.bench({"a": jaxevo.adaptive()}, {"ones": problem}, seeds=2, evaluations=400)
    assert np.all(report.runs[0].fitness[..., -1] == 0)


def test_weights_of_a_traced_run_load_into_the_space(tmp_path):
    optimizer = jaxevo.published(16)
    best = jax.tree.map(lambda x: x[3], optimizer.population(optimizer.init(0, DISCRETE))[0])
    jaxevo.save_weights(tmp_path / "best", best)
    assert_equal_trees(jaxevo.load_weights(tmp_path / "best", like=DISCRETE), best)
    with pytest.raises(ValueError, match="'size'"):
        jaxevo.load_weights(tmp_path / "best", like=DISCRETE | {"size": integer(20, 30, 2)})
    with pytest.raises(TypeError, match=r"Save result\.best"):
        jaxevo.save_weights(tmp_path / "space", DISCRETE)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (jaxevo.mirrored(), "mirrored and low_rank cannot"),
        (jaxevo.published(encoding=jaxevo.low_rank(1)), "mirrored and low_rank cannot"),
        (jaxevo.adaptive(dtype=jnp.bfloat16), "bfloat16 cannot"),
        (jaxevo.adaptive(lower=0), "lower cannot apply to binary"),
        (jaxevo.adaptive(scale=1), "scale cannot apply to binary"),
        (jaxevo.adaptive(guide=optax.sgd(1)), "needs a real gene"),
    ],
)
def test_unsupported_setting_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        optimizer.init(0, binary(4))


def test_unsupported_interface_is_refused():
    optimizer = jaxevo.published(16)
    with pytest.raises(TypeError, match="as_optax cannot search typed leaves"):
        jaxevo.as_optax(optimizer, 0).init(DISCRETE)
    with pytest.raises(ValueError, match="typed leaves has no search distribution"):
        optimizer.get_distribution(optimizer.init(0, DISCRETE))
    with pytest.raises(TypeError, match="like="):
        optimizer.init_population(0, DISCRETE)


def test_validated_start_is_returned_with_its_own_score():
    result = jaxevo.minimize(
        lambda x: x.sum(),
        binary(8, initial=True),
        key=0,
        generations=10,
        validate=lambda x: -x.sum(),
    )
    assert (result.best.sum(), result.fitness) == (8, 8)


def test_memory_estimate_takes_typed_leaves():
    small, large = (jaxevo.estimate_memory(jaxevo.adaptive(), binary(n)) for n in (64, 10**5))
    assert large.state - small.state >= 64 * 4 * (10**5 - 64)
