"""What statsmodels' `summary_col` and maketables need of a result. Neither is imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from rieszreg.report.fits import read_facts
from rieszreg.report.latex_text import escape_latex


class TableInterop:
    """A mixin for results that have statsmodels' attributes, `outcome` and `table_facts`.

    `summary_col` takes its row names from `model.exog_names` and its column title from
    `model.endog_names`. maketables renames the index of `params` in place, so `params` must
    return a Series with an index of its own each time.
    """

    if TYPE_CHECKING:

        @property
        def table_facts(self) -> dict[str, str]: ...

    @property
    def default_model_infos(self) -> dict[str, Callable[[Any], str]]:
        """The rows that `summary_col` puts below the estimates."""

        def reader(name: str) -> Callable[[Any], str]:
            return lambda result: read_facts(result).get(name, "")

        return {name: reader(name) for name in read_facts(self)}

    @property
    def cov_type(self) -> str:
        """The kind of standard errors, which maketables shows as `se_type`."""
        return "cluster" if self.table_facts.get("Clusters") else "robust"

    def for_maketables(self, *, latex: bool = False) -> MaketablesView:
        """This result with its facts as rows of `maketables.ETable`.

        maketables escapes nothing, so pass `latex=True` for a table bound for LaTeX.
        """
        return MaketablesView(self, latex)


class MaketablesView:
    """A result under maketables' hooks, which it reads only from an object without `params`."""

    def __init__(self, result: Any, latex: bool) -> None:
        escape = _latex_for_maketables if latex else str
        columns = [result.params, result.bse, result.tvalues, result.pvalues]
        self.__maketables_coef_table__ = pd.DataFrame(
            np.column_stack([*columns, result.conf_int(alpha=0.05), result.conf_int(alpha=0.1)]),
            index=[escape(str(name)) for name in result.params.index],
            columns=["b", "se", "t", "p", "ci95l", "ci95u", "ci90l", "ci90u"],
        )
        facts = {escape(name): escape(value) for name, value in result.table_facts.items()}
        self._stats = {"N": int(result.nobs), "se_type": result.cov_type, **facts}
        self.__maketables_depvar__ = escape(result.outcome)
        self.__maketables_default_stat_keys__ = ["N", *facts]
        self.__maketables_vcov_info__ = {"vcov_type": result.cov_type, "clustervar": None}

    def __maketables_stat__(self, key: str) -> object:
        return self._stats.get(key)


def _latex_for_maketables(text: str) -> str:
    # maketables would rewrite a name with brackets as a level, and one with a colon as a product.
    escaped = escape_latex(text).replace("{[}", r"\lbrack{}").replace("{]}", r"\rbrack{}")
    return escaped.replace(":", r"\char58{}")
