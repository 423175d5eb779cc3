"""The algebra of control terms: `+ - * / : **`, `.`, `flex(...)` and `keep(...)`.

formulaic reads x^2 and x1-x10 as just the first variable, misses variables inside transforms, lets
`.` take in the treatment and the weights, and miscodes a bool or categorical column once it is set
to one value. A call to it also costs as much as a small fit. So terms are expanded here, and only
poly, cr and cc come from it.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

from rieszreg.exceptions import FormulaError, SizeError
from rieszreg.formula.text import as_call, excerpt, operands, readable, split

BEND = "~"  # before a factor's text, it stands for the factor's non-linear spline columns

# Each term is a sorted tuple of factors, mapped to whether it is kept unpenalized.
Terms = dict[tuple[str, ...], bool]


@dataclass(frozen=True)
class Controls:
    terms: Terms
    intercept: bool
    named: frozenset[str]  # the factors written out, even to be removed, as against taken in by `.`
    has_dot: bool = False


def parse_controls(text: str, dot: Sequence[str], limit: int) -> Controls:
    """Expand the right-hand side. `dot` lists the identifiers that `.` stands for."""
    algebra = _Algebra(dot, limit)
    terms = algebra.sum(f"1 + {text}")
    intercept = terms.pop((), None) is not None
    return Controls(terms, intercept, frozenset(algebra.named), algebra.has_dot)


def unbent(factor: str) -> str:
    """Give the text of the expression behind a factor."""
    return factor.removeprefix(BEND)


def factors_of(terms: Iterable[tuple[str, ...]]) -> list[str]:
    """List the text of each expression in some terms, once."""
    return list({unbent(factor): None for term in terms for factor in term})


def too_many_columns(count: int, limit: int, cause: str) -> SizeError:
    return SizeError(
        f"The dictionary would have at least {count:,} columns, past the limit of {limit:,}: "
        f"{cause}. Use fewer terms or coarser levels, or raise max_columns= "
        "(a fit needs up to 100 bytes times the square of the number of columns)."
    )


def _merge(terms: Terms, more: Terms) -> None:
    for term, kept in more.items():
        terms[term] = terms.get(term, False) or kept


def _joined(terms: Terms) -> Terms:
    """The one term that holds every factor of these."""
    return {tuple(sorted({factor for term in terms for factor in term})): False}


class _Algebra:
    def __init__(self, dot: Sequence[str], limit: int) -> None:
        self.dot, self.limit = dot, limit
        self.named: set[str] = set()
        self.has_dot = False

    def check_size(self, count: int, text: str) -> None:
        if count > self.limit + 1:
            raise too_many_columns(count, self.limit, f"{excerpt(text)} has that many terms")

    def sum(self, text: str) -> Terms:
        terms: Terms = {}
        previous = ""
        pieces = operands(text, "+", "-")
        for i, (sign, piece) in enumerate(pieces, 1):
            if not piece and sign != "-" and i < len(pieces):
                continue  # the next term has a sign of its own, as in "x + -1"
            if piece == "0":
                piece = "1"  # adding 0 removes the intercept, and removing 0 adds it
                sign = "+" if sign == "-" else "-"
            more = self.product(piece, text)
            always_removable = piece == "1" or (self.has_dot and piece.isidentifier())
            if sign != "-":
                _merge(terms, more)
            elif always_removable or terms.keys() & more.keys():
                for term in more:
                    terms.pop(term, None)
            else:
                raise FormulaError(
                    f"{excerpt(f'{previous}-{piece}')} removes {readable(piece)}, which is not "
                    "among the terms before it. A minus sign is not a range of columns: list them "
                    "with +, or use `.`. For a difference, write I(a - b)."
                )
            self.check_size(len(terms), text)
            previous = piece
        return terms

    def product(self, text: str, context: str) -> Terms:
        if text.isidentifier():
            return self.atom(text)
        terms: Terms = {}
        for operator, piece in operands(text, "*", "/"):
            if not piece:
                raise FormulaError(f"A term is missing in {excerpt(context)}. Check its operators.")
            more = self.nesting(piece)
            if operator == "/":
                more = self.cross(_joined(terms), more, text)
            elif operator == "*":
                _merge(more, self.cross(terms, more, text))
            _merge(terms, more)
        return terms

    def nesting(self, text: str) -> Terms:
        inner, *outer = split(text, "%in%")
        terms = self.interaction(inner)
        for piece in outer:
            if re.match(r"c\s*\(|\[|\d", piece):
                raise FormulaError(
                    f"Between terms, %in% nests one in another. Write I({readable(text)}) for a "
                    "condition."
                )
            terms = self.cross(terms, _joined(self.interaction(piece)), text)
        return terms

    def interaction(self, text: str) -> Terms:
        terms: Terms = {(): False}
        for piece in split(text, ":"):
            terms = self.cross(terms, self.power(piece), text)
        return terms

    def cross(self, left: Terms, right: Terms, text: str) -> Terms:
        terms: Terms = {}
        for a, keep_a in left.items():
            for b, keep_b in right.items():
                _merge(terms, {tuple(sorted({*a, *b})): keep_a or keep_b})
            self.check_size(len(terms), text)
        return terms

    def power(self, text: str) -> Terms:
        base, *exponents = split(text, "**", "^")
        terms = self.atom(base)
        if not exponents:
            return terms
        exponent = exponents[0]
        if len(terms) < 2 or len(exponents) > 1 or not re.fullmatch(r"[1-9]\d{0,5}", exponent):
            raise FormulaError(
                f"In a formula, {excerpt(text)} is not a power: outside I(), ** and ^ cross the "
                f"terms of a sum, as in (a + b)**2. Write I({readable(text)}) for a power."
            )
        crossed = terms
        for _ in range(min(int(exponent), len(terms)) - 1):
            crossed = self.cross(crossed, terms, text)
        return crossed

    def atom(self, text: str) -> Terms:
        if not text.isidentifier():
            if text == "1":
                return {(): False}
            if text == ".":
                self.has_dot = True
                return {(name,): False for name in self.dot}
            if not text or re.fullmatch(r"[\d.]+", text):
                raise FormulaError(
                    f"{excerpt(text)} is not a term. Put arithmetic inside I(), as in I(x / 100)."
                )
            head, inner = as_call(text)
            if head == "":
                return self.sum(inner)
            if head == "keep":
                return dict.fromkeys(self.arguments(inner), True)
            if head == "flex":
                return self.flex(self.arguments(inner), text)
            if text.startswith("{") and text.endswith("}"):
                text = f"I({text[1:-1]})"
        self.named.add(text)
        return {(text,): False}

    def arguments(self, text: str) -> Terms:
        pieces = split(text, ",")
        if any(re.match(r"\w+\s*=(?!=)", piece) for piece in pieces):
            raise FormulaError(f"flex() and keep() take only terms, but got {excerpt(text)}.")
        return self.sum(" + ".join(pieces))

    def flex(self, arguments: Terms, text: str) -> Terms:
        if any(len(term) != 1 for term in arguments):
            raise FormulaError(f"{excerpt(text)} takes single variables, as in flex(age, inc).")
        factors = sorted(factor for (factor,) in arguments)
        self.check_size(len(factors) * (len(factors) + 3) // 2, text)
        bends = [(BEND + unbent(factor),) for factor in factors]
        return arguments | dict.fromkeys([*bends, *combinations(factors, 2)], False)
