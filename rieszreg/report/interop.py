"""Read results of other packages, and let their table makers read ours."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.estimand.registry import Phrase
from rieszreg.exceptions import RieszError
from rieszreg.limits import MOST_NAMED
from rieszreg.report.escape import escape_latex, listed
from rieszreg.report.tabular import Span

FIXED_EFFECTS = " fixed effects"  # it follows a factor's name among the facts
ROBUST = "robust to heteroskedasticity"

_OUTCOME_PATHS = ["outcome", "model.endog_names", "model.dependent.vars", "model.dependent.cols"]
_COLUMNS = ["estimate", "se", "pvalue", "lower", "upper"]
_KINDS_OF_ERRORS = {
    "clustered": r"cluster.*|crv.*",
    "classical": r"nonrobust|unadjusted|homoskedastic|iid",
    ROBUST: r"hc\d|robust|hetero.*",
    "Newey–West": r"hac|nw|hac-panel",
    "Driscoll–Kraay": r"dk|driscoll-kraay|hac-groupsum",
    "robust to autocorrelation": r"kernel|autocorrelation.*",
}


class TableColumn(NamedTuple):
    """A column of a table shows one result, with what a reader needs to judge it.

    `estimates` has the columns estimate, se, pvalue, lower and upper. A column `interval` names
    intervals that do not follow from the first two, and `adjusted` holds adjusted p-values.
    """

    estimates: pd.DataFrame
    outcome: str
    facts: dict[str, str]
    errors: str = ""  # how they were computed, such as "clustered"
    clusters: Sequence[str] = ()  # the variables, where they are known
    dummies: Sequence[str] = ()  # factors that it holds fixed without absorbing them
    first_stage: pd.DataFrame | None = None
    instrumented: str = ""  # the outcome of the first stage
    cautions: Sequence[str] = ()
    phrases: Mapping[str, Phrase | None] = {}  # for each call of its formula
    names_effects: bool = True  # whether its facts and dummies list all that it holds fixed
    title: str = ""
    span: Span | str = ""  # a title that it shares with its neighbours


def read_columns(result: Any, position: int, alpha: float) -> list[TableColumn]:
    """Read a result, with intervals at level 1 − alpha. Each of its outcomes gets a column."""
    if hasattr(result, "_table_columns"):
        return result._table_columns(alpha)
    if hasattr(result, "all_fitted_models"):
        return [_read_pyfixest(each, alpha) for each in result.to_list()]
    if hasattr(result, "_fixef"):
        return [_read_pyfixest(result, alpha)]
    errors = _find(result, "bse", "std_errors")
    if errors is None or not all(hasattr(result, x) for x in ("params", "pvalues", "conf_int")):
        remedy = "Pass results of rieszreg, statsmodels, linearmodels or pyfixest."
        if hasattr(result, "fit"):
            remedy = "Call its fit() first."
        kind = type(result).__name__
        raise RieszError(f"Result {position} is a {kind}, which has no estimates. {remedy}")
    if np.ndim(result.params) != 1:
        raise RieszError(
            f"Result {position} has several equations: its params have the shape "
            f"{np.shape(result.params)}. Pass one result per equation."
        )
    return [_read_statsmodels(result, alpha)]


def read_facts(result: Any) -> dict[str, str]:
    """Give the rows that go below the estimates."""
    nobs = _find(result, "nobs", "model.nobs")
    facts = {} if nobs is None else {"Observations": f"{int(nobs):,}"}
    if hasattr(result, "table_facts"):
        return facts | {str(name): str(value) for name, value in result.table_facts.items()}
    if hasattr(result, "model"):
        facts["Method"] = type(result.model).__name__
    return facts


def read_estimates(result: Any, alpha: float) -> pd.DataFrame:
    """Read the estimates of a result that has the names of statsmodels or linearmodels."""
    level = {"alpha": alpha} if hasattr(result, "bse") else {"level": 1 - alpha}
    errors = _find(result, "bse", "std_errors")
    values = np.column_stack([result.params, errors, result.pvalues, result.conf_int(**level)])
    # A statsmodels fit on arrays keeps the names on its model.
    names = _find(result, "params.index", "model.data.param_names")
    if names is None or callable(names) or len(names) != len(values):
        names = [f"x{number + 1}" for number in range(len(values))]
    return pd.DataFrame(values.astype(float), list(map(str, names)), _COLUMNS)


def _read_statsmodels(result: Any, alpha: float) -> TableColumn:
    """Read a result of statsmodels, or of linearmodels, which keeps most of its names."""
    estimates, facts = read_estimates(result, alpha), read_facts(result)
    outcomes = _find(result, *_OUTCOME_PATHS)
    outcome = "" if outcomes is None else ", ".join(map(str, np.atleast_1d(outcomes)))
    errors = _kind(_find(result, "cov_type", "_cov_type"))
    if hasattr(result, "table_facts") or facts.get("Method") == "QuantReg":
        errors = ""  # QuantReg says "nonrobust" whatever it computed
    elif errors == ROBUST and _find(result, "model.cov_struct") is not None:
        errors = "clustered"  # by the groups of a GEE
    clusters = _clusters(result) if errors == "clustered" else []
    facts |= _cluster_counts(ways.nunique() for ways in clusters)
    facts |= {name + FIXED_EFFECTS: "Yes" for name in _panel_effects(result)}
    names = [ways.name for ways in clusters if isinstance(ways.name, str)]
    names = names if len(names) == len(clusters) else []
    column = TableColumn(estimates, outcome, facts, errors, names, _dummies(estimates.index))
    treatments, instruments = (_find(result, f"model.{x}.cols") for x in ("endog", "instruments"))
    if not instruments or len(treatments) != 1:
        return column
    stage = result.first_stage.individual[treatments[0]]
    slopes = stage.params[instruments].to_numpy()
    wald = slopes @ np.linalg.solve(stage.cov.loc[instruments, instruments], slopes)
    first = TableColumn(read_estimates(stage, alpha).loc[instruments], treatments[0], {}, errors)
    return _with_first_stage(column, first, wald / len(instruments))


def _clusters(result: Any) -> list[pd.Series]:
    """Give the rows' clusters for each way of clustering, under its name if that is known."""
    options = _find(result, "cov_kwds", "cov_config") or {}
    groups = options.get("groups", options.get("clusters"))
    if groups is None:  # a panel result of linearmodels keeps them on its covariance
        groups = _find(result, "_deferred_cov.__self__._clusters", "model.groups")
    if groups is None:
        return []
    ways = [column for _, column in pd.DataFrame(groups).items()]
    index = _find(result, "model.dependent.index")
    for level in index.names if isinstance(index, pd.MultiIndex) else []:
        codes = pd.factorize(index.get_level_values(level))[0]
        ways = [w.rename(level) if np.array_equal(pd.factorize(w)[0], codes) else w for w in ways]
    return ways


