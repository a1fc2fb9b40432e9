"""A hook that lets a tracer intercept our compiled kernels, which it cannot trace."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from approx.backends.calls import Call

type Handler = Callable[[Call, Callable[..., Sequence[Any]], Sequence[Any]], Sequence[Any]]


class TraceHook(threading.local):
    """During a trace, `handler` gets each call, a function that computes it, and its inputs."""

    handler: Handler | None = None


trace_hook = TraceHook()
