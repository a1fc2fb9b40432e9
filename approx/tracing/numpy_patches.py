"""NumPy's constructors, which do not dispatch, for the Python code of a thread that is tracing.

Without this `np.asarray(x)` and `np.zeros(n)[:] = x` would both leave the trace. Other threads and
compiled code get NumPy's own functions.
"""

import dis
import functools
import gc
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import CellType, ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import linalg, special

from approx.tracing.numpy_array import TracedArray, find_traced_arrays, strip_tracing
from approx.tracing.numpy_rules import SCIPY_RULES

if TYPE_CHECKING:
    from approx.tracing.numpy_tracer import NumpyTracer

CONVERTERS = ("asarray", "asanyarray", "ascontiguousarray", "asfortranarray", "array")
CONSTRUCTORS = ("zeros", "ones", "empty", "full", "eye", "arange")
LIKE_CONSTRUCTORS = ("zeros_like", "ones_like", "empty_like")
LOAD_ATTR = dis.opmap["LOAD_ATTR"]


class _ThreadState(threading.local):
    tracer: NumpyTracer | None = None


_state, _lock = _ThreadState(), threading.Lock()
_active_traces: list[object] = []
_patched_namespaces: dict[int, dict[str, object]] = {}


def _get_active_tracer(module_name: str) -> NumpyTracer | None:
    tracer = _state.tracer
    is_ours = module_name.startswith(("approx.tracing", "approx.interpreters", "approx.graph"))
    return None if tracer is None or tracer.recorder.is_paused or is_ours else tracer


