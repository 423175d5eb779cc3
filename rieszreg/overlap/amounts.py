"""Whether a continuous treatment still varies once the controls are held fixed."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rieszreg.dictionary.matrices import centred, dense, directions, observations
from rieszreg.limits import HELD_VALUES, MIN_ROWS, ROUNDING, ROWS_FOR_A_RULE, STORED_ERROR
from rieszreg.overlap.controls import PilotControls
from rieszreg.overlap.propensity import MOST_COLUMNS, ROUGH_ROWS, largest, relatedness, some_rows
from rieszreg.search.space import is_binary
from rieszreg.solvers.gram import pseudo_inverse
from rieszreg.solvers.lasso import rough_coefficients

LEAST_VARIANCE = 1e-3  # the share of the treatment's variance that the controls must leave
_SHORT_STEP = 0.1  # as a share of all ranks; between unrelated values a step is a third
_PROBE_ROWS = 600  # on which every pair of controls is screened for a stored product
_MOST_TRIED = 10  # pairs, on all rows: columns that are nearly all zeros pass that screen by chance


class Cause(NamedTuple):
    """What fixes a treatment, and the share of its variance that is left."""

    name: str
    left: float
    everywhere: bool = True  # or only in the rows where that control is not zero


def determined_by(controls: PilotControls, amount: np.ndarray) -> Cause | None:
    """Name what fixes the treatment, if anything does, and the share of variance that it leaves."""
    if controls.n < ROWS_FOR_A_RULE or not np.ptp(amount):
        return None
    return _additive(controls, amount) or _stored_product(controls, amount)


def _variance_left(residuals: np.ndarray, fitted: int) -> float:
    spare = len(residuals) - fitted
    return float(residuals @ residuals / spare) if spare >= ROWS_FOR_A_RULE else np.inf


def _additive(controls: PilotControls, amount: np.ndarray) -> Cause | None:
    """A factor, a curve in one control or an index that fixes the treatment."""
    amount = (amount - amount.mean()) / amount.std()
    for term, codes in controls.levels():
        sizes = np.bincount(codes)
        within = amount - (np.bincount(codes, amount) / sizes)[codes]
        left = _variance_left(within, len(sizes))
        if left < LEAST_VARIANCE:
            return Cause(f"the levels of the control {term.label!r}", left)

    rows = some_rows(controls.n, ROUGH_ROWS)
    static, amount = observations(controls.static, rows), amount[rows] - amount[rows].mean()
    by_mean, by_spread = relatedness(static, amount[None])
    # Neighbours along a control that fixes the treatment have nearly its rank, whatever the curve.
    # Ties count once, or many zeros would make every step among the other rows look short.
    distinct, rank = np.unique(amount, return_inverse=True)
    for column in controls.suspects(by_mean, by_spread):
        steps = np.diff(rank[np.argsort(dense(static[[column]])[0], kind="stable")])
        noise = np.mean(np.abs(steps)) ** 2 * np.pi / 4  # robust to long steps in sparse tails
        # Rows of one cluster are neighbours too, so the steps that are taken must be short.
        short = np.abs(steps).sum() < _SHORT_STEP * len(distinct) * np.count_nonzero(steps)
        left = noise / (rank.var() or 1.0)
        if short and left < LEAST_VARIANCE and np.count_nonzero(rank) >= ROWS_FOR_A_RULE:
            return Cause(controls.describe(column), left)

    columns = largest(by_mean[0], MOST_COLUMNS)
    if not len(columns):
        return None
    values = centred(static[columns])
    if len(columns) + ROWS_FOR_A_RULE < len(rows):
        # In a balanced design the moments are rounding alone, which an exact solver would refuse.
        slopes = pseudo_inverse(values @ values.T) @ (values @ amount)
    else:
        (slopes,) = rough_coefficients(values, amount[None])
    left = _variance_left(amount - slopes @ values, 1 + int(np.count_nonzero(slopes)))
    if left < LEAST_VARIANCE:
        sizes = np.abs(slopes) * values.std(axis=1)
        used = sizes > 0.02 * sizes.max()
        return Cause(controls.combination(columns[used], sizes[used]), left)
    return None


@np.errstate(all="ignore")  # a log or a reciprocal that does not exist fits nothing
def _stored_product(controls: PilotControls, amount: np.ndarray) -> Cause | None:
    """Find a control that is linear in f, g and f·g, as Stata's `gen tx = t*x` would store it.

    Here f is a power or the log of the treatment, and g is another control or its reciprocal.
    The share is that of the control's variance, given g, that is left.
    """
    stored = dict(controls.stored())
    products = {name: x for name, x in stored.items() if not is_binary(x)}
    if not products:
        return None
    partners = list(stored.items())
    partners += [(name, 1 / x) for name, x in products.items() if x.all()]
    first_mask = len(partners)
    partners += [(name, 1.0 * (x != 0)) for name, x in products.items() if not x.all()]
    size = np.clip(HELD_VALUES // (len(products) * len(partners)), 60, _PROBE_ROWS)
    rows, names = some_rows(controls.n, size), list(products)
    c = directions(np.array([x[rows] for x in products.values()]))
    g = directions(np.array([x[rows] for _, x in partners]))
    given = 1 - (g @ c.T) ** 2
    curves = [amount, amount**2, (amount - amount.mean()) ** 2, amount**3, 1 / amount]
    for f in (*curves, np.log(amount), np.log1p(amount), np.sqrt(amount)):
        if not np.isfinite(f).all():
            continue
        main = directions(f[None, rows])
        both = directions(_without(main * g, g))
        main = directions(_without(_without(main, g), both))
        left = given - (main @ c.T) ** 2 - (both @ c.T) ** 2
        close = np.argwhere((given > ROUNDING) & (left < LEAST_VARIANCE * given))
        for i, j in close[:_MOST_TRIED]:
            partner, values = partners[i]
            share = _share_left(products[names[j]], f, values)
            if share < STORED_ERROR:
                controls_named = " and ".join(map(repr, dict.fromkeys([names[j], partner])))
                name = f"the control{'s' * (partner != names[j])} {controls_named}"
                return Cause(name, share, everywhere=i < first_mask or partner != names[j])
    return None


def _without(values: np.ndarray, units: np.ndarray) -> np.ndarray:
    return values - units * (values * units).sum(axis=1, keepdims=True)


def _share_left(product: np.ndarray, f: np.ndarray, g: np.ndarray) -> float:
    """The squared error of a fit on g, f and f·g, over that of a fit on g in all but a few rows,
    since an exact fit on so few may be chance."""
    product, f, g = directions(np.array([product, f, g]))
    design = directions(np.array([g, f, f * g])).T
    errors = product - design @ np.linalg.lstsq(design, product, rcond=None)[0]
    given = np.sort((product - g * (g @ product)) ** 2)[:-MIN_ROWS].sum()
    return float(errors @ errors / given) if given > 1e-14 else 1.0
