"""The inputs on which a repair is searched for, and those near its thresholds that test it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from approx.backends.validation import Floats
from approx.graph.nodes import Graph, RealArray
from approx.interpreters.floats import evaluate_floats
from approx.repair.evaluation import lower_terms
from approx.repair.formulas import LiftedFormula
from approx.repair.objective import Batch
from approx.repair.ranges import REAL_LINE, UNIT, ValueRange
from approx.repair.terms import list_outputs
from approx.testing.comparison import pool_gradients
from approx.testing.conditioning import get_perturbation_size
from approx.testing.function_under_test import FunctionUnderTest, append_gradients, make_cotangent
from approx.testing.graph_evaluation import GraphEvaluation
from approx.testing.inputs.arguments import MAX_CLASSES, Alpha, Labels, Logits, Probabilities, Reals
from approx.testing.inputs.examples import ExampleSpace
from approx.testing.inputs.space import Sample, Space, concatenate_samples

ROW_COUNTS = {2: 60, 3: 24, 10: 8, 100: 2}
"""For each regime, by K."""
SCALAR_ROW_COUNT, BATCH_COUNT, BATCH_ROW_COUNT = 300, 8, 4
EDGE_FRACTION = 0.3
RTOL_MARGIN, CONDITIONING_MARGIN = 3, 2
"""The search is stricter than the check by these factors, so that its result holds on new rows."""
SIMPLE_POINTS = (1, 1, 1, 0, 0, -1, 2, 0.5)
PAIR_COUNT, KEPT_BISECTION_STEPS = 6, (3, 5, 7, 10, 52)
MAX_THRESHOLD_ROW_COUNT, MAX_SINGLE_ROW_COUNT = 600, 30


def list_domains(space: Space | ExampleSpace) -> list[tuple[ValueRange, bool]]:
    """For each argument its bounds, and whether it holds only zeros and ones."""
    if isinstance(space, ExampleSpace):
        # Other inputs will differ from the examples, so only their sign is relied on.
        smallest = space.container.format.tiny
        return [
            (
                (smallest * (x.min() > 0), math.inf) if x.min() >= 0 else REAL_LINE,
                set(np.unique(x).tolist()) == {0, 1},
            )
            for x in space.examples
        ]
    domains = []
    for argument in space.arguments:
        match argument:
            case Alpha(low, high) | Reals(low, high):
                domains.append(((low, high), False))
            case Logits(limit) if limit:
                domains.append(((-limit, limit), False))
            case Probabilities(least):
                domains.append(((least / 2, 1), False))
            case Labels(one_hot):
                domains.append((UNIT if one_hot else (0, MAX_CLASSES), one_hot))
            case _:
                domains.append((REAL_LINE, False))
    return domains


def _list_class_counts(space: Space) -> dict[int, int]:
    """The values of K that are drawn, with the number of rows for each regime."""
    if not space.has_classes:
        return {space.class_counts[0]: SCALAR_ROW_COUNT}
    nearest = set(map(space.find_class_count, ROW_COUNTS))
    if len(nearest) == 1:
        return {count: max(2, 200 // count) for count in nearest}
    return {count: ROW_COUNTS.get(count, max(1, 60 // count)) for count in sorted(nearest)}


def _draw_points(
    space: Space, generator: np.random.Generator, regime: str, row_count: int, class_count: int
) -> Floats:
    """Some are near or on a face of the cube, where a check's hill climbing often ends."""
    points = space.draw_points(generator, regime, row_count, class_count)
    edges = points[: math.ceil(EDGE_FRACTION * len(points))].copy()
    powers = generator.choice([1, 4, 12, np.inf], (len(edges), 1, 1))
    is_moved = generator.random((len(edges), 1, edges.shape[2])) < 0.7
    edges = np.where(is_moved, edges**powers, edges)
    edges[::4] = 1 - edges[::4]
    return np.concatenate([points, space.filter_points(regime, edges)]) if len(edges) else points


