"""Reading formula text: awkward column names, brackets, and R's operators as Python."""

import ast
import keyword
import re
import unicodedata
from collections.abc import Container

from rieszreg.exceptions import FormulaError, SizeError

MAX_NESTING = 40
MAX_LENGTH = 2_000_000

STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NAME = r"(?<![\w.])[^\W\d][\w.\u0300-\u036f]*"
_TOKEN = re.compile(
    rf"(?<![\w.])Q\(\s*(?P<q>{STRING})\s*\)|`(?P<tick>[^`]*)`|{STRING}|(?P<name>{_NAME})"
    r"|(?P<space>(?! [^\s\\])(?:\s|\\\n)+)|(?P<comment>\#[^\n]*)"  # a lone blank needs no visit
)
_QUOTED = re.compile(r"_q_((?:[0-9a-f]{2})*)_")
_MARK = re.compile(rf"{STRING}|(?<![\w.])[\d.]+[eE][+-]\d+|\*\*|%in%|[][(){{}}~|+*/:^,-]")
_STATA_PREFIX = re.compile(r"c|i|ib\d+")
_KEYWORD_SIGN = re.compile(r"\s*=(?!=)")
_CLOSING = {"(": ")", "[": "]", "{": "}"}
# Python's own would read `x^2 + 1` as `x^(2 + 1)`, and `x > 0 & b` as `x > (0 & b)`.
_PERCENT = {"%in%": "_in_", "%%": "_modulo_", "%/%": "_quotient_"}
_REPLACEMENTS = {"^": "**", "&": " and ", "|": " or ", "!": " not "}
_REPLACEMENTS |= {sign: f" @ {name} @ " for sign, name in _PERCENT.items()}
_OPERATOR = re.compile(
    rf"{STRING}|[&|^]|!(?!=)|%in%\s*(?P<first>-?\d+)\s*:\s*(?P<last>-?\d+)|%(?:in|/)?%"
)


def identifier(name: str) -> str:
    """Give a Python identifier that stands for any column name."""
    plain = name.isidentifier() and unicodedata.normalize("NFKC", name) == name
    if plain and not keyword.iskeyword(name) and not _QUOTED.search(name):
        return name
    return f"_q_{name.encode(errors='replace').hex()}_"


def readable(text: str) -> str:
    """Write the column names in some text as the user knows them."""
    if "_q_" not in text:
        return text
    return _QUOTED.sub(lambda match: bytes.fromhex(match[1]).decode(errors="replace"), text)


def normalize(formula: str, columns: Container[str]) -> str:
    """Rewrite a formula as one line in which every column is a Python identifier."""
    if not isinstance(formula, str):
        raise FormulaError(
            f"The formula must be text such as 'y ~ ate(d) | x1 + x2', not "
            f"{type(formula).__name__}. It comes first, and the data second."
        )
    if len(formula) > MAX_LENGTH:
        raise SizeError(f"The formula is longer than {MAX_LENGTH:,} characters. Use `.` instead.")

    def rewrite(match: re.Match[str]) -> str:
        if match["space"]:
            return " "
        if match["comment"]:
            if not several_lines or formula[match.start() - 1 : match.start()].strip():
                raise FormulaError(
                    f"The formula has a # at {excerpt(match[0])}. For Stata's a#b write a:b, and "
                    "for a##b write a*b. A comment needs a formula of several lines, and a space."
                )
            return ""
        if match["q"]:
            return identifier(_unquoted(match["q"]))
        if match["tick"] is not None:
            return identifier(match["tick"])
        if not match["name"]:
            return match[0]
        parts = match["name"].split(".")
        for end in range(min(len(parts), MAX_NESTING), 0, -1):
            name = ".".join(parts[:end])
            if name in columns:
                return ".".join([identifier(name), *parts[end:]])
        name = ".".join(parts[1:])
        if _STATA_PREFIX.fullmatch(parts[0]) and name in columns:
            raise FormulaError(
                f"{match[0]} is Stata's notation. Write C({name}) for dummies, or {name} alone for "
                "a continuous variable."
            )
        if match[0] == "as.factor":
            return "factor"
        if parts[0] in ("as", "is") or _KEYWORD_SIGN.match(formula, match.end()):
            return "_".join(parts)  # R's names, such as is.na and include.lowest=
        return match[0]

    several_lines = "\n" in formula.strip()
    return _TOKEN.sub(rewrite, formula).strip()


