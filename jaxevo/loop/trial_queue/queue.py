"""`TrialQueue`: the public class, which keeps its table, its file and its search in step."""

import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxevo.common import validation
from jaxevo.common.pytrees import PyTree
from jaxevo.loop.trial_queue import records
from jaxevo.loop.trial_queue.generations import GenerationSearch
from jaxevo.loop.trial_queue.optima import find_optima
from jaxevo.loop.trial_queue.search import Search
from jaxevo.loop.trial_queue.settings import choose_optimizer
from jaxevo.loop.trial_queue.space import TrialSpace
from jaxevo.loop.trial_queue.surrogate import SurrogateSearch
from jaxevo.loop.trial_queue.table import TrialResult, TrialTable
from jaxevo.optimizers.optimizer import Optimizer
from jaxevo.storage.trial_log import Record, TrialLog
from jaxevo.strategies.surrogate import SurrogateStrategy


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """A copy of one trial of a `TrialQueue`, as it was when the queue returned it."""

    id: int
    params: PyTree  # a NumPy model, as a `map=` objective gets it
    fitness: Any = None  # None while pending, and NaN after a failure. For `pareto`, a vector.
    constraints: np.ndarray | None = None


class TrialQueue:
    """Ask for any number of trials, and tell their results in any order, from any thread.

    >>> import numpy as np, jaxevo
    >>> queue = jaxevo.TrialQueue(np.ones(3), jaxevo.published(8), key=0)
    >>> first, second = queue.ask(2)
    >>> queue.tell(second, second.params @ second.params)
    >>> queue.best.id, [trial.id for trial in queue.pending]
    (1, [0])

    Args:
        params: The model to start from: any pytree, with or without typed leaves.
        optimizer: By default, `adaptive()`.
        key: A JAX random key or an integer seed.
        maximize: Whether higher is better. None leaves it to `optimizer`, and otherwise minimizes.
        constraints: The number of constraint values that come with each result.
        directory: Write each change there before its call returns, and resume from what is there.
    """

    def __init__(
        self,
        params: PyTree,
        optimizer: Optimizer | None = None,
        *,
        key: ArrayLike = 0,
        maximize: bool | None = None,
        constraints: int = 0,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        key = validation.parse_key(key)
        with jax.enable_x64(True):
            self._optimizer = choose_optimizer(params, optimizer, maximize, constraints)
            self._initial_state = self._optimizer.init(key, params)
            self._space = TrialSpace(self._initial_state, params)
        self._table, self._lock = TrialTable(self._initial_state.spec), threading.RLock()
        self._search: Search | None = None  # It can always be computed again from the table.
        self._log, self._has_warned = None, False
        if directory is not None:
            layout = self._initial_state.spec.layout
            self._log = TrialLog(directory, records.create_header(layout, self._space, self._table))
            records.load_records(self._log, self._space, self._table)

    def ask(self, count: int = 1) -> list[Trial]:
        """Return `count` new trials, which are pending until their `tell`."""
        if not (count := validation.check_integer("count", count, 0)):
            return []
        with self._lock, jax.enable_x64(True):
            table, search = self._table, self._restore_search()
            is_restart, search = search is None, search or self._create_search()
            self._search = None  # After an error or Ctrl-C, it would be ahead of the table.
            points = search.propose_points(table.points, table.results, count)
            if search.is_exhausted and not self._has_warned:
                self._has_warned = True
                message = "Every point of the search space has a trial, so ask now repeats points."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            ids = table.list_next_ids(count)
            trials = [*map(Trial, ids, map(self._space.create_model, points))]
            record = records.describe_ask(ids, points, is_restart)
            self._commit_change(record, lambda: table.record_ask(points, is_restart))
            self._search = search
            return trials

    def tell(
        self, trial: Trial | int, fitness: ArrayLike | None, *, constraints: ArrayLike | None = None
    ) -> None:
        """Record the result of a pending trial. After an error, nothing has changed.

        Args:
            trial: A trial from `ask`, or its id.
            fitness: A number, or for `pareto` a vector. None, NaN and infinity mean a failure.
            constraints: The values that must be <= 0, if the queue has constraints.
        """
        trial_id = trial.id if isinstance(trial, Trial) else trial
        trial_id = validation.check_integer("A trial's id", trial_id, 0)
        with self._lock:
            point = self._table.get_pending_point(trial_id)
            result = self._table.create_result(trial_id, point, fitness, constraints)
            self._record_results("tell", [result])

    def add(
        self, models: PyTree, fitness: Sequence[Any], *, constraints: Sequence[Any] | None = None
    ) -> None:
        """Record finished trials that `ask` did not return. After an error, none is recorded.

        Args:
            models: A list of models, or one pytree whose searched leaves have a leading axis. Each
                must be within the bounds, and equal `params` in the leaves that are not searched.
            fitness: A result for each model, as for `tell`.
            constraints: The constraint values of each model.
        """
        scores = _list_rows("fitness", fitness)
        values = (
            [None] * len(scores) if constraints is None else _list_rows("constraints", constraints)
        )
        models = (
            models if isinstance(models, list) else self._space.split_models(models, len(scores))
        )
        for name, rows in (("models", models), ("constraints", values)):
            if len(rows) != len(scores):
                raise ValueError(f"{name} has {len(rows)} entries, but fitness has {len(scores)}.")
        with self._lock, jax.enable_x64(True):
            results = []
            for index, trial_id in enumerate(self._table.list_next_ids(len(scores))):
                try:
                    point = self._space.read_model(models[index])
                    arguments = trial_id, point, scores[index], values[index]
                    results.append(self._table.create_result(*arguments))
                except (TypeError, ValueError) as error:
                    error_type = TypeError if isinstance(error, TypeError) else ValueError
                    raise error_type(f"The trial at index {index} is invalid. {error}") from None
            self._record_results("add", results)

    @property
    def best(self) -> Trial | None:
        """The trial with the best fitness, or None until one has succeeded and is feasible."""
        with self._lock:
            return self._table.best and self._get_trial(self._table.best.id)

    @property
    def pending(self) -> list[Trial]:
        """The trials without a result, by id. After a restart, submit them again."""
        with self._lock:
            ids = range(len(self._table.points))
            return [self._get_trial(x) for x in ids if x not in self._table.results_by_id]

    @property
    def trials(self) -> list[Trial]:
        """All trials, by id."""
        with self._lock:
            return [*map(self._get_trial, range(len(self._table.points)))]

    @property
    def solutions(self) -> list[Trial]:
        """For `pareto` the non-dominated trials, and for `niching` the distinct optima."""
        if not self._optimizer.strategy.has_solutions:
            raise ValueError("solutions needs jaxevo.pareto or jaxevo.niching. Use best.")
        with self._lock, jax.enable_x64(True):
            if self._table.is_vector:
                results = self._table.find_front()
            else:
                search = self._restore_search() or self._create_search()
                results = find_optima(search, self._table)
            return [self._get_trial(result.id) for result in results]

    def __repr__(self) -> str:
        with self._lock:
            count, result_count = len(self._table.points), len(self._table.results)
        return (
            f"<TrialQueue with {result_count} finished and {count - result_count} pending trials>"
        )

    def _get_trial(self, trial_id: int) -> Trial:
        with jax.enable_x64(True):
            params = self._space.create_model(self._table.points[trial_id])
        if (result := self._table.results_by_id.get(trial_id)) is None:
            return Trial(trial_id, params)
        fitness = result.fitness.copy() if self._table.is_vector else result.fitness.item()
        constraints = result.constraints.copy() if result.constraints.size else None
        return Trial(trial_id, params, fitness, constraints)

    def _record_results(self, event: str, results: list[TrialResult]) -> None:
        record = records.describe_results(event, results, self._table.is_vector)
        self._commit_change(record, lambda: [*map(self._table.record_result, results)])

    def _commit_change(self, record: Record, apply_record: Callable[[], Any]) -> None:
        if self._log is None:
            apply_record()
        else:
            self._log.append_record(record, apply_record)

    def _create_search(self) -> Search:
        is_surrogate = isinstance(self._optimizer.strategy, SurrogateStrategy)
        search_type = SurrogateSearch if is_surrogate else GenerationSearch
        return search_type(self._optimizer, self._initial_state, self._table.signs)

    def _restore_search(self) -> Search | None:
        """The search that made the table's trials, or None if a replay gives other trials."""
        table = self._table
        if self._search is None and table.asks:
            search = self._create_search()
            for ids, result_count in table.asks:
                earlier = table.points[: ids.start], table.results[:result_count]
                points = search.propose_points(*earlier, len(ids))
                if not np.array_equal(points, table.points[ids.start : ids.stop]):
                    return None
            self._search = search
        return self._search


def _list_rows(name: str, rows: Any) -> list[Any]:
    if isinstance(rows, list | tuple | range):
        return list(rows)
    if not (array := np.asarray(rows)).ndim:
        raise TypeError(f"{name} must have an entry for each model, but it is {rows!r:.200}.")
    return list(array)
