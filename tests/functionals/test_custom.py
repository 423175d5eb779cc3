"""Users' own functionals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from rieszreg import FormulaError, RieszError, dml, register
from rieszreg.datasets import simulate_binary, simulate_continuous
from rieszreg.estimand.registry import REGISTRY

DATA = simulate_binary(800, 2, seed=1).data.eval("w = exp(x2 / 3)").eval("g = x2 > 0")


@pytest.fixture(autouse=True)
def restore_registry():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)


def switch(data, f, column, on=1, off=0):
    return f(data.assign(**{column: on})) - f(data.assign(**{column: off}))


def assert_same(own, builtin, data, **options):
    ours, theirs = (dml(f"y ~ {call} | x1 + x2", data, **options) for call in (own, builtin))
    assert_allclose(ours.params, theirs.params, rtol=1e-6)
    assert_allclose(ours.bse, theirs.bse, rtol=1e-6)


@pytest.mark.parametrize("option", ["", ", tilt=w", ", by=g", ", tilt=d", ", along=x1, at=[0, 1]"])
@pytest.mark.parametrize("weights", [None, "w"])
def test_a_registered_copy_of_ate_agrees_with_it(option, weights):
    register(switch)
    assert_same(f"switch(d{option})", f"ate(d{option})", DATA, weights=weights, repeats=1)


@pytest.mark.parametrize(
    ("values", "levels"),
    [
        (DATA.d == 1, ""),
        (DATA.d == 1, ", True, False"),
        (DATA.d.map({1: "yes", 0: "no"}), ", 'yes', 'no'"),
        (pd.Categorical(DATA.d.map({1: "yes", 0: "no"})), ", on='yes', off='no'"),
    ],
    ids=["bool as numbers", "bool", "text", "categorical"],
)
def test_the_treatment_may_have_any_type(values, levels):
    register(switch)
    assert_same(f"switch(d{levels})", "ate(d)", DATA.assign(d=values))


def test_a_cap_is_a_transport():
    @register
    def cap(data, f, column, limit):
        return f(data.assign(**{column: data[column].clip(upper=limit)})) - f(data)

    assert_same("cap(d, 1)", "transport(d=np.minimum(d, 1))", simulate_continuous(800, 2).data)


def test_changing_the_frame_in_place_harms_nothing():
    @register
    def in_place(data, f):
        data["d"] = 1
        treated = f(data)
        data["d"] = 0
        return treated - f(data)

    data = DATA.copy()
    assert_same("in_place()", "ate(d)", data)
    pd.testing.assert_frame_equal(data, DATA)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda data, f: switch(data, f, "d") ** 2, "not linear"),
        (lambda data, f: np.maximum(switch(data, f, "d"), 0), "not linear"),
        (lambda data, f: f(data.assign(d=1)) / f(data), "not linear"),
        (lambda data, f: switch(data, f, "d") + 1, "not linear"),
        (lambda data, f: f(data) - f(data).mean(), "mixes rows"),
        (lambda data, f: f(data.assign(x1=data.x1.mean())), "mixes rows"),
        (lambda data, f: switch(data, f, "d") * data.x1.rank(), "mixes rows"),
        (lambda data, f: f(data[data.d == 1]), "mixes rows"),
        (lambda data, f: switch(data, f, "d").mean(), "one value a row"),
        (lambda data, f: f(data) - f(data), "zero on the whole dictionary"),
        (lambda data, f: 0 * data.x1, "never calls f"),
        (lambda data, f: f(data.assign(x11=0)), "Did you mean 'x1'"),
        (lambda data, f: f(data.assign(y=data.y + 0.1)) - f(data), "outcome"),
        (lambda data, f: f(data) * data["absent"], "KeyError"),
    ],
)
def test_what_the_method_does_not_cover_is_refused(body, reason):
    @register
    def mine(data, f):
        return body(data, f)

    with pytest.raises(RieszError, match=reason):
        dml("y ~ mine() | x1 + x2", DATA)


def test_names_and_arguments_are_checked():
    def ate(data, f):
        return f(data)

    with pytest.raises(FormulaError, match="built-in"):
        register(ate)
    with pytest.raises(FormulaError, match="`def`"):
        register(lambda data, f: f(data))
    with pytest.raises(FormulaError, match="column"):
        dml(f"y ~ {register(switch).__name__}() | x1", DATA)


def test_a_parameter_may_not_take_the_name_of_an_option():
    def raise_hours(data, f, column, by):
        return f(data.assign(**{column: data[column] + by})) - f(data)

    with pytest.raises(FormulaError, match="'by'"):
        register(raise_hours)
