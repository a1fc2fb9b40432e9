"""torch's layers, activations and losses as nodes."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
lazy import torch

from approx.graph import reductions
from approx.graph.composites import COMPOSITES, ndtr, sigmoid, softplus, substitute
from approx.graph.indexing import Indices, enumerate_elements, take_along_axis
from approx.graph.nodes import Node, Operand, Shape, apply, as_node, make_parameter
from approx.graph.primitives import (
    broadcast,
    concatenate,
    dot,
    equal,
    exp,
    floor,
    gather,
    make_full,
    make_pi,
    maximum,
    reduce_sum,
    reshape,
    scatter_add,
    select,
    sqrt,
    swap_axes,
)
from approx.interpreters.derivatives import pull_back
from approx.tracing.elementwise_rules import OperatorRule

type Sizes = Sequence[int] | Indices
"""One integer for each spatial axis, in a list or an array."""
NO_REDUCTION, MEAN_REDUCTION = 0, 1
"""How torch numbers a loss's reductions; 2 is the sum."""


def _expand_sizes(sizes: Sizes, rank: int) -> Sizes:
    return list(sizes) * rank if len(sizes) == 1 else sizes


def _index_windows(
    shape: Shape, counts: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
) -> Indices:
    """For each window and each position in it, the flat index in `shape`; its size for padding."""
    rank = len(shape)
    indices, is_inside = np.zeros((1,) * 2 * rank, np.int64), np.ones((), bool)
    for axis, length in enumerate(shape):
        starts = np.arange(counts[axis]) * stride[axis] - padding[axis]
        offsets = np.arange(kernel[axis]) * dilation[axis]
        coordinates = np.expand_dims(
            starts[:, None] + offsets, tuple(n for n in range(2 * rank) if n % rank != axis)
        )
        indices = indices * length + coordinates
        is_inside = is_inside & (coordinates >= 0) & (coordinates < length)
    return np.where(is_inside, indices, math.prod(shape)).reshape(math.prod(counts), -1)


def _gather_windows(x: Node, rank: int, windows: Indices, fill_value: float) -> Node:
    """The last `rank` axes become one for the windows and one for the positions in each."""
    leading = x.shape[:-rank]
    rows = reshape(x, (*leading, math.prod(x.shape[-rank:])))
    rows = concatenate([rows, make_full((*leading, 1), fill_value, x.dtype)], -1)
    return gather(rows, enumerate_elements(rows.shape)[..., windows])


