"""Rows of formatted cells, laid out as text, Markdown, HTML or LaTeX."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from string import Template

from rieszreg.report.escape import escape_html, escape_latex, escape_markdown, one_line
from rieszreg.report.numbers import Number


@dataclass(frozen=True, eq=False)
class Span:
    """A title fills the cells that repeat it in a header. In the body, it heads a panel."""

    text: str

    def __str__(self) -> str:
        return self.text


Cell = str | Number | Span
Row = Sequence[Cell]

TEXT_WIDTH = 78
_LINES_PER_PAGE = 40
_RULE = "1px solid currentColor"
# No macro takes a parameter, since a # would break a beamer frame. \wrap opens a paragraph and
# drops the brace that follows it, so that the cell's closing brace ends that paragraph.
_FITTED_TABLE = Template(r"""\par\begingroup$size\setlength{\tabcolsep}{3.5pt}
\def\wrapleft{}\def\wrapcenter{}\def\wrapright{}
\def\rows{\toprule
$rows
\bottomrule}
% While the rows are wider than the line, make the type smaller and then wrap the text.
\def\measure{\sbox0{\begin{tabular}{@{}$columns}\rows\end{tabular}}}\measure
\ifdim\wd0>\linewidth $smaller\measure\fi
\ifdim\wd0>\linewidth \footnotesize\measure\fi
\def\wrap{\normalbaselines\strut\hspace{0pt}\let\next=}\dimen8=0.5\linewidth
\loop\ifdim\ifdim\wd0>\linewidth \dimen8 \else 0pt\fi>4em \dimen8=0.96\dimen8
  \def\wrapleft{\vbox\bgroup\hsize=2\dimen8 \raggedright\wrap}
  \def\wrapcenter{\vbox\bgroup\hsize=\dimen8 \centering\wrap}
  \def\wrapright{\vbox\bgroup\hsize=\dimen8 \raggedleft\wrap}\measure\repeat
