"""A surface, for dependence that is spread over many terms too weak to be found alone.

Its columns are products of waves in a few controls each. They are nearly orthonormal, so their
moments with a residual are its spectrum. A smooth model of that spectrum gives each column a prior
variance, and so a ridge penalty. The coefficients are left to the fits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rieszreg.limits import PILOT_ROWS, ROUNDING, TINY
from rieszreg.search.fit import Fit
from rieszreg.search.space import Space
from rieszreg.search.spectrum import Spectrum
from rieszreg.search.terms import Modifier, Reader
from rieszreg.search.waves import MOST_DEGREE, Waves, products

MOST_COLUMNS = 1000
_ROWS_PER_COLUMN = 3
_MOST_WORK = 1e11  # rows × columns²
_FEWEST_CONTROLS, _MOST_CONTROLS = 12, 40
# For each round: the columns tried, their highest degree, and the share of the evidence to go on.
_ROUNDS = ((400, 6, 0.25), (1000, 16, 0.75), (2000, MOST_DEGREE, 1.0))
_TESTED = 300  # columns
_STRONG = 4  # times its threshold
_EVIDENCE = 12  # in log likelihood
_NEGLIGIBLE, _WANTED = 0.02, 0.05  # a column's prior variance, over that of its estimate
_VARIES = 3.0  # standard deviations


@dataclass(frozen=True, eq=False)
class Surface:
    """Each column is scaled so that its coefficient has the prior variance of one row's noise."""

    waves: Waves
    degrees: np.ndarray  # over (columns, the waves' controls)
    scales: np.ndarray
    wanted: int  # how many columns matter, whether or not there was room for them
    # Those whose coefficient varies over the surface, and by what share of its own variance.
    modifiers: tuple[Modifier, ...] = ()
    modified: float = 0.0

    @property
    def positions(self) -> list[int]:
        return [control.position for control in self.waves.controls]

    @property
    def choices(self) -> int:
        return len(self.waves.controls)

    def evaluate(self, reader: Reader) -> np.ndarray:
        """Columns by rows."""
        z = np.array([control.read(reader) for control in self.waves.controls])
        table = self.waves.at(z, self.degrees.max())
        values = np.empty((len(self.degrees), z.shape[1]))
        for span, batch in products(table, self.degrees):
            np.multiply(batch, self.scales[span, None], out=values[span])
        return values


