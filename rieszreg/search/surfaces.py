"""A surface, for dependence that is spread over many terms too weak to be found alone.

Its columns are products of waves in a few controls each. They are nearly orthonormal, so their
moments with a residual are its spectrum. A smooth model of that spectrum gives each column a prior
variance, and so a ridge penalty. The coefficients are left to the fits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.polynomial.chebyshev import chebvander

from rieszreg.limits import PILOT_ROWS, ROUNDING, TINY
from rieszreg.search.fit import Fit, Thresholds
from rieszreg.search.space import FEW_CONTROLS, Space
from rieszreg.search.terms import MOST_PIECES, Control, Modifier, Reader

_MOST_DEGREE = 24  # of a wave
_RANK = 0.4  # its share in a control's place
_KNOTS = 65  # quantiles, between which a control's place is interpolated
_PROBE = 256  # quantiles, on which the waves are made orthonormal
_DAMPING = 1e-3  # shrinks a wave that a control has too few values for
_BATCH_CELLS = 1 << 16  # a batch of products is read several times, so it fits the fastest cache
_SHARED = 3 + MOST_PIECES  # slopes of a spectrum that belong to no one control
_ROUGHNESS = slice(1, 3)
_MOST_COLUMNS = 1000
_ROWS_PER_COLUMN = 3  # fewer than least squares needs, since each column is penalized
_MOST_WORK = 1e11  # rows × columns²
_MOST_CONTROLS = 40  # each has a slope of its own in the spectrum
# For each round: the columns tried, their highest degree, and the share of the evidence to go on.
_ROUNDS = ((400, 6, 0.25), (1000, 16, 0.75), (2000, _MOST_DEGREE, 1.0))
_TESTED = 300  # the leading columns, whose Gram matrix is formed to confirm a finding
_STRONG = 4  # a term with this multiple of its threshold is no part of a surface
_EVIDENCE = 12  # in log likelihood
_NEGLIGIBLE, _WANTED = 0.02, 0.05  # a column's prior variance, over that of its estimate
_VARIES = 3.0  # standard deviations, at which an effect is taken to vary over the surface


class Waves:
    """They are cosines of a control's place, which lies between its rank and its value.

    Ranks alone would crowd a bell-shaped control's tails, and values alone a skewed one's bulk.
    """

    def __init__(self, controls: Sequence[Control], z: np.ndarray) -> None:
        """`z` holds the controls' values, over (controls, rows)."""
        self.controls = controls
        self._maps, places = [], []  # points on each control's map to its place
        knots, probes = _symmetric(z.shape[1], _KNOTS), _symmetric(z.shape[1], _PROBE)
        for values in map(np.sort, z):
            points = np.unique(values[knots])
            if len(points) < 3:  # a dummy, or a control that is nearly always the same
                points = np.unique(np.append(points, values[[0, -1]]))
            ranks = values.searchsorted(points) + values.searchsorted(points, "right")
            both = [(x - x[0]) / (x[-1] - x[0] or 1) for x in (points, ranks)]
            mapped = np.pi * np.average(both, axis=0, weights=[1 - _RANK, _RANK])
            self._maps.append((points, mapped))
            places.append(np.interp(values[probes], points, mapped))
        cosines = chebvander(np.cos(places), _MOST_DEGREE)
        gram = cosines.swapaxes(1, 2) @ cosines / len(probes)
        damping = np.diag([0.0, *[_DAMPING] * _MOST_DEGREE])
        self._rotations = np.linalg.inv(np.linalg.cholesky(gram + damping))  # cosines to waves
        sizes = np.vecdot(self._rotations @ gram, self._rotations)[:, 1:]
        self.most_degrees = (sizes > 0.8).cumprod(axis=1).sum(axis=1)

    def at(self, z: np.ndarray, top: int) -> np.ndarray:
        """Give the waves over (controls, degrees from 0 to `top`, rows), in the precision of z."""
        places = np.empty_like(z)
        for i, (points, mapped) in enumerate(self._maps):
            places[i] = np.interp(z[i], points, mapped)
        cosines = chebvander(np.cos(places), top).swapaxes(1, 2)
        return self._rotations[:, : top + 1, : top + 1].astype(z.dtype) @ cosines


