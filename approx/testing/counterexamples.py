"""A failing case as a `Counterexample`, with the code of a regression test."""

import keyword
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from approx.backends.conversion import is_tensor
from approx.graph.nodes import RealArray
from approx.interpreters.source_code import ARRAY_MODULES
from approx.testing.comparison import Case
from approx.testing.function_under_test import FunctionUnderTest, list_results, make_cotangent
from approx.testing.inputs.space import Sample, round_to_digits
from approx.testing.results import Counterexample
from approx.tracing.containers import Container
from approx.tracing.jax_arrays import is_float_array
from approx.tracing.trace import call_on_copies

MAX_SHORTENED_SIZE = 1000
RESERVED_NAMES = ("np", "torch", "jax", "jnp", "pytest", "result")


def locate_element(function: FunctionUnderTest, case: Case) -> tuple[Sample, int, int]:
    """The sample that fails, the index of the failing output, and the flat index in it."""
    sample, row = case.batch or (case.sample, 0)
    case_count = len(sample[0]) if case.batch else 1
    sizes = [x.size // case_count for x in function.evaluate(sample)]
    output_index = int(np.searchsorted(np.cumsum(sizes), case.column, "right"))
    return sample, output_index, row * sizes[output_index] + case.column - sum(sizes[:output_index])


def make_counterexample(
    function: FunctionUnderTest, names: Sequence[str], case: Case, is_row: bool
) -> Counterexample:
    sample = case.batch[0] if case.batch else case.sample
    name = getattr(function.function, "__name__", "")
    name = name if name.isidentifier() and not keyword.iskeyword(name) else "fn"
    variables = [f"{x}_" if x in (name, *RESERVED_NAMES) else x for x in names]
    lines = format_assignments(function, variables, sample)
    element = call = f"{name}({', '.join(variables)})"
    if case.problem and not case.is_wrong:
        lines.append(call)
    elif case.problem:
        lines.append(f"assert tuple({call}.shape) == {case.problem.rpartition('expected ')[2]}")
    else:
        element, setup = _format_element(function, variables, case, call)
        lines += [*setup, _format_assertion(element, case, function.container)]
    if (function.container.library, function.container.dtype) == ("jax", "float64"):
        lines = ["with jax.enable_x64(True):", *(f"    {line}" for line in lines)]
    inputs = list_inputs(names, sample, is_row)
    gap = abs(case.actual - case.expected)
    error = gap / abs(case.expected) if gap < math.inf and case.expected else math.inf
    return Counterexample(
        inputs, element, case.expected, case.actual, error, "\n".join(lines), case.problem
    )


def list_inputs(names: Sequence[str], sample: Sample, is_row: bool) -> dict[str, Any]:
    """If `is_row`, a sample of one row is shown without its batch axis."""
    arrays = [x[0] for x in sample] if is_row and len(sample[0]) == 1 else sample
    return {name: x.tolist() for name, x in zip(names, arrays, strict=True)}


def format_assignments(
    function: FunctionUnderTest, names: Sequence[str], sample: Sample
) -> list[str]:
    return [
        f"{x} = {_format_array(sample[n], function.get_container(n))}" for n, x in enumerate(names)
    ]


def _format_assertion(element: str, case: Case, container: Container) -> str:
    limits = container.format
    if case.is_limit:
        # The limit may depend on the direction, so any number is a fix.
        return f"assert not {ARRAY_MODULES[container.library]}.isnan({element})"
    if abs(case.expected) > limits.largest:
        bound = f">= {limits.largest!r}" if case.expected > 0 else f"<= {-limits.largest!r}"
        return f"assert {element}.item() {bound}"
    threshold = limits.underflow_threshold
    tolerance = max(case.tolerance, threshold * (abs(case.expected) < threshold))
    return (
        f"assert {element}.item() == pytest.approx({case.expected!r}, abs={1.05 * tolerance:.2g})"
    )


def _format_element(
    function: FunctionUnderTest, variables: Sequence[str], case: Case, call: str
) -> tuple[str, list[str]]:
    """An expression for the failing element, and the lines that it needs."""
    sample, output_index, flat_index = locate_element(function, case)
    result = call_on_copies(function.function, replace(function, gradient=False).convert(sample))
    results = list_results(result)
    if output_index < len(results):
        path, value = results[output_index]
        expression = call + path
        if type(result) is list and not path:
            return f"{call}[{flat_index}]", []
        if not hasattr(value, "item"):
            expression = f"np.asarray({expression})"
        return expression + f".flatten()[{flat_index}]" * (math.prod(np.shape(value)) > 1), []
    floats = [
        (x, array) for x, array in zip(variables, sample, strict=True) if array.dtype.kind == "f"
    ]
    variable, array = floats[output_index - len(results)]
    terms = [
        f"(result{path} * {_format_array(weights, function.container)}).sum()"
        for index, (path, value) in enumerate(results)
        if is_float_array(value) or (is_tensor(value) and value.is_floating_point())
        for weights in [make_cotangent(value.shape, index)]
    ]
    suffix = f".flatten()[{flat_index}]" * (array.size > 1)
    if function.container.library == "jax":
        setup = [f"def compute_total({variable}):", f"    result = {call}"]
        setup.append(f"    return {' + '.join(terms)}")
        return f"jax.grad(compute_total)({variable}){suffix}", setup
    setup = [
        f"{variable}.requires_grad_()",
        f"result = {call}",
        f"({' + '.join(terms)}).backward()",
    ]
    return f"{variable}.grad{suffix}", setup


def _format_array(values: RealArray, container: Container) -> str:
    """Python for these values, with as few digits as give them."""
    library = ARRAY_MODULES[container.library]
    constructor = "tensor" if container.is_torch else "array"
    dtype = container.dtype if values.dtype.kind == "f" else values.dtype.name
    suffix = "" if dtype in ("int64", "bool") else f", dtype={library}.{dtype}"
    if values.size > 16 and (values == values.flat[0]).all():
        return f"{library}.full({values.shape}, {_format_numbers(values.flat[0].item())}{suffix})"
    if values.dtype.kind == "f" and values.size <= MAX_SHORTENED_SIZE:
        shortest = values
        for digit_count in range(17, 0, -1):
            rounded = round_to_digits(values, digit_count)
            shortest = np.where(container.round_values(rounded) == values, rounded, shortest)
        values = shortest
    return f"{library}.{constructor}({_format_numbers(values.tolist())}{suffix})"


def _format_numbers(numbers: object) -> str:
    return repr(numbers).replace("inf", 'float("inf")').replace("nan", 'float("nan")')
