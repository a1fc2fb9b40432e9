"""Looking for the worst input: by regime, then by hill climbing, and then for a simpler one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from approx.backends.validation import Floats
from approx.graph.nodes import RealArray
from approx.interpreters.deadline import check_deadline
from approx.testing.comparison import Case
from approx.testing.inputs.examples import ExampleSpace
from approx.testing.inputs.space import PROBE_ROW_COUNT, Sample, Space, concatenate_samples

GENERATION_COUNT, OFFSPRING_COUNT, MAX_SHRINK_COUNT = 3, 16, 25
SINGLE_CLASS_WEIGHT = 6
"""A single K gets the rows that the default ones would have shared."""
BATCH_FRACTION, LARGE_BATCH_ELEMENTS = 0.06, 2048
MAX_EXAMPLE_ELEMENTS = 1 << 20
"""Perturbed copies stop at this many elements in all, but there are at least two."""


class Trial(NamedTuple):
    """For a plot: a case's error, and the smallest and largest finite value of each argument."""

    regime: str
    ranges: list[list[float]]
    error: float

    @property
    def size(self) -> float:
        """The largest magnitude among the arguments."""
        return max(abs(limit) for limits in self.ranges for limit in limits)


@dataclass
class Search:
    """`compare` gives a `Case` for each row of a sample if `is_rowwise`, and otherwise one."""

    space: Space | ExampleSpace
    compare: Callable[[Sample], list[Case]]
    is_rowwise: bool
    generator: np.random.Generator
    worst_cases: dict[str, Case] = field(default_factory=dict)
    worst_errors: dict[str, float] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)

    @property
    def worst_case(self) -> Case | None:
        return max(self.worst_cases.values(), key=lambda case: case.rank, default=None)

    def explore_space(self, sample_count: float, generation_count: int = GENERATION_COUNT) -> None:
        if isinstance(self.space, ExampleSpace):
            self._explore_examples(self.space, math.ceil(sample_count))
            return
        for regime in self.space.regimes:
            weight = SINGLE_CLASS_WEIGHT if len(self.space.class_counts) == 1 else 1
            candidates = [
                self.try_random_points(regime, sample_count * weight * min(1, 5 / count), count)
                for count in self.space.class_counts
            ]
            if not self.is_rowwise:
                class_count = self.space.class_counts[0]
                row_count = max(LARGE_BATCH_ELEMENTS // 2 // class_count, 2)
                points = self.space.draw_points(self.generator, regime, row_count, class_count)
                self._try_points(regime, [points] * (len(points) > 1))
            if best := max(filter(None, candidates), key=lambda pair: pair[0].rank, default=None):
                self._climb_from(regime, *best, generation_count)

    def try_random_points(
        self, regime: str, row_count: float, class_count: int
    ) -> tuple[Case, Floats] | None:
        """The worst of them, and its point."""
        assert isinstance(self.space, Space)
        if self.is_rowwise:
            points = self.space.draw_points(
                self.generator, regime, math.ceil(row_count), class_count
            )
            return self._try_points(regime, list(points[:, None]))
        batches = self._draw_batches(
            self.space, regime, math.ceil(row_count * BATCH_FRACTION), class_count
        )
        return self._try_points(regime, list(batches))

    @np.errstate(over="ignore")
    def try_values(self, constants: Sequence[float]) -> None:
        """Rows with elements at these constants, next to them, and half-way between them."""
        assert isinstance(self.space, Space)
        if not constants:
            return
        centres = np.unique([*constants, *np.negative(constants)])
        epsilon = self.space.container.format.epsilon
        values = np.r_[
            np.outer([1, 1 - epsilon, 1 + epsilon], centres).ravel(),
            centres[1:] / 2 + centres[:-1] / 2,
        ]
        regime = self.space.regimes[-1]
        sample = self.space.make_sample_with(self.generator, values)
        row_count = len(sample[0])
        step = row_count if self.is_rowwise else PROBE_ROW_COUNT
        for start in range(0, row_count - (not self.is_rowwise), step or 1):
            self.try_sample(regime, [x[start : start + step] for x in sample])

    def _draw_batches(
        self, space: Space, regime: str, count: int, class_count: int
    ) -> Iterator[Floats]:
        """Rows are independent, or close together so that a mean does not dilute an error."""
        row_count = 2 if class_count > LARGE_BATCH_ELEMENTS // 4 else PROBE_ROW_COUNT
        row_count += row_count == class_count
        for index in range(count):
            points = space.draw_points(self.generator, regime, row_count, class_count)
            if index % 3 and len(points):
                clustered = points[0] + (points - points[0]) * 10 ** self.generator.uniform(-6, -1)
                points = space.filter_points(regime, clustered)
            if len(points) > 1:
                yield points

    def _climb_from(self, regime: str, case: Case, point: Floats, generation_count: int) -> None:
        assert isinstance(self.space, Space)
        count = math.ceil(
            OFFSPRING_COUNT * min(1, 20 / point.shape[-1]) / (1 if self.is_rowwise else 4)
        )
        for _ in range(generation_count):
            if case.is_major and (case.is_wrong or case.score >= 1):
                return
            sizes = 10 ** self.generator.uniform(-3, -0.7, (count, 1, 1, 1))
            steps = self.generator.normal(size=(count, 1, *point.shape[1:])) * sizes
            offspring = (point + steps).clip(0, 1)
            valid = [x for x in offspring if len(self.space.filter_points(regime, x)) == len(x)]
            if (mutant := self._try_points(regime, valid)) and mutant[0].rank > case.rank:
                case, point = mutant

    def _try_points(self, regime: str, points: Sequence[Floats]) -> tuple[Case, Floats] | None:
        assert isinstance(self.space, Space)
        if not points:
            return None
        groups = [np.concatenate(points)] if self.is_rowwise else points
        cases = [
            case
            for x in groups
            for case in self.try_sample(regime, self.space.make_sample(regime, x))
        ]
        return max(zip(cases, points, strict=True), key=lambda pair: pair[0].rank)

    def try_sample(self, regime: str, sample: Sample, skips_exceptions: bool = False) -> list[Case]:
        """With `skips_exceptions`, a sample that the function rejects is outside its domain."""
        check_deadline()
        cases = self.compare(sample)
        if skips_exceptions and cases[0].problem and not cases[0].is_wrong:
            return cases
        ranges = np.stack([_measure_ranges(x, len(cases)) for x in sample], axis=1).tolist()
        self.trials += [Trial(regime, x, case.error) for x, case in zip(ranges, cases, strict=True)]
        worst = max(cases, key=lambda case: case.rank)
        if worst.is_failure and len(cases) > 1 and not worst.problem:
            worst = worst._replace(
                batch=(sample, next(n for n, x in enumerate(cases) if x is worst))
            )
        if regime not in self.worst_cases or worst.rank > self.worst_cases[regime].rank:
            self.worst_cases[regime] = worst
        self.worst_errors[regime] = max(self.worst_errors.get(regime, 0), *(x.error for x in cases))
        return cases

    def _explore_examples(self, space: ExampleSpace, count: int) -> None:
        space.require_assumption()
        self.try_sample("example", space.examples)
        size = sum(x.size for x in space.examples)
        for sample in space.perturb_examples(
            self.generator, min(count, max(MAX_EXAMPLE_ELEMENTS // size, 2))
        ):
            self.try_sample("perturbed", sample, skips_exceptions=True)

    def shrink(self, case: Case) -> Case:
        """Take simpler samples while they fail in the same way, at least a tenth as badly."""
        threshold, original = min(case.score, 1.0) / 10, case

        def reproduces_failure(other: Case) -> bool:
            is_same_kind = other.rank[:3] >= original.rank[:3] and bool(other.problem) == bool(
                original.problem
            )
            is_as_visible = other.is_float_failure >= original.is_float_failure
            return is_same_kind and is_as_visible and other.score > threshold

        if isinstance(self.space, ExampleSpace):
            example = self.worst_cases["example"]
            return example if example.rank[:3] >= case.rank[:3] else case
        seen: set[bytes] = set()
        for _ in range(MAX_SHRINK_COUNT):
            complexity = _measure_complexity(case.sample)
            for group in self.space.propose_simpler(case.sample):
                new = {
                    key: sample
                    for sample in group
                    if (key := b"".join(x.tobytes() for x in sample)) not in seen
                    and _measure_complexity(sample) < complexity
                }
                seen |= new.keys()
                if simpler := next(
                    filter(reproduces_failure, self._compare_all(list(new.values()))), None
                ):
                    case = simpler
                    break
            else:
                break
        if case is not original:
            if not (self.is_rowwise and len(case.sample[0]) == 1):
                return case
            # It was compared in a batch, and must fail alone too.
            if (alone := self.compare(case.sample)[0]).is_failure:
                return alone
        if original.batch and (alone := self.compare(original.sample)[0]).is_failure:
            return alone
        return original

    def _compare_all(self, samples: list[Sample]) -> Iterator[Case]:
        if self.is_rowwise and samples and len(samples[0][0]) == 1:
            samples = [concatenate_samples(samples)]
        for sample in samples:
            check_deadline()
            yield from self.compare(sample)


def _measure_ranges(array: RealArray, case_count: int) -> Floats:
    """Each case's minimum and maximum, which are 0 if it has no finite value."""
    values = np.asarray(array, np.float64).reshape(case_count, -1)
    is_finite = np.isfinite(values)
    low = values.min(1, initial=np.inf, where=is_finite)
    high = values.max(1, initial=-np.inf, where=is_finite)
    return np.nan_to_num(np.c_[low, high], posinf=0, neginf=0)


def _measure_complexity(sample: Sample) -> tuple[int, int, float]:
    values = np.concatenate([x.ravel() for x in sample])
    digit_count = sum(len(f"{x:.5e}".partition("e")[0].rstrip("0")) for x in values.tolist())
    return len(values), digit_count, np.abs(np.log10(np.abs(values[values != 0]))).sum()
