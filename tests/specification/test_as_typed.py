"""Labels and arguments as students type them."""

import numpy as np
import pandas as pd
import pytest

from rieszreg import RieszError, dml

rng = np.random.default_rng(0)
DATA = pd.DataFrame(rng.integers(0, 2, (400, 3)), columns=["d", "post", "g"])
DATA["x"], DATA["first"] = rng.normal(size=400), rng.choice([0, 2001, 2002], 400)
DATA["y"] = DATA.d + 2 * DATA.d * DATA.post + rng.normal(size=400)


@pytest.mark.parametrize(
    "labels",
    [
        ("control", "treated"),
        ("Control group", "Cash"),
        ("not treated", "Treated"),
        ("pre", "post"),
    ],
)
@pytest.mark.parametrize("reversed_order", [False, True])
def test_labels_that_name_the_untreated_arm_need_no_ref(labels, reversed_order):
    arm = np.array(labels)[DATA.d]
    arm = pd.Categorical(arm, labels[::-1], ordered=True) if reversed_order else arm
    found = dml("y ~ ate(arm) | 1", DATA.assign(arm=arm)).params
    assert found.index.item() == f"ate(arm)[{labels[1]} vs {labels[0]}]"
    assert found.item() == pytest.approx(dml("y ~ ate(d) | 1", DATA).params.item(), abs=0.02)


def test_several_arms_are_set_against_the_control():
    data = DATA.assign(arm=np.array(["control", "cash", "training"])[DATA.d + DATA.g])
    names = ["ate(arm)[cash vs control]", "ate(arm)[training vs control]"]
    assert dml("y ~ ate(arm) | 1", data).params.index.tolist() == names
    with pytest.raises(RieszError, match="no order"):
        dml("y ~ ate(arm) | 1", data.replace({"cash": "placebo"}))


@pytest.mark.parametrize("labels", [("Before", "After"), ("pre", "post")])
def test_periods_may_be_before_and_after(labels):
    found = dml("y ~ did(d, time=when) | 1", DATA.assign(when=np.array(labels)[DATA.post]))
    means = DATA.groupby(["d", "post"]).y.mean()
    expected = means[1, 1] - means[1, 0] - means[0, 1] + means[0, 0]
    assert found.params.item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("ate(d + g)", r"one treatment.*I\(d \+ g\)"),
        ("plr(x + d)", r"one treatment.*I\(x \+ d\)"),
        ("late(d, g + post)", "one instrument"),
        ("ate(d, g)", "write by=g"),
        ("plr(x, g)", "a call of its own"),
        ("did(first, time=post)", r"did\(adoption=first"),
        ("rd(x, smoothness=g)", "^smoothness=g must"),
        ("ate(d, along=x, bandwidth=g)", "^bandwidth=g must"),
    ],
)
def test_a_misplaced_column_is_named(call, message):
    with pytest.raises(RieszError, match=message):
        dml(f"y ~ {call} | 1", DATA)
