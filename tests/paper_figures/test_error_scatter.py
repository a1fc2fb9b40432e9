import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from approx.testing import Reals, check_rounding
from paper_figures.pages import error_scatter
from paper_figures.pages.check_page import plot_errors


@pytest.mark.parametrize(
    ("values", "label"),
    [
        ([-1.7e308, -1.0, 0.0, 5e-309, 1.7e308], "−10⁰"),
        ([1e-12, 1e-3, 1.0, 1e12], "10⁰"),
        ([0.0, 1e-9, 1e-5, 1.0], "10⁰"),
    ],
)
def test_trials_keep_their_order_and_match_their_tick_over_any_range(values, label):
    trials = pd.DataFrame({"regime": "a", "error": 1.0, "x": values})
    axes = Figure().subplots()
    error_scatter.draw_trials(axes, trials, "x", {"a": "red"}, "regime", 1e-5)
    axes.figure.draw_without_rendering()
    positions = axes.collections[0].get_offsets()[:, 0]
    assert (np.diff(positions) > 0).all()
    ticks = {text.get_text(): text.get_position()[0] for text in axes.get_xticklabels()}
    assert positions[np.abs(values) == 1].item() == pytest.approx(ticks[label])


def test_explanatory_column_is_found_for_a_non_monotonic_error(rng):
    trials = pd.DataFrame(rng.uniform(-1, 1, (500, 2)), columns=["unrelated", "x"])
    assert (
        error_scatter.find_explanatory_column(trials.assign(regime="a", error=1e-9 / trials.x**2))
        == "x"
    )


@pytest.mark.parametrize(
    ("function", "options", "label"),
    [
        (
            lambda scale, rate: scale * (np.exp(rate) - 1),
            {"inputs": [Reals(1, 1e6), Reals(1e-12, 1)]},
            "Input rate",
        ),
        (
            lambda p: -(p * np.log(p)).sum(-1),
            {"inputs": "probabilities", "classes": 3},
            "Smallest p",
        ),
    ],
)
def test_check_figure_names_the_input_that_drives_the_error(function, options, label):
    exhibit = plot_errors(check_rounding(function, **options))
    assert exhibit.figure.axes[0].get_xlabel() == label
    assert label in exhibit.data
