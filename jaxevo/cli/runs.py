"""Start or resume a run, and write its outputs."""

import contextlib
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

import jaxevo
from jaxevo.cli import devices, directories, provenance
from jaxevo.cli.config import read_config, to_toml
from jaxevo.cli.errors import INTERRUPTED, print_status
from jaxevo.cli.history_files import HistoryTable, write_plot
from jaxevo.cli.optimizers import build_mesh, build_task_optimizer
from jaxevo.cli.schema import RunConfig
from jaxevo.cli.solution_plots import write_solution_plot
from jaxevo.cli.solution_sets import SolutionSet, summarize_solutions, write_solutions
from jaxevo.cli.summary import RunSummary, format_summary, summarize
from jaxevo.cli.tasks import Task, build_task
from jaxevo.loop.progress import Progress, open_progress_display
from jaxevo.storage.weights import index_unstorable_options

_NO_SCORE_MESSAGE = "Every evaluation failed: the objective gave no finite score."
_OUTAGE_MESSAGE = "The run ended in an outage of the objective. Its earlier best member is saved."
_INFEASIBLE_MESSAGE = "No feasible member was found. The one with the lowest violation is saved."


class RunOutput(NamedTuple):
    directory: Path
    summary: RunSummary


def start_run(config: RunConfig, name: str, out: Path | None) -> RunOutput:
    """Run a search in a new directory."""
    if jax.process_count() > 1 and out is None:
        raise ValueError("With several processes, give each the same --out, which all can reach.")
    with _claim_on_primary(directories.create_directory(out, name, to_toml(config))) as claimed:
        directory = claimed or out
        assert directory is not None
        task = build_task(config.problem, config.seed)
        if devices.is_primary():
            provenance.record_inputs(directory, config, task)
        return RunOutput(directory, _run_search(config, task, directory))


def resume_run(directory: Path, settings: list[str]) -> RunOutput:
    """Resume from the directory's last checkpoint, or from the start if it has none."""
    path = directory / directories.CONFIG
    if not directory.exists():
        raise FileNotFoundError(f"There is no directory {directory}.")
    if not path.is_file():
        raise FileNotFoundError(f"{directory} is not a run directory: it has no {path.name}.")
    read_config(RunConfig, path)  # Nothing is written in a directory of another program.
    with _claim_on_primary(directories.reopen_directory(directory)):
        stored, config = read_config(RunConfig, path), read_config(RunConfig, path, settings)
        if config.seed != stored.seed:
            raise ValueError("A run keeps its seed. For another, start a new run from its config.")
        has_checkpoint = directories.has_checkpoint(directory)
        # A config.toml in another format is the user's own, and must not be overwritten.
        can_restart = path.read_bytes() == to_toml(stored).encode()
        can_restart &= not directories.has_finished_generation(directory)
        if not config.run.checkpoints or not (has_checkpoint or can_restart):
            raise ValueError(f"{directory} has no checkpoints. To start again: jaxevo run {path}")
        if has_checkpoint:
            config, task = provenance.restore_task(directory, stored, config)
        else:
            task = build_task(config.problem, config.seed)
        if jax.process_count() > 1:  # The others must have read the directory before it changes.
            multihost_utils.sync_global_devices("resume")
        if devices.is_primary():
            directories.stage_config(directory, to_toml(config))
            if not has_checkpoint:
                provenance.record_inputs(directory, config, task)
        summary = _run_search(config, task, directory)
        if devices.is_primary():
            directories.commit_config(directory, to_toml(config))
            provenance.record_data(directory, task)
    return RunOutput(directory, summary)


def print_result(output: RunOutput, render: Callable[[RunSummary], str] = format_summary) -> int:
    """Print the result, and give the exit status."""
    directory, summary = output
    is_interrupted = summary["stop_reason"] == "interrupted"
    failure = None if is_interrupted else _explain_failure(summary)
    if devices.is_primary():
        print(render(summary), end="", flush=True)
        print_status(f"Saved in {directory}")
        if is_interrupted and directories.has_progress(directory):
            print_status(f"To resume: jaxevo resume {shlex.quote(str(directory))}")
        if failure is not None:
            print_status(f"error: {failure}")
    return INTERRUPTED if is_interrupted else int(failure is not None)


def _explain_failure(summary: RunSummary) -> str | None:
    if summary["best_fitness"] is None:
        return _NO_SCORE_MESSAGE
    if summary["stop_reason"] == "failed":
        return _OUTAGE_MESSAGE
    return None if summary.get("feasible", True) else _INFEASIBLE_MESSAGE


@contextlib.contextmanager
def _claim_on_primary(claim: contextlib.AbstractContextManager[Path]) -> Iterator[Path | None]:
    """Only process 0 claims the directory. The others wait, and raise if it fails."""
    with contextlib.ExitStack() as stack:
        directory = None
        try:
            directory = stack.enter_context(claim) if devices.is_primary() else None
        finally:
            is_claimed = np.array(directory is not None)
            if jax.process_count() > 1:
                is_claimed = multihost_utils.broadcast_one_to_all(is_claimed)
        if not is_claimed:
            raise OSError("Process 0 could not claim the run's directory: see its message.")
        yield directory


def _run_search(config: RunConfig, task: Task, directory: Path) -> RunSummary:
    mesh = build_mesh(config.optimizer.mesh)
    optimizer = build_task_optimizer(config.optimizer, mesh, task)
    device = devices.describe_devices(mesh)
    if devices.is_primary():
        print_status(f"Device: {device}")
    options = task.options | config.run.get_values("checkpoints", "checkpoint_every")
    if config.run.checkpoints:
        options["checkpoint_dir"] = directory / directories.CHECKPOINTS
        options["checkpoint_every"] = config.run.checkpoint_every
        if "map" in options and devices.is_primary():
            print_status(f"Evaluation log: {directory / directories.EVALUATION_LOG}")
    search = jaxevo.maximize if task.maximize else jaxevo.minimize
    table = HistoryTable(directory)
    with open_progress_display(True) as show_progress:

        def report_progress(progress: Progress) -> None:
            if show_progress:  # Only process 0 has it.
                table.update(progress.history)
                show_progress(progress)

        options |= {"key": config.seed, "progress": report_progress}
        result = search(task.objective, task.params, optimizer, **options)
    best = jax.tree.map(_gather_leaf, result.best)
    description, solutions, measure = task.set_description, None, task.measure
    if result.solutions is not None:
        solutions = SolutionSet.create(result, optimizer, description)
        measure = solutions.names[0]  # A history has the first objective.
    if devices.is_primary():
        stored = index_unstorable_options(task.params, best)
        jaxevo.save_weights(directory / directories.WEIGHTS, stored)
        for name, content in task.files.items():
            directories.write_json(directory / name, content)
        table.update(result.history, is_final=True)
        write_plot(directory, result.history, measure)
        if solutions is not None:
            write_solutions(directory, solutions, task.params)
            write_solution_plot(directory, solutions, description.front)
    summary = task.report(best) | summarize(result, config, device)
    summary |= {} if solutions is None else summarize_solutions(solutions, description)
    if devices.is_primary():
        directories.write_json(directory / directories.SUMMARY, summary)
        task.write_outputs(best, directory)
    return summary


def _gather_leaf(leaf: Any) -> Any:
    is_sharded = isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
    if is_sharded and not leaf.is_fully_addressable:
        return multihost_utils.process_allgather(leaf, tiled=True)
    return jax.device_put(leaf, jax.local_devices()[0]) if is_sharded else leaf
