"""Labelled data: checked, split three ways, and standardised by the training examples."""

import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxevo.common.validation import check_integer
from jaxevo.problems.data_files import NamedArray, read_idx_directory, read_npz

MAX_BYTES = 2**31
MAX_CLASSES = 10_000

_MAX_COLOUR_COUNT = 4
_BLOCK_VALUES = 2**20
_MISSING_LABELS = ("", "nan", "<NA>")  # what `astype(str)` makes of a missing value


class Split(NamedTuple):
    """Standardised float32 inputs, and int32 indices into the classes."""

    x: np.ndarray
    y: np.ndarray


class Dataset(NamedTuple):
    """Three splits that share no example, and what is needed to use a model on new data.

    Attributes:
        train: The examples that the objective is evaluated on.
        validation: Held out of the training data, to choose among results.
        test: For the final evaluation only.
        mean: Of each feature, or of each colour of an image, over `train`.
        deviation: The same for the standard deviation, with 1 for a constant.
        classes: The label that each output of a model stands for.
        channel_axis: The colour axis of the file's images: 1 or -1. The splits have it last.
        checksum: A CRC-32 of the examples and labels of each split, before standardisation.
        is_test_sampled: Whether `test` was drawn from the training data, as the file has none.
    """

    train: Split
    validation: Split
    test: Split
    mean: np.ndarray
    deviation: np.ndarray
    classes: tuple[int | str, ...]
    channel_axis: int = -1
    checksum: int = 0
    is_test_sampled: bool = False

    def standardize(self, x: ArrayLike) -> np.ndarray:
        """Turn new examples, shaped like those in the file, into a model's inputs."""
        inputs = _read_inputs(NamedArray("x", np.asarray(x)), self.channel_axis, like=self.train.x)
        return _standardize_inputs(inputs, self.mean, self.deviation)


