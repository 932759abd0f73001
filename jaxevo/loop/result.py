"""The result of a run."""

import dataclasses
from typing import Literal

import numpy as np
from jax import Array

from jaxevo.common.pytrees import PyTree
from jaxevo.core.state import State

type StopReason = Literal[
    "generations",
    "evaluations",
    "target",
    "patience",
    "fitness_tolerance",
    "parameter_tolerance",
    "seconds",
    "batches",
    "callback",
    "interrupted",
    "terminated",
    "failed",
    "running",
]


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """The outcome of `minimize` or `maximize`, with scores in the objective's own sign.

    Attributes:
        best: The best model: by `validate` if there is one, and otherwise by the objective.
        fitness: Its score. Under noise it is the mean of fresh draws.
        validation: Its score by `validate`, or None.
        history: Each report of the optimizer, as an array with one entry for each generation.
        state: The optimizer's state, from which `state=` continues.
        generations: The generations since the state began.
        evaluations: The evaluations since the state began, the final draws under noise included.
        seconds: The time taken, with compiling and with earlier parts of a resumed run.
        stop_reason: The argument that ended the run, "interrupted" for Ctrl-C, "terminated" for
            SIGTERM, or "failed" if no evaluation was finite or the run ended in an outage of the
            objective. A callback sees "running".
        success: Whether `best` is feasible with a finite `fitness`, the run has not failed, and any
            `target` was reached.
        solutions: With `pareto` or `niching`, the models that it found, stacked. Otherwise None.
        scores: Their scores, with a row for each.
        violation: With `constraints`, the sum of their positive values at `best`, which is 0 if any
            feasible member was scored. Otherwise None.
    """

    best: PyTree = dataclasses.field(repr=False)
    fitness: float
    validation: float | None
    history: dict[str, np.ndarray] = dataclasses.field(repr=False)
    state: State = dataclasses.field(repr=False)
    generations: int
    evaluations: int
    seconds: float
    stop_reason: StopReason
    success: bool
    solutions: PyTree = dataclasses.field(default=None, repr=False)
    scores: Array | np.ndarray | None = dataclasses.field(default=None, repr=False)
    violation: float | None = None
