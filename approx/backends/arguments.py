"""Validate a call's arguments, and convert them to one kind of array with the classes last."""

import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
lazy import torch

from approx.backends.conversion import copy_to_host, is_dask_array, is_tensor, move_axis
from approx.backends.validation import as_real_array, check_classes
lazy from approx.backends.torch.tensors import convert_like


def resolve_class_axis(axis: int, dim: int | None) -> int:
    if dim is not None and axis not in (-1, dim):
        raise ValueError(
            f"`dim` is another name for `axis`, so pass only one; got dim={dim} and axis={axis}"
        )
    return axis if dim is None else dim


def prepare_inputs(
    alpha: ArrayLike, axis: int, second: ArrayLike | None, labels: ArrayLike | None
) -> list[Any]:
    """Return α, then `second` or `labels` if there is one: all tensors, Dask or NumPy arrays."""
    if is_dask_array(alpha):
        dask = sys.modules["dask.array"]
        second, labels = (None if x is None else dask.asarray(x) for x in (second, labels))
        return _broadcast_inputs(np, alpha, axis, second, labels)
    if not is_tensor(alpha):
        alpha = as_real_array(alpha)
        if not is_tensor(second):
            second, labels = (
                None if x is None else as_real_array(copy_to_host(x)) for x in (second, labels)
            )
            return _broadcast_inputs(np, alpha, axis, second, labels)
        alpha = convert_like(alpha, second)
    return _broadcast_inputs(
        torch, alpha, axis, _convert_to_tensor(second, alpha), _convert_to_tensor(labels, alpha)
    )


def _convert_to_tensor(values: ArrayLike | None, alpha: torch.Tensor) -> torch.Tensor | None:
    if values is None:
        return None
    is_convertible = is_tensor(values) or isinstance(values, int | float)
    return convert_like(values if is_convertible else as_real_array(values), alpha)


def _broadcast_inputs(
    library: ModuleType, alpha: Any, axis: int, second: Any, labels: Any
) -> list[Any]:
    """Move the class axis last, and give the inputs the same batch shape."""
    inputs = [alpha]
    if second is not None:
        # One number for each class goes along the class axis, wherever that is.
        if second.ndim == 1 and alpha.ndim > 1:
            second = move_axis(second[(None,) * (alpha.ndim - 1)], -1, axis)
        shape = library.broadcast_shapes(alpha.shape, second.shape)
        axis -= alpha.ndim * (axis >= 0)
        inputs = [library.broadcast_to(x, shape) for x in (alpha, second)]
    if axis != -1:
        inputs = [move_axis(x, axis, -1) for x in inputs]
    check_classes(inputs[0])
    if labels is None:
        return inputs
    if labels.shape != inputs[0].shape[:-1]:
        raise ValueError(
            "labels must be one class number for each row, in the shape "
            f"{tuple(inputs[0].shape[:-1])}; got {tuple(labels.shape)}"
        )
    return [*inputs, labels[..., None]]


def get_shared_index(frame: Any, axis: int, second: Any, labels: object) -> Any:
    """Return a DataFrame's index of samples, which the other inputs must share if they have one."""
    index, classes = frame.axes if axis in (1, -1) else frame.axes[::-1]
    for name, other, expected_axes in (
        ("beta", second, frame.axes if np.ndim(second) == 2 else [classes]),
        ("labels", labels, [index]),
    ):
        pairs = zip(expected_axes, getattr(other, "axes", ()), strict=False)
        if not all(expected.equals(actual) for expected, actual in pairs):
            raise ValueError(
                f"{name} and alpha are indexed differently; align them, or pass `.to_numpy()` to "
                "pair them by position"
            )
    return index