def _translate_convolution(
    x: Node, weight: Node, bias: Node | None, stride: Sizes, padding: Sizes, dilation: Sizes,
    transposed: bool, output_padding: Sizes, groups: int,
) -> Node:  # fmt: skip
    rank, kernel, batch_size = x.ndim - 2, weight.shape[2:], x.shape[0]
    stride, padding, dilation, output_padding = (
        _expand_sizes(sizes, rank) for sizes in (stride, padding, dilation, output_padding)
    )
    spans = np.multiply(dilation, np.subtract(kernel, 1)) + 1 - 2 * np.array(padding)
    filters = reshape(weight, (groups, weight.shape[0] // groups, math.prod(weight.shape[1:])))
    if transposed:
        sizes = (np.subtract(x.shape[2:], 1) * stride + spans + output_padding).tolist()
        windows = _index_windows(tuple(sizes), x.shape[2:], kernel, stride, padding, dilation)
        columns = dot(
            swap_axes(filters), reshape(x, (batch_size, groups, x.shape[1] // groups, len(windows)))
        )
        padded_shape = (batch_size, groups * weight.shape[1], math.prod(sizes) + 1)
        targets = enumerate_elements(padded_shape)[..., windows.T]
        padded = make_full(padded_shape, 0, x.dtype)
        result = scatter_add(padded, targets, reshape(columns, targets.shape))[..., :-1]
        channel_count = padded_shape[1]
    else:
        sizes = ((x.shape[2:] - spans) // stride + 1).tolist()
        windows = _index_windows(x.shape[2:], sizes, kernel, stride, padding, dilation)
        columns = _gather_windows(x, rank, windows.T, 0)
        result = dot(
            filters, reshape(columns, (batch_size, groups, filters.shape[-1], len(windows)))
        )
        channel_count = weight.shape[0]
    result = reshape(result, (batch_size, channel_count, *sizes))
    return result if bias is None else result + reshape(bias, (channel_count, *[1] * rank))


def _differentiate_rule(
    rule: Callable[..., Node], cotangent: Node, variables: Sequence[Node]
) -> tuple[Node, ...]:
    """The backward operator of a rule, from the rule's own derivative."""
    parameters = [make_parameter("variable", x.shape, x.dtype) for x in variables]
    gradients = pull_back([rule(*parameters)], [cotangent], parameters)
    return tuple(substitute(gradients, dict(zip(parameters, variables, strict=True))))


def _translate_convolution_backward(
    cotangent: Node, x: Node, weight: Node, _bias_sizes: Sizes | None, *options: Any
) -> tuple[Node | None, ...]:
    *settings, is_needed = options
    gradients = _differentiate_rule(
        lambda a, b: _translate_convolution(a, b, None, *settings), cotangent, (x, weight)
    )
    gradients += (reduce_sum(cotangent, (0, *range(2, cotangent.ndim))),)
    return tuple(x if needed else None for x, needed in zip(gradients, is_needed, strict=True))


def _index_pooling_windows(
    x: Node,
    rank: int,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Indices, Indices, Shape]:
    """The windows, the same windows in the padded array, and the shape of the result."""
    sizes, kernel, stride, padding, dilation = (
        np.array(_expand_sizes(part, rank))
        for part in (x.shape[-rank:], kernel, stride or kernel, padding, dilation)
    )
    slack = sizes + 2 * padding - dilation * (kernel - 1) - 1
    counts = (slack + ceil_mode * (stride - 1)) // stride + 1
    counts -= ceil_mode & ((counts - 1) * stride >= sizes + padding)
    windows = _index_windows(tuple(sizes), counts, kernel, stride, padding, dilation)
    padded = _index_windows(
        tuple(sizes + 2 * padding), counts, kernel, stride, 0 * padding, dilation
    )
    padded_counts = (padded < np.prod(sizes + 2 * padding)).sum(-1)
    return windows, padded_counts, (*x.shape[:-rank], *counts.tolist())


def _average_pool(
    rank: int, x: Node, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    ceil_mode: bool = False, counts_padding: bool = True, divisor: int | None = None,
) -> Node:  # fmt: skip
    windows, padded_counts, shape = _index_pooling_windows(
        x, rank, kernel, stride, padding, (1,), ceil_mode
    )
    counts = padded_counts if counts_padding else (windows < math.prod(x.shape[-rank:])).sum(-1)
    return reshape(
        reduce_sum(_gather_windows(x, rank, windows, 0), -1) / (divisor or counts), shape
    )


def _take_maxima(values: Node, indices: Operand, shape: Shape) -> tuple[Node, ...]:
    """The maximum of each window, along the last axis of `values`, and its entry in `indices`."""
    best = reductions.argmax(values, axes=-1, keepdims=True)
    sources = (values, broadcast(as_node(indices), values.shape))
    return tuple(reshape(take_along_axis(part, best, axis=-1), shape) for part in sources)


def _max_pool(
    rank: int, x: Node, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,),
    dilation: Sizes = (1,), ceil_mode: bool = False,
) -> tuple[Node, ...]:  # fmt: skip
    windows, _, shape = _index_pooling_windows(
        x, rank, kernel, stride, padding, dilation, ceil_mode
    )
    return _take_maxima(_gather_windows(x, rank, windows, -math.inf), windows, shape)


def _index_adaptive_windows(shape: Shape, counts: Sizes) -> Indices:
    numbers = enumerate_elements(shape)
    spans = [
        [slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        for length, count in zip(shape, counts, strict=True)
    ]
    windows = [numbers[key].ravel() for key in itertools.product(*spans)]
    width = max(map(len, windows))
    return np.array([np.pad(x, (0, width - len(x)), constant_values=numbers.size) for x in windows])


def _adaptive_average_pool(x: Node, counts: Sizes) -> Node:
    rank = len(counts)
    windows = _index_adaptive_windows(x.shape[-rank:], counts)
    sizes = (windows < math.prod(x.shape[-rank:])).sum(-1)
    totals = reduce_sum(_gather_windows(x, rank, windows, 0), -1)
    return reshape(totals / sizes, (*x.shape[:-rank], *counts))


def _adaptive_max_pool(x: Node, counts: Sizes) -> tuple[Node, ...]:
    rank = len(counts)
    windows = _index_adaptive_windows(x.shape[-rank:], counts)
    return _take_maxima(
        _gather_windows(x, rank, windows, -math.inf), windows, (*x.shape[:-rank], *counts)
    )


def _fractional_max_pool(x: Node, kernel: Sizes, counts: Sizes, samples: Node) -> tuple[Node, ...]:
    """Each plane has a number from 0 to 1 for each axis, which shifts the starts of its windows."""
    rank, leading = len(counts), x.shape[: -len(counts)]
    samples, indices = reshape(samples, (*leading, rank)), as_node(0)
    for axis, (length, width, count) in enumerate(
        zip(x.shape[-rank:], kernel, counts, strict=True)
    ):
        shift = samples[..., 1 - axis if rank == 2 else axis, None]
        step, positions = as_node(length - width) / max(count - 1, 1), np.arange(count)
        starts = floor((shift + positions) * step) - floor(shift * step)
        starts = select(positions == count - 1, length - width, starts)
        coordinates = starts[..., None] + np.arange(width)
        shape = [1] * 2 * rank
        shape[axis], shape[rank + axis] = count, width
        indices = indices * length + reshape(coordinates, (*leading, *shape))
    indices = reshape(indices, (*leading, *counts, math.prod(kernel)))
    plane_starts = enumerate_elements(leading) * math.prod(x.shape[-rank:])
    values = gather(x, indices + plane_starts.reshape(*leading, *[1] * (rank + 1)))
    return _take_maxima(values, indices, values.shape[:-1])


def _normalize_batch(
    x: Node, weight: Node | None, bias: Node | None, running_mean: Any, running_variance: Any,
    is_training: bool, momentum: float, eps: float,
) -> tuple[Node, ...]:  # fmt: skip
    """The decomposition in torch would update the running statistics a second time."""
    axes, shape = (0, *range(2, x.ndim)), (x.shape[1], *[1] * (x.ndim - 2))
    mean = reductions.mean(x, axes=axes) if is_training else running_mean
    variance = reductions.variance(x, axes=axes) if is_training else running_variance
    scale = 1 / sqrt(variance + eps)
    result = (x - reshape(mean, shape)) * reshape(scale, shape)
    result = result if weight is None else result * reshape(weight, shape)
    return (result if bias is None else result + reshape(bias, shape)), mean, scale


def _normalize_batch_legit(
    x: Node, weight: Node | None, bias: Node | None, *options: Any
) -> tuple[Node, ...]:
    options = (None, None, *options)[-5:]
    return _normalize_batch(x, weight, bias, *options)


def _translate_attention(
    query: Node, key: Node, value: Node, dropout: float = 0, is_causal: bool = False, *,
    attn_mask: Node | None = None, scale: float | None = None,
) -> tuple[Node, Node]:  # fmt: skip
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (
            gather(x, enumerate_elements(x.shape).repeat(repeats, 1)) for x in (key, value)
        )
    scores = dot(query, swap_axes(key))
    scores = scores / sqrt(query.shape[-1]) if scale is None else scores * scale
    if is_causal:
        scores = select(np.tri(*scores.shape[-2:], dtype=bool), scores, -math.inf)
    scores = scores if attn_mask is None else scores + attn_mask
    return dot(_translate_safe_softmax(scores, -1), value), reductions.logsumexp(scores, axes=-1)


def _translate_attention_backward(
    cotangent: Node, query: Node, key: Node, value: Node, _result: Node, _logsumexp: Node,
    *args: object, **options: Any,
) -> tuple[Node, ...]:  # fmt: skip
    return _differentiate_rule(
        lambda *x: _translate_attention(*x, *args, **options)[0], cotangent, (query, key, value)
    )


def _translate_safe_softmax(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    is_masked = reductions.reduce_all(equal(x, -math.inf), axes=dim, keepdims=True)
    return select(is_masked, 0, reductions.softmax(x, axes=dim))


def _translate_softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    """As in torch, it is the identity above the threshold."""
    if beta == 1:
        return select(x > threshold, x, softplus(x))
    return select(x * beta > threshold, x, softplus(x * beta) / beta)


def _translate_gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return x * ndtr(x)
    return x * (1 + apply("tanh", sqrt(2 / make_pi()) * (x + 0.044715 * x * x * x))) / 2


def _reduce_losses(losses: Node, reduction: int) -> Node:
    if reduction == NO_REDUCTION:
        return losses
    return reductions.mean(losses, axes=None) if reduction == MEAN_REDUCTION else reduce_sum(losses)


def _compute_bce_with_logits(
    logits: Node,
    target: Node,
    weight: Node | None = None,
    pos_weight: Node | None = None,
    reduction: int = MEAN_REDUCTION,
) -> Node:
    positive = target * softplus(-logits)
    losses = (1 - target) * softplus(logits) + (
        positive if pos_weight is None else positive * pos_weight
    )
    return _reduce_losses(losses if weight is None else losses * weight, reduction)


def _define_backward(rule: Callable[..., Node]) -> OperatorRule:
    return lambda cotangent, x, *args, **options: _differentiate_rule(
        lambda variable: rule(variable, *args, **options), cotangent, [x]
    )


NN_RULES: dict[str, OperatorRule] = {
    "relu": lambda x: maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "softplus": _translate_softplus,
    "gelu": _translate_gelu,
    "gelu_backward": _define_backward(_translate_gelu),
    "log_sigmoid_forward": COMPOSITES["log_sigmoid"],
    "log_sigmoid_backward": lambda cotangent, x, _: cotangent * sigmoid(-x),
    "_softmax": lambda x, dim, _: reductions.softmax(x, axes=dim),
    "_safe_softmax": _translate_safe_softmax,
    "_log_softmax": lambda x, dim, _: reductions.log_softmax(x, axes=dim),
    "_log_softmax_backward_data": lambda g, y, dim, _: g - exp(y) * reduce_sum(g, dim, True),
    "binary_cross_entropy_with_logits": _compute_bce_with_logits,
    "convolution": _translate_convolution,
    "convolution_backward": _translate_convolution_backward,
    "native_batch_norm": _normalize_batch,
    "_native_batch_norm_legit": _normalize_batch_legit,
    "_batch_norm_with_update": lambda x, weight, bias, mean, variance, *options: _normalize_batch(
        x, weight, bias, mean, variance, True, *options
    ),
    "_scaled_dot_product_flash_attention_for_cpu": _translate_attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward": _translate_attention_backward,
}
for _rank in (2, 3):
    NN_RULES |= {
        f"avg_pool{_rank}d": partial(_average_pool, _rank),
        f"avg_pool{_rank}d_backward": _define_backward(partial(_average_pool, _rank)),
        f"max_pool{_rank}d_with_indices": partial(_max_pool, _rank),
        f"fractional_max_pool{_rank}d": _fractional_max_pool,
        f"_adaptive_avg_pool{_rank}d": _adaptive_average_pool,
        f"adaptive_max_pool{_rank}d": _adaptive_max_pool,
    }