def _panel_effects(result: Any) -> list[str]:
    """Name the effects that a result of linearmodels absorbs."""
    absorbed = _find(result, "model._absorb")
    if isinstance(absorbed, pd.DataFrame):
        return [str(name) for name in absorbed.select_dtypes("category")]
    included = _find(result, "included_effects")
    if not included:
        return []
    entity, time = result.model.dependent.index.names
    names = [entity or "Entity"] * ("Entity" in included) + [time or "Time"] * ("Time" in included)
    return [*map(str, names), *map(str, _find(result, "model._other_effect_cats.vars") or [])]


def _read_pyfixest(result: Any, alpha: float) -> TableColumn:
    """pyfixest has no public names for a fit's facts. These are the ones its `etable` reads."""
    parts = [result.coef(), result.se(), result.pvalue(), result.confint(alpha=alpha)]
    estimates = pd.DataFrame(np.column_stack(parts), list(result.coef().index), _COLUMNS)
    errors = _kind(result._vcov_type_detail)
    clusters = (result._clustervar or []) if errors == "clustered" else []
    method = {"feols": "OLS", "fepois": "Poisson"}.get(result._method, result._method)
    facts = {"Observations": f"{int(result._N):,}", "Method": "2SLS" if result._is_iv else method}
    # Its own count is the least over the ways. A lean fit keeps nothing else.
    groups = _find(result, "_cluster_df")
    if errors == "clustered":  # both outlast a change to other errors
        least = np.atleast_1d(result._G)[:1]
        facts |= _cluster_counts(least if groups is None else groups[clusters].nunique())
    effects = [name.strip() for name in (result._fixef or "").split("+")]
    facts |= {name + FIXED_EFFECTS: "Yes" for name in effects if name}
    dummies = _dummies(estimates.index)
    column = TableColumn(estimates, result._depvar, facts, errors, clusters, dummies)
    if method == "did2s":  # it keeps only its second stage, whose outcome is a residual
        column = column._replace(outcome=column.outcome.removesuffix("_hat"), names_effects=False)
    stage = _find(result, "_model_1st_stage")
    if stage is None:
        return column
    first = _read_pyfixest(stage, alpha)
    rows = first.estimates.drop(estimates.index, errors="ignore")
    # vcov() changes the second stage alone.
    if (first.errors, first.clusters) != (errors, clusters):
        kind = listed([first.errors, " and ".join(first.clusters)], " by ")
        column = column._replace(cautions=[f"The first stage and its F have other errors: {kind}."])
    return _with_first_stage(column, first._replace(estimates=rows), result._f_stat_1st_stage)


