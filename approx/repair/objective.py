"""What the search minimises: errors against true values that are computed once, and then cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy import torch

from approx.backends.conversion import copy_to_host
from approx.backends.validation import Floats
from approx.graph.nodes import RealArray
from approx.interpreters.deadline import check_deadline
from approx.interpreters.exact import evaluate_exact
from approx.repair.evaluation import FloatEvaluator, lower_terms
from approx.repair.jax_evaluation import JaxEvaluator
from approx.repair.subroutines import SUBROUTINES
from approx.repair.terms import (
    AXIS_OPS,
    CONDITION_OPS,
    Term,
    list_outputs,
    list_subterms,
    make_term,
    transform_term,
)
from approx.tracing.containers import FORMATS, Container

EVALUATION_ERRORS = ArithmeticError, ValueError, RuntimeError, TypeError, IndexError, AttributeError
"""What a library raises for a candidate that has lost an axis, or has a Python number as result."""
MAX_RATIO, FAILURE_PENALTY = 2.0**50, 8.0
LOCAL_CASE_COUNT, LOCAL_ELEMENT_COUNT = 6, 64
SERIES_RTOL_FRACTION = 1 / 300
COSTS = {
    **dict.fromkeys(("add", "subtract", "multiply", "negative", "absolute", "cast"), 1),
    **dict.fromkeys(("maximum", "minimum", *CONDITION_OPS), 1),
    **dict.fromkeys(("parameter", "index", "tuple"), 0),
    **dict.fromkeys(("divide", "sqrt", "reduce_sum", "mean"), 2),
    **dict.fromkeys(("select", "reduce_max", "reduce_min"), 4),
    **dict.fromkeys(("gammaln", "digamma", "xlogy", "xlog1py", "logsumexp", "logaddexp"), 16),
    **{name: subroutine.cost for name, subroutine in SUBROUTINES.items()},
}
FUNCTION_COST = 6


def estimate_cost(root: Term) -> float:
    """In additions of arrays, each weighted by its size in the traced run."""
    total = 0.0
    for term in (x for x in list_subterms(root) if x.is_array):
        cost = COSTS.get(term.op, FUNCTION_COST)
        if term.op == "polynomial":
            cost = 2 * len(term.attribute)
        elif term.op == "power" and term.inputs[1].number == 2:
            cost = 1
        total += cost * math.prod((term.inputs[0] if term.op in AXIS_OPS else term).shape)
    return total


def widen_term(root: Term, dtype: str, float_names: Sequence[str]) -> Term:
    """The same term, computed in `dtype`. Its result has that dtype too."""

    def widen_leaf(term: Term) -> Term:
        if term.op == "cast":
            return make_term("cast", *term.inputs, attribute=dtype)
        is_float = term.op == "parameter" and term.attribute in float_names
        return make_term("cast", term, attribute=dtype) if is_float else term

    return transform_term(root, widen_leaf)


@dataclass
class Batch:
    """Inputs of one shape, with true values in a row for each case.

    Attributes
    ----------
    expected
        The outputs, and then any gradients. NaN where any number is accepted.
    limits
        Where `expected` is NaN since the formula is indeterminate: the value that it approaches.
    cotangents
        With a gradient, the weight of each output.
    """

    inputs: dict[str, RealArray]
    expected: Floats
    allowed: Floats
    limits: Floats
    cotangents: list[Floats] | None


@dataclass
class Objective:
    """Measures terms on batches. If `is_wide`, it computes them in float64."""

    container: Container
    rtol: float
    batches: list[Batch]
    is_wide: bool = False
    evaluators: list[FloatEvaluator] = field(default_factory=list)

    @property
    def precision(self) -> float:
        """The relative error that a series may have."""
        return max(self.rtol * SERIES_RTOL_FRACTION, FORMATS["float64"].epsilon)

    @property
    def has_gradient(self) -> bool:
        return any(batch.cotangents for batch in self.batches)

    @property
    def working_container(self) -> Container:
        return self.container._replace(dtype="float64") if self.is_wide else self.container

    def make_evaluator(self, inputs: dict[str, RealArray], has_gradient: bool) -> FloatEvaluator:
        arguments = {name: self.working_container.convert(x) for name, x in inputs.items()}
        if self.container.library == "jax":
            return JaxEvaluator(arguments, "jax", self.precision)
        for name in (name for name, x in inputs.items() if has_gradient and x.dtype.kind == "f"):
            arguments[name].requires_grad_()
        return FloatEvaluator(arguments, self.container.library, self.precision)

    def reset_cache(self) -> None:
        self.evaluators = [
            self.make_evaluator(x.inputs, self.container.is_torch) for x in self.batches
        ]

    @np.errstate(all="ignore")
    def measure_errors(self, term: Term) -> Floats | None:
        """For each case its error over the error allowed; None if the term cannot be evaluated."""
        check_deadline()
        try:
            pairs = zip(self.batches, self.evaluators, strict=True)
            return np.concatenate([self._measure_batch(term, *pair) for pair in pairs])
        except EVALUATION_ERRORS:
            return None

    def _measure_batch(self, term: Term, batch: Batch, evaluator: FloatEvaluator) -> Floats:
        results = [evaluator.evaluate(x) for x in list_outputs(term)]
        if batch.cotangents and isinstance(evaluator, JaxEvaluator):
            results += evaluator.compute_gradients(list_outputs(term), batch.cotangents)
        elif batch.cotangents:
            pairs = zip(results, batch.cotangents, strict=True)
            total = torch.stack([(x * x.new_tensor(weights)).sum() for x, weights in pairs]).sum()
            results += _compute_gradients(total, evaluator)
        columns = [np.reshape(copy_to_host(x), (len(batch.expected), -1)) for x in results]
        actual, limits = np.hstack(columns, dtype=float), self.container.format
        if actual.shape != batch.expected.shape:
            raise ValueError(f"results have shape {actual.shape}; expected {batch.expected.shape}")
        expected = np.where(np.isnan(actual), batch.limits, batch.expected)
        is_exempt = (actual == expected) | np.isnan(expected)
        is_exempt |= np.minimum(abs(actual), expected * np.sign(actual)) >= limits.largest
        is_exempt |= np.maximum(abs(actual), abs(expected)) < limits.underflow_threshold
        ratios = np.fmin(abs(actual - expected) / batch.allowed, MAX_RATIO)
        return np.where(is_exempt, 0, ratios).max(1)

    @np.errstate(all="ignore")
    def evaluate_cases(self, term: Term) -> Floats | None:
        """The value in each case, of a term that has one number for each."""
        try:
            parts = [copy_to_host(x.evaluate(term)).ravel() for x in self.evaluators]
        except EVALUATION_ERRORS:
            return None
        sizes = [len(x.expected) for x in self.batches]
        return np.concatenate(parts, dtype=float) if list(map(len, parts)) == sizes else None

    @np.errstate(all="ignore")
    def is_finite(self, root: Term) -> bool:
        """Whether every intermediate value, and any gradient, is finite in every case."""
        terms = [x for x in reversed(list_subterms(root)) if x.is_array]
        try:
            for evaluator in self.evaluators if terms else ():
                if not all(np.isfinite(copy_to_host(evaluator.evaluate(x))).all() for x in terms):
                    return False
                if isinstance(evaluator, JaxEvaluator):
                    if not evaluator.has_finite_gradients(root):
                        return False
                elif self.container.is_torch and (value := evaluator.evaluate(root)).requires_grad:
                    gradients = _compute_gradients(value.sum(), evaluator)
                    if not all(x.isfinite().all() for x in gradients):
                        return False
        except EVALUATION_ERRORS:
            return False
        return True

    def select_failures(self, errors: Floats) -> dict[str, RealArray]:
        """The inputs of a few failing cases, from the batch with the most for its size."""
        ends = np.cumsum([len(x.expected) for x in self.batches])[:-1]
        batch, batch_errors = max(
            zip(self.batches, np.split(errors, ends), strict=True),
            key=lambda x: (
                (x[1] > 1).sum()
                / math.sqrt(max(y[:1].size for y in x[0].inputs.values()) if len(x[1]) > 1 else 1)
            ),
        )
        if len(batch_errors) == 1:
            return batch.inputs
        failing = np.argsort(-batch_errors)[: (batch_errors > 1).sum()]
        row_size = max(x[0].size for x in batch.inputs.values())
        count = max(min(LOCAL_CASE_COUNT, LOCAL_ELEMENT_COUNT // row_size, len(failing)), 1)
        rows = failing[np.linspace(0, len(failing) - 1, count).astype(int)]
        return {name: x[rows] for name, x in batch.inputs.items()}

    @np.errstate(all="ignore")
    def measure_local_errors(self, root: Term, inputs: dict[str, RealArray]) -> dict[Term, float]:
        """For each operation, the bits that it loses when its operands are correctly rounded."""
        terms = [x for x in list_subterms(root) if x.is_array and x.op != "tuple"]
        graph, container = lower_terms(terms, inputs), self.working_container
        exact = evaluate_exact(graph, list(inputs.values()), 2.0**-60, 1e-320)
        true_values = {term: x.values for term, x in zip(terms, exact, strict=True)}
        evaluator, errors = self.make_evaluator(inputs, False), {}

        def get_operand(term: Term) -> Any:
            value = evaluator.evaluate(term)
            is_float = term.is_array and "float" in str(value.dtype)
            return container.convert(true_values[term]) if is_float else value

        for term in (x for x in terms if x.inputs and x.op not in CONDITION_OPS):
            actual = copy_to_host(evaluator.apply(term, list(map(get_operand, term.inputs))))
            expected = container.round_values(true_values[term])
            relative = np.fmin(abs(actual - expected) / abs(expected), 1)
            is_exact = (actual == expected) | (np.isnan(expected) & ~np.isnan(actual))
            bits = np.log2(np.fmax(np.where(is_exact, 0, relative) / container.format.epsilon, 1))
            errors[term] = float(bits.max() + bits.mean()) / 2
        return errors


def _compute_gradients(total: torch.Tensor, evaluator: FloatEvaluator) -> Sequence[torch.Tensor]:
    variables = [x for x in evaluator.arguments.values() if x.requires_grad]
    return torch.autograd.grad(total, variables, retain_graph=True, materialize_grads=True)


def compute_losses(errors: Floats) -> Floats:
    """For each case: 0 if it passes, and otherwise a penalty plus the bits in excess."""
    return np.where(errors > 1, FAILURE_PENALTY + np.log2(np.fmax(errors, 1)), 0)
