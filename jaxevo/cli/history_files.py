"""A run's history as a table and as a plot."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxevo.common.atomic_files import replace_file
from jaxevo.common.csv_escaping import escape_formula
from jaxevo.loop.history import Columns

_STYLES: dict[str, dict[str, Any]] = {
    "mean_fitness": {"label": "population mean", "color": "0.7", "linewidth": 1},
    "best_fitness": {"label": "best member", "color": "tab:blue", "linewidth": 1},
    "validation": {"label": "validation", "color": "tab:orange", "linewidth": 1.5},
}
_RESTART_STYLE = {
    "label": "restart",
    "color": "tab:red",
    "linestyle": ":",
    "alpha": 0.4,
    "zorder": 0,
}
_LOGARITHMIC_LABELS = {"step_size": "step size", "diagonal_condition": "diagonal\ncondition"}
# These may be zero, so their axes are linear.
_LINEAR_LABELS = {
    "violation": "violation",
    "front_size": "front size",
    "solution_count": "solutions",
}
_ROWS_PER_BLOCK = 10_000


class HistoryTable:
    """history.csv, with one row a generation. A cell is empty where there is no value.

    The first update replaces the file, since a killed run may have written rows beyond its last
    checkpoint, or part of one. Later updates append, unless the history has gained a column.
    """

    def __init__(self, directory: Path) -> None:
        self._path, self._row_count = directory / "history.csv", 0
        self._names: list[str] | None = None

    def update(self, history: Columns, is_final: bool = False) -> None:
        """Write the new rows. A history without any is written only if it `is_final`."""
        row_count = len(history.get("generation", ()))
        if row_count == self._row_count and not is_final:
            return
        first = [name for name in ("generation", "evaluations", "best_fitness") if name in history]
        names = list(dict.fromkeys([*first, *history]))
        if names == self._names:
            _append_rows(self._path, [history[name][self._row_count :] for name in names])
        else:
            with replace_file(self._path) as path:
                path.write_bytes(_format_rows([map(escape_formula, names)]))
                _append_rows(path, [history[name] for name in names])
        self._names, self._row_count = names, row_count


def _append_rows(path: Path, columns: list[np.ndarray]) -> None:
    """Each write ends with a whole row, for a program that reads the file meanwhile."""
    with path.open("ab") as file:
        for start in range(0, max(map(len, columns), default=0), _ROWS_PER_BLOCK):
            block = (column[start : start + _ROWS_PER_BLOCK] for column in columns)
            cells = (np.where(np.isnan(each), "", each.astype(str)).tolist() for each in block)
            file.write(_format_rows(zip(*cells, strict=True)))
            file.flush()


def _format_rows(rows: Iterable[Iterable[str]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def write_plot(directory: Path, history: Columns, measure: str) -> None:
    """Write convergence.png. `measure` says what the fitness is."""
    with replace_file(directory / "convergence.png") as path:
        _plot_history(history, measure).savefig(path, dpi=120)


def _plot_history(history: Columns, measure: str) -> Figure:
    """The scores, and below them a panel for each diagnostic that the search reports."""
    names = [name for name in _LINEAR_LABELS | _LOGARITHMIC_LABELS if name in history]
    figure = Figure(figsize=(7, 4 + 1.3 * len(names)), layout="constrained")
    heights = [3, *[1] * len(names)]
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    _plot_scores(panels[0], history, measure)
    for axes, name in zip(panels[1:], names, strict=True):
        x, y = _select_finite(history, name)
        if name in _LOGARITHMIC_LABELS:
            x, y = x[y > 0], y[y > 0]
            axes.set(yscale="log" if len(y) else "linear")
        axes.plot(x, y, color="tab:green", linewidth=1)
        axes.set(ylabel=(_LINEAR_LABELS | _LOGARITHMIC_LABELS)[name])
        axes.minorticks_off()
    restarts = np.flatnonzero(np.diff(history.get("restarts", [])) > 0)
    for axes in panels:
        if restarts.size:
            x, span = history["evaluations"][restarts], axes.get_xaxis_transform()
            axes.vlines(x, 0, 1, transform=span, **_RESTART_STYLE)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    panels[-1].set(xlabel="evaluations")
    handles, labels = panels[0].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside upper center", ncols=4, frameon=False)
    return figure


def _plot_scores(axes: Axes, history: Columns, measure: str) -> None:
    axes.set_ylabel(measure, parse_math=False)
    lines = {name: _select_finite(history, name) for name in _STYLES if name in history}
    lines = {name: (x, y) for name, (x, y) in lines.items() if len(x)}
    for name, (x, y) in lines.items():
        has_dots = name == "validation" or len(x) == 1
        axes.plot(x, y, marker="." if has_dots else "", **_STYLES[name])
    if lines:
        # One outlier can make the mean huge, so only its median sets the range.
        shown = [[np.median(y)] if name == "mean_fitness" else y for name, (_, y) in lines.items()]
        _set_y_limits(axes, np.concatenate(shown))


def _select_finite(history: Columns, name: str) -> tuple[np.ndarray, np.ndarray]:
    is_known = np.isfinite(history[name])
    return history["evaluations"][is_known], history[name][is_known].astype(float)


def _set_y_limits(axes: Axes, values: np.ndarray) -> None:
    """Fit the vertical axis to `values`, on a log scale if they span three orders or more."""
    positive = values[values > 0]
    if values.min() >= 0 and values.max() > 1000 * positive.min(initial=np.inf):
        axes.set(yscale="log", ylim=(positive.min() / 2, positive.max() * 2))
    elif margin := 0.05 * np.ptp(values):
        axes.set(ylim=(values.min() - margin, values.max() + margin))
