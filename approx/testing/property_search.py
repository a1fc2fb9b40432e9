"""The search for an input on which a predicate is false, by descent on its margin."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from approx.backends.validation import Floats
from approx.interpreters.deadline import check_deadline
from approx.testing.comparison import Case
from approx.testing.counterexamples import format_assignments, list_inputs
from approx.testing.inputs.examples import ExampleSpace
from approx.testing.inputs.space import Sample, Space, concatenate_samples
from approx.testing.margins import MEASURE_COUNT
from approx.testing.predicates import Outcome, Predicate
from approx.testing.property_results import PropertyCheck, PropertyCounterexample
from approx.testing.results import Diagnosis
from approx.testing.search import Search
from approx.tracing.trace import get_parameter_names

ROWS_PER_SAMPLE, FULL_CLASS_COUNT = 8, 5
"""Each regime starts with this many rows for each of `samples`, and fewer above this K."""
GENERATION_COUNT, OFFSPRING_COUNT, NOISE_OFFSPRING_COUNT = 20, 12, 50
INITIAL_STEP, MUTATED_FRACTION = 0.03, 0.7
EXACT_ELEMENT_COUNT, EXACT_PERIOD = 24, 4
"""Arb is slow, so it gets only so many input elements, in one generation of so many."""
MIN_BATCH_SIZE = 2
"""A statistic of the batch, such as a variance, may be undefined for one row."""
DIAGNOSES: dict[Outcome, Diagnosis] = {
    Outcome.TRUE: "correct",
    Outcome.UNRESOLVED: "undecided",
    Outcome.UNSTABLE: "unstable",
    Outcome.WRONG: "wrong",
}


class Population(NamedTuple):
    """Points of one regime, each with the size of the step that made it."""

    points: Floats
    steps: Floats

    @staticmethod
    def start(points: Floats) -> Population:
        return Population(points, np.full(len(points), INITIAL_STEP))


@dataclass
class PropertySearch:
    """`failure` is the worst sample so far, and `outcome` what is wrong with it."""

    predicate: Predicate
    space: Space | ExampleSpace
    generator: np.random.Generator
    failure: Sample | None = None
    outcome: Outcome = Outcome.TRUE
    row_count: int = 0
    error: Exception | None = None

    def explore_space(self, sample_count: int) -> None:
        space = self.space
        if isinstance(space, ExampleSpace):
            space.require_assumption()
            self.predicate.validate_results(space.examples)
            for sample in [space.examples, *space.perturb_examples(self.generator, sample_count)]:
                self.row_count += 1
                self._record_outcome(sample)
            return
        if space.test_assumption(probe := space.make_probe()).all():
            self.predicate.validate_results(probe)
        for class_count in space.class_counts:
            fraction = min(1, FULL_CLASS_COUNT / class_count)
            self._search_rows(
                space, class_count, int(np.ceil(sample_count * ROWS_PER_SAMPLE * fraction))
            )

    def _search_rows(self, space: Space, class_count: int, row_count: int) -> None:
        """An evolution strategy, with a chain and a step size for each regime and measure."""
        drawn = {
            x: space.draw_points(self.generator, x, row_count, class_count) for x in space.regimes
        }
        populations = {x: Population.start(points) for x, points in drawn.items() if len(points)}
        # The earliest are kept, since they are the most diverse.
        uncertain: dict[str, Floats] = {}
        for generation in range(GENERATION_COUNT + 1):
            if self.outcome is Outcome.WRONG or not populations:
                return
            parts = [space.make_sample(regime, x.points) for regime, x in populations.items()]
            sample = concatenate_samples(parts)
            margins = self._try_rows(sample, class_count, generation % EXACT_PERIOD == 0)
            ends = np.cumsum([len(x.points) for x in populations.values()])[:-1]
            for regime, regime_margins in zip(populations, np.split(margins, ends, 1), strict=True):
                (points, steps), best = populations[regime], regime_margins.argmin(1)
                if (is_uncertain := regime_margins[0] <= 1).any():
                    uncertain.setdefault(regime, points[is_uncertain])
                parents = Population(points[best], steps[best])
                populations[regime] = self._mutate_points(space, regime, parents, OFFSPRING_COUNT)
        # A margin below the rounding error gives no direction, so many rows are tried there.
        for regime, points in uncertain.items():
            if self.outcome < Outcome.UNSTABLE:
                parents = Population.start(self.generator.choice(points, row_count))
                offspring = self._mutate_points(space, regime, parents, NOISE_OFFSPRING_COUNT)
                self._try_floats(space.make_sample(regime, offspring.points))

    def _mutate_points(
        self, space: Space, regime: str, parents: Population, count: int
    ) -> Population:
        """Offspring that satisfy the assumption, and the parents with smaller steps."""
        points, steps = (np.repeat(x, count, 0) for x in parents)
        steps = (steps * 10 ** self.generator.uniform(-1.5, 1, len(steps))).clip(max=0.5)
        moves = self.generator.normal(size=points.shape) * steps[:, None, None]
        points = (points + moves * (self.generator.random(points.shape) < MUTATED_FRACTION)).clip(
            0, 1
        )
        if space.assume:
            is_valid = space.test_assumption(space.make_sample(regime, points))
            points, steps = points[is_valid], steps[is_valid]
        return Population(np.concatenate([points, parents.points]), np.r_[steps, parents.steps / 3])

    def _try_floats(self, sample: Sample) -> bool:
        """Return whether the predicate ran without an exception."""
        check_deadline()
        self.row_count += len(sample[0])
        if self._raises_error(sample):
            return False
        is_false = self.predicate.is_false_in_floats
        if self.outcome < Outcome.UNSTABLE and is_false(sample):
            self._record_outcome(_bisect_rows(sample, is_false, MIN_BATCH_SIZE))
        return True

    def _try_rows(self, sample: Sample, class_count: int, includes_uncertain: bool) -> Floats:
        """Classify some rows that are or may be false, and return the margins of all."""
        count = len(sample[0])
        if not self._try_floats(sample):
            return np.full((MEASURE_COUNT, count), np.inf)
        margins = self.predicate.measure_margins(sample)
        is_certain, is_uncertain = margins[0] < -1, margins[0] <= 1
        if is_certain.any() or (includes_uncertain and is_uncertain.any()):
            priorities = 2 * is_certain + is_uncertain + self.generator.random(count) / 2
            size = max(min(EXACT_ELEMENT_COUNT // class_count, is_uncertain.sum()), MIN_BATCH_SIZE)
            self._record_outcome([x[np.argsort(-priorities)[:size]] for x in sample])
        return margins

    def _raises_error(self, sample: Sample) -> bool:
        try:
            self.predicate.function.evaluate(sample)
        except Exception as error:  # noqa: BLE001 - it is reported
            self.error = self.error or error
            return True
        return False

    def _record_outcome(self, sample: Sample) -> None:
        if (
            not self._raises_error(sample)
            and (outcome := self.predicate.classify_sample(sample)) > self.outcome
        ):
            self.failure, self.outcome = sample, outcome

    def shrink(self) -> None:
        """Find a simpler sample with the same outcome."""
        if self.failure is None or isinstance(self.space, ExampleSpace):
            return

        def reproduces_failure(sample: Sample) -> bool:
            if self._raises_error(sample):
                return False
            is_possible = self.outcome != Outcome.UNSTABLE or self.predicate.is_false_in_floats(
                sample
            )
            return is_possible and self.predicate.classify_sample(sample) >= self.outcome

        def compare(sample: Sample) -> list[Case]:
            return [Case(sample, score=1.0, is_failure=reproduces_failure(sample))]

        self.failure = _bisect_rows(self.failure, reproduces_failure, 1)
        search = Search(self.space, compare, False, self.generator)
        self.failure = search.shrink(Case(self.failure, score=1.0, is_failure=True)).sample
        self.outcome = max(self.outcome, self.predicate.classify_sample(self.failure))

    def report(self, result: PropertyCheck, explains: bool) -> PropertyCheck:
        diagnosis, notes = DIAGNOSES[self.outcome], []
        if not self.row_count:
            notes.append("No input satisfied the assumption.")
        if self.error:
            notes.append(f"On some inputs it raised {self.error!r}; exclude them with `assume`.")
        if self.outcome is Outcome.UNRESOLVED:
            notes.append("Exact arithmetic could not decide it on the input shown.")
        if notes and diagnosis == "correct":
            diagnosis = "undecided"
        result = replace(result, diagnosis=diagnosis, row_count=self.row_count, notes=tuple(notes))
        if (sample := self.failure) is None:
            return result
        comparison = culprit = None
        if explains and self.outcome >= Outcome.UNSTABLE:
            comparison, culprit = self.predicate.explain_failure(sample, self.outcome)
        function = self.predicate.function
        names = get_parameter_names(function.function, self.space.default_names)
        inputs = list_inputs(names, sample, isinstance(self.space, Space))
        lines = format_assignments(function, names, sample)
        code = "\n".join([*lines, f"predicate({', '.join(names)})"])
        counterexample = PropertyCounterexample(inputs, comparison, code)
        return replace(result, counterexample=counterexample, culprit=culprit)


def _bisect_rows(sample: Sample, is_failing: Callable[[Sample], bool], min_count: int) -> Sample:
    """Halve a failing sample for as long as one half fails."""
    while (count := len(sample[0])) > min_count:
        size = max((count + 1) // 2, min_count)
        halves = [x[:size] for x in sample], [x[-size:] for x in sample]
        if (half := next(filter(is_failing, halves), None)) is None:
            break
        sample = half
    return sample
