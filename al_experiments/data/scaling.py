"""Standardised inputs, prepared once for all the runs of a study."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from al_experiments.data.datasets import Dataset
from al_experiments.runtime.randomness import Purpose, Streams
from approx.backends.threads import CORES, map_in_threads, split_range

BLOCK_ELEMENTS = 1 << 18
DTYPES = {"bfloat16": torch.bfloat16, "float64": torch.float64}


@dataclass(frozen=True, eq=False)
class PreparedData:
    """Flat inputs in the dtype of the products, as arrays that worker processes can share.

    bfloat16 is held as int16. `held_out` is the validation or the test set.
    """

    pool: NDArray[Any]
    pool_labels: NDArray[np.int64]
    held_out: NDArray[Any]
    held_out_labels: NDArray[np.int64]
    sample_shape: tuple[int, ...]
    classes: int
    pool_rows: NDArray[np.intp]
    """Each pool sample's row in the training set."""


def convert_to_tensor(array: NDArray[np.number], device: str = "cpu") -> Tensor:
    # Shared arrays are read-only, which torch warns of; nothing writes to them.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        moved = torch.from_numpy(array).to(device)
    return moved.view(torch.bfloat16) if array.dtype == np.int16 else moved


def prepare_data(dataset: Dataset, validation_size: int, precision: str) -> PreparedData:
    """Standardise by the pool's statistics. A validation split replaces the test set entirely."""
    inputs, labels = dataset.train_inputs, dataset.train_labels
    held_out, held_out_labels = dataset.test_inputs, dataset.test_labels
    in_pool = create_pool_mask(dataset, validation_size)
    if validation_size:
        held_out, held_out_labels = inputs[~in_pool], labels[~in_pool]
        inputs, labels = inputs[in_pool], labels[in_pool]
    scaling = Scaling.from_inputs(inputs)
    return PreparedData(
        scaling.standardise(inputs, precision),
        labels,
        scaling.standardise(held_out, precision),
        held_out_labels,
        inputs.shape[1:],
        dataset.classes,
        np.flatnonzero(in_pool),
    )


def create_pool_mask(dataset: Dataset, validation_size: int) -> NDArray[np.bool_]:
    """Return the mask of training rows outside the validation split, the same for all seeds."""
    generator = Streams(0).create_numpy_rng(Purpose.SPLIT)
    return generator.permutation(len(dataset.train_labels)) >= validation_size


class Scaling(NamedTuple):
    """Mean and standard deviation along axis 1: per channel of an image, per column of a table."""

    mean: NDArray[np.float64]
    std: NDArray[np.float64]

    @classmethod
    def from_inputs(cls, inputs: NDArray[np.number]) -> Self:
        axes = (0, *range(2, inputs.ndim))
        # Subtracting the first value avoids cancellation, and gives a constant exactly 0 variance.
        origin = inputs[(slice(1), slice(None), *[slice(1)] * (inputs.ndim - 2))].astype(np.float64)

        def compute_moments(block: slice) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
            offsets = inputs[block] - origin
            with np.errstate(over="ignore"):
                return offsets.sum(axes, keepdims=True), np.square(offsets).sum(axes, keepdims=True)

        sums, squares = np.sum(_map_blocks(compute_moments, inputs), axis=0)
        if not (is_finite := np.isfinite(squares)).all():
            raise ValueError(f"feature {is_finite.argmin() + 1} is too large to square; rescale it")
        count = inputs.size // origin.size
        std = np.sqrt((squares / count - (sums / count) ** 2).clip(min=0))
        return cls(origin + sums / count, np.where(std, std, 1.0))

    def standardise(
        self, inputs: NDArray[np.number], precision: str, copy: bool = True
    ) -> NDArray[np.number]:
        """Return flat rows, with bfloat16 viewed as int16. In place if not `copy`."""
        dtype = DTYPES.get(precision, torch.float32)
        is_reused = not copy and inputs.flags.writeable and f"torch.{inputs.dtype}" == str(dtype)
        result = torch.from_numpy(inputs) if is_reused else torch.empty(inputs.shape, dtype=dtype)

        def fill_block(block: slice) -> None:
            centred = inputs[block] - self.mean
            result[block] = torch.from_numpy(np.divide(centred, self.std, out=centred))

        _map_blocks(fill_block, inputs)
        flat = result.flatten(1)
        return (flat.view(torch.int16) if precision == "bfloat16" else flat).numpy()


def _map_blocks[T](function: Callable[[slice], T], inputs: NDArray[np.number]) -> list[T]:
    step = max(1, BLOCK_ELEMENTS // inputs[0].size)
    return map_in_threads(function, split_range(len(inputs), step), min(CORES, 4))
