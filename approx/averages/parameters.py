"""Binding, validating and broadcasting a distribution's parameters."""

import inspect
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from approx.backends.conversion import copy_to_host, is_tensor
from approx.backends.trace_hook import trace_hook
from approx.backends.validation import (
    Floats,
    InvalidAlphaError,
    as_real_array,
    check_classes,
    is_instance,
)
from approx.graph.nodes import TraceError
from approx.tracing.recorder import locate_caller

COVARIANCE_RTOL = 1e-6
"""Allows for the rounding of a covariance matrix that was computed in float32."""


class NumericalTraceError(TraceError):
    """A traced function called an expectation or an expansion."""


class Constraint(NamedTuple):
    """The valid values of a parameter."""

    ndim: int
    description: str
    is_valid: Callable[[Floats], NDArray[np.bool_]]
    """Maps finite parameters, with one leading axis, to one flag each."""


def _is_covariance(matrices: Floats) -> NDArray[np.bool_]:
    deviations = np.sqrt(np.abs(np.diagonal(matrices, 0, 1, 2))).clip(1e-150)
    correlations = matrices / deviations[:, None] / deviations[..., None]
    is_symmetric = (abs(correlations - correlations.mT) <= COVARIANCE_RTOL).all((1, 2))
    eigenvalues = np.linalg.eigvalsh(correlations.clip(-2, 2))
    return is_symmetric & (eigenvalues[:, 0] >= -COVARIANCE_RTOL * eigenvalues[:, -1])


CONSTRAINTS = {
    "real": Constraint(0, "finite", np.isfinite),
    "positive": Constraint(0, "finite and positive", lambda x: x > 0),
    "non-negative": Constraint(0, "finite and non-negative", lambda x: x >= 0),
    "vector": Constraint(1, "finite", lambda x: np.isfinite(x).all(1)),
    "alpha": Constraint(1, "finite and positive", lambda x: (x > 0).all(1)),
    "covariance": Constraint(2, "finite, symmetric and positive semi-definite", _is_covariance),
}


class ParameterBatch(NamedTuple):
    """Broadcast parameters, each flattened to one leading axis."""

    arrays: list[Floats]
    shape: tuple[int, ...]
    arguments: Mapping[str, Any]
    """As the caller passed them, by name."""

    def format_row(self, index: int) -> str:
        return ", ".join(
            f"{name} = {reprlib.repr(array[index].tolist())}"
            for name, array in zip(self.arguments, self.arrays, strict=True)
        )

    def convert_result(self, values: Floats, name: str) -> Any:
        """Restore the batch shape, and the container of the arguments."""
        result = values.reshape(self.shape + values.shape[1:])[()]
        for argument in self.arguments.values():
            if is_tensor(argument):
                return argument.detach().double().new_tensor(result)
            is_frame = is_instance(argument, "pandas", "DataFrame")
            is_series = is_instance(argument, "pandas", "Series")
            if (is_frame or is_series) and self.shape == result.shape == argument.shape[:1]:
                frame = argument.to_frame() if is_series else argument
                return frame.iloc[:, :0].assign(**{name: result})[name]
        return result


def build_signature(names: Sequence[str]) -> inspect.Signature:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(name, kind) for name in names])


def bind_parameters(
    constraints: Mapping[str, str], args: Sequence[object], kwargs: Mapping[str, object]
) -> ParameterBatch:
    if trace_hook.handler:
        problem = "an expectation or expansion is numerical, and has no exact value"
        raise NumericalTraceError(problem, locate_caller())
    try:
        arguments = build_signature(list(constraints)).bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"expected the parameters {', '.join(constraints)}; {error}") from None
    arrays = {
        name: as_real_array(copy_to_host(x)).astype(np.float64) for name, x in arguments.items()
    }
    batch_shapes, event_shapes = zip(
        *(_validate_parameter(name, constraints[name], array) for name, array in arrays.items()),
        strict=True,
    )
    shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
    if len({length for shape in event_shapes for length in shape}) > 1:
        raise ValueError(f"the parameters must have the same dimension; got the shapes {shapes}")
    try:
        shape = np.broadcast_shapes(*batch_shapes)
    except ValueError:
        raise ValueError(f"the parameters must broadcast; got the shapes {shapes}") from None
    flattened = [
        np.broadcast_to(array, shape + event_shape).reshape(-1, *event_shape)
        for array, event_shape in zip(arrays.values(), event_shapes, strict=True)
    ]
    return ParameterBatch(flattened, shape, arguments)


def _validate_parameter(
    name: str, kind: str, array: Floats
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the batch shape and the shape of one parameter."""
    constraint = CONSTRAINTS[kind]
    if kind == "alpha":
        check_classes(array)
    split = array.ndim - constraint.ndim
    batch_shape, event_shape = array.shape[:split], array.shape[split:]
    if split < 0 or len(set(event_shape)) > 1 or 0 in event_shape:
        expected = ", ".join(["...", *"d" * constraint.ndim])
        raise ValueError(f"{name} must have the shape ({expected}); got {array.shape}")
    rows = array.reshape(-1, *event_shape)
    is_finite = np.isfinite(rows).all(tuple(range(1, rows.ndim)))
    is_valid = constraint.is_valid(np.nan_to_num(rows, posinf=0, neginf=0)) & is_finite
    if is_valid.all():
        return batch_shape, event_shape
    row = int(is_valid.argmin())
    if kind == "alpha":
        column = int(((rows[row] > 0) & (rows[row] < np.inf)).argmin())
        problem = f"{name} is {rows[row, column]}; it must be {constraint.description}"
        raise InvalidAlphaError(row, problem, column)
    index = ", ".join(map(str, np.unravel_index(row, batch_shape)))
    location = f" at index {index}" if index else ""
    raise ValueError(f"{name} must be {constraint.description}; got {rows[row].tolist()}{location}")
