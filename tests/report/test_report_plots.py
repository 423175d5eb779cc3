import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from rieszreg.report.canvas import Canvas
from rieszreg.report.figures import plot_contours, plot_riesz
from rieszreg.report.plots import plot_curves, plot_forest

NOT_MATH = r"_a $\nosuchcommand$ $5"


@pytest.fixture
def ax():
    return Figure().subplots()


def band(estimates=(1.0, 2.0, 4.0), **more):
    estimate = np.array(estimates)
    limits = {"lower": -1.5, "upper": 1.5, "pointwise_lower": -1, "pointwise_upper": 1}
    columns = {name: estimate + shift for name, shift in limits.items()}
    return pd.DataFrame({"point": [0, 1, 2], "estimate": estimate, "se": 0.5, **columns, **more})


def heights(collection):
    return collection.get_paths()[0].vertices[:, 1]


def has_zero_line(ax):
    return any(line.get_gid() == "zero" for line in ax.lines)


def test_a_curve_has_both_bands_above_its_density(ax):
    density = pd.DataFrame({"point": [0, 1, 2], "density": [1.0, 5.0, 2.0]})
    assert plot_curves(Canvas(ax), band(), density=density, alpha=0.1) is ax
    outer, inner, below = map(heights, ax.collections)
    assert (outer.min(), inner.min(), inner.max(), outer.max()) == (-0.5, 0, 5, 5.5)
    low, high = ax.get_ylim()
    assert low + below.max() * (high - low) < -0.5
    assert list(ax.lines[0].get_ydata()) == [1, 2, 4]
    assert [text.get_text() for text in ax.get_legend().texts] == [
        "90% pointwise",
        "90% simultaneous",
    ]
    assert has_zero_line(ax)


def test_a_distant_zero_is_left_out(ax):
    plot_curves(Canvas(ax), band((101.0, 102.0, 104.0)))
    assert not has_zero_line(ax)
    assert ax.get_ylim()[0] > 95


def test_an_infinite_band_runs_off_the_axes(ax):
    plot_curves(Canvas(ax), band(upper=[2.5, 3.5, np.inf]))
    assert heights(ax.collections[0]).max() > ax.get_ylim()[1]


@pytest.mark.parametrize("discrete", [False, True])
def test_several_curves_have_literal_names(ax, discrete):
    both = pd.concat([band(curve=NOT_MATH), band(curve="b", lower=-np.inf)])
    plot_curves(Canvas(ax), both, xlabel=NOT_MATH, ylabel=NOT_MATH, discrete=discrete)
    ax.figure.draw_without_rendering()
    legend = ax.get_legend()
    assert [text.get_text() for text in legend.texts[:2]] == [NOT_MATH, "b"]
    assert len({handle.get_color() for handle in legend.legend_handles[:2]}) == 2


def test_discrete_points_have_two_bars(ax):
    plot_curves(Canvas(ax), band(), discrete=True)
    thin, thick = (bars.get_segments()[2].tolist() for bars in ax.collections)
    assert (thin, thick) == ([[2, 2.5], [2, 5.5]], [[2, 3], [2, 5]])
    assert list(ax.get_xticks()) == [0, 1, 2]


def test_a_forest_starts_at_the_top(ax):
    rows = band(upper=[2.5, np.inf, 5.5]).set_axis([NOT_MATH, "b", "c"])
    plot_forest(Canvas(ax), rows, xlabel=NOT_MATH).figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == [NOT_MATH, "b", "c"]
    assert ax.yaxis_inverted()
    assert ax.collections[0].get_segments()[1].tolist() == [[0.5, 1], [ax.get_xlim()[1], 1]]


def test_new_axes_leave_the_global_style_alone():
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    before = dict(matplotlib.rcParams)
    pyplot.close(plot_forest(Canvas(), band()).figure)
    assert dict(matplotlib.rcParams) == before


def test_a_legend_stays_inside_narrow_axes_and_above_the_band():
    ax = Figure(figsize=(2.5, 4)).subplots()
    plot_curves(Canvas(ax), pd.concat([band(curve="WWWWWWWW"), band(curve="b")]))
    ax.figure.draw_without_rendering()
    legend = ax.get_legend().get_window_extent()
    assert legend.x1 <= ax.bbox.x1
    assert legend.y0 > ax.transData.transform((2, 5.5))[1]


def test_shared_axes_keep_every_panel_in_view():
    axes = Figure().subplots(1, 4, sharex=True, sharey=True)
    plot_curves(Canvas(axes[0]), band((-20.0, 0.0, 30.0)))
    first = axes[0].get_ylim()
    for other in axes[1:]:
        plot_curves(Canvas(other), band(point=[0.5, 1, 1.5]))
    assert axes[0].get_ylim() == pytest.approx(first)
    assert axes[0].get_xlim() == (0, 2)

    wide, narrow = Figure().subplots(2, sharex=True)
    plot_forest(Canvas(wide), band((-20.0, 0.0, 30.0)))
    plot_forest(Canvas(narrow), band())
    assert wide.get_xlim()[0] < -21.5 < 31.5 < wide.get_xlim()[1]

    axes = Figure().subplots(1, 3, sharey=True)
    for rows, each in zip((10, 100, 10), axes, strict=True):
        plot_riesz(Canvas(each), {"a": np.zeros(rows), "b": np.ones(rows)})
    assert axes[0].get_ylim()[1] > 100


def test_no_contour_label_lies_under_the_line_of_the_null(ax):
    plot_contours(Canvas(ax), lambda d, y: 1 - 40 * np.sqrt(d * y), 0.0, {"here": (0.03, 0.03)}, "")
    labels = [text.get_text() for text in ax.texts]
    assert labels
    assert "0" not in labels
