"""What a repair produced, for a person and for JSON."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from approx.testing.reports import replace_non_finite
from approx.testing.results import FormulaCheck

type RepairStatus = Literal["stable", "repaired", "partial", "failed", "undecided"]
MEANINGS = {
    "stable": "it is stable already, and unchanged",
    "repaired": "repaired and verified",
    "partial": "PARTLY repaired",
    "failed": "NOT repaired, and unchanged",
    "undecided": "UNDECIDED, and unchanged",
}


@dataclass(frozen=True)
class FormulaRepair:
    """The outcome of `repair_formula`. It is true if `passed`.

    Attributes
    ----------
    status
        `stable` or `repaired`, which pass. `partial` if the new function fails on fewer inputs
        than the original. `failed` or `undecided` if the original is returned unchanged.
    source
        A module that defines the function and imports only the array library.
    function
        That source, compiled; or the original function if it is unchanged.
    before
        `check_rounding` of the original.
    after
        The check of `function` against the true value of the original.
    time_ratio
        The run time of `function` over that of the original, on a large batch.
    notes
        What could not be repaired, and why.
    """

    status: RepairStatus
    source: str = field(repr=False)
    function: Callable[..., Any] = field(repr=False)
    before: FormulaCheck
    after: FormulaCheck
    time_ratio: float = 1.0
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the function was already stable, or has a verified repair."""
        return self.status in ("stable", "repaired")

    @property
    def error_before(self) -> float:
        """The worst relative error of the original that conditioning does not excuse."""
        return max(self.before.worst_errors.values(), default=math.nan)

    @property
    def error_after(self) -> float:
        """The largest error in the check `after`, or NaN if that has none."""
        return max(self.after.worst_errors.values(), default=math.nan)

    @property
    def failing_regimes(self) -> list[str]:
        """The parts of the domain in which `function` fails."""
        return [name for name, error in self.after.worst_errors.items() if error > self.after.rtol]

    @property
    def summary(self) -> list[str]:
        """The sentences of the report, without the source."""
        check = self.before
        lines = [f"{check.name}, in {check.dtype} at rtol {check.rtol:g}: {MEANINGS[self.status]}."]
        if self.status in ("repaired", "partial"):
            lines += [
                f"Worst relative error: {self.error_before:.1e} before, "
                f"{self.error_after:.1e} after.",
                f"Run time: {self.time_ratio:.2g} times the original's.",
            ]
        elif check.worst_errors:
            lines.append(f"Worst relative error: {self.error_before:.1e}.")
        return [*lines, *self.notes]

    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON, in which a number that is not finite is null."""
        names = ("passed", "status", "source", "error_before", "error_after", "time_ratio")
        content = {name: getattr(self, name) for name in (*names, "failing_regimes")}
        checks = {"before": self.before.to_dict(), "after": self.after.to_dict()}
        return replace_non_finite({**content, "notes": list(self.notes), **checks})

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        """The source, and then the summary as comments."""
        comments = [f"# {line}" for text in self.summary for line in text.splitlines()]
        return "\n".join([self.source, "", *comments]).lstrip()
