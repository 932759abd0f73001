"""The results of a benchmark, as arrays, statistics, tables, plots and files."""

import dataclasses
import itertools
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from jax.typing import ArrayLike

from jaxevo.benchmarking import csv_files, exports, running_times, statistics
from jaxevo.benchmarking.csv_files import COLUMNS
from jaxevo.benchmarking.running_times import RunningTime, tabulate_running_times
from jaxevo.benchmarking.runs import TARGETS, Runs, read_targets
from jaxevo.benchmarking.statistics import Curve, compare_ranks, correct_holm, estimate_median
from jaxevo.benchmarking.study import PLOT_FORMATS, Entry, Study
from jaxevo.benchmarking.tables import Style, Table, format_numbers, format_tables, format_verdict
from jaxevo.common.atomic_files import write_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ECDF_POINT_COUNT = 200
_TARGET_ROUNDING = 1e-12  # 1e-8 and a power of 10 may differ in the last bit
_STYLES: dict[str, Style] = {"md": "markdown", "tex": "latex"}


class Summary(NamedTuple):
    """One optimizer's final scores, against those of the first optimizer."""

    optimizer: str
    median: float
    low: float
    high: float
    p: float | None  # None for the first optimizer itself, or on a problem that it did not run
    is_better: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `bench` returns. Printing it gives the tables."""

    runs: tuple[Runs, ...]
    targets: np.ndarray = dataclasses.field(default_factory=TARGETS.copy)

    @classmethod
    def load(
        cls,
        directory: str | os.PathLike[str],
        maximized: Collection[str] | None = None,
        targets: ArrayLike = TARGETS,
    ) -> Self:
        """The finished runs in a directory of `bench` or `save`.

        Args:
            directory: It may be that of a study that is still running.
            maximized: Only for a directory with `results.csv` and no stored runs, as jaxevo 0.1.0
                wrote: the names of the maximized problems, among those without an optimum.
            targets: Likewise: the targets that it was written with.
        """
        study = Study(directory := Path(os.path.expanduser(directory)))
        if study.has_index:
            entries, stored_targets = study.read_index()
            if entries:
                return cls(tuple(map(study.read_runs, entries)), stored_targets)
        elif (path := directory / "results.csv").is_file():
            targets = read_targets(targets)
            return cls(tuple(csv_files.read_results(path, maximized, targets)), targets)
        raise FileNotFoundError(f"{directory} has no finished runs of bench.")

    def select(
        self, optimizers: Sequence[str] | None = None, problems: Sequence[str] | None = None
    ) -> Self:
        """The report of these names, in this order. The first optimizer becomes the reference."""
        optimizers = _check_selection("optimizers", optimizers, self.optimizers)
        problems = _check_selection("problems", problems, self.problems)
        by_names = {(runs.optimizer, runs.problem): runs for runs in self.runs}
        keys = itertools.product(optimizers, problems)
        return dataclasses.replace(self, runs=tuple(by_names[x] for x in keys if x in by_names))

    @property
    def optimizers(self) -> list[str]:
        return list(dict.fromkeys(runs.optimizer for runs in self.runs))

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(runs.problem for runs in self.runs))

    @property
    def has_targets(self) -> bool:
        return bool(self._get_comparable_runs())

    def _get_comparable_runs(self) -> list[Runs]:
        """The runs on problems with an optimum, less those that an interruption left incomplete."""
        counts, optimizer_count = Counter(runs.problem for runs in self.runs), len(self.optimizers)
        complete = (runs for runs in self.runs if counts[runs.problem] >= optimizer_count)
        return [runs for runs in complete if runs.optimum is not None]

    def _get_comparable_runs_of(self, optimizer: str) -> list[Runs]:
        selected = [runs for runs in self._get_comparable_runs() if runs.optimizer == optimizer]
        if not selected:
            raise ValueError(f"{optimizer!r} ran on no problem with an optimum.")
        return selected

    def scores(self, runs: Runs) -> np.ndarray:
        """(runs, checkpoints): `runs.measure`. Gaps end at the last target, and NaN is worst."""
        if runs.shows_gaps and (scores := runs.gaps) is not None:
            scores = np.maximum(scores, self.targets.min())
        else:
            worst = -np.inf if runs.maximize else np.inf
            scores = np.where(np.isfinite(runs.fitness), runs.fitness, worst)
        return scores.reshape(-1, scores.shape[-1])

    def shares(self, optimizer: str) -> tuple[np.ndarray, np.ndarray]:
        """Evaluation counts, and for each seed the share of targets that it reached within each.

        The share is a mean over the problems that have an optimum and that every optimizer ran,
        and over their instances.
        """
        selected = self._get_comparable_runs_of(optimizer)
        evaluations = np.unique(np.concatenate([runs.evaluations for runs in selected]))
        shares = []
        for runs in selected:
            share = np.pad(self._get_share(runs.gaps).mean(0), ((0, 0), (1, 0)))
            shares.append(share[:, np.searchsorted(runs.evaluations, evaluations, "right")])
        return evaluations, np.stack(shares).mean(0)

    def _get_share(self, gaps: Any) -> np.ndarray:
        return 1 - np.searchsorted(np.sort(self.targets), gaps) / len(self.targets)

    def _get_final_shares(self, optimizer: str) -> np.ndarray:
        """One for each seed. With one seed, as in COCO, the instances are the independent runs."""
        selected = self._get_comparable_runs_of(optimizer)
        if any(runs.fitness.shape[:2] != (len(selected[0].fitness), 1) for runs in selected):
            return self.shares(optimizer)[1][:, -1]
        return np.mean([self._get_share(runs.gaps)[:, 0, -1] for runs in selected], 0)

    def compute_hitting_times(self, optimizer: str, problem: str) -> np.ndarray:
        """(instances, seeds, targets): the evaluations until each target, or inf for a miss."""
        selected = self.select([optimizer], [problem]).runs
        if not selected or selected[0].trace is None:
            raise ValueError(f"The report has no hitting times of {optimizer!r} on {problem!r}.")
        shape = *selected[0].fitness.shape[:2], -1
        return selected[0].compute_hitting_times(self.targets).reshape(shape)

    def compute_running_times(self, targets: ArrayLike | None = None) -> list[RunningTime]:
        """Expected running times with intervals and rank tests, by default for five targets."""
        if targets is None:
            targets = running_times.select_table_targets(self.targets)
        targets = np.asarray(targets, float).reshape(-1)
        if not np.all(targets >= (last := self.targets.min()) * (1 - _TARGET_ROUNDING)):
            raise ValueError(f"targets must be at least {last:g}, where the runs stopped.")
        return running_times.compute_running_times(self.runs, self.optimizers[0], targets)

    def compute_ecdf(self, optimizer: str, evaluations: ArrayLike | None = None) -> Curve:
        """The fraction of targets hit within each evaluation count, with a bootstrap interval.

        It covers the same problems as `shares`. By default, the counts span the largest budget.
        """
        selected = self._get_comparable_runs_of(optimizer)
        if evaluations is None:
            budget = max(runs.evaluations[-1] for runs in selected)
            evaluations = np.unique(np.geomspace(1, budget, _ECDF_POINT_COUNT).round())
        counts = np.asarray(evaluations).reshape(-1)
        times = [runs.compute_hitting_times(self.targets) for runs in selected]
        return Curve(counts, *statistics.compute_ecdf(times, counts))

    def summary(self, problem: str | None = None) -> list[Summary]:
        """The final scores on one problem, or the shares of targets on all of them."""
        if problem is None:
            finals = {name: self._get_final_shares(name) for name in self.optimizers}
            return _compare_scores(finals, higher_is_better=True)
        selected = [runs for runs in self.runs if runs.problem == problem]
        if not selected:
            raise ValueError(f"problem must be one of {self.problems}, but it is {problem!r}.")
        finals = {runs.optimizer: self.scores(runs)[:, -1] for runs in selected}
        rows = _compare_scores(finals, selected[0].maximize and not selected[0].shows_gaps)
        has_reference = rows[0].optimizer == self.optimizers[0]
        return rows if has_reference else [row._replace(p=None, is_better=False) for row in rows]

    def table(self, problems: bool = True, style: Style = "markdown") -> str:
        """The shares of targets, and with `problems` the final scores on each."""
        against = f"Against {self.optimizers[0]}"
        tables = []
        if self.has_targets:
            comparable = self._get_comparable_runs()
            budgets = sorted({int(runs.evaluations[-1]) for runs in comparable})
            scope = [
                " to ".join(f"{each:,}" for each in dict.fromkeys((budgets[0], budgets[-1]))),
                f"{len({runs.problem for runs in comparable})} of {len(self.problems)}",
                format_numbers(n for runs in comparable for n in runs.instance_numbers),
            ]
            header = ["Optimizer", "Share of targets", "95% interval", against, "Seconds"]
            rows = [
                [*_format_cells(row, ".3f"), f"{self._sum_seconds(row.optimizer):.1f}", *scope]
                for row in self.summary()
            ]
            tables.append(Table([*header, "Evaluations", "Problems", "Instances"], rows))
        if problems:
            header = ["Problem", "Score", "Optimizer", "Median", "95% interval", against]
            rows = []
            for name, runs in {runs.problem: runs for runs in self.runs}.items():
                labels = name, runs.measure
                scope = f"{runs.evaluations[-1]:,}", format_numbers(runs.instance_numbers)
                rows += [[*labels, *_format_cells(x, ".4g"), *scope] for x in self.summary(name)]
            tables.append(Table([*header, "Evaluations", "Instances"], rows))
        return format_tables(tables, style)

    def format_running_times(
        self, targets: ArrayLike | None = None, style: Style = "markdown"
    ) -> str:
        """`compute_running_times` as a table."""
        rows = self.compute_running_times(targets)
        return format_tables([tabulate_running_times(rows, self.optimizers[0])], style)

    def _sum_seconds(self, optimizer: str) -> float:
        return sum(runs.seconds for runs in self.runs if runs.optimizer == optimizer)

    def __repr__(self) -> str:
        return self.table()

    def rows(self) -> Iterator[dict[str, Any]]:
        """One dict of `COLUMNS` for each run and checkpoint, as `pandas.DataFrame` takes them."""
        for runs in self.runs:
            gaps = runs.gaps
            arrays = runs.fitness, gaps, None if gaps is None else self._get_share(gaps)
            axes = runs.instance_numbers, runs.seeds, runs.evaluations.tolist()
            for index in np.ndindex(runs.fitness.shape):
                labels = (axis[i] for axis, i in zip(axes, index, strict=True))
                scores = (x if x is None else float(x[index]) for x in arrays)
                values = (runs.optimizer, runs.problem, *labels, *scores)
                yield dict(zip(COLUMNS, values, strict=True))

    def plot_targets(self) -> "Figure":
        """Each optimizer's `compute_ecdf`."""
        from jaxevo.benchmarking import plots  # matplotlib takes a second to import

        return plots.plot_targets({name: self.compute_ecdf(name) for name in self.optimizers})

    def plot_convergence(self) -> "Figure":
        """For each problem, the best score against evaluations: the median run, in its interval."""
        from jaxevo.benchmarking import plots

        curves = defaultdict(dict)
        for runs in self.runs:
            median = estimate_median(self.scores(runs))
            curves[runs.problem][runs.optimizer] = Curve(runs.evaluations, *median)
        return plots.plot_convergence(curves, {x.problem: x.measure for x in self.runs})

    def save(self, directory: str | os.PathLike[str]) -> list[Path]:
        """Store the runs for `load`, and `write_files`. Other results there are archived."""
        study = Study(directory := Path(os.path.expanduser(directory)))
        entries = [Entry.from_runs(runs) for runs in self.runs]
        with study.acquire_lock():
            for entry, runs in zip(entries, self.runs, strict=True):
                study.write_runs(entry, runs)
            study.write_index(entries, self.targets)
            return self.write_files(directory)

    def write_files(self, directory: Path) -> list[Path]:
        """Write all that derives from the runs: CSV files, tables, plots and exports."""
        from jaxevo.benchmarking import plots

        paths = []

        def add_path(name: str) -> Path:
            paths.append(directory / name)
            return paths[-1]

        csv_files.write_csv(add_path("results.csv"), COLUMNS, self.rows())
        for suffix, style in _STYLES.items():
            write_text(add_path(f"table.{suffix}"), self.table(style=style) + "\n")
        if rows := self.compute_running_times():
            hits = csv_files.iterate_hitting_rows(self.runs, self.targets)
            csv_files.write_csv(add_path("hitting-times.csv"), csv_files.HITTING_COLUMNS, hits)
            dictionaries = (row._asdict() for row in rows)
            csv_files.write_csv(add_path("running-times.csv"), RunningTime._fields, dictionaries)
            table = tabulate_running_times(rows, self.optimizers[0])
            for suffix, style in _STYLES.items():
                write_text(
                    add_path(f"running-times.{suffix}"), format_tables([table], style) + "\n"
                )
        figures = {"convergence": self.plot_convergence()}
        figures |= {"targets": self.plot_targets()} if self.has_targets else {}
        for stem, figure in figures.items():
            plots.save_figure(figure, [add_path(f"{stem}.{suffix}") for suffix in PLOT_FORMATS])
        for name, write in {"coco-data": exports.write_coco, "ioh-data": exports.write_ioh}.items():
            shutil.rmtree(path := add_path(name), ignore_errors=True)
            write(path, self.runs)
        return [path for path in paths if path.exists()]


def _check_selection(name: str, given: Sequence[str] | None, known: list[str]) -> list[str]:
    if given is not None and (isinstance(given, str) or not given or set(given) - set(known)):
        raise ValueError(f"{name} must be a list of some of {known}, but it is {given!r}.")
    return known if given is None else list(dict.fromkeys(given))


def _compare_scores(finals: dict[str, np.ndarray], higher_is_better: bool) -> list[Summary]:
    first, *others = (-scores if higher_is_better else scores for scores in finals.values())
    tests = [compare_ranks(costs, first) for costs in others]
    p_values = [None, *correct_holm([p for p, _ in tests])]
    wins = [False, *(is_lower for _, is_lower in tests)]
    return [
        Summary(name, *map(float, estimate_median(scores)), p, is_better)  # pyright: ignore
        for (name, scores), p, is_better in zip(finals.items(), p_values, wins, strict=True)
    ]


def _format_cells(row: Summary, style: str) -> list[str]:
    interval = f"{row.low:{style}} to {row.high:{style}}"
    return [row.optimizer, f"{row.median:{style}}", interval, format_verdict(row.p, row.is_better)]
