"""Blocks and partitions change no number, and keep memory from growing with rows × columns."""

import subprocess
import sys
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest

from rieszreg import Lasso, dml
from rieszreg.crossfit.passes import SplitFitter
from rieszreg.dictionary.dictionary import Dictionary
from rieszreg.dictionary.matrices import dense
from rieszreg.estimand.design import OUTCOME
from rieszreg.inference import influence
from rieszreg.learners.blocks import Block

ROWS = 22_000  # more than the pilot holds

CASES = {
    "dense": ("y ~ ate(d) + att(d) | x1 + x2 + C(few)", {"weights": "w"}),
    "three arms": ("y ~ ate(few) | x1 + patchy", {}),
    "continuous": ("y ~ deriv(t) | x1 + x2", {}),
    "sparse": ("y ~ ate(d) | x1 + C(many)", {"weights": "w"}),
    "sparse, continuous": ("y ~ deriv(t) | x1 + C(many)", {"dictionary": "linear"}),
    "sparse, as written": ("y ~ ate(d) | d*x1 + C(many)", {"dictionary": "as_written"}),
    "another sample": ("y ~ dist_shift(to=other) | x1 + C(many)", {}),
}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x1, x2, noise, chance = rng.standard_normal((4, ROWS))
    t = 0.5 * x1 + chance
    few, many = rng.integers(0, 3, ROWS), np.sort(rng.integers(0, 80, ROWS))
    y = (t > 0) * (1 + x2) + x1**2 + np.sin(many) + few + noise
    patchy = np.where(rng.random(ROWS) < 0.03, np.nan, x2)
    columns = {"y": y, "d": (t > 0) * 1, "t": t, "x1": x1, "x2": x2, "few": few, "many": many}
    return pd.DataFrame(columns | {"patchy": patchy, "w": rng.uniform(0.5, 2, ROWS)})


def fit_in_pieces(monkeypatch, data, case, partition, block):
    """The results, with the fitter and the split behind them."""
    monkeypatch.setattr("rieszreg.data.sources.PARTITION_ROWS", partition)
    for limit in ("PROBE_ROWS", "PILOT_ROWS"):
        monkeypatch.setattr(f"rieszreg.learners.blocks.{limit}", block)
    monkeypatch.setattr("rieszreg.specification.absorbing.FEW_VALUES", ROWS)  # keeps the dummies
    calls, sums = [], SplitFitter._sums
    formula, options = CASES[case]
    with monkeypatch.context() as patch:
        patch.setattr(SplitFitter, "_sums", lambda *given: calls.append(given[0]) or sums(*given))
        results = dml(formula, data, context={"other": data[data.x1 > 0]}, repeats=1, **options)
    return results, calls[0], calls[0].split


