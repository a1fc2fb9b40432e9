"""Taylor models: a polynomial in a box's coordinates, and a bound on what it leaves out.

A model of f states that f(t) is a real number within `radius` of the polynomial, for coordinates
t in [−1, 1]. It states nothing if its radius is not finite. The last axis of every array is the
box. Coefficients are floats, and each operation adds a bound on its rounding errors to the radius.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property, reduce
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from approx.backends.validation import Floats
from approx.graph.indexing import Indices
from approx.interpreters.demand import Mask
from approx.interpreters.intervals import Interval

UNIT_ROUNDOFF = 2.0**-53
MAX_BERNSTEIN_SIZE = 1 << 17
"""The most elements of the matrix that converts a polynomial to Bernstein form."""


def round_up(bound: Floats) -> Floats:
    """Cover up to 2¹⁶ roundings and underflows in a sum of products of two non-negative floats."""
    return bound * (1 + 2.0**-36) + 2.0**-960


@cache
def list_monomials(dimension: int, degree: int) -> list[tuple[int, ...]]:
    """Each as its sorted variables, in order of degree, so that a lower degree is a prefix."""
    return [
        monomial
        for length in range(degree + 1)
        for monomial in itertools.combinations_with_replacement(range(dimension), length)
    ]


@cache
def _build_degree_matrix(dimension: int, degree: int) -> Floats:
    degrees = list(map(len, list_monomials(dimension, degree)))
    return np.equal.outer(range(degree + 1), degrees).astype(np.float64)


class _ProductTable(NamedTuple):
    left: Indices
    right: Indices
    summation: csr_array
    max_term_count: int


@cache
def _build_product_table(dimension: int, left: int, right: int, degree: int) -> _ProductTable:
    indices = {x: index for index, x in enumerate(list_monomials(dimension, degree))}
    rows, left_indices, right_indices = np.array(
        [
            (indices[tuple(sorted(a + b))], i, j)
            for i, a in enumerate(list_monomials(dimension, min(left, degree)))
            for j, b in enumerate(list_monomials(dimension, min(right, degree - len(a))))
        ]
    ).T
    summation = csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
    return _ProductTable(left_indices, right_indices, summation, int(np.bincount(rows).max()))


@cache
def _build_bernstein_matrix(dimension: int, degree: int) -> Floats:
    """Column j has the Bernstein coefficients of monomial j on the cube, which are within ±1."""

    def expand_power(power: int, index: int) -> float:
        terms = (
            (-1) ** (power - j) * math.comb(index, j) * math.comb(degree - index, power - j)
            for j in range(power + 1)
        )
        return float(Fraction(sum(terms), math.comb(degree, power)))

    powers = np.array([[expand_power(k, i) for i in range(degree + 1)] for k in range(degree + 1)])
    exponents = map(Counter, list_monomials(dimension, degree))
    return np.array(
        [reduce(np.kron, [powers[x[axis]] for axis in range(dimension)]) for x in exponents]
    ).T


@dataclass(frozen=True)
class TaylorModel:
    """`coefficients` has a row for each monomial of `list_monomials(dimension, degree)`.

    Attributes
    ----------
    order
        The degree at which products are truncated. It is 0 for a constant, as `dimension` is.
    """

    coefficients: Floats
    radius: Floats
    dimension: int = 0
    degree: int = 0
    order: int = 0

    @staticmethod
    def from_interval(interval: Interval) -> TaylorModel:
        center, radius = interval.to_ball()
        return TaylorModel(center[None], radius)

    @staticmethod
    def from_point(value: Floats) -> TaylorModel:
        return TaylorModel(value[None], value * 0)

    @staticmethod
    def from_axis(axis: int, scale: Floats, dimension: int, order: int) -> TaylorModel:
        """The coordinate of index `axis`, times `scale`."""
        coefficients = np.zeros((dimension + 1, len(scale)))
        coefficients[axis + 1] = scale
        return TaylorModel(coefficients, scale * 0, dimension, 1, order)

    @property
    def center(self) -> Floats:
        return self.coefficients[0]

    @cached_property
    def degree_norms(self) -> Floats:
        """For each degree, the sum of the coefficients' magnitudes, before `round_up`."""
        return _build_degree_matrix(self.dimension, self.degree) @ abs(self.coefficients)

    @cached_property
    def variation(self) -> Floats:
        return self.degree_norms[1:].sum(0)

    @cached_property
    def norm(self) -> Floats:
        return self.degree_norms[0] + self.variation

    @property
    def deviation(self) -> Floats:
        """A bound on the distance of the value from `center`."""
        return round_up(self.variation + self.radius)

    def compute_range(self) -> Interval:
        return Interval.from_ball(self.center, self.deviation)

    def compute_tight_range(self) -> Interval:
        """A polynomial lies between its least and its largest Bernstein coefficient."""
        count = len(self.coefficients)
        if not self.degree or count * (self.degree + 1) ** self.dimension > MAX_BERNSTEIN_SIZE:
            return self.compute_range()
        values = _build_bernstein_matrix(self.dimension, self.degree)[:, 1:] @ self.coefficients[1:]
        rounding = (count + 2 * self.dimension) * UNIT_ROUNDOFF * self.variation
        ball = Interval.from_ball(self.center, round_up(self.radius + rounding))
        low, high = values.min(0), values.max(0)
        return ball + Interval(low, high).restrict(np.isfinite(low) & np.isfinite(high))

    def widen(self, error: Floats) -> TaylorModel:
        return self._replace(self.coefficients, round_up(self.radius + error))

    def remove_center(self) -> TaylorModel:
        coefficients = self.coefficients.copy()
        coefficients[0] = 0
        return self._replace(coefficients, self.radius)

    def replace_where(self, mask: Mask, other: TaylorModel) -> TaylorModel:
        if not mask.any():
            return self
        larger = self if self.degree >= other.degree else other
        current, replacement = (
            x._pad_coefficients(len(larger.coefficients)) for x in (self, other)
        )
        radius = np.where(mask, other.radius, self.radius)
        return larger._replace(np.where(mask, replacement, current), radius)

    def multiply(self, other: TaylorModel, max_degree: int) -> TaylorModel:
        """The product, with its terms above `max_degree` moved into the radius."""
        dimension, order = max(self.dimension, other.dimension), max(self.order, other.order)
        degree = min(self.degree + other.degree, max_degree)
        if self.degree and other.degree:
            table = _build_product_table(dimension, self.degree, other.degree, degree)
            products = self.coefficients[table.left] * other.coefficients[table.right]
            coefficients, term_count = table.summation @ products, table.max_term_count
        else:
            count = len(list_monomials(dimension, degree))
            coefficients, term_count = self.coefficients[:count] * other.coefficients[:count], 1
        error = self.radius * (other.norm + other.radius) + other.radius * self.norm
        if degree < self.degree + other.degree:
            is_dropped = np.add.outer(range(self.degree + 1), range(other.degree + 1)) > degree
            error = error + (self.degree_norms * (is_dropped @ other.degree_norms)).sum(0)
        # The constant is one product, and any other coefficient a sum of at most `term_count`.
        varying = self.variation * other.norm + abs(self.center) * other.variation
        error = error + UNIT_ROUNDOFF * (abs(coefficients[0]) + term_count * varying)
        return TaylorModel(coefficients, round_up(error), dimension, degree, order)

    def evaluate_polynomial(self, coefficients: Sequence[Floats]) -> TaylorModel:
        """Σ coefficients[k]·selfᵏ, for a model whose center is 0.

        In Horner's rule, a partial sum that k more factors will multiply needs k degrees less.
        """
        result = TaylorModel.from_point(coefficients[-1])
        for power in reversed(range(len(coefficients) - 1)):
            result = result.multiply(self, max(self.order - power, 1))
            # The product's constant is exactly 0, and no norm of it is cached yet.
            result.coefficients[0] += coefficients[power]
        return result

    def __neg__(self) -> TaylorModel:
        return self._replace(-self.coefficients, self.radius)

    def __add__(self, other: TaylorModel) -> TaylorModel:
        larger = self if self.degree >= other.degree else other
        common, count = sorted(len(x.coefficients) for x in (self, other))
        coefficients = self._pad_coefficients(count) + other._pad_coefficients(count)
        rounding = UNIT_ROUNDOFF * abs(coefficients[:common]).sum(0)
        return larger._replace(coefficients, round_up(self.radius + other.radius + rounding))

    def __sub__(self, other: TaylorModel) -> TaylorModel:
        return self + -other

    def __mul__(self, other: TaylorModel) -> TaylorModel:
        return self.multiply(other, max(self.order, other.order))

    def _replace(self, coefficients: Floats, radius: Floats) -> TaylorModel:
        return TaylorModel(coefficients, radius, self.dimension, self.degree, self.order)

    def _pad_coefficients(self, count: int) -> Floats:
        current_count, box_count = self.coefficients.shape
        if current_count == count:
            return self.coefficients
        return np.concatenate([self.coefficients, np.zeros((count - current_count, box_count))])
