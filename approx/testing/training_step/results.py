"""The result of `check_training_step`, as objects, as text and as JSON."""

import json
import math
import textwrap
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

lazy from torch import Tensor

from approx.testing.reports import require_pass
lazy from approx.testing.formula_repair import repair_formula
lazy from approx.testing.repair_results import FormulaRepair

DISPLAYED_PARAMETER_COUNT = 5


@dataclass(frozen=True)
class ParameterError:
    """The error of one parameter's gradient.

    Attributes
    ----------
    relative_error, absolute_error
        The norm of the difference from the reference, with and without division by its norm.
    gradient_norm
        The norm of the reference gradient.
    """

    relative_error: float
    absolute_error: float
    gradient_norm: float


@dataclass(frozen=True, eq=False)
class StepFormula:
    """The operations of one or more connected culprits, as a function of their input tensors.

    Attributes
    ----------
    source, function
        Its source, and that source compiled.
    inputs
        Copies of the tensors that it received in the step.
    gradient, rtol
        Whether the step differentiates it, and the default `rtol` of its least precise dtype.
    """

    source: str
    function: Callable[..., Any] = field(repr=False)
    inputs: tuple[Tensor, ...] = field(repr=False)
    gradient: bool
    rtol: float

    @property
    def call(self) -> str:
        """The call that `repair` makes, where `formula` is this object."""
        options = f"gradient={self.gradient}, rtol={self.rtol:g}"
        return f"repair_formula(formula.function, inputs=formula.inputs, {options})"

    def repair(self) -> FormulaRepair:
        """Call `repair_formula` on the tensors that the formula received."""
        return repair_formula(
            self.function, inputs=self.inputs, gradient=self.gradient, rtol=self.rtol
        )


@dataclass(frozen=True)
class StepCulprit:
    """A source line that needs a wider dtype.

    Attributes
    ----------
    file, line, source
        Its location and its text.
    modules
        The qualified names of the modules that run it. The model itself has the name "".
    layer
        The class of the `torch.nn` layer that the line calls, if the fault is inside that layer.
    exceptions
        Its floating-point exceptions, such as "overflow in the forward pass".
    formula
        If it is a small formula, that formula and the tensors that it received.
    """

    file: str
    line: int
    source: str
    modules: tuple[str, ...]
    layer: str | None
    exceptions: tuple[str, ...]
    formula: StepFormula | None = field(default=None, compare=False)

    @property
    def module(self) -> str | None:
        """The first of `modules`, or None for a line outside the model."""
        return self.modules[0] if self.modules else None

    def __str__(self) -> str:
        location = f"{self.file}:{self.line}"
        if self.modules:
            location += f", in {self.module or 'the model'}"
        if len(self.modules) > 1:
            location += f" and {len(self.modules) - 1} more"
        if self.layer:
            location += f" ({self.layer})"
        return "\n    ".join(filter(None, [location, self.source, "; ".join(self.exceptions)]))


@dataclass(frozen=True)
class TrainingStepCheck:
    """The outcome of `check_training_step`. It is true if the check passed.

    Attributes
    ----------
    diagnosis
        `correct`, `unstable`, or `undecided` if the reference cannot be trusted.
    dtype, rtol
        The least precise dtype in the step, and the allowed relative error.
    loss_error, gradient_error
        Relative errors against float64; infinite if the step gave NaN, and NaN if undecided.
    sensitivity
        How much rounding the parameters alone changes the float64 gradient, if that was measured.
    parameters
        The gradient's error by parameter name.
    culprits
        The lines whose promotion to `sufficient_dtype` makes the step pass.
    sufficient_dtype, remaining_error
        "float32" or "float64", and the larger of the two errors after that promotion.
    notes
        What was excused, why the result is undecided, or why the culprits are incomplete.
    run_count
        How many times the step ran.
    """

    diagnosis: Literal["correct", "unstable", "undecided"]
    dtype: str
    rtol: float
    loss_error: float = math.nan
    gradient_error: float = math.nan
    sensitivity: float | None = None
    parameters: dict[str, ParameterError] = field(default_factory=dict, repr=False)
    culprits: tuple[StepCulprit, ...] = ()
    sufficient_dtype: str | None = None
    remaining_error: float | None = None
    notes: tuple[str, ...] = ()
    run_count: int = 0

    @property
    def passed(self) -> bool:
        """Whether `diagnosis` is `correct`. An undecided check has not passed."""
        return self.diagnosis == "correct"

    @property
    def formulas(self) -> list[StepFormula]:
        """The distinct formulas of the culprits."""
        return list(dict.fromkeys(x.formula for x in self.culprits if x.formula))

    def __bool__(self) -> bool:
        return self.passed

    require = require_pass

    def to_dict(self) -> dict[str, Any]:
        """Return the fields for JSON, with strings for the non-finite numbers that it lacks."""
        fields = {"passed": self.passed, **asdict(replace(self, culprits=()))}
        fields["culprits"] = [
            vars(x) | {"formula": x.formula and x.formula.source} for x in self.culprits
        ]
        return json.loads(json.dumps(fields), parse_constant=str)

    def __str__(self) -> str:
        outcome = {"correct": "passed", "unstable": "FAILED", "undecided": "UNDECIDED"}
        lines = [f"Training step in {self.dtype}: {outcome[self.diagnosis]} at rtol {self.rtol:g}"]
        if self.parameters:
            lines += [
                f"Relative error: loss {self.loss_error:.2g}, gradient {self.gradient_error:.2g}",
                "",
                "relative error  absolute error  parameter",
            ]
            rows = sorted(self.parameters.items(), key=lambda item: -item[1].absolute_error)
            lines += [
                f"{row.relative_error:14.2g}  {row.absolute_error:14.2g}  {name}"
                for name, row in rows[:DISPLAYED_PARAMETER_COUNT]
            ]
        if self.culprits:
            lines += [
                "",
                f"With these lines in {self.sufficient_dtype}, "
                f"the error is {self.remaining_error:.2g}:",
                *(f"  {culprit}" for culprit in self.culprits),
            ]
        for index, formula in enumerate(self.formulas):
            lines += [
                "",
                "These lines compute the function below. To repair it on the same tensors:",
                f"    formula = result.formulas[{index}]",
                f"    {formula.call}",
                "",
                textwrap.indent(formula.source.partition("\n\n\n")[2].rstrip(), "    "),
            ]
        return "\n".join([*lines, *self.notes])
