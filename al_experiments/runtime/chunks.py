"""Chunked evaluation over a tensor's rows."""

from collections.abc import Callable

from torch import Tensor


def map_chunks(function: Callable[[Tensor], Tensor], rows: Tensor, size: int) -> Tensor:
    """Apply `function`, which returns one result per row, to chunks of `size` rows.

    Each result is copied into one output tensor immediately. A list of small results would fragment
    the heap between freed intermediates, by gigabytes for a large pool.
    """
    first = function(rows[:size])
    if len(rows) <= size:
        return first
    if len(first) != size:
        raise ValueError(
            f"the model gave {len(first)} results for {size} rows; expected one for each"
        )
    results = first.new_empty(len(rows), *first.shape[1:])
    results[:size] = first
    for start in range(size, len(rows), size):
        results[start : start + size] = function(rows[start : start + size])
    return results