\ifdim\wd0>\linewidth \scriptsize\dimen8=3.5em \measure\fi
\noindent\begin{minipage}{$width}
\begin{tabular*}{\linewidth}{@{\extracolsep{\fill}}$columns}\rows\end{tabular*}\par\smallskip
$notes\end{minipage}\par\endgroup""")
# Text of no more characters than this fits the narrowest column, and needs no macro.
_NEVER_WRAPPED = {"left": 16, "center": 8, "right": 8}


@dataclass(frozen=True)
class Tabular:
    """Cells stand in three sections, with a rule between each. The first column holds labels."""

    header: Sequence[Row]
    body: Sequence[Row]
    align: Sequence[str]
    footer: Sequence[Row] = ()

    @property
    def rows(self) -> list[Row]:
        """These are the rows of all three sections."""
        return [*self.header, *self.body, *self.footer]

    @property
    def flat_header(self) -> list[str]:
        """This is the header on one row, for formats that allow no more."""
        return [" ".join(map(str, column)).strip() for column in zip(*self.header, strict=True)]

    def lines(
        self,
        render: Callable[[Cell, str], str],
        spanning: Callable[[Row], str | None],
        gap: str,
        end: str,
        rule: str,
    ) -> list[str]:
        """Give a line for each row of `render(cell, align)`, with `rule` above sections and panels.

        `spanning` may give the whole line for a row that holds a `Span`.
        """
        from tabulate import DataRow, TableFormat, tabulate

        whole = [spanning(row) if _has_span(row) else None for row in self.rows]
        cells = [
            list(map(render, row, self.align)) if own is None else [""] * len(row)
            for row, own in zip(self.rows, whole, strict=True)
        ]
        style = TableFormat(None, None, None, None, None, DataRow("", gap, end), 0, None)
        text = tabulate(cells, tablefmt=style, colalign=self.align, disable_numparse=True)
        starts = (len(self.header), len(self.header) + len(self.body))
        lines = []
        for i, (row, line) in enumerate(zip(self.rows, text.split("\n"), strict=False)):
            if i and (i in starts or isinstance(row[0], Span)):
                lines.append(rule)
            lines.append(whole[i] or line)
        return lines

    def as_text(self, width: int) -> list[str]:
        """Give lines of text, with the columns spread out to `width` if they need no more."""
        lines = self.lines(lambda cell, _: one_line(cell), _panel_text, "\0", "\0", rule="")
        gaps = max(1, len(self.align) - 1)
        filled = max(len(line) for line in lines if "\0" in line) - len(self.align)
        gap, spare = divmod(max(width - filled, 2 * gaps), gaps)
        lines = [line.replace("\0", " " * (gap + spare), 1) for line in lines]
        rule = "-" * (filled + gap * gaps + spare)
        return [line.replace("\0", " " * gap).rstrip() if line else rule for line in lines]

    def as_markdown(self, caption: str) -> str:
        """Give a pipe table, below its caption if there is one."""
        from tabulate import tabulate

        rows = [*self.body, *self.footer] or [[""] * len(self.align)]
        header, *cells = [list(map(escape_markdown, row)) for row in [self.flat_header, *rows]]
        text = tabulate(cells, header, "pipe", colalign=self.align, disable_numparse=True)
        return f"**{escape_markdown(caption)}**\n\n{text}" if caption else text

    def as_html(self, caption: str) -> str:
        """Give an HTML table that carries its own style."""
        lines = [f'<table style="border-collapse:collapse;border-bottom:{_RULE};margin:0.5em 0">']
        if caption:
            lines.append(f'<caption style="caption-side:top">{escape_html(caption)}</caption>')
        for tag, rows in (("thead", self.header), ("tbody", self.body), ("tbody", self.footer)):
            lines.append(f'<{tag} style="border-top:{_RULE}">')
            for row in rows:
                cell_tags = ["th" if tag == "thead" else "td"] * len(row)
                cells = "".join(map(_cell_html, row, self.align, cell_tags))
                cells = _spanning_html(row) if _has_span(row) else cells
                lines.append(f'<tr style="background:none">{cells}</tr>')
            lines.append(f"</{tag}>")
        return "\n".join([*lines, "</table>"])

    def pages(self, below: int = 0) -> list[Tabular]:
        """Cut the rows into parts that fit a page, since a LaTeX tabular cannot break.

        Each has the header. The last has the footer, and leaves room for `below` more lines.
        """
        room = max(_LINES_PER_PAGE - len(self.header), 1)
        length = len(self.body) + len(self.footer) + below
        size = length / math.ceil(length / room or 1)
        starts = [0]
        for i in range(1, len(self.body)):
            if i >= size * len(starts) and self._opens_an_entry(i):
                starts.append(i)
        earlier = [replace(self, body=self.body[a:b], footer=()) for a, b in pairwise(starts)]
        return [*earlier, replace(self, body=self.body[starts[-1] :])]

    def _opens_an_entry(self, i: int) -> bool:
        """Tell whether a row of the body heads a panel, or has its standard errors below it."""
        before, label, after = (self.body[min(j, len(self.body) - 1)][0] for j in (i - 1, i, i + 1))
        if isinstance(before, Span):
            return False
        return isinstance(label, Span) or after == "" or all(row[0] != "" for row in self.body)

    def as_latex(self, notes: Sequence[str] = (), *, panel: bool = False) -> str:
        """Give a booktabs table and its notes. A `panel` has small type and fills the line."""
        # Stars hang outside their cell, so that digits line up. The last column leaves them room.
        starred = any(getattr(row[-1], "stars", 0) for row in self.body)
        edge = r"@{\hspace{1em}}" if starred else "@{}"
        return _FITTED_TABLE.substitute(
            rows="\n".join(self.lines(_cell_latex, _spanning_latex, " & ", r" \\", r"\midrule")),
            columns="".join(align[0] for align in self.align) + edge,
            size=r"\footnotesize" if panel else "",
            smaller=r"\footnotesize" if panel else r"\small",
            width=r"\linewidth" if panel else r"\dimexpr(\wd0+\linewidth)/2\relax",
            notes="".join(paragraph_latex(note) + "\n" for note in notes),
        )


def paragraph_latex(text: str, style: str = r"\footnotesize") -> str:
    """Set text as a paragraph."""
    return rf"{{{style}\raggedright\noindent {escape_latex(text)}\par}}"


def paragraph_html(text: str, style: str = "font-size:0.9em") -> str:
    """Give text as an HTML paragraph."""
    shape = "max-width:50em;margin:0.3em 0;overflow-wrap:anywhere"
    return f'<p style="{style};{shape}">{escape_html(text)}</p>'


def page_html(blocks: Sequence[str], notes: Sequence[str]) -> str:
    """Join blocks and their notes. The classes stop MathJax from reading "$5 to $10" as math."""
    start = '<div class="rieszreg tex2jax_ignore mathjax_ignore">'
    return "\n".join([start, *blocks, *map(paragraph_html, notes), "</div>"])


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Break text into lines. The first begins with `indent`, and the rest hang below it."""
    wrapper = textwrap.TextWrapper(max(width, len(indent) + 20), break_on_hyphens=False)
    wrapper.initial_indent, wrapper.subsequent_indent = indent, " " * len(indent)
    return wrapper.wrap(one_line(text))


