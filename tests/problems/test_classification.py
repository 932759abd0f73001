import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from jaxevo.problems import classification, load_dataset


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "images.npz"
    random = np.random.default_rng(0)
    np.savez(path, x=random.normal(size=(200, 10, 10)), y=random.integers(1, 4, 200))
    return load_dataset(path)


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_each_score_comes_from_its_own_split(dataset, model):
    problem = classification(dataset, model=model, batch_size=20)
    params, apply = problem.params, jax.jit(problem.apply)

    def loss(x, y):
        return -log_softmax(np.asarray(apply(params, x)), axis=1)[np.arange(len(y)), y].mean()

    batch = problem.batches[3]
    assert jax.jit(problem.objective)(params, batch) == pytest.approx(loss(*batch), rel=1e-5)
    assert problem.validate(params) == pytest.approx(loss(*dataset.validation), rel=1e-5)
    predictions = np.asarray(apply(params, dataset.test.x)).argmax(axis=1)
    assert problem.accuracy(params) == pytest.approx(np.mean(predictions == dataset.test.y))


def test_a_batch_depends_only_on_its_index_and_the_seed(dataset):
    first, again, other = (
        classification(dataset, batch_size=32, seed=seed).batches for seed in (0, 0, 1)
    )
    forwards = [first[index] for index in range(20)]
    np.testing.assert_equal([again[index] for index in reversed(range(20))], forwards[::-1])
    assert not np.array_equal(other[0][0], first[0][0])
    assert not np.array_equal(first[first.per_epoch][0], first[0][0])
    with pytest.raises(IndexError):
        first[len(first)]


def test_an_epoch_shows_each_training_example_once_with_its_label(dataset):
    def pairs(batches):
        return sorted(pair for x, y in batches for pair in zip(x[:, 0, 0, 0], y, strict=True))

    for size in (32, 10_000):
        batches = classification(dataset, batch_size=size).batches
        assert pairs(batches[index] for index in range(batches.per_epoch)) == pairs([dataset.train])


@pytest.mark.parametrize("setting", [{"model": "resnet"}, {"batch_size": 0}, {"seed": -1}])
def test_bad_settings_are_named(dataset, setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        classification(dataset, **setting)
