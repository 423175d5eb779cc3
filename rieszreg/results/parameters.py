"""A table of estimates with statsmodels' names. Every kind of result is one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from rieszreg.estimand.labels import Label
from rieszreg.exceptions import RieszError
from rieszreg.inference import hypotheses
from rieszreg.inference.hypotheses import JointTest
from rieszreg.inference.intervals import Inference
from rieszreg.inference.scales import SCALES
from rieszreg.report.canvas import Canvas
from rieszreg.report.interop import ROBUST, TableColumn, TableInterop, read_estimates, read_facts
from rieszreg.report.names import Namer
from rieszreg.report.plots import plot_forest
from rieszreg.report.summary import Summarized, Summary
from rieszreg.results.description import Description
from rieszreg.results.portable import Portable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from statsmodels.stats.contrast import ContrastResults

_DELTA_METHOD = "Standard errors are by the delta method."


class Names(NamedTuple):
    """What statsmodels' tools read from `results.model`."""

    formula: str
    endog_names: str
    exog_names: list[str]


class Parameters(Portable, Summarized, TableInterop):
    """It holds k estimates from n rows, with their joint covariance V."""

    def __init__(
        self,
        labels: list[Label],
        inference: Inference,
        scores: Callable[[], np.ndarray],
        description: Description,
    ) -> None:
        self._labels, self._inference = labels, inference
        self._scores, self._description = scores, description
        self._names = [label.text for label in labels]

    def _series(self, values: np.ndarray) -> pd.Series:
        return pd.Series(values, index=self._names, copy=True)

    @property
    def params(self) -> pd.Series:
        """This Series holds the k estimates θ̂, under their labels."""
        return self._series(self._inference.values)

    @property
    def bse(self) -> pd.Series:
        """This Series holds the standard errors, the roots of the diagonal of `cov_params()`."""
        return self._series(self._inference.se)

    @property
    def tvalues(self) -> pd.Series:
        """These test no effect: 0, or 1 for a ratio. For `late`, they are Anderson–Rubin ones."""
        return self._series(self._inference.statistics)

    @property
    def pvalues(self) -> pd.Series:
        """These are the two-sided p-values of `tvalues`."""
        return self._series(self._inference.pvalues)

    @property
    def adjusted_pvalues(self) -> pd.Series:
        """These p-values allow for testing all k rows, by Romano and Wolf's step-down method."""
        return self._series(self._inference.adjusted_pvalues)

    @property
    def df(self) -> pd.Series:
        """These are the degrees of freedom of each row's t reference, infinite for the normal."""
        return self._series(self._inference.df)

    @property
    def nobs(self) -> int:
        """This is n, the number of rows used."""
        return len(self._description.index)

    @property
    def scores(self) -> pd.DataFrame:
        """This n × k frame holds the centred out-of-fold scores, before sampling weights."""
        return pd.DataFrame(self._scores().T, self._description.index, self._names)

    @property
    def outcome(self) -> str:
        """This is the dependent variable, as the formula writes it."""
        return self._description.outcome

    @property
    def table_facts(self) -> dict[str, str]:
        return dict(self._description.table_facts)

    @property
    def model(self) -> Names:
        return Names(self._description.facts["Formula"], self.outcome, list(self._names))

    def cov_params(self) -> pd.DataFrame:
        """Give the k × k joint covariance of the estimates."""
        return pd.DataFrame(self._inference.covariance, self._names, self._names, copy=True)

    def conf_int(self, alpha: float = 0.05, joint: bool = False) -> pd.DataFrame:
        """Give k × 2 limits of level 1 − alpha. With `joint`, they cover all rows at once.

        Args:
            alpha: One minus the confidence level.
            joint: Whether the intervals must cover all rows at once.

        Returns:
            A frame with a row for each estimate, and its lower and upper limit.

        Examples:
            >>> result.conf_int(alpha=0.1, joint=True)
        """
        return pd.DataFrame(self._inference.conf_int(alpha, joint), self._names)

    def tidy(self, alpha: float = 0.05) -> pd.DataFrame:
        """Give the estimates with the columns of R's broom.

        Args:
            alpha: One minus the confidence level.

        Returns:
            A frame with a row for each estimate.

        Examples:
            >>> result.tidy().to_csv("estimates.csv")
        """
        table = self._inference.table(self._names, alpha)
        table.columns = ["estimate", "std.error", "statistic", "p.value", "conf.low", "conf.high"]
        return table.rename_axis("term").reset_index()

    def summary(self, alpha: float = 0.05) -> Summary:
        """Give the table, with `as_text()`, `as_html()`, `as_latex()` and `as_markdown()`.

        Args:
            alpha: One minus the confidence level.

        Returns:
            A `Summary`, which prints as text, HTML, LaTeX or Markdown.

        Examples:
            >>> result.summary().as_latex()
        """
        about = self._description
        panels = {"": self._inference.table(self._names, alpha)}
        statistic = "z" if np.isinf(self._inference.df).all() else "t"
        found = Summary(about.title, dict(about.facts), panels, list(about.notes), alpha, statistic)
        self._complete(found)
        return found

    def _complete(self, summary: Summary) -> None:
        """Add to a new summary the panels and notes that this kind of result has."""

    def _table_columns(self, alpha: float) -> list[TableColumn]:
        """Give what `table` and `coefplot` show, with a column for each outcome."""
        column = self._table_column(alpha)._replace(cautions=self.summary(alpha).notes)
        columns, rows = [], column.estimates
        for outcome in self._description.outcomes:
            own = rows[rows.index.str.startswith(f"{outcome}: ")]
            if len(own):
                own.index = own.index.str.removeprefix(f"{outcome}: ")
                columns.append(column._replace(estimates=own, outcome=outcome))
        # A transformed row may belong to no one outcome.
        return columns if sum(len(each.estimates) for each in columns) == len(rows) else [column]

    def _table_column(self, alpha: float) -> TableColumn:
        about, estimates = self._description, read_estimates(self, alpha)
        is_weak = self._inference.denominator_variance > 0
        estimates["interval"] = np.where(is_weak, "Anderson–Rubin", "")
        estimates["null"] = self._inference.nulls
        facts, errors = read_facts(self), about.errors or ROBUST
        column = TableColumn(estimates, self.outcome, facts, errors, about.clusters, about.dummies)
        return column._replace(phrases=about.phrases)

    def _quantity(self, labels: Sequence[Label]) -> str:
        """Say what these rows all estimate, for an axis, or nothing if they differ."""
        if len({label.family for label in labels}) > 1:
            return ""
        first, outcome = labels[0], self._description.measured
        row = Namer().row(first.family, self._description.phrases)
        if first.level:
            return ", ".join([f"Mean of {outcome}", *row.details])
        if first.outcome or row.outcome:
            return row.label
        return ", ".join([f"{row.head}{' on' if row.phrase else ':'} {outcome}", *row.details])

    def plot(
        self,
        alpha: float = 0.05,
        ax: Axes | None = None,
        *,
        label: str | None = None,
        color: Any = None,
    ) -> Axes:
        """Draw a forest plot with pointwise and simultaneous intervals.

        On axes that hold another result, it stands beside that one, with `label` in the legend.

        Args:
            alpha: One minus the confidence level.
            ax: Axes to draw on. By default, new ones.
            label: Its name in the legend, beside what the axes hold already.
            color: Its colour.

        Returns:
            The matplotlib axes.

        Examples:
            >>> result.plot().figure.savefig("effects.pdf")
        """
        named = Namer().rows(self._names, self._description.phrases)
        names, quantity = [row.label for row in named], self._quantity(self._labels)
        xlabel = f"Estimate for {self._description.measured}"
        if all(each.group for each in self._labels) and quantity:
            xlabel, names = quantity, [Namer().details(each.group) for each in self._labels]
        rows = pd.DataFrame(self._inference.band(alpha) | {"null": self._inference.nulls}, names)
        return plot_forest(Canvas(ax, label, color), rows, xlabel, alpha=alpha)

    def t_test(self, hypothesis: Any) -> ContrastResults:
        """Test each linear restriction alone, as in `"ate(a) - ate(b) = 0"`, or give a matrix.

        Args:
            hypothesis: Equations in the rows' labels, a dict, a matrix R or a pair (R, q), as in
                statsmodels.

        Returns:
            statsmodels' `ContrastResults`, with a row for each restriction.

        Examples:
            >>> result.t_test("att(d) = ate(d)")
        """
        from statsmodels.stats.contrast import ContrastResults

        matrix, target = hypotheses.restrictions(hypothesis, self._names)
        contrasts = self._inference.contrasts(matrix, target)
        statistic, df = contrasts.statistics, contrasts.df.min()
        reference = {"distribution": "norm"} if np.isinf(df) else {"t": statistic, "df_denom": df}
        test = ContrastResults(
            effect=contrasts.values, statistic=statistic, sd=contrasts.se, **reference
        )
        # statsmodels knows neither Fieller's intervals nor degrees of freedom that vary by row.
        test.pvalue = np.squeeze(contrasts.pvalues)
        test.conf_int = contrasts.conf_int
        test.c_names = [
            hypotheses.equation(row, value, self._names)
            for row, value in zip(matrix, target, strict=True)
        ]
        return test

    def wald_test(self, hypothesis: Any = None) -> JointTest:
        """Test linear restrictions together. By default, that no row shows an effect.

        Args:
            hypothesis: Equations in the rows' labels, a dict, a matrix R or a pair (R, q), as in
                statsmodels.

        Returns:
            A test, with its `statistic` and `pvalue`.

        Examples:
            >>> result.wald_test("ate(a) = ate(b) = 0")
        """
        nulls = self._inference.nulls
        stated = (np.eye(len(nulls)), nulls) if hypothesis is None else hypothesis
        matrix, target = hypotheses.restrictions(stated, self._names)
        hypotheses.check_consistent(matrix, target)
        text = "no row has an effect" if nulls.any() else "every row is zero"
        text = text if hypothesis is None else "the restrictions hold"
        text = hypothesis if isinstance(hypothesis, str) else text
        return hypotheses.restrictions_test(self._inference, matrix, target, text)

    def _from_their_mean(self, keys: Sequence[object]) -> np.ndarray | None:
        """Give R for each row that has a key, less the mean of the rows with that key."""
        codes = pd.factorize(pd.Series(keys, dtype=object))[0]
        together = (codes[:, None] == codes) & (codes >= 0)
        rows = together.sum(axis=1) > 1
        matrix = np.eye(len(keys))[rows] - together[rows] / together[rows].sum(axis=1)[:, None]
        return matrix if rows.any() else None

    def test_equal(self) -> JointTest:
        """Test that the groups of `by=` have the same value, by Wald's statistic.

        Without groups, it compares an outcome's rows, such as the effects of several arms.

        Returns:
            A test, with its `statistic` and `pvalue`.

        Examples:
            >>> dml("y ~ ate(d, by=g) | x", data).test_equal()
        """
        keys = [(p.family, p.axis, p.point) if p.group else None for p in self._labels]
        contrasts, hypothesis = self._from_their_mean(keys), "all groups are equal"
        if not any(keys):
            contrasts = self._from_their_mean(list(map(self._kind_of_row, self._labels)))
            hypothesis = "the rows are equal"
        if contrasts is None:
            raise RieszError(
                "There are no groups or arms to compare. Add by= to the functional; for curves, "
                "also give the groups the same points with at=."
            )
        inference = self._inference
        if inference.system is None:  # the logarithms would lose its weak denominators
            inference = inference.logged()
        return hypotheses.restrictions_test(inference, contrasts, 0.0, hypothesis)

    def _kind_of_row(self, label: Label) -> tuple[bool, ...] | None:
        """Give a key that the means of one outcome share, and another for the effects on it."""
        if label.point is not None or label.subtable:
            return None
        outcomes = self._description.outcomes
        return label.level, *(label.text.startswith(f"{outcome}: ") for outcome in outcomes)

    def transform(
        self,
        function: Callable[[pd.Series], Any] | Mapping[str, Callable[[pd.Series], Any]],
        name: str | None = None,
        *,
        null: float | None = None,
        log: bool = False,
    ) -> Parameters:
        """Give smooth functions of the estimates, with the covariance J·V·J′ for their Jacobian J.

        Args:
            function: Takes `params` and returns a number, a Series or a dict. A dict of such
                functions gives a row for each.
            name: The label of the result, where it is one number.
            null: The value that tests, stars and plots take for no effect. By default it is 0, or
                1 with `log`. A function of rows that have a scale= gives its own.
            log: Make tests and intervals on the log scale, as suits a ratio.

        Returns:
            A table with a row for each value of the function.

        Examples:
            >>> risks.transform(lambda p: p.iloc[1] / p.iloc[0], name="risk ratio", log=True)
        """
        names, inference, jacobian = hypotheses.transformed(
            function, self._inference, self._names, name, null, log
        )
        note, nulls = _DELTA_METHOD, inference.nulls
        if len(set(nulls)) == 1:
            note += f" Tests are against {nulls[0]:zg}" + (", on the log scale." if log else ".")
        if jacobian[:, self._inference.denominator_variance > 0].any():
            note += " It needs a strong instrument: check the first stage."
        outdated = (_DELTA_METHOD, *(scale.note for scale in SCALES.values()))
        notes = [each for each in self._description.notes if not each.startswith(outdated)]
        about = replace(self._description, notes=[*notes, note])
        scores, known = self._scores, dict(zip(self._names, self._labels, strict=True))
        labels = [known.get(name, Label(name)) for name in names]
        return Parameters(labels, inference, lambda: jacobian @ scores(), about)
