"""The density of a one-dimensional integral, as a function of the coordinate t."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from approx.averages.panels import compute_nodes
from approx.backends.validation import Floats
from approx.graph.indexing import Indices

MAX_FACTORISED_RADIUS = 256
"""On a wider panel, the exponential of the width would overflow."""


@dataclass(frozen=True)
class Weight:
    """Unnormalised densities of the coordinate t, one for each integral."""

    center: Floats
    scale: Floats
    log_weight: Callable[..., Floats]
    """`log_weight(t − center, *coefficients)`, which is 0 at the center."""
    coefficients: Sequence[Floats]
    panel_log_weight: Callable[..., Floats] | None = None
    """Optionally, a faster `log_weight` at the nodes of panels, from their offsets and radii."""

    def select(self, rows: Indices) -> Self:
        return replace(
            self,
            center=self.center[rows],
            scale=self.scale[rows],
            coefficients=[array[rows] for array in self.coefficients],
        )

    def evaluate(self, offsets: Floats, rows: Indices) -> Floats:
        """`offsets` has a row for each element of `rows`."""
        logs = self.log_weight(offsets, *(x[rows, None] for x in self.coefficients))
        return np.exp(logs, out=logs)

    def evaluate_panels(self, offsets: Floats, radii: Floats, rows: Indices) -> Floats:
        if self.panel_log_weight is None or radii.max() > MAX_FACTORISED_RADIUS:
            return self.evaluate(compute_nodes(offsets, radii), rows)
        logs = self.panel_log_weight(offsets, radii, *(x[rows] for x in self.coefficients))
        return np.exp(logs, out=logs)