@pytest.mark.parametrize("rest", ["", " + C(many)", " | many"])
def test_scoring_only_the_selected_columns_changes_no_score(monkeypatch, data, rest):
    monkeypatch.setattr("rieszreg.specification.absorbing.FEW_VALUES", ROWS)
    noise = pd.DataFrame(np.random.default_rng(1).standard_normal((ROWS, 30))).add_prefix("z")
    formula = f"y ~ ate(d) | I(x1**2) + x1 + x1:x2 + bs(x2, df=4) + {' + '.join(noise)}{rest}"
    fit = partial(dml, formula, data.join(noise), dictionary="linear", repeats=1, riesz=Lasso())
    shares, narrowed = [], Dictionary.narrowed

    def recorded(dictionary, used):
        shares.append(narrowed(dictionary, used)[1].mean())
        return narrowed(dictionary, used)

    monkeypatch.setattr(Dictionary, "narrowed", recorded)
    scores = fit().scores
    assert 0 < min(shares) < 1
    monkeypatch.setattr(Dictionary, "narrowed", lambda whole, used: (whole, used | True))
    np.testing.assert_allclose(scores, fit().scores, atol=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_many_blocks_give_the_scores_of_one(monkeypatch, data, case):
    whole, fitter, _ = fit_in_pieces(monkeypatch, data, case, ROWS, ROWS)
    assert fitter.study.sample.partitions == 1
    pieces, fitter, _ = fit_in_pieces(monkeypatch, data, case, 7_333, 3_000)
    assert fitter.study.sample.partitions >= 3
    assert fitter.study.dictionary.static.is_sparse == ("many" in CASES[case][0])
    np.testing.assert_allclose(pieces.scores, whole.scores, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(pieces.cov_params(), whole.cov_params(), rtol=1e-7)


@pytest.mark.parametrize("case", CASES)
def test_sums_are_those_of_the_whole_matrix(monkeypatch, data, case):
    _, fitter, split = fit_in_pieces(monkeypatch, data, case, 7_333, 3_000)
    study, dictionary = fitter.study, fitter.study.dictionary
    rows = study.sample.gather(study.reads)
    block = Block(dictionary, rows)
    b = dense(dictionary.product(block.moving, block.static))
    weights = study.weights
    sums = fitter._sums(list(fitter.wanted))
    grams = sums.grams(dictionary).rows(np.arange(dictionary.size))
    moments = dictionary.select(sums.moments)
    for k in range(split.count):
        own = split.fold == k
        weighted = b[:, own] * weights[own]
        np.testing.assert_allclose(grams[k], weighted @ b[:, own].T, atol=1e-7)
        np.testing.assert_allclose(moments[1, k], weighted @ rows[OUTCOME][own], atol=1e-7)
        assert sums.count[k] == own.sum()
        assert sums.weight[k] == pytest.approx(weights[own].sum())


def peak_bytes(n, controls):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((controls + 1, n)).T).add_prefix("x")
    frame["d"] = rng.integers(0, 2, n)
    tracemalloc.start()
    try:
        dml("x0 ~ ate(d) | .", frame, dictionary="linear", repeats=1)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_beyond_the_data_does_not_grow_with_rows_times_columns():
    # One float64 copy of the controls would add 400 bytes a row.
    # Only pandas 2 needs one, since it cannot keep a later edit of the frame from the result.
    copy = 52 * 8 if pd.__version__.startswith("2.") else 0
    assert (peak_bytes(300_000, 50) - peak_bytes(100_000, 50)) / 200_000 < 100 + copy


def test_importing_loads_no_heavy_optional_library():
    code = "import sys, rieszreg; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    heavy = {"dask", "distributed", "matplotlib", "sklearn", "statsmodels", "highspy", "tqdm"}
    assert heavy.isdisjoint(loaded.stdout.split())


@pytest.mark.parametrize("heap", [0.0, 0.6])
def test_overlapping_windows_give_the_covariance_of_dense_influences(monkeypatch, data, heap):
    data = data.assign(x2=data.x2.mask(data.x2.abs() < heap, 0.0))

    def fit(many_rows):
        monkeypatch.setattr(influence, "MANY_ROWS", many_rows)
        return dml("y ~ ate(d, along=x2) | x1", data, weights="w", repeats=1)

    expected = fit(ROWS)
    monkeypatch.delattr(influence, "_chunks")  # so that the dense path cannot be taken
    found = fit(0)
    np.testing.assert_allclose(found.cov_params(), expected.cov_params(), atol=1e-14)
    pd.testing.assert_frame_equal(found.band(), expected.band(), rtol=1e-3)


def test_a_wide_frame_of_mixed_types_keeps_each_column_with_its_name(data):
    rows = data[:300].astype({"x2": "float32", "t": "Float64", "few": "category"})
    filler = pd.DataFrame(np.ones((300, 40))).add_prefix("unused")
    wide = pd.concat([filler.iloc[:, :20], rows, filler.iloc[:, 20:]], axis=1)
    formula = "y ~ ate(d) | x1 + x2 + abs(t) + few + patchy"
    pd.testing.assert_series_equal(dml(formula, wide).params, dml(formula, rows).params)
