"""Convert the rows of a text file to hyperedges, as the user's options describe them."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from numbers import Integral

from jaxevo.problems import hypergraph_checks as checks
from jaxevo.problems.hypergraph import NodeId
from jaxevo.problems.hypergraph_text import Rows

_SPREADSHEET_ROUNDING_LIMIT = 10**11  # Spreadsheets round larger ids, as in 1.23457E+11.


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """The keyword arguments of `read_hypergraph`."""

    header: bool | None
    separator: str | None
    skip_columns: Sequence[int] | None
    edge_column: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            raise TypeError(f"header must be True, False or None, got {self.header!r}")
        separator = self.separator
        is_valid = isinstance(separator, str) and len(separator) == 1 and separator not in '"\r\n'
        if separator is not None and not is_valid:
            raise ValueError(f"separator must be one character, got {separator!r}")
        if not isinstance(self.skip_columns, list | tuple | range | None):
            raise TypeError(f"skip_columns must be a list such as [3], got {self.skip_columns!r}")
        for column in self.excluded_columns:
            if isinstance(column, bool) or not isinstance(column, Integral) or column == 0:
                raise ValueError(
                    f"skip_columns and edge_column count from 1, or from -1, got {column!r}"
                )

    @property
    def excluded_columns(self) -> list[int]:
        """The columns that contain no nodes."""
        edge_columns = [] if self.edge_column is None else [self.edge_column]
        return [*(self.skip_columns or ()), *edge_columns]

    def check_unused(self, format_name: str) -> None:
        if names := [name for name, value in vars(self).items() if value is not None]:
            raise ValueError(f"{' and '.join(names)} cannot apply to a {format_name} file")


def convert_rows(rows: Rows, options: RowOptions) -> list[list[NodeId]]:
    """Apply the options, reject what they leave ambiguous, and convert the fields to node ids."""
    fields = dict(rows.fields)
    titles = fields.pop(next(iter(fields))) if options.header and fields else []
    if not fields:
        return []
    if options.header is not False:
        checks.check_no_header(rows._replace(fields=fields), titles)
    for column in options.excluded_columns:
        if abs(column) > (width := max(map(len, fields.values()))):
            raise ValueError(f"there is no column {column}: the longest line has {width}")
    nodes = {number: _select_nodes(row, options.excluded_columns) for number, row in fields.items()}
    nodes = {number: row for number, row in nodes.items() if row}
    # Floats that start only at the third column are weights, unless skip_columns says otherwise.
    end = 2 if options.skip_columns is None else None
    leading = {field for row in nodes.values() for field in row[:end]}
    if any(map(checks.FLOAT.fullmatch, leading - rows.quoted)):
        nodes = _convert_float_ids(nodes)
    rows = rows._replace(fields=nodes)
    checks.check_fields(rows)
    if options.skip_columns is None and options.edge_column is None:
        checks.check_columns_are_nodes(rows, titles)
    hyperedges = list(nodes.values())
    if options.edge_column is not None:
        hyperedges = _group_rows(fields, nodes, options.edge_column)
    if checks.are_integers(node for row in hyperedges for node in row):
        return [list(map(int, row)) for row in hyperedges]
    return [list(row) for row in hyperedges]


def _get_index(column: int, row: list[str]) -> int:
    """A negative column counts from the last cell that is not empty."""
    if column > 0:
        return column - 1
    return max(index for index, field in enumerate(row) if field) + 1 + column


def _select_nodes(row: list[str], excluded_columns: list[int]) -> list[str]:
    excluded = {_get_index(column, row) for column in excluded_columns}
    return [field for index, field in enumerate(row) if field and index not in excluded]


def _group_rows(
    fields: dict[int, list[str]], nodes: dict[int, list[str]], edge_column: int
) -> list[list[str]]:
    hyperedges = defaultdict(list)
    for line_number, row in nodes.items():
        index = _get_index(edge_column, cells := fields[line_number])
        if not (0 <= index < len(cells) and cells[index]):
            raise ValueError(f"line {line_number} has no value in edge_column {edge_column}")
        hyperedges[cells[index]] += row
    return list(hyperedges.values())


def _convert_float_ids(rows: dict[int, list[str]]) -> dict[int, list[str]]:
    """Respell the ids as integers if all floats are integral, as `numpy.savetxt` writes them."""
    integers = {}
    for field in {field for row in rows.values() for field in row}:
        if checks.are_integers([field]):
            continue
        if not (checks.FLOAT.fullmatch(field) and abs(float(field)) <= 2**53):
            return rows
        value = Decimal(field)
        is_large = abs(value) >= _SPREADSHEET_ROUNDING_LIMIT
        is_rounded = is_large and int(value.as_tuple().exponent) > 0
        if is_rounded or value != int(value):
            return rows
        integers[field] = str(int(value))
    return {line_number: [integers.get(x, x) for x in row] for line_number, row in rows.items()}
