"""Validation of a user's arrays, tensors and frames, and alignment of their rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from approx.backends.conversion import copy_to_host
from approx.backends.validation import as_real_array, is_instance

CHANNEL_COUNTS = (1, 3, 4)


def convert_to_array(x: object) -> NDArray[Any]:
    """Convert a tensor or a column of vectors to an array, with NaN for masked values."""
    if hasattr(x, "toarray"):
        raise ValueError(
            f"got a sparse {type(x).__name__}; make it dense, as by .toarray() or an SVD"
        )
    array = np.asarray(copy_to_host(x))
    if array.dtype.kind == "O":
        return as_real_array(array.tolist() if array.ndim == 1 else array)
    return as_real_array(x) if np.ma.is_masked(x) else array


def check_inputs(x: ArrayLike, row_name: str = "sample") -> NDArray[Any]:
    """Return a finite table, or channels-first images. Errors refer to a row as `row_name`."""
    inputs = convert_to_array(x)
    if inputs.dtype.kind not in "biuf" or not 2 <= inputs.ndim <= 4 or inputs.size == 0:
        raise ValueError(
            f"the {row_name}s must be a table or images of numbers; "
            f"got dtype {inputs.dtype} and shape {inputs.shape}"
        )
    if inputs.dtype.kind == "f" and not np.isfinite([inputs.min(), inputs.max()]).all():
        finite = np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)
        require_rows(finite, row_name, "holds a NaN or an infinity")
    is_channels_last = inputs.shape[-1] in CHANNEL_COUNTS and inputs.shape[1] not in CHANNEL_COUNTS
    if inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4 and is_channels_last:
        inputs = inputs.transpose(0, 3, 1, 2)
    return np.ascontiguousarray(inputs, inputs.dtype.newbyteorder("="))


def align_rows(first: Any, second: Any, description: str) -> Any:
    """Return `second`, reordered to match `first` if both have a pandas index.

    A range from 0 may be pandas' default index, so it is not used for alignment.
    """
    if not (_has_index(first) and _has_index(second)) or len(first) != len(second):
        return second
    expected, actual = first.index, second.index
    if expected.equals(actual):
        return second
    is_default = any(np.array_equal(index, np.arange(len(index))) for index in (expected, actual))
    is_reordering = actual.is_unique and expected.is_unique and expected.isin(actual).all()
    if is_reordering and not is_default:
        return second.loc[expected]
    if is_default and not is_reordering:
        return second
    problem = "their index in another order" if is_reordering else "different indexes"
    raise ValueError(
        f"the {description} have {problem}; pair them by index with .loc, or by position "
        "with .to_numpy()"
    )


def require_rows(is_valid: NDArray[np.bool_], row_name: str, problem: str) -> None:
    if not is_valid.all():
        raise ValueError(f"{row_name} {is_valid.argmin()} {problem}")


def _has_index(value: object) -> bool:
    return is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame")
