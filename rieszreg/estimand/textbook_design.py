"""The regression of a textbook: the treatment and the controls as written, with no penalty."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter

import numpy as np
import pandas as pd

from rieszreg.crossfit.study import Study
from rieszreg.data.columns import internal
from rieszreg.dictionary.basis import Basis, Term
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.factors import Factor
from rieszreg.dictionary.grid import Grid
from rieszreg.estimand.localization import Groups, Localization
from rieszreg.exceptions import SizeError

GROUP = internal("textbook group")
TILT = internal("textbook tilt")


@dataclass(frozen=True)
class TextbookDesign:
    """The terms of one call's regression. With by=, each group has its own level and effect."""

    source: Study
    moves: Collection[str]
    localization: Localization

    @property
    def groups(self) -> int:
        return len(self.localization.group_labels)

    @property
    def _interacted(self) -> Groups | None:
        return self.localization.by or self.localization.apart

    @cached_property
    def moving(self) -> list[Term]:
        """A written product is kept whole, since its parts would bring lower-order terms along."""
        dictionary = self.source.dictionary
        # With a column for each arm, d:x would hold x itself.
        dummies = {
            arm: arm.coded(np.eye(2)[1:], ("1",))
            for arm in dictionary.arms
            if arm.levels is not None and list(arm.levels) == [0, 1]
        }
        return [
            Term(tuple(dummies.get(factor, factor) for factor in term.factors))
            for term in dictionary.features
            if not term.variables.isdisjoint(self.moves)
        ]

    @property
    def _controls(self) -> list[Term]:
        by, features = self._interacted, self.source.dictionary.features
        controls = (term for term in features if term.variables.isdisjoint(self.moves))
        return [term for term in controls if by is None or term.label != by.name]

    @property
    def _mains(self) -> list[Term]:
        """These are the treatments themselves, which come before what was written of them."""
        own = ([term for term in self.moving if term.variables == {name}] for name in self.moves)
        return [terms[0] for terms in own if terms]

    @property
    def width(self) -> int:
        """It counts the columns, with those that repeat others."""
        written = sum(term.width for term in (*self.moving, *self._controls))
        return written + self.groups * (1 + sum(term.width for term in self._mains))

    def study(self) -> Study:
        """Give the source's rows, weights and fixed effects, with this dictionary."""
        local, n = self.localization, self.source.sample.n
        own = {} if self._interacted is None else {GROUP: self._interacted.codes}
        study = self.source.with_columns(own if local.tilt is None else own | {TILT: local.tilt})
        dictionary, effects = self._dictionary(study), study.effects
        count = dictionary.size + (0 if effects is None else effects.count - len(effects.codes))
        if count > n:
            raise SizeError(f"Least squares has {count:,} columns on {n:,} rows. Use fewer terms.")
        return replace(study, dictionary=dictionary)

    def _dictionary(self, study: Study) -> Dictionary:
        groups = []
        if self._interacted is not None:
            levels, name = pd.RangeIndex(len(self._interacted.labels)), frozenset([GROUP])
            factor = Factor(GROUP, name, (GROUP,), itemgetter(GROUP), len(levels), levels=levels)
            groups.append(Term((factor,)))
        # Tidy columns are better conditioned, and beside a constant they have the same span.
        has_constant = bool(study.dictionary.intercept.any())
        absorbed = study.effects.names if study.effects else ()
        moving, static = (
            Basis(terms, study.pilot_rows, has_constant, study.fits_in_pilot, absorbed)
            for terms in (self.moving, self._controls + groups)
        )
        grid = Grid(moving, static)
        grid.held[0], grid.held[:, 0], grid.held[0, 0] = True, True, has_constant
        for group in groups:
            for main in self._mains:
                grid.add(main, group, free=True)
        grid.free = grid.held
        arms = tuple(arm for arm in study.dictionary.arms if arm.label in self.moves)
        return grid.dictionary(arms, [*self.moving, *self._controls, *groups], "as written")
