"""Expected running times, and rank tests on the hitting times."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxevo.benchmarking import statistics
from jaxevo.benchmarking.runs import Runs
from jaxevo.benchmarking.tables import Table, format_verdict

_TABLE_TARGET_COUNT = 5


class RunningTime(NamedTuple):
    """The evaluations that one optimizer needs for one target of one problem."""

    problem: str
    target: float
    optimizer: str
    ert: float  # inf without a success
    low: float
    high: float
    successes: int
    runs: int
    p: float | None  # against the first optimizer. None for itself, or if it has no runs here.
    is_better: bool


def compute_running_times(
    all_runs: Sequence[Runs], reference: str, targets: np.ndarray
) -> list[RunningTime]:
    """A row for each target of each `Runs` with a trace and an optimum, ordered by problem.

    For each target, Holm's correction covers all the optimizers on all the problems.
    """
    problems = list(dict.fromkeys(runs.problem for runs in all_runs))
    outcomes, rows = {}, []
    for runs in all_runs:
        if runs.trace is not None and runs.optimum is not None:
            times = runs.compute_hitting_times(targets)
            gaps = np.array([gaps.min() for _, gaps in runs.iterate_traces()])
            erts = np.stack(statistics.compute_ert(times, runs.trace.spent), 1)
            outcomes[runs.problem, runs.optimizer] = times, gaps, erts.tolist()
    for index, target in enumerate(targets.tolist()):
        tests = {}
        for (problem, optimizer), (times, gaps, _) in outcomes.items():
            if optimizer != reference and (first := outcomes.get((problem, reference))):
                both = np.append(times[:, index], first[0][:, index]), np.append(gaps, first[1])
                tests[problem, optimizer] = statistics.compare_running_times(*both, len(gaps))
        corrected = statistics.correct_holm([p for p, _ in tests.values()])
        tests = {key: (p, tests[key][1]) for key, p in zip(tests, corrected, strict=True)}
        for (problem, optimizer), (times, _, erts) in outcomes.items():
            counts = int(np.isfinite(times[:, index]).sum()), len(times)
            test = tests.get((problem, optimizer), (None, False))
            rows.append(
                RunningTime._make((problem, target, optimizer, *erts[index], *counts, *test))
            )
    return sorted(rows, key=lambda row: problems.index(row.problem))


def select_table_targets(targets: np.ndarray) -> np.ndarray:
    """Up to five evenly spaced targets, ending at the last: of COCO's, 1, 10⁻², … 10⁻⁸."""
    step = max(1, len(targets) // _TABLE_TARGET_COUNT)
    return np.sort(targets)[::step][:_TABLE_TARGET_COUNT][::-1]


def tabulate_running_times(rows: Sequence[RunningTime], reference: str) -> Table:
    header = "Problem", "Target", "Optimizer", "ERT", "95% interval", "Successes"
    cells = [
        [
            row.problem,
            f"{row.target:.3g}",
            row.optimizer,
            f"{row.ert:,.0f}",
            f"{row.low:,.0f} to {row.high:,.0f}" if row.successes else "",
            f"{row.successes} of {row.runs}",
            format_verdict(row.p, row.is_better),
        ]
        for row in rows
    ]
    return Table([*header, f"Against {reference}"], cells)
