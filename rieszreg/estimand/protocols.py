"""What an estimand may offer beyond its contract. Having the methods is enough."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol, Self, runtime_checkable

import numpy as np
import pandas as pd

from rieszreg.crossfit.splits import Learning
from rieszreg.crossfit.study import Study
from rieszreg.data.sample import Sample
from rieszreg.estimand.contract import Fitted, Pool
from rieszreg.estimand.labels import Binned, Diagnosis, Label, Marks, Paths, Section, Subtable
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.intervals import Inference
from rieszreg.inference.scores import Score
from rieszreg.inference.variance import Variance
from rieszreg.learners.nuisances import Functional

# A further table's sections, and the rows that each of its plain means is over.
FurtherTable = tuple[list[Section], dict[Label, list[Label]]]
Tabulate = Callable[[Section], pd.DataFrame]

# Fitting


@runtime_checkable
class CountsRows(Protocol):
    def too_few(self, study: Study) -> dict[str, str]:
        """Give the reason why a group gets no estimate, under its label, which may be empty."""


@runtime_checkable
class Prepares(Protocol):
    def prepared(
        self, study: Study, sample: Sample, variance: Variance, learning: Learning
    ) -> Self:
        """Learn what must come before its nuisances: a column that they read, or a batch."""


@runtime_checkable
class OwnPools(Protocol):
    def pools(self, fitted: Fitted, sample: Sample, variance: Variance) -> Sequence[Pool]:
        """Give a pool for each heading that has an estimate, with its thin groups."""


# Reporting


@runtime_checkable
class ComparesMeans(Protocol):
    def reference(self, pool: Pool) -> Score:
        """Give the mean that the pool's effect is added to, over the same denominator, for scale=.

        With its `outcome` and `representer`, an arm may have no events.
        """


@runtime_checkable
class HasNotes(Protocol):
    def notes(self, fitted: Fitted) -> Iterable[str]:
        """Give the notes that depend on the data. One that does not is `wording.note`."""


@runtime_checkable
class HasCautions(Protocol):
    def cautions(self, labels: list[Label], inference: Inference, alpha: float) -> Iterable[str]:
        """Give what a reader must know before trusting these rows' intervals."""


@runtime_checkable
class HasTests(Protocol):
    def tests(
        self, pool: Pool, labels: list[Label], inference: Inference
    ) -> Mapping[str, JointTest]:
        """Test its assumptions, given all rows of its call. A key names the kind of test."""


@runtime_checkable
class HasTables(Protocol):
    def table(self, pool: Pool, subtable: Subtable) -> FurtherTable:
        """Make a table that the result does not store. It is empty for a kind that it lacks."""


@runtime_checkable
class HasFigures(Protocol):
    def figure(self, pool: Pool) -> Binned | Paths | Marks:
        """Give a figure to draw in place of the estimates, or the marks to add to their curve."""

    def diagnoses(self, pool: Pool, tabulate: Tabulate) -> list[Diagnosis]:
        """Give any checks to report in place of those of the regression and the representer."""


# Analyses


@runtime_checkable
class HasRowEffects(Protocol):
    def row_effect(self) -> Functional:
        """Give the m for which m(W, γ) is the row's own effect, whatever its weight in θ."""

    def unit_change(self, fitted: Fitted) -> tuple[np.ndarray, np.ndarray]:
        """Give a change of the outcome that raises each row's effect, and by how much it does."""


@runtime_checkable
class HasSensitivity(Protocol):
    def unexplained(self, fitted: Fitted, estimate: np.ndarray) -> np.ndarray:
        """Give the residuals whose variance is σ². `estimate` is θ̂ in each row's group."""

    def second_moments(self, fitted: Fitted, refine: bool) -> np.ndarray:
        """Give a debiased estimate of α² on each row."""

    def unadjusted_loss(self, fitted: Fitted, tilt: np.ndarray, mass: float, loss: float) -> float:
        """Put the Riesz `loss` of a fit without controls on the scale of the reported α̂."""
