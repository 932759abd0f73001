"""The history of a run in an append-only file, so that a save writes only the new rows.

A record is a line of JSON, `{"start", "rows", "columns", "crc32"}`, and then the bytes of each
column. It replaces all rows from `start` on. Each checkpoint stores the size of the file at its
save, and bytes beyond that size belong to a save that did not finish.
"""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxevo.storage.directory import sync_descriptor

FILE_NAME = "history.jaxevo"

type Columns = dict[str, np.ndarray]


def append_record(path: Path, size: int, start: int, columns: Columns) -> int:
    """Write the rows from `start` on after the first `size` bytes, and return the new size."""
    rows = {name: column[start:] for name, column in columns.items()}
    data = b"".join(column.tobytes() for column in rows.values())
    header = {
        "start": start,
        "rows": max(map(len, rows.values()), default=0),
        "columns": {name: column.dtype.name for name, column in rows.items()},
    }
    header["crc32"] = zlib.crc32(data, zlib.crc32(json.dumps(header).encode()))
    record = json.dumps(header).encode() + b"\n" + data
    with path.open("ab") as file:
        file.truncate(size)
        file.write(record)
        file.flush()
        sync_descriptor(file.fileno())
    return size + len(record)


def read_records(path: Path, size: int) -> Iterator[tuple[int, Columns, int]]:
    """The start row, columns and end offset of each record, up to `size` or to any corruption."""
    try:
        with path.open("rb") as file:
            while file.tell() < size:
                header = json.loads(file.readline())
                expected_checksum, row_count = header.pop("crc32"), header["rows"]
                checksum, columns = zlib.crc32(json.dumps(header).encode()), {}
                for name, dtype in header["columns"].items():
                    data = file.read(min(row_count * np.dtype(dtype).itemsize, size))
                    checksum, columns[name] = zlib.crc32(data, checksum), np.frombuffer(data, dtype)
                if checksum != expected_checksum:
                    return
                yield header["start"], columns, file.tell()
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return
