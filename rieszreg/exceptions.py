"""Errors that name a cause, the value at fault and a remedy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from itertools import islice
from numbers import Real

from rieszreg.limits import MAX_ARMS


class RieszError(ValueError):
    """The input cannot give an answer. Every error that rieszreg raises on purpose is one."""


class FormulaError(RieszError):
    """The formula cannot be read, or names something that does not exist."""


class DataError(RieszError):
    """A column holds values that the formula cannot use."""


class ClustersError(DataError):
    """Too few clusters carry an estimate to measure its noise."""


class MarkedClustersError(ClustersError):
    """The instruments tell the clusters apart, so those cannot measure the noise."""


class OverlapError(RieszError):
    """The data do not identify the functional."""


class SizeError(RieszError):
    """The problem is past a stated limit of size."""


class RieszWarning(UserWarning):
    """The fit is valid as it stands, but may not be what was meant."""


class FewClusters(str):
    """A reason to leave out a row of a table, which lies in the clusters."""


def refusal(reason: str) -> DataError:
    """Make an error of the reason to leave out a row, where no other row is left."""
    return ClustersError(reason) if isinstance(reason, FewClusters) else DataError(reason)


def suggest(name: str, known: Iterable[object]) -> str:
    """Write a sentence that offers the nearest known name, or lists them."""
    choices = [str(item) for item in known]
    names = {choice.casefold().strip(): choice for choice in choices}
    close = get_close_matches(name.casefold().strip(), names, n=1)
    if close:
        return f"Did you mean {names[close[0]]!r}?"
    if len(choices) > MAX_ARMS:
        return f"The {len(choices):,} choices begin {listing(choices)}"
    return f"The choices are {listing(choices, MAX_ARMS)}."


def listing(values: Iterable[object], most: int = 8) -> str:
    """Quote the first few values."""
    shown = [repr(str(value)) for value in islice(values, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def first_of(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """Join the first few names, and count the rest."""
    more = len(names) - most
    return separator.join(names[:most]) + f" and {more} more" * (more > 0)


def span(low: float, high: float) -> str:
    """Write a range, with four digits of its larger end, or more where the ends are close."""
    size, width = float(max(abs(low), abs(high))), float(high) - float(low)
    digits = 4
    if 0 < size < math.inf:
        whole = math.ceil(math.log10(size)) if size < 1e10 else 0
        apart = math.ceil(math.log10(size / width)) + 2 if width > 0 else 0
        digits = max(digits, whole, apart)
    return f"{low:.{digits}g} to {high:.{digits}g}"


def check_alpha(alpha: float) -> None:
    if not isinstance(alpha, Real) or not 0 < alpha < 1:
        raise RieszError(
            f"alpha must lie between 0 and 1, but is {alpha!r}. Use alpha=0.05 for 95% intervals."
        )
