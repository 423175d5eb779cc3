"""A row of the results that rests on too little is left out, and the others stand."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from rieszreg import DataError, Lasso, dml, table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def panel():
    """The first unit has a kind of its own, which sorts between the others."""
    rng, (unit, year) = np.random.default_rng(0), np.divmod(np.arange(1200), 4)
    x, z, z2, chance, shock, noise = rng.standard_normal((6, 1200))
    first = np.r_[2, rng.choice([2, 3, 9], 299)][unit]
    kind = np.r_[["rare"], rng.choice(["common", "usual"], 299)][unit]
    data = pd.DataFrame({"unit": unit, "year": year, "kind": kind, "x": x, "z": z, "z2": z2})
    data = data.assign(d=1 * (x / 2 + chance > 0), t=z + z2 + shock, on=1 * (year >= first))
    return data.assign(y=data.d + data.t / 4 + data.on + x + noise)


DATA = panel()
OTHERS = DATA[DATA.kind != "rare"]


def text(shown):
    return " ".join(str(shown).split())


def check_reports(result, lacking):
    assert not result.params.index.str.contains(lacking).any()
    assert np.isfinite(result.conf_int(joint=True)).all(axis=None)
    assert lacking in text(result).partition("There is no estimate for")[2]
    assert lacking not in text(table(result).as_text())  # a table speaks of what it shows
    assert text(pickle.loads(pickle.dumps(result))) == text(result)
    result.plot(ax=Figure().subplots())


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("ate(d, by=kind) | x", {}),
        ("ate(d, by=kind) | 1", {}),
        ("att(d, by=kind) | x", {"cluster": "unit"}),
        ("ate(d, by=kind) | x | unit", {}),
        ("ate(d, by=kind, along=x, at=[-0.5, 0.5]) | x", {}),
        ("apo(d, by=kind) | x", {}),
        ("plr(t, by=kind) | x", {}),
        ("plr(d, by=kind) | x | unit + year", {}),
        ("att(on, by=kind) | x | unit + year", {}),
        ("late(t, z > 0, by=kind) | x | unit", {}),
        ("deriv(t, by=kind) | x", {}),
        ("late(t, z > 0, by=kind) | x", {}),
        ("pliv(t, z, by=kind) | x | unit", {}),
        ("pliv(t, z, z2, by=kind) | x", {}),
        ("qte(d, by=kind, at=0.5) | x", {}),
        ("rd(z, by=kind) | 1", {}),
        ("did(on, time=year, unit=unit, by=kind) | 1", {}),
        ("did(on, time=year, unit=unit, by=kind) | x", {}),
    ],
)
def test_a_tiny_group_costs_only_its_own_rows(model, options):
    result, alone = (dml(f"y ~ {model}", data, **options) for data in (DATA, OTHERS))
    check_reports(result, "rare")
    assert list(result.params.index) == list(alone.params.index)
    assert (abs(result.params - alone.params) < 0.5 * alone.bse).all()
    assert_allclose(result.bse, alone.bse, rtol=0.15)
    assert 0 <= result.test_equal().pvalue <= 1


@pytest.mark.parametrize("rows", [1, 4, 60])
@pytest.mark.parametrize("call", ["ate", "att", "plr"])
def test_a_group_with_one_arm_leaves_every_analysis_working(call, rows):
    rare = DATA.index.isin(DATA.index[DATA.d == 0][:rows])
    data = DATA.assign(kind=np.where(rare, "a rare", np.where(DATA.unit % 2, "odd", "even")))
    result, alone = (dml(f"y ~ {call}(d, by=kind) | x", each) for each in (data, data[~rare]))
    check_reports(result, "rare")
    assert (abs(result.params - alone.params) < 0.5 * alone.bse).all()
    assert_allclose(result.bse, alone.bse, rtol=0.15)
    assert len(result.estimators()) == 2
    assert "kind=odd" in text(result.sensitivity())
    assert text(result.diagnostics())


@pytest.mark.parametrize(
    "model",
    [
        "deriv(t, by=kind) | x",
        "transport(t=t + 0.1, by=kind) | x",
        "qte(d, by=kind) | x",
        "late(t, z > 0, by=kind) | x",
        "ate(d, by=kind) | x | year",
        "ate(kind, ref='common') | x",
        "apo(kind) | x",
        "pliv(t, z, by=kind) | x | unit",
        "did(on, time=year, unit=unit, by=kind) | x",
    ],
)
def test_one_row_may_be_a_group_or_an_arm(model):
    data = DATA.assign(kind=DATA.kind.mask(DATA.index.isin([0, 2, 3]), "usual"))
    check_reports(dml(f"y ~ {model}", data), "rare")


def test_a_group_whose_treatment_never_changes_is_left_out():
    data = DATA.assign(kind=np.where(DATA.unit < 50, "never", "later"))
    result = dml(
        "y ~ plr(on, by=kind) | 1 | unit + year", data.assign(on=data.on * (data.unit >= 50))
    )
    check_reports(result, "never")


def test_other_calls_keep_the_tiny_groups_rows():
    result = dml("y ~ ate(d) + ate(d, by=kind) | x", DATA)
    assert (result.nobs, len(result.params)) == (len(DATA), 3)


def test_a_tiny_arm_costs_only_its_own_contrast():
    result, alone = (dml("y ~ ate(kind, ref='common') | x", data) for data in (DATA, OTHERS))
    check_reports(result, "rare")
    assert (abs(result.params - alone.params) < 0.5 * alone.bse).all()


def test_a_group_that_lacks_one_arm_keeps_its_other_contrasts():
    arm = np.where(DATA.d, np.where((DATA.z > 0) & (DATA.unit >= 20), "c", "b"), "a")
    result = dml("y ~ ate(arm, ref='a', by=unit < 20) | x", DATA.assign(arm=arm))
    assert [name.count("b vs a") for name in result.params.index] == [1, 1, 0]


@pytest.mark.parametrize("options", [{}, {"cluster": "unit"}])
def test_a_group_that_one_row_outweighs_is_left_out(options):
    data = DATA.assign(kind=DATA.kind.mask(DATA.unit < 10, "rare"))
    weights = np.where(data.index == 0, 1000.0, 1.0)
    check_reports(dml("y ~ ate(d, by=kind) | 1", data, weights=weights, **options), "rare")


def test_a_call_with_no_row_left_is_refused():
    with pytest.raises(DataError, match="Too few rows in an arm: kind = rare has 4"):
        dml("y ~ ate(kind, ref='rare') | x", DATA)
    with pytest.raises(DataError, match="rests on one cluster"):
        dml("y ~ ate(d, by=year) | x", DATA, cluster="year")


def test_a_thin_event_time_leaves_the_weighted_average_as_it_is():
    rng, (state, year) = np.random.default_rng(0), np.divmod(np.arange(600), 12)
    first = np.repeat([10, 4, 6, 99], [5, 12, 13, 20])
    people, d = np.r_[39, 29, 1, 1, 2, rng.uniform(3, 12, 45)], year >= first[state]
    data = pd.DataFrame({"y": d + rng.standard_normal(600), "d": d, "state": state, "year": year})
    result = dml("y ~ did(d, time=year, unit=state) | 1", data, weights=people[state])
    check_reports(result, "event time -9")
    y, effects, sizes = data.y.to_numpy().reshape(50, 12), [], []
    for g, t in [(c, t) for c in (4, 6, 10) for t in range(c, 12)]:
        change = y[:, t] - y[:, g - 1]
        own, never = (np.average(change, weights=people * (first == c)) for c in (g, 99))
        effects.append(own - never)
        sizes.append(people[first == g].sum())
    assert_allclose(result.params.iloc[0], np.average(effects, weights=sizes))
    assert 0 <= result.test_pretrends().pvalue <= 1
    assert len(result.by_cohort.params) == 3
    assert "no estimate for did(d)[cohort 10]" in text(result.by_cohort)


@pytest.mark.parametrize("instruments", ["z", "z, z2"])
@pytest.mark.parametrize("controls", ["1 | unit", "x + on + d | unit", "x | unit + year"])
@pytest.mark.parametrize("riesz", [None, Lasso()])
def test_groups_within_units_have_first_stages(instruments, controls, riesz):
    data = DATA.assign(kind=np.random.default_rng(1).choice(list("abc"), len(DATA)))
    result = dml(f"y ~ pliv(t, {instruments}, by=kind) | {controls}", data, riesz=riesz)
    assert len(result.params) == 3
    assert (abs(result.params - 0.25) < 3 * result.bse).all()
