"""Evaluating a user's formula without its rounding errors, or else with a bound on them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from approx.averages.coordinates import UNDERFLOW_ATOL
from approx.averages.expansion import Expansion
from approx.averages.integration import Expectation
from approx.averages.parameters import NumericalTraceError
from approx.backends.conversion import copy_to_host
from approx.backends.threads import CORES, map_ahead, split_range
from approx.backends.validation import Floats
from approx.graph.nodes import TraceError
from approx.interpreters.exact import evaluate_exact
from approx.tracing.cache import resolve_trace
from approx.tracing.containers import Container, detect_container
from approx.tracing.trace import Trace, call_on_copies

TRUE_RTOL, NOISE_RTOL, ZERO_RTOL = 1e-10, 1e-5, 1e-8
PERTURBATION, BLOCK_ELEMENTS = 1e-5, 1 << 16
MAX_ALPHA_SPAN, MAX_SHORT_ROW_LENGTH = 1e12, 64

type Arguments = Sequence[NDArray[np.floating | np.integer]]


def evaluate_formula(
    formula: Callable[..., Any], arguments: Arguments, keywords: Sequence[str] = ()
) -> tuple[Floats, Floats | float]:
    """Return a value and an error bound for each row. `keywords` name the arguments, if given."""

    def bind_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
        if not keywords:
            return function
        return lambda *values: function(**dict(zip(keywords, values, strict=True)))

    owner = getattr(formula, "__self__", formula)
    if isinstance(formula, Expectation):
        value, error, magnitude = _call_formula(bind_keywords(formula.compute_integrals), arguments)
        # The integral of an odd function is 0 only to within its error.
        is_zero = (abs(value) <= error) & (error <= ZERO_RTOL * magnitude + 1e-270)
        return _require_shape(np.where(is_zero, 0, value), arguments), np.where(is_zero, 0, error)
    if isinstance(owner, Expansion):
        first, correction = _call_formula(bind_keywords(owner.compute_terms), arguments)
        return _require_shape(correction + (first if owner is formula else 0), arguments), 0.0
    return _evaluate_function(bind_keywords(formula), arguments)


def _evaluate_function(
    function: Callable[..., Any], arguments: Arguments
) -> tuple[Floats, Floats | float]:
    container = detect_container(function, [array[:2] for array in arguments])

    def compute_floats(arrays: Arguments) -> Floats:
        result = _call_formula(function, [container.convert(array) for array in arrays])
        return _require_shape(np.asarray(copy_to_host(result), np.float64), arrays)

    def evaluate_block(trace: Trace) -> Floats:
        # NumPy is slow to sum and broadcast along short rows, unless columns are contiguous.
        inputs = [
            np.asfortranarray(x) if x.ndim == 2 and x.shape[1] <= MAX_SHORT_ROW_LENGTH else x
            for x in trace.inputs
        ]
        return evaluate_exact(trace.graph, inputs, TRUE_RTOL, UNDERFLOW_ATOL)[0].values

    step = BLOCK_ELEMENTS // sum(array[0].size for array in arguments) + 1
    blocks = [[x[rows] for x in arguments] for rows in split_range(len(arguments[0]), step)]
    compute_floats(blocks[0])  # Raises for a wrong shape.
    try:
        # The function itself runs only in this thread.
        parts = list(map_ahead(evaluate_block, _trace_blocks(function, container, blocks), CORES))
    except NumericalTraceError:
        # The function calls an expectation or an expansion, which raises if it is inaccurate.
        return compute_floats(arguments), 0.0
    except TraceError:
        values = compute_floats(arguments)
        return values, np.where(_is_noise_free(compute_floats, arguments, values), 0, np.inf)
    except Exception:
        compute_floats(arguments)  # Raises a clearer error if the function is at fault.
        raise
    return _require_shape(np.concatenate(parts), arguments), 0.0


def _trace_blocks(
    function: Callable[..., Any], container: Container, blocks: Sequence[Arguments]
) -> Iterator[Trace]:
    """A graph with no guards and no other inputs holds for every block of its shape."""
    reusable = None
    for block in blocks:
        if reusable and reusable.inputs[0].shape == block[0].shape:
            yield replace(reusable, inputs=list(map(container.round_values, block)))
            continue
        trace = resolve_trace(
            function, list(map(container.convert, block)), reports_divergences=False
        )
        if not (trace.graph.guards or trace.is_random) and len(trace.inputs) == len(block):
            reusable = trace
        yield trace


def _call_formula(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    try:
        return call_on_copies(function, arguments)
    except Exception as error:
        raise ValueError(f"your formula, called with arrays, raised {error!r}") from error


def _require_shape(values: Floats, arguments: Arguments) -> Floats:
    if values.shape != arguments[0].shape[:1]:
        raise ValueError(
            "a formula must give one value for each row of its arguments, but gave the shape "
            f"{values.shape} for {arguments[0].shape}"
        )
    return values


@np.errstate(all="ignore")
def _is_noise_free(
    compute_floats: Callable[[Arguments], Floats], arguments: Arguments, values: Floats
) -> NDArray[np.bool_]:
    """Cancellation shows as a large second difference, or as no change, under a perturbation."""
    generator = np.random.default_rng(0)
    is_smooth, is_constant = np.ones((2, len(values)), bool)
    for _ in range(3):
        # Towards 0, since the ends of a domain, such as a probability of 1, are often sampled.
        steps = [
            -x * PERTURBATION * generator.uniform(0.5, 1.5, x.shape[1:])
            if x.dtype.kind == "f"
            else 0
            for x in arguments
        ]
        near, far = (
            compute_floats([x + multiple * step for x, step in zip(arguments, steps, strict=True)])
            for multiple in (1, 2)
        )
        is_smooth &= abs(values - 2 * near + far) <= NOISE_RTOL * abs(values)
        is_constant &= far == values
    if len(arguments) > 1 or arguments[0].ndim != 2 or arguments[0].min() < 0:
        # A function of scalars may saturate, but a constant 0 suggests total cancellation.
        is_origin = np.all([~x.reshape(len(x), -1).any(1) for x in arguments], 0)
        return is_smooth & (is_origin | ~(is_constant & (values == 0)))
    # A term that a sum over classes absorbs entirely shows in neither test.
    alpha = arguments[0]
    span = (alpha.sum(1) + 1) / alpha.min(1, initial=1, where=alpha > 0)
    return is_smooth & ~is_constant & (span < MAX_ALPHA_SPAN)