def draw_samples(
    space: Space | ExampleSpace, generator: np.random.Generator, is_rowwise: bool
) -> list[Sample]:
    if isinstance(space, ExampleSpace):
        return [space.examples, *space.perturb_examples(generator, 8)]
    samples = []
    for class_count, row_count in _list_class_counts(space).items():
        for regime in space.regimes:
            if is_rowwise:
                groups = [_draw_points(space, generator, regime, row_count, class_count)]
            else:
                count = math.ceil(BATCH_COUNT * row_count / SCALAR_ROW_COUNT)
                groups = [_draw_batch(space, generator, regime, class_count) for _ in range(count)]
            samples += [space.make_sample(regime, x) for x in groups if len(x) > (not is_rowwise)]
        if is_rowwise:
            samples += _draw_near_simple_points(space, generator, 2 * row_count, class_count)
    return samples


def _draw_near_simple_points(
    space: Space, generator: np.random.Generator, row_count: int, class_count: int
) -> list[Sample]:
    """A divergence has a double zero at such a point, which no regime samples densely."""
    regime = space.regimes[0]
    points = space.draw_points(generator, regime, row_count, class_count)
    if not len(points):
        return []
    sample = space.make_sample(regime, points)
    centres = generator.choice(SIMPLE_POINTS, len(points))
    distances = 10 ** generator.uniform(-10, 0, len(points))
    for index, (argument, x) in enumerate(zip(space.arguments, sample, strict=True)):
        if isinstance(argument, Alpha | Reals):
            row_centres = np.where(
                generator.random(len(x)) < 0.7, centres, generator.permutation(centres)
            )
            is_inside = (argument.low <= row_centres) & (row_centres <= argument.high)
            near = (row_centres + distances * generator.uniform(-1, 1, x.T.shape)).T
            rows = np.where(is_inside & (generator.random(len(x)) < 0.9), near.T, x.T).T
            sample[index] = space.container.round_values(argument.project_rows(rows, class_count))
    is_valid = space.test_assumption(sample)
    return [[x[is_valid] for x in sample]] if is_valid.any() else []


def _draw_batch(
    space: Space, generator: np.random.Generator, regime: str, class_count: int
) -> Floats:
    points = space.draw_points(generator, regime, BATCH_ROW_COUNT, class_count)
    spread = min(10 ** generator.uniform(-6, 2), 1)
    return space.filter_points(regime, points[:1] + (points - points[:1]) * spread)


def merge_samples(samples: Sequence[Sample]) -> list[Sample]:
    """One sample for each shape of row."""
    groups: dict[tuple[tuple[int, ...], ...], list[Sample]] = {}
    for sample in samples:
        groups.setdefault(tuple(x.shape[1:] for x in sample), []).append(sample)
    return list(map(concatenate_samples, groups.values()))


