"""From the name of a row in `params` to a label that a paper's reader can follow."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rieszreg.estimand.registry import Phrase
from rieszreg.exceptions import RieszError
from rieszreg.report.escape import joined, listed

_OPPOSITES = {">": "≤", ">=": "<", "<": "≥", "<=": ">", "==": "≠", "!=": "="}
_SIGNS = {">=": "≥", "<=": "≤", "==": "=", "!=": "≠"}
_COMPARISON = re.compile(r"([^<>=!]+) ([<>]=?|[=!]=) ([^<>=!]+)")
_CONNECTIVE = re.compile(r"\b(?:and|or|not|if)\b")
_CATEGORIES = re.compile(r"(?:C|factor|I)\((.*)\)")
_BINS = re.compile(r"q?cut\((.*)\)")
_DUMMY = re.compile(r"(.+?)(?:\[T\.|(?<=\))\[)(.*)\]|(.+?)::(.*)")
_POWER = re.compile(r"I\((\w+) ?\*\* ?([23])\)")


class RowName(NamedTuple):
    """A row's label is its head, such as "ATE of d", and then its details, such as a group."""

    head: str
    details: tuple[str, ...] = ()
    outcome: str = ""  # where a result has several
    phrase: Phrase | None = None  # set where the head is worded from it

    @property
    def label(self) -> str:
        awaits_level = self.phrase is not None and self.head.endswith(" =")
        text = listed([self.head, joined(self.details, ", ")], " " if awaits_level else ", ")
        return listed([self.outcome, text], ": ")


