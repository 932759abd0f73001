"""Read the arrays of IDX and .npz files, with their sizes checked first and nothing unpickled."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_IDX_NAMES = {
    "x": "train-images-idx3-ubyte",
    "y": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}
# Array names are compared in lower case and without punctuation, as role + split or split + role.
_ROLE_NAMES = {"x": "x|data|inputs?|images?|imgs?|features?", "y": "y|labels?|targets?"}
_SPLIT_NAMES = {
    "": "|tr|train|training",
    "_validation": "val|valid|validation|dev",
    "_test": "te|test|testing",
}


class NamedArray(NamedTuple):
    """An array, and its name in error messages."""

    name: str
    values: np.ndarray


class _SizeLimit:
    """Sums the sizes that headers declare, counting at least four bytes (float32) per value."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.total_bytes = max_bytes, 0

    def add_array(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.total_bytes += abs(math.prod(shape)) * max(dtype.itemsize, 4)
        if self.total_bytes > self.max_bytes:
            raise ValueError(
                f"its shape {shape} raises the size to {self.total_bytes:,} bytes, over the "
                f"limit of {self.max_bytes:,}; use fewer examples or raise max_bytes"
            )


def read_idx_directory(directory: Path, max_bytes: int) -> dict[str, NamedArray]:
    """Return the arrays x, y, x_test and y_test."""
    paths = {role: _find_idx(directory, name) for role, name in _IDX_NAMES.items()}
    limit = _SizeLimit(max_bytes)
    return {role: NamedArray(str(path), _read_idx(path, limit)) for role, path in paths.items()}


def read_npz(
    path: Path, max_bytes: int, array_names: Mapping[str, str] | None
) -> dict[str, NamedArray]:
    """Return the arrays x and y, and those of the validation and test splits if there are any."""
    if not zipfile.is_zipfile(path):
        raise ValueError(
            f"{path} is not an .npz file, or is truncated; write one with "
            "numpy.savez(path, x=inputs, y=labels), or for IDX files pass their directory"
        )
    with _wrap_errors(str(path)):
        archive = zipfile.ZipFile(path)
    with archive:
        members = _find_members(path, archive.namelist(), array_names)
        names = {role: f"{each.removesuffix('.npy')} in {path}" for role, each in members.items()}
        limit = _SizeLimit(max_bytes)
        for role, member in members.items():
            with _wrap_errors(names[role]), archive.open(member) as file:
                is_v1 = npy.read_magic(file) == (1, 0)
                read_header = npy.read_array_header_1_0 if is_v1 else npy.read_array_header_2_0
                shape, _, dtype = read_header(file)
                if dtype.hasobject:
                    raise ValueError(
                        "it contains Python objects, which are never unpickled; "
                        "save it with .astype(float), or .astype(str) for labels"
                    )
                limit.add_array(shape, dtype)
        arrays = {}
        for role, member in members.items():
            with _wrap_errors(names[role]), archive.open(member) as file:
                arrays[role] = NamedArray(names[role], npy.read_array(file, allow_pickle=False))
        return arrays


@contextmanager
def _wrap_errors(name: str) -> Iterator[None]:
    try:
        yield
    except gzip.BadGzipFile as error:
        advice = "it is corrupt, or already decompressed: if so, remove .gz from its name"
        raise ValueError(f"cannot read {name}: {advice} ({error})") from error
    except (EOFError, struct.error, zlib.error, zipfile.BadZipFile) as error:
        raise ValueError(f"cannot read {name}: it is corrupt or truncated ({error})") from error
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot read {name}: {error}") from error


def _find_members(
    path: Path, members: list[str], array_names: Mapping[str, str] | None
) -> dict[str, str]:
    """Return the archive's member for each role, such as x or y_test."""
    by_name = {member.removesuffix(".npy"): member for member in members}
    names = _match_array_names(list(by_name)) if array_names is None else array_names
    splits = {"", *(split for split in _SPLIT_NAMES if f"x{split}" in names)}
    roles = {role + split for role in _ROLE_NAMES for split in splits}
    if names.keys() == roles and len(by_name.keys() & names.values()) == len(roles):
        return {role: by_name[name] for role, name in names.items()}
    raise ValueError(
        f"{path} contains the arrays {list(by_name)}; it needs x and y, both or neither of x_test "
        "and y_test, and likewise x_validation and y_validation. Set arrays to map those roles to "
        'other names, as in {"x": "pixels", "y": "digits"}'
    )


def _match_array_names(names: list[str]) -> dict[str, str]:
    """Return the default of `arrays`, which is empty if the names are ambiguous."""
    normalized = {name: re.sub(r"[\W_]", "", name.lower()) for name in names}
    selected = {}
    for split, split_pattern in _SPLIT_NAMES.items():
        for role, role_pattern in _ROLE_NAMES.items():
            pattern = f"({role_pattern})({split_pattern})|({split_pattern})({role_pattern})"
            matches = [name for name in names if re.fullmatch(pattern, normalized[name])]
            # x and y take precedence over synonyms, since `labels` beside `y` names the classes.
            matches = [name for name in matches if role in normalized[name]] or matches
            if len(matches) > 1:
                return {}
            if matches:
                selected[role + split] = matches[0]
    has_test_array = any(re.search(r"(?<!la)test", name) for name in normalized.values())
    return {} if has_test_array and "x_test" not in selected else selected


def _find_idx(directory: Path, name: str) -> Path:
    for file_name in (name, name.replace("-idx", ".idx")):
        for path in (directory / file_name, directory / f"{file_name}.gz"):
            if path.is_file():
                return path
    raise FileNotFoundError(
        f"{directory} has no file {name} or {name}.gz; pass the directory with the four IDX "
        "files under MNIST's names, or an .npz file"
    )


def _read_idx(path: Path, limit: _SizeLimit) -> np.ndarray:
    open_file = gzip.open if path.suffix == ".gz" else open
    with _wrap_errors(str(path)), open_file(path, "rb") as file:
        zeros, code, rank = struct.unpack(">HBB", file.read(4))
        if zeros or code not in _IDX_TYPES:
            raise ValueError("it is not an IDX file; if it is gzipped, end its name with .gz")
        shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_IDX_TYPES[code])
        limit.add_array(shape, dtype)
        size = math.prod(shape) * dtype.itemsize
        data = file.read(size + 1)
        if len(data) != size:
            comparison = "truncated, shorter than" if len(data) < size else "longer than"
            raise ValueError(f"it is {comparison} the shape {shape} in its header")
        return np.frombuffer(data, dtype).reshape(shape)
