"""The float64 reference: whether it can be trusted, and how sensitive it is to rounding."""

import math
from dataclasses import dataclass

import torch

from approx.testing.training_step.comparison import (
    StepErrors,
    compare_gradients,
    compare_outputs,
    compute_loss_scale,
    replace_nonfinite,
    summarize_errors,
)
from approx.testing.training_step.execution import StepOutput, StepRunner
from approx.testing.training_step.monitors import get_epsilon
from approx.testing.training_step.promotion import (
    DtypeRecorder,
    Float64Promotion,
    ParameterCopy,
    TorchCall,
    copy_parameters,
)

# The fraction of `rtol` by which a repeated run or a perturbed reference may differ.
NOISE_FRACTION = 0.1


class UndecidedError(Exception):
    """The comparison with float64 would not be evidence."""


@dataclass(frozen=True)
class StepReference:
    output: StepOutput
    loss_scale: float

    def compare(self, actual: StepOutput) -> StepErrors:
        return compare_outputs(actual, self.output, self.loss_scale)


def compute_reference(
    runner: StepRunner, recorder: DtypeRecorder, actual: StepOutput, rtol: float
) -> tuple[StepReference, StepErrors]:
    """Return the reference and the errors of `actual`, or raise `UndecidedError`."""
    max_noise, copies = NOISE_FRACTION * rtol, copy_parameters(runner.model)
    try:
        output, perturbed = (
            runner.run_step(Float64Promotion(recorder, copies), actual.draws, is_perturbed=flag)
            for flag in (False, True)
        )
        loss_scale = abs(output.loss)
        loss_errors = [abs(run.loss - output.loss) for run in (actual, perturbed)]
        if not all(error < max_noise * loss_scale for error in loss_errors):
            epsilon = get_epsilon(actual.lowest_dtype)
            loss_scale = compute_loss_scale(output, runner.parameters, epsilon)
        tables = compare_gradients([actual, perturbed], output)
        errors = summarize_errors(loss_errors[0], loss_scale, tables[0])
        noise = summarize_errors(loss_errors[1], loss_scale, tables[1]).maximum
        # Three runs that agree have shown that the step is deterministic.
        is_consistent = errors.maximum <= rtol and noise <= max_noise
        repeated = None if is_consistent else runner.run_step(TorchCall.execute)
    except Exception as error:
        raise UndecidedError(
            f"The step could not be rerun for the float64 reference: {error!r}"
        ) from error
    norm = math.hypot(*(row.gradient_norm for row in errors.parameters.values()))
    if not math.isfinite(output.loss + norm):
        raise UndecidedError("The loss or the gradient is NaN or infinite in float64 too.")
    if repeated is not None:
        change = compare_outputs(replace_nonfinite(repeated), replace_nonfinite(actual), loss_scale)
        if change.maximum > max_noise:
            raise UndecidedError(
                f"The step is not deterministic: two runs from the same state differ by "
                f"{change.maximum:.2g}, above {max_noise:.2g}. closure must use one fixed batch."
            )
    if noise > max_noise:
        raise UndecidedError(
            f"float64 is not accurate enough: amplifying its rounding errors changes the result "
            f"by {noise:.2g}, above {max_noise:.2g}."
        )
    if norm == 0:
        raise UndecidedError("The gradient is 0 in float64, so it has no relative error.")
    return StepReference(output, loss_scale), errors


def perturb_parameters(model: torch.nn.Module, actual: StepOutput) -> list[ParameterCopy]:
    """Return float64 copies, each with random errors as large as its rounding in `actual`."""
    generator, copies = torch.Generator().manual_seed(0), []
    for parameter, wide in copy_parameters(model):
        epsilon = get_epsilon(actual.precision.get_rounding_dtype(parameter))
        offsets = torch.rand(wide.shape, generator=generator, dtype=torch.float64, device="cpu")
        perturbed = wide.detach() * offsets.sub_(0.5).mul_(epsilon).add_(1).to(wide.device)
        copies.append((parameter, perturbed.requires_grad_(wide.requires_grad)))
    return copies
