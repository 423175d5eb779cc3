"""Keep users' text as text in LaTeX, HTML, Markdown and spreadsheets."""

import html
import re
import unicodedata
from collections.abc import Iterable
from typing import Self

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")

# Every Markdown dialect takes a backslash before these, and only an entity for the others.
_BACKSLASHED = re.compile(r"[\\`*_{}\[\]#|]|-(?=-)|(?<=-)-|^[-+](?= )")
_ENTITY = re.compile(r"&(?! )|<(?! )|^>|[$^]|(?<! )~|~(?! )")
_LIST_NUMBER = re.compile(r"^(\d+)([.)] )")

_TEXT = {
    **{char: "\\" + char for char in "_%&#${}"},
    # Braces keep these from being read as an argument of the previous row's \\.
    **{char: "{" + char + "}" for char in "[]*"},
    **{char: char + "{}" for char in "-,–—"},
    **{char: char for char in "ßæÆœŒøØłŁı¡¿§¶†‡•°£€¥¢©®™‰½¼¾ªº‘’“”…\xa0"},
    **{char: rf"{{\fontencoding{{T1}}\selectfont {char}}}" for char in "ąĄęĘįĮųŲðÐþÞđĐŋŊ«»‹›„‚"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # the default roman font has no straight double quote
}
_MATH = {
    "~": r"\sim", "−": "-", "±": r"\pm", "×": r"\times", "÷": r"\div", "·": r"\cdot",
    "≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx", "∞": r"\infty", "√": r"\surd",
    "′": "{}'", "″": "{}''", "→": r"\to", "↦": r"\mapsto", "∈": r"\in", "∂": r"\partial",
    "∑": r"\Sigma", "∫": r"\int", "ℓ": r"\ell", "‖": r"\|", "µ": r"\mu", "ς": r"\varsigma",
    "λ": r"\lambda", "Λ": r"\Lambda", "ο": "o", "ϵ": r"\epsilon", "ϕ": r"\phi",
    **{a: "\\" + unicodedata.name(a).split()[-1].lower() for a in "αβγδεζηθικμνξπρστυφχψω"},
    **{a: "\\" + unicodedata.name(a).split()[-1].title() for a in "ΓΔΘΞΠΣΥΦΨΩ"},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)),
    **{a: f"{{}}^{b}" for a, b in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ", "0123456789+-n", strict=True)},
    **{a: f"{{}}_{b}" for a, b in zip("₀₁₂₃₄₅₆₇₈₉₊ᵢⱼ", "0123456789+ij", strict=True)},
}  # fmt: skip
_MATH_ACCENTS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0301": "acute"}
_MARKS_ABOVE = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c"
_ACCENTS = dict(zip(_MARKS_ABOVE + "\u0323\u0327\u0331", "`'^~=u.\"rHvdcb", strict=True))
_ACCENTS["\u0326"] = "textcommabelow"

# A character with the accents that follow it, or the first of a pair that TeX would join.
_SPECIAL = re.compile(r".[\u0300-\u036f]+|-(?=-)|,(?=,)|[^A-Za-z0-9 .,:;!?()+=/@-]")
_MINUS = re.compile(r"(?<![^ (\[=])-(?=\d)")  # as in "time -3", but not in "18-24"
_LONG_WORD = 16
_PIECE = re.compile(rf"\w{{0,{_LONG_WORD}}}\W*")


class Latex(str):
    r"""Mark a label, title, caption or note as LaTeX, which `as_latex()` passes on unchanged.

    Args:
        source: The LaTeX, such as `r"$\beta$"` or `r"As in \citet{card1995}."`.
        text: What every other format shows. The default is the source.
    """

    source: str

    def __new__(cls, source: str, text: str | None = None) -> Self:
        marked = super().__new__(cls, source if text is None else text)
        marked.source = source
        return marked

    def __str__(self) -> Self:
        return self


def joined(parts: Iterable[str], separator: str = "") -> str:
    """Join pieces of text, of which any that are LaTeX stay so."""
    pieces = list(parts)
    text = separator.join(pieces)
    if not any(isinstance(piece, Latex) for piece in pieces):
        return text
    return Latex(escape_latex(separator).join(map(escape_latex, pieces)), text)


def listed(parts: Iterable[str], separator: str) -> str:
    """Join the pieces that are not empty."""
    return joined(filter(None, parts), separator)


def one_line(text: object) -> str:
    """Replace line breaks and control characters, which would break a row, with spaces."""
    return _CONTROL.sub(" ", str(text))


def escape_html(text: object) -> str:
    """Escape whatever a browser would read as markup."""
    return html.escape(one_line(text))


def escape_markdown(text: object) -> str:
    """Escape whatever a dialect of Markdown would read as markup."""
    escaped = _BACKSLASHED.sub(r"\\\g<0>", one_line(text).strip())
    escaped = _LIST_NUMBER.sub(r"\1\\\2", escaped)
    return _ENTITY.sub(lambda match: f"&#{ord(match[0])};", escaped)


def escape_csv(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run, or read as a negative number."""
    text = one_line(text)
    return "'" + text if re.match(r"\s*([=+@-]|\([\d.,]+\)\s*$)", text) else text


def escape_latex(text: str) -> str:
    """Escape text for pdflatex with no packages. A line may end inside a long word or formula."""
    if isinstance(text, Latex):
        return one_line(text.source)
    words = []
    for word in _MINUS.sub("−", unicodedata.normalize("NFC", one_line(text))).split(" "):
        pieces = _PIECE.findall(word) if len(word) > _LONG_WORD else [word]
        escaped = [_SPECIAL.sub(_latex_character, piece) for piece in pieces if piece]
        words.append(r"\allowbreak{}".join(escaped))
    return " ".join(words)


def _latex_character(match: re.Match[str]) -> str:
    char = match[0]
    if char in _TEXT:
        return _TEXT[char]
    if char in _MATH:
        return f"${{{_MATH[char]}}}$"
    decomposed = unicodedata.normalize("NFD", char)
    base, mark = decomposed[0], decomposed[1:]
    if base in _MATH and mark in _MATH_ACCENTS:
        return f"$\\{_MATH_ACCENTS[mark]}{{{_MATH[base]}}}$"
    if base.isascii() and base.isalpha() and mark in _ACCENTS:
        letter = "\\" + base if base in "ij" and mark in _MARKS_ABOVE else base  # with no dot
        return f"\\{_ACCENTS[mark]}{{{letter}}}"
    # XeTeX and LuaTeX get the character. pdflatex would stop at it, and gets its code point.
    codes = " ".join(f"U+{ord(part):04X}" for part in char)
    itself = "".join(_TEXT.get(part, part) for part in char)
    return rf"{{\ifdefined\Umathchar{{}}{itself}\else[{codes}]\fi}}"
