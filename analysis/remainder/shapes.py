"""Families of α that a grid can sweep."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from approx.backends.validation import Floats


class Shape(NamedTuple):
    """`build_alpha` maps one array per axis to rows of α. `classes` is passed as an int."""

    build_alpha: Callable[..., ArrayLike]
    axes: Mapping[str, ArrayLike]
    exists: Callable[[Mapping[str, Floats]], ArrayLike] = lambda point: True


def build_uniform(classes: int, alpha_0: Floats) -> Floats:
    return np.broadcast_to((alpha_0 / classes)[:, None], (len(alpha_0), classes))


def build_peak(classes: int, floor: Floats, alpha_0: Floats) -> Floats:
    """K − 1 classes equal `floor`, and the first is `alpha_0` minus their sum."""
    alpha = np.repeat(floor[:, None], classes, axis=1)
    alpha[:, 0] = alpha_0 - (classes - 1) * floor
    return alpha


def stack_classes(**alphas: Floats) -> Floats:
    """Each axis is the α of one class."""
    return np.stack(list(alphas.values())).T


def build_simplex(p1: Floats, p2: Floats, alpha_0: Floats) -> Floats:
    return (np.stack([p1, p2, 1 - p1 - p2]) * alpha_0).T


BOUNDARY_RTOL = 1e-12
SIMPLEX_STEPS = np.arange(1, 120) / 120

SHAPES = {
    "uniform": Shape(
        build_uniform, {"classes": [2, 3, 10, 100], "alpha_0": np.geomspace(1e-2, 1e6, 161)}
    ),
    "peak": Shape(
        build_peak,
        {
            "classes": [2, 10, 100],
            "floor": [0.01, 0.1, 1, 10],
            "alpha_0": np.geomspace(1e-2, 1e6, 161),
        },
        lambda point: point["alpha_0"] >= point["classes"] * point["floor"] * (1 - BOUNDARY_RTOL),
    ),
    "beta": Shape(
        stack_classes, {"a": np.geomspace(1e-2, 1e3, 101), "b": np.geomspace(1e-2, 1e3, 101)}
    ),
    "simplex": Shape(
        build_simplex,
        {"p1": SIMPLEX_STEPS, "p2": SIMPLEX_STEPS, "alpha_0": [3, 10, 30, 100]},
        lambda point: point["p1"] + point["p2"] < 1 - BOUNDARY_RTOL,
    ),
    "custom": Shape(stack_classes, {}),
}
