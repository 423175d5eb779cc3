"""Names of functionals, their words in tables, and the check of a call's arguments."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from rieszreg.data.columns import Rows
from rieszreg.estimand.contract import Estimand
from rieszreg.exceptions import FormulaError, suggest
from rieszreg.formula.parse import Call
from rieszreg.inference.scales import SCALES

OPTIONS = ("tilt", "by", "along", "at", "bandwidth")
# A built-in's parameters with these names take a column, or an expression that becomes one.
COLUMN_PARAMETERS = ("d", "z", "time", "unit", "group", "treatment")
_TREATMENTS = ("d", "treatment", "variable")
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
    estimand: str = ""  # this and the rest are its words, as `builtin` describes them
    labels: tuple[str, ...] = ()
    meaning: str = ""


REGISTRY: dict[str, Entry] = {}
FOR_DURATIONS: dict[str, Entry] = {}  # in its place, where the outcome is Surv(time, event)


def builtin(
    estimand: str = "",
    *labels: str,
    meaning: str = "",
    fill: Callable[..., Rows] | None = None,
    for_durations: bool = False,
) -> Callable[[Function], Function]:
    """Register a function under its name, with its words for tables.

    Args:
        estimand: Its short name, such as "ATE". It is empty for what is not an effect.
        labels: Templates for its rows. The first is used whose {arguments} the call gives.
        meaning: What a summary says is estimated, for whom and on what assumption. It may also hold
            {outcome}, {whom}, as in "over all rows", and {given}, as in ", given the controls".
        fill: See `Entry`.
        for_durations: Whether it takes an outcome in Surv(). It then has the words of any namesake.
    """

    def register(function: Function) -> Function:
        entries = FOR_DURATIONS if for_durations else REGISTRY
        entries[function.__name__] = Entry(function, None, fill, estimand, labels, meaning)
        return function

    return register


class Phrase(NamedTuple):
    """The words for one call."""

    functional: str  # as the formula names it
    estimand: str  # such as "ATE"; empty for what is not an effect
    template: str  # the label of its rows, with a {field} for each argument
    arguments: Mapping[str, str]
    meaning: str = ""

    @property
    def treatment(self) -> str:
        """It names the variable whose effect the call estimates, if there is one."""
        given = [self.arguments[key] for key in _TREATMENTS if key in self.arguments]
        return given[0] if given and self.estimand else ""


def phrase(functional: str, arguments: Mapping[str, str]) -> Phrase | None:
    """Give the words for a call, or None if it reads best as it was written."""
    entry = REGISTRY.get(functional) or FOR_DURATIONS.get(functional)
    if entry is None:
        return None
    for label in entry.labels:
        if arguments.keys() >= set(re.findall(r"{(\w+)}", label)):
            weighted = ", weighted by {tilt}" if "tilt" in arguments else ""
            scale = SCALES.get(arguments.get("scale", ""))
            label += f" ({scale.words})" if scale else ""
            return Phrase(functional, entry.estimand, label + weighted, arguments, entry.meaning)
    return None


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