def load_dataset(
    path: str | os.PathLike[str],
    *,
    held_out: float = 0.1,
    seed: int = 0,
    max_bytes: int = MAX_BYTES,
    arrays: Mapping[str, str] | None = None,
    channel_axis: int | None = None,
) -> Dataset:
    """Read a directory of IDX files with MNIST's four names, gzipped or not, or an .npz file.

    Args:
        path: The directory, or a file with `x` and `y` or `x_train` and `y_train`, and optionally
            `x_test` and `y_test`. An example is a row of features, or an image with or without
            a colour axis. Labels are integers, strings or one-hot rows.
        held_out: The fraction of the training data that is held out for the validation split, and
            again for the test split, where the file does not have that split.
        seed: The random seed of the splits.
        max_bytes: The size limit of the arrays, counting at least four bytes per value.
        arrays: The names in an .npz file, where they are not conventional, for the roles `x` and
            `y`, and optionally `x_validation`, `y_validation`, `x_test` and `y_test`.
        channel_axis: 1 if images are (colours, height, width), and -1 if colours come last. By
            default -1, unless only axis 1 has at most four entries.
    """
    if not 0 < held_out < 0.5:
        raise ValueError(f"held_out must be above 0 and below 0.5, got {held_out!r}")
    random = np.random.default_rng(check_integer("seed", seed, 0))
    if channel_axis not in (None, 1, -1, 3):
        raise ValueError(f"channel_axis must be 1, -1 or None, got {channel_axis!r}")
    if not isinstance(arrays, Mapping | None):
        raise TypeError(f"arrays must be a dict of names by role, got {arrays!r}")
    path, max_bytes = Path(os.path.expanduser(path)), check_integer("max_bytes", max_bytes)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; pass an .npz file or an IDX directory")
    if path.is_dir() and arrays is not None:
        raise ValueError(f"arrays applies to an .npz file, but {path} is a directory")
    named = (
        read_idx_directory(path, max_bytes) if path.is_dir() else read_npz(path, max_bytes, arrays)
    )

    inputs, labels = named["x"], named["y"]
    channel_axis = channel_axis or _infer_channel_axis(inputs)
    x, names = _read_examples(inputs, labels, channel_axis)
    classes, y = np.unique(names, return_inverse=True)
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise ValueError(f"{labels.name} needs 2 to {MAX_CLASSES:,} classes, got {len(classes):,}")
    count = max(1, round(held_out * len(x)))
    if len(x) - count * (3 - len(named) // 2) < len(classes):
        raise ValueError(f"{inputs.name} has too few examples ({len(x)}) to hold some out")

    rows, splits = random.permutation(len(x)), []
    for split in ("validation", "test"):
        if f"x_{split}" in named:
            held_y = named[f"y_{split}"]
            held_x, names = _read_examples(named[f"x_{split}"], held_y, channel_axis, x)
            splits.append((held_x, _encode_labels(NamedArray(held_y.name, names), classes)))
        else:
            rows, held = _hold_out_rows(rows, y, count)
            splits.append((x[held], y[held]))
    train, (validation, test) = (x[rows], y[rows]), splits
    checksum = zlib.crc32(repr(classes.tolist()).encode())
    for held_x, split_y in (train, validation, test):
        checksum = zlib.crc32(np.ascontiguousarray(held_x), checksum)
        checksum = zlib.crc32(split_y.astype("<i4"), checksum)

    mean, deviation = _compute_statistics(NamedArray(inputs.name, train[0]))
    train, validation, test = (
        Split(_standardize_inputs(x, mean, deviation), y.astype(np.int32))
        for x, y in (train, validation, test)
    )
    metadata = tuple(classes.tolist()), channel_axis, checksum, "x_test" not in named
    return Dataset(train, validation, test, mean, deviation, *metadata)


def _infer_channel_axis(inputs: NamedArray) -> int:
    name, x = inputs
    if x.ndim != 4 or x.shape[3] <= _MAX_COLOUR_COUNT:
        return -1
    if x.shape[1] <= _MAX_COLOUR_COUNT:
        return 1
    if x.shape[1] == x.shape[2]:
        return -1
    raise ValueError(
        f"{name} has images of shape {x.shape[1:]}, whose colour axis is ambiguous; set "
        "channel_axis=1 for (colours, height, width), or channel_axis=-1 for colours last"
    )


def _read_examples(
    inputs: NamedArray, labels: NamedArray, channel_axis: int, like: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    x = _read_inputs(inputs, channel_axis, like)
    y = _read_labels(labels, len(x))
    if len(x) != len(y):
        raise ValueError(f"{inputs.name} has {len(x)} examples, but {labels.name} has {len(y)}")
    return x, y


def _read_inputs(inputs: NamedArray, channel_axis: int, like: np.ndarray | None) -> np.ndarray:
    """Finite numbers of shape (examples, features) or (examples, height, width, colours)."""
    name, x = inputs
    if x.dtype.kind not in "biuf":
        raise ValueError(f"{name} must contain real numbers, got {x.dtype}")
    if not 1 <= x.ndim <= 4 or x.size == 0:
        raise ValueError(f"{name} must have a row or image per example, got shape {x.shape}")
    _check_finite(inputs)
    x = np.moveaxis(x, channel_axis, -1) if x.ndim == 4 else x
    x = x[..., None] if x.ndim in (1, 3) else x
    if like is not None and x.shape[1:] != like.shape[1:]:
        raise ValueError(
            f"{name} has examples of shape {x.shape[1:]}, but the training data {like.shape[1:]}"
        )
    return x


def _read_labels(labels: NamedArray, example_count: int) -> np.ndarray:
    """A vector of integers or of strings."""
    name, y = labels
    if y.ndim not in (1, 2) or y.size == 0 or y.dtype.kind not in "biufSU":
        raise ValueError(f"{name} needs one label per example, got {y.dtype} of shape {y.shape}")
    _check_finite(labels)
    # MATLAB stores a vector as one row. A single one-hot row is told apart by `example_count`.
    if y.ndim == 2 and y.shape[1] > 1 and y.shape != (1, example_count):
        if y.dtype.kind in "SU" or ((y != 0) & (y != 1)).any() or (y.sum(axis=1) != 1).any():
            raise ValueError(f"{name} has shape {y.shape}, but its rows are not one-hot")
        return y.argmax(axis=1)
    y = y.ravel()
    if y.dtype.kind in "SU":
        y = np.strings.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y
        y = np.strings.strip(y)
        if (is_missing := np.isin(y, _MISSING_LABELS)).any():
            label, example = y[is_missing][0] or "blank", is_missing.argmax()
            raise ValueError(f"{name} is {label} in example {example}; label it or drop it")
        return y
    if y.dtype.kind == "f" and (bad := (y != np.round(y)) | (abs(y.astype(float)) > 2**53)).any():
        raise ValueError(f"{name} has {y[bad][0]}; classes must be integers or strings")
    return y if y.dtype.kind in "iu" else y.astype(np.int64)


def _check_finite(array: NamedArray) -> None:
    name, values = array
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        example = np.unravel_index(finite.argmin(), values.shape)[0]
        raise ValueError(f"{name} has NaN or infinity in example {example}; impute it or drop it")


def _encode_labels(labels: NamedArray, classes: np.ndarray) -> np.ndarray:
    index = {label: position for position, label in enumerate(classes.tolist())}
    try:
        return np.array([index[label] for label in labels.values.tolist()])
    except KeyError as error:
        raise ValueError(f"{labels.name} has the label {error}, unseen in training") from None


def _hold_out_rows(rows: np.ndarray, y: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Split off `count` shuffled rows, stratified by class, leaving each class at least one."""
    order = np.argsort(y[rows], kind="stable")
    eligible = order[1:][np.diff(y[rows][order]) == 0]
    selected = eligible[(2 * np.arange(count) + 1) * len(eligible) // (2 * count)]
    return np.delete(rows, selected), rows[selected]


def _compute_statistics(inputs: NamedArray) -> tuple[np.ndarray, np.ndarray]:
    columns = inputs.values.reshape(-1, inputs.values.shape[-1])
    with np.errstate(over="ignore", invalid="ignore"):
        mean = columns.mean(axis=0, dtype=np.float64)
        blocks = (columns[rows] - mean[None] for rows in _list_blocks(columns))
        squares = sum((block**2).sum(axis=0) for block in blocks)
    deviation = np.sqrt(squares / len(columns))
    if not np.isfinite(deviation).all():
        raise ValueError(f"{inputs.name} has values too large to standardise; rescale them")
    constant = (columns.min(axis=0) == columns.max(axis=0)) | (deviation == 0)
    return np.where(constant, columns[0], mean), np.where(constant, 1.0, deviation)


def _standardize_inputs(x: np.ndarray, mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    result = np.empty(x.shape, np.float32)
    for rows in _list_blocks(x):
        result[rows] = (x[rows] - mean) / deviation
    return result


def _list_blocks(x: np.ndarray) -> list[slice]:
    """Slices of rows, so that float64 arithmetic needs no float64 copy of all the data."""
    size = max(1, _BLOCK_VALUES // x[0].size)
    return [slice(start, start + size) for start in range(0, len(x), size)]
