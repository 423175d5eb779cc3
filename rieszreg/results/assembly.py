"""All of a fit's estimates in one table, with their joint covariance."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rieszreg.estimand.labels import Label, Section, Subtable
from rieszreg.exceptions import FormulaError
from rieszreg.inference.corrections import small_sample_notes
from rieszreg.inference.influence import Estimates, Spread, corrections_of
from rieszreg.inference.intervals import Inference
from rieszreg.inference.quantiles import with_quantiles
from rieszreg.inference.scales import RatioScale
from rieszreg.inference.systems import System
from rieszreg.inference.variance import Variance


@dataclass(frozen=True)
class Assembly:
    """Every estimate, in whichever subtable, with the scores' influence on it."""

    labels: list[Label]
    inference: Inference
    groups: list[Estimates]
    variance: Variance
    notes: list[str]
    scales: list[RatioScale | None]

    def scale_notes(self, rows: np.ndarray) -> list[str]:
        """Say how to read each scale that these rows are on."""
        return [scale.note for scale in dict.fromkeys(self.scales[i] for i in rows) if scale]

    def subtable(self, subtable: Subtable | None = None) -> np.ndarray:
        """Give the positions of a subtable's estimates, or by default those of `params`.

        An estimate that several outcomes share, as they do a first stage, is listed once.
        """
        first: dict[tuple[str, float], int] = {}
        for i, label in enumerate(self.labels):
            if label.subtable == subtable:
                first.setdefault((label.text, self.inference.values[i]), i)
        return np.array(list(first.values()), int)

    def take(self, rows: np.ndarray) -> tuple[list[Label], Inference, Callable[[], np.ndarray]]:
        """Give some estimates' labels, inference and scores, as `Parameters` takes them."""
        labels = [self.labels[i] for i in rows]
        return labels, self.inference.subset(rows), partial(self._scores, rows)

    def _scores(self, rows: np.ndarray) -> np.ndarray:
        """Give centred and unweighted scores, over (estimates, observations)."""
        influence = np.concatenate([group.influence(slice(None)) for group in self.groups])[rows]
        weights = self.variance.weights
        return influence * (self.variance.n if weights is None else self.variance.n / weights)


def _system(
    sections: Sequence[Section],
    variance: Variance,
    spread: Spread,
    ratios: np.ndarray,
    sizes: np.ndarray,
) -> System:
    """Gather what multiplies each θ: its section's slopes, or else its scaled denominator."""
    labels = [label for section in sections for label in section.labels]
    place = {label.text: i for i, label in enumerate(labels) if not label.subtable}
    pairs = ((s.labels, texts) for s in sections for texts in s.slopes)
    coupled = [(place[a.text], place[b]) for pair in pairs for a, b in zip(*pair, strict=True)]
    slopes = [each for section in sections for each in section.slopes.values()]
    if slopes:
        spread = variance.spread([*(section.estimates for section in sections), *slopes])
    k, alone = len(labels), ~np.isin(ratios, coupled)
    below = k - len(ratios) + np.flatnonzero(alone)
    used = np.r_[:k, below, k : k + len(coupled)]
    scale = np.r_[np.ones(k), sizes[alone], np.ones(len(coupled))]
    entries = np.array([*((i, i) for i in ratios[alone]), *coupled]).T
    return System.of(entries, spread.covariance[np.ix_(used, used)] / scale / scale[:, None])


def assemble(sections: Sequence[Section], variance: Variance) -> Assembly:
    """Join the sections, and after them their denominators."""
    texts = Counter(label.text for s in sections for label in s.labels if not label.subtable)
    for text, count in texts.items():
        if count > 1:
            raise FormulaError(f"The formula asks for {text} twice. Remove one.")
    ratios = np.flatnonzero([s.denominators is not None for s in sections for _ in s.labels])
    below = sum(len(section.labels) for section in sections) + np.arange(len(ratios))
    sections = [*sections, *(s.denominators for s in sections if s.denominators)]
    labels = [label for section in sections for label in section.labels]
    groups = [section.estimates for section in sections]
    spread = variance.spread(groups)
    values = np.concatenate([group.values for group in groups])
    df = variance.reference_df(groups, spread, np.array([label.local for label in labels]))
    shift, bias = np.array([(each.shift, each.bias) for each in corrections_of(groups)]).T
    noise, covariance = np.zeros((2, len(values)))
    sizes = values[below] + shift[below]
    noise[ratios] = spread.covariance[below, below] / sizes**2
    covariance[ratios] = spread.covariance[ratios, below] / sizes
    inference = Inference(values, spread.covariance, df, shift, noise, covariance, bias)
    inference = replace(inference, joint_df=variance.joint_df)
    if len(ratios):
        inference = replace(inference, system=_system(sections, variance, spread, ratios, sizes))
    gaps = [s.gaps[i] if s.gaps else None for s in sections for i in range(len(s.labels))]
    inference = with_quantiles(inference, gaps)
    scales = [section.scale for section in sections for _ in section.labels]
    if any(scales):
        null, floor = np.array([(s.null, s.floor) if s else (0.0, np.nan) for s in scales]).T
        inference = replace(inference, nulls=null, floor=floor)
    reported = {k: label.text for k, label in enumerate(labels) if not label.subtable}
    notes = small_sample_notes(groups, variance, spread, reported)
    notes += dict.fromkeys(note for section in sections for note in section.notes)
    return Assembly(labels, inference, groups, variance, notes, scales)
