"""The outcome Surv(time, event): a duration that may be cut short before its event."""

from __future__ import annotations

import ast
import re

import numpy as np

from rieszreg.data import columns
from rieszreg.data.columns import Rows, folded, show
from rieszreg.estimand.inputs import in_order_of_words
from rieszreg.exceptions import DataError, FormulaError, listing
from rieszreg.formula.expression import Expression, Scope
from rieszreg.formula.text import as_call, parse_python, readable

_NO_EVENT = re.compile(r"censor\w*|alive|living")


def event_column(outcome: str) -> str:
    """Name the column that marks the events, beside the one that holds an outcome's times."""
    return f"{outcome} event"


def read_outcome(text: str, scope: Scope) -> Expression:
    return (Censored if as_call(text)[0] == "Surv" else Expression)(text, scope)


class Censored(Expression):
    """Its values are the times. Without an event, as in R, no time is censored."""

    def __init__(self, text: str, scope: Scope) -> None:
        call = parse_python(text)
        assert isinstance(call, ast.Call)
        given = dict(zip(("time", "event"), call.args, strict=False))
        given |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        is_whole = len(given) == len(call.args) + len(call.keywords)
        if not is_whole or set(given) - {"event"} != {"time"}:
            raise FormulaError(
                f"Cannot read {readable(text)}. Write Surv(time, event), with each row followed "
                "from time 0. Late entry and interval censoring are not supported."
            )
        self.parts = {key: Expression(ast.unparse(node), scope) for key, node in given.items()}
        super().__init__(f"[{', '.join(part.text for part in self.parts.values())}]", scope)
        self.text, self.label = text, readable(text)

    def __call__(self, rows: Rows) -> np.ndarray:
        time = self.parts["time"]
        values = time.values(rows, columns.length(rows))
        if values.dtype.kind == "M":
            raise DataError(f"{time.label} holds dates. Subtract each row's starting date.")
        times = columns.numbers(values, repr(time.label))
        if times.min() < 0:
            raise DataError(
                f"{time.label} holds {show(times.min())}, but a duration cannot be negative. Mark "
                "such codes as missing."
            )
        return times

    def events(self, rows: Rows) -> np.ndarray:
        """Read the event as R does: as 0 and 1, 1 and 2, false and true, or a factor's levels."""
        n, event = columns.length(rows), self.parts.get("event")
        if event is None:
            return np.ones(n, bool)
        values = event.values(rows, n)
        levels = columns.levels(values)
        if not columns.is_labels(values) or levels.dtype.kind in "biuf":
            coded = columns.numbers(values) - (set(levels) in ({1, 2}, {2}))
        else:
            worded = in_order_of_words(levels)
            unended = [level for level in levels if _NO_EVENT.fullmatch(folded(level))]
            unended = unended or list(levels[: values.ordered] if worded is None else worded[:1])
            is_clear = len(levels) == 2 and len(unended) == 1
            coded = np.asarray(values != unended[0]) if is_clear else np.full(n, np.nan)
        if not columns.is_labels(values) or np.isfinite(coded).all():
            if not coded.any():
                raise DataError(f"{event.label} marks no event in the rows used. Check its coding.")
            if np.isin(coded, (0, 1)).all():
                return coded == 1
        example = repr(levels[-1]) if isinstance(levels[-1], str) else show(levels[-1])
        raise DataError(
            f"{event.label} holds {listing(map(show, levels))}, so the event is unclear. Name it, "
            f"as in Surv({self.parts['time'].label}, {event.label} == {example}). Every other "
            "value then counts as censored."
        )
