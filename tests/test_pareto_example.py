"""The example of `pareto`, with a small budget."""

import numpy as np
import pytest

from examples import accuracy_and_sparsity
from tests.test_examples import FASHION_MNIST


@pytest.mark.usefixtures("lenient")
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_evolved_front_beats_magnitude_pruning():
    sparsities, evolved, baseline = accuracy_and_sparsity.main(FASHION_MNIST, 8, 200, 1000, 80).T
    assert np.ptp(sparsities) > 0.2
    assert np.mean(evolved - baseline) > 0.02
