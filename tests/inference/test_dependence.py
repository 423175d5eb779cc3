"""Errors for surveys, time series and maps, against textbook formulas and published values."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter

from rieszreg import HAC, Conley, DataError, RieszError, dml, table
from rieszreg.inference.kernels import neighbours_products, on_sphere

FORMULA = "y ~ plr(d) | x"
WHERE = Conley("lat", "lon", km=150)


def simulate(seed=0, units=60, size=8):
    """The rows of a unit share a period, a place and their shocks."""
    rng, unit = np.random.default_rng(seed), np.repeat(np.arange(units), size)
    x, *own = rng.standard_normal((5, len(unit)))
    noise, shock, z, score = rng.standard_normal((4, units))[:, unit] + 0.5 * np.array(own)
    data = pd.DataFrame({"x": x, "z": z, "score": score, "d": z + shock, "unit": unit})
    data = data.assign(y=data.d + x + noise, arm=shock > 0, stratum=unit // 3, psu=unit % 3)
    data = data.assign(w=rng.uniform(1, 3, len(unit)), k=rng.integers(0, 2, len(unit)))
    return data.assign(lat=unit // 6 * 1.0, lon=(unit % 6 + 358.0) % 360 - 180, t=data.index)


DATA = simulate()


def influence(result, weights=None):
    weights = 1.0 if weights is None else (weights / weights.mean()).to_numpy()[:, None]
    return result.scores.to_numpy() * weights / result.nobs


def haversine(lat, lon):
    up, around = np.radians(np.asarray(lat)), np.radians(np.asarray(lon))
    across = np.outer(np.cos(up), np.cos(up)) * np.sin((around - around[:, None]) / 2) ** 2
    return 2 * 6371 * np.arcsin(np.sqrt((np.sin((up - up[:, None]) / 2) ** 2 + across).clip(0, 1)))


# Published values


def test_nhanes_keeps_its_design_with_the_strata_as_controls(shared_data):
    data = pd.read_csv(shared_data / "nhanes.csv.gz")
    design = {"strata": "SDMVSTRA", "cluster": "SDMVPSU", "weights": "WTMEC2YR"}
    result = dml("HI_CHOL ~ plr(RIAGENDR) | C(race) + agecat + C(SDMVSTRA)", data, **design)
    assert result.bse.iloc[0] == pytest.approx(0.007915, rel=0.1)


def test_nhanes_has_the_errors_of_svyglm(shared_data):
    data = pd.read_csv(shared_data / "nhanes.csv.gz")
    design = {"strata": "SDMVSTRA", "cluster": "SDMVPSU", "weights": "WTMEC2YR"}
    result = dml("HI_CHOL ~ plr(RIAGENDR) | C(race) + agecat", data, **design)
    assert result.bse.iloc[0] == pytest.approx(0.007915, rel=0.02)
    half = np.ptp(result.conf_int().to_numpy()) / 2
    assert half / result.bse.iloc[0] == pytest.approx(stats.t.ppf(0.975, 16))


def test_frozen_juice_has_the_errors_of_statsmodels(shared_data):
    data = pd.read_csv(shared_data / "frozen_juice.csv.gz")
    data["change"] = 100 * np.log(data.price / data.ppi).diff()
    result = dml("change ~ plr(fdd) | 1", data, vcov=HAC(data.index, lags=7))
    assert result.bse.iloc[0] == pytest.approx(0.1331, rel=0.02)


def test_quakes_have_the_errors_of_fixest(shared_data):
    data = pd.read_csv(shared_data / "quakes.csv.gz")
    result = dml("depth ~ plr(mag) | 1", data, vcov=Conley("lat", "long", km=100))
    assert result.bse.iloc[0] == pytest.approx(19.18, rel=0.1)


# Surveys


def test_strata_count_the_units_that_a_domain_lacks_and_those_that_stand_alone():
    data = simulate(units=301, size=3)
    data.loc[data.unit % 30 == 1, "w"] = 0.0
    result = dml(FORMULA, data, strata="stratum", cluster="psu", weights="w")
    kept = data[data.w > 0]
    own = pd.Series(influence(result, kept.w)[:, 0], kept.index)
    totals = own.reindex(data.index, fill_value=0).groupby(data.unit).sum().to_numpy()
    expected = 3 * totals[:300].reshape(100, 3).var(axis=1, ddof=1).sum() + totals[300] ** 2
    assert result.bse.iloc[0] ** 2 == pytest.approx(expected, rel=0.05)
    text = " ".join(str(result.summary()).split())
    assert "1 of the 101 strata has a single sampling unit" in text


@pytest.mark.parametrize("cluster", [None, "unit"])
def test_one_stratum_changes_nothing(cluster):
    plain = dml("y ~ ate(arm) | x", DATA, cluster=cluster)
    one = dml("y ~ ate(arm) | x", DATA, cluster=cluster, strata=np.zeros(len(DATA)))
    assert one.bse.iloc[0] == pytest.approx(plain.bse.iloc[0], rel=1e-6)


def test_effects_that_differ_between_strata_are_no_noise():
    data = simulate(size=20).assign(arm=lambda f: f.index % 2)
    data["y"] = data.arm * data.stratum + data.x
    data["y"] += np.random.default_rng(1).standard_normal(len(data))
    stratified = dml("y ~ ate(arm) | x", data, strata="stratum", cluster="psu")
    assert stratified.bse.iloc[0] < dml("y ~ ate(arm) | x", data, cluster="unit").bse.iloc[0] / 3


@pytest.mark.parametrize("size", [1, 6])
def test_pairs_with_effects_of_their_own_have_the_paired_error(size):
    data = simulate(units=120, size=size).assign(pair=lambda f: f.unit // 2)
    data["d"] = data.unit % 2
    gaps = np.diff(data.groupby("unit").y.mean().to_numpy().reshape(-1, 2))
    result = dml("y ~ plr(d) | 1 | pair", data, strata="pair", cluster="unit" if size > 1 else None)
    assert result.bse.iloc[0] == pytest.approx(stats.sem(gaps)[0], rel=0.03)
    assert "clustered by stratum" in " ".join(str(result.summary()).split())


@pytest.mark.parametrize("strata", ["pair", np.arange(600) // 40])
def test_small_strata_among_the_controls_leave_noise_to_measure(strata):
    data = simulate(units=30, size=20).assign(pair=lambda f: f.unit // 2)
    formula = "y ~ plr(d) | x + C(pair)"
    result = dml(formula, data, strata=strata, cluster="unit")
    assert result.bse.iloc[0] == pytest.approx(dml(formula, data, cluster="pair").bse.iloc[0])


# Time series


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 12), st.sampled_from(["t", "unit"]), st.integers(0, 99))
def test_lags_give_bartletts_kernel_in_any_order_and_with_gaps(lags, time, seed):
    data = DATA[DATA.unit % 7 != 3].sample(frac=0.9, random_state=seed)
    result = dml("y + z ~ plr(d) | x", data, vcov=HAC(time, lags=lags))
    times, a = data[time].to_numpy(), influence(result)
    kernel = (1 - np.abs(times - times[:, None]) / (lags + 1)).clip(0)
    periods = len(set(times))
    assert result.cov_params().to_numpy() == pytest.approx(
        a.T @ kernel @ a * periods / (periods - 1)
    )


def test_a_panel_has_the_errors_of_driscoll_and_kraay():
    data = simulate(units=200)
    result = dml("y ~ plr(d) | 1", data, vcov=HAC("unit", lags=3))
    options = {"time": data.unit.to_numpy(), "maxlags": 3, "use_correction": False}
    peer = sm.OLS(data.y, sm.add_constant(data.d)).fit(cov_type="hac-groupsum", cov_kwds=options)
    assert result.bse.iloc[0] == pytest.approx(peer.bse["d"], rel=0.03)
    assert "Driscoll–Kraay" in str(result.summary())


MONTHS = pd.period_range("1990-01", periods=60, freq="M")


@pytest.mark.parametrize(
    "times",
    [
        MONTHS,
        MONTHS.to_timestamp(how="end"),
        MONTHS.astype(str),
        MONTHS.year * 100 + MONTHS.month,
        (MONTHS.year + MONTHS.month / 100).astype("float32"),
        (1990 + np.arange(60) // 4) * 10 + np.arange(60) % 4 + 1,
        (1990 + np.arange(60) // 4) * 100 + np.arange(60) % 4 + 1,
        1990 + np.arange(60) // 4 + (np.arange(60) % 4 + 1) / 10,
        1990 + np.arange(60) / 4,
        (1990 + np.arange(60) // 52) * 100 + np.arange(60) % 52 + 1,
        pd.date_range("2020-12-01", periods=60).strftime("%Y%m%d").astype(int),
        np.round(MONTHS.year + (MONTHS.month - 1) / 12, 3),
        pd.period_range("1990Q1", periods=60, freq="Q").astype(str),
        pd.bdate_range("2020-01-01", periods=60),
        pd.date_range("2020-01-01", periods=60, freq="h", tz="UTC"),
    ],
)
def test_times_may_take_any_form(times):
    data = DATA[~DATA.unit.isin([9, 20, 21, 22])]
    found = dml(FORMULA, data.assign(t=times[data.unit]), vcov=HAC("t", lags=4))
    assert found.bse.iloc[0] == pytest.approx(dml(FORMULA, data, vcov=HAC("unit", 4)).bse.iloc[0])


def test_chosen_lags_find_the_long_run_variance():
    rng = np.random.default_rng(0)
    d, noise = lfilter([0.6], [1, -0.8], rng.standard_normal((2, 40_000)))
    data = pd.DataFrame({"y": d + noise, "d": d, "t": range(40_000)})
    result = dml("y ~ plr(d) | 1", data, vcov=HAC("t"))
    assert result.bse.iloc[0] == pytest.approx(np.sqrt(1.64 / 0.36 / 40_000), rel=0.1)
    assert result.plan.loc["Lags", "choice"] == "199"


def test_joint_tests_are_hotellings():
    result = dml("y + z + score ~ plr(d) | x", DATA, strata="stratum", cluster="psu")
    wald = result.params @ np.linalg.solve(result.cov_params(), result.params)
    assert result.wald_test().statistic == pytest.approx(wald * 38 / 40 / 3)


# Maps


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 700), st.floats(1, 25_000), st.floats(-90, 90), st.integers(0, 99))
def test_neighbours_are_found_across_the_date_line_and_the_poles(n, km, middle, seed):
    rng = np.random.default_rng(seed)
    lat, lon = (middle + rng.normal(0, 5, n)).clip(-90, 90), 180 + rng.normal(0, 10, n)
    a = rng.standard_normal((rng.choice([2, 40]), n))
    found = neighbours_products(on_sphere(lat, (lon + 180) % 360 - 180), a, km)
    assert found == pytest.approx(a @ (haversine(lat, lon) <= km) @ a.T, abs=1e-8)


def test_conley_is_the_sum_over_neighbours_wherever_the_map_lies():
    result = dml(FORMULA, DATA, vcov=WHERE)
    a = influence(result)[:, 0]
    expected = a @ (haversine(DATA.lat, DATA.lon) <= 150) @ a * 60 / 59
    assert result.bse.iloc[0] ** 2 == pytest.approx(expected)
    assert pickle.loads(pickle.dumps(result)).bse.equals(result.bse)
    assert "Conley (150 km)" in str(table([result]))


def test_conley_is_never_negative():
    place = np.arange(400)
    data = pd.DataFrame({"lat": 0.0, "lon": place * 0.8, "d": (-1.0) ** (place // 2)})
    data["y"] = data.d * (-1.0) ** place + np.random.default_rng(0).normal(0, 0.1, 400)
    result = dml("y ~ plr(d) | 1", data, vcov=Conley("lat", "lon", km=100))
    a = influence(result)[:, 0]
    assert a @ (haversine(data.lat, data.lon) <= 100) @ a < 0
    assert result.bse.iloc[0] ** 2 == pytest.approx(a @ a * 400 / 399)


# All kinds


@pytest.mark.parametrize(
    "call",
    ["ate(arm, by=k)", "ate(arm, along=x)", "qte(arm)", "pliv(d, z, score)", "rd(score)"],
)
def test_every_functional_sees_each_kind(call):
    """With no reach beyond a unit, each kind must give about the errors of clusters."""
    data = simulate(units=120)

    def error(**options):
        result = dml(f"y ~ {call} | x", data, repeats=1, **options)
        return (result.band()["se"] if "along" in call else result.bse).mean()

    clustered = error(cluster="unit")
    assert error(vcov=HAC("unit", lags=0)) == pytest.approx(clustered, rel=0.15)
    assert error(vcov=Conley("lat", "lon", km=20)) == pytest.approx(clustered, rel=0.15)
    assert error(strata="stratum", cluster="psu") == pytest.approx(clustered, rel=0.15)


@pytest.mark.parametrize("vcov", [HAC("unit"), WHERE])
def test_the_order_of_the_rows_does_not_matter(vcov):
    shuffled = dml(FORMULA, DATA.sample(frac=1, random_state=0), vcov=vcov)
    assert shuffled.bse.iloc[0] == pytest.approx(dml(FORMULA, DATA, vcov=vcov).bse.iloc[0], 1e-3)


@pytest.mark.parametrize("units", ["unit=unit", "group=stratum"])
def test_did_refuses_serial_errors(units):
    data = DATA.assign(year=DATA.t % 8, law=(DATA.t % 8 > 3) & (DATA.stratum < 10))
    with pytest.raises(DataError, match="allows any serial correlation"):
        dml(f"y ~ did(law, time=year, {units}) | 1", data, vcov=HAC("year"))


@pytest.mark.parametrize(
    ("column", "value", "vcov", "message"),
    [
        ("t", np.nan, HAC("t"), "'t' is missing in row 17"),
        ("t", "spring", HAC("t"), "'t' is spring in row 17"),
        ("lat", 91.0, WHERE, "'lat' is 91 in row 17"),
        ("lon", np.inf, WHERE, "'lon' is inf in row 17"),
        ("lon", "12E", WHERE, "'lon' is 12E in row 17"),
    ],
)
def test_a_bad_site_names_its_row(column, value, vcov, message):
    data = DATA.assign(**{column: DATA[column].astype(object).mask(DATA.index == 17, value)})
    with pytest.raises(DataError, match=message):
        dml(FORMULA, data, vcov=vcov)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vcov": "HC1"}, "vcov= takes HAC"),
        ({"vcov": HAC("t"), "cluster": "unit"}, "cannot be combined with cluster="),
        ({"vcov": HAC("unit", lags=59)}, "of all pairs of rows"),
        ({"vcov": Conley("lat", "lon", km=5000)}, "joins 100% of all pairs"),
        ({"vcov": HAC("k")}, "needs 5 distinct values of k"),
        ({"strata": "unit", "cluster": "stratum"}, "not swapped"),
        ({"strata": "stratum", "cluster": ["psu", "k"]}, "takes one variable"),
    ],
)
def test_what_cannot_measure_noise_is_refused(options, message):
    with pytest.raises(RieszError, match=message):
        dml(FORMULA, DATA, **options)


def test_absorbed_strata_are_not_taken_for_clusters():
    result = dml(f"{FORMULA} | stratum", DATA, strata="stratum")
    assert (result.table_facts["Strata"], result.table_facts.get("Clusters")) == ("20", None)


def test_rd_allows_for_clusters_that_are_nearly_ranges_of_the_running_variable():
    rng = np.random.default_rng(0)
    v = np.linspace(-1, 1, 2000)
    data = pd.DataFrame({"v": v, "y": rng.standard_normal(2000), "bin": np.arange(2000) // 50})
    exact = dml("y ~ rd(v) | 1", data, cluster="bin")
    data.loc[[1049, 1050], "bin"] = [21, 20]
    nearly = dml("y ~ rd(v) | 1", data, cluster="bin")
    assert np.ptp(nearly.conf_int()) == pytest.approx(np.ptp(exact.conf_int()), rel=0.15)


def test_given_folds_may_split_blocks():
    result = dml(FORMULA, DATA, vcov=HAC("unit"), folds=DATA.unit // 13)
    assert result.bse.iloc[0] == pytest.approx(
        dml(FORMULA, DATA, vcov=HAC("unit")).bse.iloc[0], 0.1
    )


def test_too_few_blocks_are_explained():
    with pytest.raises(DataError, match="A smaller lags= or km="):
        dml("y ~ ate(late) | x", DATA.assign(late=DATA.t > 450), vcov=HAC("t"))


def test_more_folds_than_blocks_are_explained():
    with pytest.raises(DataError, match=r"more folds .* A smaller lags= or km="):
        dml(FORMULA, DATA, vcov=HAC("unit"), folds=100)


def test_an_error_that_only_mentions_clusters_gets_no_advice_on_blocks():
    with pytest.raises(DataError, match="'clusters' is the outcome") as caught:
        dml(f"{FORMULA} + clusters", DATA.assign(clusters=2 * DATA.y), vcov=HAC("t"))
    assert "lags=" not in str(caught.value)
