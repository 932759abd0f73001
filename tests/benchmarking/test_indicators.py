"""The hypervolume and IGD+ on sets whose values follow from their definitions."""

import numpy as np
import pytest

from jaxevo.benchmarking.indicators import compute_hypervolume, compute_igd_plus

SCORES = np.array([[1, 3], [3, 1], [3.5, 3.5], [9, 0], [np.nan, 0], [-np.inf, 0]])


def test_dominated_distant_and_failed_rows_add_no_volume():
    assert compute_hypervolume(SCORES, [4, 4]) == 5
    assert compute_hypervolume(SCORES * [-1, 1], [-4, 4], ["max", "min"]) == 5
    assert compute_hypervolume(SCORES[:0], [4, 4]) == 0


def test_igd_plus_counts_only_the_objectives_that_are_worse():
    front = np.array([[0, 5], [2, 2], [0, -3]])
    assert compute_igd_plus(SCORES, front) == pytest.approx((1 + 1 + 5) / 3)
    assert compute_igd_plus(-SCORES, -front, ["max", "max"]) == pytest.approx(7 / 3)
    assert compute_igd_plus(SCORES[4:], front) == np.inf


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [3, 3]), "scores must have shape"),
        ((SCORES, [3, 3, 3]), r"reference must have shape \(2,\)"),
        ((SCORES, [3, np.inf]), "reference must be finite"),
        ((SCORES, [3, 3], ["min"] * 3), "directions has 3 entries"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_hypervolume(*arguments)
