"""Stretches of a variable in which an arm has no rows."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rieszreg.overlap.support import without_an_arm


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 1400), st.integers(80, 500), st.sampled_from([1, 2, 5]))
def test_a_long_stretch_is_found_wherever_it_lies(start, length, tied):
    values = np.arange(2000.0) // tied
    low, high = values[start + 50], values[start + 49 + length]
    own = values[::2][(values[::2] < low) | (values[::2] > high)]
    (stretch,) = without_an_arm(values, own, 1.0, for_a_curve=False)
    assert stretch.low == values[values > own[own < low].max()].min()
    assert stretch.high == values[values < own[own > high].min()].max()
