"""Recognize tensors and Dask arrays without importing their libraries, and convert them."""

from typing import Any, TypeIs

import numpy as np
lazy from torch import Tensor

from approx.backends.validation import is_instance


def is_tensor(value: object) -> TypeIs[Tensor]:
    return is_instance(value, "torch", "Tensor")


def is_jax_array(value: object) -> bool:
    return is_instance(value, "jax", "Array")


def is_dask_array(value: object) -> bool:
    return is_instance(value, "dask.array", "Array")


def copy_to_host(values: Any) -> Any:
    """Convert a tensor or a JAX array on any device to NumPy. Other values pass through."""
    # NumPy has no bfloat16.
    if is_jax_array(values):
        return np.asarray(values, np.float32 if values.dtype.name == "bfloat16" else None)
    if not is_tensor(values):
        return values
    is_narrow = values.is_floating_point() and values.itemsize < 4
    return (values.float() if is_narrow else values).numpy(force=True)


def move_axis(
    values: Any, source: int | tuple[int, ...], destination: int | tuple[int, ...]
) -> Any:
    """As `np.moveaxis`. Tensors use `movedim`, since `moveaxis` has no rule for `vmap`."""
    if is_tensor(values):
        return values.movedim(source, destination)  # type: ignore[arg-type]
    return np.moveaxis(values, source, destination)
