"""A plot of a set of solutions: a Pareto front, or the optima among their parameters."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxevo.benchmarking.tables import replace_unprintable
from jaxevo.cli.solution_sets import Column, SolutionSet
from jaxevo.common.atomic_files import replace_file

PLOT_FILE = "solutions.png"

_MAX_PAIRED_COLUMNS, _MAX_PARALLEL_COLUMNS = 3, 20
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for a user's names


def write_solution_plot(directory: Path, solutions: SolutionSet, front: np.ndarray | None) -> None:
    with replace_file(directory / PLOT_FILE) as path:
        plot_solutions(solutions, front).savefig(path, dpi=120)


def plot_solutions(solutions: SolutionSet, front: np.ndarray | None = None) -> Figure:
    """Each pair of up to three columns, and parallel coordinates for more."""
    columns, count = _select_columns(solutions), len(solutions.scores)
    pairs = list(itertools.combinations(range(len(columns)), 2))
    if len(columns) > _MAX_PAIRED_COLUMNS:
        figure = Figure(figsize=(max(7, 0.9 * len(columns)), 4.5), layout="constrained")
        _plot_parallel_coordinates(figure.subplots(), columns)
    else:
        figure = Figure(figsize=(2.5 + 3.2 * len(pairs), 4.2), layout="constrained")
        for axes, (i, j) in zip(
            figure.subplots(1, len(pairs), squeeze=False)[0], pairs, strict=True
        ):
            _plot_pair(axes, columns[i], columns[j], None if front is None else front[:, [i, j]])
        if front is not None:
            handles, labels = figure.axes[0].get_legend_handles_labels()
            figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{count:,} solution{'' if count == 1 else 's'}", fontsize="medium")
    return figure


def _select_columns(solutions: SolutionSet) -> list[Column]:
    """The scores of a front. Optima have about one score, so their parameters distinguish them."""
    scores = zip(solutions.list_score_columns(), solutions.directions, strict=True)
    columns = [(f"{name} ({direction}imized)", values) for (name, values), direction in scores]
    if len(columns) > 1:
        return columns
    parameters = [x for x in solutions.list_parameter_columns() if x[1].dtype.kind in "biuf"]
    if 1 < len(parameters) <= _MAX_PARALLEL_COLUMNS:
        return parameters
    ranks = "solution", np.arange(len(solutions.scores))
    return [parameters[0] if len(parameters) == 1 else ranks, *columns]


def _plot_pair(axes: Axes, x: Column, y: Column, front: np.ndarray | None) -> None:
    if front is not None:
        axes.scatter(*front.T, s=2, color="0.75", label="reference front")
    axes.scatter(x[1], y[1], s=16, color="tab:blue", label="solutions")
    axes.set_xlabel(replace_unprintable(x[0]), **_PLAIN_TEXT)
    axes.set_ylabel(replace_unprintable(y[0]), **_PLAIN_TEXT)
    for axis, (_, values) in ((axes.xaxis, x), (axes.yaxis, y)):
        if values.dtype.kind != "f":
            axis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _plot_parallel_coordinates(axes: Axes, columns: Sequence[Column]) -> None:
    """A line for each solution. Each vertical axis spans the range that is written at its ends."""
    values, positions = np.array([x for _, x in columns], float).T, np.arange(len(columns))
    axes.vlines(positions, 0, 1, color="0.3", linewidth=1)
    if len(values):
        low, high = values.min(0), values.max(0)
        heights = np.divide(values - low, high - low, np.full_like(values, 0.5), where=high > low)
        lines = [np.stack([positions, row], 1) for row in heights]
        axes.add_collection(LineCollection(lines, array=heights[:, 0], linewidth=1, alpha=0.6))
        for position, ends in enumerate(zip(low, high, strict=True)):
            for height, end in zip((-0.04, 1.04), ends, strict=True):
                axes.text(position, height, f"{end:.4g}", ha="center", va="center", size="small")
    names = [replace_unprintable(name) for name, _ in columns]
    axes.set_xticks(positions, names, rotation=30, ha="right", **_PLAIN_TEXT)
    axes.set(xlim=(-0.3, len(columns) - 0.7), ylim=(-0.08, 1.08), yticks=[], frame_on=False)
