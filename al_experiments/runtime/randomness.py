"""Independent random streams, determined by their purpose and never by the order of work."""

import math
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The threads of one Dask worker share the global generators.
_global_generator_lock = threading.RLock()


class Purpose(IntEnum):
    SPLIT = 0
    FIRST_LABELS = 1
    WEIGHTS = 2
    SHUFFLE = 3
    TRAINING_DROPOUT = 4
    SCORING_DROPOUT = 5
    PICKS = 6
    COVERAGE = 7
    EVALUATION = 8
    CUSTOM_STRATEGY = 9
    PROBE = 10


class Streams(NamedTuple):
    """The key of a stream. It omits the strategy, so strategies differ only by their picks."""

    seed: int
    round: int = 0
    member: int = 0
    """An ensemble's member or, for dropout, a block of the pool."""

    def create_numpy_rng(self, purpose: Purpose) -> np.random.Generator:
        return np.random.default_rng([int(purpose), *self])

    def derive_seed(self, purpose: Purpose) -> int:
        return int(self.create_numpy_rng(purpose).integers(2**63))

    @contextmanager
    def seed_globals(self, purpose: Purpose, device: torch.device) -> Iterator[None]:
        """Seed the global generators temporarily, for code that accepts no generator."""
        gpus, seed = [device] if device.type == "cuda" else [], self.derive_seed(purpose)
        with _global_generator_lock, torch.random.fork_rng(gpus):
            states = random.getstate(), np.random.get_state()  # noqa: NPY002
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            try:
                yield
            finally:
                random.setstate(states[0])
                np.random.set_state(states[1])  # noqa: NPY002

    def create_torch_rng(self, purpose: Purpose, device: torch.device) -> torch.Generator:
        return torch.Generator(device).manual_seed(self.derive_seed(purpose))


def shuffle_epochs(streams: Streams, labelled: NDArray[np.intp], epochs: int) -> NDArray[np.intp]:
    """Return an independent permutation of the `labelled` rows for each epoch."""
    generator = streams.create_numpy_rng(Purpose.SHUFFLE)
    return generator.permuted(np.tile(labelled, (epochs, 1)), axis=1)


class DropoutMasks:
    """A stream of masks whose entries are independent, and True for the units that are kept."""

    def __init__(self, streams: Streams, purpose: Purpose, rate: float, device: torch.device):
        self._rate, self._device = rate, device
        self._host_generator = streams.create_numpy_rng(purpose)
        self._device_generator = streams.create_torch_rng(purpose, device)

    def draw(self, *shape: int) -> Tensor:
        if self._device.type != "cpu":
            return (
                torch.rand(shape, generator=self._device_generator, device=self._device)
                >= self._rate
            )
        # Sixteen raw bits per unit are ten times faster than torch's generator on the CPU.
        size = math.prod(shape)
        bits = self._host_generator.bit_generator.random_raw(-(-size // 4)).view(np.uint16)[:size]
        return torch.from_numpy(bits.reshape(shape) >= round(self._rate * 2**16))
