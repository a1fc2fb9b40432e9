"""Inputs that are given as example arrays: they are tested as they are, and then perturbed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from approx.backends.conversion import copy_to_host, is_jax_array, is_tensor
from approx.backends.validation import Floats
from approx.graph.nodes import RealArray
from approx.testing.inputs.space import Sample
from approx.tracing.containers import FORMATS, Container
from approx.tracing.trace import call_on_copies

PERTURBATION_SIZES = (1e-1, 1e-2, 1e-3, 1e-5)
"""Relative, and used in turn."""


def list_examples(inputs: object) -> list[object] | None:
    """The examples, or None unless `inputs` is an array or a sequence of arrays and numbers."""
    listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    is_array = [
        isinstance(x, np.ndarray | np.generic) or is_tensor(x) or is_jax_array(x) for x in listed
    ]
    is_number = [isinstance(x, int | float) for x in listed]
    return listed if any(is_array) and all(np.logical_or(is_array, is_number)) else None


def infer_dtype(examples: Sequence[object]) -> str | None:
    """The narrowest float dtype among the examples."""
    names = {str(getattr(x, "dtype", "")).removeprefix("torch.") for x in examples}
    return max(names & FORMATS.keys(), key=lambda name: FORMATS[name].epsilon, default=None)


@dataclass(frozen=True)
class ExampleSpace:
    """One array for each argument, of any shape."""

    examples: Sample
    container: Container = Container("float64")  # noqa: RUF009 - it is immutable
    assume: Callable[..., object] | None = None
    dtypes: tuple[str | None, ...] = ()
    """For each example, its own float dtype if it keeps that."""

    @classmethod
    def parse(cls, examples: Sequence[object], keeps_dtypes: bool = True) -> Self:
        arrays = [np.array(copy_to_host(example)) for example in examples]
        for index, array in enumerate(arrays):
            if array.dtype.kind not in "biuf" or not array.size:
                raise ValueError(
                    f"inputs[{index}] must hold real numbers; got {array.dtype}{list(array.shape)}"
                )
        dtypes = tuple(infer_dtype([x]) if keeps_dtypes else None for x in examples)
        widened = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays]
        return cls(widened, dtypes=dtypes)

    def specialize(self, container: Container, assume: Callable[..., object] | None) -> Self:
        specialized = replace(self, container=container, assume=assume)
        return replace(specialized, examples=specialized._round_arrays(self.examples))

    def _round_arrays(self, arrays: Iterable[RealArray]) -> Sample:
        pairs = zip(self.dtypes, arrays, strict=True)
        return [self.container.with_dtype(dtype).round_values(x) for dtype, x in pairs]

    @property
    def default_names(self) -> list[str]:
        return [f"x{index + 1}" for index in range(len(self.examples))]

    def make_probe(self, seed: int = 0) -> Sample:
        return self.examples

    def find_probabilities(self, sample: Sample) -> list[bool]:
        return [self._sums_to_one(x) for x in sample]

    def compute_step_sizes(self, sample: Sample) -> list[Floats]:
        return [np.maximum(np.nan_to_num(np.abs(x, dtype=float), posinf=0), 1) for x in sample]

    def satisfies_assumption(self, sample: Sample) -> bool:
        arguments = list(map(self.container.convert, sample))
        return self.assume is None or bool(
            np.all(copy_to_host(call_on_copies(self.assume, arguments)))
        )

    def require_assumption(self) -> None:
        if not self.satisfies_assumption(self.examples):
            raise ValueError("assume is false for the examples in inputs; expected true")

    def perturb_examples(self, generator: np.random.Generator, count: int) -> Iterator[Sample]:
        sizes = [size for size in PERTURBATION_SIZES if size >= self.container.format.epsilon]
        for index in range(count):
            size = sizes[index % len(sizes)]
            perturbed = (self._perturb_array(x, generator, size) for x in self.examples)
            if self.satisfies_assumption(sample := self._round_arrays(perturbed)):
                yield sample

    def _sums_to_one(self, array: RealArray) -> bool:
        if array.dtype.kind != "f" or array.shape[-1:] <= (1,) or not (array >= 0).all():
            return False
        return bool((abs(array.sum(-1) - 1) <= 4 * max(self.container.format.epsilon, 1e-7)).all())

    def _perturb_array(
        self, array: RealArray, generator: np.random.Generator, size: float
    ) -> RealArray:
        """Keep what is likely a constraint: integers, masks, signs, [−1, 1], sums and symmetry."""
        if array.dtype.kind != "f" or set(np.unique(array).tolist()) == {0, 1}:
            return array
        factors = 1 + size * generator.uniform(-1, 1, array.shape)
        if array.ndim > 1 and np.array_equal(array, array.swapaxes(-1, -2)) and np.ptp(array) > 0:
            # Scaling rows and columns alike keeps a matrix positive definite.
            factors = factors[..., :1] * factors[..., :1].swapaxes(-1, -2)
        with np.errstate(over="ignore"):
            perturbed = np.asarray(array * factors)
        if self._sums_to_one(array):
            return perturbed / perturbed.sum(-1, keepdims=True)
        limit = 1 if (abs(array) <= 1).all() else self.container.format.largest
        return np.where(np.isfinite(array), perturbed.clip(-limit, limit), array)
