"""`outcome ~ functionals | controls | fixed effects`, cut into its parts."""

import ast
import re
from dataclasses import dataclass

from rieszreg.exceptions import FormulaError
from rieszreg.formula.text import (
    as_call,
    excerpt,
    names_in,
    parse_python,
    readable,
    split,
    too_long,
)

_SHAPE = "Write it as 'y ~ ate(d) | x1 + x2'"


@dataclass(frozen=True)
class Call:
    """This is a functional as written, with the text of each argument."""

    name: str
    arguments: tuple[str, ...]
    keywords: dict[str, str]

    def label(self, without: tuple[str, ...] = ()) -> str:
        keywords = [f"{key}={text}" for key, text in self.keywords.items() if key not in without]
        return readable(f"{self.name}({', '.join([*self.arguments, *keywords])})")


@dataclass(frozen=True)
class Formula:
    outcomes: tuple[str, ...]
    calls: tuple[Call, ...]
    controls: str
    absorbed: tuple[tuple[str, ...], ...] = ()  # each fixed effect, as the factors that it crosses


def parse_formula(text: str) -> Formula:
    """Split normalized text into the outcome, the calls and the controls."""
    sides = split(text, "~")
    if len(sides) != 2 or not sides[0]:
        instruments = ", and instruments as in 'y ~ pliv(d, z1, z2) | x1 + x2'" * (len(sides) > 2)
        raise FormulaError(f"{excerpt(text)} needs an outcome and one '~'. {_SHAPE}{instruments}.")
    parts = split(sides[1], "|")
    if len(parts) > 3:
        raise FormulaError(
            f"{excerpt(text)} has more than two '|'. {_SHAPE}, with any fixed effects after a "
            "second '|', and instruments as in pliv(d, z1, z2)."
        )
    if len(parts) == 1 or not parts[1]:
        raise FormulaError(
            f"{excerpt(text)} lacks the '|' and the controls after the functional. {_SHAPE}, "
            "or end it with '| 1' for no controls."
        )
    calls = tuple(map(_parse_call, split(parts[0], "+")))
    absorbed = _parse_fixed_effects(parts[2]) if len(parts) == 3 else ()
    return Formula(_outcomes(sides[0]), calls, parts[1], absorbed)


def _parse_fixed_effects(text: str) -> tuple[tuple[str, ...], ...]:
    if text in ("0", "1"):  # fixest's way to write none
        return ()
    effects = []
    for term in split(text, "+"):
        parts = [re.sub(r"^(?:C|factor)\((\w+)\)$", r"\1", part) for part in split(term, "^", ":")]
        are_columns = all(re.fullmatch(r"[^\W\d][\w.]*(\(.*\))?", part) for part in parts)
        if not are_columns or len(split(term, "*", "/", "-", ",")) > 1:
            raise FormulaError(
                f"Cannot read the fixed effects {excerpt(text)}. List columns, as in "
                "'y ~ plr(d) | x | firm + year', or write state^year for an effect of each pair. "
                "Slopes go among the controls, as in C(state):year."
            )
        effects.append(tuple(dict.fromkeys(parts)))
    return tuple(effects)


def _outcomes(text: str) -> tuple[str, ...]:
    """Several outcomes are joined by +, or listed in c() or cbind() as in R."""
    head, inner = as_call(text)
    listed = inner if head in ("c", "cbind") else text
    outcomes = tuple(split(listed, "+" if listed == text else ",", ","))
    if not all(outcomes):
        raise FormulaError(f"An outcome is missing in {excerpt(text)}. Write y1 + y2 for two.")
    if len(outcomes) > 1 and any(len(split(each, "-")) > 1 and each[0] != "-" for each in outcomes):
        raise FormulaError(
            f"{excerpt(text)} could be one outcome or several. Put each sum or difference in I()."
        )
    return outcomes


def _grouping_variables(text: str) -> list[str]:
    """Read by= as `[a, b]`, `c(a, b)` or `a:b`, and refuse arithmetic that looks like those."""
    head, inner = as_call(text)
    if head in ("", "c", "interaction") or (text[:1] == "[" and text[-1] == "]"):
        pieces = split(text[1:-1] if head is None else inner, ",")
        return [name for piece in pieces if piece for name in _grouping_variables(piece)]
    pieces = split(text, ":")
    if len(pieces) > 1 and len(split(text, "%in%")) == 1:  # x %in% 2:7 holds a range
        return [name for piece in pieces for name in _grouping_variables(piece)]
    # A sum is refused inside a comparison too, since a + b > 1 may mean a and b > 1.
    marks = ("+", "*", "^") if isinstance(parse_python(text), ast.BinOp) else ("+",)
    terms = [piece for piece in split(text, *marks) if names_in(piece)]
    if len(terms) > 1:
        written, listed = readable(text), readable(", ".join(terms))
        raise FormulaError(
            f"by={written} could mean combinations or arithmetic. Write by=[{listed}] for a row "
            f"for each combination, or by=I({written}) to group by its value."
        )
    return [text]


def _with_groups_listed(text: str) -> str:
    """Write the variables of a call's by= as a list, where there are several."""
    head, inner = as_call(text)
    if not head:
        return text
    arguments = split(inner, ",")
    for position, argument in enumerate(arguments):
        keyword = re.match(r"(\w+)\s*=(?!=)\s*", argument)
        if keyword[1] == "by" if keyword else (head, position) == ("gate", 1):
            start = keyword[0] if keyword else ""
            names = list(dict.fromkeys(_grouping_variables(argument.removeprefix(start))))
            arguments[position] = start + (names[0] if len(names) == 1 else f"[{', '.join(names)}]")
    return f"{head}({', '.join(arguments)})"


def _parse_call(text: str) -> Call:
    node = parse_python(_with_groups_listed(text)) if text else None
    if not (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Name)
        and all(keyword.arg for keyword in node.keywords)
        and not any(isinstance(argument, ast.Starred) for argument in node.args)
    ):
        raise FormulaError(
            f"{excerpt(text)} is not a functional. {_SHAPE}: only calls such as ate(d) or "
            "deriv(price), joined by +, stand before the '|'."
        )
    for argument in node.args:
        match argument:
            case ast.Call(ast.Name("C" | "factor"), given, options) if len(given) > 1 or any(
                option.arg != "labels" for option in options
            ):
                raise FormulaError(
                    f"In {excerpt(text)}, contrasts and levels= do not choose the reference. "
                    "Name it with ref=, as in ate(d, ref=1)."
                )
    try:
        arguments = tuple(map(ast.unparse, node.args))
        keywords = {str(keyword.arg): ast.unparse(keyword.value) for keyword in node.keywords}
    except RecursionError:
        raise too_long(text) from None
    if len(keywords) < len(node.keywords):
        raise FormulaError(f"{excerpt(text)} gives an option twice. Remove one.")
    return Call(node.func.id, arguments, keywords)
