"""A new estimand is written in one place, and the rest of the package serves it unchanged."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

from rieszreg import RieszError, dml, table
from rieszreg.crossfit import passes
from rieszreg.estimand.design import OUTCOME, Wording
from rieszreg.estimand.labels import Heading
from rieszreg.estimand.ratios import Ratio
from rieszreg.estimand.registry import REGISTRY, Entry
from rieszreg.functionals.discrete import mean_at
from rieszreg.learners.nuisances import Functional, Nuisances, Piece, Regression, Representer


def ratio_of_means(data, d, ref=None):
    """The new estimand is E[γ(1, Z)] / E[γ(0, Z)], as a risk ratio is."""
    arms = data.arms(d)
    treated, untreated, contrast = arms.pair(ref, data.call)
    nuisances = {
        "regression": Regression(OUTCOME),
        "representer": Representer(Functional.of(Piece(1.0, {arms.name: treated}))),
        "untreated": Representer(Functional.of(Piece(1.0, {arms.name: untreated}))),
    }
    estimand = Ratio(
        nuisances=Nuisances(**nuisances),
        denominator=("regression", "untreated"),
        stage_name="untreated mean",
        headings=(Heading(contrast),),
        wording=Wording("A ratio of one means no effect."),
    )
    return [estimand]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(REGISTRY, "ratio", Entry(ratio_of_means))


@pytest.fixture(scope="module")
def data():
    """The untreated mean is 2, and the treatment multiplies it by 1.5 or, if g is 1, by 2."""
    rng = np.random.default_rng(0)
    x, noise, chance = rng.standard_normal((3, 2000))
    d, g, school = (0.5 * x + chance > 0) * 1, rng.integers(0, 2, 2000), np.arange(2000) // 20
    y = 2 + d * (1 + g) + x + noise + 0.3 * rng.standard_normal(100)[school]
    columns = {"y": y, "d": d, "x": x, "g": g, "school": school}
    return pd.DataFrame(columns | {"w": rng.uniform(0.5, 2, 2000)})


@pytest.mark.parametrize("options", [{}, {"cluster": "school"}, {"weights": "w"}], ids=str)
def test_groups_clusters_and_weights_match_the_delta_method(data, options):
    ours = dml("y ~ ratio(d, by=g) | x", data, repeats=1, **options)
    means = dml("y ~ apo(d, by=g) | x", data, repeats=1, **options)
    theirs = means.transform(lambda p: p.iloc[2:].to_numpy() / p.iloc[:2].to_numpy())
    assert list(ours.params.index) == ["ratio(d)[g=0]", "ratio(d)[g=1]"]
    assert_allclose(ours.params, theirs.params, rtol=1e-8)
    assert_allclose(ours.bse, theirs.bse, rtol=0.02)
    assert_allclose(ours.first_stage.params, means.params.iloc[:2], rtol=1e-8)
    assert (np.abs(ours.params - [1.5, 2]) < 3 * ours.bse).all()


def test_a_weak_denominator_gets_fiellers_interval(data):
    weak = data.assign(y=data["y"] - 1.85)
    ours = dml("y ~ ratio(d) | x + g", weak, repeats=1)
    means = dml("y ~ apo(d) | x + g", weak, repeats=1)
    estimate, (low, high) = ours.params.item(), ours.conf_int().iloc[0]

    def rejection(ratio):
        return float(means.t_test([[-ratio, 1]]).pvalue) - 0.05

    expected = [brentq(rejection, 0, estimate), brentq(rejection, estimate, 1e4)]
    assert_allclose([low, high], expected, rtol=0.02)
    assert high - estimate > 2 * (estimate - low)


def test_tables_and_summaries_say_what_it_is(data):
    centred = data.assign(y=data["y"] - 0.01 - dml("y ~ apo(d) | x", data).params.iloc[0])
    result = dml("y ~ ratio(d) | x", centred)
    text = " ".join(str(result).split())
    assert np.isinf(result.conf_int()).all(axis=None)
    for part in ("untreated mean", "one means no effect", "denominator is too weak"):
        assert part in text
    assert "ratio(d)" in table(result).as_text()
    with pytest.raises(RieszError, match="ratio"):
        result.sensitivity()


def test_regressions_of_one_study_share_the_gram_matrices_and_the_representer(data, monkeypatch):
    made, training = [], passes.Training
    monkeypatch.setattr(passes, "Training", lambda *given: made.append(1) or training(*given))
    result = dml("y ~ late(w, d) | x", data, repeats=1)
    assert len(made) == 2  # one for the folds, and one for all rows
    assert len(result._pools[0].members[0].fits) == 3


@pytest.mark.parametrize("selected", [True, False])
def test_fitted_functions_are_kept_and_score_new_rows(data, selected):
    from sklearn.linear_model import LinearRegression

    options = {} if selected else {"regression": LinearRegression()}
    result = dml("y ~ ate(d) | x + g", data, repeats=2, **options)
    regression = result._pools[0].members[0]["regression"]
    new = regression.study.sample.subset(np.arange(50)).assign({"x": np.zeros(50)})
    untreated = regression.predict(new, {"d": 0})
    assert untreated.shape == (2, 5, 50)
    assert np.abs(untreated - 2).max() < 0.5


def test_estimands_under_one_heading_are_pooled_on_all_rows_too(data, monkeypatch):
    def both_arms(data, d):
        return [mean_at(data.name(d), level, Heading()) for level in (0, 1)]

    monkeypatch.setitem(REGISTRY, "both", Entry(both_arms))
    pooled = dml("y ~ both(d) | x", data, repeats=1)
    means = dml("y ~ apo(d) | x", data, repeats=1)
    assert_allclose(pooled.params, means.params.mean(), rtol=1e-8)
