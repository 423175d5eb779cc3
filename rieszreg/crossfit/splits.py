"""How a study's rows are split: strata, clusters kept whole, and the number of repeats."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rieszreg.crossfit.passes import Learners
from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.basis import Term
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.factors import Factor
from rieszreg.exceptions import ClustersError, DataError
from rieszreg.learners.folds import Split, combine, draw_split
from rieszreg.limits import MAX_FOLDS, PILOT_ROWS
from rieszreg.plan import Choice

REPEATS = 5
_AMPLE_ROWS_PER_COLUMN = 50  # with fewer, the split moves even a large sample's estimates


class Learning(NamedTuple):
    """The options that say how to split and what to learn with."""

    folds: int | str
    repeats: int
    learners: Learners

    def splits(self, study: Study) -> list[Split]:
        """Draw the splits. `folds` is their number, or the column of one that the user gave."""
        folds, n = self.folds, study.sample.n
        if isinstance(folds, str):
            return [_given_split(study, folds)]
        units = min((int(cluster.max()) + 1 for cluster in study.clusters), default=n)
        if units < folds:
            kind, error = ("clusters", ClustersError) if study.clusters else ("rows", DataError)
            raise error(
                f"There are more folds ({folds}) than {kind} ({units}). Pass folds={units} "
                f"or fewer, though so few {kind} say little about the noise."
            )
        stratum = combine([*study.arm_codes.values(), *study.strata], n)
        rng = np.random.default_rng(self.learners.seed)
        splits = [draw_split(stratum, study.clusters, folds, rng) for _ in range(self.repeats)]
        if not all(split.train.any(axis=1).all() for split in splits):
            raise DataError(
                "Some rows share a cluster with every other fold, which leaves nothing to train "
                "on. Cluster one way, by the coarser variable."
            )
        return splits


def automatic_repeats(study: Study, from_all_rows: bool) -> Choice:
    """One split is enough where the estimates come `from_all_rows`, so that it only measures their
    noise, or where its own noise is small beside the sample's."""
    n = study.sample.n
    large = n >= max(PILOT_ROWS, _AMPLE_ROWS_PER_COLUMN * study.dictionary.size)
    is_dear = n >= 10 * PILOT_ROWS or study.dictionary.surface is not None
    if from_all_rows:
        count, reason = 1, "The estimates come from all rows, and the split only measures noise."
    elif large or is_dear:
        count, reason = 1, "More splits would take long, and gain little."
    else:
        count, reason = REPEATS, "The split would move the estimates."
    return Choice("Repeats", str(count), reason, "repeats=")


def _within_one_cluster(term: Term, pilot: Rows, cluster: np.ndarray) -> np.ndarray:
    """Give the rows whose level of a factor, or whose dummy, occurs in a single cluster."""
    (factor,) = term.factors
    if factor.levels is None and factor.width != 1:
        return np.zeros(len(cluster), bool)
    if factor.levels is not None:
        level = factor.codes(pilot)
    else:
        values = factor.evaluate(pilot)[0]
        level = (values != values[0]).astype(int)
        if not level.any() or np.ptp(values[level == 1]) > 0:  # it is no dummy
            return np.zeros(len(cluster), bool)
    example = np.zeros(level.max() + 1, cluster.dtype)
    example[level] = cluster
    return (np.bincount(level, cluster != example[level]) == 0)[level]


def cluster_dummies(dictionary: Dictionary, pilot: Rows, cluster: np.ndarray) -> list[Term]:
    """Give the terms that tell clusters apart, if they do so for most rows. A held-out cluster
    would have no coefficient for its own dummy, so such clusters cannot be kept whole."""
    terms = [term for term in dictionary.static.terms if len(term.factors) == 1]
    covered = {term: _within_one_cluster(term, pilot, cluster) for term in terms}
    if not covered or np.any(list(covered.values()), axis=0).mean() < 0.5:
        return []
    return [term for term, rows in covered.items() if rows.any()]


def cluster_slopes(dictionary: Dictionary, pilot: Rows, cluster: np.ndarray) -> list[Term]:
    """Give the terms that hold a slope for each cluster, as C(state):year does. Fixed effects take
    the place of the clusters' dummies, but not of these."""

    def tells_apart(factor: Factor) -> bool:
        if factor.levels is None:
            return False
        return _within_one_cluster(Term((factor,)), pilot, cluster).mean() >= 0.5

    products = (term for term in dictionary.static.terms if len(term.factors) > 1)
    return [term for term in products if any(map(tells_apart, term.factors))]


def _given_split(study: Study, name: str) -> Split:
    values = study.sample.column(name)
    labels = columns.levels(values)
    if not 2 <= len(labels) <= MAX_FOLDS:
        raise DataError(f"folds={name!r} has {len(labels):,} labels, and needs 2 to {MAX_FOLDS}.")
    fold = columns.codes(values, labels)
    if len(study.clusters) > 1:
        raise DataError(
            f"folds={name!r} cannot keep two kinds of cluster apart. Pass a number of folds."
        )
    for cluster in study.clusters:
        if combine([cluster, fold], len(fold)).max() > cluster.max():
            raise DataError(
                f"folds={name!r} splits a cluster, so a fit would see rows related to those it "
                "is scored on. Give each cluster one fold, or pass a number of folds."
            )
    return Split.leave_one_out(fold, len(labels))
