"""The surrogate strategy's two halves, with any number of rows in any order."""

import functools

import jax
import numpy as np
import pytest
from scipy.optimize import lsq_linear

import jaxevo
from jaxevo.core.contracts import Scores
from jaxevo.strategies.surrogate import NO_TICKET, SurrogateStrategy
from jaxevo.strategies.surrogate.phases import GENETIC, GLOBAL, LINES

GENE_COUNT, BOUND = 4, 5.0
STRATEGY = SurrogateStrategy(jaxevo.adaptive().strategy)
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(GENE_COUNT, GENE_COUNT)))[0]
OPTIMUM, START = np.array([1.0, -2.0, 0.5, 3.0]), np.array([-3.0, 2.0, 1.5, -1.0])


@pytest.fixture(autouse=True)
def enable_float64(optimized):
    with jax.enable_x64(True):
        yield


def compute_ellipsoid(x, optimum=OPTIMUM):
    return np.sum(np.logspace(0, 6, GENE_COUNT) * (ROTATION @ (x - optimum)) ** 2)


def compute_rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def compute_rastrigin(x):
    return np.sum((x - OPTIMUM) ** 2 + 10 * (1 - np.cos(2 * np.pi * (x - OPTIMUM))))


@functools.partial(jax.jit, static_argnums=2)
def propose_rows(state, seed, count):
    keys = jax.random.split(jax.random.key(seed), 5)
    rows, tickets, new = STRATEGY.propose_rows(keys, state.strategy, state.context, count)
    return rows, tickets, state.replace(strategy=new)


@jax.jit
def learn_rows(state, seed, rows, fitness, tickets, is_valid):
    arguments = state.context, rows, Scores(fitness, {}), tickets, is_valid
    new = STRATEGY.learn_rows(jax.random.key(seed), state.strategy, *arguments)
    return state.replace(strategy=new)


class JobQueue:
    """Asks for one row at a time, and tells up to four with a validity mask."""

    def __init__(self, objective, start=START, unit=1.0):
        bounds = {"lower": -BOUND * unit * np.ones(GENE_COUNT), "upper": BOUND * unit * np.ones(4)}
        optimizer = jaxevo.Optimizer(4, STRATEGY, rescore=False, **bounds)
        self.state, self.objective = optimizer.init(0, start * unit), objective
        self.pending, self.rows, self.scores, self.phases, self.call_count = [], [], [], set(), 0

    @property
    def best_fitness(self):
        return float(self.state.best.fitness)

    def ask(self):
        self.call_count += 1
        rows, tickets, self.state = propose_rows(self.state, self.call_count, 1)
        self.pending.append((np.asarray(rows[0]), int(tickets[0])))
        search = self.state.strategy.internal.search
        self.phases.add(GENETIC if search.is_handed_over else int(search.phase))

    def tell(self, jobs, size=4):
        self.call_count += 1
        rows, fitness = np.full((size, GENE_COUNT), 1e9), np.full(size, -1e9)  # in the padding
        tickets, is_valid = np.zeros(size, np.int32), np.arange(size) < len(jobs)
        for index, (row, ticket) in enumerate(jobs):
            rows[index], fitness[index], tickets[index] = row, self.objective(row), ticket
            self.rows.append(row)
            self.scores.append(fitness[index])
        self.state = learn_rows(self.state, self.call_count, rows, fitness, tickets, is_valid)

    def run(self, evaluations, worker_count=1, target=-np.inf):
        generator = np.random.default_rng(0)
        while len(self.rows) < evaluations and self.best_fitness > target:
            while len(self.pending) < worker_count:
                self.ask()
            count = generator.integers(1, min(worker_count, 3) + 1)
            self.tell(
                [self.pending.pop(generator.integers(len(self.pending))) for _ in range(count)]
            )
        return self


@pytest.mark.parametrize(
    ("objective", "worker_count", "evaluations"),
    [
        (compute_ellipsoid, 1, 200),
        (compute_ellipsoid, 8, 350),
        (compute_rosenbrock, 1, 700),
        (compute_rosenbrock, 8, 1200),
        (compute_rastrigin, 8, 600),
    ],
)
def test_converges_with_scores_in_any_order(objective, worker_count, evaluations):
    queue = JobQueue(objective).run(evaluations, worker_count, target=1e-8)
    assert queue.best_fitness <= 1e-8
    assert queue.best_fitness == min(queue.scores) == objective(np.asarray(queue.state.best.row))
    np.testing.assert_array_equal(queue.rows[0] if worker_count == 1 else START, START)
    np.testing.assert_array_equal(queue.state.fitness, np.sort(queue.scores)[:4])
    assert len(np.unique(queue.rows, axis=0)) == len(queue.rows)
    assert np.abs(queue.rows).max() <= BOUND
    assert (LINES in queue.phases) == (objective is compute_rastrigin) or len(queue.rows) < 50


