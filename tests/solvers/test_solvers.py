"""The solvers, against their optimality conditions and against other implementations."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog
from sklearn.linear_model import Lasso

from rieszreg.exceptions import RieszError
from rieszreg.solvers import gram
from rieszreg.solvers.dantzig import DantzigProgram
from rieszreg.solvers.gram import Unbounded
from rieszreg.solvers.lasso import LassoProgram

seeds = st.integers(0, 2**32 - 1)
quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
both_programs = pytest.mark.parametrize(
    "program",
    [LassoProgram, lambda G, M: DantzigProgram(G, M, np.ones(len(M)))],
    ids=["lasso", "dantzig"],
)


def awkward_problem(rng, *, in_range=True, most=30):
    """Columns X, a noisy G and M, and bounds, with every kind of collinearity."""
    n, p = rng.integers(4, 2 * most), rng.integers(2, most)
    X = rng.normal(size=(n, p)) + rng.choice([0, 1, 5]) * rng.normal(size=(n, 1))
    parts = [np.ones((n, 1)), X]
    if rng.random() < 0.5:
        levels = rng.integers(2, 7)
        dummies = np.eye(levels)[rng.integers(levels, size=n)]
        parts += [dummies, dummies * (rng.random((n, 1)) < 0.4)]
    if rng.random() < 0.5:
        parts += [X[:, :2], -X[:, :1], np.zeros((n, 1))]
    X = np.hstack(parts)
    p = X.shape[1]
    noise = rng.choice([0, 5e-14]) * rng.uniform(-1, 1, size=(p, p))
    G = X.T @ X / n * (1 + noise + noise.T)
    M = X.T @ (X[:, :3] @ rng.normal(size=3) + rng.normal(size=n)) / n
    if not in_range:
        M += rng.normal(size=p) * (rng.random(p) < 0.2) * (G.diagonal() > 0)
    bounds = 10 ** rng.uniform(-3, 0) * (rng.uniform(0.5, 2, p) if rng.random() < 0.5 else 1)
    bounds = np.where(rng.random(p) < rng.choice([0, 0.1, 0.5]), 0.0, bounds)
    bounds[rng.random(p) < 0.05] = np.inf
    return X, G, M, bounds


def assert_feasible(G, M, bounds, t):
    assert np.all(t[np.isinf(bounds)] == 0)
    assert np.all(np.abs(M - G @ t) <= bounds + 1e-9 * (1 + np.abs(t).max()))


def assert_lasso_optimal(G, M, bounds, t):
    assert_feasible(G, M, bounds, t)
    active = t != 0
    slack = (M - G @ t)[active] - bounds[active] * np.sign(t[active])
    assert np.all(np.abs(slack) <= 1e-9 * (1 + np.abs(t).max()))


def assert_certificate(G, M, bounds, v):
    used = v != 0
    assert np.abs(G @ v).max() <= 1e-8 * np.abs(v).max()
    assert M @ v > bounds[used] @ np.abs(v[used])


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-8 * (1 + np.abs(expected).max()))


def full_linear_program(G, M, costs, bounds):
    keep = np.isfinite(bounds)
    A = np.hstack([G[keep][:, keep], -G[keep][:, keep]])
    limits = np.concatenate([(M + bounds)[keep], (bounds - M)[keep]])
    return linprog(np.tile(costs[keep], 2), A_ub=np.vstack([A, -A]), b_ub=limits)


def no_treated_row():
    """(1, d, Z, d·Z) for the ATE, where the dummy Z_2 is 1 only on untreated rows."""
    rng = np.random.default_rng(0)
    d = (rng.random((200, 1)) < 0.5).astype(float)
    Z = np.hstack([rng.normal(size=(200, 2)), (rng.random((200, 1)) < 0.3) * (1 - d)])
    Z = (Z - Z.mean(axis=0)) / Z.std(axis=0)

    def b(d):
        return np.hstack([np.ones_like(d), d - 0.5, Z, (d - 0.5) * Z])

    return b(d).T @ b(d) / 200, (b(np.ones_like(d)) - b(np.zeros_like(d))).mean(axis=0)


@quick
@given(seeds, st.booleans())
def test_lasso_is_optimal_or_proves_there_is_no_minimum(seed, in_range):
    _, G, M, bounds = awkward_problem(np.random.default_rng(seed), in_range=in_range)
    program = LassoProgram(G, M)
    for factor in (10, 1, 0.1, 3):
        try:
            t = program.solve(factor * bounds)
        except Unbounded as error:
            assert not in_range
            assert_certificate(G, M, factor * bounds, error.direction)
        else:
            assert np.abs(t).max() < 1e8
            assert_lasso_optimal(G, M, factor * bounds, t)


@pytest.mark.parametrize(("n", "p"), [(80, 20), (30, 90)])
def test_lasso_matches_scikit_learn(n, p):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, p))
    y = X[:, :5].sum(axis=1) + rng.normal(size=n)
    expected = Lasso(0.05, fit_intercept=False, tol=1e-14, max_iter=100_000).fit(X, y).coef_
    t = LassoProgram(X.T @ X / n, X.T @ y / n).solve(np.full(p, 0.05))
    assert_same(t, expected)
    assert np.array_equal(t == 0, expected == 0)


@quick
@given(seeds)
def test_lasso_ignores_the_start_the_order_and_the_units(seed):
    rng = np.random.default_rng(seed)
    _, G, M, bounds = awkward_problem(rng)
    cold = LassoProgram(G, M).solve(bounds)

    program = LassoProgram(G, M)
    program.solve(rng.permutation(bounds))
    assert_same(program.solve(bounds), cold)

    order = rng.permutation(len(M))
    assert_same(LassoProgram(G[order][:, order], M[order]).solve(bounds[order]), cold[order])

    units, outcome = 10 ** rng.uniform(-9, 12, len(M)), 10 ** rng.uniform(-9, 12)
    program = LassoProgram(G * np.outer(units, units), M * units * outcome)
    assert_same(program.solve(bounds * units * outcome) * units / outcome, cold)


@quick
@given(seeds, st.booleans())
def test_dantzig_matches_the_full_linear_program_in_any_units(seed, in_range):
    rng = np.random.default_rng(seed)
    _, G, M, bounds = awkward_problem(rng, in_range=in_range)
    costs = rng.uniform(0.5, 2, len(M)) * (rng.random(len(M)) < 0.9)
    units, outcome = 10 ** rng.uniform(-9, 12, len(M)), 10 ** rng.uniform(-9, 12)
    program = DantzigProgram(G * np.outer(units, units), M * units * outcome, costs * units)
    for current in (5 * bounds, bounds, rng.permutation(bounds)):
        expected = full_linear_program(G, M, costs, current)
        try:
            t = program.solve(current * units * outcome) * units / outcome
        except Unbounded as error:
            assert not expected.success
            assert_certificate(G, M, current, error.direction * units)
        else:
            assert_feasible(G, M, current, t)
            assert costs @ np.abs(t) == pytest.approx(expected.fun, rel=1e-6, abs=1e-8)


@quick
@given(seeds)
def test_dantzig_ignores_the_start_and_the_order(seed):
    rng = np.random.default_rng(seed)
    _, G, M, bounds = awkward_problem(rng)
    costs = rng.uniform(0.5, 2, len(M))  # unequal, so that the minimum is unique
    cold = DantzigProgram(G, M, costs).solve(bounds)
    order = rng.permutation(len(M))
    program = DantzigProgram(G[order][:, order], M[order], costs[order])
    program.solve(bounds)
    assert_same(program.solve(bounds[order]), cold[order])


def test_dantzig_nearly_always_converges_on_raw_powers_of_a_year():
    """With equal costs, as the paper has them. One in six fails on a solution of unit size."""
    failures = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        year, treated = rng.uniform(1990, 2020, 50), rng.random(50) < 0.5
        controls = np.vstack([year ** np.arange(13)[:, None], rng.normal(size=(4, 50))])
        X, y = np.vstack([controls, controls * treated]), treated + rng.normal(size=50)
        G, M = X @ X.T / 50, X @ y / 50
        try:
            DantzigProgram(G, M, np.ones(len(M))).solve(0.05 * np.sqrt(G.diagonal()))
        except RieszError:
            failures += 1
    assert failures < 20


@quick
@given(seeds)
def test_no_penalty_gives_the_shortest_least_squares_fit(seed):
    rng = np.random.default_rng(seed)
    X, G, M, _ = awkward_problem(rng)
    support = rng.random(len(M)) < 0.8
    used = support & X.any(axis=0)
    scale = np.sqrt(G.diagonal()[used])
    inverse = np.linalg.pinv(G[used][:, used] / np.outer(scale, scale), rcond=1e-12)
    expected = np.zeros(len(M))
    expected[used] = inverse @ (M[used] / scale) / scale
    assert_same(LassoProgram(G, M).refit(support), expected)
    assert_same(LassoProgram(G, M).solve(np.where(support, 0, np.inf)), expected)


@both_programs
def test_a_dummy_with_no_treated_row_is_named_and_can_be_excluded(program):
    G, M = no_treated_row()
    bounds = np.array([0, 0, *[0.01] * 6])
    solver = program(G, M)
    with pytest.raises(Unbounded) as caught:
        solver.solve(bounds)
    assert_certificate(G, M, bounds, caught.value.direction)
    assert np.flatnonzero(caught.value.direction).tolist() == [0, 1, 4, 7]
    bounds[7] = np.inf
    assert_feasible(G, M, bounds, solver.solve(bounds))


def test_least_squares_proves_that_there_is_no_solution():
    G, M = no_treated_row()
    with pytest.raises(Unbounded, match=r"\[0, 1, 4, 7\]") as caught:
        LassoProgram(G, M).refit(np.ones(8, dtype=bool))
    assert_certificate(G, M, np.zeros(8), pickle.loads(pickle.dumps(caught.value)).direction)


@pytest.mark.parametrize("gap", [1e-4, 1e-5, 1e-6, 1e-7, 1e-9])
def test_nearly_equal_columns_do_not_make_a_regression_unbounded(gap):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 4))
    X[:, 3] = X[:, 2] + gap * X[:, 3]
    G, M = X.T @ X / 50, X.T @ rng.normal(size=50) / 50
    for t in (
        LassoProgram(G, M).refit(np.ones(4, dtype=bool)),
        LassoProgram(G, M).solve(np.zeros(4)),
        DantzigProgram(G, M, np.ones(4)).solve(np.zeros(4)),
    ):
        assert np.abs(G @ t - M).max() < gap


@both_programs
@pytest.mark.parametrize("seed", [17, 18, 40, 46, 308, 314])
def test_columns_on_the_edge_of_collinearity_converge(program, seed):
    rng = np.random.default_rng(seed)
    X, _, _, bounds = awkward_problem(rng)
    X += 10 ** rng.uniform(-9, -3) * rng.normal(size=X.shape) * X.any(axis=0)
    G, M = X.T @ X / len(X), X.T @ (X[:, 1] + rng.normal(size=len(X))) / len(X)
    solver = program(G, M)
    for current in (10 * bounds, bounds, bounds / 100):
        # Columns up to 1e-5 apart count as collinear, which leaves about that much gradient.
        assert np.all(np.abs(G @ solver.solve(current) - M) <= current + 1e-4 * np.abs(M).max())


def test_a_null_direction_that_barely_involves_the_last_column_is_found():
    X = np.random.default_rng(0).normal(size=(50, 3))
    X[:, 1] = X[:, 0] + 1e-5 * X[:, 2]
    G = X.T @ X / 50 + 1e-13 * np.eye(3)
    with pytest.raises(Unbounded):
        LassoProgram(G, np.array([1.0, 0, 0])).refit(np.ones(3, dtype=bool))


@both_programs
def test_zero_columns_and_empty_supports(program):
    solver = program(np.diag([1.0, 0.0]), np.array([2.0, -1.0]))
    assert solver.solve(np.array([0.5, 1.0])) == pytest.approx([1.5, 0])
    with pytest.raises(Unbounded) as caught:
        solver.solve(np.array([0.5, 0.5]))
    assert caught.value.direction.tolist() == [0, -1]
    assert not solver.solve(np.full(2, np.inf)).any()
    assert not solver.solve(np.full(2, 9.0)).any()
    assert not program(np.ones((2, 2)), np.zeros(2)).solve(np.zeros(2)).any()


@both_programs
def test_threads_agree_silently_and_leave_the_inputs_alone(program, capfd):
    _, G, M, bounds = awkward_problem(np.random.default_rng(1))
    for array in (G, M, bounds):
        array.flags.writeable = False
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: program(G, M).solve(bounds), range(8)))
    assert all(np.array_equal(t, results[0]) for t in results)
    assert capfd.readouterr() == ("", "")


def test_a_factor_with_many_levels_takes_few_factorizations(monkeypatch):
    rng = np.random.default_rng(0)
    n, levels = 4000, 300
    level, d = rng.integers(levels, size=n), rng.integers(2, size=(n, 1)) - 0.5
    Z = np.eye(levels)[level]
    X = np.hstack([np.ones((n, 1)), d, Z, d * Z])
    y = X @ rng.normal(size=X.shape[1]) + rng.normal(size=n)
    G, M = X.T @ X / n, X.T @ y / n
    bounds = np.concatenate([[0, 0], 0.005 * np.sqrt(G.diagonal()[2:])])
    calls, factor = [], gram.dpotrf
    monkeypatch.setattr(gram, "dpotrf", lambda *a, **k: calls.append(1) or factor(*a, **k))
    t = LassoProgram(G, M).solve(bounds)
    assert_lasso_optimal(G, M, bounds, t)
    assert np.count_nonzero(t) > 400
    assert len(calls) < 20
