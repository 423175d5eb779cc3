"""Each estimate beside least squares on the controls as written, and a note where they differ."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rieszreg.data.threads import blas_threads
from rieszreg.dictionary.basis import Basis, Term
from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import Section
from rieszreg.estimand.means import averages
from rieszreg.estimand.textbook import Textbook, TextbookEstimates, has_textbook_estimate
from rieszreg.exceptions import RieszError
from rieszreg.inference.influence import Estimates
from rieszreg.inference.intervals import upper_tail
from rieszreg.inference.scores import averaged
from rieszreg.learners.blocks import Block, LinearFunction
from rieszreg.learners.nuisances import Functional, Representer
from rieszreg.limits import MOST_NAMED, MOST_NOTES
from rieszreg.report.numbers import format_number, shared_decimals

LEVEL = 0.01
SMALLEST_GAP = 0.5  # in standard errors of the debiased estimate
_SMALLEST_PART = 0.1  # as a share of the gap
_TAIL = re.compile("^(lower |upper )?tail of ")


class Disagreement(NamedTuple):
    """Least squares differs from a debiased estimate by more than chance."""

    pvalue: float
    label: str
    note: str


class LeastSquares:
    """It compares each call of a fit with least squares, once, when it is first asked to.

    What it keeps of a comparison is never as long as the data.
    """

    def __init__(
        self, pools: Sequence[Pool], sections: Sequence[list[Section]], errors: dict[str, float]
    ) -> None:
        """`sections` has those of each pool, and `errors` each estimate's standard error."""
        calls = defaultdict(list)
        for pool, own in zip(pools, sections, strict=True):
            if not pool.heading.subtable and has_textbook_estimate(pool):
                calls[pool.members[0].study, pool.estimand.localization].append((pool, own[0]))
        self._calls, self._errors = list(calls.values()), errors
        self._values = dict.fromkeys(errors, np.nan)
        self._found: dict[int, list[Disagreement]] = {}  # for each call that has been compared

    def values(self) -> list[float]:
        """Give the estimates in the order of `errors`, with NaN where there is none."""
        for call in range(len(self._calls)):
            self._compare(call)
        return list(self._values.values())

    def notes(self) -> list[str]:
        """Tell of the plainest disagreements, among the calls that are quick to compare."""
        found: list[Disagreement] = []
        for call in range(len(self._calls)):
            with suppress(Exception):  # a summary must print, even once a cluster has shut down
                found += self._compare(call) if self._textbook(call).is_cheap else []
        found.sort(key=lambda each: each.pvalue)
        notes = [each.note for each in found[:MOST_NOTES]]
        others = found[MOST_NOTES:]
        if others:
            which = others[0].label if len(others) == 1 else f"{len(others)} more estimates"
            notes.append(f"Least squares also differs for {which}; estimators() lists all.")
        return notes

    def _textbook(self, call: int) -> Textbook:
        return Textbook([pool.members[0] for pool, _ in self._calls[call]])

    def _compare(self, call: int) -> list[Disagreement]:
        if call in self._found:
            return self._found[call]
        found, pairs = list[Disagreement](), self._calls[call]
        # Least squares may have no answer, and data that are not in memory may be gone by now.
        no_answer = suppress(RieszError, np.linalg.LinAlgError, MemoryError, OSError)
        with no_answer, blas_threads(1), np.errstate(all="ignore"):
            for (pool, section), own in zip(pairs, self._textbook(call).estimates(), strict=True):
                texts = (label.text for label in section.labels)
                values = own.values
                if section.scale and own.references is not None:
                    values = section.scale.of(values, own.references)
                self._values.update(zip(texts, values[pool.groups].tolist(), strict=True))
                found += self._disagreements(pool, section, own)
        pairs[0][0].members[0].study.release()
        self._found[call] = found
        return found

    def _disagreements(
        self, pool: Pool, section: Section, textbook: TextbookEstimates
    ) -> Iterator[Disagreement]:
        ours, texts = section.estimates, [label.text for label in section.labels]
        errors = np.array([self._errors[text] for text in texts])
        variance = pool.variance
        if section.scale:
            ours, texts = averages(pool).estimates, [f"the difference behind {t}" for t in texts]
            errors = np.sqrt(variance.spread([ours]).covariance.diagonal())
        codes, theirs = pool.groups, textbook.values[pool.groups]
        gaps = theirs - ours.values
        # An exact fit has no noise, and leaves gaps of rounding alone.
        matters = np.abs(gaps) > np.maximum(SMALLEST_GAP * errors, 1e-6 * np.abs(ours.values))
        if not matters.any():
            return
        # Test each gap by the difference of the two influences, since both use the same rows.
        influence = ours.influence(slice(None)) - textbook.influence[codes]
        elsewhere = {key: each[codes] for key, each in textbook.outside.items()}
        outside = {key: own - elsewhere.get(key, 0.0) for key, own in ours.outside.items()}
        apart = [Estimates(ours.by_repeat - theirs, [(None, influence)], outside)]
        spread = variance.spread(apart)
        df = variance.reference_df(apart, spread, np.full(len(gaps), len(gaps) > 1))
        pvalues = 2 * upper_tail(np.abs(gaps) / np.sqrt(spread.covariance.diagonal()), df)
        effects = np.bincount(codes, ours.values, len(textbook.values))
        effects = effects[pool.estimand.localization.group_codes(variance.n)]
        differing = [g for g in np.argsort(pvalues) if matters[g] and pvalues[g] < LEVEL]
        method = "Two-stage least squares" if textbook.instrumented else "Least squares"
        for rank, g in enumerate(differing):
            both = [theirs[g], ours.values[g]]
            other, own = map(format_number, both, shared_decimals(both, [errors[g]] * 2))
            chance = "p < 0.001" if pvalues[g] < 0.001 else f"p = {pvalues[g]:.3f}"
            parts = parts_of_gap(textbook, codes[g], effects) if rank < MOST_NOTES else {}
            note = (
                f"{method} on the controls as written gives {other} for {texts[g]}, which "
                f"differs from {own} by more than chance ({chance}).{_causes(parts, gaps[g])}"
            )
            yield Disagreement(pvalues[g], texts[g], note)


