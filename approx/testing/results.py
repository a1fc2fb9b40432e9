"""What a check found, for a person, for pytest and for JSON."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from approx.testing.culprits import Culprit
from approx.testing.reports import get_first_row, print_report, replace_non_finite, require_pass
from approx.testing.search import Trial

type Diagnosis = Literal["correct", "unstable", "wrong", "undecided"]
type Severity = Literal["major", "minor"]
MAX_LINE_LENGTH = 2000
MEANINGS = {
    "unstable": "right in exact arithmetic, but not in floating point",
    "wrong": "it differs in exact arithmetic too",
}


@dataclass(frozen=True)
class Counterexample:
    """An input on which the formula fails.

    Attributes
    ----------
    inputs
        By the function's own parameter names: one row of each argument, or the whole batch.
    expected, actual, error
        For the worst of its results, which `result` names. `error` is the relative error.
    code
        A regression test: Python that fails now, and passes once the formula is fixed.
    problem
        Set if the formula gave no number at all.
    """

    inputs: dict[str, Any]
    result: str
    expected: float
    actual: float
    error: float
    code: str
    problem: str | None = None

    alpha = property(get_first_row)

    def __str__(self) -> str:
        outcome = self.problem or f"{self.actual!r} (relative error {self.error:.1e})"
        code = "\n".join(map(_truncate_text, self.code.splitlines()))
        return f"expected {self.expected!r}\ngot      {outcome}\n\n{code}"


@dataclass(frozen=True)
class FormulaCheck:
    """The outcome of `check_rounding` or `check_formula`. It is true if the check passed.

    Attributes
    ----------
    quantity
        What the function was compared with.
    diagnosis
        `correct`, `unstable`, `wrong`, or `undecided` if the check cannot tell which.
    worst_errors
        By regime, the largest relative error that neither `atol` nor conditioning excuses.
    counterexample, culprit
        A simple row that fails, and the operation at fault; None if there is none.
    notes
        What was excused, or could not be judged.
    severity
        `major` for NaN, infinity, a wrong sign or a large error at the result's usual scale;
        `minor` for any other failure; None if no input failed.
    passing_atol
        For a minor failure, an `atol` with which the check passes.
    """

    name: str
    quantity: str
    dtype: str
    rtol: float
    diagnosis: Diagnosis
    worst_errors: dict[str, float]
    counterexample: Counterexample | None = None
    culprit: Culprit | None = None
    notes: tuple[str, ...] = ()
    severity: Severity | None = None
    passing_atol: float | None = None
    trials: list[Trial] = field(default_factory=list, compare=False)
    parameter_names: list[str] = field(default_factory=list, compare=False)

    @property
    def passed(self) -> bool:
        """Whether `diagnosis` is `correct`. An undecided check has not passed."""
        return self.diagnosis == "correct"

    @property
    def verdict(self) -> str:
        """The first line of the report: what was compared, and the outcome."""
        outcome = "passed" if self.passed else "FAILED"
        text = (
            f"{self.name} against {self.quantity}, in {self.dtype}: {outcome} at rtol {self.rtol:g}"
        )
        if not self.passed:
            text += f", {self.diagnosis}" + f" ({self.severity})" * bool(self.severity)
        return f"{text}: {MEANINGS[self.diagnosis]}" if self.diagnosis in MEANINGS else text

    require, _repr_pretty_ = require_pass, print_report

    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON, in which a number that is not finite is null."""
        content = {"passed": self.passed, **asdict(replace(self, trials=[]))}
        del content["trials"], content["parameter_names"]
        if self.culprit:
            content["culprit"]["source"] = self.culprit.source
        return replace_non_finite(content)

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        table = [f"{'regime':<12}relative error"] + [
            f"{name:<12}{error:<16.1e}{'ok' if error <= self.rtol else 'FAIL'}"
            for name, error in self.worst_errors.items()
        ]
        parts = [
            "\n".join([self.verdict, *table]),
            self.culprit,
            self.counterexample,
            "\n".join(self.notes),
        ]
        return "\n\n".join(str(part) for part in parts if part)

    def __repr__(self) -> str:
        """One line, since pytest cuts a longer one short."""
        case, culprit = self.counterexample, self.culprit
        where = (
            f" at {Path(culprit.file).name}:{culprit.line} ({culprit.operation})" if culprit else ""
        )
        row = ""
        if case:
            outcome = case.problem or f"{case.actual:.7g}"
            inputs = _truncate_text(str(case.inputs), 200)
            row = f"; {inputs} gives {outcome}, not {case.expected:.7g}"
        return f"<{self.name}: {self.diagnosis}{where}{row}>"


def _truncate_text(text: str, length: int = MAX_LINE_LENGTH) -> str:
    return text if len(text) <= length else f"{text[:length]} ..."
