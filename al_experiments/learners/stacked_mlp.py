"""Independent MLPs of one shape, evaluated and trained together by batched matrix products."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from al_experiments.learners.adam import Adam

ALIGNMENT = 64
"""Each array starts on a multiple of this many elements, as fast matrix kernels require."""


class Layer(NamedTuple):
    weight: Tensor
    """(models, inputs, outputs)"""
    bias: Tensor
    """(models, 1, outputs)"""


class StackedMlp:
    """ReLU networks. Hidden layers compute in `dtype`, and the output layer in float32."""

    def __init__(
        self,
        models: int,
        widths: Sequence[int],
        learning_rate: float,
        dropout_rate: float,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.hidden_widths, self._kept_scale = list(widths[1:-1]), 1 / (1 - dropout_rate)
        shapes = list(itertools.pairwise(widths))
        self.optimizers: list[Adam] = []
        self.masters: list[Layer] = []
        self._layers: list[Layer] = []
        self._gradients: list[Layer] = []
        for group, group_dtype in ((shapes[:-1], dtype), (shapes[-1:], torch.float32)):
            size = sum(_pad_size(models * n * m) + _pad_size(models * m) for n, m in group)
            optimizer = Adam(size, learning_rate, group_dtype, device)
            self.optimizers.append(optimizer)
            self.masters += _slice_layers(optimizer.weights, models, group)
            self._layers += _slice_layers(optimizer.working, models, group)
            self._gradients += _slice_layers(optimizer.gradient, models, group)

    def initialise(self, generators: Sequence[torch.Generator]) -> None:
        """Draw each model's weights from its own generator, as `torch.nn.Linear` does."""
        for model, generator in enumerate(generators):
            for layer in self.masters:
                bound = layer.weight.shape[1] ** -0.5
                for array in layer:
                    array[model].uniform_(-bound, bound, generator=generator)

    def forward_first_layer(self, inputs: Tensor, models: slice = slice(None)) -> Tensor:
        """Activations before any dropout, which all of a sample's dropout passes can share."""
        return self._apply_affine(0, inputs, models).relu_()

    def forward_later_layers(
        self, hidden: Tensor, masks: Sequence[Tensor] = (), models: slice = slice(None)
    ) -> list[Tensor]:
        """The input of each later layer, and then the logits."""
        values = []
        for index in range(1, len(self._layers)):
            if masks:
                hidden = (hidden * masks[index - 1]).mul_(self._kept_scale)
            values.append(hidden)
            if index < len(self._layers) - 1:
                hidden = self._apply_affine(index, hidden, models).relu_()
        values[-1] = hidden.float()
        return [*values, self._apply_affine(-1, values[-1], models)]

    def train_step(
        self,
        inputs: Tensor,
        rows: Tensor,
        masks: Sequence[Tensor],
        compute_logit_gradient: Callable[[Tensor], Tensor],
    ) -> None:
        """One Adam step on `inputs[rows]`, where `rows` has the shape (models, batch).

        The layers' gradients are written directly into the optimizers' buffers, which saves a pass
        over memory and much Python.
        """
        *activations, logits = self._forward_batch(inputs, rows, masks)
        upstream = compute_logit_gradient(logits)
        for index in reversed(range(len(activations))):
            activation, gradient = activations[index], self._gradients[index]
            torch.bmm(activation.mT, upstream, out=gradient.weight)
            torch.sum(upstream, 1, keepdim=True, out=gradient.bias)
            if index:
                upstream = self._backpropagate_layer(index, upstream, activation)
        for optimizer in self.optimizers:
            optimizer.step()

    def _forward_batch(self, inputs: Tensor, rows: Tensor, masks: Sequence[Tensor]) -> list[Tensor]:
        """Return the input of each layer, and then the logits."""
        batch = inputs.index_select(0, rows.flatten()).view(*rows.shape, -1)
        return [batch, *self.forward_later_layers(self.forward_first_layer(batch), masks)]

    def _backpropagate_layer(self, index: int, upstream: Tensor, activation: Tensor) -> Tensor:
        """Return the gradient by the previous layer's output, before its ReLU and dropout."""
        # A unit that ReLU or dropout zeroed has the activation 0.
        passed = torch.bmm(upstream, self._layers[index].weight.mT).mul_(activation.sign())
        if self._kept_scale != 1:
            passed.mul_(self._kept_scale)
        return passed.to(self._layers[0].weight.dtype)

    def _apply_affine(self, index: int, inputs: Tensor, models: slice) -> Tensor:
        weight, bias = self._layers[index]
        if models != slice(None):
            weight, bias = weight[models], bias[models]
        return torch.bmm(inputs, weight).add_(bias)


def _pad_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _slice_layers(
    buffer: Tensor, models: int, shapes: Sequence[tuple[int, int]]
) -> Iterator[Layer]:
    start = 0
    for inputs, outputs in shapes:
        arrays = []
        for height in (inputs, 1):
            size = models * height * outputs
            arrays.append(buffer[start : start + size].view(models, height, outputs))
            start += _pad_size(size)
        yield Layer(*arrays)