def _causes(parts: dict[str, float], gap: float) -> str:
    shares = {name: part / gap for name, part in parts.items()}
    largest = sorted(shares, key=shares.__getitem__, reverse=True)[:MOST_NOTES]
    named = [name for name in largest if shares[name] >= _SMALLEST_PART]
    if not named:
        return ""
    extent = "Most" if sum(shares[name] for name in named) > 0.5 else "Some"
    return f" {extent} of the gap comes from what it leaves out: {'; '.join(named)}."


def parts_of_gap(textbook: TextbookEstimates, group: int, effects: np.ndarray) -> dict[str, float]:
    """Give what leaving out each term adds to a group's estimate, under the term's plain name.

    As in Gelbach's decomposition, a column's part is its imbalance under the least-squares weights,
    times its coefficient in the fuller regression. Without coefficients, there are no parts.
    `effects` is the debiased estimate in each row's group.
    """
    coefficients = []
    for regression in textbook.regressions:
        if linear := [f for f in regression.functions if isinstance(f, LinearFunction)]:
            coefficients.append(np.mean([f.coefficients.mean(axis=0) for f in linear], axis=0))
    if not coefficients:
        return {}
    # With an excluded treatment, what matters is the outcome less θ times that treatment.
    multiples = [np.ones(len(effects)), -effects][: len(coefficients)]
    parts = np.sum(_imbalances(textbook, group, np.array(multiples)) * coefficients, axis=0)
    dictionary = textbook.regressions[0].study.dictionary
    moving, static = _terms_by_column(dictionary.moving), _terms_by_column(dictionary.static)
    moves = textbook.representers[group].functional.moves
    named: dict[str, float] = defaultdict(float)
    for (a, j), part in zip(dictionary.pairs[parts != 0], parts[parts != 0], strict=True):
        if a or j:
            named[plain_name(moving[a], static[j], moves)] += float(part)
    return dict(named)


def _imbalances(textbook: TextbookEstimates, group: int, multiples: np.ndarray) -> np.ndarray:
    """Give Σ w·multiple·(α·b − m(W, b)) in the estimate's units, over (multiples, dictionary)."""
    pairs = zip(textbook.inverse[group], textbook.representers, strict=True)
    mixed = [(share, each) for share, each in pairs if share]
    dictionary = textbook.regressions[0].study.dictionary
    study = replace(textbook.representers[0].study, dictionary=dictionary)
    alpha = np.sum([share * averaged(each.values) for share, each in mixed], axis=0)
    functionals = [(share, each.functional) for share, each in mixed]
    passed = np.column_stack([alpha, (multiples * study.weights).T])
    totals = study.total(partial(_totals, functionals), passed)
    for share, functional in functionals:
        own = study.weight_of(functional)
        masses = multiples @ (study.weights if own is None else study.weights * own)
        totals -= share * masses[:, None, None] * study.other_totals(functional)
    return dictionary.select(totals)


def _totals(
    functionals: list[tuple[float, Functional]], block: Block, passed: np.ndarray
) -> np.ndarray:
    """Sum over (multiples, moving, static), where a row passes its α and then its multiples."""
    alpha, *multiples = passed.T
    left = block.moving * alpha
    for share, functional in functionals:
        left -= share * block.drive(Representer(functional))
    return np.array([np.hstack([left * m @ part.T for part in block.parts]) for m in multiples])


def _terms_by_column(basis: Basis) -> list[Term]:
    terms = [Term()] * basis.width
    for term in reversed(basis.terms):  # a column that is repeated belongs to its first term
        for position in basis.positions(term):
            terms[position] = term
    return terms


def plain_name(moving: Term, static: Term, moves: Collection[str]) -> str:
    """Name the product of two terms by its variables, so that like terms share a name."""
    variables = {_TAIL.sub("", name) for name in moving.roots | static.roots}
    modifiers = variables.difference(moves)
    if modifiers and not moving.variables.isdisjoint(moves):
        return f"the effect varying with {_joined(modifiers)}"
    if len(variables) > 1:
        return f"{_joined(variables)} acting together"
    return f"the {'tail of' if _TAIL.match(static.label) else 'bend in'} {_joined(variables)}"


def _joined(variables: Iterable[str]) -> str:
    names = sorted(variables)
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} others"]
    return " × ".join(names)
