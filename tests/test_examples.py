"""Each example, with a small budget."""

from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import jaxevo
from examples import (
    equinox_policy,
    nnx_adam_and_evolution,
    population_based_training,
    sklearn_settings,
    sweep_tensorboard,
    ternary_weights,
)
from jaxevo.operators import gaussian_mutation, truncation

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
# It compiles several times faster than `adaptive`.
OPTIMIZER = jaxevo.genetic(16, mutation=gaussian_mutation(1.0), selection=truncation(), scale=0.1)

pytestmark = pytest.mark.usefixtures("lenient")


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_evolution_raises_the_test_accuracy_of_a_ternary_network():
    accuracies = ternary_weights.main(
        FASHION_MNIST, hidden=8, adam_steps=200, generations=6, optimizer=OPTIMIZER
    )
    assert accuracies["evolved"] > accuracies["ternary"] + 0.05


def test_evolution_finds_the_thresholds_beside_adam():
    np.testing.assert_allclose(nnx_adam_and_evolution.main(150), [-0.6, 0.2, 0.7], atol=0.05)


def test_the_equinox_policy_learns_to_steer():
    initial_distance, final_distance = equinox_policy.main(100, OPTIMIZER)
    assert final_distance < initial_distance / 4


def test_population_based_training_learns():
    losses = population_based_training.main(seed_count=2, round_count=6, steps_per_round=50)
    assert len(losses) == 3
    assert np.all(losses["evolution"] < 0.8)  # The mean alone has a loss of 1.86.


def test_the_sweep_logs_each_setting(tmp_path):
    medians = sweep_tensorboard.main(tmp_path, seed_count=3, generations=20)
    assert len(set(medians["best_fitness"][:, -1])) == 3
    logs = list(tmp_path.glob("p_mutation=*/events.*"))
    assert len(logs) == 3
    assert all(log.read_bytes().count(b"best_fitness") == 20 for log in logs)


@threadpool_limits.wrap(1)  # Idle BLAS threads spin, here and in the worker.
def test_a_process_pool_tunes_scikit_learn(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.setenv(name, "1")
    optimizer = jaxevo.published(16)
    result = sklearn_settings.main(150, evaluations=32, worker_count=1, optimizer=optimizer)
    assert result.fitness == pytest.approx(sklearn_settings.compute_accuracy(result.best, 150))
    assert result.fitness > 0.8
