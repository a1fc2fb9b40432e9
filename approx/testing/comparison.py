"""Comparing a function's results on a sample with the reference, element by element."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from approx.backends.validation import Floats
from approx.graph.equivalence import is_same_computation
from approx.graph.nodes import SourceLocation, TraceError
from approx.interpreters.demand import Mask
from approx.testing.conditioning import Conditioning
from approx.testing.function_under_test import FunctionUnderTest, convert_to_floats
from approx.testing.graph_evaluation import GraphEvaluation, stack_columns
from approx.testing.inputs.examples import ExampleSpace
from approx.testing.inputs.space import Sample, Space
from approx.testing.oracles import Oracle, Precision, Reference, SetupError
from approx.tracing.recorder import UnresolvedError
from approx.tracing.structures import are_equal

MAJOR_RTOL_FACTOR, MAX_MAJOR_ERROR = 100, 0.01
"""A major error is this many times `rtol`, or this fraction, of the usual scale."""
REFERENCE_RTOL_FRACTION, EXACT_ROW_STRIDE = 1e-2, 4
MAX_ARB_FIRST_SIZE = 50
"""A case with more input elements gets a cheaper reference, which is enough for the verdict."""


class Case(NamedTuple):
    """One row, or one batch, and the element of its results that is worst.

    Attributes
    ----------
    score
        For a failure, the error relative to the usual scale; otherwise its ratio to the tolerance.
    error
        The largest relative error that neither `atol` nor conditioning excuses.
    is_wrong
        Whether the true values differ.
    column
        The element's index among all those of the results.
    tolerance
        The absolute error that a regression test allows that element.
    is_limit
        Whether `expected` is a limit, since the formula itself is indeterminate there.
    is_float_failure
        False if only the true values differ; `actual` is then the function's true value.
    problem
        Set if the function gave no number at all.
    batch
        For a row that was compared among others, their sample and its index there.
    """

    sample: Sample
    score: float = 0.0
    error: float = 0.0
    is_failure: bool = False
    is_major: bool = False
    is_wrong: bool = False
    column: int = 0
    expected: float = math.nan
    actual: float = math.nan
    tolerance: float = 0.0
    is_limit: bool = False
    is_float_failure: bool = True
    problem: str | None = None
    batch: tuple[Sample, int] | None = None

    @property
    def rank(self) -> tuple[bool, bool, bool, float]:
        return self.is_wrong, self.is_failure, self.is_major, self.score


@dataclass
class Statistics:
    """What all comparisons of one check have seen. Counts are of result elements."""

    compared_count: int = 0
    invalid_count: int = 0
    unresolved_count: int = 0
    excused_count: int = 0
    max_failing_gap: float = 0.0
    max_reference_error: float = 0.0
    has_major_failure: bool = False
    has_value_in_range: bool = False
    divergences: dict[SourceLocation, None] = field(default_factory=dict)
    unresolved_error: TraceError | None = None
    trace_error: TraceError | None = None
    """Why the function under test has no true value, in a comparison with another."""


@dataclass
class Comparison:
    """`usual_scales` has, for each output, a magnitude below which its values count as tiny."""

    function: FunctionUnderTest
    oracle: Oracle
    space: Space | ExampleSpace
    rtol: float
    atol: float
    is_rowwise: bool = False
    usual_scales: list[float] = field(default_factory=list)
    statistics: Statistics = field(default_factory=Statistics)

    @property
    def precision(self) -> Precision:
        limits = self.function.container.format
        # In float64, a float64 evaluation would repeat the errors that the search looks for.
        rtol = min(REFERENCE_RTOL_FRACTION * self.rtol, limits.epsilon / 8)
        return Precision(rtol, limits.tiny * max(rtol, 2.0**-52))

    def split_cases(self, sample: Sample) -> list[Sample]:
        if not self.is_rowwise:
            return [sample]
        return [[x[index : index + 1] for x in sample] for index in range(len(sample[0]))]

    def compare(self, sample: Sample) -> list[Case]:
        """One result for each case in the sample."""
        cases = self.split_cases(sample)
        try:
            outputs = self.function.evaluate(sample)
        except Exception as error:  # noqa: BLE001 - whatever the function raises is a finding
            return self._find_raising_case(sample, cases, f"{type(error).__name__}: {error}")
        try:
            reference = self._compute_reference(sample, len(cases))
        except SetupError:
            raise
        except Exception as error:
            if isinstance(error, TraceError) and not isinstance(error, UnresolvedError):
                raise
            if len(cases) > 1:
                return self._compare_halves(sample)
            if isinstance(error, UnresolvedError):
                self.statistics.unresolved_count += 1
                self.statistics.unresolved_error = error
            else:
                self.statistics.invalid_count += sum(x.size for x in outputs)
            return [Case(sample)]
        shapes = [x.shape for x in outputs]
        # On a drawn batch of one row, `squeeze()` drops the batch axis too.
        is_single_row = isinstance(self.space, Space) and len(sample[0]) == 1
        is_squeezed = is_single_row and _squeeze_shapes(shapes) == _squeeze_shapes(reference.shapes)
        if shapes != reference.shapes and not is_squeezed:
            actual_shapes, expected = (", ".join(map(str, x)) for x in (shapes, reference.shapes))
            problem = (
                f"shape {actual_shapes} for input of shape {sample[0].shape}; expected {expected}"
            )
            return [_make_problem_case(sample, problem)._replace(is_wrong=True)] * len(cases)
        if self.oracle.function is self.function and reference.trace and reference.trace.is_random:
            if not self.function.gradient:
                # Only the traced run has the random draws of the graph.
                outputs = convert_to_floats(reference.trace.results)
            elif not are_equal(outputs, self.function.evaluate(sample)):
                raise SetupError(
                    "fn draws random numbers; expected a seed for them with gradient=True"
                )
        return self._judge_results(sample, cases, stack_columns(outputs, len(cases)), reference)

    def _compute_reference(self, sample: Sample, case_count: int) -> Reference:
        precision = self.precision
        if sample[0].size > case_count * MAX_ARB_FIRST_SIZE:
            precision = precision._replace(
                rtol=max(precision.rtol, min(REFERENCE_RTOL_FRACTION * self.rtol, 1e-9))
            )
        return self.oracle.compute(sample, case_count, precision)

    def _compare_halves(self, sample: Sample) -> list[Case]:
        middle = len(sample[0]) // 2
        halves = [x[:middle] for x in sample], [x[middle:] for x in sample]
        return [case for half in halves for case in self.compare(half)]

    def _find_raising_case(self, sample: Sample, cases: list[Sample], problem: str) -> list[Case]:
        """The first case that raises alone, or else the whole sample."""
        for case in cases if len(cases) > 1 else ():
            try:
                self.function.evaluate(case)
            except Exception as error:  # noqa: BLE001
                sample, problem = case, f"{type(error).__name__}: {error}"
                break
        return [_make_problem_case(sample, problem)] * len(cases)

    @np.errstate(all="ignore")
    def _judge_results(
        self, sample: Sample, cases: list[Sample], actual: Floats, reference: Reference
    ) -> list[Case]:
        is_limit = np.isnan(reference.values) & ~np.asarray(reference.is_unresolved)
        if self.oracle.function is not self.function:
            reference = reference.fill_unique_limits(is_limit & ~np.isnan(actual))
        expected, evaluation = reference.compute_expected_values(actual), reference.evaluation
        magnitude = np.nan_to_num(abs(expected), posinf=0)
        tolerance = self.atol + self.rtol * (magnitude + reference.scale) + reference.error_bound
        pooled = np.zeros(magnitude.shape)
        if self.function.gradient:
            pooled = pool_gradients(magnitude, self.space, sample, self.is_rowwise)
        allowed = np.fmax(tolerance, self.rtol * pooled + self.atol)
        usual = np.maximum(magnitude, self._spread_usual_scales(reference, len(cases)))
        gap = self._measure_gap(actual, expected)
        is_over = gap > allowed
        is_failing = is_over
        if evaluation and is_over.any():
            conditioning = Conditioning(evaluation, expected, self.function.container.format)
            allowed = allowed + self._allow_rounding(
                conditioning, actual, gap - allowed, gap / usual
            )
            is_failing = gap > allowed
        is_wrong = np.zeros(gap.shape, bool)
        if mismatches := self._find_mismatches(sample, reference, tolerance, is_over):
            true_values, is_wrong = mismatches
            actual = np.where(is_wrong & ~is_over, true_values, actual)
            gap = self._measure_gap(actual, expected)
            allowed, is_failing = np.where(is_wrong, tolerance, allowed), is_failing | is_wrong
        large = max(min(MAJOR_RTOL_FACTOR * self.rtol, MAX_MAJOR_ERROR), self.rtol) * usual
        has_wrong_sign = (actual * expected < 0) & (gap > self.rtol * usual)
        is_major = is_failing & ((gap > large) | has_wrong_sign)
        relative = np.nan_to_num(gap / magnitude, nan=0, posinf=np.inf)
        errors = np.where(is_failing | (relative <= self.rtol), relative, 0).max(1)
        scores = np.nan_to_num(gap / np.where(is_failing, usual, allowed), nan=0, posinf=np.inf)
        self._update_statistics(
            reference, expected, is_over & ~is_failing, gap[is_failing], magnitude
        )
        self.statistics.has_major_failure |= bool(is_major.any())
        levels = 4 * is_wrong + is_failing + is_major
        worst = (
            np.arange(len(cases)),
            np.where(levels == levels.max(1, keepdims=True), scores, -1).argmax(1),
        )
        # The regression test accepts a fix that removes most of the error, and any large one.
        test_tolerance = np.maximum(allowed, np.minimum(gap / 10, MAX_MAJOR_ERROR * usual))
        columns = (
            scores[worst], errors, is_failing[worst], is_major[worst], is_wrong[worst], worst[1],
            expected[worst], actual[worst], test_tolerance[worst], is_limit[worst], is_over[worst],
        )  # fmt: skip
        return list(map(Case, cases, *(column.tolist() for column in columns), strict=False))

    def _measure_gap(self, actual: Floats, expected: Floats) -> Floats:
        limits = self.function.container.format
        gap = np.nan_to_num(abs(actual - expected), nan=np.inf, posinf=np.inf)
        is_overflow = np.isinf(actual) & (
            expected * np.sign(actual) > limits.largest / (1 + self.rtol)
        )
        # Below the normal numbers a format promises no digits, and many libraries give 0.
        is_underflow = np.maximum(abs(actual), abs(expected)) < limits.underflow_threshold
        gap[(actual == expected) | np.isnan(expected) | is_overflow | is_underflow] = 0
        return gap

    def _spread_usual_scales(self, reference: Reference, case_count: int) -> Floats:
        sizes = [math.prod(shape) // case_count for shape in reference.shapes]
        is_known = len(self.usual_scales) == len(sizes)
        return np.repeat(self.usual_scales if is_known else [1.0] * len(sizes), sizes)

    def calibrate_scales(self, samples: list[Sample]) -> None:
        """Set each output's usual scale to its 90th percentile on `samples`, and at most 1."""
        by_sample = []
        for sample in samples:
            try:
                reference = self.oracle.compute(sample, 1, Precision(1e-2, self.precision.atol))
            except SetupError:
                raise
            except Exception:  # noqa: BLE001 - the search reports it
                continue
            ends = np.cumsum([math.prod(shape) for shape in reference.shapes])[:-1]
            by_sample.append(np.split(abs(reference.values[0]), ends))
        for parts in zip(*by_sample, strict=False):
            values = np.concatenate(parts)
            values = values[(values > self.function.container.format.tiny) & (values < np.inf)]
            self.usual_scales.append(min(np.quantile(values, 0.9), 1.0) if len(values) else 1.0)

    def _allow_rounding(
        self, conditioning: Conditioning, actual: Floats, excess: Floats, priorities: Floats
    ) -> Floats:
        smooth = conditioning.compute_smooth_allowances(excess, priorities)
        unexplained = np.where(excess > smooth, excess, 0)
        jumps = conditioning.compute_jump_allowances(actual, unexplained, self.function.gradient)
        allowances = np.maximum(smooth, jumps)
        remaining = (excess > allowances) & (excess < np.inf)
        if self.oracle.function is not self.function and remaining.any():
            allowances += conditioning.evaluation.measure_constant_rounding(remaining, excess / 100)
        return allowances

    def _find_mismatches(
        self, sample: Sample, reference: Reference, tolerance: Floats, is_over: Mask
    ) -> tuple[Floats, Mask] | None:
        """The function's own true values, and where they differ from the reference."""
        mask = ~np.isnan(reference.values)
        if self.oracle.function is self.function:
            # Only a backward pass can differ from the function's own true value.
            if not (self.function.gradient and reference.trace):
                return None
            mask &= is_over | reference.trace.has_custom_backward
        else:
            # Where the floats agree, the true values seldom differ, so a subset of those is enough.
            mask &= is_over | (np.arange(len(mask))[:, None] % EXACT_ROW_STRIDE == 0)
        if self.statistics.trace_error or not mask.any():
            return None
        try:
            trace = self.function.trace(sample)
            self.statistics.divergences |= dict.fromkeys(trace.divergences)
            if reference.trace and is_same_computation(trace.graph, reference.trace.graph):
                return None
            evaluation = Precision(
                max(REFERENCE_RTOL_FRACTION * self.rtol, 1e-17), self.precision.atol
            ).bind_trace(trace, len(mask))
            values, is_unresolved = evaluation.compute_values(
                mask, np.fmax(tolerance / 100, evaluation.atol)
            )
        except UnresolvedError as error:
            self.statistics.unresolved_count += 1
            self.statistics.unresolved_error = error
            return None
        except TraceError as error:
            self.statistics.trace_error = error
            return None
        if trace.is_random:
            self.statistics.trace_error = TraceError("it draws random numbers")
            return None
        self.statistics.unresolved_count += int((is_unresolved & mask).sum())
        mask &= ~is_unresolved
        if (is_indeterminate := mask & np.isnan(values)).any():
            values[is_indeterminate] = evaluation.compute_limits(is_indeterminate)[is_indeterminate]
            mask &= ~(is_indeterminate & np.isinf(reference.values))
        is_opposite = mask & np.isinf(values) & (values == -reference.values)
        mask &= ~(evaluation.compare_nearby_signs(is_opposite, reference.values) > 0)
        mask &= ~reference.may_have_signs(is_opposite, values)
        excess = np.where(mask, self._measure_gap(values, reference.values) - tolerance, 0)
        if (excess > 0).any():
            excess = self._discount_representation(
                sample, evaluation, reference, values, excess, tolerance
            )
        return values, excess > 0

    def _discount_representation(
        self, sample: Sample, evaluation: GraphEvaluation, reference: Reference, values: Floats,
        excess: Floats, tolerance: Floats,
    ) -> Floats:  # fmt: skip
        """Remove what rounded probabilities, rounded constants and the choice at a kink explain."""
        evaluations = [evaluation, *filter(None, [reference.evaluation])]
        is_probability = self.space.find_probabilities(sample)
        if any(is_probability) and reference.evaluation:
            normalized, other = (
                x.normalize_probabilities(is_probability).compute_values(excess > 0).values
                for x in evaluations
            )
            gap = self._measure_gap(normalized, other)
            excess = np.minimum(excess, gap - np.fmax(tolerance, self.rtol * abs(other)))
        for side in evaluations:
            if (mask := (excess > 0) & (excess < np.inf)).any():
                excess = excess - side.measure_constant_rounding(mask, excess / 100)
        if self.function.gradient and reference.evaluation:
            limits = self.function.container.format
            conditioning = Conditioning(reference.evaluation, reference.values, limits)
            excess = excess - conditioning.compute_jump_allowances(values, excess, True)
        return excess

    def _update_statistics(
        self,
        reference: Reference,
        expected: Floats,
        is_excused: Mask,
        failing_gaps: Floats,
        magnitude: Floats,
    ) -> None:
        statistics = self.statistics
        unresolved_count = int(np.sum(reference.is_unresolved))
        undefined_count = int(np.isnan(expected).sum())
        statistics.compared_count += expected.size - undefined_count
        limits = self.function.container.format
        is_in_range = (magnitude >= limits.underflow_threshold) & (magnitude <= limits.largest)
        is_in_range |= expected == 0
        statistics.has_value_in_range |= bool(is_in_range.any())
        statistics.invalid_count += undefined_count - unresolved_count
        statistics.unresolved_count += unresolved_count
        statistics.excused_count += int(is_excused.sum())
        statistics.max_failing_gap = max(statistics.max_failing_gap, failing_gaps.max(initial=0))
        statistics.divergences |= dict.fromkeys(reference.divergences)
        reference_errors = (reference.error_bound - self.atol) / (magnitude + reference.scale)
        largest = np.nan_to_num(reference_errors, nan=0, posinf=np.inf).max()
        statistics.max_reference_error = max(statistics.max_reference_error, largest)


def pool_gradients(
    magnitude: Floats, space: Space | ExampleSpace, sample: Sample, is_rowwise: bool
) -> Floats:
    """A derivative times its step size counts against the largest such product in its row.

    The last columns of `magnitude` are the gradients for the float arguments.
    """
    pooled, end = magnitude.copy(), magnitude.shape[1]
    for x, steps in reversed(list(zip(sample, space.compute_step_sizes(sample), strict=True))):
        if x.dtype.kind == "f":
            columns = slice(end - steps.size // len(magnitude), end)
            if steps.ndim > is_rowwise:
                products = magnitude[:, columns].reshape(steps.shape) * steps
                scales = products.max(-1, keepdims=True) / steps
                pooled[:, columns] = scales.reshape(len(magnitude), -1)
            end = columns.start
    return pooled


def _make_problem_case(sample: Sample, problem: str) -> Case:
    return Case(sample, math.inf, math.inf, is_failure=True, is_major=True, problem=problem)


def _squeeze_shapes(shapes: list[tuple[int, ...]]) -> list[list[int]]:
    return [[length for length in shape if length != 1] for shape in shapes]
