"""A finished regression table, in each format."""

import csv
import os
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from rieszreg.exceptions import RieszError, listing
from rieszreg.report.escape import escape_csv, escape_latex, escape_markdown, one_line
from rieszreg.report.numbers import Number
from rieszreg.report.tabular import TEXT_WIDTH, Cell, Row, Tabular, page_html, wrap

_SUFFIXES = [".tex", ".html", ".md", ".txt", ".csv", ".xlsx"]
_ERRORS_NOTE = re.compile(r"^(Standard errors|[\d.]+% confidence intervals) in \w+")


@dataclass(frozen=True, repr=False, eq=False)
class Table:
    """This holds models side by side, as `table` put them."""

    _tabular: Tabular
    _estimates: pd.DataFrame
    notes: list[str]
    caption: str = ""
    label: str = ""

    def as_text(self) -> str:
        """Give plain text."""
        lines = self._tabular.as_text(min(TEXT_WIDTH, 20 + 14 * len(self._tabular.align)))
        width = max(map(len, lines))
        notes = [line for note in self.notes for line in wrap(note, width)]
        return "\n".join([*wrap(self.caption, width), "=" * width, *lines, "=" * width, *notes])

    def as_latex(self) -> str:
        """Give a fragment that needs only booktabs: a `table` float if there is a caption.

        A table too long for a page continues in further parts.
        """
        note_lines = sum(len(wrap(note, TEXT_WIDTH)) for note in self.notes)
        *earlier, last = self._tabular.pages(note_lines)
        parts = [*(page.as_latex() for page in earlier), last.as_latex(self.notes)]
        if not self.caption:
            return "\n\\medskip\n".join(parts)
        caption = rf"\caption{{{escape_latex(self.caption)}}}"
        label = rf"\label{{{self.label}}}" if self.label else ""
        titles = [caption + label] + [r"\tablename~\thetable{} (continued)\par"] * len(earlier)
        lines = []
        for title, part in zip(titles, parts, strict=True):
            lines += [r"\begin{table}[htbp]", r"\centering", title, r"\smallskip"]
            lines += [part, r"\end{table}"]
        return "\n".join(lines)

    def as_html(self) -> str:
        """Give an HTML fragment, which is also what a notebook shows."""
        return page_html([self._tabular.as_html(self.caption)], self.notes)

    def as_markdown(self) -> str:
        """Give a Markdown pipe table."""
        body = self._tabular.as_markdown(self.caption)
        return "\n\n".join([body, *map(escape_markdown, self.notes)])

    def as_frame(self) -> pd.DataFrame:
        """Give the cells as shown, as strings. `tidy` has the numbers."""
        rows = [list(map(str, row)) for row in [*self._tabular.body, *self._tabular.footer]]
        labels, cells = [row[0] for row in rows], [row[1:] for row in rows]
        return pd.DataFrame(cells, index=labels, columns=self._tabular.flat_header[1:])

    def tidy(self) -> pd.DataFrame:
        """Give the unrounded numbers under broom's names, a row for each model and term."""
        return self._estimates.copy()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a file in the format that its suffix names: .tex .html .md .txt .csv or .xlsx.

        Args:
            path: Where to write it.

        Examples:
            >>> table(result).save("effects.tex")
        """
        path = Path(path).expanduser()
        suffix = path.suffix.lower()
        if suffix not in _SUFFIXES:
            known = listing(_SUFFIXES)
            raise RieszError(f"The suffix of {path.name!r} names no format. Use one of {known}.")
        if not path.parent.is_dir():
            raise RieszError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
        if suffix == ".csv":
            self._write_csv(path)
        elif suffix == ".xlsx":
            self._write_xlsx(path)
        elif suffix == ".html":
            path.write_text(f'<!DOCTYPE html>\n<meta charset="utf-8">\n{self.as_html()}\n', "utf-8")
        else:
            render = {".tex": self.as_latex, ".md": self.as_markdown, ".txt": self.as_text}[suffix]
            path.write_text(render() + "\n", "utf-8")

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()

    def _sheet_rows(self) -> list[Row]:
        blanks = [""] * (len(self._tabular.align) - 1)
        caption = [[self.caption, *blanks]] if self.caption else []
        return [*caption, *self._tabular.rows, *([note, *blanks] for note in self.notes)]

    def _write_csv(self, path: Path) -> None:
        """Write each number alone in its cell, since Excel reads (0.12) as −0.12."""
        rows: list[list[str]] = []
        for row in self._sheet_rows():
            parts = list(map(_plain_parts, row))
            roles = dict.fromkeys(role for cell in parts[1:] for role in cell) or {"": None}
            for role in roles:
                label = ", ".join(filter(None, [parts[0].get("", ""), role]))
                rows.append([label, *(cell.get(role, "") for cell in parts[1:])])
        # Excel reads accents correctly only after a byte-order mark.
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows(rows)

    def _write_xlsx(self, path: Path) -> None:
        try:
            import openpyxl
        except ImportError:
            remedy = "Install it, or save as .csv."
            raise RieszError(f"Writing {path.name!r} needs openpyxl. {remedy}") from None
        book = openpyxl.Workbook()
        sheet = book.active
        for row in self._sheet_rows():
            sheet.append([one_line(cell) or None for cell in row])
        shown = zip(*self._tabular.rows, strict=True)
        for column, texts, align in zip(sheet.columns, shown, self._tabular.align, strict=True):
            longest = max(len(str(text)) for text in texts)
            sheet.column_dimensions[column[0].column_letter].width = 3 + longest
            for cell in column:
                if cell.value:
                    cell.data_type = "s"  # or openpyxl makes a formula of "=..."
                cell.alignment = openpyxl.styles.Alignment(horizontal=align)
        book.save(path)


def _plain_parts(cell: Cell) -> dict[str, str]:
    """Take a cell apart for a CSV file. A key says what a part is, where its row does not."""
    if not isinstance(cell, Number):
        text = re.sub(r"^\((\d+)\)$", r"Column \1", str(cell))
        text = _ERRORS_NOTE.sub(r"\1 are below the estimates", text)
        return {"": escape_csv(text)} if text else {}
    # A spreadsheet would run -inf as a formula.
    text = re.sub(r",(?=\d)", "", cell.text).replace("-inf", "−inf")
    if text.startswith("["):
        return dict(zip(["lower limit", "upper limit"], text[1:-1].split(", "), strict=True))
    if text.startswith("("):
        return {"standard error": text[1:-1]}
    parts = {"": text, "stars": "*" * cell.stars}
    return {role: part for role, part in parts.items() if part}
