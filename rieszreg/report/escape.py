"""Keep users' text as text in HTML, Markdown and spreadsheets."""

from __future__ import annotations

import html
import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")

# Every Markdown dialect takes a backslash before these, and only an entity for the others.
_BACKSLASHED = re.compile(r"[\\`*_{}\[\]#|]|-(?=-)|(?<=-)-|^[-+](?= )")
_ENTITY = re.compile(r"&(?! )|<(?! )|^>|[$^]|(?<! )~|~(?! )")
_LIST_NUMBER = re.compile(r"^(\d+)([.)] )")


def one_line(text: object) -> str:
    """Text without line breaks or control characters, which would break a row."""
    return _CONTROL.sub(" ", str(text))


def escape_html(text: str) -> str:
    return html.escape(one_line(text))


def escape_markdown(text: str) -> str:
    text = _BACKSLASHED.sub(r"\\\g<0>", one_line(text).strip())
    text = _LIST_NUMBER.sub(r"\1\\\2", text)
    return _ENTITY.sub(lambda match: f"&#{ord(match[0])};", text)


def escape_csv(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    text = one_line(text)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
