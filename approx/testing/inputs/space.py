"""All the inputs that a check may try: rows drawn from declared domains."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from approx.backends.conversion import copy_to_host
from approx.backends.validation import Floats
from approx.graph.nodes import RealArray
from approx.testing.inputs.arguments import (
    CLASSES,
    Argument,
    Labels,
    Probabilities,
    parse_arguments,
    parse_class_counts,
)
from approx.testing.inputs.regimes import restrict_regimes
from approx.tracing.containers import FORMATS, Container, DType, parse_dtype
from approx.tracing.trace import call_on_copies

type Sample = list[RealArray]
"""One array for each argument, with floats in float64 but rounded to the dtype under test."""

PROBE_ROW_COUNT, COUPLED_FRACTION, MAX_DRAW_ROUNDS = 7, 0.2, 50
MAX_SHRUNK_ELEMENTS = 10


@dataclass(frozen=True)
class Space:
    """A point has, for each row and argument, K + 2 coordinates in [0, 1]."""

    arguments: Sequence[Argument]
    class_counts: Sequence[int]
    container: Container = Container("float64")  # noqa: RUF009 - it is immutable
    assume: Callable[..., object] | None = None

    @classmethod
    def parse(
        cls,
        inputs: object,
        alpha_range: tuple[float, float] | None,
        classes: int | Sequence[int] | None,
        dtype: DType,
    ) -> Self:
        name = parse_dtype(dtype)[0] or "float64"
        low, high = alpha_range or FORMATS[name].alpha_range
        restrict_regimes(low, high, name.replace("bfloat16", "float32"))
        arguments = parse_arguments(inputs, (low, high), "all example arrays, or all domains")
        counts = parse_class_counts(CLASSES if classes is None else classes)
        return cls(arguments, counts if any(x.has_classes for x in arguments) else counts[:1])

    def specialize(self, container: Container, assume: Callable[..., object] | None) -> Self:
        arguments = [argument.specialize(container) for argument in self.arguments]
        return replace(self, arguments=arguments, container=container, assume=assume)

    @property
    def regimes(self) -> list[str]:
        """Those of the first argument. Each of the others takes any of its own, row by row."""
        return self.arguments[0].list_regimes()

    @property
    def default_names(self) -> list[str]:
        kinds = [argument.name for argument in self.arguments]
        return [
            f"{x}{kinds[: n + 1].count(x)}" if kinds.count(x) > 1 else x
            for n, x in enumerate(kinds)
        ]

    @property
    def has_classes(self) -> bool:
        return any(argument.has_classes for argument in self.arguments)

    def find_class_count(self, target: int = 3) -> int:
        """The K that is nearest to `target`."""
        return min(self.class_counts, key=lambda count: abs(count - target))

    def draw_each_regime(self, row_count: int, class_count: int) -> list[Sample]:
        """The same sample on every call, for each regime in which `assume` leaves a row."""
        generator = np.random.default_rng(0)
        return [
            self.make_sample(regime, points)
            for regime in self.regimes
            if len(points := self.draw_points(generator, regime, row_count, class_count))
        ]

    def find_probabilities(self, _sample: Sample) -> list[bool]:
        return [isinstance(argument, Probabilities) for argument in self.arguments]

    def compute_step_sizes(self, sample: Sample) -> list[Floats]:
        pairs = zip(self.arguments, sample, strict=True)
        return [kind.compute_step_sizes(np.asarray(x, np.float64)) for kind, x in pairs]

    def draw_points(
        self, generator: np.random.Generator, regime: str, row_count: int, class_count: int
    ) -> Floats:
        """Points whose rows satisfy `assume`. They are fewer than `row_count` if those are rare."""
        shape = (max(row_count, 64 if self.assume else 0), len(self.arguments), class_count + 2)
        accepted = np.empty((0, *shape[1:]))
        for _ in range(MAX_DRAW_ROUNDS):
            accepted = np.concatenate(
                [accepted, self.filter_points(regime, generator.random(shape))]
            )
            if len(accepted) >= row_count:
                break
        return accepted[:row_count]

    def filter_points(self, regime: str, points: Floats) -> Floats:
        if self.assume is None:
            return points
        return points[self.test_assumption(self.make_sample(regime, points))]

    def test_assumption(self, sample: Sample) -> NDArray[np.bool_]:
        """For each row. A predicate that does not take a batch is called on one row at a time."""
        row_count = len(sample[0])
        if self.assume is None:
            return np.ones(row_count, bool)
        arguments = list(map(self.container.convert, sample))
        try:
            answers = np.asarray(copy_to_host(call_on_copies(self.assume, arguments)), bool)
        except ValueError, RuntimeError, TypeError:
            answers = np.empty(0, bool)
        if answers.shape[:1] == (row_count,):
            return answers.reshape(row_count, -1).all(1)
        rows = ([x[index : index + 1] for x in arguments] for index in range(row_count))
        return np.array(
            [np.all(copy_to_host(call_on_copies(self.assume, row))) for row in rows], bool
        )

    def make_sample(self, regime: str, points: Floats) -> Sample:
        first, *others = self.arguments
        sample = [first.draw_rows(regime, points[:, 0, 1:])]
        for selected, argument in zip(points.swapaxes(0, 1)[1:], others, strict=True):
            choices = [
                argument.draw_rows(name, selected[:, 1:]) for name in argument.list_regimes()
            ]
            selector = selected[:, 0]
            if argument == first and not isinstance(argument, Labels):
                # Many formulas cancel where two arguments are nearly equal.
                distance = 10 ** (-12 * selector[:, None] / COUPLED_FRACTION)
                nearby = points[:, 0, 1:] * (1 - distance) + selected[:, 1:] * distance
                coupled = argument.draw_rows(regime, nearby)
                selector = (selector - COUPLED_FRACTION) / (1 - COUPLED_FRACTION)
                choices.append(coupled)
            regime_count = len(argument.list_regimes())
            indices = np.floor(selector * regime_count).astype(int).clip(-1, regime_count - 1)
            sample.append(np.stack(choices)[indices, np.arange(len(selected))])
        return list(map(self.container.round_values, sample))

    @np.errstate(all="ignore")
    def make_sample_with(self, generator: np.random.Generator, values: Floats) -> Sample:
        """For each value and each argument whose domain has it, a moderate row that holds it."""
        probe, parts = self.make_probe(), []
        class_count = max((x.shape[1] for x in probe if x.ndim == 2), default=0)
        for index, argument in enumerate(self.arguments):
            if isinstance(argument, Labels):
                continue
            rows = generator.integers(len(probe[0]), size=len(values))
            part = [x[rows] for x in probe]
            selected = part[index].astype(np.float64).reshape(len(values), -1)
            if isinstance(argument, Probabilities):
                selected *= (1 - values[:, None]).clip(0) / selected[:, 1:].sum(1, keepdims=True)
            selected[:, 0] = values
            projected = argument.project_rows(selected.reshape(part[index].shape), class_count)
            part[index] = self.container.round_values(projected)
            is_inside = np.isclose(projected.reshape(selected.shape)[:, 0], values, 1e-9, 0)
            parts.append([x[is_inside] for x in part])
        sample = concatenate_samples([*parts, [x[:0] for x in probe]])
        return [x[self.test_assumption(sample)] for x in sample] if len(sample[0]) else sample

    def make_probe(self, seed: int = 0) -> Sample:
        """Moderate rows, on which any sound formula is accurate. Their count differs from K."""
        regime = "moderate" if "moderate" in self.regimes else self.regimes[0]
        class_count = self.find_class_count()
        row_count = PROBE_ROW_COUNT + (class_count == PROBE_ROW_COUNT)
        generator = np.random.default_rng(seed)
        points = 0.4 + 0.3 * generator.random((row_count, len(self.arguments), class_count + 2))
        for fallback_regime in (regime, *self.regimes):
            if len(self.filter_points(regime, points)) == row_count:
                break
            if len(drawn := self.draw_points(generator, fallback_regime, row_count, class_count)):
                regime, points = fallback_regime, np.resize(drawn, points.shape)
        return self.make_sample(regime, points)

    def propose_simpler(self, sample: Sample) -> Iterator[list[Sample]]:
        """Groups of samples of one shape: fewer rows, then fewer classes, then rounder numbers."""
        row_count = len(sample[0])
        class_count = max((x.shape[1] for x in sample if x.ndim == 2), default=self.class_counts[0])
        order = np.argsort(next((x[0] for x in sample if x.ndim == 2), np.arange(class_count)))

        def project_candidates(candidates: Sequence[Sample], count: int) -> list[Sample]:
            stacked = [
                self.container.round_values(kind.project_rows(np.concatenate(parts), count))
                for kind, parts in zip(self.arguments, zip(*candidates, strict=True), strict=True)
            ]
            is_accepted = self.test_assumption(stacked).reshape(len(candidates), -1).all(1)
            projected = zip(*(np.split(x, len(candidates)) for x in stacked), strict=True)
            return [list(x) for x, accepted in zip(projected, is_accepted, strict=True) if accepted]

        for count in (count for count in (2, 3, row_count // 2) if 1 < count < row_count):
            yield [[x[:count] for x in sample], [x[-count:] for x in sample]]
        for count in (count for count in self.class_counts if count < class_count):
            kept = np.arange(count), order[-count:], np.r_[order[-1], order[: count - 1]]
            yield project_candidates(
                [[x[:, selected] if x.ndim == 2 else x for x in sample] for selected in kept], count
            )
        for index, (kind, values) in enumerate(zip(self.arguments, sample, strict=True)):
            if not isinstance(kind, Labels):
                rounder = _propose_rounder(values, kind.simplest_value)
                yield project_candidates(
                    [[*sample[:index], x, *sample[index + 1 :]] for x in rounder], class_count
                )


def concatenate_samples(samples: Iterable[Sample]) -> Sample:
    return list(map(np.concatenate, zip(*samples, strict=True)))


def _propose_rounder(values: RealArray, simplest_value: float) -> Iterator[Floats]:
    with np.errstate(divide="ignore"):
        exponents = np.log10(np.abs(values)).round().clip(-320, 308)
    powers, nearer = (
        round_to_digits(np.sign(values) * 10**x, 1)
        for x in (exponents, exponents - np.sign(exponents))
    )
    one_digit, three_digits = round_to_digits(values, 1), round_to_digits(values, 3)
    yield from (powers, one_digit, round_to_digits(values, 2), round_to_digits(values, 4))
    for position in range(values.size if values.size <= MAX_SHRUNK_ELEMENTS else 0):
        is_replaced = (np.arange(values.size) == position).reshape(values.shape)
        for replacement in (simplest_value, nearer, powers, one_digit, three_digits):
            yield np.where(is_replaced, replacement, values)


def round_to_digits(values: RealArray, digit_count: int) -> Floats:
    rounded = [float(f"{x:.{digit_count - 1}e}") for x in values.ravel().tolist()]
    return np.reshape(rounded, values.shape)
