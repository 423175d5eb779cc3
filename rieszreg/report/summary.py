"""The summary of one fit or report: facts, panels of numbers, and notes."""

import math
from dataclasses import dataclass, field

import pandas as pd

from rieszreg.exceptions import RieszError, check_alpha
from rieszreg.report import numbers, tabular
from rieszreg.report.escape import escape_latex, escape_markdown, one_line
from rieszreg.report.tabular import TEXT_WIDTH, Cell, Tabular, paragraph_html, paragraph_latex, wrap

_GUTTER = 4
_LONGEST_PAIRED_FACT = (TEXT_WIDTH - _GUTTER) // 2


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """A summary shows facts, panels and notes in the manner of statsmodels.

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
        """Give plain text, 78 characters wide unless a panel needs more."""
        panels = {subtitle: self._tabular(panel) for subtitle, panel in self.panels.items()}
        needed = [len(line) for panel in panels.values() for line in panel.as_text(0)]
        width = max([TEXT_WIDTH, *needed])
        half, rule = (width - _GUTTER) // 2, "=" * width
        lines = [*(line.center(width).rstrip() for line in wrap(self.title, width)), rule]
        pairs, long_facts = self._fact_lines()
        for row in pairs.body:
            name, value, next_name, next_value = map(str, row)
            left = name + value.rjust(half - len(name))
            right = next_name + next_value.rjust(half - len(next_name))
            lines.append((left + right.rjust(width - half)).rstrip())
        for name, value in long_facts:
            lines += wrap(value, width, name + " ")
        lines += [rule] if self.facts else []
        for subtitle, panel in panels.items():
            lines += [*wrap(subtitle, width), *panel.as_text(width), rule]
        lines += [line for note in self.notes for line in wrap(note, width)]
        return "\n".join(lines)

    def as_html(self) -> str:
        """Give an HTML fragment, which is also what a notebook shows."""
        pairs, long_facts = self._fact_lines()
        blocks = [paragraph_html(self.title, "font-weight:bold"), pairs.as_html("")]
        blocks += [paragraph_html(" ".join(fact)) for fact in long_facts]
        blocks += [self._tabular(panel).as_html(name) for name, panel in self.panels.items()]
        return tabular.page_html(blocks, self.notes)

    def as_latex(self) -> str:
        """Give a LaTeX fragment that needs only booktabs. It is no float, so it may span pages."""
        pairs, long_facts = self._fact_lines()
        title = rf"\textbf{{{escape_latex(self.title)}}}\par\nopagebreak\smallskip"
        lines = [title, pairs.as_latex(panel=True)] if pairs.body else [title]
        lines += [paragraph_latex(" ".join(fact)) for fact in long_facts]
        for subtitle, panel in self.panels.items():
            lines.append(r"\medskip")
            if subtitle:
                lines.append(paragraph_latex(subtitle, r"\small\itshape") + r"\nopagebreak")
            lines += [page.as_latex(panel=True) for page in self._tabular(panel).pages()]
        lines += map(paragraph_latex, self.notes)
        return "\n".join([r"\begin{center}", *lines, r"\end{center}"])

    def as_markdown(self) -> str:
        """Give Markdown, with a pipe table for each panel."""
        facts = ["- " + escape_markdown(f"{name}: {value}") for name, value in self.facts.items()]
        blocks = [f"### {escape_markdown(self.title)}", "\n".join(facts)]
        blocks += [self._tabular(panel).as_markdown(name) for name, panel in self.panels.items()]
        return "\n\n".join([*filter(None, blocks), *map(escape_markdown, self.notes)])

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()

    def _fact_lines(self) -> tuple[Tabular, list[tuple[str, str]]]:
        """Give the short facts in pairs, to be read down each column, and the long ones apart."""
        facts = [(one_line(name) + ":", one_line(value)) for name, value in self.facts.items()]
        short = [fact for fact in facts if len(" ".join(fact)) <= _LONGEST_PAIRED_FACT]
        half = (len(short) + 1) // 2
        halves = zip(short[:half], [*short[half:], ("", "")], strict=False)
        pairs = Tabular([], [left + right for left, right in halves], ["left", "right"] * 2)
        return pairs, [fact for fact in facts if fact not in short]

    def _tabular(self, panel: pd.DataFrame) -> Tabular:
        headings = {
            "estimate": "coef",
            "se": "std err",
            "statistic": self.statistic,
            "pvalue": f"P>|{self.statistic}|",
            "lower": f"[{self.alpha / 2:.10g}",
            "upper": f"{1 - self.alpha / 2:.10g}]",
        }
        header = [", ".join(str(name) for name in panel.index.names if name is not None)]
        columns: list[list[Cell]] = [[_row_label(label) for label in panel.index]]
        align = ["left"]
        for name, column in panel.rename(columns=str).items():
            texts = self._digits(name, _floats(column), panel)
            cells: list[Cell] = [
                numbers.Number(text) if text else _word(value)
                for value, text in zip(column, texts, strict=True)
            ]
            header.append(headings.get(name, name))
            columns.append(cells)
            align.append("left" if any(cells) and not any(texts) else "right")
        return Tabular([header], list(zip(*columns, strict=True)), align)

    def _digits(self, name: str, values: list[float], panel: pd.DataFrame) -> list[str]:
        """Format one column's numbers, with a blank wherever it holds none."""
        if name in self.decimals:
            return [numbers.format_number(value, self.decimals[name]) for value in values]
        if name in ("statistic", "pvalue", "adj. P"):
            return [numbers.format_number(x, None if abs(x) >= 1e6 else 3) for x in values]
        in_units_of_estimate = name in ("estimate", "se") or name.endswith(("lower", "upper"))
        if "estimate" not in panel or not in_units_of_estimate:
            return numbers.format_column(values)
        errors = _floats(panel["se"]) if "se" in panel else [math.nan] * len(panel)
        decimals = numbers.shared_decimals(_floats(panel["estimate"]), errors)
        formatter = numbers.format_error if name == "se" else numbers.format_number
        return list(map(formatter, values, decimals))


class Summarized:
    """A report with this mixin prints as its summary."""

    def summary(self) -> Summary:
        """Give the report's summary."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def _floats(column: pd.Series) -> list[float]:
    types = pd.api.types
    return [float(x) if types.is_float(x) or types.is_integer(x) else math.nan for x in column]


def _word(value: object) -> str:
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    return "" if pd.isna(value) is True else str(value)


def _row_label(label: object) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_row_label, label))
    return f"{label:.8g}" if isinstance(label, float) else str(label)
