"""A faster training step for one float32 MLP on the CPU, with the same results bit for bit.

In a small network, allocating tensors and dispatching operations take twice as long as the matrix
products. So the buffers are allocated once, and one Numba pass does the work between two products.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple, override

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from al_experiments.learners.stacked_mlp import StackedMlp
from approx.backends.compiling import compile_function

type Singles = NDArray[np.float32]


class Buffer(NamedTuple):
    """Views of one tensor of shape (1, batch, width). Making them in each step would be slow."""

    tensor: Tensor
    array: Singles


class Kernels(NamedTuple):
    add_bias_and_rectify: Callable[[Singles, Singles], None]
    backpropagate_relu: Callable[[Singles, Singles, float], None]


class HostMlp(StackedMlp):
    """A stack of one float32 model on the CPU."""

    @override
    def _forward_batch(self, inputs: Tensor, rows: Tensor, masks: Sequence[Tensor]) -> list[Tensor]:
        self._activations, self._upstreams = self._get_buffers(rows.shape[1])
        # The rows are valid, and the default mode would copy through another buffer.
        inputs.numpy().take(rows.numpy()[0], 0, self._activations[0].array, mode="clip")
        for index, bias in enumerate(self._hidden_biases):
            source, output = self._activations[index : index + 2]
            torch.bmm(source.tensor, self._layers[index].weight, out=output.tensor)
            _compile_kernels().add_bias_and_rectify(output.array, bias)
            if masks:
                output.tensor.mul_(masks[index]).mul_(self._kept_scale)
        logits = self._apply_affine(-1, output.tensor, slice(None))
        return [*(buffer.tensor for buffer in self._activations), logits]

    @override
    def _backpropagate_layer(self, index: int, upstream: Tensor, activation: Tensor) -> Tensor:
        passed, activations = self._upstreams[index], self._activations[index].array
        torch.bmm(upstream, self._transposed_weights[index], out=passed.tensor)
        _compile_kernels().backpropagate_relu(passed.array, activations, self._kept_scale)
        return passed.tensor

    @cached_property
    def _hidden_biases(self) -> list[Singles]:
        return [layer.bias.numpy().ravel() for layer in self._layers[:-1]]

    @cached_property
    def _transposed_weights(self) -> list[Tensor]:
        return [layer.weight.mT for layer in self._layers]

    @cached_property
    def _get_buffers(self) -> Callable[[int], tuple[list[Buffer], list[Buffer]]]:
        """Map a batch size to buffers for each layer's input and for the gradient by that input."""
        widths = [layer.weight.shape[1] for layer in self._layers]

        # An epoch has two batch sizes at most.
        @lru_cache(2)
        def allocate_buffers(row_count: int) -> tuple[list[Buffer], list[Buffer]]:
            tensors = [torch.empty(1, row_count, width) for width in widths * 2]
            buffers = [Buffer(tensor, tensor.numpy()[0]) for tensor in tensors]
            return buffers[: len(widths)], buffers[len(widths) :]

        return allocate_buffers


@cache
def _compile_kernels() -> Kernels:
    vector, matrix = numba.float32[::1], numba.float32[:, ::1]
    return Kernels(
        compile_function(_add_bias_and_rectify, (matrix, vector), "").entry_point,
        compile_function(_backpropagate_relu, (matrix, matrix, numba.float32), "").entry_point,
    )


def _add_bias_and_rectify(values: Singles, bias: Singles) -> None:
    for row in range(len(values)):
        for unit in range(len(bias)):
            value = values[row, unit] + bias[unit]
            values[row, unit] = np.float32(0) if value < 0 else value


def _backpropagate_relu(gradients: Singles, activations: Singles, scale: float) -> None:
    """A unit that ReLU or dropout zeroed has the activation 0."""
    for row in range(len(gradients)):
        for unit in range(gradients.shape[1]):
            gradients[row, unit] *= scale if activations[row, unit] > 0 else np.float32(0)
