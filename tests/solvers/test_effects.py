"""The solver for fixed effects, against least squares on their dummies."""

from unittest.mock import patch

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from rieszreg.solvers.effects import FixedEffects


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    counts=st.lists(st.integers(1, 40), min_size=1, max_size=4),
    nested=st.booleans(),
    iterated=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_residuals_are_those_of_the_dummies(counts, nested, iterated, seed):
    rng, n = np.random.default_rng(seed), 120
    codes = [pd.factorize(rng.integers(count, size=n))[0] for count in counts]
    codes += [codes[0] // 3] * nested
    dummies = np.hstack([np.eye(each.max() + 1)[each] for each in codes])
    weights = rng.lognormal(size=n)
    spanned = dummies @ rng.normal(size=dummies.shape[1])
    values = np.array([rng.normal(size=n), spanned, np.ones(n), np.zeros(n)])
    root = np.sqrt(weights)[:, None]
    expected = values.T - dummies @ np.linalg.lstsq(dummies * root, values.T * root)[0]
    with patch("rieszreg.solvers.effects.FEW_COLUMNS", 0 if iterated else 400):
        found = FixedEffects(codes, weights).within(values)
    np.testing.assert_allclose(found, expected.T, atol=1e-7)


def test_residuals_are_their_own_residuals_when_iterated():
    rng, n = np.random.default_rng(0), 5000
    effects = FixedEffects([pd.factorize(rng.integers(count, size=n))[0] for count in (600, 450)])
    residuals = effects.within(rng.normal(size=n))
    np.testing.assert_allclose(effects.within(residuals), residuals, atol=1e-8)
