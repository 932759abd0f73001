import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.benchmarking import EvosaxOptimizer, HostOptimizer, Problem, pycma
from jaxevo.common.running_statistics import Observed, RunningStatistics
from tests.benchmarking.common import COUNTER, START, Stepper, problem_at

algorithms = pytest.importorskip("evosax.algorithms")
pytest.importorskip("cma")
pytestmark = pytest.mark.usefixtures("lenient")

PEERS = {
    "class": lambda: algorithms.CMA_ES,
    "partial": lambda: functools.partial(algorithms.DifferentialEvolution, population_size=7),
    "several means": lambda: functools.partial(algorithms.SV_CMA_ES, 4, num_populations=2),
    "pycma": lambda: pycma(population_size=5),
}


@pytest.mark.parametrize("name", PEERS)
def test_hitting_times_equal_the_objectives_own_log_and_bounds_hold(name):
    points = []

    def score_on_host(x):
        points.append(np.array(x))
        return np.float32(3 - np.sum((x - 0.9) ** 2))

    def objective(params):
        x, output = jnp.append(params["a"], params["b"]), jax.ShapeDtypeStruct((), jnp.float32)
        return jax.pure_callback(score_on_host, output, x, vmap_method="sequential")

    start = {"a": np.zeros(1, np.float32), "b": np.float32(-0.5)}
    problem = Problem(objective, start, lower=-1, upper=1, optimum=3, maximize=True)
    report = jaxevo.bench({name: PEERS[name]()}, {"p": problem}, evaluations=201, seeds=1)

    assert np.abs(points).max() <= 1
    assert len(points) < 201 + 20
    gaps = 3.0 - np.float32([3 - np.sum((x - 0.9) ** 2) for x in points[:201]]).astype(float)
    targets = report.targets[report.targets > 1e-6]  # float32 resolves no less beside 3
    expected = [next(iter(np.flatnonzero(gaps <= target) + 1), np.inf) for target in targets]
    assert report.compute_hitting_times(name, "p")[0, 0, : len(targets)].tolist() == expected
    assert gaps.min() < 0.05


def test_params_replace_defaults_and_an_unknown_one_is_named():
    def run_bench(**params):
        optimizer = EvosaxOptimizer(algorithms.SimpleES, 4, params)
        return jaxevo.bench({"a": optimizer}, {"p": problem_at(9)}, evaluations=4, seeds=2)

    np.testing.assert_allclose(run_bench(std_init=1e-4).runs[0].fitness, 9, atol=1e-3)
    with pytest.raises(ValueError, match=r"'sigma', but those of SimpleES are: .*std_init"):
        run_bench(sigma=1)


def test_a_host_optimizer_restarts_when_it_stops_and_is_told_failures_as_inf():
    setups, told = [], []

    class Restarting(Stepper):
        def __init__(self, setup):
            super().__init__(setup)
            setups.append(setup)

        def tell(self, points, scores):
            told.extend(scores)

        def stop(self):
            return True

    problem = Problem(lambda x: jnp.where(x[0] < 5, x[0], jnp.nan), dimension=1, lower=3, upper=5)
    jaxevo.bench({"a": HostOptimizer(Restarting)}, {"p": problem}, evaluations=8, seeds=1)
    assert [(x.restart_count, x.evaluations) for x in setups] == [(0, 8), (1, 5), (2, 2)]
    assert len({x.seed for x in setups}) == len({x.start.item() for x in setups}) == 3
    assert (setups[0].lower.tolist(), setups[0].upper.tolist()) == ([3], [5])
    assert (told[0], told[2]) == (setups[0].start.item(), np.inf)


def test_under_noise_the_recommended_point_is_validated():
    class Recommending(Stepper):
        def recommend(self):
            return self.position + 0.5

    problem = Problem(lambda x, key: jax.random.normal(key) - x[0], START, validate=jnp.sum)
    optimizers = {"best": HostOptimizer(Stepper), "own": HostOptimizer(Recommending)}
    best, own = jaxevo.bench(optimizers, {"p": problem}, evaluations=100, seeds=1).runs
    np.testing.assert_array_equal(best.fitness[0, 0], best.evaluations // 3 * 3 - 1)
    np.testing.assert_array_equal(own.fitness, best.fitness + 1.5)
    assert best.evaluations[-1] == 100


@pytest.mark.parametrize(
    ("optimizer", "size"),
    [(COUNTER, 8), (functools.partial(algorithms.SimpleES, 4), 4), (HostOptimizer(Stepper), 3)],
    ids=["jaxevo", "evosax", "host"],
)
def test_running_statistics_are_merged_once_a_generation_and_validated_with(optimizer, size):
    def objective(params):
        statistics = RunningStatistics.from_samples(jnp.ones((2, 1)))
        return Observed(-params["x"][0], statistics)

    start = {"x": START, "statistics": RunningStatistics.create(1)}
    problem = Problem(objective, start, validate=lambda params: params["statistics"].count)
    (runs,) = jaxevo.bench({"a": optimizer}, {"p": problem}, evaluations=48, seeds=2).runs
    # The best member was scored with the samples of all generations before the latest.
    np.testing.assert_array_equal(runs.fitness[0, 1], 2 * size * (runs.evaluations // size - 1))


def test_pycma_depends_on_its_seed_alone_and_leaves_numpys_generator():
    problems = {"p": Problem(lambda x: x @ x, dimension=2, lower=-1, upper=np.array([1, 9]))}
    before = np.random.get_state()[1].copy()
    first, second = (
        jaxevo.bench({"a": pycma()}, problems, evaluations=60, seeds=seeds).runs[0].fitness[0]
        for seeds in ([0, 1], [1])
    )
    np.testing.assert_array_equal(first[1], second[0])
    assert first[0, -1] != first[1, -1]
    np.testing.assert_array_equal(np.random.get_state()[1], before)


def test_bad_peers_are_refused_by_name():
    class Flat(Stepper):
        def ask(self):
            return self.position

    problems = {"p": problem_at(9, evaluations=9)}
    with pytest.raises(ValueError, match=r"(?s)points of 1 values, not shape \(1,\).*'a' on"):
        jaxevo.bench({"a": HostOptimizer(Flat)}, problems)
    with pytest.raises(TypeError, match="the class of an evosax algorithm"):
        jaxevo.bench({"a": algorithms.SimpleES(4, jnp.zeros(1))}, problems)
    with pytest.raises(ValueError, match="tolfunn is not one of"):
        pycma(tolfunn=1)


@pytest.mark.parametrize("name", ["class", "pycma"])
@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Problem(jnp.sum, jaxevo.binary(4)), "params has typed leaves"),
        (Problem(jnp.sum, jaxevo.real(0, 1, 4)), "params has typed leaves"),
        (Problem(jnp.sum, START, constraints=jnp.sum), "has constraints"),
        (jaxevo.problems.zdt(1), "has several objectives"),
    ],
)
def test_a_problem_that_a_peer_cannot_search_is_refused_by_name(name, problem, message):
    with pytest.raises(ValueError, match=f"'{name}' cannot run on problem 'p': .*{message}"):
        jaxevo.bench({name: PEERS[name]()}, {"p": problem}, evaluations=100)
