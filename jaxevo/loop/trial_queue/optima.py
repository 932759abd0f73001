"""The trials behind the solutions of `niching`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxevo.core.contracts import Scores, Solutions, Strategy
from jaxevo.core.sharding import jit_on_mesh
from jaxevo.core.state import State
from jaxevo.loop.staleness import emit_warning
from jaxevo.loop.trial_queue.search import Search, stack_results
from jaxevo.loop.trial_queue.space import convert_columns_to_rows, convert_rows_to_columns
from jaxevo.loop.trial_queue.table import TrialResult, TrialTable


def find_optima(search: Search, table: TrialTable) -> list[TrialResult]:
    """The results of the strategy's solutions, if it is given the table's best result too."""
    if table.best is None:
        return []
    best = table.best.point, stack_results(search.state, [table.best])
    found = _get_solutions(search.state, search.optimizer.strategy, *best)
    columns, (_, scores, is_valid, dropped_count) = jax.device_get(found)
    if dropped_count:
        emit_warning(f"solutions lacks {dropped_count} optima. Give niching a larger capacity.")
    feasible = [result for result in table.results if result.violation == 0]
    points = np.array([result.point for result in feasible])
    fitness = np.array([table.signs[0] * result.fitness[0] for result in feasible])
    # A stored optimum may differ from its trial by the rounding error of a logarithm.
    return [
        feasible[np.lexsort((abs(points - point).sum(1), abs(fitness - score)))[0]]
        for point, score in zip(columns[is_valid], scores[is_valid], strict=True)
    ]


@jit_on_mesh
def _get_solutions(
    state: State, strategy: Strategy, best_columns: Array, scores: Scores
) -> tuple[Array, Solutions]:
    row, scores = convert_columns_to_rows(state, best_columns), state.normalize_scores(scores)
    state = state.replace_strategy(best=state.best.update(row, scores, jnp.int32(0), False))
    solutions = strategy.get_solutions(state.strategy, state.context)
    assert solutions is not None
    return convert_rows_to_columns(state, solutions.members.rows), solutions
