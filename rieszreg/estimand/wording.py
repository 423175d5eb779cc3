"""How a paper names each built-in functional."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rieszreg.estimand.registry import Function
from rieszreg.inference.scales import SCALES

_WORDS: dict[str, tuple[str, ...]] = {}
_TREATMENTS = ("d", "treatment", "variable")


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


def worded(estimand: str, *templates: str, meaning: str = "") -> Callable[[Function], Function]:
    """Give a built-in its words for tables.

    Args:
        estimand: Its short name, such as "ATE". It is empty for what is not an effect.
        templates: Labels for its rows. The first is used whose {arguments} the call gives.
        meaning: What a summary says is estimated, for whom and on what assumption. It may also hold
            {outcome}, {whom}, as in "over all rows", and {given}, as in ", given the controls".
    """

    def register(function: Function) -> Function:
        _WORDS[function.__name__] = (meaning, estimand, *templates)
        return function

    return register


def phrase(functional: str, arguments: Mapping[str, str]) -> Phrase | None:
    """Give the words for a call, or None if it reads best as it was written."""
    meaning, estimand, *templates = _WORDS.get(functional, ("", ""))
    for template in templates:
        if arguments.keys() >= set(re.findall(r"{(\w+)}", template)):
            weighted = ", weighted by {tilt}" if "tilt" in arguments else ""
            scale = SCALES.get(arguments.get("scale", ""))
            template += f" ({scale.words})" if scale else ""
            return Phrase(functional, estimand, template + weighted, arguments, meaning)
    return None
