import gzip
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest

from jaxevo.problems import load_dataset

X = np.random.default_rng(0).normal(5, 3, (60, 4))
Y = np.arange(60) % 3
IMAGES = np.random.default_rng(0).integers(0, 256, (60, 5, 6), np.uint8)
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def load(tmp_path):
    def load(**arrays):
        np.savez(tmp_path / "my data.npz", **arrays)
        return load_dataset(tmp_path / "my data.npz")

    return load


def write_idx(directory, suffix=""):
    for split, rows in (("train", slice(50)), ("t10k", slice(50, None))):
        for kind, array in (("images-idx3", IMAGES[rows]), ("labels-idx1", Y[rows])):
            data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            data += array.astype(np.uint8).tobytes()
            path = directory / f"{split}-{kind}-ubyte{suffix}"
            path.write_bytes(gzip.compress(data) if suffix else data)
    return directory / f"train-images-idx3-ubyte{suffix}"


def test_splits_are_disjoint_balanced_and_standardised_by_training_data(load):
    data = load(x=np.c_[np.arange(60), X], y=Y)
    rows = []
    for split, count in zip(data[:3], (16, 2, 2), strict=True):
        numbers = np.round(split.x[:, 0] * data.deviation[0] + data.mean[0]).astype(int)
        np.testing.assert_array_equal(split.y, Y[numbers])
        np.testing.assert_array_equal(np.bincount(split.y), [count] * 3)
        np.testing.assert_array_equal(data.standardize(np.c_[numbers, X[numbers]]), split.x)
        rows.extend(numbers)
    assert sorted(rows) == list(range(60))
    np.testing.assert_allclose(data.train.x.mean(axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(data.train.x.std(axis=0), 1, atol=1e-6)


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (5 * Y - 1, (-1, 4, 9)),
        (Y + 1.0, (1, 2, 3)),
        (Y[:, None], (0, 1, 2)),
        (np.eye(3)[Y], (0, 1, 2)),
        (np.array(["007", "=a", "é"])[Y], ("007", "=a", "é")),
        (np.array([b"a", b"b", b"c"])[Y], ("a", "b", "c")),
        (np.array(["a", "b", "c", " a", "b\r", "c "])[np.arange(60) % 6], ("a", "b", "c")),
    ],
)
def test_labels_in_any_usual_form_give_the_same_data(load, labels, classes):
    data = load(X_train=X, y_train=labels, X_test=X[:5], y_test=labels[:5])
    clean = load(x=X, y=Y, x_test=X[:5], y_test=Y[:5])
    assert data.classes == classes
    np.testing.assert_equal(data[:5], clean[:5])


@pytest.mark.parametrize(
    "names",
    [
        "X y Xval yval Xtest ytest",
        "train_images train_labels val_images val_labels test_images test_labels",
        "trainX trainY validX validY testX testY",
        "data target x-dev y-dev X_te y_te",
    ],
)
def test_conventional_array_names_give_the_files_own_splits(load, names):
    arrays = X[:45], Y[:45], X[45:51], Y[45:51], X[51:], Y[51:]
    data = load(**dict(zip(names.split(), arrays, strict=True)), target_names=np.arange(3))
    assert len(data.train.y) == 45
    np.testing.assert_array_equal(data.validation.x, data.standardize(X[45:51]))
    np.testing.assert_array_equal(data.test.x, data.standardize(X[51:]))


def test_explicit_array_names_and_a_row_of_labels(load, tmp_path):
    np.savez(tmp_path / "unnamed.npz", Y[None], X)
    data = load_dataset(tmp_path / "unnamed.npz", arrays={"x": "arr_1", "y": "arr_0"})
    np.testing.assert_equal(data, load(x=X, y=Y))


@pytest.mark.parametrize(("colour_count", "channel_axis"), [(1, None), (3, None), (5, 1)])
def test_channels_first_images_give_the_same_data(tmp_path, colour_count, channel_axis):
    images = np.random.default_rng(0).random((60, colour_count, 6, 7))
    np.savez(tmp_path / "first.npz", x=images, y=Y)
    np.savez(tmp_path / "last.npz", x=images.transpose(0, 2, 3, 1).copy(), y=Y)
    first = load_dataset(tmp_path / "first.npz", channel_axis=channel_axis)
    last = load_dataset(tmp_path / "last.npz", channel_axis=-1)
    np.testing.assert_allclose(first.train.x, last.train.x, atol=1e-6)
    assert first.mean.shape == (colour_count,)
    assert first.standardize(images).shape == (60, 6, 7, colour_count)


