"""Data sets that need no download."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
lazy from sklearn.datasets import load_breast_cancer, load_digits

from al_experiments.data.datasets import Dataset

POOL_POINTS, TEST_POINTS, VARIANCE = 200, 2000, 0.5


def generate_gaussians(
    centres: Sequence[tuple[float, float]], labels: Sequence[int], name: str
) -> Dataset:
    """Draw equally many points per centre. The separate test set is large, for low variance."""
    generator = np.random.default_rng(0)

    def draw_points(count: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        component = np.arange(count) % len(centres)
        points = generator.normal(np.array(centres)[component], VARIANCE**0.5)
        return points, np.array(labels)[component]

    return Dataset.from_arrays(*draw_points(POOL_POINTS), *draw_points(TEST_POINTS), name=name)


def build_digits(classes: int, name: str) -> Dataset:
    data = load_digits(n_class=classes)
    return Dataset.from_arrays(data.images.astype(np.uint8), data.target, name=name)


def build_breast_cancer(name: str) -> Dataset:
    return Dataset.from_arrays(*load_breast_cancer(return_X_y=True), name=name)


BUILT_IN: dict[str, Callable[[str], Dataset]] = {
    "digits": partial(build_digits, 10),
    "digits-0-1": partial(build_digits, 2),
    "breast-cancer": build_breast_cancer,
    # A linear boundary is right for the first, and cannot be for the second.
    "two-gaussians": partial(generate_gaussians, [(-1, -1), (1, 1)], [0, 1]),
    "three-gaussians": partial(generate_gaussians, [(-2, 0), (0, 0), (2, 0)], [0, 1, 0]),
}