def on_one_line(formula: str) -> str:
    """Give the formula as written, without its comments and line breaks."""
    kept = _TOKEN.sub(
        lambda match: " " if match["comment"] or match["space"] else match[0], formula
    )
    return " ".join(kept.split())


def _unquoted(literal: str) -> str:
    try:
        return ast.literal_eval(literal)
    except (SyntaxError, ValueError):
        raise FormulaError(f"Cannot read Q({literal}). Put the name in backticks.") from None


def names_in(text: str) -> dict[str, bool]:
    """Map every name that the text could look up to whether it is only ever called."""
    names: dict[str, bool] = {}
    for match in _TOKEN.finditer(text):
        after = text[match.end() : match.end() + 3].lstrip()
        if match["name"] and not _KEYWORD_SIGN.match(after):
            name, *attributes = match["name"].split(".")
            names[name] = names.get(name, True) and after[:1] == "(" and not attributes
    return names


def is_called(name: str, text: str) -> bool:
    return bool(re.search(rf"(?<![\w.]){re.escape(name)}\s*\(", text))


def split(text: str, *operators: str) -> list[str]:
    """Cut at the operators outside brackets."""
    return [piece for _, piece in operands(text, *operators)]


def operands(text: str, *operators: str) -> list[tuple[str, str]]:
    """Give each piece of `split` with the operator before it."""
    pieces, before, start = [], "", 0
    awaited: list[str] = []
    for match in _MARK.finditer(text):
        mark = match[0]
        if mark in _CLOSING:
            awaited.append(_CLOSING[mark])
            if len(awaited) > MAX_NESTING:
                raise SizeError(
                    f"The formula nests brackets more than {MAX_NESTING} deep. "
                    "Compute that part as a column first."
                )
        elif mark in _CLOSING.values():
            if not awaited or awaited.pop() != mark:
                raise FormulaError(f"{excerpt(text)} has a stray {mark!r}. Match the brackets.")
        elif not awaited and mark in operators:
            pieces.append((before, text[start : match.start()].strip()))
            before, start = mark, match.end()
    if awaited:
        raise FormulaError(f"{excerpt(text)} lacks a closing {awaited[-1]!r}. Add it.")
    return [*pieces, (before, text[start:].strip())]


def as_call(text: str) -> tuple[str | None, str]:
    """Split `head(inside)` in two. The head is None unless the call is the whole text."""
    match = re.fullmatch(r"(\w*)\s*\((.*)\)", text)
    if match is None:
        return None, text
    try:
        operands(match[2])
    except FormulaError:
        return None, text  # as in "(a)(b)"
    return match[1], match[2]


def _replace(match: re.Match[str]) -> str:
    if match["first"]:
        first, last = sorted([int(match["first"]), int(match["last"])])
        return f"{_REPLACEMENTS['%in%']}range({first}, {last + 1})"
    return _REPLACEMENTS.get(match[0], match[0])


def _apply(name: str, left: ast.expr, right: ast.expr) -> ast.expr:
    if name == "_in_":
        return ast.Compare(left, [ast.In()], [right])
    return ast.BinOp(left, ast.Mod() if name == "_modulo_" else ast.FloorDiv(), right)


class _PercentOperators(ast.NodeTransformer):
    """Resolve each `left @ _name_ @ right`, which binds more tightly than * and /."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        match node.left:
            case ast.BinOp(left, ast.MatMult(), ast.Name(name)) if name in _PERCENT.values():
                if (
                    isinstance(left, ast.BinOp)
                    and isinstance(left.op, ast.Mult | ast.Div)
                    and left.col_offset == node.col_offset  # so it is not in brackets
                ):
                    left.right = _apply(name, left.right, node.right)
                    return left
                return _apply(name, left, node.right)
        return node


def parse_python(text: str) -> ast.expr:
    """Parse an expression, in which R's operators bind in R's order."""
    try:
        tree = ast.parse(_OPERATOR.sub(_replace, text).strip(), mode="eval").body
        return _PercentOperators().visit(tree) if "%" in text else tree
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise FormulaError(
            f"Cannot read {excerpt(text)}. Join terms with +, write a product within a call as "
            'a * b, and put a name that holds spaces or symbols in backticks or Q("...").'
        ) from None


def too_long(text: str) -> FormulaError:
    return FormulaError(f"{excerpt(text)} is too long or too unusual. Make it a column first.")


def excerpt(text: str) -> str:
    text = readable(text)
    return repr(text if len(text) <= 80 else text[:77] + "...")
