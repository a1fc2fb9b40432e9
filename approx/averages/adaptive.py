"""Adaptive quadrature in one dimension, vectorised over the parameters.

Each round integrates all active panels of all integrals, bisects those whose error is too large,
and adds a panel at each end where the integrand has not decayed. The result is ∫f·w / ∫w, so the
weight w needs no normalising constant.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from approx.averages.coordinates import FLOAT64_EPSILON, LineIntegrand
from approx.averages.integrand import UNDERFLOW, Integrals
from approx.averages.panels import (
    MEAN_AND_TAIL,
    MEAN_WEIGHTS,
    NODE_COUNT,
    find_features,
    sum_tail,
    tabulate_panels,
)
from approx.averages.weights import Weight
from approx.backends.threads import split_range
from approx.backends.validation import Floats
from approx.graph.indexing import Indices
from approx.graph.nodes import TraceError
from approx.interpreters.demand import Mask

PANEL_RTOL, TAIL_RTOL, EXACT_RETRY_RTOL = 4e-12, 1e-16, 1e-10
"""Relative to E|f|: the error of one panel; a negligible tail; the error that prompts a retry."""
MIN_LOG_WEIGHT = -40.0
"""The initial panels cover the weights above exp(MIN_LOG_WEIGHT), relative to the center's."""
MIN_WEIGHT = 1e-300
MAX_ROUNDS, MAX_ACTIVE_PANELS = 256, 4096
BLOCK_INTEGRALS, BLOCK_TABLE_PANELS, BLOCK_WEIGHT_PANELS = 4096, 1 << 15, 2048
TAIL_MULTIPLES = np.array([1, 1.5, 2, 3, 4])
"""The tail is sampled at these multiples of the distance from the center to the last panel."""
SIDES = np.array([-1.0, 1.0])


class Panels(NamedTuple):
    row: Indices
    """The index of the panel's integral."""
    center: Floats
    radius: Floats

    def select(self, index: slice | Indices | Mask) -> Panels:
        return Panels(self.row[index], self.center[index], self.radius[index])

    def concatenate(self, other: Panels) -> Panels:
        return Panels._make(map(np.concatenate, zip(self, other, strict=True)))

    def bisect(self) -> Panels:
        row, center, radius = self.row, self.center, self.radius / 2
        return Panels(row, center - radius, radius).concatenate(
            Panels(row, center + radius, radius)
        )


class Tails(NamedTuple):
    """The two ends of each integral's panels, as arrays (n, 2) that are updated in place."""

    edges: Floats
    widths: Floats
    is_open: Mask
    """Whether the integrand may be significant beyond the edge."""
    initial_width: Floats


class LowerBounds(NamedTuple):
    """Of ∫|f|·w and ∫w, for each integral."""

    magnitude: Floats
    mass: Floats


class PanelSums(NamedTuple):
    """Integrals over each panel."""

    value: Floats
    error: Floats
    magnitude: Floats
    rounding_error: Floats
    mass: Floats
    mass_error: Floats


@np.errstate(all="ignore")
def integrate_line(line: LineIntegrand, weight: Weight) -> Integrals:
    """Integrate in floating point, and again with exact values of f where that is inaccurate."""
    results = np.array(_integrate_blocks(line, weight))
    rows = np.flatnonzero(~(results[1] <= EXACT_RETRY_RTOL * results[2] + UNDERFLOW))
    if len(rows) and line.f.epsilon == FLOAT64_EPSILON:
        with suppress(TraceError):
            retried = np.array(_integrate_blocks(replace(line, is_exact=True), weight.select(rows)))
            results[:, rows] = np.where(retried[1] < np.inf, retried, results[:, rows])
    return Integrals(*results)


def _integrate_blocks(line: LineIntegrand, weight: Weight) -> Floats:
    results = np.empty((3, len(weight.center)))
    is_point = weight.scale <= 64 * line.get_resolution(weight.center)
    if len(rows := np.flatnonzero(is_point)):
        results[:, rows] = _integrate_points(line, weight.select(rows))
    # Similar integrals go in one block, where they share panels.
    order = np.lexsort((weight.center, np.frexp(weight.scale)[1]))
    order = order[~is_point[order]]
    for block in split_range(len(order), BLOCK_INTEGRALS):
        results[:, order[block]] = _integrate_block(line, weight.select(order[block]))
    return np.array(Integrals(*results).mark_failures())


def _integrate_points(line: LineIntegrand, weight: Weight) -> Integrals:
    """For distributions that are narrower than the spacing of floats."""
    step = np.where(weight.scale > 0, 9 * weight.scale + 2 * line.get_resolution(weight.center), 0)
    values, errors = line.evaluate(weight.center + np.outer([0, -1, 1], step))
    magnitude = abs(values).max(0)
    error = np.ptp(values, axis=0) + errors.max(0) + 4 * line.f.epsilon * magnitude
    return Integrals(values[0], error, magnitude)


