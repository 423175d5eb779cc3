"""A Dask frame gives the numbers that the same rows give in pandas."""

import itertools
import os
import threading
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest

from rieszreg import DataError, RieszError, dml, register

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

ROWS = 24_000  # more than the pilot holds, so that the passes run on the partitions
CUTS = [0, 0, 3_000, 3_001, 9_000, 9_000, 12_000, 14_000, 17_000, 21_000, ROWS]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x1, x2, noise = rng.standard_normal((3, ROWS))
    z = rng.integers(0, 2, ROWS)
    d = (x1 + 2 * z + rng.standard_normal(ROWS) > 1).astype(int)
    price = np.exp(0.3 * x1 + 0.3 * rng.standard_normal(ROWS))
    third = np.arange(ROWS) * 3 // ROWS
    region = np.array(["west", "north", "east", "south"])[third + rng.integers(0, 2, ROWS)]
    # Only the first partitions show, by a leading zero, that these are codes and not numbers.
    zipcode = np.array(["02134", "10027", "60637", "94305"])[third + rng.integers(0, 2, ROWS)]
    y = d * (1 + x2) + x1**2 + np.log(price) + (region == "east") + (zipcode == "60637") + noise
    frame = pd.DataFrame({"y": y, "d": d, "z": z, "x1": x1, "x2": x2, "price": price})
    frame = frame.assign(
        region=region,
        zipcode=zipcode,
        arm=np.where(d == 1, "yes", "no"),
        count=np.rint(y).astype(int),
        school=[f"school {i}" for i in rng.integers(0, 150, ROWS)],
        w=rng.uniform(0, 2, ROWS).round(1),
        fold=rng.integers(0, 4, ROWS),
        patchy=np.where(rng.random(ROWS) < 0.05, np.nan, x2),
        unit=np.arange(ROWS) % (ROWS // 3),
        year=third,
    )
    frame["adopted"] = ((frame.unit % 3 > 0) & (frame.year >= frame.unit % 3)).astype(int)
    frame["late_label"] = frame.region.where(np.arange(ROWS) > 3_000)
    return frame


@pytest.fixture(scope="module")
def folder(data, tmp_path_factory):
    """Uneven Parquet files, two of them empty and one with a single row."""
    path = tmp_path_factory.mktemp("parquet")
    for i, (start, stop) in enumerate(itertools.pairwise(CUTS)):
        data[start:stop].to_parquet(path / f"part.{i}.parquet", index=False)
    return path


@pytest.fixture(scope="module")
def frame(folder):
    return dd.read_parquet(folder)


def assert_same(found, expected):
    assert found.nobs == expected.nobs
    pd.testing.assert_series_equal(found.params, expected.params, rtol=1e-7)
    pd.testing.assert_series_equal(found.bse, expected.bse, rtol=1e-7)


@register
def capped_price(data, f, column, limit):
    return (f(data.assign(**{column: data[column].clip(upper=limit)})) - f(data)) * data["w"]


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ ate(d) + att(d) | x1 + bs(x2) + region", {"folds": "fold"}),
        ("count ~ ate(arm) | x1 + zipcode + I(region == 'west')", {}),
        ("y ~ ate(d) | x1 + patchy + late_label", {"weights": "w", "cluster": "school"}),
        ("y ~ ate(d, by=region) | x1 + I(x2 - x2.mean())", {}),
        ("y ~ ate(d, along=x2) | x1 + school", {"repeats": 2}),
        ("I(y / 2) ~ deriv(log(price)) | x1 + x2", {}),
        ("y ~ dose(price) | x1", {}),
        ("y ~ late(d, z) | x1 + x2", {}),
        ("y ~ did(adopted, year, unit) | x1", {}),
        ("y ~ capped_price(price, 1.5) | x1 + x2", {}),
    ],
)
def test_same_numbers_as_pandas(data, frame, formula, options):
    assert_same(dml(formula, frame, **options), dml(formula, data, **options))


def test_rows_are_numbered_by_position(data, frame):
    formula = "y ~ ate(d) | x1 + patchy"
    found, expected = dml(formula, frame), dml(formula, data)
    assert found.nobs == data.patchy.count()
    pd.testing.assert_series_equal(found.riesz, expected.riesz, rtol=1e-6, check_index_type=False)
    assert str(found.summary()) == str(expected.summary())


def test_either_sample_of_a_shift_may_be_on_dask(data, frame):
    def fit(rows, other):
        return dml("y ~ dist_shift(to=other) | x1 + region", rows, context={"other": other})

    expected = fit(data, data[data.x1 > 0])
    assert_same(fit(frame, frame[frame.x1 > 0]), expected)
    assert_same(fit(data, frame[frame.x1 > 0]), expected)


