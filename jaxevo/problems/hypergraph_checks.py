"""Reject rows of text that may be something other than hyperedges.

No check changes how a file is read. Each error names the option or edit that resolves it.
"""

import re
from collections.abc import Iterable

from jaxevo.problems.hypergraph_text import Rows

FLOAT = re.compile(r"[-+]?((\d+\.\d*|\.\d+)(e[-+]?\d{1,3})?|\d+e[-+]\d{1,3})", re.I | re.A)
_ATTRIBUTE_TITLE = r"weights?|time|timestamp|date|year|type|label|rating|sign|count|value|index"
_EDGE_TITLE = r"((hyper)?edge|group|set|team|paper|community)s?([ _]?(id|name))?"
_NODE_TITLE = r"source|target|from|to|src|dst|(node|vertex|member)s?[ _]?(id|\d+|[ab])?"
COLUMN_TITLE = re.compile(f"{_ATTRIBUTE_TITLE}|{_EDGE_TITLE}|{_NODE_TITLE}", re.I)

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,999}")
_DATE_OR_TIME = re.compile(
    r"\d{4}-\d\d-\d\d([T ].*)?|\d\d?[/.]\d\d?[/.]\d{4}( .*)?|\d\d?:\d\d(:.*)?"
)
# An arrow, a bar, a label such as e1:, a code fence, or a comment in another syntax.
_SYNTAX = re.compile(r"[-<>=|]{2,}|[|:→]|.*:|```.*|//.*")
_NESTED_LIST = re.compile(r"[\[{(][^,]*,.*[\]})]|\d+([ ,;|]+\d+)+")
_FORMATTED_NUMBER = re.compile(r"\d{1,3}([,.'\s]\d{3})+|(?=.*[^0-9])\d+")
_WEIGHT = re.compile(r"(\{|weight=).*|-?\d+,\d+")  # an attribute dict, or a decimal comma
_MISSING = frozenset(("NA", "N/A", "n/a", "nan", "NaN", "null", "NULL", "None", "<NA>", r"\N"))
_MISSING_AMONG_INTEGERS = frozenset((*map(str.lower, _MISSING), "-", "?", ".", "inf"))
_COLUMN_ADVICE = "or skip_columns=[] if every column contains nodes"


def are_integers(fields: Iterable[str]) -> bool:
    return all(map(_INTEGER.fullmatch, set(fields)))


def check_no_header(rows: Rows, skipped_titles: list[str]) -> None:
    """Reject a first row that may be column titles, a caption, or the counts of nodes and edges."""
    (line_number, cells), *others = rows.fields.items()
    first, body = list(filter(None, cells)), [list(filter(None, row)) for _, row in others]
    nodes = {field for row in body for field in row}
    is_unique = bool(body) and nodes.isdisjoint(first)
    is_text = not any(field.lstrip("+-").isdigit() or FLOAT.fullmatch(field) for field in first)
    has_titles = all(COLUMN_TITLE.fullmatch(field) for field in first[:2])
    is_header = is_unique and is_text and (has_titles or (len(body) > 1 and are_integers(nodes)))
    if not skipped_titles or len(list(filter(None, skipped_titles))) < len(first):
        is_rectangular = len(body) > 2 and all(len(row) == len(first) > 1 for row in body)
        is_header |= is_unique and is_text and (rows.is_table or is_rectangular)
    if not skipped_titles:
        # pandas numbers unnamed columns from 0, and gives its index an empty title.
        is_numbered = first == list(map(str, range(len(first)))) and (is_unique or not cells[0])
        is_header |= rows.is_table and is_numbered and bool(body)
        is_header |= first[0].startswith("%") or _are_counts(first, len(body), nodes)
    if is_header:
        advice = "set header=True to skip it, or header=False if it is a hyperedge"
        if skipped_titles:
            advice = "start each header line with #, and set header=False"
        raise ValueError(f"line {line_number} looks like a header, {first!r:.60}; {advice}")


