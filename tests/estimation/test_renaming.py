"""No number depends on a column's name, or on the order of columns and factors."""

import re
from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers.study import fit, same
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

# Names that suggest periods, units or nothing, and that sort in every way.
NAMES = ["year", "t", "round", "state", "day_care", "firm", "wave", "a", "Zone", "month", "b2"]
NAMES += ["time", "unit", "q", "post", "treated", "weight", "a_much_longer_name", "x1", "x10"]
CALLS = ["ate(d)", "att(d)", "plr(p)", "deriv(p)", "late(d, z)", "pliv(p, v)", "rd(r, cutoff=0)"]
PLAIN = ["dose(p)", "qte(d)", "did(law, time=j, unit=i)", "pliv(p, v, z)"]
FITS = [(call, ["x", "w", "k", "g"], []) for call in [*CALLS, *PLAIN]]
FITS += [(call, ["x", "w", "k"], ["i", "j"]) for call in CALLS]
FITS += [
    ("plr(law)", ["x", "w", "C(i)", "C(j)"], []),
    ("att(law)", ["x", "w"], ["i", "j"]),
    ("plr(p)", ["x", "C(i):j"], ["i", "j"]),
    ("plr(p)", ["x", "w"], ["i^g", "j^g", "h"]),
    ("plr(both)", ["x", "w", "half", "late"], []),
]


@cache
def panel():
    """There are as many units as periods, so that their counts cannot tell them apart."""
    rng, (i, j) = np.random.default_rng(0), np.divmod(np.arange(24 * 24), 24)
    x, w, v, r, noise = rng.standard_normal((5, len(i)))
    k, z, h = rng.integers(0, 5, len(i)), rng.integers(0, 2, len(i)), rng.integers(0, 24, len(i))
    d = 1 * (0.5 * x + 2 * z - 1 + rng.logistic(size=len(i)) > 0)
    p = v + 0.5 * x * w + rng.standard_normal(len(i))
    law = 1 * (j >= np.array([8, 16, 99])[i % 3])
    lasting = 0.2 * rng.standard_normal((24, 24)).cumsum(axis=1).ravel()
    y = d + p + law + (r > 0) + x * w + np.abs(x) + 0.3 * k + lasting + noise
    data = pd.DataFrame({"y": y, "law": law}).assign(d=d, p=p, z=z, v=v, r=r, x=x, w=w, k=k, h=h)
    data = data.assign(i=i, j=j, g=rng.choice(["n", "s"], len(i)), half=i % 2, late=1 * (j > 11))
    return data.assign(both=data.half * data.late)


def formula(call, controls, effects):
    return " | ".join(filter(None, [f"y ~ {call}", " + ".join(controls), " + ".join(effects)]))


@cache
def expected(text):
    return fit(panel(), text)


@pytest.mark.parametrize(("call", "controls", "effects"), FITS, ids=[formula(*f) for f in FITS])
@settings(max_examples=3, phases=[Phase.generate])
@given(seed=st.integers(0, 2**32 - 1))
def test_renaming_and_reordering(call, controls, effects, seed):
    rng, data = np.random.default_rng(seed), panel()
    names = dict(zip(data.columns, rng.permutation(NAMES).tolist(), strict=False))
    pairs = ["^".join(rng.permutation(factor.split("^"))) for factor in effects]
    text = formula(call, rng.permutation(controls), rng.permutation(pairs).tolist())
    text = re.sub(r"\b\w+\b(?![(=])", lambda word: names.get(word[0], word[0]), text)
    renamed = data[rng.permutation(data.columns)].rename(columns=names)
    assert same(fit(renamed, text), expected(formula(call, controls, effects)), 1e-4)
