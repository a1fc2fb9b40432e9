"""Kinds of α that stress a formula in different ways.

A regime maps a point of the unit cube to a row, so that NumPy's generators and Hypothesis
draw from the same definition.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from approx.backends.validation import Floats


def _draw_independent(_level: Floats, unit: Floats, _decades: float) -> Floats:
    return unit


def _draw_equal(level: Floats, unit: Floats, _decades: float) -> Floats:
    return np.broadcast_to(level, unit.shape)


def _draw_within_decade(level: Floats, unit: Floats, decades: float) -> Floats:
    spread = 1 / max(decades, 1)
    return level * (1 - spread) + unit * spread


def _draw_dominant(level: Floats, unit: Floats, decades: float) -> Floats:
    peak = unit[..., :1]
    floor = _draw_within_decade(level, unit[..., 1:], decades) * peak * (1 - 1 / max(decades, 2))
    return np.concatenate([peak, floor], axis=-1)


def _draw_evidential(level: Floats, unit: Floats, _decades: float) -> Floats:
    return np.concatenate([level, level * unit[..., 1:] ** 8], axis=-1)


class Regime(NamedTuple):
    """α between `low` and `high`; `shape` places each class on that range's log scale."""

    low: float
    high: float
    shape: Callable[[Floats, Floats, float], Floats]

    def restrict_range(self, low: float, high: float) -> Regime:
        return self._replace(low=max(self.low, low), high=min(self.high, high))

    def alpha(self, unit: Floats, dtype: DTypeLike) -> NDArray[np.floating]:
        """Rows of K classes from points with K + 1 coordinates in [0, 1]."""
        start = math.log10(self.low)
        decades = math.log10(self.high) - start
        positions = self.shape(unit[..., :1], unit[..., 1:], decades)
        return (10 ** (start + decades * positions)).clip(self.low, self.high).astype(dtype)


REGIMES = {
    "small": Regime(0, 0.1, _draw_within_decade),
    "moderate": Regime(0.01, 1e3, _draw_within_decade),
    "evidential": Regime(1, 1e12, _draw_evidential),
    "large": Regime(100, math.inf, _draw_within_decade),
    "uniform": Regime(0, math.inf, _draw_equal),
    "dominant": Regime(0, math.inf, _draw_dominant),
    "mixed": Regime(0, math.inf, _draw_independent),
}


def restrict_regimes(low: float, high: float, dtype: DTypeLike) -> dict[str, Regime]:
    """The regimes that reach into [low, high], each cut to that range."""
    limits = np.finfo(np.dtype(dtype).name)
    if not float(limits.smallest_subnormal) <= low <= high <= float(limits.max):
        raise ValueError(
            f"the range of alpha must be positive, ordered and within {limits.dtype}; "
            f"got {low:g} to {high:g}"
        )
    restricted = {name: regime.restrict_range(low, high) for name, regime in REGIMES.items()}
    return {name: regime for name, regime in restricted.items() if regime.low <= regime.high}
