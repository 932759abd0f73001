"""Plots of curves with intervals. They use no global state of matplotlib's, and need no display."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxevo.benchmarking.statistics import Curve
from jaxevo.benchmarking.tables import replace_unprintable
from jaxevo.common.atomic_files import replace_file

_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # names are not parsed as math
_DASHES = ("-", "--", ":", "-.")


def plot_targets(curves: Mapping[str, Curve]) -> Figure:
    """The fraction of targets reached against evaluations, for each optimizer."""
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    lines = [_plot_band(axes, style, curve) for style, curve in enumerate(curves.values())]
    axes.set(xscale="log", ylim=(0, 1), xlabel="Evaluations", ylabel="Share of targets reached")
    axes.grid(alpha=0.3)
    _add_legend(figure, lines, list(curves), loc="outside right upper")
    return figure


def plot_convergence(
    problems: Mapping[str, Mapping[str, Curve]], measures: Mapping[str, str]
) -> Figure:
    """A panel for each problem, with each optimizer's `Runs.measure` against evaluations."""
    optimizers = list(dict.fromkeys(name for curves in problems.values() for name in curves))
    columns = math.ceil(math.sqrt(1.5 * len(problems))) if len(problems) > 3 else len(problems)
    rows, lines = math.ceil(len(problems) / columns), {}
    figure = Figure(figsize=(max(6, 2.6 * columns), 2.1 * rows + 1.2), layout="constrained")
    for index, (problem, curves) in enumerate(problems.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for name, curve in curves.items():
            lines[name] = _plot_band(axes, optimizers.index(name), curve)
        measure = replace_unprintable(measures[problem])
        label = "Gap to the optimum" if measure == "gap" else measure[:1].upper() + measure[1:]
        is_distance = measure in ("gap", "IGD+") and any(map(_has_positive_value, curves.values()))
        axes.set(xscale="log", yscale="log" if is_distance else "linear")
        axes.set_ylabel(label, **_PLAIN_TEXT)
        # Layout dominates the run time. It is less with a fixed `y` and without minor ticks.
        axes.set_title(replace_unprintable(problem), y=1, fontsize="medium", **_PLAIN_TEXT)
        axes.minorticks_off()
    figure.supxlabel("Evaluations", fontsize="medium")
    options = {"loc": "outside upper center", "ncols": min(columns + 1, len(lines))}
    _add_legend(figure, list(lines.values()), list(lines), **options)
    return figure


def save_figure(figure: Figure, paths: Iterable[Path]) -> None:
    """Write it in the format of each path's suffix, with one layout for all."""
    for path in paths:
        with replace_file(path) as temporary_path:
            figure.savefig(temporary_path)
        figure.set_layout_engine(None)  # With "none", `savefig` would still draw twice.


def _has_positive_value(curve: Curve) -> bool:
    return bool(np.any(np.isfinite(curve.value) & (curve.value > 0)))


def _plot_band(axes: Axes, style: int, curve: Curve) -> Any:
    value, low, high = (np.where(np.isfinite(x), x, np.nan) for x in curve[1:])
    colour, dashes = f"C{style % 10}", _DASHES[style // 10 % len(_DASHES)]
    axes.fill_between(curve.evaluations, low, high, color=colour, alpha=0.2, linewidth=0)
    return axes.plot(curve.evaluations, value, dashes, color=colour)[0]


def _add_legend(figure: Figure, lines: Sequence[Any], names: Sequence[str], **options: Any) -> None:
    # The names go in afterwards, since a legend may drop one that starts with an underscore.
    legend = figure.legend(lines, ["name"] * len(lines), frameon=False, **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=replace_unprintable(name), **_PLAIN_TEXT)
