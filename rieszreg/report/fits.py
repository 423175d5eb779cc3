"""Read what a table needs from a result of ours, of statsmodels or of linearmodels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from rieszreg.exceptions import RieszError

ESTIMATE_COLUMNS = ["estimate", "se", "pvalue", "lower", "upper"]


@dataclass(frozen=True)
class Fit:
    """One column of a table."""

    estimates: pd.DataFrame
    outcome: str
    facts: dict[str, str]


def read_fit(result: Any, position: int, alpha: float) -> Fit:
    if not _has(result, "params", "pvalues", "conf_int") or not (
        _has(result, "bse") or _has(result, "std_errors")
    ):
        remedy = (
            "Call its fit() first."
            if hasattr(result, "fit")
            else "Pass results of rieszreg, statsmodels or linearmodels."
        )
        raise RieszError(
            f"Result {position} is a {type(result).__name__}, which has no estimates. {remedy}"
        )
    if np.ndim(result.params) != 1:
        raise RieszError(
            f"Result {position} has several equations: its params have the shape "
            f"{np.shape(result.params)}. Pass one result per equation."
        )
    if _has(result, "bse"):
        errors, limits = result.bse, result.conf_int(alpha=alpha)
    else:
        errors, limits = result.std_errors, result.conf_int(level=1 - alpha)
    values = np.column_stack([result.params, errors, result.pvalues, limits]).astype(float)
    estimates = pd.DataFrame(values, index=_row_names(result), columns=ESTIMATE_COLUMNS)
    return Fit(estimates, _outcome(result), read_facts(result))


def read_facts(result: Any) -> dict[str, str]:
    """The rows that go below the estimates."""
    nobs = _find(result, "nobs", "model.nobs")
    facts = {} if nobs is None else {"Observations": f"{int(nobs):,}"}
    if _has(result, "table_facts"):
        return facts | {str(name): str(value) for name, value in result.table_facts.items()}
    if clusters := _cluster_counts(result):
        facts["Clusters"] = clusters
    if _has(result, "model"):
        facts["Method"] = type(result.model).__name__
    return facts


def _row_names(result: Any) -> list[str]:
    # A statsmodels fit on arrays keeps the names on its model.
    names = _find(result, "params.index", "model.data.param_names")
    if names is None or callable(names) or len(names) != len(result.params):
        names = [f"x{number + 1}" for number in range(len(result.params))]
    return [str(name) for name in names]


def _outcome(result: Any) -> str:
    found = _find(
        result, "outcome", "model.endog_names", "model.dependent.vars", "model.dependent.cols"
    )
    if found is None:
        return ""
    return found if isinstance(found, str) else ", ".join(map(str, found))


def _cluster_counts(result: Any) -> str:
    """The number of clusters, one count for each way of clustering."""
    if not str(_find(result, "cov_type")).lower().startswith("cluster"):
        return ""
    options = _find(result, "cov_kwds", "cov_config") or {}
    groups = options.get("groups", options.get("clusters"))
    if groups is None:
        return ""
    return ", ".join(f"{count:,}" for count in pd.DataFrame(np.asarray(groups)).nunique())


def _has(result: Any, *names: str) -> bool:
    return all(hasattr(result, name) for name in names)


def _find(result: Any, *paths: str) -> Any:
    """The first of these dotted attributes that exists, or None."""
    for path in paths:
        found = result
        for name in path.split("."):
            found = getattr(found, name, None)
        if found is not None:
            return found
    return None
