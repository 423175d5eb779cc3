"""trend_bounds: relative magnitudes for an event study."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.special import ndtri
from scipy.stats import multivariate_normal

from rieszreg import RieszError, dml
from rieszreg.inference.intervals import Inference
from rieszreg.inference.trends import RelativeMagnitudes, tail_between


def panel(noise=1.0, units=300):
    """Half adopt in period 4. Their trend drifts by 0.1, −0.3 and 0.2 before, and not after."""
    unit, time = np.indices((units, 7)).reshape(2, -1)
    treated, drift = unit % 2, np.cumsum([0, 0.1, -0.3, 0.2, 0, 0, 0])[time]
    d = treated * (time >= 4)
    y = 20 + time + treated * drift + 1.5 * d
    y += noise * np.random.default_rng(0).standard_normal(len(y))
    return pd.DataFrame({"y": y, "d": d, "unit": unit, "time": time, "g": unit // 2 % 2})


def fit(options="", data=None, outcome="y"):
    data = panel() if data is None else data
    return dml(f"{outcome} ~ did(d, time=time, unit=unit{options}) | 1", data)


@pytest.mark.parametrize("base", ["varying", "universal"])
def test_the_published_bounds_for_medicaid(shared_data, base):
    data = pd.read_csv(shared_data / "medicaid.csv.gz").query("year < 2016 and yexp2 != 2015")
    result = dml(f"dins ~ did(adoption=yexp2, time=year, unit=stfips, base='{base}') | 1", data)
    bounds = result.trend_bounds([0.5, 1, 2], at=0)
    assert_allclose(bounds, [[0.0241, 0.0673], [0.0171, 0.0720], [-0.0011, 0.0883]], atol=0.004)
    assert 1.5 < bounds.breakdown < 2


@pytest.mark.parametrize("base", ["varying", "universal"])
@pytest.mark.parametrize(("at", "periods"), [(0, 1), (2, 3), ([0, 1], 1.5)])
def test_without_noise_they_are_the_identified_set(base, at, periods):
    bounds = fit(f", base='{base}'", panel(noise=1e-6)).trend_bounds([0, 1, 2], at=at)
    assert_allclose(bounds, 1.5 + 0.3 * periods * np.outer([0, 1, 2], [-1, 1]), atol=1e-4)
    assert bounds.breakdown == pytest.approx(1.5 / 0.3 / periods, rel=1e-4)


def test_they_start_at_the_interval_and_reach_zero_at_the_breakdown():
    result = fit()
    bounds = result.trend_bounds(np.linspace(0, 2, 21), alpha=0.1)
    assert_allclose(bounds.loc[0], result.conf_int(0.1).loc["did(d)[event time 0]"], rtol=1e-4)
    assert bounds["upper"].is_monotonic_increasing
    assert result.trend_bounds(bounds.breakdown, alpha=0.1)["lower"].item() == pytest.approx(
        0, abs=1e-5
    )
    assert fit(data=panel().eval("y = y - 1.5 * d")).trend_bounds(1).breakdown == 0
    assert fit(outcome="I(-y)").trend_bounds(1, alpha=0.1).breakdown == pytest.approx(
        bounds.breakdown
    )


@settings(max_examples=15, derandomize=True)
@given(st.floats(-0.95, 0.995), st.floats(0, 3), st.floats(0, 3))
def test_a_point_between_two_means_is_seldom_missed(correlation, below, above):
    critical = -ndtri(tail_between(np.array([correlation]), 0.05)[0])
    cdf = multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], seed=0).cdf
    for means in (np.array([-below, above]), np.array([0, above])):
        assert cdf(means - critical) + cdf(-means - critical) < 0.0505


def test_the_edge_of_the_identified_set_is_covered_without_waste():
    draws = np.array([0.0, 4, 1]) + np.random.default_rng(0).standard_normal((400, 3))
    zeros, df = np.zeros(3), np.full(3, np.inf)
    each = (Inference(draw, np.eye(3), df, zeros, zeros, zeros) for draw in draws)
    limits = np.array([RelativeMagnitudes(one, 1.0, 0.05).limits(1.0) for one in each])
    assert 0.925 < np.mean(limits[:, 1] >= 4) < 0.975


def test_ratios_are_bounded_in_logs():
    data = panel(noise=0.1)
    ratio, percent = (
        fit(f", scale='{s}'", data).trend_bounds([0, 1]) for s in ("ratio", "percent")
    )
    assert_allclose(percent, 100 * (ratio - 1))
    assert_allclose(ratio, 1 + fit(data=data).trend_bounds([0, 1]) / 24, atol=0.003)
    assert percent.breakdown == pytest.approx(ratio.breakdown)


def test_groups_and_outcomes_have_their_own_rows_and_all_are_drawn():
    data = panel().eval("twice = 2 * y")
    bounds = pickle.loads(pickle.dumps(fit(", by=g", data, "y + twice").trend_bounds([1, 2])))
    alone = fit(data=data[data.g == 1]).trend_bounds([1, 2])
    assert_allclose(bounds.loc["twice: did(d)[g=1]"], 2 * alone, atol=0.03)
    assert bounds.breakdown["y: did(d)[g=1]"] == pytest.approx(alone.breakdown, rel=0.02)
    assert f"Breakdown multiple: {alone.breakdown:.3g}" in repr(alone)
    drawn = [bar[:, 1] for bars in bounds.plot().collections for bar in bars.get_segments()]
    assert_allclose(drawn, bounds)
    pyplot.close("all")


def test_groups_keep_their_order_where_the_first_lacks_the_earliest_period():
    result = fit(", by=g", panel().query("g == 1 or time > 0"))
    assert list(result.trend_bounds().breakdown.index) == ["did(d)[g=0]", "did(d)[g=1]"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"multiples": [-1]}, r"multiples is \[-1\]"),
        ({"multiples": [1, np.nan]}, "multiples is"),
        ({"multiples": "big"}, "multiples is"),
        ({"at": -1}, "at is -1"),
        ({"at": 2014}, "no estimate at event time 2014"),
        ({"alpha": 95}, "alpha"),
    ],
)
def test_refusals_say_why(arguments, message):
    with pytest.raises(RieszError, match=message):
        fit().trend_bounds(**arguments)


def test_other_results_have_none():
    for result in (dml("y ~ ate(d) | 1", panel()), fit(data=panel().query("2 < time < 5"))):
        with pytest.raises(RieszError, match="They need did"):
            result.trend_bounds()
    with pytest.raises(RieszError, match="no estimate before adoption"):
        fit(data=panel().query("time > 2")).trend_bounds()


def test_with_several_cohorts_they_do_not_depend_on_how_the_event_study_is_shown():
    data = panel().assign(d=lambda rows: rows.unit % 2 * (rows.time >= 3 + 2 * rows.g))
    expected = fit(data=data).trend_bounds(at=1)
    for options in (", base='universal'", ", at=[0]"):
        assert_allclose(fit(options, data).trend_bounds(at=1), expected)
