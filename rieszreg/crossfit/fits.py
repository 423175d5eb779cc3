"""A cross-fitted nuisance: its fitted functions, and their values on held-out rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data.columns import numbers
from rieszreg.data.sample import Sample
from rieszreg.learners.blocks import Block, FittedFunction
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import Changes, Functional, Nuisance, Regression, Representer


@dataclass(eq=False)
class CrossFit:
    """Lists have an entry for each repeat of the split, and arrays are over (repeats, rows)."""

    study: Study
    nuisance: Nuisance
    splits: list[Split]
    functions: list[FittedFunction]
    values: np.ndarray
    applied: dict[Functional, np.ndarray] = field(default_factory=dict)  # each sum of pieces
    traces: dict[Functional, np.ndarray] = field(default_factory=dict)  # see `at_pieces`
    offsets: np.ndarray | None = None  # what each row's fixed effects add to the functions
    whole: CrossFit | None = None  # a regression's fit on all rows, beside a balancing α̂
    # Each balancing α̂, plus the weight that this regression puts on the outcomes to correct it.
    effective: dict[Functional, CrossFit] = field(default_factory=dict)
    by_arm: CrossFit | None = None  # the same regression, with each arm's own fixed effects
    held_out: CrossFit | None = None  # see `second_stage.cross_fitted`
    is_nested: bool = False  # whether it rests on other fits; `nuisance` has their column instead
    targets: np.ndarray | None = None  # a nested regression's, from the parents that held a row out
    in_range: CrossFit | None = None  # see `results/nuisances.py`
    _elsewhere: dict[Functional, list[np.ndarray]] = field(default_factory=dict)

    @staticmethod
    def joined(repeats: list[CrossFit]) -> CrossFit:
        """Add the later repeats' fits to the first one's."""
        fit, *later = repeats
        if later:
            fit.splits = [each.splits[0] for each in repeats]
            fit.functions = [each.functions[0] for each in repeats]
            fit.values = np.vstack([each.values for each in repeats])
            fit.applied = {f: np.vstack([each.applied[f] for each in repeats]) for f in fit.applied}
            fit.traces = {f: np.vstack([each.traces[f] for each in repeats]) for f in fit.traces}
            offsets = [each.offsets for each in repeats if each.offsets is not None]
            fit.offsets = np.vstack(offsets) if offsets else None
        return fit

    @property
    def with_companions(self) -> list[CrossFit]:
        """It lists this fit, and those on all rows that come with it."""
        return [each for each in (self, self.whole, *self.effective.values()) if each]

    @property
    def functional(self) -> Functional:
        assert isinstance(self.nuisance, Representer)
        return self.nuisance.functional

    @property
    def outcome(self) -> np.ndarray:
        assert isinstance(self.nuisance, Regression)
        return numbers(self.study.sample.column(self.nuisance.column))

    @property
    def residuals(self) -> np.ndarray:
        return (self.outcome if self.targets is None else self.targets) - self.values

    @property
    def direct(self) -> np.ndarray | float:
        """It gives the coefficient of a representer's functional on the outcome itself."""
        direct, rows = self.functional.direct, self.functional.columns
        return 0.0 if direct is None else direct(self.study.sample.gather(rows))

    @property
    def outcome_weights(self) -> np.ndarray:
        """It gives a representer's whole weight on each row's outcome, averaged over repeats."""
        return self.values.mean(axis=0) + self.direct

    @property
    def mean_offsets(self) -> np.ndarray | float:
        return 0.0 if self.offsets is None else self.offsets.mean(axis=0)

    def without_offsets(self) -> CrossFit:
        if self.offsets is None:
            return self
        return replace(self, values=self.values - self.offsets, offsets=None)

    def predict(self, sample: Sample, changes: Changes | None = None) -> np.ndarray:
        """Score new rows with every fitted function, over (repeats, folds, rows).

        The scores leave out any fixed effects, which cancel in a contrast.
        """
        return self.study.by_row(partial(_by_fold, self.functions, changes or {}), sample=sample)

    def on_other_samples(self, functional: Functional) -> list[np.ndarray]:
        """Give `predict` on each of the functional's other samples."""
        if functional not in self._elsewhere:
            others = self.study.other_samples.get(functional, [])
            self._elsewhere[functional] = [self.predict(other.sample) for other in others]
        return self._elsewhere[functional]

    def outside(self, functional: Functional) -> dict[int, np.ndarray]:
        """Give the influence of each other sample's rows, or clusters, under its key."""
        others, found = self.study.other_samples.get(functional, []), dict[int, np.ndarray]()
        for other, predicted in zip(others, self.on_other_samples(functional), strict=True):
            values = predicted.mean(axis=(0, 1))
            own = other.sign * other.shares * (values - values @ other.shares)
            own = own if other.clusters is None else np.bincount(other.clusters, own)
            found[other.key] = found.get(other.key, 0.0) + own
        return found

    def at_pieces(self, functional: Functional) -> np.ndarray:
        """Give the held-out function at each piece, over (repeats, pieces, rows)."""
        if functional in self.traces:
            return self.traces[functional]
        folds = np.column_stack([split.fold for split in self.splits])
        values = self.study.by_row(partial(_at_pieces, self.functions, functional), folds)
        return values if self.offsets is None else values + self.offsets[:, None]


Fits = dict[Nuisance, CrossFit]


def _by_fold(functions: list[FittedFunction], changes: Changes, block: Block) -> np.ndarray:
    return np.array([function.by_fold(block, changes) for function in functions])


def _at_pieces(
    functions: list[FittedFunction], functional: Functional, block: Block, folds: np.ndarray
) -> np.ndarray:
    pieces = block.pieces(functional)
    held_out = (f.held_out(block, fold) for f, fold in zip(functions, folds.T, strict=True))
    values = [[f(piece.changes) for piece in pieces] for f in held_out]
    return np.reshape(values, (len(functions), len(pieces), block.n))


def plug_in(regression: CrossFit, representer: CrossFit) -> np.ndarray:
    """Give m(W, γ̂), which uses the regression alone. Only the outermost stage has one."""
    if representer.is_nested:
        return np.zeros(regression.values.shape)
    functional, study = representer.functional, regression.study
    values = regression.applied[functional]
    if functional.direct:
        values = values + representer.direct * regression.outcome
    others = study.other_samples.get(functional, [])
    for other, predicted in zip(others, regression.on_other_samples(functional), strict=True):
        by_fold = zip(other.sign * predicted @ other.shares, regression.splits, strict=True)
        means = np.array([mean[split.fold] for mean, split in by_fold])
        weight = study.weight_of(functional)
        values = values + (means if weight is None else means * weight)
    return values


def weighting(regression: CrossFit, representer: CrossFit) -> np.ndarray:
    """Give α̂·Y, which uses the representer alone. Only the innermost stage has one."""
    if regression.is_nested:
        return np.zeros(regression.values.shape)
    return (representer.values + representer.direct) * regression.outcome


def debiased(regression: CrossFit, representer: CrossFit) -> np.ndarray:
    """Give the doubly robust score m(W, γ̂) + α̂·(Y − γ̂)."""
    return plug_in(regression, representer) + representer.values * regression.residuals