def _make_patch(name: str, original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def call_patched(*args: object, **options: object) -> object:
        caller = sys._getframe(1).f_globals.get("__name__") or ""
        if (tracer := _get_active_tracer(caller)) is None:
            return original(*args, **options)
        if name in CONVERTERS and args and find_traced_arrays(args[0]):
            return tracer.apply_conversion(
                lambda x: original(x, *args[1:], **options), args[0], name
            )
        if caller.startswith("numpy.") and (name in CONVERTERS or not tracer.numpy_call_depth):
            # NumPy's own code needs a traced array only as the result of a call on one.
            return original(*args, **options)
        fill_value = args[1] if args[1:] else options.get("fill_value")
        if name == "full":
            args = *args[:1], *strip_tracing(args[1:])
            options = {k: strip_tracing(x) if k == "fill_value" else x for k, x in options.items()}
        with tracer.recorder.pause():
            values = original(*args, **options)
        if type(values) is not np.ndarray:
            return values
        if name == "full" and (find_traced_arrays(fill_value) or values.dtype.kind == "f"):
            return tracer.create_array(values, fill_value, name)
        is_view = values.base is not None or (args and values is args[0])
        if values.dtype.kind != "f" or (name in CONVERTERS and is_view):
            return values
        return tracer.create_array(values, math.nan if name.startswith("empty") else values, name)

    return call_patched


def _call_multigammaln(a: Any, d: Any) -> object:
    """SciPy's own passes a list to a ufunc, which makes it an untraced array."""
    original, tracer = ORIGINALS["multigammaln"], _state.tracer
    if tracer is None or not find_traced_arrays(a):
        return original(a, d)
    dimension = int(d)

    def define_terms(x: Any) -> list[object]:
        terms = (special.gammaln(x - j / 2) for j in range(dimension))
        return [sum(terms, dimension * (dimension - 1) / 4 * np.log(np.pi))]

    inputs = [tracer.apply_conversion(np.asarray, a, "asarray")]
    return tracer.replace_kernel(
        "multigammaln", lambda x: [original(x, dimension)], define_terms, inputs
    )[0]


def _make_dispatcher(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def dispatch_call(*args: object, **options: object) -> object:
        if arrays := find_traced_arrays((args, options)):
            return arrays[0].tracer.call_function(original, args, options)
        return original(*args, **options)

    return dispatch_call


def _call_cho_factor(a: object, lower: bool = False, *args: object, **options: object) -> object:
    """The other triangle, which SciPy leaves unspecified, is zero."""
    if not find_traced_arrays(a):
        return ORIGINALS["cho_factor"](a, lower, *args, **options)
    return PATCHES["cholesky"](a, lower), lower


def _call_cho_solve(c_and_lower: Any, b: object, *args: Any, **options: object) -> object:
    if not find_traced_arrays((c_and_lower, b)):
        return ORIGINALS["cho_solve"](c_and_lower, b, *args, **options)
    (factor, lower), solve = c_and_lower, PATCHES["solve_triangular"]
    return solve(factor, solve(factor, b, int(not lower), lower), int(lower), lower)


ORIGINALS = {name: getattr(np, name) for name in (*CONVERTERS, *CONSTRUCTORS, *LIKE_CONSTRUCTORS)}
NUMPY_PATCHES = {name: _make_patch(name, original) for name, original in ORIGINALS.items()}
SCIPY_PATCHES: dict[Callable[..., object], Callable[..., object]] = {
    **{function: _make_dispatcher(function) for function in SCIPY_RULES},
    special.multigammaln: _call_multigammaln,
    linalg.cho_factor: _call_cho_factor,
    linalg.cho_solve: _call_cho_solve,
}
ORIGINALS |= {function.__name__: function for function in SCIPY_PATCHES}
PATCHES: dict[str, Callable[..., object]] = NUMPY_PATCHES | {
    function.__name__: call_patched for function, call_patched in SCIPY_PATCHES.items()
}


class _TracingModule(ModuleType):
    """The class of the module `numpy` during a trace."""

    def __getattribute__(self, name: str) -> object:
        if name in NUMPY_PATCHES and _state.tracer is not None:
            # If compiled code asks, the innermost Python frame is in a call, not an attribute load.
            frame = sys._getframe(1)
            is_python = frame.f_code.co_code[frame.f_lasti] == LOAD_ATTR
            if is_python and _get_active_tracer(frame.f_globals.get("__name__") or ""):
                return NUMPY_PATCHES[name]
        return ModuleType.__getattribute__(self, name)


@contextmanager
def patch_constructors(tracer: NumpyTracer, function: Callable[..., object]) -> Iterator[None]:
    """A Python module that has imported a constructor by name gets a thread-aware wrapper."""
    inner = getattr(function, "function", function)
    function_globals = getattr(getattr(inner, "func", inner), "__globals__", {})
    outer, _state.tracer = _state.tracer, tracer
    with _lock:
        _active_traces.append(tracer)
        np.__class__ = _TracingModule
        for namespace in (*_find_importers(len(sys.modules)), function_globals):
            _patched_namespaces[id(namespace)] = namespace
            _swap_functions(namespace, ORIGINALS, PATCHES)
    try:
        yield
    finally:
        _state.tracer = outer
        with _lock:
            _active_traces.remove(tracer)
            if not _active_traces:
                np.__class__ = ModuleType
                while _patched_namespaces:
                    _swap_functions(_patched_namespaces.popitem()[1], PATCHES, ORIGINALS)


@functools.lru_cache(1)
def _find_importers(_module_count: int) -> list[dict[str, object]]:
    namespaces = (vars(x) for x in list(sys.modules.values()) if type(x) is ModuleType)
    return [
        namespace
        for namespace in namespaces
        if any(namespace.get(name) is original for name, original in ORIGINALS.items())
        and str(namespace.get("__file__") or ".py").endswith(".py")
        and namespace.get("__name__") not in ("numpy", "numpy._core.multiarray")
    ]


def _swap_functions(
    namespace: dict[str, object], old: Mapping[str, object], new: Mapping[str, object]
) -> None:
    for name, function in old.items():
        if namespace.get(name) is function:
            namespace[name] = new[name]


def replace_references(arrays: Sequence[TracedArray]) -> None:
    """Replace each array by its values in every mutable container and object that holds it."""
    ids = set(map(id, arrays))
    for holder in gc.get_referrers(*arrays):
        if holder is arrays or type(holder) is TracedArray:
            continue
        if isinstance(holder, functools._lru_cache_wrapper):
            holder.cache_clear()
        if isinstance(holder, CellType):
            holder.cell_contents = strip_tracing(holder.cell_contents)
            continue
        container = (
            holder if isinstance(holder, dict | list | deque) else getattr(holder, "__dict__", None)
        )
        if isinstance(container, dict | list | deque):
            items = container.items() if isinstance(container, dict) else enumerate(container)
            for key, item in list(items):
                if id(item) in ids:
                    container[key] = item.values