def _has_span(row: Row) -> bool:
    return any(isinstance(cell, Span) for cell in row)


def _runs(row: Row) -> list[tuple[Cell, int]]:
    """Give each cell of a row with the number of columns that it fills."""
    return [(cell, len(list(run))) for cell, run in groupby(row)]


def _panel_text(row: Row) -> str | None:
    return one_line(row[0]) if isinstance(row[0], Span) else None


def _spanning_html(row: Row) -> str:
    if isinstance(row[0], Span):
        style = f"text-align:left;font-style:italic;padding:0.4em 0.8em;border-top:{_RULE}"
        return f'<td colspan="{len(row)}" style="{style}">{escape_html(row[0])}</td>'
    cells = []
    for cell, count in _runs(row):
        style = "text-align:center" + (f";border-bottom:{_RULE}" if str(cell) else "")
        cells.append(f'<th colspan="{count}" style="{style}">{escape_html(cell)}</th>')
    return "".join(cells)


def _spanning_latex(row: Row) -> str:
    if isinstance(row[0], Span):
        title = escape_latex(row[0].text)
        return rf"\multicolumn{{{len(row)}}}{{@{{}}l}}{{\wrapleft{{\itshape {title}}}}} \\"
    cells: list[str] = []
    rules, first = "", 1
    for cell, count in _runs(row):
        if isinstance(cell, Span):
            cells.append(rf"\multicolumn{{{count}}}{{c}}{{{_cell_latex(cell.text, 'center')}}}")
            rules += rf"\cmidrule(lr){{{first}-{first + count - 1}}}"
        else:
            cells += [""] * count
        first += count
    return " & ".join(cells) + r" \\" + rules


def _cell_html(cell: Cell, align: str, tag: str) -> str:
    style = f"text-align:{align};padding:0.15em 0.8em"
    if not isinstance(cell, Number):
        return f'<{tag} style="{style}">{escape_html(cell)}</{tag}>'
    stars = f"<sup>{'*' * cell.stars}</sup>" if cell.stars else ""
    return f'<{tag} style="{style};white-space:nowrap">{cell.text}{stars}</{tag}>'


def _cell_latex(cell: Cell, align: str) -> str:
    if not isinstance(cell, Number):
        text = escape_latex(str(cell))
        return rf"\wrap{align}{{{text}}}" if len(str(cell)) > _NEVER_WRAPPED[align] else text
    text = re.sub(r"e([+-]\d+)", lambda match: rf"{{\times}}10^{{{int(match[1])}}}", cell.text)
    text = re.sub(r",(?=\d)", "{,}", text).replace("[-inf", "(-inf").replace("inf]", "inf)")
    text = text.replace("inf", r"\infty")
    stars = rf"\rlap{{$^{{{'*' * cell.stars}}}$}}" if cell.stars else ""
    return f"${text}${stars}" if text else ""
