"""Readable names for what the search finds, in the units of the data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rieszreg.limits import MOST_NOTES
from rieszreg.search.surfaces import Surface
from rieszreg.search.terms import Control, Form, Product, Reader, ShapedPiece

_POWERS = ["", *"²³⁴⁵⁶⁷⁸"]


@dataclass(frozen=True)
class Name:
    """A control's name. A dummy also says what its lower and higher values mean."""

    text: str
    sides: tuple[str, str] | None = None
    dated: bool = False  # its values are days since 1970


def product_label(product: Product, names: Sequence[Name], reader: Reader) -> str:
    """Such as `x1 × x4`, or `(income > 31,200) × (age ≤ 40)`. Centring goes unsaid."""
    counts: Counter[str] = Counter()
    for piece in product.pieces:
        counts[_piece_label(piece, names, reader)] += 2 if piece.shape == Form.SQUARE else 1
    return " × ".join(text + _POWERS[count - 1] for text, count in counts.items())


def surface_label(surface: Surface, names: Sequence[Name]) -> str:
    listed = dict.fromkeys(names[position].text for position in surface.positions)
    return f"surface({', '.join(listed)})"


def _piece_label(piece: ShapedPiece, names: Sequence[Name], reader: Reader) -> str:
    variable, rising, between = piece.variable, piece.rate > 0, _roundest
    if isinstance(variable, Control):
        name, scale = names[variable.position], variable.scale
        text, values = name.text, reader(variable.position)
        knot, spread = scale.centre + scale.spread * piece.knot, scale.spread
        between = _date if name.dated else _roundest
        if variable.binary:
            sides = name.sides or tuple(f"{text} = {x:,g}" for x in (values.min(), values.max()))
            if piece.shape == Form.STEP:
                return f"({sides[int(rising)]})"
            return f"({sides[1]})" if name.sides else text
    else:
        ranked = list(dict.fromkeys(names[control.position].text for control in variable.controls))
        listed = ranked[:MOST_NOTES]
        listed += ["…"] * (len(ranked) > MOST_NOTES)
        text = f"{'distance' if variable.is_bowed else 'index'}({', '.join(listed)})"
        values, knot, spread = variable.read(reader), piece.knot, 1.0
    if piece.shape in (Form.LINE, Form.SQUARE):
        return text
    if piece.shape == Form.GROWTH:
        rate = _roundest(0.98 * abs(piece.rate) / spread, 1.02 * abs(piece.rate) / spread)
        return f"exp({'' if rising else '−'}{rate} {text})"
    if piece.is_cut:
        # Rounding may move a cut past a few rows, which the search could not place anyway.
        ordered, few = np.sort(values), len(values) // 200
        rank = int(ordered.searchsorted(knot, "right"))
        below, above = ordered[max(rank - 1 - few, 0)], ordered[min(rank + few, len(values) - 1)]
        cut = between(below, above - 1e-6 * (above - below))
        return f"({text} {'>' if rising else '≤'} {cut})"
    place = between(knot - 0.03 * spread, knot + 0.03 * spread)
    if piece.shape == Form.HINGE:
        return f"{'max' if rising else 'min'}({text}, {place})"
    width = _roundest(0.9 * spread / piece.rate, 1.1 * spread / piece.rate)
    return f"({text} near {place} ± {width})"


def _date(low: float, high: float) -> str:
    return str(np.datetime64(round((low + high) / 2), "D"))


def _roundest(low: float, high: float) -> str:
    """The number between these that has the fewest digits."""
    digits = -int(np.ceil(np.log10(max(abs(low), abs(high))))) - 1
    while not low <= round((low + high) / 2, digits) <= high:
        digits += 1
    number = round((low + high) / 2, digits) + 0.0
    comma = "," if abs(number) >= 10_000 else ""  # a year has none
    return f"{number:{comma}.{max(digits, 0)}f}".replace("-", "−")
