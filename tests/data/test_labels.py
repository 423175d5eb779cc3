"""Labels as other programs save them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rieszreg import DataError, dml

CODES = np.arange(300) % 3
X, CHANCE, NOISE = np.random.default_rng(0).standard_normal((3, 300))
DATA = pd.DataFrame({"x": X, "d": CHANCE > 0, "y": CODES + (CHANCE > 0) + NOISE})


@pytest.mark.parametrize(
    "bands",
    [["(0,19]", "(19,39]", "(39,Inf]"], ["[0,100)", "[100,200)", "[200,1e+03]"]],
)
def test_intervals_are_categories(bands):
    data = DATA.assign(age=np.array(bands)[CODES])
    plain, wrapped = (dml(f"y ~ plr(d) | {age}", data).params for age in ("age", "C(age)"))
    np.testing.assert_allclose(plain, wrapped)


def test_an_accountants_negative_numbers_are_no_intervals():
    with pytest.raises(DataError, match="stored as text"):
        dml("y ~ plr(d) | g", DATA.assign(g=np.array(["(1,234)", "(2,500)", "3,100"])[CODES]))


def test_an_outcome_may_have_any_two_labels():
    data = DATA.assign(sex=np.where(DATA.y > 1, "male", "female"))
    result = dml("sex ~ ate(d) | x", data)
    np.testing.assert_allclose(result.params, dml("I(y > 1) ~ ate(d) | x", data).params)
    assert result.summary().facts["Outcome is 1 for"] == "male"


@pytest.mark.parametrize("kind", ["objects", "categories", "arrow"])
def test_badly_encoded_labels_are_named(kind):
    stored = [b"Z\xfcrich", b"Bern", b"Genf"]
    labels = pd.Index([each.decode(errors="surrogateescape") for each in stored], dtype=object)
    city = {
        "objects": pd.Series(labels[CODES], dtype=object),
        "categories": pd.Categorical.from_codes(CODES, labels),
        "arrow": pd.arrays.ArrowExtensionArray(pa.array(stored).take(CODES).view(pa.string())),
    }[kind]
    with pytest.raises(DataError, match=r"'city' holds badly encoded text.*rich.*encoding="):
        dml("y ~ ate(d, by=city) | x", DATA.assign(city=city))
