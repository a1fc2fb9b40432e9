"""`check_training_step`: the verdict, and the search for culprits."""

import linecache
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from approx.testing.training_step.bisection import find_minimal_subset
from approx.testing.training_step.comparison import StepErrors
from approx.testing.training_step.execution import DtypePolicy, StepRunner
from approx.testing.training_step.formulas import FormulaRecorder
from approx.testing.training_step.locations import SourceLine
from approx.testing.training_step.promotion import (
    DtypeRecorder,
    Float64Promotion,
    LinePromotion,
    TorchCall,
)
from approx.testing.training_step.reference import (
    UndecidedError,
    compute_reference,
    perturb_parameters,
)
from approx.testing.training_step.results import StepCulprit, TrainingStepCheck
from approx.tracing.torch_calls import get_dtype_name

DEFAULT_RTOL = {torch.bfloat16: 0.1, torch.float16: 0.05, torch.float32: 1e-3, torch.float64: 1e-8}
# A layer rounds about four tensors for each weight: its input, the weight, its output and the
# normalised output. Independent errors add to twice that of one, and draws of them vary.
SENSITIVITY_FACTOR = 3
# Sensitivity explains a larger error, but a fault could hide in it.
MAX_EXCUSED_ERROR = 0.5
MAX_RUN_COUNT = 30
# After the bisection: the culprits in float64, in float32, and as written with monitors.
FINAL_RUN_COUNT = 3
INVALID_RUN_ERRORS = (RuntimeError, TypeError, ValueError, AssertionError)


def check_training_step(
    closure: Callable[[], Tensor], model: torch.nn.Module, *, rtol: float | None = None
) -> TrainingStepCheck:
    """Compare the loss and gradient of a training step with float64, and find the lines at fault.

    The step runs 3 to 6 times if it passes, and at most 30 times if it fails, with the same random
    draws. The model, its gradients and the random state are restored after each run.

    Parameters
    ----------
    closure
        Runs the forward pass on one fixed batch, inside autocast or not, and returns the loss.
        It does not call `backward`.
    model
        The module whose trainable parameters are differentiated.
    rtol
        The allowed relative error of the loss, and of the whole gradient in norm. The default
        follows the least precise dtype in the step: 0.1 for bfloat16, 0.05 for float16, 1e-3 for
        float32 and 1e-8 for float64. The default also excuses a gradient error that
        ill-conditioning explains.

    Returns
    -------
    TrainingStepCheck
        The verdict, the errors, and the lines that need a wider dtype.

    Examples
    --------
    >>> model = torch.nn.Linear(4, 2, dtype=torch.float16)
    >>> batch = torch.ones(8, 4, dtype=torch.float16)
    >>> result = check_training_step(lambda: (model(batch) + 300).square().mean().sqrt(), model)
    >>> result.passed, result.sufficient_dtype, result.culprits[0].exceptions[0]
    (False, 'float32', 'overflow in the forward pass')
    """
    _validate_arguments(closure, model, rtol)
    runner, recorder = StepRunner(closure, model), DtypeRecorder()
    actual = runner.run_step(recorder)
    if not actual.gradients:
        raise ValueError(
            "closure returned a loss that uses no parameter of model; expected at least one"
        )
    dtype = actual.lowest_dtype
    default_rtol = DEFAULT_RTOL.get(dtype, DEFAULT_RTOL[torch.bfloat16])
    result = TrainingStepCheck("undecided", get_dtype_name(dtype), rtol or default_rtol)
    try:
        reference, errors = compute_reference(runner, recorder, actual, result.rtol)
    except UndecidedError as error:
        return replace(result, notes=(str(error),), run_count=runner.run_count)

    def measure_errors(policy: DtypePolicy) -> StepErrors:
        branches, branch_rtol = reference.output.branches, min(result.rtol, default_rtol)
        output = runner.run_step(policy, actual.draws, branches=branches, branch_rtol=branch_rtol)
        return reference.compare(output)

    if reference.output.branches and result.rtol < errors.gradient < math.inf:
        note = (
            "Where rounding decides a branch of ReLU or max pooling, the reference's branch was "
            f"used. Without that, the gradient error is {errors.gradient:.2g}."
        )
        result, errors = replace(result, notes=(note,)), measure_errors(TorchCall.execute)
    if rtol is None and errors.gradient > result.rtol:
        policy = Float64Promotion(recorder, perturb_parameters(model, actual))
        # Without a measurement, such as where the draws then differ, nothing is excused.
        with suppress(*INVALID_RUN_ERRORS):
            result = replace(result, sensitivity=measure_errors(policy).gradient)
    result = _judge_errors(result, errors)

    @cache
    def measure_promoted(lines: frozenset[SourceLine], dtype: torch.dtype) -> StepErrors:
        # An invalid mixture of dtypes is no repair.
        with suppress(*INVALID_RUN_ERRORS):
            return measure_errors(LinePromotion(recorder, lines, dtype))
        return StepErrors(math.inf, math.inf, {})

    if result.diagnosis == "unstable":
        result = _locate_culprits(result, runner, recorder, measure_promoted)
    return replace(result, run_count=runner.run_count)


