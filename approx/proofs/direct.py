"""Proving a bound on boxes that have a dimension for each variable."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from approx.backends.validation import Floats
from approx.graph.nodes import Graph
from approx.interpreters.demand import Mask
from approx.interpreters.enclosures import Enclosure, evaluate_enclosures
from approx.interpreters.intervals import Interval
from approx.proofs.bounds import Bound
from approx.proofs.branch_and_bound import Boxes, State
from approx.proofs.domains import Domain, Halves

ORDERS = (8, 8, 6, 4, 3, 3, 2, 2, 2, 2, *[1] * 30)
"""Of the Taylor models, for each dimension from 1. Beyond these, intervals alone are used."""
CORNER_BOX_COUNT, MAX_UNDEFINED_TRIES, FRACTION_SAMPLE_COUNT = 8, 3, 64
NOISE_FACTOR = 1024
"""A box is as narrow as is useful once its enclosure is within this factor of one point's."""


class Assessment(NamedTuple):
    """`margin` encloses atol + rtol·|exact| − |gap|, and `error` the error in its measure."""

    margin: Interval
    error: Interval
    ascent: Mask
    """For each box and variable, whether the error grows with the variable."""


@dataclass
class DirectProblem:
    bound: Bound

    @property
    def domain(self) -> Domain:
        return self.bound.domain

    @cached_property
    def sorted_columns(self) -> NDArray[np.int64]:
        """If no order of the classes is special, variables that may be assumed to be ascending."""
        bound, columns = self.bound, self.domain.split_arguments(np.arange(self.domain.dimension))
        rows = np.array([x[0] for x in columns if x.ndim == 2])
        if not len(rows) or bound.approximation.has_branches or bound.exact.has_branches:
            return np.arange(0)
        roots = [bound.approximation.expression, bound.exact.expression]
        variables = bound.exact.variables
        # A swap and a rotation generate all permutations.
        for permuted in (np.roll(rows, 1, 1), np.c_[rows[:, 1::-1], rows[:, 2:]]):
            pairs = zip(rows.flat, permuted.flat, strict=True)
            images = bound.builder.rebuild(roots, {variables[i]: variables[j] for i, j in pairs})
            if images != bound.builder.rebuild(roots, {}):
                return np.arange(0)
        return rows[0]

    def bisect(self, low: Floats, high: Floats) -> Halves:
        halves, columns = self.domain.bisect(low, high), self.sorted_columns
        least = np.maximum.accumulate(halves.low[:, columns], 1)
        has_sorted_point = (least <= halves.high[:, columns]).all(1)
        return Halves._make(column[has_sorted_point] for column in halves)

    def measure_volumes(self, boxes: Boxes) -> Floats:
        """Of each box's sorted points. Where it has others too, their fraction is sampled."""
        columns, fractions = self.sorted_columns, np.ones(boxes.size)
        is_cut = (boxes.high[:, columns[:-1]] > boxes.low[:, columns[1:]]).any(1)
        low, high = boxes.low[is_cut], boxes.high[is_cut]
        samples = np.random.default_rng(0).random((FRACTION_SAMPLE_COUNT, self.domain.dimension))
        fractions[is_cut] = np.mean(
            [
                (np.diff(self.domain.interpolate(low, high, x)[:, columns]) >= 0).all(1)
                for x in samples
            ],
            0,
        )
        return fractions * self.domain.measure_widths(boxes.low, boxes.high).prod(1)

    def assess_boxes(self, boxes: Boxes) -> tuple[NDArray[np.int64], Floats]:
        dimension, path_count = self.domain.dimension, self.bound.path_count
        order = ORDERS[dimension - 1] if dimension <= len(ORDERS) else 0
        margin, error, ascent = self._enclose_margins(boxes.low, boxes.high, order)
        is_proved, is_refuted = margin.low >= 0, margin.high < 0
        states = np.select([is_proved, is_refuted], [State.PROVED, State.REFUTED], State.OPEN)

        unproved = np.flatnonzero(~is_proved)
        sizes = np.log(self.domain.measure_widths(boxes.low, boxes.high)).sum(1)
        worst = np.argsort(-error.low - error.high)[:CORNER_BOX_COUNT]
        chosen = np.r_[worst, unproved[np.argsort(sizes[unproved])[:CORNER_BOX_COUNT]]]
        centers = self.domain.interpolate(boxes.low, boxes.high, 0.5)
        corners = np.where(ascent, boxes.high, boxes.low)
        points = [
            centers[unproved],
            *(x[chosen] for x in (centers, corners, boxes.low, boxes.high)),
        ]
        at_centers = self._try_points(np.concatenate(points))[: len(unproved)]
        if self.bound.path_count > path_count:
            return self.assess_boxes(boxes)

        noise = NOISE_FACTOR * (at_centers.high - at_centers.low)
        is_narrow = (margin.high - margin.low)[unproved] <= noise
        is_tied = (at_centers.low <= 0) & (at_centers.high >= 0)
        states[unproved[is_tied & is_narrow]] = State.STALLED
        limits = np.where(is_proved, self.bound.tolerance.max_error, np.inf)
        return states, np.fmin(error.high, limits)

    def _try_points(self, points: Floats) -> Interval:
        """Pass the likeliest violations to Arb, and return the margin at each."""
        bound = self.bound
        margin, error, _ = self._enclose_margins(points, points, 0)
        bound.attained_error = float(np.fmax.reduce(error.low, initial=bound.attained_error))
        may_violate = margin.high < 0 if (margin.high < 0).any() else margin.low < 0
        if may_violate.any():
            index = np.where(may_violate, np.nan_to_num(error.low), -1).argmax()
            if bound.violation is None or error.low[index] > bound.violation.rank:
                bound.try_point(points[index])
        # These may lie on a Python branch that has not been traced.
        if len(undefined := np.unique(points[~margin.is_defined], axis=0)):
            for index in np.unique(
                np.linspace(0, len(undefined) - 1, MAX_UNDEFINED_TRIES, dtype=int)
            ):
                bound.try_point(undefined[index])
        return margin

    def _enclose_margins(self, low: Floats, high: Floats, order: int) -> Assessment:
        bound, (rtol, atol) = self.bound, self.bound.tolerance
        roots = bound.approximation.expression, bound.exact.expression
        graph = Graph(bound.exact.variables, (bound.builder.apply("subtract", *roots), roots[1]))
        variables = self.domain.enclose_variables(low, high, order)
        gap, exact = evaluate_enclosures(graph, variables)
        allowed = Enclosure.from_point(atol)
        if rtol:
            allowed += Enclosure.from_point(rtol) * abs(exact)
        above, below = ((x - allowed).compute_tight_range() for x in (gap, -gap))
        error, varying = gap.compute_tight_range(), gap
        if rtol:
            # gap/exact = r + (gap − r·exact)/exact, whose numerator is small if r is the center's.
            ratio = Enclosure.from_point(gap.model.center / exact.model.center)
            varying, divisor = gap - ratio * exact, exact.compute_tight_range()
            relative = ratio.interval + varying.compute_tight_range() / divisor
            error = relative.intersect(error / divisor).replace_where(error.magnitude == 0, error)
        ascent = np.ones(low.shape, bool)
        if varying.model.degree:
            gradients = varying.model.coefficients[1 : len(variables) + 1] * np.sign(
                gap.model.center
            )
            directions = [x.model.coefficients[axis + 1] for axis, x in enumerate(variables)]
            ascent = (gradients * directions > 0).T
        margin = -above.maximum(below)
        return Assessment(margin.broadcast(len(low)), abs(error).broadcast(len(low)), ascent)
