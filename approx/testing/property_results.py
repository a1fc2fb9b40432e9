"""What a check of a property found, for a person, for pytest and for JSON."""

from dataclasses import asdict, dataclass
from typing import Any

from approx.testing.culprits import Culprit
from approx.testing.reports import get_first_row, print_report, replace_non_finite, require_pass
from approx.testing.results import Diagnosis

MEANINGS = {
    "correct": "no violation was found",
    "unstable": "true in exact arithmetic, but false in floating point",
    "wrong": "false in exact arithmetic",
    "undecided": "the check could not tell",
}


@dataclass(frozen=True)
class PropertyCounterexample:
    """An input on which the predicate is false.

    Attributes
    ----------
    inputs
        By the predicate's own parameter names: one row of each argument, or the whole batch.
    comparison
        The two sides of the comparison that fails, as a sentence.
    code
        Python that calls `predicate` on it.
    """

    inputs: dict[str, Any]
    comparison: str | None
    code: str

    alpha = property(get_first_row)

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self.comparison, self.code]))


@dataclass(frozen=True)
class PropertyCheck:
    """The outcome of `check_property`. It is true if the check passed.

    Attributes
    ----------
    diagnosis
        `correct`, `unstable`, `wrong`, or `undecided` if the check cannot tell which.
    counterexample, culprit
        A simple input that fails, and if it is unstable the operation at fault.
    row_count
        The number of rows that were tried, or of examples.
    """

    name: str
    dtype: str
    diagnosis: Diagnosis
    counterexample: PropertyCounterexample | None = None
    culprit: Culprit | None = None
    row_count: int = 0
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether `diagnosis` is `correct`. An undecided check has not passed."""
        return self.diagnosis == "correct"

    require, _repr_pretty_ = require_pass, print_report

    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON, in which a number that is not finite is null."""
        return replace_non_finite({"passed": self.passed, **asdict(self)})

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        verdict = (
            f"{self.name}, in {self.dtype}, on {self.row_count:,} inputs: {self.diagnosis}: "
            f"{MEANINGS[self.diagnosis]}"
        )
        parts = [verdict, self.culprit, self.counterexample, "\n".join(self.notes)]
        return "\n\n".join(str(part) for part in parts if part)
