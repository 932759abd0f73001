"""Record which data and starting weights a run had, so that it resumes on the same ones."""

import json
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxevo.cli import directories, problem_schema, schema
from jaxevo.cli.config import read_config
from jaxevo.cli.tasks import CLASSIFIER_FILE, Task, build_task
from jaxevo.core.parameter_layout import get_initial_value
from jaxevo.storage.weights import save_weights

# The only array names that were read before runs had a data record.
_FORMAT_1_ROLES = {
    **dict.fromkeys(("x", "x_train"), "x"),
    **dict.fromkeys(("y", "y_train"), "y"),
    **{name: name for name in ("x_test", "y_test")},
}


def record_inputs(directory: Path, config: schema.RunConfig, task: Task) -> None:
    """Store the data's checksum, and a copy of `weights`, whose file another run may replace."""
    if config.problem.weights is not None and task.is_test_sampled:
        _check_test_rows_are_unseen(config.problem, task)
    record_data(directory, task)
    if config.run.checkpoints and config.problem.weights is not None:
        start = jax.tree.map(get_initial_value, task.params)
        save_weights(directory / directories.START_WEIGHTS, start)


def _check_test_rows_are_unseen(problem: Any, task: Task) -> None:
    """Refuse weights that were trained on another split of the same file."""
    weights = Path(problem.weights)
    source = weights if weights.is_dir() else weights.parent
    is_run = all((source / name).is_file() for name in (directories.CONFIG, CLASSIFIER_FILE))
    if not (is_run and _has_data_changed(source, task)):
        return
    earlier = read_config(schema.RunConfig, source / directories.CONFIG).problem
    if isinstance(earlier, problem_schema.ClassificationTable) and earlier.data == problem.data:
        raise ValueError(
            f"{source} was trained on another split of {problem.data}, so test rows would include "
            "its training rows. Restore data, held_out and split_seed, or add unseen rows to the "
            "file as x_test and y_test."
        )


def record_data(directory: Path, task: Task) -> None:
    if task.data_checksum is not None:
        directories.write_json(directory / directories.DATA_RECORD, {"crc32": task.data_checksum})


def restore_task(
    directory: Path, stored: schema.RunConfig, config: schema.RunConfig
) -> tuple[schema.RunConfig, Task]:
    """Build the task of a resumed run, or raise `ValueError` if its data has changed."""
    problem, record_path = config.problem, directory / directories.DATA_RECORD
    if problem.kind != stored.problem.kind:
        raise ValueError(f"A run keeps its problem.kind, {stored.problem.kind!r}.")
    if isinstance(problem, problem_schema.ClassificationTable) and not record_path.exists():
        problem = _pin_format_1_defaults(problem)
        config = config.model_copy(update={"problem": problem})
    start_path = directory / directories.START_WEIGHTS
    if problem.weights == stored.problem.weights and problem.weights and start_path.exists():
        problem = problem.model_copy(update={"weights": str(start_path)})
    task = build_task(problem, config.seed)
    if _has_data_changed(directory, task):
        source = "data, held_out or split_seed" if CLASSIFIER_FILE in task.files else "hypergraph"
        raise ValueError(
            f"The {source} has changed since {directory} was started, so its results would mix two "
            "data sets or splits. Restore the original, or start a new run."
        )
    return config, task


def _has_data_changed(directory: Path, task: Task) -> bool:
    if (path := directory / directories.DATA_RECORD).exists():
        return json.loads(path.read_bytes())["crc32"] != task.data_checksum
    if CLASSIFIER_FILE not in task.files or not (path := directory / CLASSIFIER_FILE).exists():
        return False
    # Without a data record, the statistics of the training split identify it.
    stored, current = json.loads(path.read_bytes()), task.files[CLASSIFIER_FILE]
    return stored["classes"] != list(current["classes"]) or not all(
        len(stored[key]) == len(current[key])
        and np.allclose(stored[key], current[key], 1e-12, 1e-12 * np.array(current["deviation"]))
        for key in ("mean", "deviation")
    )


def _pin_format_1_defaults(
    problem: problem_schema.ClassificationTable,
) -> problem_schema.ClassificationTable:
    """Make explicit how a run without a data record read its file, which decided its split."""
    defaults: dict[str, object] = {"channel_axis": -1}
    if zipfile.is_zipfile(problem.data):
        with zipfile.ZipFile(problem.data) as archive:
            names = [member.removesuffix(".npy") for member in archive.namelist()]
        roles = {_FORMAT_1_ROLES[x.lower()]: x for x in names if x.lower() in _FORMAT_1_ROLES}
        if {"x", "y"} <= roles.keys():
            defaults["arrays"] = problem_schema.ArrayNames(**roles)
    unset = {key: value for key, value in defaults.items() if getattr(problem, key) is None}
    return problem.model_copy(update=unset)
