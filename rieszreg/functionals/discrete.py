"""Functionals of a treatment with a few levels."""

from __future__ import annotations

from typing import Any

from rieszreg.data.columns import show
from rieszreg.functionals.effect import Effect, Piece, Row, fixed, indicator
from rieszreg.functionals.inputs import Inputs
from rieszreg.functionals.registry import builtin


def contrast(name: str, level: Any, base: Any, label: str, among: Any = None) -> Effect:
    """f at `level` minus f at `base`, averaged over everyone or over the arm `among`."""
    return Effect(
        fixed(Piece(1.0, {name: level}), Piece(-1.0, {name: base})),
        moves=(name,),
        rows=(Row(label),),
        weight=None if among is None else indicator(name, among),
    )


@builtin
def ate(data: Inputs, d: Any, ref: Any = None) -> list[Effect]:
    arms = data.arms(d)
    return [contrast(arms.name, *pair) for pair in arms.contrasts(ref)]


@builtin
def att(data: Inputs, d: Any, ref: Any = None) -> list[Effect]:
    arms = data.arms(d)
    return [contrast(arms.name, *pair, among=pair[0]) for pair in arms.contrasts(ref)]


@builtin
def atu(data: Inputs, d: Any, ref: Any = None) -> list[Effect]:
    arms = data.arms(d)
    return [contrast(arms.name, *pair, among=pair[1]) for pair in arms.contrasts(ref)]


@builtin
def apo(data: Inputs, d: Any) -> list[Effect]:
    arms = data.arms(d)
    return [
        Effect(fixed(Piece(1.0, {arms.name: k})), (arms.name,), rows=(Row(show(k)),), level=True)
        for k in arms.levels
    ]
