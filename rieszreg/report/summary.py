"""The summary of one fit or report: facts, panels of numbers, and notes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import pandas as pd

from rieszreg.exceptions import RieszError, check_alpha
from rieszreg.report.escape import escape_html, escape_markdown, one_line
from rieszreg.report.grid import (
    TEXT_WIDTH,
    Grid,
    grid_html,
    grid_markdown,
    grid_text,
    page_html,
    wrap,
)
from rieszreg.report.latex_grid import grid_latex, notes_latex
from rieszreg.report.latex_text import escape_latex
from rieszreg.report.panel import panel_grid

Fact = tuple[str, str]

_GUTTER = 4
_LONGEST_PAIRED_FACT = (TEXT_WIDTH - _GUTTER) // 2
# A tabular cannot break across pages, so a long panel is set as several.
_ROWS_PER_TABULAR = 30


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A summary in the manner of statsmodels.

    Each key of `panels` is a subtitle, or "" for none. The columns `estimate`, `se`, `statistic`,
    `pvalue`, `lower` and `upper` get statsmodels' headings; any other keeps its name.
    """

    title: str
    facts: dict[str, str]
    panels: dict[str, pd.DataFrame]
    notes: list[str]
    alpha: float = 0.05
    statistic: str = "z"
    decimals: dict[str, int] = field(default_factory=dict)  # for columns on a fixed scale

    def __post_init__(self) -> None:
        check_alpha(self.alpha)
        if isinstance(self.notes, str):
            raise RieszError(f"notes must be a list, but is {self.notes!r}. Put it in brackets.")

    def as_text(self) -> str:
        """Plain text, 78 characters wide unless a panel needs more."""
        grids = self._grids()
        panels = {name: grid_text(grid, TEXT_WIDTH) for name, grid in grids.items()}
        rows = [line for sections in panels.values() for part in sections for line in part]
        width = max([TEXT_WIDTH, *map(len, rows)])
        if width > TEXT_WIDTH:
            panels = {name: grid_text(grid, width) for name, grid in grids.items()}
        lines = [line.center(width).rstrip() for line in wrap(self.title, width)]
        lines.append("=" * width)
        if self.facts:
            lines += [*self._facts_text(width), "=" * width]
        for subtitle, (header, *body) in panels.items():
            lines += wrap(subtitle, width) if subtitle else []
            lines += [*header, "-" * width, *(line for part in body for line in part), "=" * width]
        lines += [line for note in self.notes for line in wrap(note, width)]
        return "\n".join(lines)

    def as_html(self) -> str:
        """An HTML fragment, which is also what a notebook shows."""
        blocks = [f"<p><strong>{escape_html(self.title)}</strong></p>"]
        if self.facts:
            rows = "\n".join(map(_facts_html, self._fact_lines()))
            blocks.append(f'<table style="border-collapse:collapse">\n{rows}\n</table>')
        blocks += [grid_html(grid, subtitle) for subtitle, grid in self._grids().items()]
        return page_html(blocks, self.notes)

    def as_latex(self) -> str:
        """A LaTeX fragment that needs only booktabs. It is no float, so it may span pages."""
        title = escape_latex(self.title, breakable=True)
        lines = [r"\begin{center}", rf"\textbf{{{title}}}\par\nopagebreak\smallskip"]
        if self.facts:
            lines += [
                r"{\footnotesize\begin{tabular}{@{}p{0.48\linewidth}@{\hspace{0.04\linewidth}}"
                r"p{0.48\linewidth}@{}}",
                r"\toprule",
                *map(_facts_latex, self._fact_lines()),
                r"\end{tabular}}\par\smallskip",
            ]
        for subtitle, grid in self._grids().items():
            if subtitle:
                text = escape_latex(subtitle, breakable=True)
                lines.append(
                    rf"\smallskip{{\small\raggedright\itshape {text}\par}}\nopagebreak\smallskip"
                )
            for start in range(0, max(1, len(grid.body)), _ROWS_PER_TABULAR):
                part = replace(grid, body=grid.body[start : start + _ROWS_PER_TABULAR])
                lines.append(grid_latex(part, small=True) + r"\par\smallskip")
        return "\n".join([*lines, *notes_latex(self.notes), r"\end{center}"])

    def as_markdown(self) -> str:
        """Markdown, with a pipe table for each panel."""
        blocks = [f"### {escape_markdown(self.title)}"]
        if self.facts:
            facts = (escape_markdown(f"{name}: {value}") for name, value in self.facts.items())
            blocks.append("\n".join(f"- {fact}" for fact in facts))
        for subtitle, grid in self._grids().items():
            blocks += [f"**{escape_markdown(subtitle)}**"] if subtitle else []
            blocks.append(grid_markdown(grid))
        return "\n\n".join([*blocks, *map(escape_markdown, self.notes)])

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()

    def _grids(self) -> dict[str, Grid]:
        return {
            subtitle: panel_grid(panel, self.alpha, self.statistic, self.decimals)
            for subtitle, panel in self.panels.items()
        }

    def _fact_lines(self) -> list[list[Fact]]:
        """Short facts in pairs, read down each column; then each long one, on a line alone."""
        facts = [(one_line(name) + ":", one_line(value)) for name, value in self.facts.items()]
        short = [fact for fact in facts if len(" ".join(fact)) <= _LONGEST_PAIRED_FACT]
        half = (len(short) + 1) // 2
        right = [*short[half:], ("", "")]
        pairs = [list(pair) for pair in zip(short[:half], right, strict=False)]
        return pairs + [[fact] for fact in facts if fact not in short]

    def _facts_text(self, width: int) -> list[str]:
        half = (width - _GUTTER) // 2
        lines = []
        for facts in self._fact_lines():
            if len(facts) == 1:
                name, value = facts[0]
                lines += wrap(value, width, name + " ")
            else:
                left, right = (name + value.rjust(half - len(name)) for name, value in facts)
                lines.append((left + right.rjust(width - half)).rstrip())
        return lines


class Summarized:
    """A report that prints as its summary."""

    def summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def _facts_html(facts: list[Fact]) -> str:
    value_cell = (
        '<td colspan="3" style="text-align:left;max-width:40em;overflow-wrap:anywhere">'
        if len(facts) == 1
        else '<td style="text-align:right;padding-right:2em">'
    )
    cells = "".join(
        f'<th style="text-align:left">{escape_html(name)}</th>{value_cell}{escape_html(value)}</td>'
        for name, value in facts
    )
    return f'<tr style="background:none">{cells}</tr>'


def _facts_latex(facts: list[Fact]) -> str:
    texts = [[escape_latex(text, breakable=True) for text in fact] for fact in facts]
    if len(facts) == 1:
        name, value = texts[0]
        paragraph = rf"\raggedright\hangindent=1em {name} {value}"
        return rf"\multicolumn{{2}}{{@{{}}p{{\linewidth}}@{{}}}}{{{paragraph}}} \\"
    return " & ".join(rf"{name}\hfill{{}} {value}" for name, value in texts) + r" \\"
