"""Open a hypergraph file, and choose the parser for its format."""

import bz2
import gzip
import io
import lzma
import os
import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxevo.problems.hypergraph import Hypergraph, check_memberships, from_hyperedges
from jaxevo.problems.hypergraph_json import parse_json
from jaxevo.problems.hypergraph_rows import RowOptions, convert_rows
from jaxevo.problems.hypergraph_text import split_rows

MAX_FILE_BYTES = 64 * 2**20

_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# Each pattern matches the first line that is not a comment.
_UNSUPPORTED_FORMATS = {
    "Pajek": r"\*(?i:vertices|network)\b",
    "DIMACS": r"(c\b.*\n\s*)*+p\s+[a-z]+\s+\d+\s+\d+\s*\n",
    "GML": r'(Creator ".*\s+)?(Version .*\s+)?graph\s*\[',
    "Graphviz": r"(strict\s+)?(di)?graph\b[^\n{]{0,100}\s*\{",
    "XML": r"<(\?xml|graphml|gexf)\b",
    "UCINET DL": r"(?i:dl[\s,]+n\s*=)",
}


def read_hypergraph(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    separator: str | None = None,
    skip_columns: Sequence[int] | None = None,
    edge_column: int | None = None,
) -> Hypergraph:
    """Read JSON, hMETIS, Matrix Market, or UTF-8 text with one hyperedge on each line.

    The options describe a text file. Where a file has two plausible readings and the option that
    decides is None, the error names that option. Columns count from 1, or from -1 at a line's end.

    Args:
        path: The file, which is decompressed if its name ends in .gz, .bz2 or .xz.
        header: Whether the first line that is not a comment is a header.
        separator: The only character that separates columns.
        skip_columns: The columns that are not nodes, such as weights. `[]` declares that all are.
        edge_column: The column that identifies the hyperedge. Lines that share it are merged.

    Raises:
        ValueError: The file is unreadable, empty, ambiguous, weighted, larger than `MAX_FILE_BYTES`
            or has more than `MAX_MEMBERSHIPS` memberships. The message names it and the cause.
    """
    options = RowOptions(header, separator, skip_columns, edge_column)
    try:
        return from_hyperedges(_parse_text(*_read_text(Path(os.path.expanduser(path))), options))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"{path}: cannot be read: {cause}") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_text(path: Path) -> tuple[str, str]:
    """Return the NFC-normalised text, and the suffix that precedes any compression suffix."""
    opener = _OPENERS.get(path.suffix.lower())
    with opener(path, "rb") if opener else path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    encoding_error = ValueError("the file is not UTF-8 text; extract it, or save it as UTF-8")
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8").read()
    except UnicodeDecodeError:
        raise encoding_error from None
    if "\0" in text:
        raise encoding_error
    suffix = Path(path.stem if opener else path.name).suffix.lower()
    # Concatenated files have a byte-order mark at each join.
    return unicodedata.normalize("NFC", text.replace("\ufeff", "")), suffix


def _parse_text(text: str, suffix: str, options: RowOptions) -> list[Any]:
    if suffix == ".json" or re.match(r'\s*(\[\s*[\["\d\]]|\{\s*["}])', text):
        options.check_unused("JSON")
        return parse_json(text)
    if text.startswith("%%MatrixMarket"):
        options.check_unused("Matrix Market")
        return _parse_matrix_market(text)
    if suffix in (".hgr", ".hmetis"):
        options.check_unused("hMETIS")
        return _parse_hmetis(text)
    for name, pattern in _UNSUPPORTED_FORMATS.items():
        if re.match(rf"\s*+([#%].*\s*)*+{pattern}", text):
            raise ValueError(f"the {name} format is not supported; export an edge list")
    return convert_rows(split_rows(text, suffix, options.separator), options)


def _parse_hmetis(text: str) -> list[list[int]]:
    """The first line has the hyperedge count, the node count, and a flag for weights."""
    rows = split_rows(text, "", None).fields
    for line_number, fields in rows.items():
        if not all(map(str.isdecimal, fields)):
            raise ValueError(f"line {line_number} must contain only positive integers in hMETIS")
    header, *hyperedges = [list(map(int, fields)) for fields in rows.values()] or [[]]
    if len(header) not in (2, 3):
        raise ValueError("an hMETIS file must start with the counts of hyperedges and nodes")
    edge_count, node_count, *flags = header
    if any(flags):
        raise ValueError(f"the hMETIS header declares weights ({flags[0]}); they are not supported")
    if len(hyperedges) != edge_count:
        raise ValueError(
            f"the hMETIS header declares {edge_count} hyperedges, but {len(hyperedges)} follow"
        )
    if any(min(nodes) < 1 or max(nodes) > node_count for nodes in hyperedges):
        raise ValueError(f"the hMETIS header declares nodes 1 to {node_count}, but others follow")
    return hyperedges


def _parse_matrix_market(text: str) -> list[tuple[int, int]]:
    """A symmetric matrix is an adjacency matrix. Any other could also be an incidence matrix."""
    import scipy.io  # This import is slow, and few files need it.

    *_, entry_count, layout, _, symmetry = scipy.io.mminfo(io.StringIO(text))
    if (layout, symmetry) != ("coordinate", "symmetric"):
        raise ValueError(
            f"a Matrix Market file must be 'coordinate' and 'symmetric', but it is {layout!r} and "
            f"{symmetry!r}; remove its first line and set header, and skip_columns or edge_column"
        )
    check_memberships(2 * entry_count)
    matrix: Any = scipy.io.mmread(io.StringIO(text), spmatrix=False)
    if (matrix.data != 1).any():
        raise ValueError("the matrix has entries other than 1; weights are not supported")
    pairs = zip(matrix.row.tolist(), matrix.col.tolist(), strict=True)
    return [(row + 1, column + 1) for row, column in pairs if row >= column]
