import numpy as np
import pytest

from jaxevo.benchmarking import Report, Runs
from jaxevo.benchmarking.statistics import compute_ecdf, compute_ert
from jaxevo.benchmarking.traces import Trace

TARGETS = np.array([10.0, 1.0])


def create_runs(optimizer, problem, times, finals):
    """Each run has a gap of 50, and from its entry in `times` its final one. The budget is 100."""
    evaluations = np.stack([np.ones_like(times), times], 1).ravel()
    scores = np.stack([np.full(len(times), 50.0), finals], 1).ravel()
    spent = np.where(np.array(finals) <= 1, times, 100)
    trace, seeds = Trace(evaluations, scores, np.full(len(times), 2), spent), range(len(times))
    counts, fitness = trace.sample_scores(np.array([10, 100]))
    fields = tuple(seeds), counts, fitness[None], np.zeros(1), False, 0.0
    return Runs(optimizer, problem, *fields, trace=trace)


def test_ert_charges_a_miss_with_its_whole_budget():
    report = Report((create_runs("a", "p", [10, 30, 60, 70], [1, 0.5, 5, 20]),), TARGETS)
    easy, hard = report.compute_running_times()
    assert (easy.ert, easy.successes, hard.ert, hard.successes) == (200 / 3, 3, 240 / 2, 2)
    assert hard.low < hard.ert < hard.high == np.inf  # One resample in 16 has no success.
    assert "| 120 |" in report.format_running_times()
    with pytest.raises(ValueError, match="at least 1, where the runs stopped"):
        report.compute_running_times([0.1])


def test_the_ecdf_steps_at_the_exact_hitting_times():
    runs = create_runs("a", "p", [11, 31], [1, 5]), create_runs("a", "q", [12], [5])
    curve = Report(runs, TARGETS).compute_ecdf("a", [10, 11, 12, 30, 31])
    np.testing.assert_allclose(8 * curve.value, [0, 2, 4, 4, 5])
    np.testing.assert_allclose(8 * np.array([curve.low[-1], curve.high[-1]]), [4, 6])


def test_bootstrap_intervals_have_the_width_of_the_normal_approximation():
    times = np.random.default_rng(0).exponential(100, (400, 1))
    _, low, high = compute_ert(times, times[:, 0])
    assert high - low == pytest.approx(2 * 1.96 * times.std() / 20, rel=0.1)
    value, low, high = compute_ecdf([times], np.array([70]))
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(value * (1 - value)) / 20, rel=0.1)


def test_rank_tests_rank_misses_by_their_gaps_and_correct_over_optimizers_and_problems():
    times, gaps = np.arange(40, 46), np.arange(20.0, 26)
    runs = (
        create_runs("first", "hit", times, gaps / 100),
        create_runs("first", "miss", times, gaps),
        create_runs("other", "hit", times - 20, gaps / 30),
        create_runs("other", "miss", times - 20, gaps + 10),
    )
    rows = Report(runs, TARGETS).compute_running_times([1])
    assert [row.p for row in rows] == [None, pytest.approx(2 * 2 / 924)] * 2
    assert [row.is_better for row in rows[1::2]] == [True, False]
