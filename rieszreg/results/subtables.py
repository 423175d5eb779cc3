"""The tables and tests that only some designs have: first stages, cohorts and pre-trends."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from rieszreg.estimand.contract import Pool
from rieszreg.estimand.labels import OVERIDENTIFICATION, PRETRENDS, Label, Section, Subtable
from rieszreg.estimand.protocols import HasTables, HasTests
from rieszreg.exceptions import RieszError
from rieszreg.inference.hypotheses import JointTest
from rieszreg.limits import MIN_ARM, MIN_ARM_CLUSTERS
from rieszreg.results.assembly import assemble
from rieszreg.results.fit import AssembledFit
from rieszreg.results.parameters import Parameters


def stored(fit: AssembledFit, subtable: Subtable, by: str) -> Parameters:
    """Give a table that the fit holds. `by` names the functionals that have it."""
    if not len(fit.assembly.subtable(subtable)):
        raise RieszError(f"These results have no {subtable.title.lower()}, which only {by} gives.")
    return fit.table(fit.assembly, subtable)


def further(fit: AssembledFit, subtable: Subtable) -> Parameters:
    """Make a table that the result does not store."""
    sections: list[Section] = []
    means: dict[Label, list[Label]] = {}
    for pool in _first_pools(fit):
        if isinstance(pool.estimand, HasTables):
            own, their_means = pool.estimand.table(pool, subtable)
            sections += own
            means |= their_means
    if not sections:
        raise RieszError(
            f"These results have no {subtable.title.lower()}. They need did() with more than two "
            f"periods and no along=, and {MIN_ARM} treated rows in {MIN_ARM_CLUSTERS} "
            "clusters for a row."
        )
    table = fit.table(assemble(sections, fit.assembly.variance), subtable)
    notes = dict.fromkeys(note for section in sections for note in section.notes)
    table._description = replace(table._description, notes=[*table._description.notes, *notes])
    if not means:
        return table
    labels, scores = table._labels, table._scores
    shares = [[(label in over) / len(over) for label in labels] for over in means.values()]
    matrix = np.vstack([shares, np.eye(len(labels))])
    inference = table._inference.mapped(matrix)
    return Parameters([*means, *labels], inference, lambda: matrix @ scores(), table._description)


def tests(fit: AssembledFit) -> Iterator[Mapping[str, JointTest]]:
    """Yield each call's tests of its own assumptions."""
    sizes = [sum(len(section.labels) for section in each) for each in fit.by_pool]
    for first in _first_pools(fit):
        if isinstance(first.estimand, HasTests):
            own = [_call_of(pool) == _call_of(first) for pool in fit.pools]
            rows = np.flatnonzero(np.repeat(own, sizes))
            labels = [fit.assembly.labels[i] for i in rows]
            yield first.estimand.tests(first, labels, fit.assembly.inference.subset(rows))


def _of_kind(fit: AssembledFit, kind: str) -> list[JointTest]:
    return [own[kind] for own in tests(fit) if kind in own]


def only_pretrend_test(fit: AssembledFit) -> JointTest:
    tests = _of_kind(fit, PRETRENDS)
    if len(tests) > 1 and fit.description.outcomes:
        raise RieszError(
            "These results have a test of pre-trends for each outcome, which summary() prints. "
            f"For one, call by_outcome[{fit.description.outcomes[0]!r}].test_pretrends()."
        )
    if len(tests) != 1:
        raise RieszError(
            f"test_pretrends() needs one did() with an estimate before adoption, and these "
            f"results have {len(tests)}. Add earlier periods, or fit each alone."
        )
    return tests[0]


def only_overidentification_test(fit: AssembledFit) -> JointTest:
    tests = _of_kind(fit, OVERIDENTIFICATION)
    if len(tests) > 1:
        raise RieszError("These results have several such tests, which summary() prints.")
    if not tests:
        raise RieszError(
            "There is no overidentifying restriction to test. That needs pliv(d, z1, z2, ...) "
            "with several instruments, and twice as many rows or clusters as instruments."
        )
    return tests[0]


def _first_pools(fit: AssembledFit) -> list[Pool]:
    """Give one pool of each call, which speaks for the others."""
    return list({_call_of(pool): pool for pool in fit.pools}.values())


def _call_of(pool: Pool) -> object:
    return pool.estimand.localization, pool.estimand.outcome.column
