"""From the table [problem] to what `minimize` needs, and to the metrics that a run reports."""

import dataclasses
import typing
import warnings
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from jaxevo import problems
from jaxevo.cli import (
    bench_schema,
    control_schema,
    problem_schema,
    set_problems,
    suite_schema,
    user_code,
)
from jaxevo.cli.control_problems import build_control
from jaxevo.cli.saved_policies import save_policy
from jaxevo.cli.set_problems import SetDescription
from jaxevo.cli.summary import get_finite_score
from jaxevo.cli.worker_code import WorkerObjective
from jaxevo.common import pytrees
from jaxevo.common.pytrees import PyTree
from jaxevo.core.domains import TypedLeaf
from jaxevo.evaluation.constraints import parse_constraints
from jaxevo.problems import influence
from jaxevo.problems.policies import has_key_parameter
from jaxevo.storage.weights import load_weights

ANIMATION_FILE = "animation.gif"
CLASSIFIER_FILE = "classifier.json"

_BALANCE_STARTS = 256


@dataclasses.dataclass(frozen=True)
class Task:
    """A problem, ready to run.

    Attributes:
        objective: The function to optimize.
        params: The initial parameters.
        maximize: Whether higher is better.
        measure: The fitness's label in the plot.
        options: Further arguments of `minimize`.
        report: The metrics of the best model, for summary.json.
        files: The metadata needed to use the weights, as JSON by file name.
        data_checksum: Identifies the data set and its split, or the hypergraph.
        is_test_sampled: Whether the test split changes with the training data.
        write_outputs: Writes further files about the best model in the run's directory.
        bounds: The problem's own `lower` and `upper`, if it has any.
        set_description: The directions of a vector objective, and the indicators of a set.
    """

    objective: Callable[..., Any]
    params: PyTree
    maximize: bool
    measure: str
    options: dict[str, Any]
    report: Callable[[PyTree], dict[str, Any]] = lambda best: {}
    files: dict[str, Any] = dataclasses.field(default_factory=dict)
    data_checksum: int | None = None
    is_test_sampled: bool = False
    write_outputs: Callable[[PyTree, Path], None] = lambda best, directory: None
    bounds: dict[str, Any] = dataclasses.field(default_factory=dict)
    set_description: SetDescription = dataclasses.field(default_factory=SetDescription)


def build_task(table: problem_schema.ProblemTable, seed: int) -> Task:
    task = _BUILDERS[type(table)](table, seed)
    if table.weights is None:
        return task
    saved = load_weights(table.weights, like=task.params)
    return dataclasses.replace(task, params=jax.tree.map(_cast_like, task.params, saved))


def _cast_like(own: Any, saved: Any) -> Any:
    """Weights that were stored at half size must not make the search one in half precision."""
    if isinstance(own, TypedLeaf):  # It stays typed, and starts from the saved value.
        return own.domain.create_leaf(saved, "weights")
    is_float = pytrees.is_array(own) and jnp.issubdtype(own.dtype, jnp.floating)
    return saved.astype(own.dtype) if is_float else saved


def _load_model(reference: str, seed: int) -> PyTree:
    """A model, or a function that draws one from a key. A model may be callable too."""
    found = user_code.load_value(reference)
    is_model = not callable(found) or any(map(pytrees.is_array, jax.tree.leaves(found)))
    return found if is_model else user_code.load_function(reference, "key")(jax.random.key(seed))


def _build_control(table: control_schema.ControlTable, seed: int) -> Task:
    control = build_control(table, seed=seed, **_load_own_policy(table, seed))
    if table.animation:
        control.create_renderer()  # An environment that cannot be drawn is refused here.

    def report(best: PyTree) -> dict[str, Any]:
        if isinstance(control, problems.SwingUp):
            fraction = control.balanced(best, episodes=_BALANCE_STARTS)
            return {"balanced": float(fraction), "unseen_starts": _BALANCE_STARTS}
        return {"test_return": get_finite_score(control.test(best))}

    def write_outputs(best: PyTree, directory: Path) -> None:
        save_policy(directory, control, best)
        (directory / ANIMATION_FILE).unlink(missing_ok=True)  # It shows an earlier policy.
        if table.animation:
            try:
                control.save_animation(directory / ANIMATION_FILE, best)
            except Exception as error:
                message = f"The run is saved, but {ANIMATION_FILE} could not be drawn: {error}"
                warnings.warn(message, stacklevel=1)

    options = {"validate": control.validate}
    task = Task(control.objective, control.params, True, "mean return", options, report)
    return dataclasses.replace(task, write_outputs=write_outputs)


def _load_own_policy(table: control_schema.ControlTable, seed: int) -> dict[str, Any]:
    function = user_code.load_function(table.policy)
    arguments = ["params", "observation", *(["carry"] if table.carry else [])]
    keywords = ["key"] if function is not None and has_key_parameter(function) else []
    return {
        "policy": user_code.load_function(table.policy, *arguments, keywords=keywords),
        "params": table.params and _load_model(table.params, seed),
        "carry": table.carry and _load_model(table.carry, seed),
    }


