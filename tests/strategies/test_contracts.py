"""A strategy and an encoding from outside the package run through every interface."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxevo
from jaxevo.benchmarking import Problem
from tests.strategies.seed_strategy import SeedEncoding, SeedStrategy

OPTIMIZER = jaxevo.Optimizer(8, SeedStrategy(), encoding=SeedEncoding())
START = {"bias": np.ones(1, np.float32), "kernel": np.ones((2, 1), np.float32)}


def compute_loss(model):
    return sum(((leaf - 0.25) ** 2).sum() for leaf in jax.tree.leaves(model))


def test_step_equals_ask_and_tell_in_any_order():
    stepped = told = OPTIMIZER.init(0, START)
    for _ in range(5):
        stepped, _ = OPTIMIZER.step(stepped, compute_loss)
        candidates, told = OPTIMIZER.ask(told)
        candidates = jax.tree.map(lambda leaf: leaf[::-1], candidates)
        told, info = OPTIMIZER.tell(told, candidates, jax.vmap(compute_loss)(candidates))
    assert (told.population.rows.shape, told.population.rows.dtype) == ((8,), jnp.uint32)
    assert info["evaluations"] == 40
    np.testing.assert_allclose(told.fitness, stepped.fitness, rtol=1e-5)
    best, fitness = OPTIMIZER.best(told)
    np.testing.assert_allclose(compute_loss(best), fitness, rtol=1e-5)
    assert fitness < compute_loss(START)


@pytest.mark.parametrize("options", [{}, {"map": map}], ids=["traced", "map"])
def test_minimize_converges_and_resumes(options, tmp_path):
    def run_search(generations, **more):
        return jaxevo.minimize(
            compute_loss, START, OPTIMIZER, key=0, generations=generations, **options, **more
        )

    uninterrupted = run_search(60)
    assert uninterrupted.fitness == pytest.approx(float(compute_loss(uninterrupted.best)), abs=1e-6)
    assert uninterrupted.fitness < 1e-3
    first = run_search(25, checkpoint_dir=tmp_path)
    for longer in (run_search(60, checkpoint_dir=tmp_path), run_search(35, state=first.state)):
        jax.tree.map(np.testing.assert_array_equal, longer.best, uninterrupted.best)


def test_bench_runs_it_beside_a_genetic_optimizer():
    optimizers = {"seeds": OPTIMIZER, "published": jaxevo.published(8)}
    problems = {"sphere": Problem(compute_loss, params=START, optimum=0.0)}
    seeds, published = jaxevo.bench(optimizers, problems, evaluations=800, seeds=3).summary()
    assert (seeds.optimizer, published.optimizer) == tuple(optimizers)
    assert seeds.median > published.median


def test_as_optax_follows_a_change_of_the_parameters():
    transformation = jaxevo.as_optax(OPTIMIZER, 0)

    @jax.jit
    def run_step(params, state):
        updates, state = transformation.update(None, state, params, value_fn=compute_loss)
        return optax.apply_updates(params, updates), state

    params, state = START, transformation.init(START)
    for _ in range(3):
        params, state = run_step(params, state)
    assert 1e-3 < compute_loss(params) < compute_loss(START)
    params, state = run_step(jax.tree.map(lambda leaf: jnp.full_like(leaf, 0.25), params), state)
    assert compute_loss(params) < 1e-10
