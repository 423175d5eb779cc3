"""A grid as a booktabs table that fits the page, with no other package."""

from __future__ import annotations

import re
from collections.abc import Sequence

from rieszreg.report.grid import Cell, Grid, lay_out
from rieszreg.report.latex_text import escape_latex
from rieszreg.report.numbers import Number

# How many digits fit across a page of LaTeX's article class, the narrowest in common use.
_DIGITS_PER_LINE = {"": 65, r"\small": 71, r"\footnotesize": 77, r"\scriptsize": 84}
_WRAPPING_SIZES = [r"\footnotesize", r"\scriptsize"]
_COLUMN_GAP = 2
_NARROWEST_LABEL, _NARROWEST_TEXT = 16, 8


def grid_latex(grid: Grid, *, small: bool = False) -> str:
    """A table as wide as the line. A wide one gets smaller type, and then its text wraps."""
    size, widths = _fit(grid, _WRAPPING_SIZES if small else list(_DIGITS_PER_LINE))
    # A wrapped label ends level with its estimate where a standard error follows below.
    anchor = "b" if any(row[0] == "" for row in grid.body) else "t"
    line = _DIGITS_PER_LINE[size]
    rows = [
        [
            _wrapped(cell, width / line, align, anchor)
            if isinstance(cell, str) and _width(cell) > width
            else _cell(cell)
            for cell, width, align in zip(row, widths, grid.align, strict=True)
        ]
        for row in grid.rows
    ]
    lines = lay_out(rows, ["left"] * len(widths), ("", " & ", r" \\"))
    columns = "".join(align[0] for align in grid.align)
    # Stars hang outside their cell, so that digits line up; the last column needs room for them.
    starred = any(isinstance(row[-1], Number) and row[-1].stars for row in grid.body)
    edge = r"\hspace{1em}" if starred else ""
    return "\n".join(
        [
            rf"{{{size}\setlength{{\tabcolsep}}{{0.4em}}%",
            rf"\begin{{tabular*}}{{\linewidth}}{{@{{\extracolsep{{\fill}}}}{columns}@{{{edge}}}}}",
            r"\toprule",
            "\n\\midrule\n".join("\n".join(section) for section in grid.sections(lines)),
            r"\bottomrule",
            r"\end{tabular*}}",
        ]
    )


def share_of_line(grid: Grid) -> float:
    """How much of the line the grid needs to look at ease."""
    needed = sum(width + 2 * _COLUMN_GAP for width in _natural_widths(grid))
    return min(1.0, max(0.55, 1.1 * needed / _DIGITS_PER_LINE[""]))


def notes_latex(notes: Sequence[str]) -> list[str]:
    return [
        rf"{{\footnotesize\raggedright\noindent {escape_latex(note, breakable=True)}\par}}"
        for note in notes
    ]


def _fit(grid: Grid, sizes: Sequence[str]) -> tuple[str, list[float]]:
    """The type size, and each column's width in digits."""
    natural = _natural_widths(grid)
    gaps = _COLUMN_GAP * (len(natural) - 1)
    floors = [
        max(
            _NARROWEST_TEXT if position else _NARROWEST_LABEL,
            *(_width(cell) if isinstance(cell, Number) else 0 for cell in column),
        )
        for position, column in enumerate(zip(*grid.rows, strict=True))
    ]
    for size in sizes:
        line, widths = _DIGITS_PER_LINE[size], list(natural)
        while size in _WRAPPING_SIZES and sum(widths) + gaps > line:
            slack = [width - floor for width, floor in zip(widths, floors, strict=True)]
            if max(slack) <= 0:
                break
            widths[slack.index(max(slack))] -= min(1, max(slack))
        if sum(widths) + gaps <= line:
            return size, widths
    return size, widths


def _natural_widths(grid: Grid) -> list[float]:
    return [max(map(_width, column)) for column in zip(*grid.rows, strict=True)]


def _width(cell: Cell) -> float:
    """About how many digits wide the cell is in Computer Modern."""
    text = cell if isinstance(cell, str) else cell.text
    width = sum(
        0.7 if char in " .,:;!|()[]fijlt" else 1 if char.isdigit() else
        1.05 if char.islower() and char not in "mw" else 1.6
        for char in text
    )  # fmt: skip
    return width if isinstance(cell, str) else width + 3 * text.count("e") + 0.5 * cell.stars


def _wrapped(text: str, share: float, align: str, anchor: str) -> str:
    shape = {"left": "raggedright", "center": "centering", "right": "raggedleft"}[align]
    content = rf"\{shape}\strut\hspace{{0pt}}{escape_latex(text, breakable=True)}\strut"
    return rf"\parbox[{anchor}]{{{share:.3f}\linewidth}}{{{content}}}"


def _cell(cell: Cell) -> str:
    if isinstance(cell, str):
        return escape_latex(cell)
    if not cell.text:
        return ""
    text = re.sub(r"e([+-]\d+)", lambda match: rf"{{\times}}10^{{{int(match[1])}}}", cell.text)
    text = re.sub(r",(?=\d)", "{,}", text).replace("inf", r"\infty")
    stars = rf"\rlap{{$^{{{'*' * cell.stars}}}$}}" if cell.stars else ""
    return f"${text}${stars}"
