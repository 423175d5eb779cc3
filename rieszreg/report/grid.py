"""A block of formatted cells, laid out by tabulate as text, Markdown or HTML."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rieszreg.report.escape import escape_html, escape_markdown, one_line
from rieszreg.report.numbers import Number

Cell = str | Number
Row = Sequence[Cell]

TEXT_WIDTH = 78
_RULE = "1px solid currentColor"


@dataclass(frozen=True)
class Grid:
    """Rows in three sections, with a rule between each. The first column holds the labels."""

    header: Sequence[Row]
    body: Sequence[Row]
    align: Sequence[str]
    footer: Sequence[Row] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return [*self.header, *self.body, *self.footer]

    @property
    def flat_header(self) -> list[str]:
        """The header on one row, for formats that allow no more."""
        return [
            " ".join(str(row[column]) for row in self.header).strip()
            for column in range(len(self.align))
        ]

    def sections(self, lines: list[str]) -> list[list[str]]:
        """Split one rendered line per row into the sections that have any."""
        first, second = len(self.header), len(self.header) + len(self.body)
        return [part for part in (lines[:first], lines[first:second], lines[second:]) if part]


def lay_out(
    rows: Sequence[Sequence[str]], align: Sequence[str], row_format: tuple[str, str, str]
) -> list[str]:
    """One line per row, its cells padded to their columns and joined as `row_format` says."""
    from tabulate import DataRow, TableFormat, tabulate

    if not rows:
        return []
    joiner = DataRow(*row_format)
    style = TableFormat(None, None, None, None, joiner, joiner, 0, None)
    return tabulate(rows, tablefmt=style, colalign=align, disable_numparse=True).split("\n")


def grid_text(grid: Grid, width: int = 0) -> list[list[str]]:
    """The lines of each section, with the columns spread out to about `width`."""
    lines = lay_out(_convert(grid.rows, one_line), grid.align, ("", "\0", "\0"))
    gaps = max(1, len(grid.align) - 1)
    filled = max(len(line) - len(grid.align) for line in lines)
    gap, spare = divmod(max(width - filled, 2 * gaps), gaps)
    lines = [line.replace("\0", " " * (gap + spare), 1).replace("\0", " " * gap) for line in lines]
    return grid.sections([line.rstrip() for line in lines])


def grid_markdown(grid: Grid) -> str:
    from tabulate import tabulate

    header, *rows = _convert([grid.flat_header, *grid.body, *grid.footer], escape_markdown)
    return tabulate(
        rows or [[""] * len(header)], header, "pipe", colalign=grid.align, disable_numparse=True
    )


def grid_html(grid: Grid, caption: str = "") -> str:
    def row_html(row: Row, is_header: bool) -> str:
        cells = []
        for column, (cell, align) in enumerate(zip(row, grid.align, strict=True)):
            style = f"text-align:{align};padding:0.15em 0.8em"
            style += ";white-space:nowrap" if isinstance(cell, Number) else ""
            tag = "th" if is_header else "td"
            scope = ' scope="col"' if is_header and column else ""
            cells.append(f'<{tag}{scope} style="{style}">{_cell_html(cell)}</{tag}>')
        return f'<tr style="background:none">{"".join(cells)}</tr>'

    lines = [f'<table style="border-collapse:collapse;border-bottom:{_RULE};margin:0.5em 0">']
    if caption:
        lines.append(f'<caption style="caption-side:top">{escape_html(caption)}</caption>')
    for tag, rows in (("thead", grid.header), ("tbody", grid.body), ("tbody", grid.footer)):
        if rows:
            lines.append(f'<{tag} style="border-top:{_RULE}">')
            lines += [row_html(row, tag == "thead") for row in rows]
            lines.append(f"</{tag}>")
    return "\n".join([*lines, "</table>"])


def page_html(blocks: Sequence[str], notes: Sequence[str]) -> str:
    """Blocks and their notes. The classes stop MathJax from reading "$5 to $10" as math."""
    style = "font-size:0.9em;max-width:50em;margin:0.3em 0;overflow-wrap:anywhere"
    paragraphs = [f'<p style="{style}">{escape_html(note)}</p>' for note in notes]
    opening = '<div class="rieszreg tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, *blocks, *paragraphs, "</div>"])


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Lines of at most `width`; the first begins with `indent`, and the rest hang below it."""
    lines = textwrap.wrap(
        one_line(text),
        max(width, len(indent) + 20),
        initial_indent=indent,
        subsequent_indent=" " * len(indent),
        break_on_hyphens=False,
    )
    return lines or [indent.rstrip()]


def _cell_html(cell: Cell) -> str:
    if isinstance(cell, str):
        return escape_html(cell)
    return cell.text + (f"<sup>{'*' * cell.stars}</sup>" if cell.stars else "")


def _convert(rows: Sequence[Row], convert: Callable[[str], str]) -> list[list[str]]:
    return [[convert(str(cell)) for cell in row] for row in rows]