@pytest.mark.parametrize("evaluations", [0, 30, 70])
def test_pending_rows_are_never_repeated(evaluations):
    queue = JobQueue(compute_rastrigin).run(evaluations)
    for _ in range(100):
        queue.ask()
    rows = [row for row, _ in queue.pending] + queue.rows
    assert len(np.unique(rows, axis=0)) == len(rows)
    assert np.abs(rows).max() <= BOUND


@pytest.mark.parametrize(("trial_count", "evaluations"), [(3, 200), (200, 100), (600, 100)])
def test_starts_from_any_number_of_trials(trial_count, evaluations):
    queue = JobQueue(compute_ellipsoid)
    trials = np.random.default_rng(1).uniform(-BOUND, BOUND, (trial_count, GENE_COUNT))
    queue.tell([(row, NO_TICKET) for row in trials], size=600)
    assert queue.best_fitness == min(queue.scores)
    assert queue.state.population.rows.shape == (4, GENE_COUNT)
    assert queue.run(trial_count + evaluations, target=1e-8).best_fitness <= 1e-8


def test_masked_rows_change_nothing():
    queue = JobQueue(compute_rosenbrock).run(30)
    before = queue.state
    queue.tell([])
    jax.tree.map(np.testing.assert_array_equal, queue.state, before)


def test_finds_a_minimum_on_the_bounds_of_a_narrow_valley():
    optimum = np.array([7.0, -2.0, 0.5, 3.0])
    queue = JobQueue(functools.partial(compute_ellipsoid, optimum=optimum)).run(200)
    weights = np.logspace(0, 3, GENE_COUNT)[:, None] * ROTATION
    expected = lsq_linear(weights, weights @ optimum, (-BOUND, BOUND), method="bvls").x
    assert queue.state.best.row[0] == BOUND
    np.testing.assert_allclose(queue.state.best.row, expected, atol=1e-5)


def test_is_independent_of_the_units_of_genes_and_fitness():
    unit = 2.0 ** np.array([-40, 0, 30, 7])
    plain = JobQueue(compute_rosenbrock).run(60)
    scaled = JobQueue(lambda x: 2.0**-200 * compute_rosenbrock(x / unit), unit=unit).run(60)
    np.testing.assert_allclose(scaled.rows / unit, plain.rows, rtol=1e-6)


def test_survives_random_failures_and_a_failing_region():
    generator = np.random.default_rng(2)

    def compute_or_fail(x):
        return np.inf if generator.random() < 0.2 or x[0] > 2 else compute_ellipsoid(x)

    assert JobQueue(compute_or_fail).run(400, 4, target=1e-8).best_fitness <= 1e-8


def test_refines_a_start_in_a_narrow_basin():
    def compute_well(x):
        return 1 - np.exp(-1e5 * np.sum(np.cumsum(x - OPTIMUM) ** 2))

    queue = JobQueue(compute_well, OPTIMUM + 3e-4).run(400, 4, target=1e-8)
    assert queue.best_fitness <= 1e-8


def test_leaves_a_plateau():
    queue = JobQueue(lambda x: min(np.floor(np.sum((ROTATION @ (x - OPTIMUM)) ** 2)), 20.0))
    assert queue.run(600, 4, target=0).best_fitness == 0


def test_genetic_search_continues_although_rows_are_lost():
    queue = JobQueue(lambda x: compute_rastrigin(OPTIMUM + ROTATION @ (x - OPTIMUM)))
    while GENETIC not in queue.phases:
        queue.run(len(queue.rows) + 100, 4)
    assert GLOBAL in queue.phases
    assert len(queue.rows) < 3000
    fitness = queue.state.strategy.internal.handover.genetic.fitness
    for _ in range(10):
        queue.pending.clear()
        queue.run(len(queue.rows) + 20, 4)
    assert np.median(queue.state.strategy.internal.handover.genetic.fitness) < np.median(fitness)
    assert queue.best_fitness == min(queue.scores)


def test_generations_return_the_announced_rows_while_the_lookahead_changes():
    optimizer = jaxevo.Optimizer(4, STRATEGY, rescore=False, lower=-BOUND, upper=BOUND)
    ahead = optimizer.replace(strategy=STRATEGY.set_lookahead(10))
    state, announced, scored = optimizer.init(0, START), [], []
    for generation in range(100):
        current = optimizer if 20 <= generation < 25 else ahead
        rows, state = current.ask(state)
        upcoming, is_valid = current.strategy.get_upcoming_rows(state.strategy, state.context)
        assert int(is_valid.sum()) == current.strategy.lookahead
        announced += enumerate(np.asarray(upcoming), 4 * generation + 4)
        scored += list(np.asarray(rows))
        state, _ = current.tell(state, rows, [*map(compute_ellipsoid, scored[-4:])])
    assert all(np.array_equal(scored[index], row) for index, row in announced if index < 400)
    assert len(np.unique(scored, axis=0)) == 400
    assert state.best.fitness < 1e-8