def _are_counts(first: list[str], row_count: int, nodes: set[str]) -> bool:
    if row_count < 3 or len(first) > 3 or not are_integers([*first, *nodes]):
        return False
    counts, largest = list(map(int, first)), max(map(int, nodes))
    node_counts = {len(nodes), largest, largest + ("0" in nodes)}
    if len(counts) == 1:
        return counts[0] in {row_count, *node_counts}
    candidates = ([row_count, count] for count in node_counts)
    return any(counts in ([a, b], [b, a], [a, b, 0], [b, b, a]) for a, b in candidates)


def check_fields(rows: Rows) -> None:
    """Reject weights, syntax and missing values where node ids are expected."""
    fields = {field for row in rows.fields.values() for field in row}
    names = {field for field in fields if not _INTEGER.fullmatch(field)}
    if not names:
        return
    problems = {name: problem for name in names - rows.quoted if (problem := _diagnose_name(name))}
    if names != fields and all(name.lower() in _MISSING_AMONG_INTEGERS for name in names):
        missing = names - rows.quoted
    else:
        missing = _find_padding(list(rows.fields.values()), _MISSING & names - rows.quoted)
    problems |= dict.fromkeys(missing, "which looks like a missing value; remove it, or quote it")
    if names != fields and all(map(_FORMATTED_NUMBER.fullmatch, names)):
        problems |= dict.fromkeys(names, "among plain integers; write it in plain digits")
    elif rows.is_table:
        nested = filter(_NESTED_LIST.fullmatch, names)
        problems |= dict.fromkeys(nested, "which looks like a list; give each node its own cell")
    weights = {x for x in names - rows.quoted if FLOAT.fullmatch(x) or _WEIGHT.fullmatch(x)}
    for line_number, row in rows.fields.items() if problems or weights else ():
        for index, field in enumerate(row):
            if index >= 2 and field in weights:
                raise ValueError(
                    f"line {line_number} looks like a weighted edge, with weight {field:.40}. "
                    "Weights are not supported: set skip_columns=[-1] to ignore the last column "
                    "or, if that is a node, put its name in double quotes"
                )
        if field := next((field for field in row if field in problems), None):
            raise ValueError(f"line {line_number} contains {field:.40}, {problems[field]}")


def _diagnose_name(name: str) -> str | None:
    if FLOAT.fullmatch(name) and float(name).is_integer():
        return "a float; write all ids as integers, or quote it"
    is_unclosed = any(name[0] == left and right not in name for left, right in ("()", "[]"))
    if name[0] in '"{“' or is_unclosed or re.fullmatch(r"\[\d+\]", name):
        return f"with a stray {name[0]}; remove it, or put the whole name in double quotes"
    if _SYNTAX.fullmatch(name):
        return "which is not a node; remove it, set skip_columns, or put a name in double quotes"
    return None


def _find_padding(rows: list[list[str]], candidates: Iterable[str]) -> set[str]:
    """Return the candidates that occur, and only at the ends of rows that have equal lengths."""
    if len(rows) < 2 or len(set(map(len, rows))) > 1:
        return set()
    padding = set()
    for value in candidates:
        suffixes = [row[row.index(value) :] for row in rows if value in row]
        if suffixes and all(set(each) == {value} and len(each) < len(rows[0]) for each in suffixes):
            padding.add(value)
    return padding


