"""Sharing the cores between BLAS and the partitions in memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression
from threadpoolctl import OpenBLASController, threadpool_info, threadpool_limits

from rieszreg import DataError, Lasso, dml
from rieszreg.crossfit import passes
from rieszreg.data import sources, threads


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    rng = np.random.default_rng(0)
    x, chance, noise = rng.standard_normal((3, 21_000))
    data = {"x": x, "d": x + chance > 0, "y": x + noise}
    monkeypatch.setattr(sources, "PARTITION_ROWS", 4_000)
    scores = []
    for count in (1, 2):
        monkeypatch.setattr(threads, "allowed_threads", lambda count=count: count)
        with threadpool_limits(1):
            scores.append(dml("y ~ ate(d) | x", data, dictionary="linear").scores)
    np.testing.assert_array_equal(*scores)


def test_partitions_run_together_and_leave_blas_as_it_was(monkeypatch):
    monkeypatch.setattr(threads, "allowed_threads", lambda: 2)
    meeting, before = threading.Barrier(2, timeout=60), threadpool_info()

    def meet(partition):
        meeting.wait()
        return partition

    results = threads.in_order(meet, [3, 1, 4, 2])
    assert next(results) == 3
    assert threadpool_info() == before
    assert list(results) == [1, 4, 2]


def blas_counts():
    return {library.num_threads for library in threads._libraries()}


def test_only_the_users_estimator_gets_the_users_threads(monkeypatch):
    seen, fit_folds = {}, passes.fit_folds

    class Watched(LinearRegression):
        def fit(self, X, y):
            seen["estimator"] = blas_counts()
            return super().fit(X, y)

    def watched(*arguments):
        seen["lasso"] = blas_counts()
        return fit_folds(*arguments)

    monkeypatch.setattr(passes, "fit_folds", watched)
    x, chance, noise = np.random.default_rng(0).standard_normal((3, 300))
    data = {"x": x, "d": x + chance > 0, "y": x + noise}
    with threadpool_limits(2):
        dml("y ~ ate(d) | x", data, riesz=Lasso(), regression=Watched(), repeats=1)
        assert seen == {"lasso": {1}, "estimator": {2}}
        assert blas_counts() == {2}
        with pytest.raises(DataError):
            dml("y ~ ate(d) | x", data | {"d": x == x.max()})
        assert blas_counts() == {2}


def test_limits_that_end_out_of_order_restore_the_users_threads():
    with threadpool_limits(2):
        first, second = threads.blas_threads(1), threads.blas_threads(1)
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_counts() == {1}
        assert threads.allowed_threads() == 2
        second.__exit__(None, None, None)
        assert blas_counts() == {2}


def test_a_limit_that_ends_on_another_thread_restores_the_users_threads():
    with threadpool_limits(2), ThreadPoolExecutor(1) as other:
        OpenBLASController.clear_controlling_thread()
        first, second = threads.blas_threads(1), threads.blas_threads(1)
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        other.submit(second.__exit__, None, None, None).result()
        assert blas_counts() == {2}
