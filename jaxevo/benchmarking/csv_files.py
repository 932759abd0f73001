"""Write a report's CSV files, and read the `results.csv` of a directory without stored runs."""

import csv
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxevo.benchmarking.runs import Runs
from jaxevo.common.atomic_files import replace_file
from jaxevo.common.csv_escaping import escape_formula

COLUMNS = ("optimizer", "problem", "instance", "seed", "evaluations", "fitness", "gap", "targets")
HITTING_COLUMNS = (*COLUMNS[:4], "target", "evaluations", "spent")
_NAME_COLUMNS = COLUMNS[:2]

type _Records = dict[tuple[int, ...], list[float]]  # fitness and gap, by instance, seed and count


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    with replace_file(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows({**x, **{k: escape_formula(x[k]) for k in _NAME_COLUMNS}} for x in rows)


def iterate_hitting_rows(all_runs: Iterable[Runs], targets: np.ndarray) -> Iterator[dict[str, Any]]:
    """A row of `HITTING_COLUMNS` for each run and target. A miss has no `evaluations`."""
    for runs in all_runs:
        if runs.trace is None or runs.optimum is None:
            continue
        all_times, totals = runs.compute_hitting_times(targets).tolist(), runs.trace.spent.tolist()
        for labels, times, spent in zip(runs.run_labels, all_times, totals, strict=True):
            for target, time in zip(targets.tolist(), times, strict=True):
                count = None if time == np.inf else int(time)
                values = runs.optimizer, runs.problem, *labels, target, count, spent
                yield dict(zip(HITTING_COLUMNS, values, strict=True))


def read_results(path: Path, maximized: Collection[str] | None, targets: np.ndarray) -> list[Runs]:
    """The runs as recorded at their checkpoints. The file has no trace, time or direction.

    Args:
        path: The file.
        maximized: The names of those problems without an optimum on which higher is better.
        targets: Those of the benchmark, against which each row's share of targets is checked.
    """
    groups: dict[tuple[str, str], _Records] = defaultdict(dict)
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file)
        try:
            if tuple(next(reader, ())) != COLUMNS:
                raise ValueError(f"the header must be {','.join(COLUMNS)}")
            for row in filter(any, reader):
                if len(row) != len(COLUMNS):
                    raise ValueError(f"a row must have {len(COLUMNS)} cells")
                optimizer, problem, *labels, fitness, gap, share = row
                if gap and abs(np.mean(float(gap) <= targets) - float(share)) > 1e-6:
                    raise ValueError(
                        f"a gap of {gap} is not a share of {share}. If bench had other targets, "
                        "pass them as targets="
                    )
                group = groups[optimizer.removeprefix("'"), problem.removeprefix("'")]
                group[tuple(map(int, labels))] = [float(fitness), float(gap or "nan")]
        except (ValueError, csv.Error) as error:
            raise ValueError(f"{path}, line {reader.line_num}: {error}.") from None
    if not groups:
        raise ValueError(f"{path} has no rows.")
    return [_build_runs(path, *names, each, maximized) for names, each in groups.items()]


def _build_runs(
    path: Path, optimizer: str, problem: str, records: _Records, maximized: Collection[str] | None
) -> Runs:
    instances, seeds, counts = (tuple(dict.fromkeys(x)) for x in zip(*records, strict=True))
    counts = sorted(counts)
    if len(records) != len(instances) * len(seeds) * len(counts):
        raise ValueError(f"{path} lacks some rows of {optimizer!r} on {problem!r}.")
    values = [[[records[i, s, n] for n in counts] for s in seeds] for i in instances]
    fitness, gaps = np.moveaxis(np.array(values), -1, 0)
    if not np.isnan(gaps).all():
        optimum, maximize = _recover_optimum(fitness, gaps)
    elif maximized is None:
        raise ValueError(
            f"{path} does not store whether {problem!r} was maximized. Pass the names of the "
            "maximized problems as maximized=, or maximized=() if there are none."
        )
    else:
        optimum, maximize = None, problem in maximized
    with np.errstate(over="ignore"):  # The dtype decides the floor of the gaps.
        if np.array_equal(single := fitness.astype(np.float32), fitness, equal_nan=True):
            fitness = single
    return Runs(
        optimizer, problem, seeds, np.array(counts), fitness, optimum, maximize, np.nan, instances
    )


def _recover_optimum(fitness: np.ndarray, gaps: np.ndarray) -> tuple[np.ndarray, bool]:
    """Each instance's optimum and the direction, from scores and their gaps."""
    optima, votes = [], 0.0
    for scores, distances in zip(fitness, gaps, strict=True):
        is_finite = np.isfinite(distances)
        distances, first = np.unique(distances[is_finite], return_index=True)
        scores = scores[is_finite][first]
        votes += np.sign(np.diff(scores)).sum()
        # The smallest gap may be the dtype's floor, and a large one has a large rounding error.
        optima.append((scores[:2][-1], distances[:2][-1]) if scores.size else (0, 0))
    scores, distances = np.array(optima, float).T
    return (scores + distances, True) if votes < 0 else (scores - distances, False)
