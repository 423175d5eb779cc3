"""What the search finds: products of simple shapes, each in one control or in an index. They are
named in the units of the data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from rieszreg.limits import MOST_NOTES

Reader = Callable[[int], np.ndarray]  # from a control's position to its values on some rows
MOST_PIECES = 4  # in one product
_POWERS = ["", *"²³⁴⁵⁶⁷⁸"]


class Scale(NamedTuple):
    """Standardizes a variable, after pulling wild values in to `low` and `high`."""

    low: float
    high: float
    centre: float
    spread: float

    @classmethod
    def of(cls, values: np.ndarray) -> Scale:
        ordered = np.sort(values)
        tail = max(len(values) // 100, 1)
        low, high = ordered[tail], ordered[-1 - tail]
        low, high = (2 * low - high, 2 * high - low) if high > low else (ordered[0], ordered[-1])
        ordered = ordered.clip(low, high)
        return cls(low, high, ordered.mean(), ordered.std() or 1.0)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values.clip(self.low, self.high) - self.centre) / self.spread


@dataclass(frozen=True, eq=False)
class Control:
    position: int
    scale: Scale
    binary: bool
    family: int  # shared by the dummies of one factor

    @property
    def controls(self) -> tuple[Control, ...]:
        return (self,)

    def read(self, reader: Reader) -> np.ndarray:
        return self.scale(reader(self.position))


@dataclass(frozen=True, eq=False)
class ControlIndex:
    """A weighted sum of controls and their squares. Its position follows those of the controls."""

    position: int
    scale: Scale
    weights: dict[ShapedPiece, float]
    binary: bool = False
    family: int = -1

    @property
    def controls(self) -> tuple[Control, ...]:
        """The weightiest first."""
        ranked = sorted(self.weights, key=lambda part: -abs(self.weights[part]))
        return tuple(dict.fromkeys(part.variable.controls[0] for part in ranked))

    @property
    def is_bowed(self) -> bool:
        return any(part.shape == Form.SQUARE for part in self.weights)

    def read(self, reader: Reader) -> np.ndarray:
        total = sum(weight * part.read(reader) for part, weight in self.weights.items())
        return self.scale(np.asarray(total))


Variable = Control | ControlIndex


class Form(IntEnum):
    LINE = 0
    SQUARE = 1
    GROWTH = 2
    HINGE = 3
    STEP = 4
    BUMP = 5
    SIGN = 6


def shaped(
    shape: Form, z: np.ndarray, knot: np.ndarray | float, rate: np.ndarray | float
) -> np.ndarray:
    """A shape at standardized values z. The sign of `rate` is the side on which it rises."""
    if shape == Form.LINE:
        return z
    if shape == Form.SQUARE:
        return z * z - 1
    moved = (z - knot) * rate
    if shape == Form.GROWTH:
        return np.exp(np.minimum(moved, 4.0))
    if shape == Form.HINGE:
        return np.maximum(moved, 0.0)
    if shape == Form.STEP:
        return (moved > 0).astype(float)
    if shape == Form.SIGN:
        return np.sign(moved)
    return np.exp(-0.5 * np.minimum(moved * moved, 36.0))


class ShapedPiece(NamedTuple):
    """One shape in one variable."""

    variable: Variable
    shape: Form = Form.LINE
    knot: float = 0.0
    rate: float = 1.0

    @property
    def is_cut(self) -> bool:
        return self.shape in (Form.STEP, Form.SIGN) and not self.variable.binary

    def at(self, z: np.ndarray) -> np.ndarray:
        return shaped(self.shape, z, self.knot, self.rate)

    def read(self, reader: Reader) -> np.ndarray:
        return self.at(self.variable.read(reader))


@dataclass(frozen=True, eq=False)
class Modifier:
    """A function of the treatment, on the searched rows."""

    values: np.ndarray
    crossed: bool  # whether the dictionary holds its product with every known column
    is_arm: bool = False


class Product(NamedTuple):
    """A product of pieces. A function of the treatment may multiply it."""

    pieces: tuple[ShapedPiece, ...] = ()
    modifier: Modifier | None = None

    def times(self, piece: ShapedPiece) -> Product:
        pieces = [*self.pieces, piece]
        pieces.sort(key=lambda each: (each.variable.position, each.shape, abs(each.knot)))
        return Product(tuple(pieces), self.modifier)

    def admits(self, variable: Variable) -> bool:
        """A product has no use for a second dummy of one factor."""
        return not variable.binary or all(p.variable.family != variable.family for p in self.pieces)

    def without(self, piece: ShapedPiece) -> Product:
        i = self.pieces.index(piece)
        return Product(self.pieces[:i] + self.pieces[i + 1 :], self.modifier)

    @property
    def is_plain(self) -> bool:
        """Whether this is linear in the controls, so that any dictionary spans it already."""
        if len(self.pieces) != 1:
            return not self.pieces
        variable, shape = self.pieces[0][:2]
        if self.modifier is not None and not self.modifier.crossed:
            return False
        if isinstance(variable, ControlIndex) and (self.modifier is not None or variable.is_bowed):
            return False
        return variable.binary or shape == Form.LINE

    @property
    def variables(self) -> set[Variable]:
        return {piece.variable for piece in self.pieces}

    @property
    def positions(self) -> list[int]:
        """The controls that the pieces read."""
        return sorted({control.position for each in self.variables for control in each.controls})

    @property
    def choices(self) -> int:
        """About how many numbers were fitted to make it."""
        indexes = [each for each in self.variables if isinstance(each, ControlIndex)]
        return len(self.pieces) + sum(len(index.weights) for index in indexes)

    def evaluate(self, reader: Reader) -> np.ndarray:
        """The product of the pieces on any rows, without the modifier."""
        return np.prod([piece.read(reader) for piece in self.pieces], axis=0)


CONSTANT = Product()


class Name(NamedTuple):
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
        listed = ranked[:MOST_NOTES] + ["…"] * (len(ranked) > MOST_NOTES)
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
