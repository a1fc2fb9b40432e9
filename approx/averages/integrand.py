"""The user's f as a function of NumPy arrays, and the result of integrating it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from approx.backends.conversion import copy_to_host
from approx.backends.validation import Floats
from approx.tracing.containers import Container, detect_container
from approx.tracing.trace import call_on_copies

BLOCK_ELEMENTS, UNDERFLOW = 1 << 16, 1e-280
MAX_RELATIVE_ERROR = 0.1
"""Above this fraction of E|f|, an error estimate is itself unreliable."""


class Integrals(NamedTuple):
    """One element for each set of parameters. A failed integral is NaN, with an infinite error."""

    value: Floats
    error: Floats
    magnitude: Floats
    """E|f|, to which tolerances are relative."""

    def mark_failures(self) -> Integrals:
        is_valid = np.isfinite(self.value + self.magnitude) & (
            self.error <= MAX_RELATIVE_ERROR * self.magnitude + 2 * UNDERFLOW
        )
        return Integrals(*np.where(is_valid, self, [[np.nan], [np.inf], [np.nan]]))


@dataclass(frozen=True)
class Integrand:
    """Maps n samples to n values, whether f is written in NumPy or in torch."""

    function: Callable[..., Any]
    container: Container
    epsilon: float
    """The machine epsilon of f's argument or result, whichever is larger."""
    output_shape: tuple[int, ...] = ()
    """The shape of f's result for one sample."""
    scans: dict[Hashable, Any] = field(default_factory=dict)
    """A cache of the dense scans of f for narrow features."""

    @classmethod
    def from_function(cls, function: Callable[..., object], sample: Floats) -> Self:
        # The row count differs from the sample's length, so that a wrong reduction axis shows.
        samples = np.stack([sample] * (3 if np.size(sample) == 2 else 2))
        container = detect_container(function, [samples])
        result = np.asarray(copy_to_host(call_on_copies(function, [container.convert(samples)])))
        _require_shape(result.shape[:1], samples)
        result_epsilon = float(np.finfo(result.dtype).eps) if result.dtype.kind == "f" else 0
        epsilon = max(container.format.epsilon, result_epsilon)
        return cls(function, container, epsilon, result.shape[1:])

    def split_components(self) -> list[Self]:
        """One scalar integrand for each element of f's result."""
        if not self.output_shape:
            return [self]
        return [
            replace(
                self,
                function=lambda x, index=index: self.function(x)[:, *index],
                output_shape=(),
                scans=self.scans.setdefault(("component", index), {}),
            )
            for index in np.ndindex(self.output_shape)
        ]

    @property
    def floor(self) -> float:
        """The smallest positive sample that f receives, so that its logarithm is finite."""
        return self.container.format.tiny * 1e4

    def __call__(self, samples: Floats) -> Floats:
        values, step = np.empty(len(samples)), BLOCK_ELEMENTS // max(samples[:1].size, 1) + 1
        for start in range(0, len(samples), step):
            block = samples[start : start + step]
            result = self.container.evaluate(self.function, block)
            _require_shape(result.shape, block)
            values[start : start + step] = result
        return values


def _require_shape(shape: tuple[int, ...], samples: Floats) -> None:
    if shape != samples.shape[:1]:
        raise ValueError(
            f"f must return one value for each sample on the first axis; got the shape "
            f"{shape} for samples of the shape {samples.shape}"
        )
