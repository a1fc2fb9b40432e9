"""Views and in-place updates, as gathers from and scatters into the node that memory holds."""

import math
from typing import NamedTuple

import numpy as np

from approx.graph.indexing import Indices
from approx.graph.nodes import Node, Shape
from approx.graph.primitives import broadcast, flatten, gather, make_full, scatter


class StridedLayout(NamedTuple):
    """Where an array lies in a buffer, in elements."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]

    def compute_offsets(self) -> Indices:
        offsets = np.array(self.offset, np.int64)
        for length, stride in zip(self.shape, self.strides, strict=True):
            offsets = offsets[..., None] + stride * np.arange(length)
        return offsets


class Buffer:
    """The contents of `size` elements of memory. `version` counts the writes to it."""

    def __init__(self, size: int, layout: StridedLayout, node: Node) -> None:
        self.size, self.version = size, 0
        self.layout, self.contents = layout, node
        self.views = {layout: node}

    def read(self, layout: StridedLayout) -> Node:
        if layout not in self.views:
            self.views[layout] = gather(self._flatten_contents(), layout.compute_offsets())
        return self.views[layout]

    def write(self, layout: StridedLayout, node: Node) -> None:
        node = broadcast(node, layout.shape)
        if math.prod(layout.shape) == self.size:
            self.layout, self.contents = layout, node
        else:
            self.contents = scatter(self._flatten_contents(), layout.compute_offsets(), node)
            self.layout = StridedLayout(0, (self.size,), (1,))
        self.views = {layout: node}
        self.version += 1

    def _flatten_contents(self) -> Node:
        """The contents in the order of memory."""
        offsets = self.layout.compute_offsets()
        if np.array_equal(offsets.ravel(), np.arange(self.size)):
            return flatten(self.contents)
        return scatter(make_full((self.size,), 0, self.contents.dtype), offsets, self.contents)
