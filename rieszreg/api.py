"""The public entry points."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Never

from rieszreg.data.threads import blas_threads
from rieszreg.estimation.clustering import estimate_clustered
from rieszreg.estimation.trimming import trimmed
from rieszreg.exceptions import RieszError, SizeError
from rieszreg.learners.selectors import Balancing, Lava, Selector
from rieszreg.results.portable import Portable
from rieszreg.results.results import Results, callers_names
from rieszreg.specification.absorbing import absorbing
from rieszreg.specification.binding import bind
from rieszreg.specification.dependence import HAC, Conley
from rieszreg.specification.options import Options, unknown_option
from rieszreg.specification.specification import Specification


class DML(Portable):
    """It binds a formula to its data. `fit()` gives the results."""

    def __init__(self, specification: Specification) -> None:
        self._specification = specification

    @classmethod
    def from_formula(
        cls,
        formula: str,
        data: Any,
        *,
        cluster: Any = None,
        weights: Any = None,
        strata: Any = None,
        vcov: HAC | Conley | None = None,
        missing: str = "drop",
        trim: float | bool | None = None,
        dictionary: str = "auto",
        folds: Any = 5,
        repeats: int | str = "auto",
        seed: int = 0,
        riesz: Selector | None = None,
        regression: Any = None,
        context: Mapping[str, Any] | None = None,
        max_columns: int = 8_000,
        progress: bool | str = "auto",
        **unknown: Never,
    ) -> DML:
        """Read a formula and its data.

        Args:
            formula: `"outcome ~ functionals | controls"`, and then any `| fixed effects`. It is
                code, so never pass untrusted text.
            data: A pandas, polars, pyarrow or Dask frame, or a dict of columns.
            cluster: A column name or an array, or a list of two for two-way clusters. `"a^b"` has
                a cluster for each pair. In a panel the default is the absorbed column that gives
                the largest errors, which `False` turns off.
            weights: Sampling weights, as a column name or an array. Their scale does not matter.
            strata: A survey's strata, as a column name or an array. `cluster` then gives the
                sampling units, whose numbers may restart in each stratum.
            vcov: `HAC("month")` for time series, or `Conley("lat", "lon", km=100)` for maps.
            missing: `"drop"` rows with a missing value in a used column, or `"raise"`.
                `"indicator"` keeps those that lack only controls, with a dummy for each gap.
                `"weight"` keeps those that lack only the outcome, and estimates for everyone.
            trim: Drop the rows whose cross-fitted chance of an arm is below this cut-off, which
                changes the target. `True` picks the cut-off with the smallest variance.
            dictionary: `"auto"` adds products with the treatment, lets continuous controls bend,
                and searches for the ways in which controls act together. `"additive"` omits the
                search, and `"linear"` the bends too. `"as_written"` adds nothing.
            folds: The number of folds, or the name of a column of fold labels.
            repeats: How many splits to average. `"auto"` is five where the split moves an estimate,
                as for a curve on small data, and otherwise one.
            seed: Fixes the splits and any learner's randomness.
            riesz: By default, the representer is the weights that balance the sample. `Lasso()`
                and `Dantzig()` are the cross-fitted estimators of the paper.
            regression: By default, a lasso with a ridge part where that predicts better. It may be
                `Lasso()`, `Dantzig()` or a scikit-learn estimator.
            context: Names for the formula, beyond the caller's own.
            max_columns: The largest dictionary to build.
            progress: `"auto"` shows a bar after two seconds, in terminals and notebooks.

        Returns:
            The model, not yet fitted.

        Examples:
            >>> DML.from_formula("y ~ ate(d) | x", data, cluster="school").fit()
        """
        for name in unknown:
            raise unknown_option(name, _OPTIONS)
        if isinstance(data, str) and not isinstance(formula, str):
            raise RieszError("The formula comes first and the data second: swap them.")
        if context is not None and not isinstance(context, Mapping):
            raise RieszError(f"context= must be a dict of names, not {type(context).__name__}.")
        options = Options(
            missing=missing,
            dictionary=dictionary,
            folds=folds,
            repeats=repeats,
            seed=seed,
            riesz=Balancing() if riesz is None else riesz,
            regression=Lava() if regression is None else regression,
            max_columns=max_columns,
            progress=progress,
            trim=trim,
        )
        names = {"context": context or {}, "caller": callers_names()}
        design = {"cluster": cluster, "weights": weights, "strata": strata, "vcov": vcov}
        return cls(bind(formula, data, options, **design, **names))

    @blas_threads(1)
    def fit(self) -> Results:
        """Cross-fit the regression and the representer."""
        try:
            # The fit works on a copy, so that the model keeps none of what it caches.
            specification = trimmed(absorbing(replace(self._specification)))
            return Results(*estimate_clustered(specification))
        except MemoryError as error:
            raise SizeError(
                f"The fit ran out of memory ({error}). Move factors with many levels to a third "
                "part, as in 'y ~ plr(d) | x | firm', use fewer controls, or pass a Dask frame."
            ) from None


def dml(formula: str, data: Any, **options: Any) -> Results:
    """Estimate each functional θ = E[m(W, γ)] in a formula, by m(W, γ̂) + α̂·(Y − γ̂).

    This is `DML.from_formula(formula, data, **options).fit()`; the options are described there.

    Args:
        formula: `"outcome ~ functionals | controls"`, and then any `| fixed effects`.
        data: A pandas, polars, pyarrow or Dask frame, or a dict of columns.
        **options: Those of `DML.from_formula`, such as `cluster=` and `weights=`.

    Returns:
        The estimates, with their tests, plots and diagnostics.

    Examples:
        >>> dml("y ~ ate(d) | x1 + x2 + bs(x3)", data).summary()
    """
    return DML.from_formula(formula, data, **options).fit()


_PARAMETERS = list(inspect.signature(DML.from_formula).parameters.values())[:-1]
_OPTIONS = [each.name for each in _PARAMETERS if each.kind is each.KEYWORD_ONLY]
# So that help() and a notebook's completion list the options.
dml.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    _PARAMETERS, return_annotation="Results"
)
