"""The diagnosis and the reported line for twenty faults planted in correct formulas.

The line that was changed ends in `# fault`.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import digamma, expit, gamma, gammaln, log_ndtr, logsumexp, ndtr
from torch import Tensor

from approx.backends.validation import Floats
from approx.testing import Alpha, FormulaCheck, Logits, Reals, check_formula, check_rounding

type Formula = Callable[[Floats], Floats] | Callable[[Tensor], Tensor]
type Inputs = Alpha | Logits | Reals


class Fault(NamedTuple):
    faulty: Formula
    correct: Formula
    diagnosis: str
    inputs: Inputs

    def check(self, formula: Formula, **options: object) -> FormulaCheck:
        return check_formula(formula, self.correct, inputs=self.inputs, **options)

    @property
    def line(self) -> int:
        lines, first = inspect.getsourcelines(self.faulty)
        return first + next(n for n, line in enumerate(lines) if line.endswith("# fault\n"))


FAULTS: list[Fault] = []


def plant_fault(diagnosis: str, correct: Formula, inputs: Inputs) -> Callable[[Formula], None]:
    return lambda faulty: FAULTS.append(Fault(faulty, correct, diagnosis, inputs))


def class_variance(alpha: Floats) -> Floats:
    total = alpha.sum(-1)
    mean = alpha[:, 0] / total
    rest = alpha[:, 1:].sum(-1) / total
    spread = total + 1
    return mean * rest / spread


@plant_fault("wrong", class_variance, Alpha())
def variance_without_one(alpha: Floats) -> Floats:
    total = alpha.sum(-1)
    mean = alpha[:, 0] / total
    rest = alpha[:, 1:].sum(-1) / total
    spread = total + 2  # fault
    return mean * rest / spread


@plant_fault("unstable", class_variance, Alpha())
def variance_by_complement(alpha: Floats) -> Floats:
    total = alpha.sum(-1)
    mean = alpha[:, 0] / total
    rest = 1 - mean  # fault
    spread = total + 1
    return mean * rest / spread


def log_beta(alpha: Floats) -> Floats:
    parts = gammaln(alpha).sum(-1)
    total_term = gammaln(alpha.sum(-1))
    return parts - total_term


@plant_fault("wrong", log_beta, Alpha(1e-3, 300))
def beta_with_wrong_sign(alpha: Floats) -> Floats:
    parts = gammaln(alpha).sum(-1)
    total_term = gammaln(alpha.sum(-1))
    return parts + total_term  # fault


@plant_fault("unstable", log_beta, Alpha(1e-3, 300))
def beta_from_gamma(alpha: Floats) -> Floats:
    parts = gammaln(alpha).sum(-1)
    total_term = np.log(gamma(alpha.sum(-1)))  # fault
    return parts - total_term


def log_partition(logits: Floats) -> Floats:
    scaled = logits * 2
    total = logsumexp(scaled, -1)
    return total / 2


@plant_fault("wrong", log_partition, Logits(1000))
def partition_not_scaled_back(logits: Floats) -> Floats:
    scaled = logits * 2
    total = logsumexp(scaled, -1)
    return total * 2  # fault


@plant_fault("unstable", log_partition, Logits(1000))
def partition_overflowing(logits: Floats) -> Floats:
    scaled = logits * 2
    total = np.log(np.exp(scaled).sum(-1))  # fault
    return total / 2


def focal_loss(logit: Tensor) -> Tensor:
    complement = torch.sigmoid(-logit)
    weight = complement**2
    log_loss = -torch.nn.functional.logsigmoid(logit)
    return weight * log_loss


@plant_fault("wrong", focal_loss, Reals(-60, 60))
def focal_with_wrong_power(logit: Tensor) -> Tensor:
    complement = torch.sigmoid(-logit)
    weight = complement**3  # fault
    log_loss = -torch.nn.functional.logsigmoid(logit)
    return weight * log_loss


@plant_fault("unstable", focal_loss, Reals(-60, 60))
def focal_by_complement(logit: Tensor) -> Tensor:
    complement = 1 - torch.sigmoid(logit)  # fault
    weight = complement**2
    log_loss = -torch.nn.functional.logsigmoid(logit)
    return weight * log_loss


def inverse_softplus(x: Floats) -> Floats:
    half = x / 2
    expm1_half = np.expm1(half)
    return 2 * np.log(expm1_half)


@plant_fault("wrong", inverse_softplus, Reals(1e-12, 30))
def inverse_without_minus_one(x: Floats) -> Floats:
    half = x / 2
    expm1_half = np.exp(half)  # fault
    return 2 * np.log(expm1_half)


@plant_fault("unstable", inverse_softplus, Reals(1e-12, 30))
def inverse_by_exp(x: Floats) -> Floats:
    half = x / 2
    expm1_half = np.exp(half) - 1  # fault
    return 2 * np.log(expm1_half)


def student_kernel(x: Tensor) -> Tensor:
    square = x**2 / 5
    penalty = torch.log1p(square)
    return -3 * penalty


@plant_fault("wrong", student_kernel, Reals(-1e3, 1e3))
def student_with_wrong_weight(x: Tensor) -> Tensor:
    square = x**2 / 5
    penalty = torch.log1p(square)
    return -2.5 * penalty  # fault


@plant_fault("unstable", student_kernel, Reals(-1e3, 1e3))
def student_by_log(x: Tensor) -> Tensor:
    square = x**2 / 5
    penalty = torch.log(1 + square)  # fault
    return -3 * penalty


def probit_loss(x: Floats) -> Floats:
    margin = x / 2
    evidence = log_ndtr(margin)
    return -evidence


@plant_fault("wrong", probit_loss, Reals(-80, 80))
def probit_with_wrong_link(x: Floats) -> Floats:
    margin = x / 2
    evidence = np.log(expit(margin))  # fault
    return -evidence


@plant_fault("unstable", probit_loss, Reals(-80, 80))
def probit_by_log(x: Floats) -> Floats:
    margin = x / 2
    evidence = np.log(ndtr(margin))  # fault
    return -evidence


def logit_spread(logits: Floats) -> Floats:
    mean = logits.mean(-1, keepdims=True)
    squares = (logits - mean) ** 2
    return squares.mean(-1)


@plant_fault("wrong", logit_spread, Logits(1e6))
def spread_as_a_sum(logits: Floats) -> Floats:
    mean = logits.mean(-1, keepdims=True)
    squares = (logits - mean) ** 2
    return squares.sum(-1)  # fault


@plant_fault("unstable", logit_spread, Logits(1e6))
def spread_by_raw_moments(logits: Floats) -> Floats:
    mean = logits.mean(-1, keepdims=True)
    squares = logits**2 - mean**2  # fault
    return squares.mean(-1)


def log_geometric_mean(alpha: Floats) -> Floats:
    logs = np.log(alpha).sum(-1)
    scale = digamma(alpha.sum(-1) + 2)
    return logs / scale


@plant_fault("wrong", log_geometric_mean, Alpha(1e-12, 1e12))
def geometric_with_log_for_digamma(alpha: Floats) -> Floats:
    logs = np.log(alpha).sum(-1)
    scale = np.log(alpha.sum(-1) + 2)  # fault
    return logs / scale


@plant_fault("unstable", log_geometric_mean, Alpha(1e-12, 1e12))
def geometric_by_product(alpha: Floats) -> Floats:
    logs = np.log((alpha**16).prod(-1)) / 16  # fault
    scale = digamma(alpha.sum(-1) + 2)
    return logs / scale


def charbonnier(x: Tensor) -> Tensor:
    square = x * x
    root = torch.sqrt(square + 1)
    loss = square / (root + 1)
    return loss * 2


@plant_fault("wrong", charbonnier, Reals(-100, 100))
def charbonnier_without_root(x: Floats) -> Floats:
    square = x * x
    root = square + 1  # fault
    loss = square / (root + 1)
    return loss * 2


@plant_fault("unstable", charbonnier, Reals(-100, 100))
def charbonnier_by_difference(x: Tensor) -> Tensor:
    square = x * x
    root = torch.sqrt(square + 1)
    loss = root - 1  # fault
    return loss * 2


def main() -> None:
    print("| Fault | Diagnosis | Line | The original passes |\n|---|---|---|---|")
    for fault in FAULTS:
        result = fault.check(fault.faulty)
        line = "none" if result.culprit is None else f"{result.culprit.line - fault.line:+}"
        passes = fault.check(fault.correct) and check_rounding(fault.correct, inputs=fault.inputs)
        diagnosis = "right" if result.diagnosis == fault.diagnosis else result.diagnosis
        print(
            f"| {fault.faulty.__name__} | {diagnosis} | {line.replace('+0', 'right')} | "
            f"{bool(passes)} |"
        )


if __name__ == "__main__":
    main()
