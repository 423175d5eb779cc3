"""Each estimate beside least squares on the controls as written, and a note where they differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rieszreg.data.threads import blas_threads
from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import Section
from rieszreg.estimand.means import averages
from rieszreg.estimand.textbook import Textbook, TextbookEstimates, has_textbook_estimate
from rieszreg.exceptions import RieszError
from rieszreg.inference.influence import Estimates
from rieszreg.inference.intervals import upper_tail
from rieszreg.inference.variance import Variance
from rieszreg.limits import MOST_NOTES
from rieszreg.report.numbers import format_number, shared_decimals
from rieszreg.results.omitted_terms import parts_of_gap

LEVEL = 0.01
SMALLEST_GAP = 0.5  # in standard errors of the debiased estimate
_SMALLEST_PART = 0.1  # as a share of the gap


class Disagreement(NamedTuple):
    """Least squares differs from a debiased estimate by more than chance."""

    label: str
    pvalue: float
    gap: float  # least squares less the debiased estimate
    parts: Mapping[str, float]  # of that gap, by term
    sentence: str  # says that they differ

    def note(self) -> str:
        shares = {name: part / self.gap for name, part in self.parts.items()}
        largest = sorted(shares, key=shares.__getitem__, reverse=True)[:MOST_NOTES]
        named = [name for name in largest if shares[name] >= _SMALLEST_PART]
        if not named:
            return self.sentence
        extent = "Most" if sum(shares[name] for name in named) > 0.5 else "Some"
        listed = "; ".join(named)
        return f"{self.sentence} {extent} of the gap comes from what it leaves out: {listed}."


class Comparison(NamedTuple):
    """What least squares gives for one call. It holds nothing as long as the data."""

    values: dict[str, float]
    disagreements: list[Disagreement]


@dataclass
class _Call:
    errors: Mapping[str, float]
    pools: list[Pool] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)

    @property
    def textbook(self) -> Textbook:
        return Textbook([pool.members[0] for pool in self.pools])

    @cached_property
    def comparison(self) -> Comparison:
        found = Comparison({}, [])
        # Least squares may have no answer, and data that are not in memory may be gone by now.
        no_answer = suppress(RieszError, np.linalg.LinAlgError, MemoryError, OSError)
        with no_answer, blas_threads(1), np.errstate(all="ignore"):
            each = zip(self.pools, self.sections, self.textbook.estimates(), strict=True)
            for pool, section, textbook in each:
                texts = (label.text for label in section.labels)
                values, scale = textbook.values, section.scale
                if scale and textbook.references is not None:
                    values = scale.of(values, textbook.references)
                found.values.update(zip(texts, values[pool.groups].tolist(), strict=True))
                found.disagreements.extend(self._disagreements(pool, section, textbook))
        self.pools[0].members[0].study.release()
        return found

    def _disagreements(
        self, pool: Pool, section: Section, textbook: TextbookEstimates
    ) -> Iterator[Disagreement]:
        ours, texts = section.estimates, [label.text for label in section.labels]
        errors = np.array([self.errors[text] for text in texts])
        if section.scale:
            ours, texts = averages(pool).estimates, [f"the difference behind {t}" for t in texts]
            errors = np.sqrt(pool.variance.spread([ours]).covariance.diagonal())
        codes, whole = pool.groups, textbook
        textbook = whole._replace(
            values=whole.values[codes],
            influence=whole.influence[codes],
            outside={key: each[codes] for key, each in whole.outside.items()},
        )
        gaps = textbook.values - ours.values
        # An exact fit has no noise, and leaves gaps of rounding alone.
        matters = np.abs(gaps) > np.maximum(SMALLEST_GAP * errors, 1e-6 * np.abs(ours.values))
        if not matters.any():
            return
        pvalues = _pvalues(ours, textbook, pool.variance)
        effects = np.bincount(codes, ours.values, len(whole.values))
        effects = effects[pool.estimand.localization.group_codes(pool.variance.n)]
        differing = [g for g in np.argsort(pvalues) if matters[g] and pvalues[g] < LEVEL]
        method = "Two-stage least squares" if textbook.instrumented else "Least squares"
        for rank, g in enumerate(differing):
            both = [textbook.values[g], ours.values[g]]
            decimals = shared_decimals(both, [errors[g]] * 2)
            theirs, own = map(format_number, both, decimals)
            chance = "p < 0.001" if pvalues[g] < 0.001 else f"p = {pvalues[g]:.3f}"
            sentence = (
                f"{method} on the controls as written gives {theirs} for {texts[g]}, which "
                f"differs from {own} by more than chance ({chance})."
            )
            parts = parts_of_gap(whole, codes[g], effects) if rank < MOST_NOTES else {}
            yield Disagreement(texts[g], pvalues[g], gaps[g], parts, sentence)


def _pvalues(ours: Estimates, textbook: TextbookEstimates, variance: Variance) -> np.ndarray:
    """Test each gap by the difference of the two influences, since both use the same rows."""
    influence = ours.influence(slice(None)) - textbook.influence
    outside = {key: own - textbook.outside.get(key, 0.0) for key, own in ours.outside.items()}
    gaps = Estimates(ours.by_repeat - textbook.values, [(None, influence)], outside)
    spread = variance.spread([gaps])
    df = variance.reference_df([gaps], spread, np.full(len(influence), len(influence) > 1))
    return 2 * upper_tail(np.abs(gaps.values) / np.sqrt(spread.covariance.diagonal()), df)


class LeastSquares:
    """It compares each call of a fit with least squares, once, when it is first asked to."""

    def __init__(
        self, pools: Sequence[Pool], sections: Sequence[list[Section]], errors: Mapping[str, float]
    ) -> None:
        """`sections` has those of each pool, and `errors` each estimate's standard error."""
        calls: dict[object, _Call] = defaultdict(lambda: _Call(errors))
        for pool, own in zip(pools, sections, strict=True):
            if not pool.heading.subtable and has_textbook_estimate(pool):
                call = calls[pool.members[0].study, pool.estimand.localization]
                call.pools.append(pool)
                call.sections.append(own[0])
        self._calls = list(calls.values())

    def values(self, labels: Sequence[str]) -> list[float]:
        """Give the estimates under these labels, with NaN where there is none."""
        known = {k: value for call in self._calls for k, value in call.comparison.values.items()}
        return [known.get(label, np.nan) for label in labels]

    def notes(self) -> list[str]:
        """Tell of the plainest disagreements, among the calls that are quick to compare."""
        found: list[Disagreement] = []
        for call in self._calls:
            with suppress(Exception):  # a summary must print, even once a cluster has shut down
                found += call.comparison.disagreements if call.textbook.is_cheap else []
        found.sort(key=lambda each: each.pvalue)
        notes, others = [each.note() for each in found[:MOST_NOTES]], found[MOST_NOTES:]
        if others:
            which = others[0].label if len(others) == 1 else f"{len(others)} more estimates"
            notes.append(f"Least squares also differs for {which}; estimators() lists all.")
        return notes
