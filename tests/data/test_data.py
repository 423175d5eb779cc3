"""Frames as users bring them give the result of the clean frame."""

import io
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers.study import FORMULA, fit, same, study

from rieszreg import DML, DataError, FormulaError

pytestmark = pytest.mark.filterwarnings("error")
DATA = study()


@pytest.fixture(scope="module")
def clean():
    return fit(DATA)


def coded(no, yes):
    return DATA.d.map({0: no, 1: yes})


def ordered(values, levels):
    return pd.Categorical(values, levels, ordered=True)


TREATMENTS = {
    "bool": coded(False, True),
    "nullable bool": coded(False, True).astype("boolean"),
    "object bool": coded(False, True).astype(object),
    "floats": coded(0.0, 1.0),
    "half floats": DATA.d.astype("float16"),
    "unsigned": DATA.d.astype("uint8"),
    "one and two": coded(1, 2),
    "yes and no": coded("no", "yes"),
    "Yes and No": coded("No ", " Yes").astype("string"),
    "digits as text": coded("0", "1"),
    "TRUE as text": coded("FALSE", "TRUE"),
    "category of numbers": pd.Categorical(DATA.d, [1, 0]),
    "category of bools": coded(False, True).astype("category"),
    "ordered": ordered(coded("placebo", "drug"), ["placebo", "drug"]),
    "unused levels": ordered(coded("low", "high"), ["none", "low", "mid", "high", "top"]),
    "yes before no": ordered(coded("No", "Yes"), ["Yes", "No"]),
}


@pytest.mark.parametrize("coding", TREATMENTS)
def test_treatment_codings(coding, clean):
    assert same(fit(DATA.assign(d=TREATMENTS[coding])), clean)


@pytest.mark.parametrize("coding", ["bool", "one and two", "yes and no", "unused levels"])
@pytest.mark.parametrize("dictionary", ["auto", "as_written"])
def test_terms_follow_a_coded_treatment_to_counterfactual_rows(coding, dictionary):
    formula = "y ~ att(d) | C(d) * (x + z)"
    expected = fit(DATA, formula, dictionary=dictionary)
    assert same(fit(DATA.assign(d=TREATMENTS[coding]), formula, dictionary=dictionary), expected)


@pytest.mark.parametrize("labels", [("untreated", "treated"), ("a", "b"), (7, 3), ("x", "y")])
def test_any_labels_with_a_reference(labels, clean):
    result = fit(DATA.assign(d=coded(*labels)), FORMULA.replace("(d)", f"(d, ref={labels[0]!r})"))
    assert same(result, clean)
    assert f"{labels[1]} vs {labels[0]}" in result.params.index[0]


