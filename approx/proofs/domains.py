"""A domain as a box of variables, and the coordinates in which its boxes are measured and split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from approx.backends.validation import Floats
from approx.graph.nodes import RealArray
from approx.interpreters.demand import Mask
from approx.interpreters.enclosures import Enclosure, enclose_variable
from approx.interpreters.intervals import Interval

MIN_RELATIVE_WIDTH = 2.0**-200
"""Near 0 floats are so dense that splitting would go on for a thousand levels."""


class Parameter(NamedTuple):
    """An argument of the functions: one number, or one for each class, from `low` to `high`."""

    name: str
    low: float
    high: float
    is_per_class: bool = False
    is_integer: bool = False

    @property
    def scale(self) -> float:
        """Coordinates are linear below this magnitude, and logarithmic above it."""
        near, far = max(self.low, -self.high, 0), max(-self.low, self.high)
        if 0 < 10 * near <= far:
            return max(near / 1000, far * 1e-300)
        return 1.0 if not near and far > 100 else min(10 * far, 1e308) or 1.0


@dataclass(frozen=True)
class Domain:
    """Points and the corners of boxes are rows, with a column for each variable."""

    parameters: Sequence[Parameter]
    class_count: int = 1

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of each argument, as a batch of one row."""
        return [(1, self.class_count) if x.is_per_class else (1,) for x in self.parameters]

    @cached_property
    def names(self) -> list[str]:
        return [
            f"{x.name}[{index}]" if x.is_per_class else x.name
            for x, shape in zip(self.parameters, self.shapes, strict=True)
            for index in range(math.prod(shape))
        ]

    @cached_property
    def low(self) -> Floats:
        return self._repeat_per_variable([x.low for x in self.parameters], np.float64)

    @cached_property
    def high(self) -> Floats:
        return self._repeat_per_variable([x.high for x in self.parameters], np.float64)

    @cached_property
    def scales(self) -> Floats:
        return self._repeat_per_variable([x.scale for x in self.parameters], np.float64)

    @cached_property
    def is_integer(self) -> Mask:
        return self._repeat_per_variable([x.is_integer for x in self.parameters], np.bool_)

    @property
    def dimension(self) -> int:
        return len(self.names)

    def split_arguments[T: np.generic](self, row: NDArray[T]) -> list[NDArray[T]]:
        """An array for each argument, from an element for each variable."""
        parts = np.split(row, np.cumsum(list(map(math.prod, self.shapes)))[:-1])
        return list(map(np.reshape, parts, self.shapes, strict=True))

    def build_arguments(self, point: Floats) -> list[RealArray]:
        pairs = zip(self.parameters, self.split_arguments(point), strict=True)
        return [values.astype(np.int64 if x.is_integer else np.float64) for x, values in pairs]

    def measure_widths(self, low: Floats, high: Floats) -> Floats:
        """The fraction of each variable's range that each box has; 1 for a fixed variable."""
        full_widths = self._measure_lengths(self.low, self.high)
        return np.where(full_widths > 0, self._measure_lengths(low, high) / full_widths, 1)

    def interpolate(self, low: Floats, high: Floats, fraction: Floats | float) -> Floats:
        """The point at `fraction` of the distance from `low` to `high`."""
        start, end = np.arcsinh(low / self.scales), np.arcsinh(high / self.scales)
        curved = np.sinh(start + (end - start) * fraction) * self.scales
        is_curved = (end - start > 1e-3) & (np.maximum(-low, high) > self.scales)
        points = np.where(is_curved, curved, low * (1 - fraction) + high * fraction).clip(low, high)
        return np.where(self.is_integer, np.floor(points), points)

    def bisect(self, low: Floats, high: Floats, weights: Floats | float = 1) -> Halves:
        """Split each box across its widest variable, at 0 if it has both signs."""
        middle = np.where((low < 0) & (high > 0), 0, self.interpolate(low, high, 0.5))
        middle = np.where(self.is_integer, np.minimum(middle, high - 1), middle)
        widths = self.measure_widths(low, high)
        can_split = (
            (low < middle + self.is_integer) & (middle < high) & (widths > MIN_RELATIVE_WIDTH)
        )
        axes = np.where(can_split, widths * weights, -1).argmax(1)
        is_cut = can_split & (np.arange(self.dimension) == axes[:, None])
        is_split = is_cut.any(1)
        return Halves(
            np.concatenate([low, np.where(is_cut, middle + self.is_integer, low)[is_split]]),
            np.concatenate([np.where(is_cut, middle, high), high[is_split]]),
            np.concatenate([np.arange(len(low)), np.flatnonzero(is_split)]),
        )

    def enclose_variables(self, low: Floats, high: Floats, order: int) -> list[Enclosure]:
        boxes = map(Interval, low.T.copy(), high.T.copy(), strict=True)
        return [
            enclose_variable(box, abs(box).low >= scale, axis, self.dimension, order)
            for axis, (box, scale) in enumerate(zip(boxes, self.scales, strict=True))
        ]

    def _measure_lengths(self, low: Floats, high: Floats) -> Floats:
        high = high + self.is_integer
        wide = np.arcsinh(high / self.scales) - np.arcsinh(low / self.scales)
        return np.where(wide > 1e-6, wide, (high - low) / np.hypot(self.scales, low))

    def _repeat_per_variable[T: np.generic](
        self, values: Sequence[float], dtype: type[T]
    ) -> NDArray[T]:
        return np.repeat(np.array(values, dtype), list(map(math.prod, self.shapes)))


class Halves(NamedTuple):
    """Boxes that cover their parents. One that cannot be split is its own only child."""

    low: Floats
    high: Floats
    parents: NDArray[np.int64]
