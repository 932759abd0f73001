"""Split the text of a hypergraph file into rows of fields, without its comments."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxevo.problems.hypergraph import MAX_MEMBERSHIPS, check_memberships

_QUOTED = r'(?<![^\s,;|])"(?:[^"]|"")*+"'
_FIELD = re.compile(rf"{_QUOTED}(?![^\s,;])|\{{.*|[^\s,;]+")  # Braces hold NetworkX attributes.
_FIELD_OR_EMPTY = re.compile(rf"{_FIELD.pattern}|(?<![^,;])(?=[,;])")
# Quoted text is matched so that it is skipped. The # of a name such as C# starts no comment.
_COMMENT = re.compile(rf"{_QUOTED}|(?P<comment>(?:(?<![^\s,;])|(?<=\d))#.*|^%(?:[ \t%].*|$))", re.M)
_INTEGERS = re.compile(r"[-\d\s,;]*")
_HASH_NAMES = re.compile(r"#(N/A|[A-Z/0]+[!?])([,;\t].*)?|#\w+([\s,;]+#\w+)+[\s,;]*")
_DECIMAL_COMMA = re.compile(r"[^\s,;]++([\s;]++)[^\s,;]++\1-?\d+,\d+\s*")


class Rows(NamedTuple):
    """The non-empty rows of a text file."""

    fields: dict[int, list[str]]  # by line number; "" for an empty cell
    quoted: frozenset[str]  # the values that appear in double quotes
    preamble: str  # the comments above the first row
    is_table: bool  # whether it is delimited as CSV is, rather than by whitespace


def split_rows(text: str, suffix: str, separator: str | None) -> Rows:
    """Split at `separator`, or in a .csv or .tsv file at the one it uses, or else at any."""
    if declaration := re.match(r"sep=(.)\n", text):  # Excel's convention
        separator, text = separator or declaration[1], "\n" + text[declaration.end() :]
    preamble = re.match(r"\s*+(?:[#%].*\s*)*+", text)
    if "#" in text or "%" in text:
        text = _COMMENT.sub(_remove_comment, text)
    if separator is None and suffix in (".csv", ".tsv"):
        separator = _find_separator(re.sub(_QUOTED, "_", text), suffix)
    rows, field_count = {}, 0
    for line_number, fields in _split_table(text, separator) if separator else _split_lines(text):
        if any(fields):
            rows[line_number] = fields
            field_count += len(fields) - fields.count("")
            check_memberships(field_count)
    if separator is None:
        _check_separators(text, rows)
    quoted = frozenset(map(_unquote, re.findall(_QUOTED, text))) if '"' in text else frozenset()
    is_table = separator is not None or "," in text or ";" in text
    return Rows(rows, quoted, preamble[0] if preamble else "", is_table)


def _remove_comment(match: re.Match[str]) -> str:
    if (comment := match["comment"]) is None:
        return match[0]
    text, start = match.string, match.start()
    prefix = text[text.rfind("\n", 0, start) + 1 : start]
    follows_integers = _INTEGERS.fullmatch(prefix) and not prefix.endswith((",", ";"))
    if prefix[-1:].isdigit() and not follows_integers:
        return re.sub(r"\s#\s.*", "", comment)  # This # is inside a name, such as A1#2.
    if _HASH_NAMES.fullmatch(comment) or (re.match(r"#\w", comment) and not follows_integers):
        raise ValueError(
            f"line {text.count('\n', 0, start) + 1} has a cell that starts with #, in "
            f"{comment!r:.40}; put a name in double quotes, or a space after the # of a comment"
        )
    return ""


def _find_separator(text: str, suffix: str) -> str | None:
    """Of several candidates, the separator is the only one that occurs on every line."""
    candidates = [character for character in "\t,;" if character in text]
    if len(candidates) < 2 or (suffix == ".tsv" and "\t" in candidates):
        return next(iter(candidates), None)
    universal = [
        each for each in candidates if not re.search(rf"^(?=.*\S)[^{each}\n]*$", text, re.M)
    ]
    # A comma that always precedes a space may belong to names such as "Ames, IA".
    if len(universal) != 1 or (universal == [","] and not re.search(r",\S", text)):
        raise ValueError(
            f"the separator could be {' or '.join(map(repr, candidates))}; set separator"
        )
    return universal[0]


def _split_table(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    # Strict mode detects an unclosed quote, but also rejects spaces after a closing one.
    text = re.sub(rf"({_QUOTED}) *", r"\1", text) if '" ' in text and separator != " " else text
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid CSV: {error}") from None


def _split_lines(text: str) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(io.StringIO(text), 1):
        if not re.search(r'[",;{]', line):
            yield line_number, line.split(None, MAX_MEMBERSHIPS)
            continue
        matches = itertools.islice(_FIELD_OR_EMPTY.finditer(line), MAX_MEMBERSHIPS + 1)
        # NetworkX writes {} after an edge that has no attributes.
        yield line_number, [_unquote(match[0]) for match in matches if match[0].strip() != "{}"]


def _unquote(field: str) -> str:
    is_quoted = field.startswith('"') and re.fullmatch(_QUOTED, field)
    return field[1:-1].replace('""', '"') if is_quoted else field


def _check_separators(text: str, rows: dict[int, list[str]]) -> None:
    """Where names are separated in two ways, one of the two may belong to the names."""
    if not re.search(r"[,;]|[^\S \n]", text):
        return
    previous_kinds: set[str] = set()
    for line_number, line in enumerate(io.StringIO(text), 1):
        if line_number not in rows:
            continue
        if _DECIMAL_COMMA.fullmatch(line):
            raise ValueError(
                f"line {line_number} looks like a weighted edge with a decimal comma; "
                "set separator and skip_columns=[3]"
            )
        if _INTEGERS.fullmatch(line) and not re.search(r"\d[,\xa0\u202f]\d{3}\b", line):
            continue
        gaps = set(_FIELD.split(line)[1:-1])
        kinds = {(gap.strip() or gap.strip(" ") or " ")[0] for gap in gaps}
        previous_kinds |= kinds
        if len(kinds) > 1 or (len(previous_kinds) > 1 and previous_kinds & {",", ";"}):
            raise ValueError(
                f"line {line_number} mixes the separators {sorted(previous_kinds)}; set separator, "
                "or put a name that contains one in double quotes"
            )