def test_unknown_categories(data, frame):
    lazy = frame.astype({"region": "category", "arm": "category"})
    assert not lazy.region.cat.known
    formula = "y ~ ate(arm, by=region) | x1"
    assert_same(dml(formula, lazy), dml(formula, data))


@pytest.mark.parametrize(
    "read",
    [
        lambda folder: dd.read_parquet(folder, filesystem="arrow"),
        lambda folder: dd.read_parquet(folder).repartition(npartitions=3),
        lambda folder: dd.read_parquet(folder).repartition(partition_size="1MB"),
        lambda folder: dd.read_parquet(folder).persist(),
    ],
    ids=["arrow", "by count", "by size", "persisted"],
)
def test_partitions_do_not_depend_on_the_columns_read(folder, read):
    lazy, formula = read(folder), "y ~ ate(d) | x1 + x2 + price"
    assert_same(dml(formula, lazy), dml(formula, lazy.compute()))


def test_parquet_reads_only_the_columns_in_use(frame, monkeypatch):
    from dask.dataframe.io.parquet.arrow import ArrowDatasetEngine

    read, original = set(), ArrowDatasetEngine.read_partition

    def recording(fs, pieces, columns, *args, **kwargs):
        read.update(columns)
        return original(fs, pieces, columns, *args, **kwargs)

    monkeypatch.setattr(ArrowDatasetEngine, "read_partition", recording)
    dml("y ~ ate(d) | x1", frame)
    assert read == {"y", "d", "x1"}


def test_rows_that_change_order_between_passes_are_refused(frame):
    shuffled = frame.map_partitions(lambda part: part.sample(frac=1), meta=frame)
    with pytest.raises(DataError, match=r"changes each time.*persist"):
        dml("y ~ ate(d) | x1", shuffled)


def test_a_learner_is_refused_before_any_row_is_read(frame):
    from sklearn.linear_model import Ridge

    unreadable = frame.map_partitions(lambda part: 1 / 0, meta=frame)
    with pytest.raises(RieszError, match=r"Ridge.*Dask"):
        dml("y ~ ate(d) | x1", unreadable, regression=Ridge())


def test_bad_frames_are_named(data, frame):
    with pytest.raises(DataError, match="the data are empty"):
        dml("y ~ ate(d) | x1 + region", frame[frame.x1 > 99])
    with pytest.raises(DataError, match="'x1' holds infinite"):
        dml("y ~ ate(d) | x1", frame.assign(x1=1 / frame.w))
    twice = dd.from_pandas(pd.concat([data[["y", "d", "x1"]], data.x1], axis=1), npartitions=2)
    with pytest.raises(DataError, match="2 columns named 'x1'"):
        dml("y ~ ate(d) | x1", twice)


@pytest.mark.parametrize(
    ("functional", "bytes_a_row"),
    [("ate(d)", 3), ("deriv(price)", 3), ("late(d, z)", 3), ("dist_shift(to=data)", 3)],
)
def test_workers_are_sent_little_more_than_the_folds(
    data, frame, monkeypatch, functional, bytes_a_row
):
    from rieszreg.data import dask_source

    sizes, original = [], dask_source.map_partitions

    def recording(function, partitions, arguments):
        sizes.append(len(cloudpickle.dumps((function, arguments))))
        return original(function, partitions, arguments)

    monkeypatch.setattr(dask_source, "map_partitions", recording)
    dml(f"count ~ {functional} | x1 + patchy", frame, context={"data": data})
    assert ROWS < max(sizes) < bytes_a_row * ROWS + 20_000


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as client:
        yield client


def test_a_worker_that_dies_changes_nothing(data, frame, client, tmp_path):
    marker, this_process = str(tmp_path / "died"), os.getpid()

    def fatal(x):
        """Ends the first worker that sums a partition."""
        if os.getpid() != this_process and not Path(marker).exists():
            Path(marker).touch()
            os._exit(1)
        return x

    formula = "y ~ ate(d) | x1 + fatal(x2) + region"
    options = {"weights": "w", "cluster": "school", "context": {"fatal": fatal}}
    found = dml(formula, frame, **options)
    assert Path(marker).exists()
    assert_same(found, dml(formula, data, **options))


def test_long_derived_columns_raise_no_graph_warning(data, frame, client):
    limit = {"distributed.admin.large-graph-warning-threshold": "100 kB"}
    formula = "I(y / 2) ~ ate(d) | x1"
    with dask.config.set(limit), warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        found = dml(formula, frame, weights="w")
    assert_same(found, dml(formula, data, weights="w"))


def test_an_object_that_workers_cannot_be_sent_is_named(frame, client):
    lock = threading.Lock()
    with pytest.raises(RieszError, match=r"cannot be sent.*lock"):
        dml("y ~ ate(d) | locked(x1)", frame, context={"locked": lambda x: lock and x})
