"""The command `jaxevo bench`: from its config to the arguments of `jaxevo.bench`."""

import dataclasses
import functools
import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from jaxevo import benchmarking, problems
from jaxevo.benchmarking.evosax_adapter import is_evosax_class
from jaxevo.cli import (
    bench_schema,
    devices,
    directories,
    problem_schema,
    schema,
    suite_schema,
    user_code,
)
from jaxevo.cli.config import to_toml
from jaxevo.cli.errors import find_closest, print_status, suggest_name
from jaxevo.cli.optimizers import build_mesh, build_optimizer
from jaxevo.cli.set_problems import build_suite_function
from jaxevo.cli.tasks import Task, build_task


def run_benchmark(config: bench_schema.BenchConfig, name: str, out: Path | None) -> int:
    text, console = to_toml(config), Console(stderr=True)
    with directories.open_study_directory(out, name, text) as directory:
        print_status(f"Device: {devices.describe_devices()}")
        optimizers = {label: _build_optimizer(table) for label, table in config.optimizers.items()}
        suite = _build_suite(config)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            bar = progress.add_task("Comparing", total=len(optimizers) * len(suite))

            def report_progress(_: benchmarking.Runs) -> None:
                directories.update_config(directory, text)
                progress.advance(bar)

            options = {"seeds": config.seeds, "out": directory, "callback": report_progress}
            benchmarking.bench(optimizers, suite, targets=config.targets, **options)
        print(benchmarking.Report.load(directory).table(), flush=True)
    print_status(f"Saved in {directory}")
    return 0


def _build_optimizer(table: bench_schema.BenchOptimizerTable) -> Any:
    if isinstance(table, bench_schema.PycmaTable):
        _import_peer("cma")
        return benchmarking.pycma(**table.get_values("kind", "options"), **table.options or {})
    if isinstance(table, bench_schema.EvosaxTable):
        known = vars(_import_peer("evosax.algorithms"))
        known = {name: value for name, value in known.items() if is_evosax_class(value)}
        if table.algorithm not in known:
            by_lowercase = {name.lower(): name for name in known}
            match = find_closest(table.algorithm, by_lowercase)
            hint = f"Did you mean {by_lowercase[match]}?" if match else suggest_name("", known)
            raise ValueError(f"evosax has no algorithm {table.algorithm}. {hint}")
        algorithm = functools.partial(known[table.algorithm], **table.options or {})
        return benchmarking.EvosaxOptimizer(algorithm, table.population_size, table.params or {})
    if table.name not in schema.PRESETS and _is_peer(found := user_code.load_value(table.name)):
        if keys := table.get_values("name"):
            raise ValueError(f"{table.name} is already built, so it cannot take {', '.join(keys)}.")
        return found
    # `bench` replaces these directions with those of each problem.
    return build_optimizer(table, build_mesh(table.mesh), ["min", "min"])


def _is_peer(value: Any) -> bool:
    is_wrapped = isinstance(value, benchmarking.HostOptimizer | benchmarking.EvosaxOptimizer)
    return is_wrapped or is_evosax_class(value)


def _import_peer(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}. Install it: pip install {name.partition('.')[0]}") from None


def _build_suite(config: bench_schema.BenchConfig) -> dict[str, Any]:
    suite = {}
    for label, table in config.problems.items():
        if isinstance(table, bench_schema.BbobTable):
            functions = _build_bbob(table, config.evaluations)
        elif isinstance(table, suite_schema.SuiteTable):
            functions = _build_set_suite(table, config.evaluations)
        else:
            suite[label] = _build_problem(table, config.evaluations)
            continue
        suite |= {f"{label} {name}": instances for name, instances in functions.items()}
    return suite


def _build_bbob(table: bench_schema.BbobTable, evaluations: int | None) -> dict[str, list[Any]]:
    budget = {} if evaluations is None else {"evaluations": evaluations}
    return {
        name: [dataclasses.replace(instance, **budget) for instance in instances]
        for name, instances in problems.bbob_suite(**table.get_values("kind")).items()
    }


def _build_set_suite(
    table: suite_schema.SuiteTable, evaluations: int | None
) -> dict[str, list[Any]]:
    keys = table.get_values("functions")
    indicator, numbers = keys.pop("indicator", None), keys.pop("instances", None)
    instances = [{}] if numbers is None else [{"instance": number} for number in numbers]
    budget = {} if evaluations is None else {"evaluations": evaluations}

    def build_instance(function: int, instance: dict[str, Any]) -> benchmarking.Problem:
        built = build_suite_function(function=function, **keys, **instance)
        problem = benchmarking.Problem.from_attributes(built, indicator)
        return dataclasses.replace(problem, **budget, **instance)

    return {f"f{x}": [build_instance(x, each) for each in instances] for x in table.functions}


def _build_problem(
    table: problem_schema.ProblemTable, evaluations: int | None
) -> benchmarking.Problem:
    task = build_task(table, seed=0)
    names = "args", "validate", "constraints"
    fields = {name: task.options[name] for name in names if name in task.options}
    fields |= {"params": task.params, "evaluations": evaluations}
    if isinstance(table, bench_schema.BenchFunctionTable):
        bounds = {"lower": table.lower, "upper": table.upper}
        fields |= {key: np.array(bound) for key, bound in bounds.items() if bound is not None}
        fields |= {"optimum": table.optimum, "evaluations": table.evaluations or evaluations}
        if (indicator := _build_indicator(table, task)) is not None:
            fields |= {"indicator": indicator, "directions": table.directions, "optimum": None}
        if table.dimension and not table.weights and None not in bounds.values():
            fields |= {"params": None, "dimension": table.dimension}
    return benchmarking.Problem(task.objective, maximize=task.maximize, **fields)


def _build_indicator(table: bench_schema.BenchFunctionTable, task: Task) -> Any:
    """`optimum` is the fitness of the peaks, or else the hypervolume of the front."""
    if table.optimum is not None and table.optimum_count is not None:
        radius = table.model_dump(include={"radius"}, exclude_none=True)
        return benchmarking.PeakRatio(table.optimum, table.optimum_count, **radius)
    if table.indicator is not None:
        return user_code.load_value(table.indicator)
    indicator = next(iter(task.set_description.indicators.values()), None)
    if isinstance(indicator, benchmarking.Hypervolume):
        return dataclasses.replace(indicator, optimum=table.optimum)
    return indicator