def _get_gradient_rtol(result: TrainingStepCheck) -> float:
    allowance = SENSITIVITY_FACTOR * (result.sensitivity or 0)
    return max(result.rtol, allowance if math.isfinite(allowance) else 0)


def _is_explained(result: TrainingStepCheck, errors: StepErrors) -> bool:
    return errors.loss <= result.rtol and errors.gradient <= _get_gradient_rtol(result)


def _judge_errors(result: TrainingStepCheck, errors: StepErrors) -> TrainingStepCheck:
    result = replace(
        result,
        diagnosis="correct" if _is_explained(result, errors) else "unstable",
        loss_error=errors.loss,
        gradient_error=errors.gradient,
        parameters=errors.parameters,
    )
    if not result.rtol < errors.gradient <= _get_gradient_rtol(result):
        return result
    note = (
        f"The gradient is ill-conditioned: rounding only the parameters changes it by "
        f"{result.sensitivity:.2g} in float64, which explains its error."
    )
    # Rounding then changes the activations too, so a finite error of the loss is no evidence.
    if errors.gradient > MAX_EXCUSED_ERROR and math.isfinite(errors.loss):
        note += " So large an error could hide a fault; check the step in float32."
        result = replace(result, diagnosis="undecided")
    return replace(result, notes=(*result.notes, note))


def _validate_arguments(closure: object, model: object, rtol: float | None) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    if not callable(closure):
        raise TypeError(f"closure must be a function; got {type(closure).__name__}")
    if rtol is not None and not 0 < rtol < 1:
        raise ValueError(f"rtol must be above 0 and below 1; got {rtol!r}")
    if any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("model has uninitialised lazy parameters; run one forward pass first")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("model has no parameter with requires_grad=True; expected at least one")


def _locate_culprits(
    result: TrainingStepCheck,
    runner: StepRunner,
    recorder: DtypeRecorder,
    measure_promoted: Callable[[frozenset[SourceLine], torch.dtype], StepErrors],
) -> TrainingStepCheck:
    def is_sufficient(lines: Collection[SourceLine], dtype: torch.dtype = torch.float64) -> bool:
        return _is_explained(result, measure_promoted(frozenset(lines), dtype))

    # The bisection prefers early candidates: lines near the loss, then lines that only read.
    candidates = list(reversed(recorder.module_names))
    candidates.sort(key=lambda line: line not in recorder.arithmetic_lines)
    max_trial_count = MAX_RUN_COUNT - FINAL_RUN_COUNT - runner.run_count
    lines, is_minimal = find_minimal_subset(candidates, is_sufficient, max_trial_count)
    if not is_sufficient(lines):
        note = (
            "No promotion of lines is enough. A tensor created outside closure, such as a "
            "parameter that must hold its gradient, needs a wider dtype."
        )
        return replace(result, notes=(*result.notes, note))
    dtype = torch.float32 if is_sufficient(lines, torch.float32) else torch.float64
    formula_recorder = FormulaRecorder(set(lines))
    exceptions = runner.run_step(formula_recorder, monitored_lines=lines).exceptions
    formulas = formula_recorder.extract_formulas()
    culprits = tuple(
        StepCulprit(
            line.file,
            line.line,
            linecache.getline(line.file, line.line).strip(),
            tuple(name for name in names if name is not None),
            line.layer or None,
            tuple(exceptions[line]),
            formulas.get(line),
        )
        for line, names in recorder.module_names.items()
        if line in exceptions
    )
    note = f"The search stopped at {MAX_RUN_COUNT} runs, so fewer lines may be enough."
    return replace(
        result,
        culprits=culprits,
        sufficient_dtype=get_dtype_name(dtype),
        remaining_error=measure_promoted(frozenset(lines), dtype).maximum,
        notes=result.notes if is_minimal else (*result.notes, note),
    )