def test_constant_and_large_offset_features_are_standardised_correctly(load):
    data = load(x=np.c_[np.full(60, 0.1), X[:, 0], X[:, 0] + 1e10], y=Y)
    assert not data.train.x[:, 0].any()
    np.testing.assert_allclose(data.train.x[:, 2], data.train.x[:, 1], atol=1e-4)


def test_a_class_with_one_example_stays_in_training(load):
    data = load(x=X, y=np.r_[np.arange(30), np.full(30, 30)])
    assert len(set(data.train.y)) == 31


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.where(Y[:, None] == 2, np.nan, X), "y": Y}, "x in .* NaN .* example 2"),
        ({"x": X, "y": np.where(Y == 1, np.nan, Y)}, "y in .* NaN .* example 1"),
        ({"x": X, "y": Y[1:]}, "60 examples, but y in .* has 59"),
        ({"x": X, "y": Y / 2}, "has 0.5"),
        ({"x": X, "y": np.ones((60, 3))}, "not one-hot"),
        ({"x": X, "y": 0 * Y}, "needs 2 to"),
        ({"x": X, "y": np.array(["a", "", "b"])[Y]}, "blank in example 1"),
        ({"x": X, "y": np.array(["a", "b", np.nan], object).astype(str)[Y]}, "nan in example 2"),
        ({"x": X, "y": Y.astype(object)}, "y in .* never unpickled"),
        ({"x": X.astype(str), "y": Y}, "real numbers"),
        ({"x": X * 1e200, "y": Y}, "too large"),
        ({"x": X[:3], "y": Y[:3]}, "too few"),
        ({"x": X[:0], "y": Y[:0]}, r"shape \(0, 4\)"),
        ({"arr_0": X, "arr_1": Y}, "'arr_0', 'arr_1'.*Set arrays"),
        ({"x": X, "x_train": X, "y": Y}, "Set arrays"),
        ({"x": X, "y": Y, "test_a": X, "test_b": Y}, "Set arrays"),
        ({"x": np.ones((60, 5, 6, 6)), "y": Y}, "set channel_axis=1"),
        ({"x": X, "y": Y, "x_test": X}, "both or neither"),
        ({"x": X, "y": Y, "x_test": X[:, 1:], "y_test": Y}, "x_test in .* shape"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "y_test in .* label 3"),
    ],
)
def test_bad_arrays_are_refused_by_name(load, arrays, message):
    with pytest.raises(ValueError, match=message):
        load(**arrays)


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_read_and_truncated_ones_refused(tmp_path, suffix):
    path = write_idx(tmp_path, suffix)
    data = load_dataset(tmp_path)
    np.testing.assert_allclose(
        data.test.x[..., 0] * data.deviation + data.mean, IMAGES[50:], 0, 1e-4
    )
    np.testing.assert_array_equal(data.test.y, Y[50:])
    content = path.read_bytes()
    for length in (0, 6, 500, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"train-images.*truncated"):
            load_dataset(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="train-images"):
        load_dataset(tmp_path)


def test_the_error_for_another_file_type_says_how_to_convert_it(tmp_path):
    compressed = write_idx(tmp_path, ".gz")
    with pytest.raises(ValueError, match=r"not an \.npz file.*pass their directory"):
        load_dataset(compressed)
    compressed.write_bytes(gzip.decompress(compressed.read_bytes()))
    with pytest.raises(ValueError, match="already decompressed"):
        load_dataset(tmp_path)


def test_a_truncated_npz_file_is_refused(load, tmp_path):
    load(x=X, y=Y)
    path = tmp_path / "my data.npz"
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ValueError, match=r"my data\.npz.*truncated"):
        load_dataset(path)


def test_the_size_limit_is_checked_from_headers_alone(tmp_path):
    write_idx(tmp_path).write_bytes(struct.pack(">HBB3I", 0, 8, 3, 10**9, 28, 28))
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**9, 784)}
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
    for path in (tmp_path, tmp_path / "huge.npz"):
        with pytest.raises(ValueError, match="over the limit"):
            load_dataset(path)


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist():
    data = load_dataset(FASHION)
    assert [split.x.shape for split in data[:3]] == [(n, 28, 28, 1) for n in (54000, 6000, 10000)]
    assert data.classes == tuple(range(10))
    assert (data.mean[0] / 255, data.deviation[0] / 255) == pytest.approx((0.286, 0.353), abs=2e-3)