class Namer:
    """It applies the user's labels, whose keys are rows, calls, functionals or variables."""

    def __init__(self, labels: Any = None) -> None:
        if hasattr(labels, "variable_labels"):
            labels = labels.variable_labels()
        if labels is not None and not isinstance(labels, Mapping):
            raise RieszError(f"labels is {labels!r}. Pass a dict from names to their labels.")
        # Stata gives an empty label to a variable that has none.
        self.labels = {str(old): str(new) for old, new in (labels or {}).items() if str(new)}
        # Quoted text is a level, and a name before a bracket is a function.
        self._variables = re.compile(rf"(?<![\w.'\"])({any_of(self.labels)})(?![\w.('\"])")

    def expression(self, text: str) -> str:
        """Relabel each variable of an expression, such as "log(wage)"."""
        if text in self.labels:
            return self.labels[text]
        text = re.sub(r"\bnp\.(?=\w+\()", "", text)
        power = _POWER.fullmatch(text)
        if power:
            return joined([self.expression(power[1]), "²" if power[2] == "2" else "³"])
        protected = re.fullmatch(r"I\(([^()]*)\)", text)
        if protected:
            return self.expression(protected[1])
        pieces = self._variables.split(text)
        return joined(self.labels[p] if i % 2 else p for i, p in enumerate(pieces))

    def row(self, name: str, phrases: Mapping[str, Phrase | None]) -> RowName:
        """Word a row, given the phrase of each call of its result."""
        if name in self.labels:
            return RowName(self.labels[name])
        for call in sorted(phrases, key=len, reverse=True):
            found = re.fullmatch(rf"(?:(.*): )?{re.escape(call)}(?:\[(.*)\])?(?:: (.*))?", name)
            if not found:
                continue
            outcome, inside, term = found.groups("")
            phrase, (first, *rest) = phrases[call], _split(inside, ", ")
            treatment = phrase.treatment if phrase else ""
            if phrase and treatment[:1] == "[" and first in _split(treatment[1:-1], ", "):
                phrase = phrase._replace(arguments={**phrase.arguments, "d": first})
                inside = ", ".join(rest)  # the row is that of one treatment in a list
            details = [self.details(inside)] if inside else []
            details += [self._term(term)] if term else []
            head, phrase = self._head(call, phrase)
            return RowName(head, tuple(details), self.expression(outcome), phrase)
        grouped = re.fullmatch(r"([^\[]+)\[(?!T\.)(.*=.*)\]", name)
        if grouped and phrases:
            return RowName(self.expression(grouped[1]), (self.details(grouped[2]),))
        return RowName(self._term(name))

    def rows(self, names: list[str], phrases: Mapping[str, Phrase | None]) -> list[RowName]:
        """Word one result's rows. Those that the wording would confuse keep their calls."""
        rows = [self.row(name, phrases) for name in names]
        for fallback in (dict.fromkeys(phrases), None):
            labels = [row.label for row in rows]
            for i, name in enumerate(names):
                if labels.count(labels[i]) > 1 and name not in self.labels:
                    rows[i] = RowName(name) if fallback is None else self.row(name, fallback)
        return rows

    def details(self, text: str) -> str:
        """Word what stands in the brackets of a row's name."""
        return joined(map(self._detail, _split(text, ", ")), ", ")

    def _head(self, call: str, phrase: Phrase | None) -> tuple[str, Phrase | None]:
        functional = call.partition("(")[0]
        if call in self.labels:
            return self.labels[call], None
        if phrase is None and functional in self.labels:
            arguments = self.expression(call.removeprefix(functional))
            return joined([self.labels[functional], " ", arguments]), None
        if phrase is None:
            return self.expression(call), None
        pieces = re.split(r"{(\w+)}", phrase.template)
        pieces[1::2] = [self.expression(phrase.arguments[key]) for key in pieces[1::2]]
        if functional in self.labels:
            preposition = re.search(r" (of|in|at|by) $", pieces[0])
            pieces[0] = joined([self.labels[functional], preposition[0] if preposition else ""])
            phrase = phrase._replace(estimand=phrase.estimand and self.labels[functional])
        return joined(pieces), phrase

    def _detail(self, text: str) -> str:
        """Word a contrast, a group or a point, such as "qcut(age, 4)=25 to 33"."""
        variable, *rest = _split(text, "=")
        if not rest or text in self.labels:
            return self.labels.get(text, text) if rest else text
        return self._level(variable, "=".join(rest))

    def _level(self, variable: str, level: str) -> str:
        if variable in self.labels:
            return joined([self.labels[variable], " = ", level])
        bins, wrapped = _BINS.fullmatch(variable), _CATEGORIES.fullmatch(variable)
        if bins:
            return joined([self.expression(_split(bins[1], ", ")[0]), " ", level])
        if wrapped:
            return self._level(_split(wrapped[1], ", ")[0], level)
        bare = variable[1:-1] if variable.startswith("(") and variable.endswith(")") else variable
        compared = None if _CONNECTIVE.search(bare) else _COMPARISON.fullmatch(bare)
        if compared and level in ("True", "False") and len(_split(bare, f" {compared[2]} ")) == 2:
            left, sign, right = compared.groups()
            sign = _SIGNS.get(sign, sign) if level == "True" else _OPPOSITES[sign]
            return joined([self.expression(left), sign, self.expression(right)], " ")
        return joined([self.expression(variable), " = ", level])

    def _term(self, name: str) -> str:
        """Word a regressor, such as "C(year)[T.1981]:educ"."""
        factors = []
        for factor in [name] if ": " in name or "::" in name else _split(name, ":"):
            dummy = _DUMMY.fullmatch(factor)
            if dummy and factor not in self.labels:
                factors.append(self._level(dummy[1] or dummy[3], dummy[2] or dummy[4] or ""))
            else:
                variable, bracket, level = factor.partition("[")
                own = self.labels.get(factor)
                factors.append(own or joined([self.expression(variable), bracket, level]))
            if factor != name and factor.startswith("I(") and " " in factors[-1]:
                factors[-1] = joined(["(", factors[-1], ")"])
        return joined(factors, " × ")


def any_of(names: Iterable[str]) -> str:
    """Give a pattern that matches the longest of these names."""
    return "|".join(map(re.escape, sorted(filter(None, names), key=len, reverse=True))) or "(?!)"


def _split(text: str, separator: str) -> list[str]:
    """Cut at a separator outside brackets. Unlike a formula, a name may leave them unmatched."""
    parts: list[str] = []
    for piece in text.split(separator):
        if parts and sum(map(parts[-1].count, "([")) > sum(map(parts[-1].count, ")]")):
            parts[-1] += separator + piece
        else:
            parts.append(piece)
    return parts