def _integrate_block(line: LineIntegrand, weight: Weight) -> Integrals:
    count = len(weight.center)
    panels, tails = _build_initial_panels(weight)
    features = find_features(line, tails.edges.min(), tails.edges.max(), weight.center[0])
    totals, has_failed = np.zeros((len(PanelSums._fields), count)), np.zeros(count, bool)
    for round_index in range(MAX_ROUNDS):
        blocks = map(panels.select, split_range(len(panels.row), BLOCK_TABLE_PANELS))
        results = np.hstack([_sum_panels(line, weight, block, features) for block in blocks])
        sums, accepted = PanelSums(*results[:-2]), PanelSums(*totals)
        # Lower bounds, so that a poor first estimate cannot loosen the tolerance.
        pending = (sums.magnitude - sums.error).clip(0), (sums.mass - sums.mass_error).clip(0)
        bounds = LowerBounds(
            accepted.magnitude + np.bincount(panels.row, pending[0], count),
            accepted.mass + np.bincount(panels.row, pending[1], count),
        )
        is_exhausted = np.bincount(panels.row, minlength=count) > MAX_ACTIVE_PANELS
        is_exhausted |= round_index == MAX_ROUNDS - 1
        is_done, is_divergent = _judge_panels(
            line, panels, sums, results[-2:] > 0, bounds, tails.initial_width, is_exhausted
        )
        has_failed[panels.row[is_divergent]] = True
        # Unfinished panels go to an extra bin, which is faster than selecting the others.
        bins = np.where(is_done, panels.row, count)
        totals += [np.bincount(bins, array, count + 1)[:-1] for array in sums]
        tails.is_open[has_failed] = False
        unfinished = panels.select(np.flatnonzero(~is_done & ~has_failed[panels.row]))
        panels = unfinished.bisect().concatenate(_extend_tails(line, weight, tails, bounds))
        if not len(panels.row):
            break
    total = PanelSums(*totals)
    value, magnitude = total.value / total.mass, total.magnitude / total.mass
    error = (total.error + total.rounding_error + abs(value) * total.mass_error) / total.mass
    error += 32 * line.f.epsilon * magnitude + UNDERFLOW
    return Integrals(np.where(has_failed | tails.is_open.any(1), np.nan, value), error, magnitude)


def _judge_panels(
    line: LineIntegrand,
    panels: Panels,
    sums: PanelSums,
    flags: Mask,
    bounds: LowerBounds,
    initial_width: Floats,
    is_exhausted: Mask,
) -> tuple[Mask, Mask]:
    """Return which panels are final, and which show divergence. May raise the errors in `sums`."""
    (row, center, radius), (is_incomplete, is_undefined) = panels, flags
    tolerance, resolution = PANEL_RTOL * bounds.magnitude[row], line.get_resolution(center)
    is_weight_resolved = sums.mass_error <= PANEL_RTOL * bounds.mass[row]
    is_accurate = is_weight_resolved & (sums.error <= tolerance + UNDERFLOW / 16)
    noise = 8 * sums.rounding_error + 64 * line.f.epsilon * sums.magnitude
    is_noise = is_weight_resolved & (sums.error <= noise)

    # Overflow of f and underflow of w are harmless only where the integrand has decayed.
    is_tail = sums.mass < 2 * radius * np.exp(MIN_LOG_WEIGHT)
    tail = sums.magnitude / radius * initial_width[row]
    has_decayed = is_incomplete & is_tail & (tail <= tolerance + UNDERFLOW / 16)
    sums.rounding_error[has_decayed] += 4 * tail[has_decayed]
    is_incomplete = is_incomplete & ~has_decayed

    is_indivisible = (radius <= 2 * resolution) | is_exhausted[row]
    is_done = ((is_accurate | is_noise) & ~is_incomplete) | is_indivisible
    is_divergent = is_incomplete & (is_undefined | (is_indivisible & is_tail))
    # A panel that stays inaccurate at the resolution of floats holds a jump or a singularity.
    is_singular = is_done & (is_incomplete | ~is_accurate)
    is_singular &= is_indivisible | (radius < 4096 * resolution)
    if is_singular.any():
        is_divergent[is_singular] |= _is_pole(line, center[is_singular], radius[is_singular])
        sums.error[is_singular] *= 16
    return is_done, is_divergent


