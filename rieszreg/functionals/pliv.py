"""The call `pliv`, for one treatment or several, and any number of instruments of any kind."""

from __future__ import annotations

from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from rieszreg.data.columns import Rows, show
from rieszreg.estimand.contract import Estimand
from rieszreg.estimand.design import OUTCOME, Design, Wording, nuisances_of
from rieszreg.estimand.inputs import Inputs
from rieszreg.estimand.instruments import width_of
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.registry import builtin
from rieszreg.estimand.wording import worded
from rieszreg.exceptions import DataError, FormulaError
from rieszreg.functionals.first_stage import Endogenous
from rieszreg.functionals.instrumental import PartiallyLinearIV
from rieszreg.functionals.instruments import read_instruments, read_treatments
from rieszreg.functionals.joint_iv import JointIV
from rieszreg.functionals.late import NO_EFFECT_OF_A_RATIO, check_one_treatment
from rieszreg.learners.nuisances import Nuisance, Regression, partialling_out

_ONE = Wording(no_row_effects=NO_EFFECT_OF_A_RATIO)
_COMBINED = _ONE._replace(
    note=(
        "The combined first stage is the effect of one standard deviation of the instruments' "
        "best combination, which each row or cluster takes from the others."
    ),
    no_curve=(
        "along= needs a single instrument, but {call} has several, whose best combination "
        "may change along the curve. Keep one, or use groups, as in by=qcut({variable}, 4)."
    ),
)
_CONSTANT = "{call} solves for its treatments' effects together, as constants. Use by= for groups."
_JOINT = _COMBINED._replace(
    note=(
        "Each combined first stage is the effect of one standard deviation of the instruments' "
        "combination that moves no other treatment. Its F is conditional on the others too."
    ),
    no_row_effects=_CONSTANT,
    no_projection=_CONSTANT,
    no_bounds="{call} has several treatments, and the bounds allow one. Bound plr(z) for each z.",
)


@worded(
    "Partially linear IV",
    "IV effect of {d}",
    meaning="This is the slope of {outcome} in the treatment, taken to be the same for all rows. "
    "It is causal if the instruments are as good as random{given}, and act only through "
    "the treatment.",
)
@builtin
def pliv(data: Inputs, d: Any, *instruments: Any, ref: Any = None) -> list[Estimand]:
    """The coefficients are θ in Y = θ′D + g(X) + noise, where the noise is unrelated to the
    instruments at given controls X. D is one treatment, or a list."""
    amounts = read_treatments(data, d, ref)
    names = [name for name, _, _ in amounts]
    if not instruments:
        plain = " + ".join(f"plr({name})" for name in names)
        raise FormulaError(
            f"{data.call} needs an instrument after the treatment, as in pliv({d.label}, z1, z2). "
            f"Without one, use {plain}."
        )
    read = read_instruments(data, instruments, names)
    first = read[0].matrix()[0] if read[0].width == 1 else np.arange(data.sample.n) % 2.0
    if not np.ptp(first):
        raise DataError(f"The instrument {read[0].label} is {show(first[0])} in every row used.")
    check_one_treatment(data, names[0])
    treatments = tuple(Endogenous(name, k) for k, name in enumerate(names))
    values: Rows = {}
    own = []
    for each, (name, amount, _) in zip(treatments, amounts, strict=True):
        values |= {
            each.column: amount(data.sample.gather([name])),
            each.instrument: first - first.mean(),
        }
        functional = partialling_out(itemgetter(each.instrument), each.instrument)
        own.append(nuisances_of(functional) | {"treatment": Regression(each.column)})
    combines = width_of(read) > 1
    design = Design(
        columns=values,
        excluded=tuple(names),
        partialled=names[0],
        # A combination is not yet known, but shows in the treatment.
        responses=() if combines else (OUTCOME, *values),
        stands_alone=True,
        instruments=tuple(read),
        effects_cancel=True,  # they are taken out of the instruments too
    )
    mover = "the combined instruments" if combines else read[0].names()[0]
    shared: dict[str, Any] = {"denominator": ("treatment", "representer"), "treatments": treatments}
    if len(names) == 1:
        estimand = PartiallyLinearIV(
            nuisances=own[0],
            headings=(Heading(amounts[0][2]),),
            design=design,
            wording=_COMBINED if combines else _ONE,
            stage_name=f"effect of {mover} on {names[0]}",
            stage_outcome=names[0],
            **shared,
        )
        return [estimand]
    headings = tuple(Heading(", ".join(filter(None, [n, label]))) for n, _, label in amounts)
    every: dict[str, Nuisance] = {
        f"{kind} {k}": each[kind] for k, each in enumerate(own) for kind in shared["denominator"]
    }
    shared |= {"every_heading": headings, "wording": _JOINT, "stages": {}, "solved": {}}
    return [
        JointIV(
            nuisances=own[k] | every,
            headings=(headings[k],),
            design=replace(design, partialled=name),
            stage_name=f"effect of {mover} on {name}",
            stage_outcome=name,
            position=k,
            **shared,
        )
        for k, name in enumerate(names)
    ]
