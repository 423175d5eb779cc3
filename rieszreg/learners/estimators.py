"""A scikit-learn estimator as the regression."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.data import columns
from rieszreg.data.threads import allowed_threads, blas_threads
from rieszreg.dictionary.dictionary import counterfactual
from rieszreg.exceptions import RieszError
from rieszreg.learners.blocks import Block
from rieszreg.learners.folds import Split
from rieszreg.learners.nuisances import Changes


def _has_method(learner: Any, method: str) -> bool:
    """A stack hides some of its methods until it is fitted, but its class has them."""
    return hasattr(learner, method) or hasattr(type(learner), method)


def is_estimator(learner: Any) -> bool:
    methods = ("fit", "predict", "get_params")
    return not isinstance(learner, type) and all(_has_method(learner, name) for name in methods)


def check_learner(learner: Any) -> None:
    if not is_estimator(learner):
        raise RieszError(
            f"regression={learner!r} is not an estimator. Pass Lasso(), Dantzig() or a "
            "scikit-learn regressor, such as RandomForestRegressor()."
        )


def _parts(value: Any) -> Iterator[Any]:
    """An estimator and all that its parameters hold: steps, members, candidates and splitters."""
    if isinstance(value, type):
        return
    yield value
    if hasattr(value, "get_params"):
        value = value.get_params(deep=False)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)


def seeded_clone(learner: Any, seed: int) -> Any:
    """Make an unfitted copy, in which every `random_state` that was None is the seed."""
    from sklearn.base import clone

    model = clone(learner)
    for part in _parts(model):
        if hasattr(part, "get_params"):
            if part.get_params(deep=False).get("random_state", seed) is None:
                part.set_params(random_state=seed)
        elif getattr(part, "random_state", seed) is None:
            part.random_state = seed
    return model


def _passing_weights(pipeline: type) -> type:
    """A pipeline class whose `fit` takes `sample_weight`, as stacks and searches expect."""

    def fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        last_step = self.steps[-1][0]
        options = {} if sample_weight is None else {f"{last_step}__sample_weight": sample_weight}
        return pipeline.fit(self, X, y, **options)  # type: ignore[attr-defined]

    return type(pipeline.__name__, (pipeline,), {"fit": fit})


def fit_with_weights(
    model: Any, features: pd.DataFrame, target: np.ndarray, weights: np.ndarray | None
) -> None:
    """Fit a clone in place, so that any weights reach each estimator in it that predicts."""
    from sklearn import config_context
    from sklearn.pipeline import Pipeline

    if weights is None:
        model.fit(features, target)
        return
    for part in _parts(model):
        if isinstance(part, Pipeline):
            part.__class__ = _passing_weights(type(part))
    try:
        # Under metadata routing, each part would have to ask for the weights.
        with config_context(enable_metadata_routing=False):
            model.fit(features, target, sample_weight=weights)
    except TypeError as error:
        if not re.search("sample.weight", str(error)):
            raise
        raise RieszError(
            f"{type(model).__name__} cannot take sampling weights ({error}). Use estimators whose "
            "fit() has sample_weight, such as a random forest or gradient boosting."
        ) from error


def feature_names(names: Sequence[str]) -> list[str]:
    """Make names that boosting libraries accept, and that stay distinct once words are joined."""
    distinct: dict[str, str] = {}
    for name in names:
        name = re.sub(r'[][<>{}:,"]+', "_", name)
        while re.sub(r"\s", "_", name) in distinct:
            name += str(len(distinct))
        distinct[re.sub(r"\s", "_", name)] = name
    return list(distinct.values())


def _features(block: Block, changes: Changes) -> pd.DataFrame:
    dictionary, n = block.dictionary, block.n
    changed = counterfactual(block.rows, changes, dictionary.reads, n)
    matrices = [term.matrix(changed) for term in dictionary.features] or [np.ones((1, n))]
    names = feature_names([name for term in dictionary.features for name in term.names()] or ["1"])
    return pd.DataFrame(np.concatenate(matrices).T, columns=names)


@contextmanager
def _blaming(learner: Any, action: str) -> Iterator[None]:
    try:
        yield
    except RieszError:
        raise
    except (ValueError, AttributeError) as error:
        raise RieszError(f"{type(learner).__name__} could not {action} a fold: {error}") from error


class EstimatorFunction:
    """Each fold has a seeded clone of the estimator, fitted on its training rows.

    `targets` names one column for all folds, or one for each.
    """

    def __init__(
        self, learner: Any, block: Block, targets: Sequence[str], split: Split, seed: int
    ) -> None:
        from sklearn.base import is_classifier

        self.classifies = is_classifier(learner)
        y = columns.numbers(block.rows[targets[0]])
        self.values = np.unique(y)
        if self.classifies and (len(self.values) != 2 or not _has_method(learner, "predict_proba")):
            raise RieszError(
                f"{type(learner).__name__} is a classifier, which needs predict_proba and an "
                f"outcome with two values; this one has {len(self.values):,}. Use a regressor."
            )
        features = _features(block, {})
        self.models = []
        for k, train in enumerate(split.train[:, split.fold]):
            y = columns.numbers(block.rows[targets[k % len(targets)]])
            target = (y == self.values[-1]).astype(int) if self.classifies else y
            model = seeded_clone(learner, seed + k)
            weights = None if block.weights is None else block.weights[train]
            with _blaming(learner, "be fitted on"), blas_threads(allowed_threads()):
                fit_with_weights(model, features[train], target[train], weights)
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

    def held_out(self, block: Block, fold: np.ndarray) -> Callable[[Changes], np.ndarray]:
        def f(changes: Changes) -> np.ndarray:
            features, values = _features(block, changes), np.empty(block.n)
            for k in np.unique(fold):
                values[fold == k] = self._predict(self.models[k], features[fold == k])
            return values

        return f

    def by_fold(self, block: Block, changes: Changes) -> np.ndarray:
        features = _features(block, changes)
        return np.array([self._predict(model, features) for model in self.models])
