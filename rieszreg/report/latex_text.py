"""Text as typed, for pdflatex with no packages and the default font encoding."""

from __future__ import annotations

import re
import unicodedata

from rieszreg.report.escape import one_line


def _letter_name(char: str) -> str:
    return unicodedata.name(char).split()[-1]


_TEXT = {
    **{char: "\\" + char for char in "_%&#${}"},
    # Braces keep these from being read as an argument of the previous row's \\.
    **{char: "{" + char + "}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",  # the default roman font has no straight double quote
    "\xa0": "~",
    "–": r"\textendash{}",
    "—": r"\textemdash{}",
    "…": r"\dots{}",
}
_MATH = {
    "~": r"\sim", "−": "-", "±": r"\pm", "×": r"\times", "÷": r"\div", "·": r"\cdot",
    "≤": r"\leq", "≥": r"\geq", "≠": r"\neq", "≈": r"\approx", "∞": r"\infty", "√": r"\surd",
    "′": "{}'", "″": "{}''", "→": r"\to", "↦": r"\mapsto", "∈": r"\in", "∂": r"\partial",
    "∑": r"\Sigma", "∫": r"\int", "ℓ": r"\ell", "‖": r"\|", "µ": r"\mu", "ς": r"\varsigma",
    "λ": r"\lambda", "Λ": r"\Lambda", "ο": "o", "ϵ": r"\epsilon", "ϕ": r"\phi",
    **{char: "\\" + _letter_name(char).lower() for char in "αβγδεζηθικμνξπρστυφχψω"},
    **{char: "\\" + _letter_name(char).title() for char in "ΓΔΘΞΠΣΥΦΨΩ"},
    **dict(zip("ΑΒΕΖΗΙΚΜΝΟΡΤΧ", "ABEZHIKMNOPTX", strict=True)),
    **{a: f"{{}}^{b}" for a, b in zip("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ", "0123456789+-n", strict=True)},
    **{a: f"{{}}_{b}" for a, b in zip("₀₁₂₃₄₅₆₇₈₉₊ᵢⱼ", "0123456789+ij", strict=True)},
}  # fmt: skip
_MATH_ACCENTS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0301": "acute"}
_ACCENTS_ABOVE = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c",
        "`'^~=u.\"rHv",
        strict=True,
    )
)
_ACCENTS_BELOW = {"\u0323": "d", "\u0326": "textcommabelow", "\u0327": "c", "\u0331": "b"}
_NATIVE = set("ßæÆœŒøØłŁı¡¿§¶†‡•°£€¥¢©®™‰½¼¾ªº‘’“”")
_ONLY_IN_T1 = set("ąĄęĘįĮųŲðÐþÞđĐŋŊ«»‹›„‚")

# A character with the accents that follow it, or the first of a pair that TeX would join.
_SPECIAL = re.compile(r".[\u0300-\u036f]+|-(?=-)|,(?=,)|[^A-Za-z0-9 .,:;!?()+=/@-]")
_LONG_WORD = 16
_PIECE = re.compile(r"\w{0,16}\W*")


def escape_latex(text: str, *, breakable: bool = False) -> str:
    """Escape text. With `breakable`, a line may also end inside a long word, such as a formula."""
    text = unicodedata.normalize("NFC", one_line(text))
    if not breakable:
        return _SPECIAL.sub(_translate, text)
    return " ".join(
        r"\allowbreak{}".join(escape_latex(piece) for piece in _PIECE.findall(word) if piece)
        if len(word) > _LONG_WORD
        else escape_latex(word)
        for word in text.split(" ")
    )


def _translate(match: re.Match[str]) -> str:
    char = match[0]
    if char in ("-", ","):
        return char + "{}"
    if char in _TEXT:
        return _TEXT[char]
    if char in _MATH:
        return f"${{{_MATH[char]}}}$"
    if char in _NATIVE:
        return char
    if char in _ONLY_IN_T1:
        return rf"{{\fontencoding{{T1}}\selectfont {char}}}"
    return _accented(char) or _outside_the_fonts(char)


def _accented(char: str) -> str | None:
    base, *marks = list(unicodedata.normalize("NFD", char))
    if base in _MATH and len(marks) == 1 and marks[0] in _MATH_ACCENTS:
        return f"$\\{_MATH_ACCENTS[marks[0]]}{{{_MATH[base]}}}$"
    above = [_ACCENTS_ABOVE[mark] for mark in marks if mark in _ACCENTS_ABOVE]
    below = [_ACCENTS_BELOW[mark] for mark in marks if mark in _ACCENTS_BELOW]
    if not (base.isascii() and base.isalpha()) or len(above + below) != len(marks):
        return None
    letter = "\\" + base if above and base in "ij" else base
    for accent in above[:1] + below:
        letter = f"\\{accent}{{{letter}}}"
    # TeX sets a second accent beside the first, unless it is raised by hand.
    for accent in above[1:]:
        letter = rf"\leavevmode\rlap{{\raisebox{{0.45ex}}{{\{accent}{{}}}}}}{letter}"
    return letter


def _outside_the_fonts(char: str) -> str:
    """Itself for XeTeX and LuaTeX; its code point for pdflatex, which would otherwise stop."""
    codes = " ".join(f"U+{ord(part):04X}" for part in char)
    itself = "".join(_TEXT.get(part, part) for part in char)
    return rf"{{\ifdefined\Umathchar{{}}{itself}\else[{codes}]\fi}}"
