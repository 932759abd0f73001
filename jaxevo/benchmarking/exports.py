"""Write runs in the formats of COCO, for `cocopp`, and of IOHprofiler, for IOHanalyzer."""

import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxevo.benchmarking.runs import Runs

_COCO_COLUMNS = (
    "% f evaluations | g evaluations | best noise-free fitness - Fopt | measured fitness | "
    "best measured fitness\n"
)
_IOH_FORMAT_VERSION = "0.4.2"
_FIRST_OWN_FUNCTION_ID = 101  # after BBOB's
_MAX_NAME_LENGTH = 60


class _Log(NamedTuple):
    """One run as both formats have it: from its first evaluation to its last."""

    instance: int
    optimum: float
    evaluations: list[int]
    values: list[float]  # the best so far: gaps, or without an optimum, scores


def write_coco(directory: Path, all_runs: Sequence[Runs]) -> None:
    """A subdirectory for each optimizer, with its runs on BBOB functions."""
    selected = [x for x in all_runs if x.trace is not None and x.bbob_function is not None]
    for name, own_runs in _group_by_optimizer(selected):
        groups = defaultdict(list)
        for runs in own_runs:
            groups[runs.bbob_function, runs.dimension] += _list_logs(runs)
        for (function, dimension), logs in groups.items():
            stem = f"bbobexp_f{function}_DIM{dimension}"
            data_path = f"data_f{function}/{stem}.dat"
            text = "".join(_COCO_COLUMNS + "".join(_format_coco_lines(log)) for log in logs)
            for suffix in (".dat", ".tdat"):  # Each improvement serves both targets and budgets.
                _write_file((directory / name / data_path).with_suffix(suffix), text)
            totals = (f"{x.instance}:{x.evaluations[-1]}|{x.values[-1]:.1e}" for x in logs)
            header = (
                f"suite = 'bbob', funcId = {function}, DIM = {dimension}, Precision = 1.000e-08, "
                f"algId = '{name}', logger = 'bbob', data_format = 'bbob-new2'"
            )
            index = f"{header}\n% jaxevo.bench\n{', '.join([data_path, *totals])}\n"
            _write_file(directory / name / f"{stem}.info", index)


def _format_coco_lines(log: _Log) -> Iterator[str]:
    for count, gap in zip(log.evaluations, log.values, strict=True):
        gap = min(gap, 1e21)  # COCO's own value for a failure: cocopp takes the logarithm.
        yield f"{count} 0 {gap!r} {gap + log.optimum:+.9e} {gap + log.optimum:+.9e}\n"


def write_ioh(directory: Path, all_runs: Sequence[Runs]) -> None:
    """A subdirectory for each optimizer, with its runs on every problem."""
    selected = [runs for runs in all_runs if runs.trace is not None]
    problems = dict.fromkeys(runs.problem for runs in selected if runs.bbob_function is None)
    own_ids = dict(zip(problems, itertools.count(_FIRST_OWN_FUNCTION_ID)))
    for name, own_runs in _group_by_optimizer(selected):
        functions = defaultdict(list)
        for runs in own_runs:
            functions[runs.bbob_function or own_ids[runs.problem]].append(runs)
        for function, group in functions.items():
            _write_ioh_function(directory / name, function, group)


def _write_ioh_function(directory: Path, function: int, group: Sequence[Runs]) -> None:
    first, dimensions, scenarios = group[0], defaultdict(list), []
    for runs in group:
        dimensions[runs.dimension] += _list_logs(runs)
    for dimension, logs in dimensions.items():
        path, lines, summaries = (
            f"data_f{function}/IOHprofiler_f{function}_DIM{dimension}.dat",
            [],
            [],
        )
        for instance, _, counts, values in logs:
            lines += ["evaluations raw_y\n", *map("{} {!r}\n".format, counts, values)]
            # JSON has no infinity.
            score = float(np.nan_to_num(values[-1]))
            best = {"evals": counts[values.index(values[-1])], "y": score, "x": []}
            summaries.append({"instance": instance, "evals": counts[-1], "best": best})
        _write_file(directory / path, "".join(lines))
        scenarios.append({"dimension": dimension, "path": path, "runs": summaries})
    index = {
        "version": _IOH_FORMAT_VERSION,
        "suite": "unknown_suite" if first.bbob_function is None else "BBOB",
        "function_id": function,
        "function_name": first.problem if first.bbob_function is None else f"f{function}",
        "maximization": first.maximize and first.optimum is None,
        "algorithm": {"name": first.optimizer, "info": "jaxevo.bench"},
        "attributes": ["evaluations", "raw_y"],
        "scenarios": scenarios,
    }
    _write_file(directory / f"IOHprofiler_f{function}.json", json.dumps(index) + "\n")


def _list_logs(runs: Runs) -> list[_Log]:
    assert runs.trace is not None
    sign = -1 if runs.maximize and runs.optimum is None else 1
    optima = np.zeros(len(runs.fitness)) if runs.optimum is None else runs.optimum
    labels = zip(runs.run_labels, optima.repeat(len(runs.seeds)), runs.trace.spent, strict=True)
    logs = []
    for ((instance, _), optimum, spent), (counts, values) in zip(
        labels, runs.iterate_traces(), strict=True
    ):
        if counts[0] > 1:  # A validated run has no score until its first generation ends.
            counts, values = np.insert(counts, 0, 1), np.insert(values, 0, sign * np.inf)
        if counts[-1] < spent:
            counts, values = np.append(counts, spent), np.append(values, values[-1])
        values = sign * np.minimum.accumulate(sign * values)
        logs.append(_Log(instance, float(optimum), counts.tolist(), values.tolist()))
    return logs


def _group_by_optimizer(all_runs: Iterable[Runs]) -> Iterator[tuple[str, list[Runs]]]:
    """Each optimizer's runs, under a name that is safe and distinct on any file system."""
    groups, used = defaultdict(list), set()
    for runs in all_runs:
        groups[runs.optimizer].append(runs)
    for optimizer, group in groups.items():
        stem = re.sub(r"[^A-Za-z0-9]+", "-", optimizer)[:_MAX_NAME_LENGTH].strip("-") or "optimizer"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name.lower() not in used)
        used.add(name.lower())
        yield name, group


def _write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
