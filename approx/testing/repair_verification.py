"""Verifying a repair from its compiled source alone, with no result of the search."""

import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from approx.interpreters.deadline import DeadlineExceeded
from approx.repair.lengths import resize_axes
from approx.testing.check import Check, CheckOptions
from approx.testing.function_under_test import FunctionUnderTest, get_function_name
from approx.testing.inputs.examples import ExampleSpace
from approx.testing.inputs.space import Sample
from approx.testing.oracles import make_traced_oracle
from approx.testing.repair_samples import (
    MAX_SINGLE_ROW_COUNT,
    draw_samples,
    draw_threshold_samples,
    merge_samples,
)
from approx.testing.results import Diagnosis, FormulaCheck
from approx.testing.rounding_check import QUANTITY
from approx.testing.timeouts import enforce_timeout
from approx.tracing.containers import Container
from approx.tracing.structures import list_leaves_with_paths
from approx.tracing.trace import call_on_copies

SCALAR_ROUND_COUNT, CLASS_ROUND_COUNT = 8, 3
MIN_TIMEOUT, MAX_COUNTEREXAMPLE_COUNT = 1e-3, 40


@dataclass(frozen=True)
class Verification:
    """The repair against its own true value, and against that of the original."""

    rounding: FormulaCheck
    equivalence: FormulaCheck
    counterexamples: list[Sample]

    @property
    def passed(self) -> bool:
        return self.rounding.passed and self.equivalence.passed


def get_remaining_time(deadline: float) -> float:
    return max(deadline - time.monotonic(), MIN_TIMEOUT)


def run_check(
    function: Callable[..., object],
    options: CheckOptions,
    deadline: float,
    reference: FunctionUnderTest | None = None,
) -> tuple[FormulaCheck, Check]:
    """Against the true value of `reference`, or else as `check_rounding`."""
    quantity = "the original" if reference else QUANTITY
    timed_options = replace(options, timeout=get_remaining_time(deadline))
    check = Check(timed_options, get_function_name(function), quantity)
    return check.run(
        function, lambda traced, _: make_traced_oracle(quantity, reference or traced)
    ), check


def list_counterexamples(check: Check) -> list[Sample]:
    cases = check.search.worst_cases.values() if check.search else ()
    return [case.sample for case in cases if case.is_failure]


def verify_repair(
    original: FunctionUnderTest,
    repaired: Callable[..., object],
    options: CheckOptions,
    failing_samples: Sequence[Sample],
    deadline: float,
) -> Verification:
    """Check on the inputs of `options.seed`, around every threshold, and on `failing_samples`."""
    container = original.container
    rounding, rounding_check = run_check(repaired, options, deadline)
    other_options = replace(options, seed=options.seed + 1)
    equivalence, check = run_check(repaired, other_options, deadline, original)
    counterexamples = list_counterexamples(rounding_check) + list_counterexamples(check)
    if not (check.search and check.comparison and equivalence.diagnosis in ("correct", "unstable")):
        return Verification(rounding, equivalence, counterexamples)
    comparison, is_complete, failures = check.comparison, False, []
    with suppress(DeadlineExceeded), enforce_timeout(get_remaining_time(deadline)):
        generator = np.random.default_rng([options.seed, 1])
        for regime, sample in _list_hard_samples(check, original, failing_samples, generator):
            failures += [x for x in check.search.try_sample(regime, sample) if x.is_failure]
        is_complete = True
    probe = comparison.space.make_probe()
    results = (_describe_results(x, container, probe) for x in (original.function, repaired))
    diagnosis: Diagnosis = equivalence.diagnosis
    if any(case.is_wrong or case.problem for case in failures) or len(set(results)) > 1:
        diagnosis = "wrong"
    elif failures:
        diagnosis = "unstable"
    elif diagnosis == "correct" and (
        comparison.statistics.unresolved_count
        or comparison.statistics.trace_error
        or not is_complete
    ):
        diagnosis = "undecided"
    failures.sort(key=lambda case: case.rank, reverse=True)
    counterexamples += [case.sample for case in failures[:MAX_COUNTEREXAMPLE_COUNT]]
    search = check.search
    equivalence = replace(
        equivalence, diagnosis=diagnosis, worst_errors=search.worst_errors, trials=search.trials
    )
    return Verification(rounding, equivalence, counterexamples)


def _describe_results(
    function: Callable[..., object], container: Container, sample: Sample
) -> Hashable:
    result = call_on_copies(function, list(map(container.convert, sample)))
    return tuple((path, x.shape, x.dtype) for path, x in list_leaves_with_paths(result))


def _list_hard_samples(
    check: Check,
    original: FunctionUnderTest,
    failing_samples: Sequence[Sample],
    generator: np.random.Generator,
) -> Iterator[tuple[str, Sample]]:
    assert check.comparison
    space, repaired = check.comparison.space, check.comparison.function
    is_rowwise = check.comparison.is_rowwise
    for sample in merge_samples(failing_samples) if is_rowwise else failing_samples:
        yield "earlier failures", sample
    if isinstance(space, ExampleSpace):
        yield from (("resized", x) for x in _resize_examples(space, original, repaired))
        return
    # A rewrite can fail on one row in a thousand, which a check's own rows would often miss.

    round_count = CLASS_ROUND_COUNT if space.has_classes else SCALAR_ROUND_COUNT
    rounds = range(round_count if is_rowwise else 1)
    drawn = [x for _ in rounds for x in draw_samples(space, generator, True)]
    for regime, samples in (
        ("dense", merge_samples(drawn)[:2]),
        ("thresholds", draw_threshold_samples(repaired, space, generator)),
    ):
        for sample in samples:
            # Each row is a batch of its own, since a mean over many would hide its error.
            rows = generator.permutation(len(sample[0]))[:MAX_SINGLE_ROW_COUNT]
            parts = [sample] if is_rowwise else ([x[[row, row]] for x in sample] for row in rows)
            yield from ((regime, part) for part in parts)


def _resize_examples(
    space: ExampleSpace, original: FunctionUnderTest, repaired: FunctionUnderTest
) -> Iterator[Sample]:
    """The examples at other lengths, which show a length that the source has as a constant."""
    for length in {length for x in space.examples for length in x.shape}:
        resized = resize_axes(space.examples, length, length + 1)
        sample = list(map(space.container.round_values, resized))
        try:
            original.evaluate(sample)
            repaired.evaluate(sample)
        except Exception:  # noqa: BLE001 - an exception is not a wrong result
            continue
        yield sample
