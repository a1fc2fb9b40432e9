"""For type checkers: a result comes in the same kind of container as the input."""

from collections.abc import Callable
from typing import Concatenate, Protocol, TypedDict, cast, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from pandas import DataFrame, Series
lazy from torch import Tensor

type Reals = NDArray[np.floating]
type RowValues = Reals | Series[float] | Tensor
"""One value for each row, in the same kind of container as the input."""


class Options(TypedDict, total=False):
    """The keywords that every function of α takes."""

    head: str | None
    dim: int | None
    workers: int | None


class RowwiseFunction[**Rest](Protocol):
    @overload
    def __call__(self, alpha: Tensor, *args: Rest.args, **kwargs: Rest.kwargs) -> Tensor: ...
    @overload
    def __call__(
        self, alpha: DataFrame, *args: Rest.args, **kwargs: Rest.kwargs
    ) -> Series[float]: ...
    @overload
    def __call__(self, alpha: ArrayLike, *args: Rest.args, **kwargs: Rest.kwargs) -> Reals: ...


def preserve_container_type[**Rest](
    function: Callable[Concatenate[ArrayLike, Rest], object],
) -> RowwiseFunction[Rest]:
    """Changes nothing at run time."""
    return cast(RowwiseFunction[Rest], function)
