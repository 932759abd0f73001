"""Format tables of plain text as Markdown or LaTeX, in which every name stays text."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from jaxevo.common import validation

Style = Literal["markdown", "latex"]

_SIGNIFICANCE = 0.05
_MAX_TABULAR_ROWS = 40  # a longer table is split over pages
_LATEX_ESCAPES = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    # At the start of a row, the previous row's \\ would take these as its arguments.
    | {letter: f"{{{letter}}}" for letter in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
    }
)


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_tables(tables: Iterable[Table], style: Style) -> str:
    is_latex = validation.check_choice("style", style, get_args(Style)) == "latex"
    return "\n\n".join(map(_format_latex if is_latex else _format_markdown, tables))


def format_numbers(numbers: Iterable[int]) -> str:
    """List distinct numbers in order, with a range for three or more consecutive ones."""
    groups = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ranges = ([str(number) for _, number in group] for _, group in groups)
    return ", ".join(f"{x[0]} to {x[-1]}" if len(x) > 2 else ", ".join(x) for x in ranges)


def format_verdict(p: float | None, is_better: bool) -> str:
    if p is None:
        return ""
    word = "unclear" if p >= _SIGNIFICANCE else "better" if is_better else "worse"
    return f"{word}, p = {p:.2g}"


def replace_unprintable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _format_markdown(table: Table) -> str:
    def escape_cell(cell: str) -> str:
        pattern = r"[\\|`*\[\]<$~&]|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(pattern, r"\\\g<0>", replace_unprintable(cell))

    lines = [[escape_cell(cell) for cell in line] for line in (table.header, *table.rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _format_latex(table: Table) -> str:
    def format_row(row: Sequence[str]) -> str:
        cells = (replace_unprintable(cell).translate(_LATEX_ESCAPES) for cell in row)
        # Repeated hyphens, apostrophes and commas would form ligatures.
        return re.sub(r"([-',])(?=\1)", r"\1{}", " & ".join(cells)) + r" \\"

    is_long = len(table.rows) > _MAX_TABULAR_ROWS
    environment = "longtable" if is_long else "tabular"
    lines = [rf"\begin{{{environment}}}{{{'l' * len(table.header)}}}", r"\toprule"]
    lines += [format_row(table.header), r"\midrule", *[r"\endhead"] * is_long]
    lines += [*map(format_row, table.rows), r"\bottomrule", rf"\end{{{environment}}}"]
    return "\n".join(lines)
