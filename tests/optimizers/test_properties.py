"""Invariants of every preset and every operator."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxevo
from jaxevo import operators
from tests import reference

GENERATION_COUNT = 30
MANY_GENE_COUNT = 351  # A quarter are fixed, and the other 264 are too many for a covariance.


class Case(NamedTuple):
    build: object
    genes: int
    rescore: bool
    elitist: bool = True
    maximize: bool = False


def mutate_by_cauchy(key, genes):
    return genes + jax.random.cauchy(key, genes.shape, genes.dtype)


def cross_linearly(key, better, worse):
    return better + (better - worse), (better + worse) / 2


def select_fittest(key, outcome):
    return jnp.argsort(outcome.fitness)[: len(outcome.parents)]


published, adaptive, genetic = (
    functools.partial(functools.partial, preset)
    for preset in (jaxevo.published, jaxevo.adaptive, jaxevo.genetic)
)
CASES = {
    "published": Case(published(64), 131, True),
    "published, large": Case(
        published(3_000, reset="uniform", distance="best"), 3, False, maximize=True
    ),
    "dense resets, nearest": Case(published(4, 1.0, 0.3, "normal", "nearest"), 1, False),
    "adaptive, few genes": Case(adaptive(), 5, False, maximize=True),
    "adaptive, few genes, rescoring": Case(adaptive(5), 1, True),
    "adaptive, many genes": Case(adaptive(), MANY_GENE_COUNT, False),
    "adaptive, many genes, rescoring": Case(
        adaptive(budget=5_000), MANY_GENE_COUNT, True, maximize=True
    ),
    "gaussian, truncation": Case(
        genetic(9, None, operators.gaussian_mutation(), operators.truncation()), 7, False
    ),
    "Algorithm 3 alone": Case(genetic(9, selection=operators.keep_offspring()), 7, False, False),
    "functions": Case(genetic(6, cross_linearly, mutate_by_cauchy, select_fittest), 7, True),
}


def compute_cost(x, threshold):
    """A quadratic whose optimum is partly out of bounds. It fails where `x[0] > threshold`."""
    optimum = np.resize(np.float32([0.25, 3, -3]), x.shape)
    failure = jnp.array([np.nan, -np.inf, np.inf], jnp.float32)[(x[0] * 1e3).astype(int) % 3]
    return jnp.where(x[0] > threshold, failure, jnp.sum((x - optimum) ** 2))


@jax.jit
def compute_true_costs(rows, threshold):
    costs = jnp.vectorize(lambda x: compute_cost(x, threshold), signature="(d)->()")(rows)
    return jnp.where(jnp.isfinite(costs), costs, jnp.inf)


class Trace(NamedTuple):
    """Each generation of one run, with fitness signed so that lower is better."""

    before: np.ndarray
    candidates: np.ndarray
    told: np.ndarray
    members: np.ndarray
    fitness: np.ndarray
    best: np.ndarray
    best_fitness: np.ndarray
    info: dict


def create_bounds(genes):
    return np.resize([-1, -np.inf, -0.7, 0.3], genes), np.resize([1.1, 0.1, np.inf, 0.3], genes)


@functools.cache
def compile_search(name):
    case = CASES[name]
    lower, upper = create_bounds(case.genes)
    optimizer = case.build(lower=lower, upper=upper, rescore=case.rescore, maximize=case.maximize)
    sign = -1 if case.maximize else 1

    @jax.jit
    def run_search(seed, threshold):
        def run_generation(state, _):
            before = optimizer.population(state)[0]
            candidates, asked = optimizer.ask(state)
            told = jax.vmap(compute_cost, (0, None))(candidates, threshold)
            after, info = optimizer.tell(asked, candidates, sign * told)
            for later in (asked, after):
                chex.assert_trees_all_equal_shapes_and_dtypes(state, later)
            (members, fitness), (best, score) = optimizer.population(after), optimizer.best(after)
            rest = members, sign * fitness, best, sign * score
            return after, Trace(before, candidates, told, *rest, info)

        start = optimizer.init(seed, jnp.full(case.genes, 0.9))
        return jax.lax.scan(run_generation, start, length=GENERATION_COUNT)

    return lambda seed, threshold=np.inf: jax.device_get(run_search(seed, np.float32(threshold)))


def count_unique_rows(rows):
    return np.unique(
        np.ascontiguousarray(rows + 0.0).view(f"V{rows[0].nbytes}"), return_counts=True
    )


parametrize_case = pytest.mark.parametrize("name", CASES)


@parametrize_case
def test_best_fitness_improves(name):
    costs = np.array([compile_search(name)(seed)[1].best_fitness for seed in range(5)])
    assert np.median(costs[:, -1] - costs[:, 0]) < 0


def assert_within_bounds(case, trace):
    lower, upper = create_bounds(case.genes)
    free = lower < upper
    for rows in (trace.candidates, trace.members, trace.best):
        assert np.all(((rows >= lower) & (rows <= upper))[..., free])
        assert np.all(rows[..., ~free] == np.float32(0.3))


def assert_scores_match_members(trace, threshold):
    np.testing.assert_allclose(
        trace.fitness, compute_true_costs(trace.members, threshold), rtol=1e-5
    )
    np.testing.assert_allclose(
        trace.best_fitness, compute_true_costs(trace.best, threshold), rtol=1e-5
    )
    running_minimum = np.minimum.accumulate(reference.replace_failures(trace.told).min(1))
    np.testing.assert_allclose(trace.best_fitness, running_minimum, rtol=1e-6)


def assert_survivors_are_distinct_merged_members(case, trace):
    for generation in range(1, 12):
        merged, scores = (
            trace.candidates[generation],
            reference.replace_failures(trace.told[generation]),
        )
        if not case.rescore:
            merged = np.concatenate([trace.before[generation], merged])
            scores = np.concatenate([trace.fitness[generation - 1], scores])
        (available, available_counts), (kept, kept_counts) = (
            count_unique_rows(merged),
            count_unique_rows(trace.members[generation]),
        )
        index = np.searchsorted(available, kept)
        assert np.all((available[index] == kept) & (kept_counts <= available_counts[index]))
        assert 2 * kept_counts.sum() == available_counts.sum()
        if case.elitist:
            k1 = trace.info["k1"][generation] if "k1" in trace.info else kept_counts.sum()
            np.testing.assert_array_equal(
                np.sort(trace.fitness[generation])[:k1], np.sort(scores)[:k1]
            )


@parametrize_case
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31 - 1), threshold=st.sampled_from([np.inf, 0.5, -0.5]))
def test_bounds_scores_and_survivors_are_valid_in_any_run(name, seed, threshold):
    state, trace = compile_search(name)(seed, threshold)
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(state))
    assert_within_bounds(CASES[name], trace)
    assert_scores_match_members(trace, threshold)
    assert_survivors_are_distinct_merged_members(CASES[name], trace)


@parametrize_case
def test_info_reports_the_run_in_the_users_sign(name):
    _, trace = compile_search(name)(0, 0.5)
    info, sign = trace.info, -1 if CASES[name].maximize else 1
    assert all(column.shape == (GENERATION_COUNT,) for column in info.values())
    np.testing.assert_array_equal(info["generation"], np.arange(1, GENERATION_COUNT + 1))
    np.testing.assert_array_equal(info["evaluations"], info["generation"] * trace.told.shape[1])
    np.testing.assert_array_equal(info["failures"], np.sum(~np.isfinite(trace.told), 1))
    np.testing.assert_array_equal(sign * info["best_fitness"], trace.best_fitness)
    means = np.ma.masked_invalid(trace.fitness.astype(float)).mean(1).filled(np.nan)
    np.testing.assert_allclose(sign * info["mean_fitness"], means, rtol=1e-4)
    assert np.all(np.isfinite(info["diversity"]) & (info["diversity"] >= 0))


@parametrize_case
def test_candidates_stay_finite_when_every_evaluation_fails(name):
    _, trace = compile_search(name)(0, -np.inf)
    assert np.all(trace.best_fitness == np.inf)
    assert np.all(trace.info["failures"] == trace.told.shape[1])
    assert np.isfinite(trace.candidates).all()


@parametrize_case
def test_seed_determines_the_run(name):
    first, again, other = (compile_search(name)(seed)[1].candidates for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert np.any(first != other)
