import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from PIL import Image
from scipy.optimize import brentq

from analysis import grid, map_error
from paper_figures.drawing.exhibit import format_percent
from paper_figures.remainder.logit_maps import plot_logit_maps
from paper_figures.remainder.remainder_curves import plot_error_against_total
from paper_figures.remainder.remainder_maps import plot_error_map, plot_ratio_map, plot_simplex_map

TOTALS = np.geomspace(1e4, 1e6, 5)


def test_tolerance_contour_is_accurate_between_distant_grid_points():
    def compute_excess(floor):
        return grid(classes=10, floor=floor, alpha_0=1e6).relative_error.item() - 0.05

    table = grid(classes=10, floor=[0.01, 1, 10], alpha_0=TOTALS)
    figure = plot_error_map(table, "alpha_0", "floor", [0.05]).figure
    lines = next(x for x in figure.axes[0].collections if isinstance(x, ContourSet))
    to_data = lines.get_transform() + figure.axes[0].transData.inverted()
    floors = to_data.transform(lines.get_paths()[-1].vertices)[:, 1]
    assert np.median(floors) == pytest.approx(brentq(compute_excess, 1, 10), rel=0.1)
    assert [text.get_text() for text in figure.legends[0].texts] == ["5%"]


def test_error_map_rejects_a_third_varying_axis():
    table = map_error(lambda x, y, z: x + z, lambda x, y, z: y, x=[1, 2], y=[1, 2], z=[1, 2])
    with pytest.raises(ValueError, match="besides x and y"):
        plot_error_map(table, "x", "y")


def test_caption_of_the_logit_maps_matches_their_data():
    exhibit = plot_logit_maps()
    for _, table in exhibit.data.groupby("pair"):
        assert f"within 10% at {(table.relative_error <= 0.1).mean():.0%}" in exhibit.caption


def test_legend_of_many_floors_fits_the_figure():
    table = grid(classes=10, floor=np.geomspace(0.01, 1000, 41), alpha_0=TOTALS)
    (figure := plot_error_against_total(table).figure).draw_without_rendering()
    assert figure.legends[0].get_window_extent().width < figure.bbox.width


def test_error_curve_caption_matches_the_grid():
    table = grid("uniform", classes=2, alpha_0=[1, 100])
    assert f"{100 * table.relative_error[1]:.3g}%" in plot_error_against_total(table).caption


@pytest.mark.parametrize(
    ("fraction", "text"),
    [(4.926e-5, "0.00493%"), (0.05, "5%"), (12.34, "1230%"), (567.8, "56800%")],
)
def test_percentages_keep_three_digits_without_an_exponent(fraction, text):
    assert format_percent(fraction) == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("x", "z"), "y is 'z'; expected a column of table"),
        (("x", "y", [0]), r"tolerances is \[0\]; expected"),
        (("x", "y"), "has 2 × 1 values of x and y; expected at least two"),
    ],
)
def test_error_map_names_the_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot_error_map(map_error(lambda x, y: x, lambda x, y: y, x=[1, 2], y=[1]), *arguments)


def test_ratio_map_colour_bar_includes_ratios_below_one():
    figure = plot_ratio_map({"exp": np.array([[1.0, 1.0], [0.1, 30.0]])}).figure
    labels = [float(label.get_text()) for label in figure.axes[1].get_yticklabels()]
    assert labels[0] <= 0.86
    assert labels[1:] == [1, 10, 100]


def test_simplex_labels_do_not_overlap():
    (figure := plot_simplex_map(grid("simplex")).figure).draw_without_rendering()
    boxes = [text.get_window_extent() for axes in figure.axes for text in axes.texts]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * 16


def test_saved_figure_has_column_width_and_labels_powers_of_ten():
    exhibit = plot_error_map(grid(classes=10, floor=[0.001, 1], alpha_0=TOTALS), "alpha_0", "floor")
    assert Image.open(io.BytesIO(exhibit.png)).width == 3.4 * 300
    labels = {x.get_position()[1]: x.get_text() for x in exhibit.figure.axes[0].get_yticklabels()}
    assert (labels[0.01], labels[1]) == ("10⁻²", "10⁰")


def test_save_writes_pdf_png_and_data_and_keeps_other_exhibits(tmp_path):
    table = map_error(lambda x, y: x + y, np.hypot, x=[1, 100], y=[1, 2])
    for name in ("first map", "second"):
        plot_error_map(table, "x", "y", name=name).save(tmp_path / "maps")
    assert (tmp_path / "maps/first map.pdf").read_bytes().startswith(b"%PDF")
    assert (tmp_path / "maps/first map.png").read_bytes().startswith(b"\x89PNG")
    assert pd.read_csv(tmp_path / "maps/second.csv").exact.tolist() == pytest.approx(table.exact)
