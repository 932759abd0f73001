import jax
import numpy as np
import pytest

from jaxevo import operators
from tests import reference
from tests.operators.cases import create_generation, create_outcome


@jax.jit
def measure_generation(*generation):
    outcome = create_outcome(*generation)
    return outcome.improvement, {
        "pairwise": operators.pairwise_distance(outcome),
        "nearest": operators.nearest_distance(outcome),
        "best": operators.best_distance(outcome),
    }


def assert_matches_reference(generation, **tolerance):
    improvement, distances = measure_generation(*generation)
    for definition, distance in distances.items():
        _, expected_improvement, expected = reference.measure_members(*generation, definition)
        np.testing.assert_allclose(distance, expected, err_msg=definition, **tolerance)
    np.testing.assert_allclose(improvement, expected_improvement[len(improvement) :], rtol=1e-4)


@pytest.mark.parametrize(("size", "genes"), [(4, 1), (5, 17), (64, 131), (7, 10_007), (2_100, 2)])
def test_equations_16_and_18_equal_the_reference(size, genes):
    # Among thousands of points in a plane, float32 products can pick a neighbour that is as good
    # as the nearest to within their rounding.
    generation = create_generation(size, genes, failures=size // 2)
    assert_matches_reference(generation, rtol=1e-4, atol=5e-3 if size > 1_000 else 0)


def test_a_tight_population_far_from_the_origin_keeps_its_distances():
    parents, children, fitness = create_generation(64, 131)
    assert_matches_reference((parents + 1_000, children + 1_000, fitness), rtol=1e-3)


def test_a_collapsed_population_has_no_distance_and_no_improvement():
    rows = np.full((5, 17), 0.5, np.float32)
    assert_matches_reference((rows, rows, np.arange(10, dtype=np.float32)), atol=1e-6)


def test_distances_in_float64(float64):
    parents, children, fitness = (x.astype(float) for x in create_generation(5, 17))
    generation = 1 + 1e-9 * parents, 1 + 1e-9 * children, fitness
    assert_matches_reference(generation, rtol=1e-5, atol=1e-15)
