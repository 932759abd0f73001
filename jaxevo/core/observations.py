"""The `RunningStatistics` of a model during a search, merged once in each generation."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.common.running_statistics import RunningStatistics
from jaxevo.kernels.population import select_tree

if TYPE_CHECKING:
    from jaxevo.core.state import State

type Statistics = list[RunningStatistics]  # one for each in the model, in order


class ObservationState(NamedTuple):
    """A generation's samples stay `pending` until the next, so scores and statistics agree."""

    current: Statistics  # those that the latest candidates read
    pending: Statistics
    best: Statistics  # those with which the best member was scored, which a failure may leave older

    @classmethod
    def create(cls, statistics: Statistics) -> "ObservationState":
        """Each array has its own buffer, so that a state can be donated."""
        current, best = (jax.tree.map(jnp.array, statistics) for _ in range(2))
        return cls(current, create_empty_statistics(current), best)

    def apply_pending(self) -> "ObservationState":
        pairs = zip(self.current, self.pending, strict=True)
        merged = [select_tree(new.count > 0, old.merge(new), old) for old, new in pairs]
        return self._replace(current=merged, pending=create_empty_statistics(merged))

    def record_generation(
        self, observed: Statistics | None, is_best_rescored: Array
    ) -> "ObservationState":
        best = select_tree(is_best_rescored, self.current, self.best)
        return self._replace(pending=observed or self.pending, best=best)


def has_running_statistics(params: PyTree) -> bool:
    return any(map(_is_statistics, jax.tree.leaves(params, _is_statistics)))


def _is_statistics(node: object) -> bool:
    return isinstance(node, RunningStatistics)


def create_empty_statistics(like: Statistics) -> Statistics:
    return jax.tree.map(jnp.zeros_like, like)


def merge_statistics(first: Statistics | None, second: Statistics | None) -> Statistics | None:
    """None stands for an objective that returns no `Observed`."""
    if first is None or second is None:
        return first or second
    return [x.merge(y) for x, y in zip(first, second, strict=True)]


def list_statistics(tree: PyTree) -> Statistics:
    """The nodes of `Observed.statistics`."""
    nodes = jax.tree.leaves(tree, _is_statistics)
    if other := [type(x).__name__ for x in nodes if not _is_statistics(x)]:
        raise TypeError(
            f"Observed.statistics must hold RunningStatistics, not {other[0]}. Create them with "
            "RunningStatistics.from_samples."
        )
    return nodes


def check_observed(state: "State", observed: Statistics, leading: tuple[int, ...]) -> None:
    """Raise unless `state` can merge `observed`, which is stacked along the axes `leading`."""
    expected = state.observations.current if state.observations else []
    if len(observed) != len(expected) or not expected:
        raise ValueError(
            f"Observed has {len(observed)} RunningStatistics, but params has {len(expected)}. Put "
            "a RunningStatistics.create(shape) in params for each, or return a plain fitness."
        )
    if not state.spec.rescore:
        raise ValueError(
            "Observed cannot go with rescore=False: new statistics change the scores of all "
            "members. Leave rescore unset, or return a plain fitness."
        )
    for index, (given, own) in enumerate(zip(observed, expected, strict=True)):
        if [jnp.shape(x) for x in given.arrays] != [leading + x.shape for x in own.arrays]:
            count, mean = jnp.shape(given.count), jnp.shape(given.mean)
            raise ValueError(
                f"RunningStatistics {index} of Observed must have a count of shape {leading} and "
                f"a mean and variance of shape {leading + own.mean.shape}, not {count} and {mean}. "
                "Each member has its own, with samples of the shape of those in params."
            )


def reduce_observed(
    state: "State", observed: Statistics | None, is_used: Array
) -> Statistics | None:
    """Merge the statistics of stacked members, of those for which `is_used` is true."""
    if observed is None:
        return None
    check_observed(state, observed, is_used.shape)
    assert state.observations is not None

    def reduce_node(stacked: RunningStatistics, own: RunningStatistics) -> RunningStatistics:
        count, mean, variance = (jnp.asarray(x, own.mean.dtype) for x in stacked.arrays)
        return RunningStatistics(jnp.where(is_used, count, 0), mean, variance).reduce()

    return [*map(reduce_node, observed, state.observations.current)]