def _with_first_stage(column: TableColumn, stage: TableColumn, statistic: float) -> TableColumn:
    """Add a first stage, whose estimates are those of the instruments alone."""
    rows = stage.estimates.rename(lambda instrument: f"effect of {instrument} on {stage.outcome}")
    # With one instrument, the robust F is the effective F, and so shares a line with ours.
    effective = len(rows) == 1 and stage.errors != "classical"
    facts = column.facts | {"First-stage F" + " (effective)" * effective: f"{statistic:,.1f}"}
    facts["Instruments"] = f"{len(rows):,}"
    shown = rows if len(rows) <= MOST_NAMED else None
    return column._replace(facts=facts, instrumented=stage.outcome, first_stage=shown)


def _kind(covariance: object) -> str:
    """Say how errors were computed, given a package's name for it."""
    name = str(covariance or "")
    kinds = (kind for kind, own in _KINDS_OF_ERRORS.items() if re.fullmatch(own, name.lower()))
    return next(kinds, name)


def _cluster_counts(counts: Iterable[int]) -> dict[str, str]:
    shown = " and ".join(f"{count:,}" for count in counts)
    return {"Clusters": shown} if shown else {}


def _dummies(names: Iterable[str]) -> list[str]:
    """Name the factors that have coefficients of their own, such as "C(year)[T.1981]".

    pyfixest's i() writes that "year::1981".
    """
    pattern = r"(?:C\((\w+)[^\[]*\)|(\w+))(?:\[[^\]]*\]|::[^:]+)"
    found = (re.fullmatch(pattern, name) for name in names)
    return [match[1] or match[2] for match in found if match]


class TableInterop:
    """This mixin serves results that have statsmodels' attributes, `outcome` and `table_facts`.

    `summary_col` takes its row names from `model.exog_names` and its column title from
    `model.endog_names`. maketables renames the index of `params` in place, so `params` must
    return a Series with an index of its own each time.
    """

    @property
    def default_model_infos(self) -> dict[str, Callable[..., str]]:
        """These are the rows that `summary_col` puts below the estimates."""
        facts = read_facts(self)
        return {name: lambda fit, name=name: read_facts(fit).get(name, "") for name in facts}

    @property
    def cov_type(self: Any) -> str:
        """This is the kind of standard errors, which maketables shows as `se_type`."""
        return "cluster" if self.table_facts.get("Clusters") else "robust"

    def for_maketables(self: Any, *, latex: bool = False) -> SimpleNamespace:
        """Give this result with its facts as rows of `maketables.ETable`.

        maketables escapes nothing, so pass `latex=True` for a table bound for LaTeX.

        Args:
            latex: Whether to escape its labels for LaTeX.

        Returns:
            An object that maketables reads.

        Examples:
            >>> maketables.ETable([ols, result.for_maketables()])
        """
        escape = _latex_for_maketables if latex else str
        columns = [self.params, self.bse, self.tvalues, self.pvalues]
        estimates = pd.DataFrame(
            np.column_stack([*columns, self.conf_int(alpha=0.05), self.conf_int(alpha=0.1)]),
            index=[escape(str(name)) for name in self.params.index],
            columns=["b", "se", "t", "p", "ci95l", "ci95u", "ci90l", "ci90u"],
        )
        facts = {escape(name): escape(value) for name, value in self.table_facts.items()}
        # maketables reads these hooks only from an object without `params`.
        return SimpleNamespace(
            __maketables_coef_table__=estimates,
            __maketables_stat__={"N": int(self.nobs), "se_type": self.cov_type, **facts}.get,
            __maketables_depvar__=escape(self.outcome),
            __maketables_default_stat_keys__=["N", *facts],
            __maketables_vcov_info__={"vcov_type": self.cov_type, "clustervar": None},
        )


def _find(result: Any, *paths: str) -> Any:
    """Give the first of these dotted attributes that exists, or None."""
    for path in paths:
        with suppress(AttributeError):
            return attrgetter(path)(result)
    return None


def _latex_for_maketables(text: str) -> str:
    # maketables would rewrite a name with brackets as a level, and one with a colon as a product.
    escaped = escape_latex(text).replace("{[}", r"\lbrack{}").replace("{]}", r"\rbrack{}")
    return escaped.replace(":", r"\char58{}")
