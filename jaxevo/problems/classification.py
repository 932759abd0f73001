"""The problem of finding a classifier's weights."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxevo.common.validation import check_integer
from jaxevo.problems.datasets import Dataset, Split
from jaxevo.problems.networks import cnn, init_cnn, init_mlp, mlp

type Model = Callable[[Any, jax.Array], jax.Array]

_EPOCH_COUNT = 1000
_SCORING_BATCH_SIZE = 1000


@dataclass(frozen=True, eq=False)
class Batches:
    """A thousand epochs of full batches, with a new permutation for each epoch.

    A batch depends only on its index and the seed, so a resumed run sees the same data.
    """

    split: Split
    size: int
    seed: int

    def __len__(self) -> int:
        return _EPOCH_COUNT * self.per_epoch

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        epoch, batch = divmod(range(len(self))[operator.index(index)], self.per_epoch)
        order = _shuffle_indices(len(self.split.y), self.seed, epoch)
        rows = order[batch * self.size : (batch + 1) * self.size]
        return self.split.x[rows], self.split.y[rows]

    @property
    def per_epoch(self) -> int:
        """The number of batches in one pass over the data."""
        return len(self.split.y) // self.size


@dataclass(frozen=True, eq=False)
class Classification:
    """Find the weights with the least cross-entropy.

    Attributes:
        params: Weights to start from.
        apply: `(params, x) -> logits`, for a batch of standardised inputs.
        batches: The training data, for `objective`.
        dataset: The splits, with the statistics and the classes that new data needs.
    """

    params: Any
    apply: Model
    batches: Batches
    dataset: Dataset

    def objective(self, params: Any, batch: tuple[Any, Any]) -> jax.Array:
        """The mean cross-entropy of a batch, to minimise."""
        x, y = batch
        return _compute_cross_entropy(self.apply(params, x), y)

    def validate(self, params: Any) -> jax.Array:
        """The mean cross-entropy of the validation split."""
        x, y = self.dataset.validation
        return _compute_cross_entropy(_compute_logits(self.apply, params, x), y)

    def accuracy(self, params: Any, split: Split | None = None) -> jax.Array:
        """The fraction of a split, by default the test split, that is classified correctly."""
        x, y = self.dataset.test if split is None else split
        return jnp.mean(_compute_logits(self.apply, params, x).argmax(axis=1).astype(y.dtype) == y)


def classification(
    dataset: Dataset,
    *,
    model: str = "mlp",
    hidden: Sequence[int] | None = None,
    batch_size: int = 256,
    seed: int = 0,
) -> Classification:
    """The problem of classifying a dataset with a small network.

    Args:
        dataset: From `load_dataset`.
        model: "mlp", or "cnn" for images.
        hidden: The MLP's hidden sizes, by default (32,), or the CNN's channels, by default (8, 16).
        batch_size: The number of examples per generation, capped at the training split's size.
        seed: The random seed of the initial weights and the batch order.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"dataset must come from load_dataset(path), got {type(dataset).__name__}")
    x, outputs = dataset.train.x, len(dataset.classes)
    size = min(check_integer("batch_size", batch_size), len(x))
    batches = Batches(dataset.train, size, check_integer("seed", seed, 0))
    key = jax.random.key(seed)
    if model == "mlp":
        sizes = (x[0].size, *((32,) if hidden is None else hidden), outputs)
        return Classification(init_mlp(key, sizes), _apply_flat_mlp, batches, dataset)
    if model != "cnn":
        raise ValueError(f'model must be "mlp" or "cnn", got {model!r}')
    if x.ndim != 4:
        raise ValueError('model "cnn" needs images; shape x as (examples, height, width)')
    params = init_cnn(key, x.shape[1:], outputs, (8, 16) if hidden is None else hidden)
    return Classification(params, cnn, batches, dataset)


def _apply_flat_mlp(params: Any, x: jax.Array) -> jax.Array:
    return mlp(params, x.reshape(len(x), -1))


def _compute_cross_entropy(logits: jax.Array, y: jax.Array | np.ndarray) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1).mean()


@partial(jax.jit, static_argnames="apply")
def _compute_logits(apply: Model, params: Any, x: jax.Array) -> jax.Array:
    return jax.lax.map(lambda one: apply(params, one[None])[0], x, batch_size=_SCORING_BATCH_SIZE)


@lru_cache(maxsize=2)
def _shuffle_indices(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch)).permutation(count)