def _build_classification(table: problem_schema.ClassificationTable, seed: int) -> Task:
    keys = {"held_out", "max_bytes", "channel_axis", "arrays"}
    options = table.model_dump(include=keys, exclude_none=True)
    data = problems.load_dataset(table.data, seed=table.split_seed, **options)
    problem = problems.classification(
        data, model=table.model, hidden=table.hidden, batch_size=table.batch_size, seed=seed
    )
    classifier = {
        "model": table.model,
        "input_shape": data.train.x.shape[1:],
        "channel_axis": data.channel_axis,
        "classes": data.classes,
        "mean": data.mean.tolist(),
        "deviation": data.deviation.tolist(),
    }

    def report(best: PyTree) -> dict[str, Any]:
        return {"test_accuracy": float(problem.accuracy(best)), "test_examples": len(data.test.y)}

    options = {"batches": problem.batches, "validate": problem.validate}
    task = Task(problem.objective, problem.params, False, "cross-entropy", options, report)
    provenance = {"data_checksum": data.checksum, "is_test_sampled": data.is_test_sampled}
    return dataclasses.replace(task, files={CLASSIFIER_FILE: classifier}, **provenance)


def _build_influence(table: problem_schema.InfluenceTable, seed: int) -> Task:
    options = table.model_dump(include={"header", "separator", "skip_columns", "edge_column"})
    hypergraph = problems.read_hypergraph(table.hypergraph, **options)
    model = problems.threshold_model(hypergraph, table.edge_fraction, table.node_fraction)
    problem = problems.seeding_problem(model, table.k)

    def report(best: PyTree) -> dict[str, Any]:
        baselines = {"degree": problems.degree_seeds, "greedy": problems.greedy_seeds}
        picks = {name: pick(model, table.k) for name, pick in baselines.items()}
        return {
            **problems.pick_seeds(best, problem)._asdict(),
            "baselines": {name: pick.spread for name, pick in picks.items()},
            "baseline_seeds": {name: pick.seeds for name, pick in picks.items()},
            "nodes": hypergraph.node_count,
            "hyperedges": hypergraph.edge_count,
        }

    network = influence.init_network(jax.random.key(seed), table.hidden)
    options = {"args": (problem,), "target": hypergraph.node_count}
    checksum = zlib.crc32(ascii(hypergraph.ids).encode())
    checksum = zlib.crc32(np.concatenate([hypergraph.starts, hypergraph.neighbours]), checksum)
    return Task(influence.objective, network, True, "spread", options, report, {}, checksum)


def _build_suite_function(table: suite_schema.SuiteFunctionTable, seed: int) -> Task:
    """The start is random, because the centre of the box is optimal in several functions."""
    problem = set_problems.build_suite_function(**table.get_values("weights"))
    start = jnp.asarray(np.random.default_rng(seed).uniform(problem.lower, problem.upper))
    bounds = {"lower": problem.lower, "upper": problem.upper}
    description = set_problems.describe_suite_function(problem)
    maximize = description.directions is None and problem.maximize
    return Task(problem, start, maximize, "fitness", {}, bounds=bounds, set_description=description)


def _build_user_problem(table: problem_schema.UserProblemTable, seed: int) -> Task:
    if table.float64:
        jax.config.update("jax_enable_x64", True)
    objective = user_code.load_function(table.objective)
    options = {"validate": user_code.load_function(table.validation, "params")}
    if table.args is not None:
        args = user_code.load_value(table.args)
        options["args"] = args if type(args) is tuple else (args,)
    if table.constraints is not None:
        options["constraints"] = _load_constraints(table.constraints)
    if isinstance(table.params, str):
        params = _load_model(table.params, seed)
    else:
        params = jnp.zeros(table.dimension) if table.params is None else jnp.array(table.params)
    description = set_problems.describe_user_problem(table)
    return Task(objective, params, table.maximize, "fitness", options, set_description=description)


def _load_constraints(reference: str) -> Any:
    """A function of `params`, or any other form that `minimize` takes."""
    value = user_code.load_value(reference)
    if parse_constraints(value) is None:
        raise ValueError(f"{reference} must be one or more constraints, but it is {value!r}.")
    return user_code.load_function(reference, "params") if callable(value) else value


def _build_function(table: problem_schema.FunctionTable, seed: int) -> Task:
    task = _build_user_problem(table, seed)
    options = task.options | {"has_aux": table.has_aux, "batched": table.batched}
    if table.batches is not None:
        options["batches"] = user_code.load_value(table.batches)
    if table.workers is not None or table.timeout is not None:
        options["map"] = jaxevo.Workers(table.workers or 1, table.timeout)
        task = dataclasses.replace(task, objective=WorkerObjective(table.objective))
    elif not table.traced:
        options["map"] = map if table.threads == 1 else ThreadPoolExecutor(table.threads).map
    return dataclasses.replace(task, options=options)


_BUILDERS: dict[type, Callable[[Any, int], Task]] = {
    **dict.fromkeys(typing.get_args(control_schema.ControlTables), _build_control),
    **dict.fromkeys(typing.get_args(suite_schema.SuiteFunctionTables), _build_suite_function),
    problem_schema.ClassificationTable: _build_classification,
    problem_schema.InfluenceTable: _build_influence,
    problem_schema.FunctionTable: _build_function,
    bench_schema.BenchFunctionTable: _build_user_problem,
}
