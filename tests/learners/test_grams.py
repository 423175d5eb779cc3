"""Rows of G that are formed on demand, against the product of the whole matrix."""

from dataclasses import replace

import numpy as np
import pytest

from rieszreg.learners.grams import Grams, KeptCells, SummedCells

FOLDS, WIDTH = 3, 100


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("arms", [1, 4])
def test_rows_and_losses_are_those_of_the_whole_matrix(kept, arms):
    rng = np.random.default_rng(0)
    patterns = np.vstack([np.ones(arms), rng.standard_normal((arms - 1, arms))])
    pairs = np.argwhere(rng.random((arms, WIDTH)) < 0.9)
    z = [[rng.standard_normal((WIDTH, 2 * k + a)) for a in range(arms)] for k in range(FOLDS)]
    summed = np.array([[cell @ cell.T for cell in fold] for fold in z])
    cells = KeptCells(z) if kept else SummedCells(summed)
    grams = Grams(cells, patterns, pairs, WIDTH, np.eye(FOLDS))
    moving, static = pairs.T
    b = [np.hstack([patterns[moving, a, None] * f[a][static] for a in range(arms)]) for f in z]
    whole = np.array([own @ own.T for own in b])

    averaging = rng.random((FOLDS, FOLDS))
    training, expected = replace(grams, mix=averaging), np.tensordot(averaging, whole, 1)
    np.testing.assert_allclose(training.diagonal, np.einsum("kjj->kj", expected))
    for fold, G in enumerate(training.for_solvers()):
        rows = rng.integers(0, len(pairs), 40)
        np.testing.assert_allclose(G[rows], expected[fold, rows], atol=1e-10)
    if kept:
        block = training.growing_block(1)
        for columns in (rows[:10], rows):
            own = expected[1][np.ix_(columns, columns)]
            np.testing.assert_allclose(block(columns), own, atol=1e-10)
    t = rng.standard_normal((2, len(pairs)))
    np.testing.assert_allclose(training.times(t, [2, 0]), np.vecdot(expected[[2, 0]], t[:, None]))
    for first, second in (np.nonzero(static[:, None] == static), (rows, rows[::-1])):
        np.testing.assert_allclose(training.entries(first, second), expected[:, first, second])
    for share in (0.01, 1.0):
        t, moments = rng.standard_normal((2, FOLDS, len(pairs)))
        t *= rng.random(t.shape) < share
        loss = np.einsum("ki,kij,kj", t, whole, t) - 2 * np.vdot(t, moments)
        assert grams.losses(t, moments).sum() == pytest.approx(loss)


@pytest.mark.parametrize("kept", [False, True])
@pytest.mark.parametrize("visited", [[2], [0, 3], [0, 1, 2, 3]])
def test_pooling_unvisited_arms_leaves_the_other_columns_as_they_were(kept, visited):
    rng, arms, width = np.random.default_rng(0), 6, 4
    patterns = np.vstack([np.ones(arms), np.eye(arms) - rng.dirichlet(np.ones(arms))[:, None]])
    pairs = np.argwhere(np.ones((arms + 1, width)))[:-1]
    z = [[rng.standard_normal((width, 5)) for _ in range(arms)] for _ in range(FOLDS)]
    summed = np.array([[cell @ cell.T for cell in fold] for fold in z])
    cells = KeptCells(z) if kept else SummedCells(summed)
    grams = Grams(cells, patterns, pairs, width, np.eye(FOLDS))
    by_arm = rng.standard_normal((FOLDS, len(visited), width))
    moments = (patterns[:, visited] @ by_arm)[:, pairs[:, 0], pairs[:, 1]]

    unvisited = grams.unvisited(moments)
    assert np.flatnonzero(~unvisited).tolist() == visited
    pooled, columns = grams.pooling(unvisited)
    assert columns.sum() == width * (1 + len(visited))
    expected = grams.rows(np.flatnonzero(columns))[:, :, columns]
    np.testing.assert_allclose(pooled.rows(np.arange(columns.sum())), expected, atol=1e-10)
