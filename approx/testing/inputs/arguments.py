"""The kinds of argument that a check can draw, each from several regimes.

A row is a function of a point in the unit cube, so that a search can draw and climb in one space.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from approx.backends.validation import Floats
from approx.graph.nodes import RealArray
from approx.testing.inputs.regimes import restrict_regimes
from approx.tracing.containers import WIDE_RANGE, Container

CLASSES, MAX_CLASSES = (2, 3, 4, 5, 10, 100), 100_000
LARGE_CLASS_COUNT = 2000
"""By default a check tries this K too."""
MIN_POSITIVE_PROBABILITY, MAX_INTEGER = 1e-12, 2**53


class Argument(ABC):
    name: ClassVar[str]
    simplest_value: ClassVar[float] = 0.0
    """A counterexample shrinks towards it."""

    @abstractmethod
    def list_regimes(self) -> list[str]: ...

    @abstractmethod
    def draw_rows(self, regime: str, points: Floats) -> RealArray:
        """One row for each point, which has K + 1 coordinates."""

    @abstractmethod
    def project_rows(self, rows: RealArray, class_count: int) -> RealArray:
        """The nearest valid rows, after they were rounded or lost some classes."""

    @property
    def has_classes(self) -> bool:
        return True

    def specialize(self, container: Container) -> Self:
        """The same domain, with its limits and defaults for that dtype."""
        return self

    def compute_step_sizes(self, rows: Floats) -> Floats:
        """The natural size of a change in each value, by which its derivative is weighted."""
        return np.maximum(np.abs(rows), 1)


@dataclass(frozen=True)
class Alpha(Argument):
    """An (n, K) array of Dirichlet parameters, each from `low` to `high`."""

    low: float = WIDE_RANGE[0]
    high: float = WIDE_RANGE[1]
    name, simplest_value = "alpha", 1.0

    def list_regimes(self) -> list[str]:
        return list(restrict_regimes(self.low, self.high, np.float64))

    def draw_rows(self, regime: str, points: Floats) -> RealArray:
        return restrict_regimes(self.low, self.high, np.float64)[regime].alpha(points, np.float64)

    def project_rows(self, rows: RealArray, class_count: int) -> RealArray:
        return rows.clip(self.low, self.high)

    def specialize(self, container: Container) -> Self:
        low, high = _round_inwards(self.low, self.high, container)
        return replace(self, low=low, high=high)

    def compute_step_sizes(self, rows: Floats) -> Floats:
        return rows


@dataclass(frozen=True)
class Logits(Argument):
    """An (n, K) array of logits, each within ±`limit`.

    By default `limit` is twice the logit at which `exp` overflows the dtype, and at least 100.
    """

    limit: float | None = None
    name = "logits"

    def __post_init__(self) -> None:
        if self.limit is not None and not 0 < self.limit < math.inf:
            raise ValueError(f"limit must be positive and finite; got {self.limit}")

    def list_regimes(self) -> list[str]:
        return ["small", "moderate", "wide", "confident", "shifted"]

    def draw_rows(self, regime: str, points: Floats) -> RealArray:
        level, signed = points[:, :1], 2 * points[:, 1:] - 1
        scale = (self.limit or 100) ** level
        rows = {
            "small": signed * 10 ** (-1 - 7 * level),
            "moderate": signed * 5,
            "wide": signed * scale,
            "confident": signed + (np.arange(signed.shape[1]) == 0) * scale,
            "shifted": signed * 3 + (self.limit or 100) * (2 * level - 1),
        }
        return self.project_rows(rows[regime], signed.shape[1])

    def project_rows(self, rows: RealArray, class_count: int) -> RealArray:
        return rows if self.limit is None else rows.clip(-self.limit, self.limit)

    def specialize(self, container: Container) -> Self:
        limit = self.limit or max(100, round(2 * math.log(container.format.largest)))
        return replace(self, limit=_round_inwards(0, limit, container)[1])


@dataclass(frozen=True)
class Probabilities(Argument):
    """An (n, K) array whose rows sum to 1, with no entry much below `least`.

    By default it has exact zeros and ones too.
    """

    least: float = 0.0
    name, simplest_value = "probabilities", 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.least < 0.5:
            raise ValueError(f"least must be at least 0 and below 0.5; got {self.least}")

    def list_regimes(self) -> list[str]:
        return ["flat", "moderate", "confident", "sparse", *["zeros"] * (self.least == 0)]

    def draw_rows(self, regime: str, points: Floats) -> RealArray:
        level, coordinates = points[:, :1], points[:, 1:]
        depth = -math.log(self.least or MIN_POSITIVE_PROBABILITY)
        is_kept = (coordinates > 1.5 * level) | (
            np.arange(coordinates.shape[1]) == coordinates.argmax(1)[:, None]
        )
        logits = {
            "flat": coordinates * 10 ** (-1 - 7 * level),
            "moderate": coordinates * 4,
            "confident": coordinates + (np.arange(coordinates.shape[1]) == 0) * depth * level,
            "sparse": coordinates * depth,
            "zeros": np.where(is_kept, coordinates * 4, -np.inf),
        }
        return self.project_rows(softmax(logits[regime], axis=1), coordinates.shape[1])

    def project_rows(self, rows: RealArray, class_count: int) -> RealArray:
        rows = np.where(rows.any(axis=1, keepdims=True), rows.clip(min=self.least), 1)
        return rows / rows.sum(axis=1, keepdims=True)

    def specialize(self, container: Container) -> Self:
        return replace(self, least=_round_inwards(self.least, 1, container)[0])

    def compute_step_sizes(self, rows: Floats) -> Floats:
        return np.where(rows > 0, rows, 1)


@dataclass(frozen=True)
class Labels(Argument):
    """n classes from 0 to K − 1; or, if `one_hot`, an (n, K) array with a single 1 in each row."""

    one_hot: bool = False
    name = "labels"

    def list_regimes(self) -> list[str]:
        return ["first class", "any class"]

    def draw_rows(self, regime: str, points: Floats) -> RealArray:
        class_count = points.shape[1] - 1
        labels = (points[:, 0] * class_count * (regime == "any class")).astype(np.int64)
        return self._encode_labels(labels.clip(max=class_count - 1), class_count)

    def project_rows(self, rows: RealArray, class_count: int) -> RealArray:
        labels = rows.argmax(axis=1) if self.one_hot else rows.clip(0, class_count - 1)
        return self._encode_labels(labels, class_count)

    def _encode_labels(self, labels: NDArray[np.int64], class_count: int) -> RealArray:
        return (labels[:, None] == np.arange(class_count)).astype(float) if self.one_hot else labels


@dataclass(frozen=True)
class Reals(Argument):
    """n numbers from `low` to `high`; or, if `per_class`, an (n, K) array of them."""

    low: float = -1e6
    high: float = 1e6
    per_class: bool = False
    name, simplest_value, _resolution = "x", 1.0, 1e-12

    def __post_init__(self) -> None:
        if not -math.inf < self.low < self.high < math.inf:
            raise ValueError(
                f"low and high must be finite and ordered; got {self.low} and {self.high}"
            )

    @property
    def has_classes(self) -> bool:
        return self.per_class

    def list_regimes(self) -> list[str]:
        return ["even", "any size", "near low", "near high", "special"]

    def draw_rows(self, regime: str, points: Floats) -> RealArray:
        coordinates = points[:, 1:] if self.per_class else points[:, 0]
        return self.project_rows(self._map_coordinates(regime, coordinates), 0)

    def _map_coordinates(self, regime: str, coordinates: Floats) -> Floats:
        low, high = float(self.low), float(self.high)
        if regime == "special":
            values = np.array([x for x in (low, -1, 0, 1, high) if low <= x <= high])
            return values[(coordinates * len(values)).astype(int).clip(max=len(values) - 1)]
        if regime == "any size":
            top = max(-low, high)
            bottom = max(low, -high, 0) or min(top, 1) * self._resolution
            # Across 0, the middle of the cube is the smallest size, with a sign on either side.
            position = (
                2 * coordinates - 1 if low < 0 < high else coordinates * (1 if high > 0 else -1)
            )
            return np.copysign(bottom ** (1 - abs(position)) * top ** abs(position), position)
        fraction = coordinates if regime == "even" else 10 ** (-12 * coordinates)
        start, end = (high, low) if regime == "near high" else (low, high)
        return start * (1 - fraction) + end * fraction

    def project_rows(self, rows: RealArray, class_count: int) -> RealArray:
        return rows.clip(self.low, self.high)

    def specialize(self, container: Container) -> Self:
        low, high = _round_inwards(self.low, self.high, container)
        return replace(self, low=low, high=high)

    def compute_step_sizes(self, rows: Floats) -> Floats:
        return rows if self.low > 0 else super().compute_step_sizes(rows)


@dataclass(frozen=True)
class Integers(Reals):
    """n int64 numbers from `low` to `high` inclusive; or, if `per_class`, an (n, K) array."""

    low: int = 0
    high: int = 10**6
    name, _resolution = "n", 0.3

    def __post_init__(self) -> None:
        is_integral = all(abs(x) <= MAX_INTEGER and x == int(x) for x in (self.low, self.high))
        if not (is_integral and self.low <= self.high):
            raise ValueError(
                "low and high must be ordered integers of at most 2**53 in magnitude; "
                f"got {self.low} and {self.high}"
            )

    def project_rows(self, rows: RealArray, class_count: int) -> RealArray:
        return np.rint(rows).clip(self.low, self.high).astype(np.int64)

    def specialize(self, container: Container) -> Self:
        return self


def _round_inwards(low: float, high: float, container: Container) -> tuple[float, float]:
    """The limits as numbers of the dtype, so that no rounded value lies outside them."""
    limits, rounded_limits = container.format, []
    for limit, direction in ((low, 1), (high, -1)):
        value = float(np.clip(limit, -limits.largest, limits.largest))
        if 0 < value * direction < limits.tiny and limits.flushes_subnormals:
            value = direction * limits.tiny
        step = max(abs(value), limits.tiny) * limits.epsilon / 2
        while ((rounded := container.round_values(np.array([value]))[0]) - limit) * direction < 0:
            value += direction * step
            if abs(value) > limits.largest:
                rounded = direction * math.inf
                break
        rounded_limits.append(float(rounded))
    if rounded_limits[0] > rounded_limits[1] or (low < high and len(set(rounded_limits)) == 1):
        raise ValueError(
            f"low and high must enclose two {container.dtype} numbers; got {low} and {high}"
        )
    return rounded_limits[0], rounded_limits[1]


KINDS: dict[str, type[Argument]] = {
    "alpha": Alpha,
    "logits": Logits,
    "probabilities": Probabilities,
    "labels": Labels,
    "reals": Reals,
    "integers": Integers,
}


def parse_arguments(
    inputs: object, alpha_range: tuple[float, float], expected: str = "domains"
) -> list[Argument]:
    """`inputs` has an `Argument`, or the name of its kind, for each argument of a function."""
    listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    named = {name: kind() for name, kind in KINDS.items()} | {"alpha": Alpha(*alpha_range)}
    arguments = [named.get(x) if isinstance(x, str) else x for x in listed]
    domains = [x for x in arguments if isinstance(x, Argument)]
    if not 0 < len(domains) == len(listed):
        raise ValueError(
            f"inputs must be {expected}, such as Reals(0, 1), or the names {', '.join(KINDS)}; "
            f"got {inputs!r}"
        )
    return domains


def parse_class_counts(classes: int | Sequence[int]) -> list[int]:
    counts: list[int] = sorted(map(operator.index, np.atleast_1d(classes).tolist()))
    if not counts or counts[0] < 2 or counts[-1] > MAX_CLASSES:
        raise ValueError(f"classes must be from 2 to {MAX_CLASSES:,}; got {classes}")
    return counts
