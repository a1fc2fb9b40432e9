"""Conversion of inputs to real arrays, and the validation of α."""

import sys
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float64]


class InvalidAlphaError(ValueError):
    """A row that is not a Dirichlet parameter vector.

    Attributes
    ----------
    row : int or tuple of int
        Its index, without the class axis.
    problem : str
        What is wrong with it.
    column : int or None
        The class at fault, if one is.
    """

    def __init__(self, row: int | tuple[int, ...], problem: str, column: int | None = None) -> None:
        super().__init__(row, problem, column)
        self.row, self.problem, self.column = row, problem, column

    def __str__(self) -> str:
        location = "" if self.column is None else f", class {self.column}"
        return f"row {self.row}{location}: {self.problem}"


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: a value of the class implies that it is loaded."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def as_real_array(values: object) -> NDArray[Any]:
    """View the input as an array of real numbers, with NaN for missing values."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        # asarray would expose the hidden values.
        values = np.ma.filled(values.astype(np.float64), np.nan)
    elif not isinstance(values, np.ndarray) and is_instance(values, "pandas", "DataFrame"):
        values = _convert_frame(values)
    array = np.asarray(values)
    if array.dtype.kind == "O":
        is_missing = sys.modules["pandas"].isna(array) if "pandas" in sys.modules else False
        return np.where(is_missing, np.nan, array).astype(np.float64)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"expected real numbers, but got values of dtype {array.dtype}")
    return array


def _convert_frame(frame: Any) -> NDArray[Any]:
    is_text = sys.modules["pandas"].api.types.is_string_dtype
    for position, (name, dtype) in enumerate(frame.dtypes.items()):
        is_mixed = dtype == np.dtype(object) and not is_text(frame.iloc[:, position])
        if dtype.kind not in "biuf" and not is_mixed:
            raise TypeError(f"column {name!r} has dtype {dtype}; pass only columns of numbers")
    if all(isinstance(dtype, np.dtype) for dtype in frame.dtypes):
        return frame.to_numpy()
    return frame.to_numpy(np.float64, na_value=np.nan)


def check_classes(alpha: Any) -> None:
    """Reject an array or tensor whose last axis has fewer than two classes."""
    if alpha.ndim == 0:
        raise ValueError(f"alpha must have an axis of classes, but is the scalar {alpha.item()}")
    if alpha.shape[-1] < 2:
        first = alpha[(0,) * (alpha.ndim - 1)].tolist() if all(alpha.shape[:-1]) else []
        problem = f"alpha needs at least 2 classes, but is {first} (shape {tuple(alpha.shape)})"
        raise InvalidAlphaError(0, problem)


def find_valid_rows(rows: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(((rows >= 0) & (rows < np.inf)).all(axis=1) & rows.any(axis=1))


def validate_alpha(alpha: ArrayLike, axis: int) -> Floats:
    """Return α in float64 with the classes last, or raise for its first invalid row."""
    array = as_real_array(alpha).astype(np.float64)
    array = np.moveaxis(array, axis, -1) if array.ndim else array
    check_classes(array)
    rows = array.reshape(-1, array.shape[-1])
    if not (is_valid := find_valid_rows(rows)).all():
        first = int(is_valid.argmin())
        raise_invalid_alpha(unravel_row_index(first, array.shape[:-1]), rows[first])
    return array


def unravel_row_index(position: int, batch_shape: tuple[int, ...]) -> int | tuple[int, ...]:
    index = tuple(int(i) for i in np.unravel_index(position, batch_shape or (1,)))
    return index[0] if len(index) == 1 else index


def raise_invalid_alpha(row: int | tuple[int, ...], alpha: NDArray[Any]) -> NoReturn:
    if not alpha.any():
        raise InvalidAlphaError(row, "alpha is 0 in every class; at least one must be positive")
    column = int(((alpha >= 0) & (alpha < np.inf)).argmin())
    problem = f"alpha is {alpha[column]!s}; it must be finite and non-negative"
    raise InvalidAlphaError(row, problem, column)