@dataclass(frozen=True)
class BatchBuilder:
    """Computes the true values and the allowed errors of a formula's body."""

    formula: LiftedFormula
    space: Space | ExampleSpace
    has_gradient: bool
    rtol: float
    atol: float

    def build_batches(self, samples: Sequence[Sample]) -> list[Batch]:
        merged = merge_samples(samples) if self.formula.is_rowwise else samples
        return list(map(self._build_batch, merged))

    @np.errstate(all="ignore")
    def _build_batch(self, sample: Sample) -> Batch:
        inputs = dict(zip(self.formula.probe, sample, strict=True))
        limits = self.space.container.format
        graph, cotangents = lower_terms(list_outputs(self.formula.body), inputs), None
        if self.has_gradient:
            cotangents = [make_cotangent(x.shape, n) for n, x in enumerate(graph.outputs)]
            graph = append_gradients(graph)
        case_count = len(sample[0]) if self.formula.is_rowwise else 1
        precision = min(self.rtol / 100, limits.epsilon / 8)
        evaluation = GraphEvaluation(graph, sample, case_count, precision, limits.tiny * precision)
        expected, is_unresolved = evaluation.compute_values()
        approached = expected.copy()
        if (is_limit := np.isnan(expected) & ~is_unresolved).any():
            approached[is_limit] = evaluation.compute_limits(is_limit)[is_limit]
            limit_mask = is_limit & np.isfinite(approached)
            expected[is_limit] = evaluation.compute_unique_limits(limit_mask)[is_limit]
        magnitude = np.nan_to_num(abs(approached), posinf=0)
        if self.has_gradient:
            magnitude = pool_gradients(magnitude, self.space, sample, self.formula.is_rowwise)
        allowed = (self.atol + self.rtol * magnitude) / RTOL_MARGIN
        allowed += self._allow_conditioning(evaluation, expected, allowed) / CONDITIONING_MARGIN
        return Batch(inputs, expected, allowed, approached, cotangents)

    def _allow_conditioning(
        self, evaluation: GraphEvaluation, expected: Floats, allowed: Floats
    ) -> Floats:
        """The check's allowance or, for many results in a case, a lower bound on it."""
        size, mask = get_perturbation_size(self.space.container.format), np.isfinite(expected)
        if expected.shape[1] == 1:
            return size * evaluation.compute_sensitivities(mask, allowed[:, 0] / size / 10)[:, None]
        generator, total = np.random.default_rng(0), np.zeros(expected.shape)
        for index, x in enumerate(evaluation.inputs):
            responses = []
            for _ in range(1 if x.size == len(expected) else 3):
                signs: list[RealArray | int] = [0] * len(evaluation.inputs)
                signs[index] = generator.choice([-1.0, 1.0], x.shape)
                responses.append(
                    evaluation.measure_response(expected, mask, signs, (size, 0), allowed / 10)
                )
            total += np.max(responses, 0)
        return total


def draw_threshold_samples(
    function: FunctionUnderTest, space: Space, generator: np.random.Generator
) -> Iterator[Sample]:
    """Rows on both sides of each comparison in the function, at distances that shrink to an ulp."""
    forward = replace(function, gradient=False)
    for class_count in list(_list_class_counts(space))[:3]:
        near_samples = []
        for regime in space.regimes:
            points = _draw_points(space, generator, regime, 100, class_count)
            if len(points) > 1 and len(
                near := _bisect_comparisons(forward, space, regime, points, generator)
            ):
                near_samples.append(space.make_sample(regime, near))
        for sample in merge_samples(near_samples):
            count = MAX_THRESHOLD_ROW_COUNT * 2 // class_count
            rows = generator.permutation(len(sample[0]))[:count]
            yield [x[rows] for x in sample]


def _bisect_comparisons(
    function: FunctionUnderTest,
    space: Space,
    regime: str,
    points: Floats,
    generator: np.random.Generator,
) -> Floats:
    def make_graph(coordinates: Floats) -> Graph:
        graph = function.trace(space.make_sample(regime, coordinates)).graph
        comparisons = (x for x in graph.nodes if x.op in ("less", "less_equal") and x.is_varying)
        return graph.with_outputs(x for x in comparisons if x.shape[:1] == (len(coordinates),))

    def count_true(graph: Graph, coordinates: Floats) -> Floats:
        """For each comparison and row, the number of elements for which it holds."""
        outcomes = evaluate_floats(graph, space.make_sample(regime, coordinates))
        return np.array([x.reshape(len(coordinates), -1).sum(1) for x in outcomes])

    triples = []
    for index, counts in enumerate(count_true(make_graph(points), points)):
        low, high = np.flatnonzero(counts == counts.min()), np.flatnonzero(counts > counts.min())
        if len(high):
            triples += [(index, *map(generator.choice, (low, high))) for _ in range(PAIR_COUNT)]
    if not triples:
        return points[:0]
    indices, first, second = np.array(triples).T
    left, right, kept = points[first], points[second], []
    graph, selected = make_graph(left), (indices, np.arange(len(indices)))
    left_counts = count_true(graph, left)[selected]
    for step in range(KEPT_BISECTION_STEPS[-1] + 1):
        middle = (left + right) / 2
        is_left = (count_true(graph, middle)[selected] == left_counts)[:, None, None]
        left, right = np.where(is_left, middle, left), np.where(is_left, right, middle)
        kept += [left, right] * (step in KEPT_BISECTION_STEPS)
    return space.filter_points(regime, np.concatenate(kept))
