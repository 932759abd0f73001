"""The set that `pareto` or `niching` found: its summary, its table and its weights files."""

import csv
import dataclasses
import numbers
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

import jaxevo
from jaxevo.cli.set_problems import SetDescription
from jaxevo.common import pytrees
from jaxevo.common.atomic_files import replace_file
from jaxevo.common.csv_escaping import escape_formula
from jaxevo.common.pytrees import PyTree
from jaxevo.core.parameter_layout import Leaf, ParameterLayout
from jaxevo.optimizers.pareto import Direction
from jaxevo.storage.weights import index_unstorable_options

TABLE_FILE = "solutions.csv"
WEIGHTS_DIRECTORY = "solutions"

_MAX_PARAMETER_COLUMNS = 1000

type Column = tuple[str, np.ndarray]  # a name, and a value for each solution


@dataclasses.dataclass(frozen=True)
class SolutionSet:
    """The solutions of a `Result` on the host, with a name and a direction for each score."""

    models: PyTree  # stacked
    scores: np.ndarray  # (n, M) for a vector objective, and otherwise (n,)
    names: Sequence[str]
    directions: Sequence[Direction]
    layout: ParameterLayout
    axes: PyTree  # 0 for each leaf of `models` that is stacked, and otherwise None

    @classmethod
    def create(
        cls, result: jaxevo.Result, optimizer: jaxevo.Optimizer, description: SetDescription
    ) -> Self:
        spec = result.state.spec
        signs = spec.objective_signs or [-1 if spec.maximize else 1]
        directions: list[Direction] = ["max" if sign < 0 else "min" for sign in signs]
        names = ["fitness"] if len(signs) == 1 else [f"f{i + 1}" for i in range(len(signs))]
        models, scores = jax.device_get((result.solutions, result.scores))
        names, axes = description.objective_names or names, optimizer.in_axes(result.state)
        return cls(models, np.asarray(scores), names, directions, spec.layout, axes)

    def get_model(self, index: int) -> PyTree:
        def select_row(leaf: Any, axis: int | None) -> Any:
            return leaf if axis is None else leaf[index]

        return jax.tree.map(select_row, self.models, self.axes)

    def list_score_columns(self) -> list[Column]:
        rows = self.scores.reshape(-1, len(self.names))
        return list(zip(self.names, rows.T, strict=True))

    def list_parameter_columns(self) -> list[Column]:
        """One for each searched value, or none if there are more than a table can show."""
        if sum(leaf.size for leaf in self.layout.searched) > _MAX_PARAMETER_COLUMNS:
            return []
        values, axes = jax.tree.flatten(self.models)
        pairs = zip(values, axes.flatten_up_to(self.axes), strict=True)
        stacked = [value for value, axis in pairs if axis is not None]
        pairs = zip(self.layout.searched, stacked, strict=True)
        return [column for leaf, array in pairs for column in _split_columns(leaf, array)]


def summarize_solutions(solutions: SolutionSet, description: SetDescription) -> dict[str, Any]:
    """The number of solutions, the range of each score, and the problem's indicators."""
    ranges = []
    columns = zip(solutions.list_score_columns(), solutions.directions, strict=True)
    for (name, values), direction in columns:
        ordered = sorted(values.tolist(), reverse=direction == "max") or [None]
        ranges.append(
            {"name": name, "direction": direction, "best": ordered[0], "worst": ordered[-1]}
        )
    summary = {"solution_count": len(solutions.scores), "objectives": ranges}
    arguments = solutions.models, solutions.scores, solutions.directions
    for name, indicator in description.indicators.items():
        key = name.lower().replace("+", "_plus").replace(" ", "_")
        summary[key] = indicator.compute_value(*arguments)
    return summary


def write_solutions(directory: Path, solutions: SolutionSet, params: PyTree) -> None:
    """Write each model's weights, and then the table that names their files."""
    paths = [f"{WEIGHTS_DIRECTORY}/{index}.safetensors" for index in range(len(solutions.scores))]
    (directory / WEIGHTS_DIRECTORY).mkdir(exist_ok=True)
    for index, path in enumerate(paths):
        model = index_unstorable_options(params, solutions.get_model(index))
        jaxevo.save_weights(directory / path, model)
    columns = [*solutions.list_score_columns(), *solutions.list_parameter_columns()]
    _write_table(directory / TABLE_FILE, [*columns, ("weights_file", np.array(paths, object))])
    for path in (directory / WEIGHTS_DIRECTORY).iterdir():  # A resumed run may have fewer.
        if re.fullmatch(r"[0-9]+\.safetensors", path.name) and int(path.stem) >= len(paths):
            path.unlink()


def _split_columns(leaf: Leaf, array: np.ndarray) -> Iterator[Column]:
    domain = leaf.domain
    if domain is not None and domain.options and domain.option_values is None:
        array = array if array.dtype == object else domain.convert_to_host(array)
    elif jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    for index in np.ndindex(leaf.shape):
        suffix = f"[{','.join(map(str, index))}]" if index else ""
        yield f"{leaf.name or 'x'}{suffix}", array[:, *index]


def _write_table(path: Path, columns: Sequence[Column]) -> None:
    names: dict[str, None] = {}
    for name, _ in columns:
        while name in names:  # A parameter may have the name of a score.
            name += "'"
        names[name] = None
    with replace_file(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(escape_formula, names))
        writer.writerows(zip(*(map(_format_cell, values) for _, values in columns), strict=True))


def _format_cell(value: Any) -> str:
    """A number keeps the digits that its dtype needs. An option of a choice stays text."""
    if isinstance(value, numbers.Number) or pytrees.is_array(value):
        return str(value)
    return escape_formula(getattr(value, "__name__", None) or str(value))
