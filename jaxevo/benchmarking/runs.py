"""The runs of one optimizer on one problem: their records, gaps and hitting times."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxevo.benchmarking.traces import Trace

TARGETS = np.logspace(2, -8, 51)  # COCO's gaps to the optimum
INDICATOR_TARGETS = np.logspace(0, -5, 51)  # for an indicator whose values are of order 1
_RECORD_COUNT = 40
_MEASUREMENT_RATIO = 1.05

type ErrorBound = tuple[float, float]  # a and b, for an error of at most a · gap + b · √gap


def checkpoints(budget: int) -> np.ndarray:
    """The evaluation counts at which a run is recorded: evenly spaced on a log scale."""
    return np.unique(np.geomspace(min(10, budget), budget, _RECORD_COUNT).round().astype(np.int64))


def list_measurement_counts(budget: int) -> np.ndarray:
    """The checkpoints, and counts between them that are at most 5% apart."""
    steps = _MEASUREMENT_RATIO ** np.arange(np.log(budget) / np.log(_MEASUREMENT_RATIO))
    return np.union1d(checkpoints(budget), steps.astype(np.int64))


def read_targets(targets: Any) -> np.ndarray:
    targets = np.unique(np.asarray(targets, float))[::-1]
    if not targets.size or not np.all(np.isfinite(targets) & (targets > 0)):
        raise ValueError("targets must be one or more positive, finite gaps to the optimum.")
    return targets


def compute_gaps(
    optimum: np.ndarray,
    maximize: bool,
    fitness: np.ndarray,
    float32_error: ErrorBound | None = None,
) -> np.ndarray:
    """The distance of scores from the optimum, floored at the dtype's resolution there.

    With `float32_error`, that of an objective that is computed in float32, it is an upper bound on
    the distance in exact arithmetic.
    """
    gaps = optimum - fitness if maximize else fitness - optimum
    dtype = np.float32 if float32_error else fitness.dtype
    resolution = np.where(optimum == 0, 0, np.spacing(abs(optimum).astype(dtype)))
    if float32_error:
        gaps = np.maximum(gaps + resolution, 0)
        gaps = (1 + float32_error[0]) * gaps + float32_error[1] * np.sqrt(gaps)
    return np.where(np.isfinite(gaps), np.maximum(gaps, resolution), np.inf)


class Fingerprints(NamedTuple):
    """What runs were made from, by which a study recognizes them."""

    problem: str  # with its seeds, budget and last target
    runs: str  # of the problem and the optimizer


class Runs(NamedTuple):
    """The runs of one optimizer on one problem."""

    optimizer: str
    problem: str
    seeds: tuple[int, ...]
    evaluations: np.ndarray  # (checkpoints,)
    fitness: np.ndarray  # (instances, seeds, checkpoints): the best at each evaluation count
    optimum: np.ndarray | None  # (instances,)
    maximize: bool
    seconds: float  # since the previous problem finished, with the time to compile
    instances: tuple[int, ...] | None = None  # their numbers, such as COCO's; None for indices
    trace: Trace | None = None  # of instances × seeds. Without it there are only the checkpoints.
    dimension: int | None = None
    bbob_function: int | None = None
    float32_error: ErrorBound | None = None
    fingerprints: Fingerprints | None = None
    indicator: str | None = None  # its name. `fitness`, `optimum` and `maximize` are then its own.

    @property
    def instance_numbers(self) -> Sequence[int]:
        return self.instances or range(len(self.fitness))

    @property
    def run_labels(self) -> list[tuple[int, int]]:
        """The instance number and the seed of each run."""
        return [(instance, seed) for instance in self.instance_numbers for seed in self.seeds]

    @property
    def gaps(self) -> np.ndarray | None:
        """`fitness` as a distance from the optimum, if that is known."""
        if self.optimum is None:
            return None
        optimum = self.optimum[:, None, None]
        return compute_gaps(optimum, self.maximize, self.fitness, self.float32_error)

    @property
    def measure(self) -> str:
        """What tables and plots show: "gap", "fitness" or the indicator's name."""
        return self.indicator or ("gap" if self.shows_gaps else "fitness")

    @property
    def shows_gaps(self) -> bool:
        return self.optimum is not None and self.indicator is None

    def iterate_traces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each run, evaluation counts and the gaps there, or without an optimum the scores."""
        if (trace := self.trace) is None:
            values = self.fitness if (gaps := self.gaps) is None else gaps
            return ((self.evaluations, row) for row in values.reshape(-1, len(self.evaluations)))
        if self.optimum is None:
            return trace.split_runs(trace.scores)
        optimum = self.optimum.repeat(len(self.seeds)).repeat(trace.lengths)
        gaps = compute_gaps(optimum, self.maximize, trace.scores, self.float32_error)
        return trace.split_runs(gaps)

    def compute_hitting_times(self, targets: np.ndarray) -> np.ndarray:
        """(runs, targets): the evaluations until the gap is first within a target, or inf."""
        if self.optimum is None:
            raise ValueError(f"Problem {self.problem!r} has no optimum, so it has no targets.")
        return np.stack(
            [
                np.append(counts, np.inf)[np.searchsorted(np.maximum.accumulate(-gaps), -targets)]
                for counts, gaps in self.iterate_traces()
            ]
        )
