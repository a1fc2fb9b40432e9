"""Whether a function takes NumPy arrays, torch tensors or JAX arrays, and in which dtype."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike
lazy import torch

from approx.backends.conversion import copy_to_host, is_jax_array, is_tensor
from approx.backends.validation import Floats
from approx.graph.nodes import RealArray
from approx.interpreters.source_code import Library
from approx.tracing.jax_arrays import make_jax_array, round_to_jax_dtype
from approx.tracing.structures import list_leaves
from approx.tracing.trace import call_on_copies

type DType = DTypeLike | torch.dtype | None
"""Of any of the libraries, or its name."""

WIDE_RANGE = (1e-12, 1e12)
"""Of the α that a check tries by default."""


class Format(NamedTuple):
    """A floating-point format, with the relative error and the range of α that suit it."""

    epsilon: float
    tiny: float
    largest: float
    rtol: float
    alpha_range: tuple[float, float] = WIDE_RANGE
    flushes_subnormals: bool = False

    @property
    def underflow_threshold(self) -> float:
        """Below it, an intermediate value that underflows can change a result's last digit."""
        return self.tiny / self.epsilon if self.flushes_subnormals else self.tiny


def _make_format(dtype: type[np.floating], rtol: float) -> Format:
    limits = np.finfo(dtype)
    return Format(float(limits.eps), float(limits.tiny), float(limits.max), rtol)


FORMATS = {
    "float64": _make_format(np.float64, 1e-10),
    "float32": _make_format(np.float32, 1e-5),
    # A hundred classes can then be summed.
    "float16": _make_format(np.float16, 1e-2)._replace(alpha_range=(1e-3, 500)),
    "bfloat16": _make_format(np.float32, 5e-2)._replace(epsilon=2.0**-7, largest=255 * 2.0**120),
}


class Container(NamedTuple):
    """The library and the dtype of a function's arguments."""

    dtype: str
    library: Library = "numpy"

    @property
    def is_torch(self) -> bool:
        return self.library == "torch"

    @property
    def format(self) -> Format:
        if self.library == "jax" and self.dtype != "float16":
            return FORMATS[self.dtype]._replace(flushes_subnormals=True)
        return FORMATS[self.dtype]

    def with_dtype(self, dtype: str | None) -> Container:
        return self if dtype is None else self._replace(dtype=dtype)

    def convert(self, values: RealArray) -> Any:
        """Floats are rounded to the dtype; integers stay as they are."""
        is_float = values.dtype.kind == "f"
        if self.library == "jax":
            return make_jax_array(round_to_jax_dtype(values, self.dtype))
        if self.is_torch:
            dtype = getattr(torch, self.dtype) if is_float else None
            return torch.tensor(values.copy(), dtype=dtype)
        with np.errstate(over="ignore"):
            return values.astype(self.dtype) if is_float else values

    def evaluate(self, function: Callable[..., object], *arguments: RealArray) -> Floats:
        """The function's result in float64, whichever library it is written in."""
        result = call_on_copies(function, list(map(self.convert, arguments)))
        return np.asarray(copy_to_host(result), np.float64)

    def round_values(self, values: RealArray) -> RealArray:
        if values.dtype.kind == "f" and self.library == "jax":
            return round_to_jax_dtype(values, self.dtype).astype(values.dtype)
        if values.dtype.kind != "f" or self.dtype == "float64":
            return values
        return copy_to_host(self.convert(values)).astype(values.dtype)


def parse_dtype(dtype: DType) -> tuple[str | None, Library | None]:
    """The format's name and the library that `dtype` belongs to, where it gives them."""
    if dtype is None:
        return None, None
    library: Library | None = "jax" if type(dtype).__module__.startswith("jax.") else None
    with suppress(TypeError):
        if str(dtype).startswith("torch."):
            name, library = str(dtype).removeprefix("torch."), "torch"
        else:
            name = "bfloat16" if dtype == "bfloat16" else np.dtype(cast(DTypeLike, dtype)).name
        if name in FORMATS:
            return name, library
    raise ValueError(f"dtype must be one of {', '.join(FORMATS)}; got {dtype}")


def detect_library(tree: object) -> Library | None:
    """The library of the arrays in `tree`, unless they are all NumPy's."""
    leaves = list_leaves(tree)
    if any(map(is_jax_array, leaves)):
        return "jax"
    return "torch" if any(map(is_tensor, leaves)) else None


def probe_function(function: Callable[..., object], arguments: Sequence[object]) -> object:
    """Call it on arrays that may be of another library.

    JAX would warn of their float64. Its 64-bit mode, unlike a warning filter, is local to a thread.
    """
    is_foreign = "jax" in sys.modules and detect_library(arguments) != "jax"
    with sys.modules["jax"].enable_x64(True) if is_foreign else nullcontext():
        return call_on_copies(function, arguments)


def detect_container(
    function: Callable[..., object],
    sample: Sequence[RealArray],
    dtype: DType = None,
    library: Library | None = None,
    needs_gradient: bool = False,
) -> Container:
    """The first container on which the function runs; the first candidate if it runs on none."""
    name, dtype_library = parse_dtype(dtype)

    def list_candidates() -> Iterator[Container]:
        required, names = dtype_library or library, [name] if name else ["float64", "float32"]
        if not (required or needs_gradient or name == "bfloat16"):
            yield Container(names[0], "numpy")
        if required != "jax":
            yield from (Container(x, "torch") for x in names)
        if required != "torch" and "jax" in sys.modules:
            yield from (Container(x, "jax") for x in names)

    working = []
    for container in list_candidates():
        with suppress(Exception):
            result = probe_function(function, list(map(container.convert, sample)))
            # A function that converts its arguments can be traced only in its own library.
            if detect_library(result) in (None, container.library):
                return container
            working.append(container)
    return working[0] if working else next(list_candidates())
