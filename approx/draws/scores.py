"""The public scores of draws."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
lazy import torch
lazy from scipy.special import softmax

from approx.backends.calls import Call
from approx.backends.containers import Reals
from approx.backends.conversion import copy_to_host, is_dask_array, is_tensor
from approx.backends.dispatch import evaluate
from approx.backends.simd.arrays import get_working_dtype, resolve_worker_count
from approx.backends.threads import map_in_threads, split_range
from approx.backends.trace_hook import trace_hook
from approx.dirichlet.scores import predictive_entropy
from approx.draws.arranging import (
    SUM_TOLERANCE,
    arrange_draws,
    compute_class_major_softmax,
    require_normalized,
)
from approx.draws.formulas import DRAWS, GAP, MEAN
lazy from approx.backends.torch import tensors
lazy from approx.backends.torch.derivatives import has_values, is_untracked
lazy from approx.backends.torch.devices import convert_to_float64

BLOCK_ELEMENTS, MIN_BLOCK_SAMPLES = 1 << 20, 32
MAX_SHORT_ROW_LENGTH = 7
"""NumPy adds such rows faster column by column, and in the same order as a single one."""
MIN_FLOAT32_BALD = 4e-3
"""Rounded probabilities give a relative error of about ε/√BALD, so smaller scores use float64."""


class Decomposition[Score](NamedTuple):
    """The entropy of the mean draw, the mean entropy of a draw, and their difference, in nats."""

    predictive_entropy: Score
    expected_entropy: Score
    bald: Score


def bald(
    draws: Any,
    draw_axis: int = 0,
    axis: int = -1,
    *,
    logits: bool = False,
    dim: int | None = None,
    workers: int | None = None,
) -> Any:
    """The entropy of the mean draw minus the mean entropy: 0 if the draws agree, never negative.

    Parameters
    ----------
    draws : array_like or Tensor
        Probabilities, by default in the shape (draws, samples, classes).
    draw_axis, axis
        The axes of the draws and of the classes. `dim` is another name for `axis`.
    logits
        Whether `draws` holds logits, or logarithms of probabilities.
    workers
        As for `approx.bald`, whose rules for dtypes and tensors hold here too.

    Returns
    -------
    ndarray or Tensor
        One score for each sample, in nats.

    Examples
    --------
    >>> print(f"{bald([[1, 0], [0, 1]]):.6f}")
    0.693147
    """
    return _score_draws(*arrange_draws(draws, draw_axis, axis, dim), logits, False, workers)[0]


def decompose(
    draws: Any,
    draw_axis: int = 0,
    axis: int = -1,
    *,
    logits: bool = False,
    dim: int | None = None,
    workers: int | None = None,
) -> Decomposition[Any]:
    """BALD with the two entropies, as a named tuple.

    Parameters
    ----------
    draws, draw_axis, axis, logits, dim, workers
        As for `bald`.

    Returns
    -------
    Decomposition
        One value for each row in each field.

    Examples
    --------
    >>> print(f"{decompose([[0, 0], [5, 5]], logits=True).expected_entropy:.6f}")
    0.693147
    """
    information, expected = _score_draws(
        *arrange_draws(draws, draw_axis, axis, dim), logits, True, workers
    )
    return Decomposition(expected + information, expected, information)


def _score_draws(
    draws: Any, shape: tuple[int, ...], is_logits: bool, with_entropy: bool, workers: int | None
) -> list[Any]:
    if is_tensor(draws):
        draws = draws.to(tensors.get_working_dtype(draws))
        if draws.is_cpu and is_untracked(draws) and not trace_hook.handler:
            scores = _score_draws(draws.numpy(force=True), shape, is_logits, with_entropy, workers)
            return [torch.as_tensor(part) for part in scores]
        parts = _score_tensor(draws, is_logits, with_entropy, workers)
        return [part.reshape(shape) for part in parts]
    if is_dask_array(draws):
        blocks, dtype = draws.rechunk({0: -1, 2: -1}), get_working_dtype(draws.dtype)
        score = partial(_score_in_blocks, is_logits=is_logits, with_entropy=with_entropy, workers=1)
        chunks = ((1 + with_entropy,), blocks.chunks[1])
        stacked = blocks.map_blocks(score, drop_axis=2, chunks=chunks, meta=np.empty((0, 0), dtype))
        return [part.reshape(shape) for part in stacked]
    if trace_hook.handler:
        parts = _score_probabilities(softmax(draws, -1) if is_logits else draws, 2, with_entropy, 1)
        return [part.reshape(shape) for part in parts]
    return [
        part.reshape(shape)[()]
        for part in _score_in_blocks(draws, is_logits, with_entropy, workers)
    ]


def _score_tensor(
    draws: torch.Tensor, is_logits: bool, with_entropy: bool, workers: int | None
) -> list[torch.Tensor]:
    if is_logits:
        # Probabilities in float32 would round away the differences between similar draws.
        parts = _score_probabilities(
            convert_to_float64(draws).softmax(-1), 2, with_entropy, workers
        )
        return [part.to(draws) for part in parts]
    parts = _score_probabilities(draws, 2, with_entropy, workers)
    if trace_hook.handler:
        return parts
    sums = draws[0].detach().sum(-1)
    if has_values(draws):
        require_normalized(copy_to_host(sums))
        return parts
    # An exception would need the values on the host.
    factor = torch.where((sums - 1).abs() <= SUM_TOLERANCE, 1.0, math.nan)
    return [part * factor for part in parts]


def _score_in_blocks(
    draws: Reals, is_logits: bool, with_entropy: bool, workers: int | None
) -> Reals:
    count, samples, classes = draws.shape
    results = np.empty((1 + with_entropy, samples), get_working_dtype(draws.dtype))

    def fill_block(block: slice) -> None:
        if is_logits:
            results[:, block] = _score_probabilities(
                compute_class_major_softmax(draws[:, block]), 1, with_entropy, 1
            )
        else:
            results[:, block] = _score_probabilities(
                draws[:, block], 2, with_entropy, 1, is_checked=True
            )

    step = (BLOCK_ELEMENTS // (count * classes * MIN_BLOCK_SAMPLES) + 1) * MIN_BLOCK_SAMPLES
    map_in_threads(fill_block, split_range(samples, step), resolve_worker_count(workers))
    if is_logits and results.dtype == np.float32:
        for block in split_range(
            len(inexact := np.flatnonzero(results[0] < MIN_FLOAT32_BALD)), step
        ):
            wide = draws[:, inexact[block]].astype(np.float64)
            results[:, inexact[block]] = _score_in_blocks(wide, is_logits, with_entropy, workers)
    return results


def _score_probabilities(
    draws: Any, class_axis: int, with_entropy: bool, workers: int | None, is_checked: bool = False
) -> list[Any]:
    call = Call(DRAWS.name, (GAP, MEAN) if is_checked else (GAP,))
    parts = evaluate(call, draws.reshape(len(draws), -1), 0, workers=workers)
    gap, *means = (_sum_in_float64(part.reshape(draws.shape[1:]), class_axis - 1) for part in parts)
    if is_checked:
        require_normalized(means[0])
    if not with_entropy:
        return [gap]
    return [
        gap,
        _sum_in_float64(predictive_entropy(draws, class_axis, workers=workers), 0) / len(draws),
    ]


def _sum_in_float64(values: Any, axis: int) -> Any:
    """NumPy adds along a strided axis in turn, which in float32 would lose digits."""
    if type(values) is not np.ndarray:
        return values.sum(axis)
    if axis == 1 and values.shape[1] <= MAX_SHORT_ROW_LENGTH:
        return values.astype(np.float64, order="F").sum(1).astype(values.dtype)
    return np.einsum(values, [0, 1], [1 - axis], dtype=np.float64).astype(values.dtype)
