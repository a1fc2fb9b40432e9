"""A Hypothesis strategy for α."""

from collections.abc import Sequence

import numpy as np
from hypothesis import strategies
from hypothesis.extra.numpy import arrays
from numpy.typing import DTypeLike, NDArray

from approx.testing.inputs.arguments import CLASSES, parse_class_counts
from approx.testing.inputs.regimes import restrict_regimes
from approx.tracing.containers import WIDE_RANGE


def alphas(
    regime: str | None = None,
    *,
    classes: int | Sequence[int] = CLASSES,
    alpha_range: tuple[float, float] = WIDE_RANGE,
    dtype: DTypeLike = np.float64,
) -> strategies.SearchStrategy[NDArray[np.floating]]:
    """A Hypothesis strategy for one row of α.

    Parameters
    ----------
    regime
        One of `REGIMES`; by default any.
    classes
        K, or the values that it may take.
    alpha_range
        The bounds of every entry.
    dtype
        The dtype of the row.

    Returns
    -------
    SearchStrategy
        It generates arrays of shape (K,).

    Examples
    --------
    >>> from hypothesis import find
    >>> find(alphas(classes=3), lambda alpha: alpha.sum() > 1).shape
    (3,)
    """
    available = restrict_regimes(*alpha_range, dtype)
    if regime is not None and regime not in available:
        raise ValueError(
            f"regime must be one of {', '.join(available)} for {alpha_range=}; got {regime!r}"
        )
    points = strategies.sampled_from(parse_class_counts(classes)).flatmap(
        lambda count: arrays(np.float64, count + 1, elements=strategies.floats(0, 1))
    )
    kinds = strategies.sampled_from([available[regime]] if regime else list(available.values()))
    return strategies.builds(lambda kind, unit: kind.alpha(unit, dtype), kinds, points)
