"""One run of one optimizer on one problem instance, as functions that JAX traces."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.benchmarking.problem import Problem, ProblemInstance
from jaxevo.core.contracts import Scores, Strategy
from jaxevo.core.parameter_layout import ParameterLayout
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.evaluation.constraints import parse_constraints
from jaxevo.evaluation.objective import ObjectiveSpec, read_scores, resolve_rescore
from jaxevo.evaluation.traced import TracedEvaluator
from jaxevo.optimizers.episodes import detect_episodes
from jaxevo.optimizers.generation import run_generation
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.optimizers.pareto import parse_directions
from jaxevo.strategies.pareto import ParetoStrategy


def bind_optimizer(optimizer: Optimizer, problem: ProblemInstance, budget: int) -> Optimizer:
    """The optimizer with the problem's bounds, direction and budget, and rescoring for noise."""
    if problem.params is not None:
        spec = ObjectiveSpec(problem.objective, problem.args)
        optimizer = detect_episodes(optimizer, problem.params, spec)
    if problem.directions is not None and isinstance(optimizer.strategy, ParetoStrategy):
        signs = parse_directions(problem.directions)
        optimizer = optimizer.replace(strategy=dataclasses.replace(optimizer.strategy, signs=signs))
    return optimizer.replace(
        lower=optimizer.lower if problem.lower is None else problem.lower,
        upper=optimizer.upper if problem.upper is None else problem.upper,
        maximize=problem.maximize,
        rescore=resolve_rescore(optimizer.rescore, problem.is_noisy),
        budget=budget if optimizer.budget is None else optimizer.budget,
    )


def init_run(optimizer: Optimizer, problem: ProblemInstance, index: Array, seed: Array) -> State:
    """The first state. Its start depends on the instance's index and the seed alone."""
    key_start, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
    return optimizer.init(key, problem.sample_start(key_start), constraints=problem.constraints)


@dataclasses.dataclass
class _RecordingEvaluator:
    evaluator: TracedEvaluator
    fitness: Any = None  # NaN for an infeasible member

    def evaluate_members(self, *args: Any, **kwargs: Any) -> Scores:
        scores = self.evaluator.evaluate_members(*args, **kwargs)
        self.fitness = scores.fitness
        if scores.constraints is not None:
            self.fitness = jnp.where((scores.constraints <= 0).all(-1), scores.fitness, jnp.nan)
        return scores


def advance_run(
    strategy: Strategy, problem: ProblemInstance, state: State, chunk_size: int | None = None
) -> tuple[State, Array]:
    """The state after one generation, and the score of each of its evaluations, in order."""
    constraints = parse_constraints(problem.constraints)
    spec = ObjectiveSpec(problem.objective, problem.args, constraints=constraints)
    evaluator = _RecordingEvaluator(TracedEvaluator(spec, chunk_size))
    return run_generation(strategy, evaluator, state)[0], evaluator.fitness


def score_best(optimizer: Optimizer, problem: ProblemInstance, state: State) -> Array:
    """The best member's validation, or else the fitness that the optimizer reports for it."""
    best, fitness = optimizer.best(state)
    if problem.validate is None:
        return fitness
    score = read_scores(problem.validate(best), has_aux=False).fitness
    violation = state.best.violation
    return score if violation is None else jnp.where(violation > 0, jnp.nan, score)


class SolutionArrays(NamedTuple):
    """A run's solutions, in arrays of a fixed capacity."""

    searched: list[Any]
    scores: Any  # in the objective's own signs
    is_valid: Any


def collect_solutions(optimizer: Optimizer, _: ProblemInstance, state: State) -> SolutionArrays:
    """The set that the optimizer returns, which for most optimizers is the best member alone."""
    return _collect_on_mesh(state, optimizer.get_strategy(state))


@jit_on_mesh
def _collect_on_mesh(state: State, strategy: Strategy) -> SolutionArrays:
    solutions = strategy.get_solutions(state.strategy, state.context)
    if solutions is None:
        searched, fitness = [x[None] for x in state.decode_best()], state.best.fitness[None]
        return SolutionArrays(searched, state.apply_sign(fitness), jnp.isfinite(fitness))
    searched = state.spec.encoding.decode_members(state.spec.layout, solutions.members)
    return SolutionArrays(searched, state.apply_signs(solutions.scores), solutions.is_valid)


def measure_solutions(problem: Problem, layout: ParameterLayout, arrays: SolutionArrays) -> float:
    """The indicator's value for one run. Unlike the rest of this module, it runs on the host."""
    assert problem.indicator is not None
    searched, scores, is_valid = jax.tree.map(np.asarray, arrays)
    frozen = [] if problem.params is None else layout.partition_params(problem.params)[1]
    solutions = layout.combine_params([x[is_valid] for x in searched], frozen)
    directions = problem.directions or ["max" if problem.maximize else "min"]
    return float(problem.indicator.compute_value(solutions, scores[is_valid], directions))
