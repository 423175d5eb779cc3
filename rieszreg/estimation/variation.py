"""Whether a treatment varies within the fixed effects, and in enough clusters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rieszreg.crossfit.study import Study
from rieszreg.data import columns
from rieszreg.data.columns import show, varies_in_its_level
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.pooling import too_few
from rieszreg.exceptions import DataError, OverlapError, listing
from rieszreg.inference.variance import Variance
from rieszreg.limits import MIN_ARM_CLUSTERS, ROUNDING

_FEW_CLUSTERS = (
    "So few clusters cannot show how noisy the estimate is. Use data with more such clusters. "
    "For one or two treated units in a panel, use a synthetic control: synth(d, time=, unit=)."
)


def check_variation(study: Study, estimands: Sequence[Estimand], variance: Variance) -> None:
    """Check each column that an estimand moves or partials out."""
    if study.positions is not None or (study.effects is None and not variance.clusters):
        return
    estimands = [estimand for estimand in estimands if estimand.design.needs_controls]
    calls = {
        (name, e.localization): e
        for e in estimands
        for name in (*e.nuisances.moves, *e.design.excluded)
    }
    for (name, local), estimand in calls.items():
        values, by, call = study.sample.column(name), local.by, estimand.call
        if study.effects is not None:
            _check_is_not_determined(study, name, call)
            parts = {"": np.ones(variance.n, bool)}
            if by is not None:
                thin = too_few(estimand, study)
                kept = [(i, group) for i, group in enumerate(by.labels) if group not in thin]
                parts |= {f" in the group {group}": by.codes == i for i, group in kept}
            for factor, codes in zip(study.effects.names, study.effects.codes, strict=True):
                varies = varies_in_its_level(values, codes)
                for where, rows in parts.items():
                    what = f"{name!r} varies within a level of {factor}"
                    _check_count(varies & rows, variance, call + where, what)
        if name not in study.arm_codes and columns.is_binary(values):
            arms = columns.levels(values)
            for code, arm in enumerate(arms):
                rows = columns.codes(values, arms) == code
                _check_count(rows, variance, call, f"{name} = {show(arm)}")


def _check_is_not_determined(study: Study, name: str, call: str) -> None:
    values, effects = study.sample.column(name), study.effects
    assert effects is not None
    if name in study.arm_codes:
        lines = study.arm_codes[name] == np.unique(study.arm_codes[name])[1:, None]
    else:
        lines = (values.codes if columns.is_labels(values) else columns.numbers(values))[None]
    lines = lines - lines.mean(axis=1, keepdims=True)
    if (effects.within(lines).var(axis=1) <= ROUNDING * lines.var(axis=1)).any():
        pairs = zip(effects.names, effects.codes, strict=True)
        alone = [factor for factor, codes in pairs if not varies_in_its_level(values, codes).any()]
        raise OverlapError(
            f"{call} is not identified: {name!r} is a function of the fixed effects "
            f"{listing(alone[:1] or effects.names)}, so it cannot change while they stay fixed. "
            "Drop that factor, or use a coarser one within which the treatment varies."
        )


def _check_count(rows: np.ndarray, variance: Variance, label: str, what: str) -> None:
    if not rows.any():
        raise OverlapError(
            f"{label} is not identified: there is no row where {what}. Merge or drop those rows."
        )
    for count, name in zip(variance.counts_among(rows), variance.cluster_names, strict=True):
        if count < MIN_ARM_CLUSTERS:
            raise DataError(
                f"Too few clusters for {label}: {what} in only {count} of the clusters by "
                f"{name}, and inference needs {MIN_ARM_CLUSTERS}. {_FEW_CLUSTERS}"
            )
