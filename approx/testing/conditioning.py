"""The part of an error that no implementation could avoid, since its inputs are rounded."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from approx.backends.validation import Floats
from approx.interpreters.demand import Mask
from approx.testing.graph_evaluation import GraphEvaluation
from approx.tracing.containers import Format

CONDITIONING_EPSILONS = 4
"""The allowance is the effect of a relative change of this many epsilons in every input."""
ZERO_PERTURBATION = 1e-290
"""A gradient at 0 may be the one-sided derivative from either side."""
MAX_DERIVATIVE_PASSES = 32


def get_perturbation_size(format: Format) -> float:
    """The 16-bit formats have so few digits that their default `rtol` is the smaller limit."""
    return min(CONDITIONING_EPSILONS * format.epsilon, format.rtol)


class Conditioning(NamedTuple):
    """How far the true values `expected` move when the inputs are rounded to `format`."""

    evaluation: GraphEvaluation
    expected: Floats
    format: Format

    def compute_smooth_allowances(self, excess: Floats, priorities: Floats) -> Floats:
        """A lower bound on the allowance, where the `excess` over the tolerance is positive.

        It is exact for the failing element with the highest priority in each case, so the others
        need no derivative of their own.
        """
        size, rows = get_perturbation_size(self.format), np.arange(len(excess))
        allowances, is_final = np.zeros(excess.shape), ~(excess < np.inf)
        for index in range(MAX_DERIVATIVE_PASSES):
            is_failing = excess > allowances
            columns = np.where(is_failing, priorities, -1).argmax(1)
            mask = np.zeros(excess.shape, bool)
            mask[rows, columns] = is_failing[rows, columns] & ~is_final[rows, columns]
            if not mask.any():
                break
            if index == 1:
                # One perturbation bounds all the ill-conditioned elements of a case.
                pending = is_failing & ~is_final & mask.any(1, keepdims=True)
                response = self._perturb_randomly(pending, excess, (size / 2, 0))
                allowances = np.maximum(allowances, response)
                continue
            precision = np.where(mask, excess, 0).sum(1) / size / 100
            sensitivities = self.evaluation.compute_sensitivities(mask, precision)
            allowances[mask] = np.maximum(allowances[mask], size * sensitivities[mask.any(1)])
            is_final |= mask
        return allowances

    def compute_jump_allowances(self, actual: Floats, excess: Floats, has_gradient: bool) -> Floats:
        """Twice the size of a jump within rounding of the inputs, which no derivative shows.

        It is measured at half the perturbation size, and so includes the smooth response. Take the
        larger of this and the smooth allowance: their sum would count that response twice.

        If `has_gradient`, the last columns are the gradients. Their jumps are kinks.
        """
        inputs = self.evaluation.inputs
        variables = [n for n, x in enumerate(inputs) if has_gradient and x.dtype.kind == "f"]
        start = excess.shape[1] - sum(inputs[n].size for n in variables) // len(excess)
        is_gradient = np.arange(excess.shape[1]) >= start
        allowances = self._measure_jumps(np.where(is_gradient, 0, excess))
        if not variables:
            return allowances
        errors = self.evaluation.split_columns(np.sign(np.nan_to_num(actual - self.expected)))
        by_variable = dict(zip(variables, errors[-len(variables) :], strict=True))
        signs = [by_variable.get(index, 0) for index in range(len(inputs))]
        gradient_excess = np.where(is_gradient, excess, 0)
        return allowances + self._measure_jumps(gradient_excess, signs)

    def _measure_jumps(
        self, excess: Floats, gradient_signs: Sequence[Floats | int] | None = None
    ) -> Floats:
        """`gradient_signs` are those of a gradient's error, and point to a side of its kink."""
        sizes = get_perturbation_size(self.format) / 2, ZERO_PERTURBATION * bool(gradient_signs)
        mask = (excess > 0) & (excess < np.inf)
        if mask.any():
            mask &= self.evaluation.find_discontinuities(*sizes)
        if not mask.any():
            return np.zeros(excess.shape)
        allowances = self._perturb_randomly(mask, excess, sizes)
        if gradient_signs and (mask := mask & (excess > allowances)).any():
            response = self.evaluation.measure_response(
                self.expected, mask, gradient_signs, sizes, excess / 100
            )
            allowances = np.maximum(allowances, 2 * response)
        return allowances

    def _perturb_randomly(self, mask: Mask, excess: Floats, sizes: tuple[float, float]) -> Floats:
        generator, allowances = np.random.default_rng(0), np.zeros(excess.shape)
        for _ in range(2):
            signs = [
                generator.choice([-1, 1], x.shape) * generator.uniform(0.75, 1, x.shape)
                for x in self.evaluation.inputs
            ]
            response = self.evaluation.measure_response(
                self.expected, mask, signs, sizes, excess / 100
            )
            allowances = np.maximum(allowances, 2 * response)
            if not (mask := mask & (excess > allowances)).any():
                break
        return allowances
