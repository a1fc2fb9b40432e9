import numpy as np
import pytest

import approx
from analysis import grid, tolerance_region
from analysis.remainder import grids


@pytest.mark.parametrize(
    ("shape", "axes", "rows"),
    [
        ("uniform", {"classes": [2, 3], "alpha_0": 6}, [[3, 3], [2, 2, 2]]),
        ("peak", {"classes": 3, "floor": [1, 5], "alpha_0": [2, 10]}, [[8, 1, 1]]),
        ("beta", {"a": [1, 2], "b": 3}, [[1, 3], [2, 3]]),
        ("simplex", {"p1": [0.25, 0.5], "p2": 0.5, "alpha_0": 8}, [[2, 4, 2]]),
        ("custom", {"x": 1, "y": [2, 3], "z": 4}, [[1, 2, 4], [1, 3, 4]]),
        (lambda s: np.outer(s, [1, 2]), {"s": [1, 10]}, [[1, 2], [10, 20]]),
    ],
)
def test_each_shape_scores_the_alpha_that_it_names(shape, axes, rows):
    table = grid(shape, **axes)
    assert table.bald.tolist() == [approx.bald(row) for row in rows]
    assert table.alpha_0.tolist() == [sum(row) for row in rows]
    assert table.classes.tolist() == [len(row) for row in rows]
    np.testing.assert_allclose(table.relative_error, abs(table.ratio - 1))


def test_grid_is_independent_of_the_block_size(monkeypatch):
    expected = grid("peak")
    monkeypatch.setattr(grids, "BLOCK_ELEMENTS", 100)
    assert grid("peak").equals(expected)


def test_tolerance_region_finds_the_first_total_that_always_passes():
    totals = np.geomspace(2, 1e4, 200)
    (met_from,) = tolerance_region("uniform", 0.01, classes=2, alpha_0=totals).met_from
    before = totals[totals < met_from][-1]
    errors = grid("uniform", classes=2, alpha_0=[before, met_from]).relative_error
    assert errors[0] > 0.01 >= errors[1]
    assert "beyond this grid" in tolerance_region("uniform", 1e-9, classes=2).verdict[0]


def test_tolerance_region_is_not_met_at_a_zero_crossing_of_the_remainder():
    line = tolerance_region("peak", 0.05, classes=2, floor=1, alpha_0=np.linspace(2, 7, 50)).iloc[0]
    assert line.last_met == 7
    assert np.isnan(line.met_from)
    assert line.verdict.startswith("no alpha_0 is large enough")


@pytest.mark.parametrize(
    ("shape", "axes", "message"),
    [
        ("cube", {}, "choose from uniform"),
        ("beta", {"floor": 1}, "no axis floor"),
        ("uniform", {"classes": 2.5}, "whole numbers"),
        ("beta", {"a": -1}, "at a = -1"),
        ("peak", {"floor": 1e9}, "no point exists"),
        ("beta", {"a": np.ones(10**5), "b": np.ones(10**5)}, "the limit is"),
    ],
)
def test_grid_rejects_invalid_axes(shape, axes, message):
    with pytest.raises(ValueError, match=message):
        grid(shape, **axes)


def test_size_limit_applies_to_the_sum_of_the_chunks():
    axes = {"classes": 100_000, "floor": np.arange(1, 1001), "alpha_0": np.arange(2000) + 1e9}
    with pytest.raises(ValueError, match="200,000,000,000 values of alpha"):
        tolerance_region("peak", **axes)


def test_tolerance_region_is_independent_of_the_chunk_size(monkeypatch):
    axes = {"classes": [10, 3], "floor": [1e9, 1, 10, 1, 0.1], "alpha_0": [50, 1e3, 1e6]}
    expected = tolerance_region("peak", **axes)
    monkeypatch.setattr("analysis.remainder.grids.CHUNK_POINT_COUNT", 1)
    assert len(expected) == 6
    assert tolerance_region("peak", **axes).equals(expected)
