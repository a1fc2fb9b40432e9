"""Adam on flat buffers, with float32 weights and an optional bfloat16 working copy.

The update is bound by memory traffic and is the largest part of a step. On the CPU one Numba
pass does it, with both conversions; on a GPU, torch's fused kernel does.
"""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim.adam import adam

from approx.backends.compiling import compile_function

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
FLUSH_THRESHOLD = 1e-30
"""A dead unit's moments decay towards subnormal numbers, which many processors handle slowly."""


class Adam:
    """Owns `size` weights: models read `working`, and write to `gradient`, both of `dtype`."""

    def __init__(
        self, size: int, learning_rate: float, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._rate = learning_rate
        self.weights = torch.zeros(size, device=device)
        self.working = self.weights.to(dtype)
        self.gradient = torch.zeros_like(self.working)
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._steps = torch.zeros((), device=device)
        if device.type == "cpu":
            self._host = [
                _view_as_numpy(x) for x in (self.weights, self.gradient, self._mean, self._square)
            ]
            self._host_working = None if dtype == torch.float32 else _view_as_numpy(self.working)
            self._host_steps = self._steps.numpy()

    def reset_state(self) -> None:
        """Reset the moments, and copy `weights` to the working copy."""
        for state in (self._mean, self._square, self._steps):
            state.zero_()
        self.working.copy_(self.weights)

    def step(self) -> None:
        if self.weights.is_cpu:
            self.step_with_numba()
        else:
            self.step_with_torch()

    def step_with_numba(self) -> None:
        self._host_steps[()] = steps = self._host_steps.item() + 1
        root = math.sqrt(1 - BETA2**steps)
        size = self._rate * root / (1 - BETA1**steps)
        update = _compile_update(self._host_working is not None)
        update(*self._host, self._host_working, size, EPSILON * root)

    def step_with_torch(self) -> None:
        adam(
            [self.weights], [self.gradient.float()],
            [self._mean], [self._square], [], [self._steps],
            fused=True, capturable=True, amsgrad=False, maximize=False, weight_decay=0.0,
            beta1=BETA1, beta2=BETA2, lr=self._rate, eps=EPSILON,
        )  # fmt: skip
        self.working.copy_(self.weights)


def _view_as_numpy(tensor: Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, so such a tensor is viewed as the upper halves of float32s."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@cache
def _compile_update(has_working_copy: bool) -> Any:
    floats, halves = numba.float32[::1], numba.uint16[::1]
    gradient, working = (halves, halves) if has_working_copy else (floats, numba.none)
    signature = floats, gradient, floats, floats, working, numba.float64, numba.float64
    return compile_function(
        _update_weights, signature, "", error_model="numpy", fastmath={"contract"}
    ).entry_point


def _update_weights(
    weights: Any, gradient: Any, mean: Any, square: Any, working: Any, size: float, epsilon: float
) -> None:
    single = np.float32
    for i in range(len(weights)):
        if working is None:
            derivative = gradient[i]
        else:
            derivative = np.uint32(np.uint32(gradient[i]) << 16).view(single)
        m = mean[i] + single(1 - BETA1) * (derivative - mean[i])
        v = single(BETA2) * square[i] + single(1 - BETA2) * derivative * derivative
        mean[i] = single(0) if abs(m) < single(FLUSH_THRESHOLD) else m
        square[i] = single(0) if v < single(FLUSH_THRESHOLD) else v
        weight = single(weights[i] - single(size) * m / (np.sqrt(v) + single(epsilon)))
        weights[i] = weight
        if working is not None:
            working[i] = np.uint32(weight.view(np.uint32) + np.uint32(0x8000)) >> 16
