"""Names of functionals, and the binding of a call's arguments to an entry."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from rieszreg.data.columns import Rows
from rieszreg.estimand.contract import Estimand
from rieszreg.exceptions import FormulaError, suggest
from rieszreg.formula.parse import Call

OPTIONS = ("tilt", "by", "along", "at", "bandwidth")
# A built-in's parameters with these names take a column, or an expression that becomes one.
COLUMN_PARAMETERS = ("d", "z", "time", "unit", "group", "treatment")
SHORT_FORMS = {"gate": ("ate", "by"), "cate": ("ate", "along")}

Function = TypeVar("Function", bound=Callable[..., list[Estimand]])


@dataclass(frozen=True)
class Entry:
    """`build(inputs, *arguments)` gives the estimands.

    An argument that mentions columns arrives as an `Expression`, and any other as its value.
    """

    build: Callable[..., list[Estimand]]
    written: Callable[..., Any] | None = None  # a user's function, which may read any column
    # fill(sample, arguments, controls with gaps) gives new values for columns in which a missing
    # value has a meaning. It runs before any row is dropped.
    fill: Callable[..., Rows] | None = None


REGISTRY: dict[str, Entry] = {}
FOR_DURATIONS: dict[str, Entry] = {}  # in its place, where the outcome is Surv(time, event)


def builtin(function: Function) -> Function:
    REGISTRY[function.__name__] = Entry(function)
    return function


def for_durations(function: Function) -> Function:
    FOR_DURATIONS[function.__name__] = Entry(function)
    return function


def filling(fill: Callable[..., Rows]) -> Callable[[Function], Function]:
    """Register a built-in that has an `Entry.fill`."""

    def register(function: Function) -> Function:
        REGISTRY[function.__name__] = Entry(function, fill=fill)
        return function

    return register


def expand_short_form(call: Call) -> Call:
    if call.name not in SHORT_FORMS:
        return call
    name, option = SHORT_FORMS[call.name]
    if option in call.keywords and len(call.arguments) == 1:
        return replace(call, name=name)
    if len(call.arguments) != 2 or option in call.keywords:
        raise FormulaError(
            f"{call.label()} needs a treatment and one more variable: {call.name}(d, v) is short "
            f"for {name}(d, {option}=v)."
        )
    return Call(name, call.arguments[:1], {option: call.arguments[1], **call.keywords})


def find_entry(name: str, censored: bool = False) -> Entry:
    if censored and name in FOR_DURATIONS:
        return FOR_DURATIONS[name]
    if censored:
        raise FormulaError(f"An outcome in Surv() takes {', '.join(FOR_DURATIONS)}, not {name}.")
    if name in FOR_DURATIONS and name not in REGISTRY:
        raise FormulaError(f"{name}() needs a duration: write 'Surv(time, event) ~ {name}(...)'.")
    if name not in REGISTRY:
        raise FormulaError(
            f"There is no functional {name!r}. {suggest(name, sorted([*REGISTRY, *SHORT_FORMS]))} "
            "Add one of your own with @rieszreg.register."
        )
    return REGISTRY[name]


def check_arguments(entry: Entry, call: Call) -> None:
    """Refuse arguments that the entry does not take."""
    signature = inspect.signature(entry.written or entry.build)
    leading = 2 if entry.written else 1
    own = {key: None for key in call.keywords if key not in OPTIONS}
    try:
        signature.bind(*[None] * (leading + len(call.arguments)), **own)
    except TypeError as error:
        takes = ", ".join([*list(signature.parameters)[leading:], *OPTIONS])
        raise FormulaError(f"In {call.label()}: {error}. {call.name}() takes {takes}.") from None