def _symmetric(n: int, count: int) -> np.ndarray:
    """Spread ranks evenly, and alike from both ends, so that a scale's direction is moot."""
    lower = ((np.arange(count // 2) + 0.5) * n / count).astype(int)
    return np.append(lower, n - 1 - lower[::-1])


def _batches(table: np.ndarray, degrees: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the products of waves with these degrees, a few at a time, with their places."""
    _, depth, n = table.shape
    flat, orders = table.reshape(-1, n), np.count_nonzero(degrees, axis=1)
    used = np.argsort(degrees == 0, axis=1, kind="stable")[:, : orders.max()]
    lines = used * depth + np.take_along_axis(degrees, used, axis=1)
    step = max(_BATCH_CELLS // n, 1)
    for start in range(0, len(degrees), step):
        span = slice(start, start + step)
        batch = flat[lines[span, 0]]
        for factor in range(1, orders[span].max()):
            batch *= flat[lines[span, factor]]
        yield span, batch


def _products(table: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    values = np.empty((len(degrees), table.shape[2]), table.dtype)
    for span, batch in _batches(table, degrees):
        values[span] = batch
    return values


def _roughness(degrees: np.ndarray) -> np.ndarray:
    """Give two measures. A kink's spectrum falls with the first, and a hill's with the second."""
    return np.array([np.log(np.maximum(degrees, 1)), (np.maximum(degrees, 1) ** 2 - 1) / 100])


class Spectrum:
    """How the variance of a coefficient falls with the degrees of its waves.

    A log variance is a constant, two slopes in roughness, a level for the number of controls in
    the product, and one for each of those controls, which the dummies of a factor share. Fits are
    drawn toward `prior`, which favours smooth products of few controls, and controls with higher
    ranks. The controls come in order of rank.
    """

    def __init__(self, ranks: np.ndarray, families: Sequence[int]) -> None:
        self._families = pd.factorize(np.array(families))[0]
        ranks = ranks[np.unique(self._families, return_index=True)[1]]
        by_order, by_control = -1.5 * np.arange(MOST_PIECES), 1.5 * (ranks - ranks.max())
        self.slopes = self.prior = np.r_[0.0, -2.0, 0.0, by_order, by_control]

    def _design(self, degrees: np.ndarray) -> np.ndarray:
        present = degrees > 0
        orders = present.sum(axis=1) == np.arange(1, MOST_PIECES + 1)[:, None]
        roughness = _roughness(np.arange(degrees.max() + 1.0)).take(degrees, axis=1).sum(axis=2)
        by_family = present @ np.eye(self._families.max() + 1)[self._families]
        return np.vstack([np.ones(len(degrees)), roughness, orders, by_family.T])

    def variances(self, degrees: np.ndarray) -> np.ndarray:
        return np.exp(self.slopes @ self._design(degrees))

    def likeliest(self, most_degrees: np.ndarray, count: int) -> np.ndarray:
        """List the products with the largest variances, as degrees over (products, controls).

        None has two dummies of one factor, whose product is a sum of the two.
        """
        levels = np.r_[np.inf, self.slopes[_SHARED - MOST_PIECES : _SHARED], -np.inf]
        by_control = self.slopes[_SHARED:][self._families]
        degrees = np.zeros((1, len(most_degrees)), np.int8)
        totals, orders = np.zeros(1), np.zeros(1, int)
        by_degree = self.slopes[_ROUGHNESS] @ _roughness(np.arange(most_degrees.max() + 1))
        for j in np.argsort(-by_control, kind="stable"):
            is_used = np.arange(most_degrees[j] + 1)[:, None] > 0
            grown = totals + (by_control[j] + by_degree[: len(is_used), None]) * is_used
            larger = orders + is_used
            grown[1:, degrees[:, self._families == self._families[j]].any(axis=1)] = -np.inf
            scores = (grown + levels[larger]).T.ravel()
            cut = np.sort(scores)[-count] if len(scores) > count else -np.inf
            # Ties stay or go together, so that the order of the controls does not matter. They stay
            # where the list would else be half empty, unless they would overfill it many times.
            fewer, more = (np.flatnonzero(scores > cut + gap) for gap in (ROUNDING, -ROUNDING))
            kept = more if 2 * len(fewer) < count and len(more) < 8 * count else fewer
            parent, degree = np.divmod(kept, len(is_used))
            degrees, totals, orders = degrees[parent], grown[degree, parent], larger[degree, parent]
            degrees[:, j] = degree
        return degrees[1:]

    def fit(self, degrees: np.ndarray, estimates: np.ndarray, noise: np.ndarray) -> float:
        """Maximize the marginal likelihood of coefficients estimated with these variances. Give
        its gain in logs over pure noise, less the prior's charge."""
        design, squares = self._design(degrees), estimates**2 / noise
        precision = np.r_[1e-6, 0.5, 0.1, np.full(len(design) - 3, 0.25)]

        def gain(slopes: np.ndarray) -> tuple[float, np.ndarray]:
            ratios = np.exp(np.minimum(slopes @ design - np.log(noise), 30))
            fit = np.sum(squares * ratios / (1 + ratios) - np.log1p(ratios))
            return (fit - precision @ (slopes - self.prior) ** 2) / 2, ratios

        slopes = self.slopes.copy()
        total = max(np.sum(squares - 1), np.sqrt(len(squares)))
        slopes[0] += np.log(total / gain(slopes)[1].sum())
        reached, ratios = gain(slopes)
        while True:
            shares = ratios / (1 + ratios)
            gradient = design @ (shares * (squares / (1 + ratios) - 1)) / 2
            gradient -= precision * (slopes - self.prior)
            weighted = design * shares
            damping = precision + 0.1
            # Variances may not rise with roughness, so a slope at zero that would rise is held.
            damping[_ROUGHNESS] += 1e12 * ((slopes >= 0) & (gradient > 0))[_ROUGHNESS]
            step = np.linalg.solve(weighted @ weighted.T / 2 + np.diag(damping), gradient)
            for size in (1, 0.3, 0.1, 0.02):
                trial = slopes + size * step
                trial[_ROUGHNESS] = np.minimum(trial[_ROUGHNESS], 0)
                value, new = gain(trial)
                if value > reached:
                    break
            if not value >= reached + 0.005:
                self.slopes = slopes
                return reached
            slopes, reached, ratios = trial, value, new


@dataclass(frozen=True, eq=False)
class Surface:
    """Each column is scaled so that its coefficient has the prior variance of one row's noise."""

    waves: Waves
    degrees: np.ndarray  # over (columns, the waves' controls)
    scales: np.ndarray
    wanted: int  # how many columns matter, whether or not there was room for them
    # Those whose coefficient varies over the surface, and by what share of its own variance.
    modifiers: dict[Modifier, float]

    @property
    def positions(self) -> list[int]:
        return [control.position for control in self.waves.controls]

    @property
    def choices(self) -> int:
        return len(self.waves.controls)

    def evaluate(self, reader: Reader) -> np.ndarray:
        """Columns by rows."""
        z = np.array([control.read(reader) for control in self.waves.controls])
        values = _products(self.waves.at(z, self.degrees.max()), self.degrees)
        values *= self.scales[:, None]
        return values


def best_surface(fits: Sequence[Fit], total_rows: int) -> Surface | None:
    """Give one surface for what the outcomes' searches leave, if that could bias an estimate."""
    fits = [fit for fit in fits if fit.found or fit.space.n <= PILOT_ROWS]
    if not fits:
        return None
    space, relevance = fits[0].space, _relevance(fits)
    count = _MOST_CONTROLS
    if relevance.max() < 2:  # nothing was found, so only the controls that matter are tried
        count = int(np.clip(np.count_nonzero(relevance >= 1), FEW_CONTROLS, count))
    chosen = _spanning(space, np.argsort(-relevance, kind="stable"), count)
    waves = Waves([space.controls[j] for j in chosen], space.z[chosen])
    z = space.z[chosen].astype(np.float32)
    ratios: dict[bytes, float] = defaultdict(float)
    rough = []  # the fits that leave a surface
    for fit in fits:
        own = _signal_ratios(fit, waves, z, relevance[chosen].astype(int))
        rough += [fit] if own else []
        for key, ratio in own.items():
            ratios[key] = max(ratios[key], ratio)
    if not ratios:
        return None
    most = min(_MOST_COLUMNS, total_rows // _ROWS_PER_COLUMN, int(np.sqrt(_MOST_WORK / total_rows)))
    best = sorted(ratios, key=ratios.__getitem__, reverse=True)[:most]
    degrees = np.array([np.frombuffer(key, np.int8) for key in best])
    signals = np.array([ratios[key] for key in best])
    modifiers = _modifiers(rough, waves, z, degrees[:_TESTED], signals[:_TESTED])
    kept = slice(most * 2 // 3 if modifiers else most)
    used = degrees[kept].max(axis=0) > 0
    waves = Waves([space.controls[j] for j in chosen[used]], space.z[chosen[used]])
    scales = np.sqrt(signals[kept] / space.n)
    wanted = sum(ratio > _WANTED for ratio in ratios.values())
    return Surface(waves, degrees[kept][:, used], scales, wanted, modifiers)


def _spanning(space: Space, order: np.ndarray, count: int) -> np.ndarray:
    """Take the first controls. A factor's last dummy comes last, since the others span it."""
    families = pd.Index([space.controls[j].family for j in order])
    is_spanned = families.duplicated() & ~families.duplicated(keep="last")
    return order[np.argsort(is_spanned, kind="stable")[:count]]


def _relevance(fits: Sequence[Fit]) -> np.ndarray:
    """Rank the controls: those of a found term, those of the model, and then by their t²."""
    space = fits[0].space
    relevance, rank = np.zeros((2, len(space.controls)))
    for fit in fits:
        strength = (space.z @ fit.model.target) ** 2 / space.n**2
        relevance = np.maximum(relevance, strength.round(9) / 2)
        rank[[j for j in Thresholds(fit).active if j < len(rank)]] = 1
    rank[[j for fit in fits for term in fit.found for j in term.positions]] = 2
    return rank + relevance


def _residuals(fit: Fit) -> tuple[np.ndarray, float]:
    """Give weighted residuals from the strong terms alone. The weak ones were picked from among
    many like them, and would leave what looks like noise. Also give their χ² beyond chance."""
    thresholds, weak, explained = Thresholds(fit), [], 0.0
    strengths = dict(zip(fit.model.keys, fit.model.losses(), strict=True))
    for term in fit.found:
        threshold = thresholds.of(term, term)
        if strengths[term] < _STRONG * threshold:
            weak.append(term)
            explained += max(strengths[term] - threshold, 0)
    return fit.model.without(weak).score, explained


def _moments(
    space: Space, table: np.ndarray, degrees: np.ndarray, weights: np.ndarray, score: np.ndarray
) -> np.ndarray:
    """Give each column's coefficient, its variance, and the column's weighted sum of squares."""
    lines = np.array([weights, score**2], table.dtype).T
    single, sums = score.astype(table.dtype), np.zeros((4, len(degrees)))
    for span, batch in _batches(table, degrees):
        sums[0, span] = batch @ single
        for cluster in space.clusters:
            totals = cluster @ (batch * single).T
            sums[3, span] = np.maximum(sums[3, span], np.vecdot(totals.T, totals.T))
        sums[1:3, span] = (np.square(batch, out=batch) @ lines).T
    moment, size, robust, clustered = sums
    size += ROUNDING * weights.sum()
    variance = np.max([robust, clustered, size * (score @ score) / weights.sum()], axis=0)
    return np.array([moment / size, (variance + TINY) / size**2, size])


def _confirmed(gram: np.ndarray, statistics: np.ndarray, ratios: np.ndarray) -> tuple[float, float]:
    """Give the likeliest multiple of the ratios, and its gain in log likelihood over pure noise.

    Correlated controls make many columns repeat one finding, which the spectrum counts many times.
    """
    sizes = np.sqrt(ratios / (gram.diagonal() + TINY))
    roots, vectors = np.linalg.eigh(gram * sizes * sizes[:, None])
    kept = roots > 1e-4 * roots[-1]
    squares = ((np.sqrt(ratios) * statistics) @ vectors[:, kept]) ** 2
    scales = np.geomspace(1 / 64, 2, 15)[:, None]
    shares = scales * roots[kept]
    gains = np.sum(scales * squares / (1 + shares) - np.log1p(shares), axis=1) / 2
    return scales[gains.argmax(), 0], gains.max()


def _signal_ratios(fit: Fit, waves: Waves, z: np.ndarray, ranks: np.ndarray) -> dict[bytes, float]:
    """Give each column's prior variance over that of its estimate, under its degrees as bytes."""
    space, model, (score, explained) = fit.space, fit.model, _residuals(fit)
    spectrum = Spectrum(ranks, [control.family for control in waves.controls])
    for count, highest, least in _ROUNDS:
        degrees = spectrum.likeliest(np.minimum(waves.most_degrees, highest), count)
        table = waves.at(z, degrees.max())
        coefficient, variance, size = _moments(space, table, degrees, model.weights, score)
        curved = degrees.sum(axis=1) > 1  # the dictionary holds the straight lines
        if not curved.any():
            return {}
        if spectrum.fit(degrees[curved], coefficient[curved], variance[curved]) < least * _EVIDENCE:
            return {}
        ratios = spectrum.variances(degrees) / variance
        wanted = ratios > _WANTED
        if 2 * wanted.sum() < count and degrees[wanted].max(initial=0) < highest:
            break  # no round with more columns would keep others
    top = np.argsort(-ratios * curved)[: np.clip(np.count_nonzero(wanted & curved), 1, _TESTED)]
    statistics = coefficient[top] / np.sqrt(variance[top])
    rooted = _products(table, degrees[top])
    rooted *= np.sqrt(model.weights)
    scale, gain = _confirmed((rooted @ rooted.T).astype(float), statistics, ratios[top])
    ratios *= scale
    root = np.sqrt(space.n)
    # A χ² below √n cannot move an estimate by much of its standard error.
    if gain < _EVIDENCE or ratios.sum() - min(explained, 2 * root) < root:
        return {}
    left = model.noise * model.weights.sum() / (score @ score)  # the share that is noise
    ratios /= size / space.n * min(left, 1)
    return {degrees[j].tobytes(): ratios[j] for j in np.flatnonzero(ratios > _NEGLIGIBLE)}


def _modifiers(
    fits: Sequence[Fit], waves: Waves, z: np.ndarray, degrees: np.ndarray, ratios: np.ndarray
) -> dict[Modifier, float]:
    """Find the functions of the treatment whose coefficients vary over these columns."""
    space = fits[0].space
    modifiers = [modifier for modifier in fits[0].modifiers if modifier.crossed]
    if not modifiers:
        return {}
    table, shares = waves.at(z, degrees.max()), np.minimum(ratios, 1)
    columns = space.absorbed(_products(table, degrees).astype(float))
    found: dict[Modifier, float] = {}
    for fit in fits:
        # Confounding that is left in the residuals would look like an effect that varies.
        weights, score = fit.model.weights, _residuals(fit)[0]
        rooted = columns * np.sqrt(weights)
        gram = rooted @ rooted.T + np.diag(space.n / ratios / 10)
        score = score - weights * (np.linalg.solve(gram, columns @ score) @ columns)
        for modifier in modifiers:
            centred = modifier.values - np.average(modifier.values, weights=weights)
            centred /= centred.std()
            coefficient, variance, _ = _moments(
                space, table, degrees, weights * centred**2, score * centred
            )
            excess = shares @ (coefficient**2 / variance - 1)
            if excess > _VARIES * np.sqrt(2 * shares @ shares):
                found[modifier] = max(found.get(modifier, 0.0), excess / (shares @ ratios))
    return found
