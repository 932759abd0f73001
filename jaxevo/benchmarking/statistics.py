"""Medians, running times, their intervals and rank tests. Failed runs count as the worst."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # Its subpackages load on first use, and `stats` takes a second.

_RESAMPLE_COUNT, _RESAMPLE_BATCH = 2000, 100


class Estimate(NamedTuple):
    """Values with the ends of their 95% intervals."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Curve(NamedTuple):
    """An `Estimate` at each evaluation count."""

    evaluations: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate_median(values: np.ndarray) -> Estimate:
    """The median over the first axis, and the ends of a 95% interval for it from order statistics.

    Below six values no such interval exists, and it is their range, which for five covers 94%.
    """
    ordered, count = np.sort(values, axis=0), len(values)
    outside = max(0, int(scipy.stats.binom.ppf(0.025, count, 0.5)) - 1)
    median = ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2
    return Estimate(median, ordered[outside], ordered[count - 1 - outside])


def compare_ranks(costs: np.ndarray, reference: np.ndarray) -> tuple[float, bool]:
    """The two-sided p of the Mann–Whitney test, and whether `costs` tend to be the lower."""
    if np.all(np.concatenate([costs, reference]) == costs[0]):
        return 1.0, False
    statistic, p = np.array(scipy.stats.mannwhitneyu(costs, reference))
    return float(p), bool(statistic < costs.size * reference.size / 2)


def correct_holm(p: list[float]) -> list[float]:
    """Apply Holm's correction for multiple comparisons."""
    order = np.argsort(p)
    corrected = np.empty(len(p))
    corrected[order] = np.maximum.accumulate(np.sort(p) * np.arange(len(p), 0, -1))
    return np.minimum(corrected, 1).tolist()


def compute_ert(times: np.ndarray, spent: np.ndarray) -> Estimate:
    """The expected running time for each target: all runs' evaluations over their successes.

    Args:
        times: (runs, targets), hitting times with inf for a miss.
        spent: (runs,), the evaluations of each run.
    """
    totals = np.concatenate([np.minimum(times, spent[:, None]), np.isfinite(times)], 1)
    costs, successes = np.split(_bootstrap_sums(totals, np.random.default_rng(0)), 2, 1)
    with np.errstate(divide="ignore"):
        return _summarize_resamples(costs / successes)


def compute_ecdf(problems: Sequence[np.ndarray], counts: np.ndarray) -> Estimate:
    """The fraction of hitting times up to each of `counts`, as a mean over `problems`.

    Each problem is a (runs, targets) array. Whole runs are resampled, within their problem.
    """
    generator, fractions = np.random.default_rng(0), np.zeros((1 + _RESAMPLE_COUNT, len(counts)))
    for times in problems:
        hits = np.stack([np.searchsorted(row, counts, "right") for row in np.sort(times)])
        fractions += _bootstrap_sums(hits.astype(float), generator) / times.size
    return _summarize_resamples(fractions / len(problems))


def compare_running_times(times: np.ndarray, gaps: np.ndarray, split: int) -> tuple[float, bool]:
    """`compare_ranks` for the runs before index `split`, against the rest.

    Runs rank by their hitting `times`. Those that missed the target follow, by their final `gaps`.
    """
    costs = np.stack([times, np.where(np.isfinite(times), 0, gaps)], 1)
    ranks = np.unique(costs, axis=0, return_inverse=True)[1]
    return compare_ranks(ranks[:split], ranks[split:])


def _bootstrap_sums(rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """The sum of `rows`, followed by that of each resample."""
    count, sums = len(rows), [rows.sum(0, keepdims=True)]
    for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH):
        sums.append(generator.multinomial(count, np.full(count, 1 / count), _RESAMPLE_BATCH) @ rows)
    return np.concatenate(sums)


def _summarize_resamples(values: np.ndarray) -> Estimate:
    """The first row, with the percentile interval of the others. Interpolating inf gives NaN."""
    low, high = np.quantile(values[1:], (0.025, 0.975), axis=0, method="inverted_cdf")
    return Estimate(values[0], low, high)
