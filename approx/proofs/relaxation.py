"""Proving a bound on sums over K classes in two dimensions, whatever K is.

Since Σₖ (xₖ − total/K) = 0, for any multiplier λ(total),

    Σₖ margin(xₖ, total) = Σₖ [margin(xₖ, total) − λ·(xₖ − total/K)].

So the sum is not negative if no bracket is, for any x that one class can have at that total. The
multiplier is fitted in floating point, as a polynomial on each slab: an interval of the total. A
poor one can leave the proof open, and cannot make it false.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from approx.backends.validation import Floats
from approx.graph.nodes import Graph
from approx.interpreters.enclosures import Enclosure, evaluate_enclosures
from approx.interpreters.intervals import Interval
from approx.interpreters.scalars import estimate_scalars
from approx.proofs.bounds import Bound, Tolerance
from approx.proofs.branch_and_bound import Boxes, State
from approx.proofs.class_sums import ClassSumMatcher
from approx.proofs.domains import Domain, Halves, Parameter

ORDER, MULTIPLIER_DEGREE = 8, 5
FIT_NODES = np.cos(np.pi * (np.arange(12) + 0.5) / 12)
INITIAL_SLAB_COUNT, MAX_SLAB_COUNT, MAX_SLAB_DEPTH = 24, 400, 10
GRID_SIDE_COUNT, BISECTION_COUNT = 40, 64
MIN_MARGIN_FRACTION = 0.5
"""A polynomial multiplier must keep this fraction of the margin that the best ones give."""


def find_class_terms(bound: Bound) -> Graph | None:
    """The terms of approximation − exact and of exact, as functions of x and the total."""
    (parameter, *others), builder = bound.domain.parameters, bound.builder
    is_class_range = parameter.is_per_class and parameter.low < parameter.high
    if others or parameter.is_integer or not is_class_range:
        return None
    matcher = ClassSumMatcher(builder, bound.exact.variables)
    approximation, exact = (
        matcher.find_term(x.expression) for x in (bound.approximation, bound.exact)
    )
    if approximation is None or exact is None:
        return None
    return Graph(
        (matcher.x, matcher.total), (builder.apply("subtract", approximation, exact), exact)
    )


@dataclass
class RelaxedProblem:
    """Boxes have the columns x and total, and a box's group is its slab.

    Attributes
    ----------
    multipliers
        For each slab and each side of the bound, coefficients in the slab's own coordinate.
    signs
        For each slab, −1, 0 or 1: |exact| is at least that many times exact.
    """

    bound: Bound
    terms: Graph
    tolerance: Tolerance
    slabs: Floats = field(default_factory=lambda: np.empty((0, 2)))
    multipliers: Floats = field(default_factory=lambda: np.empty((0, 2, MULTIPLIER_DEGREE + 1)))
    signs: Floats = field(default_factory=lambda: np.empty(0))

    @property
    def class_count(self) -> int:
        return self.bound.domain.class_count

    @cached_property
    def class_domain(self) -> Domain:
        return Domain([self.bound.domain.parameters[0]._replace(is_per_class=False)])

    @cached_property
    def domain(self) -> Domain:
        (one_class,), total = self.class_domain.parameters, self._enclose_sum(self.class_count)
        return Domain(
            [
                one_class._replace(name=f"{one_class.name}[k]"),
                Parameter(f"sum({one_class.name})", total.low.item(), total.high.item()),
            ]
        )

    def make_boxes(self) -> Boxes:
        """Choose the slabs and their multipliers, and return a box for each."""
        one_class, others = self.class_domain, self._enclose_sum(self.class_count - 1)
        first, last = self.domain.low[1], self.domain.high[1]
        # The range of one class changes fastest where all the others are at one end of theirs.
        fractions = np.linspace(0, 1, INITIAL_SLAB_COUNT)[:, None]
        lowest = (
            one_class.interpolate(one_class.low, last - others.low, fractions)[1:-1, 0] + others.low
        )
        highest = (
            one_class.interpolate(one_class.low, one_class.high, fractions)[:-1, 0] + others.high
        )
        kink = others.low + one_class.high
        edges = np.unique(np.clip([first, last, *lowest, *highest, *kink], first, last))
        pending = np.c_[edges[:-1], edges[1:]]
        for depth in range(MAX_SLAB_DEPTH + 1):
            multipliers, signs, is_adequate = self._fit_multipliers(pending)
            is_adequate |= (
                depth == MAX_SLAB_DEPTH or len(self.slabs) + len(pending) > MAX_SLAB_COUNT
            )
            self.slabs = np.concatenate([self.slabs, pending[is_adequate]])
            self.multipliers = np.concatenate([self.multipliers, multipliers[is_adequate]])
            self.signs = np.concatenate([self.signs, signs[is_adequate]])
            if is_adequate.all():
                break
            low, high = pending[~is_adequate].T
            middle = (low / 2 + high / 2).clip(low, high)
            pending = np.r_[np.c_[low, middle], np.c_[middle, high]]
        ranges = self._enclose_class(Interval(*self.slabs.T.copy()))
        return Boxes.from_corners(
            np.c_[ranges.low, self.slabs[:, 0]], np.c_[ranges.high, self.slabs[:, 1]]
        )

    def bisect(self, low: Floats, high: Floats) -> Halves:
        # Where a box crosses the edge of the feasible set, the total moves that edge of x.
        largest, least = (self._enclose_class(Interval.from_point(x[:, 1])) for x in (low, high))
        is_crossing = (largest.high < high[:, 0]) | (least.low > low[:, 0])
        sizes = np.hypot(self.domain.scales, high)
        weights = np.c_[
            np.ones(len(low)), np.where(is_crossing, sizes[:, 1] / sizes[:, 0], 1).clip(1)
        ]
        low, high, parents = self.domain.bisect(low, high, weights)
        ranges = self._enclose_class(Interval(low[:, 1].copy(), high[:, 1].copy()))
        low[:, 0] = np.maximum(low[:, 0], ranges.low)
        high[:, 0] = np.minimum(high[:, 0], ranges.high)
        is_feasible = ~(low[:, 0] > high[:, 0])
        return Halves(low[is_feasible], high[is_feasible], parents[is_feasible])

    def assess_boxes(self, boxes: Boxes) -> tuple[NDArray[np.int64], Floats]:
        x, total = self.domain.enclose_variables(boxes.low, boxes.high, ORDER)
        gap, exact = evaluate_enclosures(self.terms, [x, total])
        make, (rtol, atol) = Enclosure.from_point, self.tolerance
        count = make(self.class_count)
        allowed = make(atol) / count + make(rtol * self.signs[boxes.groups]) * exact
        start, end = self.slabs[boxes.groups].T
        position = (total - make(start / 2 + end / 2)) * make(2 / (end - start))
        deviation, margins = x - total / count, []
        for error, coefficients in zip(
            (gap, -gap), self.multipliers[boxes.groups].transpose(1, 2, 0), strict=True
        ):
            multiplier = make(coefficients[-1])
            for coefficient in coefficients[-2::-1]:
                multiplier = multiplier * position + make(coefficient)
            margins.append((error - allowed + multiplier * deviation).compute_tight_range())
        excess = margins[0].maximum(margins[1])
        is_proved = excess.high <= 0
        if len(centers := self.domain.interpolate(boxes.low, boxes.high, 0.5)[~is_proved]):
            self._try_levels(*self._complete_rows(*centers.T), only_violations=True)
        # A bracket that is negative refutes nothing, since the other classes may make up for it.
        states = np.select([is_proved, excess.low > 0], [State.PROVED, State.STALLED], State.OPEN)
        return states, np.full(boxes.size, np.inf)

    def search_two_levels(self) -> None:
        """Certify the worst row whose classes have two distinct values. Extremes usually do."""
        one_class, counts = self.class_domain, self._list_counts()[:, None, None]
        centers, half_width = [0.5, 0.5], 0.5
        for side_count in (33, *[9] * 6):
            fractions = [
                (x + np.linspace(-half_width, half_width, side_count)).clip(0, 1) for x in centers
            ]
            first, second = (
                one_class.interpolate(one_class.low, one_class.high, x[:, None]) for x in fractions
            )
            _, *indices = np.unravel_index(
                self._score_levels(counts, first, second.T).argmax(),
                (len(counts), side_count, side_count),
            )
            centers = [x[index] for x, index in zip(fractions, indices, strict=True)]
            half_width = 2 * half_width / (side_count - 1)
        self._try_levels(counts, first, second.T, only_violations=False)

    def _list_counts(self) -> Floats:
        counts = np.geomspace(1, self.class_count // 2, 8).round()
        return np.unique([counts, self.class_count - counts])

    def _complete_rows(self, x: Floats, total: Floats) -> tuple[Floats, Floats, Floats]:
        """Rows in which some classes are at x, and the others share what is left of the total."""
        counts, one_class = self._list_counts()[:, None], self.class_domain
        others = (total - counts * x) / (self.class_count - counts)
        return counts, x, others.clip(one_class.low, one_class.high)

    def _score_levels(self, counts: Floats, first: Floats, second: Floats) -> Floats:
        """|gap| over what is allowed, for `counts` classes at `first` and the rest at `second`."""
        rest, (rtol, atol) = self.class_count - counts, self.tolerance
        total = counts * first + rest * second
        terms = (estimate_scalars(self.terms, [x, total]) for x in (first, second))
        gap, exact = (counts * a + rest * b for a, b in zip(*terms, strict=True))
        return np.nan_to_num(abs(gap) / (atol + rtol * abs(exact) + 1e-300))

    def _try_levels(
        self, counts: Floats, first: Floats, second: Floats, only_violations: bool
    ) -> None:
        scores = self._score_levels(counts, first, second)
        if not only_violations or (scores.max() > 1 and self.bound.violation is None):
            count, *levels = (
                np.broadcast_to(x, scores.shape).flat[scores.argmax()]
                for x in (counts, first, second)
            )
            self.bound.try_point(
                np.sort(np.repeat(levels, [int(count), self.class_count - int(count)]))
            )

    def _enclose_sum(self, count: int) -> Interval:
        return Interval.from_point(count) * Interval(self.class_domain.low, self.class_domain.high)

    def _enclose_class(self, total: Interval) -> Interval:
        """The values that one class can have, given the total."""
        one_class = Interval(self.class_domain.low, self.class_domain.high)
        return one_class.intersect(total - self._enclose_sum(self.class_count - 1))

    def _fit_multipliers(self, slabs: Floats) -> tuple[Floats, Floats, NDArray[np.bool_]]:
        """Coefficients, signs and whether they are good enough. Axes: side, slab, node, x."""
        one_class, (rtol, atol) = self.class_domain, self.tolerance
        total = (slabs.mean(1)[:, None] + np.diff(slabs) / 2 * FIT_NODES)[..., None]
        mean, ranges = total / self.class_count, self._enclose_class(Interval.from_point(total))
        fractions = np.linspace(0, 1, GRID_SIDE_COUNT + 1)[1:] ** 2
        below = one_class.interpolate(ranges.low, mean, 1 - fractions)
        x = np.concatenate([below, one_class.interpolate(mean, ranges.high, fractions)], -1)
        gap, exact = estimate_scalars(self.terms, [x, total])
        signs = np.sign(np.nan_to_num(estimate_scalars(self.terms, [mean, total])[1]).sum((1, 2)))
        margins = (
            atol / self.class_count + rtol * signs[:, None, None] * exact - np.array([gap, -gap])
        )
        # A large class has large terms, and so needs a larger fraction of the margin.
        weights = 1 + x / mean if one_class.low > 0 else 1
        margins, deviations = np.nan_to_num(margins / weights), (x - mean) / weights
        best = _maximize_least_margin(margins, deviations)
        powers = np.vander(FIT_NODES, MULTIPLIER_DEGREE + 1, increasing=True)
        coefficients = best @ np.linalg.pinv(powers).T
        ideal, fitted = (
            (margins - multiplier[..., None] * deviations).min(-1)
            for multiplier in (best, coefficients @ powers.T)
        )
        is_adequate = (fitted >= MIN_MARGIN_FRACTION * ideal).all((0, 2)) | (ideal <= 0).any(0).all(
            1
        )
        return coefficients.swapaxes(0, 1), signs, is_adequate


def _maximize_least_margin(margins: Floats, deviations: Floats) -> Floats:
    """The λ with the largest min(margins − λ·deviations) along the last axis, which is concave."""
    half_width = np.minimum(deviations.max(-1), -deviations.min(-1))
    step = np.nan_to_num(2 * abs(margins).max(-1) / half_width, posinf=0)
    multiplier, deviations = np.zeros(step.shape), np.broadcast_to(deviations, margins.shape)
    for _ in range(BISECTION_COUNT):
        least = (margins - multiplier[..., None] * deviations).argmin(-1, keepdims=True)
        step = step / 2
        multiplier -= step * np.sign(np.take_along_axis(deviations, least, -1)[..., 0])
    return multiplier
