"""A finished regression table, in each format."""

from __future__ import annotations

import csv
import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rieszreg.exceptions import RieszError, listing
from rieszreg.report.escape import escape_csv, escape_markdown, one_line
from rieszreg.report.grid import (
    TEXT_WIDTH,
    Grid,
    Row,
    grid_html,
    grid_markdown,
    grid_text,
    page_html,
    wrap,
)
from rieszreg.report.latex_grid import grid_latex, notes_latex, share_of_line
from rieszreg.report.latex_text import escape_latex


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """Models side by side, as made by `table`."""

    _grid: Grid
    _estimates: pd.DataFrame
    notes: list[str]
    caption: str = ""
    label: str = ""

    def as_text(self) -> str:
        """Plain text."""
        sections = grid_text(self._grid, width=min(TEXT_WIDTH, 20 + 14 * len(self._grid.align)))
        width = max(len(line) for section in sections for line in section)
        body = f"\n{'-' * width}\n".join("\n".join(section) for section in sections)
        caption = wrap(self.caption, width) if self.caption else []
        notes = [line for note in self.notes for line in wrap(note, width)]
        return "\n".join([*caption, "=" * width, body, "=" * width, *notes])

    def as_latex(self) -> str:
        """A fragment that needs only booktabs: a `table` float if there is a caption."""
        lines = [
            rf"\noindent\begin{{minipage}}{{{share_of_line(self._grid):.2f}\linewidth}}",
            grid_latex(self._grid) + r"\par\smallskip",
            *notes_latex(self.notes),
            r"\end{minipage}",
        ]
        if self.caption:
            caption = rf"\caption{{{escape_latex(self.caption, breakable=True)}}}"
            label = rf"\label{{{self.label}}}" if self.label else ""
            opening = [r"\begin{table}[htbp]", r"\centering", caption + label, r"\smallskip"]
            lines = [*opening, *lines, r"\end{table}"]
        return "\n".join(lines)

    def as_html(self) -> str:
        """An HTML fragment, which is also what a notebook shows."""
        return page_html([grid_html(self._grid, self.caption)], self.notes)

    def as_markdown(self) -> str:
        """A Markdown pipe table."""
        caption = [f"**{escape_markdown(self.caption)}**"] if self.caption else []
        return "\n\n".join([*caption, grid_markdown(self._grid), *map(escape_markdown, self.notes)])

    def as_frame(self) -> pd.DataFrame:
        """The cells as shown, as strings. `tidy` has the numbers."""
        rows = [*self._grid.body, *self._grid.footer]
        return pd.DataFrame(
            [[str(cell) for cell in row[1:]] for row in rows],
            index=[str(row[0]) for row in rows],
            columns=self._grid.flat_header[1:],
        )

    def tidy(self) -> pd.DataFrame:
        """The unrounded numbers under broom's names, a row for each model and term."""
        return self._estimates.copy()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file in the format that its suffix names: .tex .html .md .txt .csv or .xlsx."""
        path = Path(path).expanduser()
        renderers = {
            ".tex": self.as_latex,
            ".html": lambda: '<!DOCTYPE html>\n<meta charset="utf-8">\n' + self.as_html(),
            ".md": self.as_markdown,
            ".txt": self.as_text,
        }
        writers = {".csv": self._write_csv, ".xlsx": self._write_xlsx}
        suffix = path.suffix.lower()
        if suffix not in renderers and suffix not in writers:
            raise RieszError(
                f"The suffix of {path.name!r} names no format. "
                f"Use one of {listing([*renderers, *writers])}."
            )
        if not path.parent.is_dir():
            raise RieszError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
        if suffix in writers:
            writers[suffix](path)
        else:
            path.write_text(renderers[suffix]() + "\n", encoding="utf-8")

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()

    def _sheet_rows(self) -> list[Row]:
        blanks = [""] * (len(self._grid.align) - 1)
        caption = [[self.caption, *blanks]] if self.caption else []
        return [*caption, *self._grid.rows, *([note, *blanks] for note in self.notes)]

    def _write_csv(self, path: Path) -> None:
        # Excel reads accents correctly only after a byte-order mark.
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows(
                [escape_csv(cell) if isinstance(cell, str) else str(cell) for cell in row]
                for row in self._sheet_rows()
            )

    def _write_xlsx(self, path: Path) -> None:
        try:
            from openpyxl import Workbook
            from openpyxl.styles import Alignment
        except ImportError:
            raise RieszError(
                f"Writing {path.name!r} needs openpyxl. Install it, or save as .csv."
            ) from None
        book = Workbook()
        sheet = book.active
        for row_number, row in enumerate(self._sheet_rows(), start=1):
            for column, content in enumerate(row):
                if text := one_line(content):
                    cell = sheet.cell(row_number, column + 1, text)
                    cell.data_type = "s"  # or openpyxl makes a formula of "=..."
                    cell.alignment = Alignment(horizontal=self._grid.align[column])
        for column, cells in enumerate(zip(*self._grid.rows, strict=True), start=1):
            letter = sheet.cell(1, column).column_letter
            sheet.column_dimensions[letter].width = 3 + max(len(str(cell)) for cell in cells)
        book.save(path)