@pytest.mark.parametrize("levels", [["no", "yes"], ["yes", "no"]])
def test_a_yes_or_no_outcome_counts_yes(levels):
    high = DATA.y > 3
    words = ordered(np.where(high, "yes", "no"), levels)
    assert same(fit(DATA.assign(y=words)), fit(DATA.assign(y=high * 1.0)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int64", "Int8", "float32", ">i2"])
def test_small_integers_do_not_overflow(dtype):
    formula = "y ~ ate(d) | x + k + j + k:j + I(k**2) + I(k * j * k) + I(j - k) + I(j**10)"
    data = DATA.assign(j=DATA.k.to_numpy()[::-1])
    expected = fit(data.astype({"k": float, "j": float}), formula)
    assert same(fit(data.astype({"k": dtype, "j": dtype}), formula), expected)


FRAMES = {
    "nullable": lambda data: data.convert_dtypes(),
    "arrow": lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
    "arrow dictionary": lambda data: pa.table(data.astype({"g": "category"})).to_pandas(
        types_mapper=pd.ArrowDtype
    ),
    "string": lambda data: data.astype({"g": "string"}),
    "category": lambda data: data.astype({"g": "category"}),
    "arrow category": lambda data: FRAMES["arrow"](data).astype({"g": "category"}),
    "objects": lambda data: data.astype(object),
    "numbers as text": lambda data: data.assign(x=[f" {x!r} " for x in data.x.tolist()]),
    "decimals": lambda data: data.assign(x=data.x.map(Decimal)),
    "sparse": lambda data: data.astype({"x": "Sparse[float]", "d": "Sparse[int]"}),
    "polars": pl.from_pandas,
    "lazy polars": lambda data: pl.from_pandas(data).lazy(),
    "pyarrow": pa.table,
    "dict of lists": lambda data: data.to_dict("list"),
    "dict of arrays": lambda data: {name: data[name].to_numpy() for name in data},
}


def with_gaps(data):
    holes = {"y": [0, 5], "x": [5, 9], "k": [17], "g": [30, 200]}
    return data.assign(**{n: data[n].mask(data.index.isin(rows)) for n, rows in holes.items()})


@pytest.mark.parametrize("kind", FRAMES)
def test_dtypes_and_containers(kind, clean):
    assert same(fit(FRAMES[kind](DATA)), clean)
    assert same(fit(FRAMES[kind](with_gaps(DATA))), fit(with_gaps(DATA).dropna()))


def test_a_category_of_numbers_is_not_a_scale(clean):
    states = DATA.g.map({"east": 1, "north": 6, "west": 36})
    assert same(fit(DATA.assign(g=states.astype("category"))), clean)
    assert not same(fit(DATA.assign(g=states)), clean)


def test_codes_with_leading_zeros_are_labels(clean):
    assert same(fit(DATA.assign(g=DATA.g.map({"east": "01", "north": "06", "west": "36"}))), clean)


@pytest.mark.parametrize("code", [lambda i: 10**17 + i, lambda i: str(10**22 + i)])
def test_long_codes_stay_apart(code, clean):
    data = DATA.assign(g=DATA.g.map({"east": code(0), "north": code(1), "west": code(2)}))
    assert same(fit(data, "y ~ ate(d) | x + z + k + C(g)"), clean)


def test_a_stata_file(clean):
    file = io.BytesIO()
    labelled = DATA.assign(d=2 - DATA.d).astype({"d": "int8", "k": "int8", "g": "category"})
    labelled.to_stata(file, write_index=False, value_labels={"d": {1: "Yes", 2: "No"}})
    file.seek(0)
    assert same(fit(pd.read_stata(file)), clean)


INDEXES = {
    "duplicate": pd.Index(np.arange(len(DATA)) // 7),
    "shuffled": pd.Index(np.random.default_rng(1).permutation(len(DATA))),
    "dates": pd.date_range("2020-01-01", periods=len(DATA)),
    "levels": pd.MultiIndex.from_product([list("abcd"), range(len(DATA) // 4)]),
}


@pytest.mark.parametrize("kind", INDEXES)
def test_any_index_with_missing_values(kind):
    formula = "y ~ ate(d) | center(x) + I(z - z.mean()) + k + g"
    data = with_gaps(DATA).set_axis(INDEXES[kind])
    result, expected = fit(data, formula), fit(data.dropna().reset_index(drop=True), formula)
    assert same(result, expected)
    assert result.resid.index.equals(data.dropna().index)
    np.testing.assert_allclose(result.resid, expected.resid)


def test_empty_rows_are_dropped_and_counted(clean):
    result = fit(DATA.reindex([-1, *DATA.index[:100], -2, *DATA.index[100:], -3]))
    assert same(result, clean)
    assert result.nobs == len(DATA)
    assert any("3" in line and "missing" in line for line in str(result.summary()).splitlines())


@pytest.mark.parametrize("name", ["y", "d", "x", "g", "z", "p", "w", "school"])
def test_a_gap_in_any_used_column_drops_the_row_everywhere(name):
    data = DATA.assign(w=DATA.k / 50, school=DATA.index // 6)
    formula, options = "y ~ ate(d, tilt=p) | x + g + bs(z)", {"weights": "w", "cluster": "school"}
    gaps = data.assign(**{name: data[name].mask(data.index % 31 == 0)})
    assert same(fit(gaps, formula, **options), fit(gaps.dropna(), formula, **options))
    with pytest.raises(DataError, match=f"'{name}' lacks 8"):
        fit(gaps, formula, missing="raise", **options)


def test_blank_labels_are_missing():
    blank = DATA.assign(g=DATA.g.mask(DATA.index < 9, " "))
    assert same(fit(blank), fit(DATA[9:]))


def test_unused_columns_may_hold_anything(clean):
    junk = DATA.assign(a=np.nan, b=np.inf, c=[[1]] * len(DATA), e=1j)
    assert same(fit(pd.concat([junk, junk.a], axis=1), missing="raise"), clean)


def test_a_wide_frame_reads_no_unused_labels(clean):
    labels = pd.Index(["caf\udce9", "tea"], dtype=object)  # as from a badly encoded file
    spare = {f"spare{j}": float(j) for j in range(40)}
    note = pd.Categorical.from_codes(np.arange(len(DATA)) % 2, labels)
    assert same(fit(DATA.assign(**spare)), clean)
    assert same(fit(DATA.assign(**spare, note=note)), clean)


def test_outside_series_are_matched_by_index():
    data = DATA.set_axis(INDEXES["shuffled"])
    outside = {"v": data.x.sort_index(), "both": data[["z", "k"]].sort_index()}
    result = fit(data, "y ~ ate(d) | v + both", weights=data.p.sort_index(), context=outside)
    arrays = {"v": list(data.x), "both": data[["z", "k"]].to_numpy()}
    assert same(result, fit(data, "y ~ ate(d) | v + both", weights="p", context=arrays))


def test_outside_arrays_lose_the_rows_that_the_frame_loses():
    data, outside = with_gaps(DATA), {"v": DATA.z.to_numpy()}
    result = fit(data, "y ~ ate(d) | x + k + g + v + I(d * v**2)", context=outside)
    assert same(result, fit(data, "y ~ ate(d) | x + k + g + z + I(d * z**2)"))


@pytest.mark.parametrize(
    "written",
    [
        *("`my col`", 'Q("my col")', "a.b", "np.x", "año", "µg", "class", "lambda", "None"),
        *("dose", "C", "log", "I", "ate", "flex", "df"),
        *("`2020`", "`a|b ~ c`", "`it's #1`", "`x^2`"),
    ],
)
@pytest.mark.parametrize("role", ["y", "d", "x"])
def test_awkward_column_names(written, role):
    formula = "{y} ~ ate({d}) | {x} + I({x}**2) + log(k) + C(g) + bs(z, df=4) + {d}:{x}"
    name = written.removeprefix('Q("').removesuffix('")').strip("`")
    names = {"y": "y", "d": "d", "x": "x"}
    result = fit(DATA.rename(columns={role: name}), formula.format(**names | {role: written}))
    assert same(result, fit(DATA, formula.format(**names)))
    assert result.params.index[0] == f"ate({name if role == 'd' else 'd'})"


def test_constant_and_duplicated_controls(clean):
    data = DATA.assign(one=1, tenth=0.1, zero=0.0, label="a", x2=DATA.x, a=3 - 2 * DATA.z, h=DATA.g)
    assert same(fit(data, f"{FORMULA} + one + tenth + zero + label + x2 + a + h"), clean, 0.01)


@pytest.mark.parametrize("unit", [1e-9, 1e12])
@pytest.mark.parametrize(
    "controls", ["x + z + k + g", "flex(x, z) + I(x**3)", "bs(x) + poly(z, 2)"]
)
def test_extreme_units(unit, controls):
    formula = f"y ~ ate(d) | {controls}"
    assert same(
        fit(DATA.assign(x=DATA.x * unit, z=DATA.z / unit), formula), fit(DATA, formula), 0.01
    )


@pytest.mark.parametrize("dictionary", ["auto", "linear"])
@pytest.mark.parametrize("square", ["I(t**2)", "I(t**2) + I(t**3)", "t2", "t2 + t3"])
def test_a_calendar_year_and_its_square(square, dictionary):
    def with_year(t):
        data = DATA.assign(t=t, t2=t * t / 100, t3=t**3)
        return fit(data, f"y ~ ate(d) | x + z + g + t + {square}", dictionary=dictionary)

    year = 1990 + DATA.k // 4
    assert same(with_year(year), with_year(year - year.mean()), 0.01)


DAYS = pd.Timestamp("2021-03-01") + pd.to_timedelta(DATA.k, unit="D")
DATES = {
    "timestamps": DAYS,
    "seconds": DAYS.astype("datetime64[s]"),
    "zoned": DAYS.dt.tz_localize("UTC"),
    "date objects": DAYS.dt.date,
    "arrow": DAYS.dt.date.astype(pd.ArrowDtype(pa.date32())),
    "periods": DAYS.dt.to_period("D"),
    "durations": DAYS - DAYS[0],
}


@pytest.mark.parametrize("kind", DATES)
def test_dates_are_day_counts(kind):
    dated = DATA.assign(k=DATES[kind].mask(DATA.index == 3))
    for formula in (FORMULA, "y ~ ate(d) | x + ns(k, 3)", "y ~ ate(d) | x + k + I(k**2)"):
        assert same(fit(dated, formula), fit(DATA.drop(index=3), formula), 0.01)


def test_zoned_times_are_local():
    times = pd.Timestamp("2021-03-01") + pd.to_timedelta(DATA.k, unit="h")
    zoned, formula = times.dt.tz_localize("Asia/Tokyo"), "y ~ ate(d) | x + I(k.dt.day)"
    assert same(fit(DATA.assign(k=zoned), formula), fit(DATA.assign(k=times), formula))


def test_rows_of_zero_weight_count_for_nothing():
    data = DATA.assign(w=DATA.p)
    extra = data[:30].assign(w=0.0, y=1e6, x=50.0, g="south")
    assert same(fit(pd.concat([extra, data]), weights="w"), fit(data, weights="w"))


def test_the_frame_and_global_random_state_never_change():
    data = with_gaps(DATA).assign(w=DATA.p)
    before = data.copy(deep=True)
    states = pickle.dumps((np.random.get_state(), random.getstate()))  # noqa: NPY002

    def spoil(x):
        x.iloc[:] = x * x
        return x

    formula = "y ~ ate(d) + deriv(p) | spoil(z) + x + g"
    fit(data, formula, weights="w", context={"spoil": spoil}).summary()
    pd.testing.assert_frame_equal(data, before)
    assert pickle.dumps((np.random.get_state(), random.getstate())) == states  # noqa: NPY002


def test_fits_in_threads():
    formula = "y ~ ate(d) | bs(x) + poly(z, 2) + center(k) + g"
    frames = [study(seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(lambda data: fit(data, formula), frames))
    assert all(same(a, fit(data, formula), 0) for a, data in zip(threaded, frames, strict=True))


def test_a_model_fits_the_same_twice():
    model = DML.from_formula("y ~ ate(d, by=qcut(z, 2)) | bs(x) + I(k - k.mean())", DATA, repeats=1)
    assert same(model.fit(), model.fit(), 0)


@pytest.mark.parametrize("functional", ["att(d, by=g)", "deriv(log(p))", "cate(d, z)"])
def test_results_survive_pickle_and_joblib(functional, tmp_path):
    formula = f"y ~ {functional} | bs(x) + own(k) + C(g, Sum) + np.abs(z)"
    result = fit(DATA, formula, context={"own": lambda k: k * k})
    joblib.dump(result, tmp_path / "result")
    for copy in (pickle.loads(pickle.dumps(result)), joblib.load(tmp_path / "result")):
        assert str(copy.summary()) == str(result.summary())
        pd.testing.assert_series_equal(copy.resid, result.resid)


def test_a_pickle_leaves_out_variables_that_only_share_a_name():
    x = df = ate = np.zeros(100_000)  # noqa: F841
    result = DML.from_formula("y ~ ate(d) | x + bs(z, df=4)", DATA, repeats=1).fit()
    assert len(pickle.dumps(result)) < x.nbytes


@pytest.mark.parametrize("copied", [True, False])
def test_results_do_not_follow_later_edits(copied, monkeypatch):
    if not copied:
        monkeypatch.setattr("rieszreg.data.sources._COPIED_CELLS", 0)
    data, weights = DATA.copy(), np.linspace(1, 2, len(DATA))
    result, untouched = fit(data, weights=weights), fit(DATA, weights=weights.copy())
    data.loc[:100, ["y", "x"]] = 0.0
    weights[:100] = 9.0
    pd.testing.assert_series_equal(result.resid, untouched.resid)
    assert str(result.diagnostics()) == str(untouched.diagnostics())


BANDS = {
    "with a mark": ["18-24", "25-34", "35-44", "65+", "missing"],
    "counts": ["0", "1-2", "3-5", "None"],
    "ages": [f"{i}-{i + 4}" for i in range(0, 105, 5)],
    "thousands": [f"${i}k-{i + 10}k" for i in range(0, 250, 10)],
    "dollars": [f"${i},000 to ${i + 4},999" for i in range(5, 125, 5)],
}


@pytest.mark.parametrize("kind", BANDS)
def test_ranges_are_labels(kind):
    data = DATA.assign(g=np.resize(BANDS[kind], len(DATA)))
    assert same(fit(data), fit(data, "y ~ ate(d) | x + z + k + C(g)"))


def test_days_of_the_year_are_not_ranges():
    days = [f"{month:02}-{day}" for month in range(1, 13) for day in (15, 28)]
    with pytest.raises(DataError, match="stored as text"):
        fit(DATA.assign(g=np.resize(days, len(DATA))))


def test_long_identifiers_with_gaps_are_never_merged():
    short = pd.Series(np.arange(len(DATA)) % 40, dtype="Int64").mask(DATA.index < 3)
    long = short + 10**17
    text = long.astype("string")
    assert same(fit(DATA.assign(c=text), cluster="c"), fit(DATA.assign(c=short), cluster="c"))
    assert same(fit(DATA.assign(c=long), cluster="c"), fit(DATA.assign(c=short), cluster="c"))


def reread(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


SAVED = {
    "stray spaces": lambda text: text[:14] + text[14:].replace(",", " , "),
    "empty rows": lambda text: text.replace("\n", "\n,,,,,,\n", 5),
    "upper case": lambda text: text[:14] + text[14:].upper(),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
}


@pytest.mark.parametrize("way", SAVED)
def test_csv_files_that_pandas_reads_well_enough(way, clean):
    text = DATA.assign(d=coded("no", "yes")).to_csv(index=False, lineterminator="\n")
    assert same(fit(reread(SAVED[way](text))), clean)


def test_csv_files_that_need_an_option_name_it(clean):
    european = DATA.to_csv(index=False, sep=";", decimal=",")
    with pytest.raises(FormulaError, match="sep="):
        fit(reread(DATA.to_csv(index=False, sep=";")))
    with pytest.raises(DataError, match=r"'y'.*decimal="):
        fit(reread(european, sep=";"))
    assert same(fit(reread(european, sep=";", decimal=",")), clean)
    with pytest.raises(FormulaError, match="header="):
        fit(reread("Survey of 2020,,,,,,\n" + DATA.to_csv(index=False)))
    thousands = DATA.assign(k=[f"{20 * k:,}" for k in DATA.k]).to_csv(index=False)
    with pytest.raises(DataError, match=r"'k'.*thousands="):
        fit(reread(thousands))
    assert same(fit(reread(thousands, thousands=",")), clean)


@pytest.mark.parametrize("control", ["x", "z", "k", "g"])
def test_losing_any_control_would_be_noticed(control):
    assert not same(fit(study(), f"{FORMULA} - {control}"), fit(study()), within=0.05)
