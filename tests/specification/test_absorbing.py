"""Which factors are absorbed, the rows and clusters that follow, and what is refused."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf

from rieszreg import DataError, FormulaError, OverlapError, SizeError, dml

QUICK = {"repeats": 1, "dictionary": "linear"}


def make_panel(units, periods):
    rng = np.random.default_rng(0)
    unit, year = np.divmod(np.arange(units * periods), periods)
    level, (x, chance, noise) = rng.normal(size=units)[unit], rng.normal(size=(3, len(unit)))
    t = 0.5 * level + chance
    data = pd.DataFrame({"unit": unit, "year": year, "x": x, "t": t, "d": 1 * (t > 0)})
    return data.assign(y=data.d + x + 2 * level + noise, level=level)


PANEL = make_panel(100, 5)


def text_of(result):
    return " ".join(result.summary().as_text().split())


def test_singletons_are_dropped_until_none_is_left():
    # Dropping the lone year 9 leaves unit 100 alone, and then the year 8.
    chain = PANEL.head(3).assign(unit=[100, 100, 0], year=[9, 8, 8])
    result = dml("y ~ plr(t) | 1 | unit + year", pd.concat([PANEL, chain]))
    assert result.nobs == len(PANEL)
    assert "Dropped, singletons: 3" in text_of(result)


def test_a_factor_clusters_where_it_has_enough_levels():
    assert dml("y ~ plr(t) | 1 | unit + year", PANEL).table_facts["Clusters"] == "100"
    assert "Errors are not clustered" in text_of(dml("y ~ plr(t) | 1 | year", PANEL))
    assert dml("y ~ plr(t) | 1 | unit", PANEL, cluster=False).cov_type == "robust"


def test_spellings_agree():
    data = PANEL[["y", "t", "x", "unit", "year"]]
    expected = dml("y ~ plr(t) | x | unit + year", data, **QUICK).params.item()
    for rest in (". | C(unit) + factor(year)", "x | unit + year + unit", "x + C(unit) | year"):
        found = dml(f"y ~ plr(t) | {rest}", data, cluster="unit", **QUICK)
        assert found.params.item() == pytest.approx(expected)


@pytest.mark.parametrize("periods", [4, 60], ids=["small levels", "large levels"])
@pytest.mark.parametrize("call", ["ate(d)", "plr(d)"])
def test_clustering_does_not_move_the_estimate(call, periods):
    data = make_panel(2400 // periods, periods)
    formula = f"y ~ {call} | x + C(unit)"
    plain, clustered = (dml(formula, data, cluster=c, **QUICK) for c in (False, "unit"))
    assert plain.params.item() == pytest.approx(clustered.params.item(), abs=plain.bse.item() / 3)
    assert plain.params.item() == pytest.approx(1, abs=3 * plain.bse.item())


def test_the_effect_may_vary_with_large_levels():
    data = make_panel(40, 80)
    gain = 3 * data.level.abs()
    result = dml("y ~ ate(d) | x + C(unit)", data.assign(y=data.y + data.d * gain), **QUICK)
    assert result.params.item() == pytest.approx(1 + gain.mean(), abs=0.12)


def test_potential_outcomes_with_small_levels_among_the_controls():
    result = dml("y ~ apo(d) | x + C(unit)", PANEL, **QUICK)
    untreated = (PANEL.y - PANEL.d).mean()
    np.testing.assert_allclose(result.params, [untreated, untreated + 1], atol=0.15)


def test_five_thousand_levels():
    result = dml("y ~ ate(d) | x + C(unit)", make_panel(5000, 3), **QUICK)
    assert result.params.item() == pytest.approx(1, abs=0.07)


@pytest.mark.parametrize(("states", "years", "each"), [(15, 10, 1), (30, 6, 25), (40, 32, 1)])
def test_states_and_years_that_fix_a_law_give_the_two_way_regression(states, years, each):
    data = make_panel(states, years * each).eval(f"year = year % {years}")
    data["d"] = 1 * (data.year >= 2 + data.unit % 3) * (data.unit % 2)
    result = dml("y ~ plr(d) | C(year) + C(unit)", data)
    peer = smf.ols("y ~ d + C(year) + C(unit)", data).fit()
    assert result.params.item() == pytest.approx(peer.params["d"])
    many = [name for name in ("unit", "year") if data[name].nunique() >= 10]
    each = [dml("y ~ plr(d) | 1 | unit + year", data, cluster=name).bse.item() for name in many]
    assert result.bse.item() == pytest.approx(max(each))


def test_states_beside_their_counties_change_nothing():
    data = make_panel(240, 8).eval("state = unit // 20")
    data["d"] = 1 * (data.year >= 2 + data.state % 3) * (data.state % 2)
    found = dml("y ~ plr(d) | C(unit) + C(state) + C(year)", data)
    assert found.params.item() == pytest.approx(
        dml("y ~ plr(d) | 1 | unit + year", data).params.item()
    )


@pytest.mark.parametrize("kind", ["balanced", "uneven", "dask"])
def test_an_id_of_digits_kept_as_text_is_a_factor(kind):
    data = make_panel(100, 9).query("year <= unit % 9") if kind == "uneven" else PANEL
    rest = "x + C(year)" if kind == "uneven" else "x"
    expected = dml(f"y ~ plr(t) | C(unit) + {rest}", data, **QUICK)
    data = data.astype({"unit": str})
    data = dd.from_pandas(data, 2) if kind == "dask" else data
    found = dml(f"y ~ plr(t) | unit + {rest}", data, **QUICK)
    assert found.params.item() == pytest.approx(expected.params.item())


def test_an_amount_kept_as_text_stays_an_amount():
    data = PANEL.assign(age=np.random.default_rng(0).integers(20, 65, len(PANEL)))
    fits = [
        dml("y ~ plr(t) | age + C(year)", data.astype({"age": kind}), **QUICK)
        for kind in (int, str)
    ]
    assert fits[0].params.item() == fits[1].params.item()


def test_staggered_adoption_points_to_did():
    staggered = PANEL.assign(d=1 * (PANEL.year >= 1 + PANEL.unit % 6))
    at_once = PANEL.assign(d=1 * (PANEL.year >= 2) * (PANEL.unit % 2))
    for data, points in ((staggered, True), (at_once, False), (PANEL, False)):
        text = text_of(dml("y ~ plr(d) | 1 | unit + year", data))
        assert ("did(d, time=year, unit=unit)" in text) == points


@pytest.mark.parametrize("rest", ["1 | unit + year", "C(unit) + C(year)", "x"])
@pytest.mark.parametrize("count", [1, 2])
def test_one_or_two_treated_clusters_are_refused(rest, count):
    data = PANEL.assign(d=1 * (PANEL.unit < count) * (PANEL.year > 1))
    with pytest.raises(DataError, match=f"only {count} of the clusters by unit"):
        dml(f"y ~ plr(d) | {rest}", data, cluster="unit")


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        ("apo(d) | x | unit", FormulaError, "level of the outcome"),
        ("dose(t) | x | unit", FormulaError, "level of the outcome"),
        ("dist_shift(to=PANEL) | x | unit", FormulaError, "other samples"),
        ("did(late_start, time=year, unit=unit) | x | unit", FormulaError, "no fixed effects"),
        ("plr(level) | x | year + unit", OverlapError, "function of the fixed effects 'unit'"),
        ("deriv(age) | x | unit + year", OverlapError, "fixed effects 'unit'.*'year'"),
        ("ate(d) | x | d", OverlapError, "function of the fixed effects 'd'"),
        ("plr(t) | 1 | unit^year", DataError, "leave 0 of 500 rows"),
        ("plr(t) | x + name", DataError, "'name' looks like an identifier"),
        ("plr(t) | x | units", FormulaError, "Did you mean 'unit'"),
        ("plr(t) | x | unit[year]", FormulaError, "Slopes go among the controls"),
        ("plr(t) | x | unit * year", FormulaError, "Cannot read the fixed effects"),
        ("plr(t) | x |", FormulaError, "Cannot read the fixed effects"),
    ],
)
def test_refusals(formula, error, message):
    data = PANEL.assign(age=PANEL.year - PANEL.level, name=[f"row {i}" for i in PANEL.index])
    data["late_start"] = (data.unit % 2) * (data.year > 2)
    with pytest.raises(error, match=message):
        dml(f"y ~ {formula}", data)


def test_a_clusters_id_as_a_number_is_given_its_spellings():
    with pytest.raises(FormulaError, match=r"C\(unit\).*\| x \| unit.*I\(unit\)"):
        dml("y ~ plr(t) | x + unit", PANEL, cluster="unit")
    assert dml("y ~ plr(t) | x + I(unit)", PANEL, cluster="unit", **QUICK).nobs == len(PANEL)


def test_too_many_totals_are_refused(monkeypatch):
    monkeypatch.setattr("rieszreg.crossfit.within.MAX_VALUES", 100)
    with pytest.raises(SizeError, match="past the limit of 100"):
        dml("y ~ plr(t) | x | unit", PANEL, **QUICK)


def with_a_law(units=30, periods=24):
    """A law stays in force in two units of three, and the shocks last."""
    data, rng = make_panel(units, periods), np.random.default_rng(1)
    first = np.where(np.arange(units) % 3, rng.integers(4, periods - 4, units), periods)
    law = 1 * (data.year >= first[data.unit])
    shocks = 0.3 * rng.normal(size=(units, periods)).cumsum(axis=1).ravel()
    return data.assign(law=law, y=law + shocks + 0.2 * data.level * data.year + data.x)


@pytest.mark.parametrize(
    "rest",
    [
        "1 | year + unit",
        "1 | census + unit",
        "1 | when + unit",
        "1 | half + year + unit",
        "C(unit) | year",
        "C(year) + C(unit)",
    ],
)
def test_units_are_the_clusters_wherever_they_are_listed(rest):
    data = with_a_law(22, 24)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.year, "D")
    data = data.assign(census=1980 + data.year, when=days, half=data.unit % 2)
    expected = dml("y ~ plr(law) | 1 | unit + year", data)
    found = dml(f"y ~ plr(law) | {rest}", data)
    assert found.table_facts["Clusters"] == "22"
    assert found.bse.item() == pytest.approx(expected.bse.item(), rel=0.01)


def test_two_treated_units_are_refused_in_either_order():
    data = PANEL.assign(law=(PANEL.unit < 2) & (PANEL.year > 2))
    with pytest.raises(DataError, match="Too few clusters"):
        dml("y ~ plr(law) | 1 | year + unit", data)


@pytest.mark.parametrize(
    "rest",
    [
        "plr(law) | x + C(unit):year | unit + year",
        "plr(law) | x + C(unit) * year + C(year)",
    ],
)
def test_a_law_that_stays_in_force_takes_a_trend_for_each_unit(rest):
    data = with_a_law()
    design = patsy.dmatrix("law + x + C(unit) * year + C(year)", data, return_type="dataframe")
    ols = pd.Series(np.linalg.lstsq(design, data.y, rcond=None)[0], design.columns)
    found = dml(f"y ~ {rest}", data)
    assert found.params.item() == pytest.approx(ols["law"], abs=found.bse.item())
    assert found.bse.item() < 0.25
    assert "unit = " not in text_of(found)


def test_a_product_of_the_codes_of_two_fixed_effects_is_refused():
    with pytest.raises(FormulaError, match=r"write C\(unit\):year"):
        dml("y ~ plr(t) | year:unit | unit + year", PANEL)


@pytest.mark.parametrize("time", ["post", "C(year)"])
def test_two_dummies_that_fix_the_treatment_give_the_textbook_regression(time):
    data = PANEL.assign(treated=1 * (PANEL.level > 0), post=1 * (PANEL.year > 2))
    data = data.assign(law=data.treated * data.post)
    ols = smf.ols(f"y ~ law + treated + {time}", data).fit(cov_type="HC1")
    found = dml(f"y ~ plr(law) | treated + {time}", data)
    assert found.params.item() == pytest.approx(ols.params["law"])
    assert found.bse.item() == pytest.approx(ols.bse["law"], rel=0.01)


def test_fixed_effects_written_in_place_of_the_controls_are_refused():
    data = PANEL.assign(firmid=PANEL.unit, paid=PANEL.unit, bid=PANEL.unit)
    with pytest.raises(FormulaError, match=r"numbers a panel's units.*C\(firmid\)"):
        dml("y ~ plr(t) | firmid + year", data)
    as_amount = dml("y ~ plr(t) | I(firmid)", data, **QUICK).params.item()
    for name in ("paid", "bid"):
        assert dml(f"y ~ plr(t) | {name}", data, **QUICK).params.item() == pytest.approx(as_amount)
