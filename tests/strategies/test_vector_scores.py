"""Vector scores, constraint values and sets of solutions reach a strategy by every interface."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxevo
from jaxevo.core.contracts import Candidates, Members, Solutions, Strategy, StrategyState
from jaxevo.kernels import random

START = np.ones(3, np.float32)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class RecordingStrategy(Strategy):
    """A random search whose solutions are the latest feasible candidates. Row 0 never changes."""

    handles_violation = True

    def get_objective_signs(self):
        return -1, 1

    def init_state(self, key, start, context):
        size, count = start.population_size, context.spec.constraint_count
        state = StrategyState.create(Members(jnp.tile(start.members.rows[None], (size, 1))))
        constraints = jnp.full((size, count), jnp.inf) if count else None
        return state._replace(objectives=jnp.full((size, 2), jnp.inf), constraints=constraints)

    def propose_candidates(self, keys, state, context, injection):
        rows = state.population.rows
        samples = random.normal(random.bits(keys[0], rows.shape)).astype(rows.dtype)
        return Candidates(samples.at[0].set(rows[0])), state

    def update_state(self, key, state, context, candidates, scores):
        index = scores.find_best_index()
        best = state.best.update(candidates.rows[index], scores, index, context.spec.rescore)
        state = state._replace(objectives=scores.objectives, constraints=scores.constraints)
        state = state._replace(fitness=scores.fitness, best=best)
        return state.replace_rows(candidates.rows, best.row), {}

    def get_solutions(self, state, context):
        is_valid = jnp.isfinite(state.fitness)
        if state.constraints is not None:
            is_valid &= (state.constraints <= 0).all(-1)
        return Solutions(state.population, state.objectives, is_valid)


OPTIMIZER = jaxevo.Optimizer(12, RecordingStrategy())


def compute_vector(x):
    """The second entry fails in a part of the space."""
    return x[..., 0], jnp.where(x[..., 2] < -0.5, jnp.nan, x[..., 1])


def check_solutions(solutions, scores):
    assert 0 < len(solutions) < 12
    assert solutions[:, 2].min() >= -0.5
    np.testing.assert_array_equal(scores, solutions[:, :2])


@pytest.mark.parametrize(("chunk_size", "batched"), [(None, False), (5, False), (5, True)])
def test_step_equals_tell_in_any_order(chunk_size, batched):
    optimizer, limit = OPTIMIZER.replace(chunk_size=chunk_size), lambda x: x[0] - 1
    state = optimizer.init(0, START, constraints=limit)
    stepped, info = optimizer.step(state, compute_vector, batched=batched, constraints=limit)
    candidates, asked = optimizer.ask(state)
    candidates = candidates[::-1]
    fitness = np.stack(compute_vector(candidates), -1)
    told, _ = optimizer.tell(asked, candidates, fitness, constraints=candidates[:, 0] - 1)
    jax.tree.map(np.testing.assert_array_equal, told.strategy, stepped.strategy)
    solutions, scores = optimizer.get_solutions(told)
    check_solutions(solutions, scores)
    assert info["failures"] == np.sum(candidates[:, 2] < -0.5) > 0
    assert info["best_fitness"] == optimizer.best(told)[1] == scores[:, 0].max() <= 1
    assert np.isinf(told.strategy.objectives[np.isinf(told.fitness)]).all()


@pytest.mark.parametrize("options", [{}, {"map": map}], ids=["traced", "map"])
def test_minimize_returns_solutions_and_resumes(options, tmp_path):
    def compute_scores(x):
        if options and x[2] < -0.5:
            raise ValueError("no vector")
        return x[:2] if options else compute_vector(x)

    def run_search(generations, **more):
        start = START.astype(float) if options else START
        return jaxevo.minimize(
            compute_scores, start, OPTIMIZER, key=0, generations=generations, **options, **more
        )

    results = []
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        expected = run_search(6, callback=results.append, every=3)
        first = run_search(3, checkpoint_dir=tmp_path)
        results += [run_search(6, checkpoint_dir=tmp_path), run_search(3, state=first.state)]
    check_solutions(expected.solutions, expected.scores)
    assert expected.scores.dtype == (np.float64 if options else np.float32)
    assert isinstance(expected.solutions, np.ndarray) == bool(options)
    np.testing.assert_array_equal(results[0].scores, first.scores)
    for result in results[1:]:
        np.testing.assert_array_equal(result.solutions, expected.solutions)
        assert result.fitness == expected.fitness == result.best[0]


@pytest.mark.parametrize("name", ["target", "validate", "fitness_tolerance", "patience"])
def test_options_for_a_scalar_are_refused(name):
    option = {name: jnp.sum if name == "validate" else 1}
    with pytest.raises(ValueError, match=f"{name} needs one best score"):
        jaxevo.minimize(compute_vector, START, OPTIMIZER, key=0, generations=1, **option)


def test_mismatched_optimizers_and_scores_are_refused():
    scalar = jaxevo.published(12, rescore=False)
    with pytest.raises(ValueError, match="maximize cannot go with a vector"):
        jaxevo.maximize(compute_vector, START, OPTIMIZER, key=0, generations=1)
    with pytest.raises(ValueError, match="luckiest draws"):
        jaxevo.minimize(lambda x, key: x[:2], START, OPTIMIZER, key=0, generations=1)
    with pytest.raises(ValueError, match="as_optax"):
        jaxevo.as_optax(OPTIMIZER, 0)
    with pytest.raises(ValueError, match=r"has 2 objectives, but it is shape \(3,\)"):
        OPTIMIZER.step(OPTIMIZER.init(0, START), lambda x: x)
    candidates, state = scalar.ask(scalar.init(0, START))
    with pytest.raises(ValueError, match=r"jaxevo\.pareto"):
        scalar.step(state, lambda x: x)
    with pytest.raises(ValueError, match=r"jaxevo\.pareto"):
        scalar.tell(state, candidates, candidates)
    with pytest.raises(ValueError, match="get_solutions needs"):
        scalar.get_solutions(state)