def _build_initial_panels(weight: Weight) -> tuple[Panels, Tails]:
    """Cover the weight with four to eight equal panels, and bisect the wide ones at its center."""
    extents = np.outer(9 * weight.scale, SIDES)
    for extent in extents.T:
        rows = np.arange(len(extent))
        while len(rows):
            is_short = weight.evaluate(extent[rows, None], rows)[:, 0] > np.exp(MIN_LOG_WEIGHT)
            rows = rows[is_short & (abs(extent[rows]) < 1 / UNDERFLOW)]
            extent[rows] *= 1.25
    width = 2 ** np.floor(np.log2((extents[:, 1] - extents[:, 0]) / 3.5))
    first, last = np.floor((weight.center[:, None] + extents) / width[:, None]).T
    row, index = np.nonzero(np.arange(9) <= (last - first)[:, None])
    pending = Panels(row, (first[row] + index + 0.5) * width[row], width[row] / 2)
    panels = pending.select(slice(0))
    while len(pending.row):
        is_near = abs(pending.center - weight.center[pending.row]) < 1.25 * pending.radius
        is_wide = is_near & (pending.radius > 3 * weight.scale[pending.row])
        panels = panels.concatenate(pending.select(~is_wide))
        pending = pending.select(is_wide).bisect()
    widths = np.column_stack([width, width])
    edges = np.column_stack([first, last + 1]) * widths
    return panels, Tails(edges, widths, np.ones(widths.shape, bool), width)


def _sum_panels(line: LineIntegrand, weight: Weight, panels: Panels, features: Floats) -> Floats:
    """Return the fields of `PanelSums`, then whether f·w is unknown at any node, and at all."""
    row, center, radius = panels
    # The center of a dyadic interval determines its width.
    centers, inverse = np.unique(center, return_inverse=True)
    radii = np.empty(len(centers))
    radii[inverse] = radius
    table, offset = tabulate_panels(line, centers, radii, features), center - weight.center[row]
    results = np.empty((len(PanelSums._fields) + 2, len(row)))
    # The blocks fit in the processor's cache.
    for block in split_range(len(row), BLOCK_WEIGHT_PANELS):
        indices = inverse[block]
        weights = weight.evaluate_panels(offset[block], radius[block], row[block])
        masses = weights @ MEAN_AND_TAIL
        if (has_nan := np.isnan(masses[:, 0])).any():
            masses = np.nan_to_num(weights, copy=False) @ MEAN_AND_TAIL
        products, errors = table.values.take(indices, 0), table.rounding_errors.take(indices, 0)
        products *= weights
        terms = products @ MEAN_AND_TAIL
        results[:-2, block] = PanelSums(
            value=terms[:, 0],
            error=sum_tail(terms) + table.feature_residual[indices] * masses[:, 0],
            magnitude=np.abs(products, out=products) @ MEAN_WEIGHTS,
            rounding_error=np.multiply(errors, weights, out=errors) @ MEAN_WEIGHTS,
            mass=masses[:, 0],
            mass_error=sum_tail(masses),
        )
        results[-2:, block] = np.minimum(weights[:, 0], weights[:, -1]) < MIN_WEIGHT, has_nan
    results[:-2] *= 2 * radius
    non_finite_count, (has_underflow, has_nan) = table.non_finite_count[inverse], results[-2:] > 0
    is_wide = radius > 64 * line.get_resolution(center)
    results[-2] = (non_finite_count > 0) | has_underflow | has_nan
    results[-1] = np.where(is_wide, non_finite_count == NODE_COUNT, has_nan)
    return results


def _is_pole(line: LineIntegrand, centers: Floats, radii: Floats) -> Mask:
    """Whether |f| grows about as fast as 1/distance towards each panel, or is not finite nearby."""
    distances = radii[:, None, None] * np.outer([2.0**6, 2.0**20], SIDES)
    values, _ = line.evaluate(centers[:, None, None] + distances)
    near, far = abs(values * distances).max(2).T
    return ~(near <= far / 2) & (far != 0)


def _extend_tails(line: LineIntegrand, weight: Weight, tails: Tails, bounds: LowerBounds) -> Panels:
    """Add a panel at each open edge beyond which f·w or w is significant, and close the others."""
    (edges, edge_widths, is_open, _), (magnitude, mass) = tails, bounds
    row, side = np.nonzero(is_open)
    if not len(row):
        return Panels(row, np.empty(0), np.empty(0))
    offsets = (edges[row, side] - weight.center[row])[:, None] * TAIL_MULTIPLES
    weights = weight.evaluate(offsets, row)
    values, errors = line.evaluate(weight.center[row, None] + offsets)
    tail = np.nan_to_num((abs(values) + errors) * weights * abs(offsets), posinf=0).max(1)
    is_significant = (tail > TAIL_RTOL * magnitude[row]) | (magnitude[row] == 0)
    is_significant |= weights[:, 0] * abs(offsets[:, 0]) > 10 * TAIL_RTOL * mass[row]
    is_open[row, side] = is_significant & (weights[:, 0] > 0)
    row, side = np.nonzero(is_open)
    edge, width = edges[row, side], edge_widths[row, side]
    width *= np.where(edge % (2 * width) == 0, 2, 1)
    edges[row, side], edge_widths[row, side] = edge + SIDES[side] * width, width
    return Panels(row, edge + SIDES[side] * width / 2, width / 2)
