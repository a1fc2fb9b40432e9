"""Concatenation of a table's blocks into one array, without holding two copies."""

import numpy as np
import pandas as pd

from approx.backends.containers import Reals

SLAB_CELLS = 1 << 24
"""The allocator returns freed arrays of this size to the operating system immediately."""


class RowAccumulator:
    """With `compact`, a float64 table larger than a slab is centred, scaled and cast to float32."""

    def __init__(self, compact: bool) -> None:
        self._compact = compact
        self._blocks, self._slabs = list[Reals](), list[Reals]()
        self._scaling: tuple[Reals, Reals] | None = None

    def append(self, block: Reals) -> None:
        self._blocks.append(block)
        if sum(part.size for part in self._blocks) >= SLAB_CELLS:
            slab = _concatenate_blocks(self._blocks)
            if self._compact and slab.dtype == np.float64 and not self._slabs:
                self._scaling = _estimate_centre_and_scale(slab)
            self._slabs.append(self._rescale_slab(slab))

    def concatenate(self) -> Reals:
        if self._blocks:
            self._slabs.append(self._rescale_slab(_concatenate_blocks(self._blocks)))
        return self._slabs.pop() if len(self._slabs) == 1 else _concatenate_blocks(self._slabs)

    @np.errstate(over="ignore")
    def _rescale_slab(self, slab: Reals) -> Reals:
        if self._scaling is None:
            return slab
        slab = slab.astype(np.float64, copy=False)
        slab -= self._scaling[0]
        slab /= self._scaling[1]
        return slab if np.isinf(compacted := slab.astype(np.float32)).any() else compacted


def _estimate_centre_and_scale(slab: Reals) -> tuple[Reals, Reals]:
    """Centring preserves differences between large values, such as times, in float32."""
    sample = pd.DataFrame(slab[:: len(slab) // 1000 + 1])
    centre = sample.median().fillna(0).to_numpy()
    scale = (sample - centre).abs().max().fillna(0).to_numpy()
    return centre, np.where(scale, scale, 1)


def _concatenate_blocks(blocks: list[Reals]) -> Reals:
    """Concatenate `blocks`, and remove each from the list once it is copied."""
    stop, dtype = sum(map(len, blocks)), np.result_type(*{block.dtype for block in blocks})
    result = np.empty((stop, blocks[0].shape[1]), dtype)
    while blocks:
        block = blocks.pop()
        result[stop - len(block) : stop] = block
        stop -= len(block)
    return result