def check_columns_are_nodes(rows: Rows, titles: list[str]) -> None:
    """Reject a column of weights, times, indices or hyperedge ids, and a 0/1 matrix."""
    table = list(rows.fields.values())
    if len(table) > 1 and all(len(row) == 1 for row in table):
        raise ValueError("no line has two nodes; set separator to the character between them")
    is_bipartite = re.match(r"\s*% *bip\b", rows.preamble)  # KONECT's header
    if is_bipartite or any(re.fullmatch(_EDGE_TITLE, title, re.I) for title in titles):
        raise ValueError(
            "the header suggests that one column identifies the hyperedge; set edge_column, "
            + _COLUMN_ADVICE
        )
    for column, title in enumerate(titles, 1):
        follows_endpoints = column > 2 and titles[1].lower() in ("target", "to", "dst")
        is_attribute = re.fullmatch(f"{_ATTRIBUTE_TITLE}|id|unnamed: 0", title, re.I)
        if is_attribute or (follows_endpoints if title else column == 1):
            raise _create_column_error(column, f"has the title {title!r:.40}")
    if max(map(len, table), default=0) < 3:
        return
    if len(set(map(len, table))) == 1:
        _check_rectangular_table(rows, table)
    elif len(table) > 2 and all(row[0] == str(len(row) - 1) for row in table):
        raise _create_column_error(1, "looks like the size of each hyperedge")
    first_column = [row[0] for row in table]
    counters = (list(map(str, range(start, start + len(table)))) for start in (0, 1))
    if rows.is_table and len(table) > 3 and first_column in counters:
        raise _create_column_error(1, "looks like a row index")
    for column, others in ((-1, slice(-1)), (1, slice(1, None))):
        values = {row[min(column, 0)] for row in table}
        nodes = {field for row in table for field in row[others]}
        if (values <= rows.quoted and not nodes <= rows.quoted) or (column, len(table)) == (1, 1):
            continue
        if description := _describe_column(values, nodes, len(table), is_last=column == -1):
            raise _create_column_error(column, description)


def _check_rectangular_table(rows: Rows, table: list[list[str]]) -> None:
    has_duplicates = len(table) > 1 and any(len(set(row)) < len(row) for row in table)
    if has_duplicates and all(set(row[1:]) <= {"0", "1"} for row in table[1:]):
        raise ValueError("the rows look like a matrix of 0 and 1; list each hyperedge's nodes")
    if match := re.search(r"\b(weights?|\w*(?<!un)weighted|timestamps?)\b", rows.preamble, re.I):
        raise _create_column_error(-1, f"may be what the comment calls {match[0]!r}")
    for value in _find_padding(table, ("0", "-1")):
        if value == "-1" or any(row.count(value) > 1 for row in table) or _are_ascending(table):
            raise ValueError(f"{value} looks like padding; remove it, {_COLUMN_ADVICE}")
    if len(table) > 2 and are_integers(row[-1] for row in table):
        repeats = (number for number, row in rows.fields.items() if row[-1] in row[:-1])
        if line_number := next(repeats, None):
            description = f"repeats a node, so line {line_number} looks like a weighted edge"
            raise _create_column_error(-1, description)


def _are_ascending(table: list[list[str]]) -> bool:
    """Whether each row is sorted integers, apart from zeros."""
    if not are_integers(field for row in table for field in row):
        return False
    rows = ([int(field) for field in row if field != "0"] for row in table)
    return all(row == sorted(row) for row in rows)


def _describe_column(
    values: set[str], nodes: set[str], row_count: int, is_last: bool
) -> str | None:
    """Say how a column's values differ in kind from the nodes of the other columns, if they do."""
    if all(map(_DATE_OR_TIME.fullmatch, values)) and not any(map(_DATE_OR_TIME.fullmatch, nodes)):
        return "contains dates or times"
    if not are_integers(values):
        is_text = row_count > 1 and not any(map(str.isdigit, values))
        return "contains text beside integers" if is_text and are_integers(nodes) else None
    if not any(node.lstrip("+-").isdigit() for node in nodes):
        return "contains integers beside names, as a weighted edge or an index does"
    if row_count < 3 or not are_integers(nodes):
        return None
    numbers, ids = sorted(map(int, values)), sorted(map(int, nodes))
    is_below = is_last and (numbers[-1] < ids[0] or numbers[0] < 0 <= ids[0])
    if is_below or numbers[0] > 10 * max(ids[-1], 10):
        return "is outside the range of the other ids, as weights or timestamps are"
    return None


def _create_column_error(column: int, description: str) -> ValueError:
    name = "the last column" if column == -1 else f"column {column}"
    advice = f"set skip_columns=[{column}] to ignore it, {_COLUMN_ADVICE}"
    return ValueError(f"{name} {description}; {advice}")
