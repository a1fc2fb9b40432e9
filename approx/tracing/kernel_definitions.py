"""Our compiled kernels cannot be traced, so `approx.textbook` gives their meaning."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from approx import textbook
from approx.backends.calls import Call
from approx.backends.trace_hook import trace_hook
from approx.graph.nodes import TraceError
from approx.tracing.recorder import locate_caller

type Kernel = Callable[..., Sequence[Any]]
"""From its inputs to its results, as arrays of the library that is traced."""


@contextmanager
def intercept_kernels(
    replace_kernel: Callable[[str, Kernel, Kernel | None, Sequence[object]], Sequence[object]],
) -> Iterator[None]:
    """Pass the name, the kernel, the definition and the inputs of each call to `replace_kernel`."""

    def handle_call(call: Call, compute: Kernel, inputs: Sequence[object]) -> Sequence[object]:
        names = [option.replace("-", "_") for option in call.options]
        if call.family_name == "logistic":
            # A quadrature, which has no closed form.
            return replace_kernel("approx.logistic's integral", compute, None, inputs)
        if not all(hasattr(textbook, name) for name in names):
            problem = (
                f"evibald's {call.family_name} cannot be traced; expected one of approx.textbook"
            )
            raise TraceError(problem, locate_caller())

        def compute_definitions(first: Any, *others: object) -> list[object]:
            alpha = textbook.to_alpha(first, call.head) if call.head else first
            return [getattr(textbook, name)(alpha, *others) for name in names]

        return replace_kernel(", ".join(names), compute, compute_definitions, inputs)

    outer, trace_hook.handler = trace_hook.handler, handle_call
    try:
        yield
    finally:
        trace_hook.handler = outer
