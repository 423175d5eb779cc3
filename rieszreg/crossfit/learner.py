"""A scikit-learn estimator as the regression."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.crossfit.evaluation import Evaluated, apply_pieces
from rieszreg.crossfit.folds import Split
from rieszreg.crossfit.task import Task
from rieszreg.data import columns
from rieszreg.data.columns import Rows
from rieszreg.dictionary.dictionary import Dictionary, counterfactual
from rieszreg.exceptions import RieszError


def check_learner(learner: Any) -> None:
    if isinstance(learner, type) or not all(
        hasattr(learner, method) for method in ("fit", "predict", "get_params")
    ):
        raise RieszError(
            f"regression={learner!r} is not an estimator. Pass Lasso(), Dantzig() or a "
            "scikit-learn regressor, such as RandomForestRegressor()."
        )


def _weight_keyword(learner: Any) -> str:
    """The argument of `fit` that reaches the final estimator as its weights."""
    from sklearn.utils.validation import has_fit_parameter

    if steps := getattr(learner, "steps", None):
        return f"{steps[-1][0]}__{_weight_keyword(steps[-1][1])}"
    if has_fit_parameter(learner, "sample_weight"):
        return "sample_weight"
    if getattr(learner, "regressor", None) is not None:  # one that transforms the target
        return _weight_keyword(learner.regressor)
    if hasattr(learner, "scoring") and hasattr(learner, "estimator"):  # a grid search passes it on
        return _weight_keyword(learner.estimator)
    raise RieszError(
        f"{type(learner).__name__} cannot take sampling weights. Use an estimator whose fit() has "
        "sample_weight, such as a random forest or gradient boosting."
    )


def _features(dictionary: Dictionary, rows: Rows, changes: Mapping[str, Any]) -> pd.DataFrame:
    n = columns.length(rows)
    changed = counterfactual(rows, changes, dictionary.reads, n)
    matrices = [term.matrix(changed) for term in dictionary.features] or [np.ones((1, n))]
    # Some boosting libraries refuse brackets and colons in names.
    names = pd.Index([name for term in dictionary.features for name in term.names()] or ["1"])
    names = names.str.replace(r'[][<>{}:,"]+', "_", regex=True)
    names = names.where(~names.duplicated(), names + pd.RangeIndex(len(names)).astype(str))
    return pd.DataFrame(np.concatenate(matrices).T, columns=names)


@contextmanager
def _blaming(learner: Any, action: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RieszError(f"{type(learner).__name__} could not {action} a fold: {error}") from error


class FoldLearners:
    """A seeded clone of the estimator for each fold, fitted on the fold's training rows."""

    def __init__(
        self, learner: Any, task: Task, rows: Rows, outcome: int, split: Split, seed: int
    ) -> None:
        from sklearn.base import clone, is_classifier

        self.task, self.rows, self.split = task, rows, split
        self.classifies = is_classifier(learner)
        y = columns.numbers(rows[task.outcomes[outcome]])
        self.values = np.unique(y)
        if self.classifies and (len(self.values) != 2 or not hasattr(learner, "predict_proba")):
            raise RieszError(
                f"{type(learner).__name__} is a classifier, which needs predict_proba and an "
                f"outcome with two values; this one has {len(self.values):,}. Use a regressor."
            )
        target = (y == self.values[-1]).astype(int) if self.classifies else y
        weighting = {} if task.weight is None else {_weight_keyword(learner): rows[task.weight]}
        features = _features(task.dictionary, rows, {})
        self.models = []
        for k, train in enumerate(split.train[:, split.fold]):
            model = clone(learner)
            unseeded = [
                name
                for name, value in model.get_params().items()
                if name.rpartition("__")[2] == "random_state" and value is None
            ]
            model.set_params(**dict.fromkeys(unseeded, seed + k))
            options = {keyword: weights[train] for keyword, weights in weighting.items()}
            with _blaming(learner, "be fitted on"):
                model.fit(features[train], target[train], **options)
            self.models.append(model)

    def _predict(self, model: Any, features: pd.DataFrame) -> np.ndarray:
        with _blaming(model, "predict on"):
            if self.classifies:
                values = model.predict_proba(features) @ self.values[model.classes_]
            else:
                values = np.ravel(model.predict(features))
            if not np.isfinite(values).all():
                raise ValueError("some predictions are missing or infinite. Check its settings.")
        return values

    def held_out(self, changes: Mapping[str, Any]) -> np.ndarray:
        features = _features(self.task.dictionary, self.rows, changes)
        values = np.empty(len(features))
        for k, model in enumerate(self.models):
            own = self.split.fold == k
            values[own] = self._predict(model, features[own])
        return values

    def by_fold(self, rows: Rows) -> np.ndarray:
        features = _features(self.task.dictionary, rows, {})
        return np.array([self._predict(model, features) for model in self.models])

    def evaluate(self, problem: int, effects: Mapping[int, bool]) -> Evaluated:
        observed = self.held_out({})
        found: Evaluated = {(problem, "observed", 0): observed}
        for effect, keep in effects.items():
            pieces = self.task.effects[effect].pieces(self.rows)
            values = (self.held_out(p.changes) if p.changes else observed for p in pieces)
            apply_pieces(found, (problem, effect), pieces, values, keep)
        return found