def best_surface(fits: Sequence[Fit], total_rows: int) -> Surface | None:
    """Give one surface for what the outcomes' searches leave, if that could bias an estimate."""
    fits = [fit for fit in fits if fit.found or fit.space.n <= PILOT_ROWS]
    if not fits:
        return None
    space, relevance = fits[0].space, _relevance(fits)
    count = _MOST_CONTROLS
    if relevance.max() < 2:  # nothing was found, so only the controls that matter are tried
        count = int(np.clip(np.count_nonzero(relevance >= 1), _FEWEST_CONTROLS, count))
    controls = sorted(space.controls, key=lambda c: -relevance[c.position])[:count]
    waves = Waves.of(controls, space.z[[control.position for control in controls]])
    ranks = relevance[[control.position for control in controls]].astype(int)
    ratios: dict[bytes, float] = defaultdict(float)
    rough = []
    for fit in fits:
        own = _signal_ratios(fit, waves, ranks)
        rough += [fit] if own else []
        for key, ratio in own.items():
            ratios[key] = max(ratios[key], ratio)
    if not ratios:
        return None
    most = min(MOST_COLUMNS, total_rows // _ROWS_PER_COLUMN, int(np.sqrt(_MOST_WORK / total_rows)))
    best = sorted(ratios, key=ratios.__getitem__, reverse=True)[:most]
    degrees = np.array([np.frombuffer(key, np.int8) for key in best])
    surface = Surface(
        waves,
        degrees,
        np.sqrt([ratios[key] / space.n for key in best]),
        sum(ratio > _WANTED for ratio in ratios.values()),
    )
    surface = _with_modifiers(surface, rough)
    kept = slice(most * 2 // 3 if surface.modifiers else most)
    used = degrees[kept].max(axis=0) > 0
    degrees, scales = degrees[kept][:, used], surface.scales[kept]
    return replace(surface, waves=waves.subset(used), degrees=degrees, scales=scales)


def _relevance(fits: Sequence[Fit]) -> np.ndarray:
    """Rank the controls: those of a found term, those of the model, and then by their t²."""
    space = fits[0].space
    relevance, rank = np.zeros((2, len(space.controls)))
    for fit in fits:
        strength = (space.z @ fit.model.target) ** 2 / space.n**2
        relevance = np.maximum(relevance, strength.round(9) / 2)
    for fit in fits:
        rank[[j for j in fit.thresholds().active if j < len(rank)]] = 1
    rank[[j for fit in fits for term in fit.found for j in term.positions]] = 2
    return rank + relevance


def _residuals(fit: Fit) -> tuple[np.ndarray, float]:
    """Give weighted residuals from the strong terms alone. The weak ones were picked from among
    many like them, and would leave what looks like noise. Also give their χ² beyond chance."""
    model, thresholds = fit.model.copy(), fit.thresholds()
    strengths = dict(zip(model.keys, model.losses(), strict=True))
    explained = 0.0
    for term in fit.found:
        threshold = thresholds.of(term, term)
        if strengths[term] < _STRONG * threshold:
            model.remove(term)
            explained += max(strengths[term] - threshold, 0)
    return model.score, explained


def _moments(
    space: Space, table: np.ndarray, degrees: np.ndarray, weights: np.ndarray, score: np.ndarray
) -> np.ndarray:
    """Give each column's coefficient, its variance, and the column's weighted sum of squares."""
    lines = np.array([weights, score**2], table.dtype).T
    single, sums = score.astype(table.dtype), np.zeros((4, len(degrees)))
    for span, batch in products(table, degrees):
        sums[0, span] = batch @ single
        for cluster in space.clusters:
            totals = cluster @ (batch * single).T
            sums[3, span] = np.maximum(sums[3, span], np.vecdot(totals.T, totals.T))
        sums[1:3, span] = (np.square(batch, out=batch) @ lines).T
    moment, size, robust, clustered = sums
    size += ROUNDING * weights.sum()
    variance = np.max([robust, clustered, size * (score @ score) / weights.sum()], axis=0)
    return np.array([moment / size, (variance + TINY) / size**2, size])


def _gram(table: np.ndarray, degrees: np.ndarray, weights: np.ndarray) -> np.ndarray:
    rooted = np.vstack([batch for _, batch in products(table, degrees)])
    rooted *= np.sqrt(weights)
    return (rooted @ rooted.T).astype(float)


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


def _signal_ratios(fit: Fit, waves: Waves, ranks: np.ndarray) -> dict[bytes, float]:
    """Give each column's prior variance over that of its estimate, under its degrees as bytes."""
    space, model, (score, explained) = fit.space, fit.model, _residuals(fit)
    z = space.z[[control.position for control in waves.controls]].astype(np.float32)
    spectrum = Spectrum.neutral(ranks)
    for count, highest, least in _ROUNDS:
        degrees = spectrum.likeliest(np.minimum(waves.most_degrees, highest), count)
        table = waves.at(z, degrees.max())
        coefficient, variance, size = _moments(space, table, degrees, model.weights, score)
        curved = degrees.sum(axis=1) > 1  # the dictionary holds the straight lines
        if not curved.any():
            return {}
        spectrum, gain = spectrum.fitted(degrees[curved], coefficient[curved], variance[curved])
        if gain < least * _EVIDENCE:
            return {}
        ratios = spectrum.variances(degrees) / variance
        wanted = ratios > _WANTED
        if 2 * wanted.sum() < count and degrees[wanted].max(initial=0) < highest:
            break  # no round with more columns would keep others
    top = np.argsort(-ratios * curved)[: np.clip(np.count_nonzero(wanted & curved), 1, _TESTED)]
    statistics = coefficient[top] / np.sqrt(variance[top])
    scale, gain = _confirmed(_gram(table, degrees[top], model.weights), statistics, ratios[top])
    ratios *= scale
    root = np.sqrt(space.n)
    # A χ² below √n cannot move an estimate by much of its standard error.
    if gain < _EVIDENCE or ratios.sum() - min(explained, 2 * root) < root:
        return {}
    left = model.noise * model.weights.sum() / (score @ score)  # the share that is noise
    ratios /= size / space.n * min(left, 1)
    return {degrees[j].tobytes(): ratios[j] for j in np.flatnonzero(ratios > _NEGLIGIBLE)}


def _with_modifiers(surface: Surface, fits: Sequence[Fit]) -> Surface:
    """Find the functions of the treatment whose coefficients vary over the surface."""
    modifiers = [modifier for modifier in fits[0].modifiers if modifier.crossed]
    if not modifiers:
        return surface
    space, ratios = fits[0].space, surface.scales**2 * fits[0].space.n
    z = space.z[surface.positions].astype(np.float32)
    degrees, shares = surface.degrees[:_TESTED], np.minimum(ratios, 1)[:_TESTED]
    table = surface.waves.at(z, degrees.max())
    columns = space.absorbed(
        np.vstack([batch.astype(float) for _, batch in products(table, degrees)])
    )
    found: dict[Modifier, float] = {}
    for fit in fits:
        # Confounding that is left in the residuals would look like an effect that varies.
        weights, score = fit.model.weights, _residuals(fit)[0]
        rooted = columns * np.sqrt(weights)
        gram = rooted @ rooted.T + np.diag(space.n / ratios[: len(degrees)] / 10)
        score = score - weights * (np.linalg.solve(gram, columns @ score) @ columns)
        for modifier in modifiers:
            centred = modifier.values - np.average(modifier.values, weights=weights)
            centred /= centred.std()
            coefficient, variance, _ = _moments(
                space, table, degrees, weights * centred**2, score * centred
            )
            excess = shares @ (coefficient**2 / variance - 1)
            if excess > _VARIES * np.sqrt(2 * shares @ shares):
                share = excess / (shares @ ratios[: len(degrees)])
                found[modifier] = max(found.get(modifier, 0.0), share)
    return replace(surface, modifiers=tuple(found), modified=max(found.values(), default=0.0))
