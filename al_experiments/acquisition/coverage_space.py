"""The space in which coverage measures similarity. It needs no labels and no model."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from al_experiments.runtime.chunks import map_chunks
from al_experiments.runtime.randomness import Purpose, Streams

# Chosen on a validation split of CIFAR-10; see docs/results.md.
COMPONENTS, WHITENING = 24, 0.5
PATCH, STRIDE, FILTERS, REGIONS, DAMPING = 5, 3, 24, 3, 0.1

MIN_SIDE, MAX_SIDE = 16, 32
SAMPLE_ROWS, SAMPLE_IMAGES, BLOCK_ELEMENTS = 4096, 500, 1 << 18


def compute_directions(inputs: Tensor, sample_shape: tuple[int, ...]) -> Tensor:
    """Map each flat row to a unit vector, from its values and, for images, its textures."""
    views = [inputs]
    if len(sample_shape) == 3 and min(sample_shape[1:]) >= MIN_SIDE:
        views.append(_extract_textures(inputs.view(-1, *sample_shape)))
    return functional.normalize(torch.hstack([_project_whitened(view) for view in views]))


def _project_whitened(rows: Tensor) -> Tensor:
    """Project onto the leading principal components, partly whiten, and normalise."""
    sample = _subsample_rows(rows, SAMPLE_ROWS).float()
    centre = sample.mean(0)
    scales, axes = _compute_principal_axes(sample.sub_(centre), COMPONENTS)
    basis = axes / scales**WHITENING
    points = _map_blocks(lambda block: (block - centre).float() @ basis, rows)
    # A constant coordinate preserves the norm's information in a table of few columns.
    typical = points.square().mean().sqrt().nan_to_num(1.0)
    return functional.normalize(torch.hstack([points, typical.expand(len(points), 1)]))


def _extract_textures(images: Tensor) -> Tensor:
    """Return each region's response to the principal components of patches, in both signs.

    Raw pixels mostly encode the background colour, and these responses the foreground.
    """
    patches = functional.unfold(
        _downscale_images(_subsample_rows(images, SAMPLE_IMAGES)), PATCH, stride=STRIDE
    )
    patches = patches.mT.flatten(0, 1)
    patches -= patches.mean(1, keepdim=True)
    scales, axes = _compute_principal_axes(patches, FILTERS)
    if not len(scales):
        return images.new_zeros(len(images), 1)
    filters = (axes / (scales**2 + DAMPING * patches.square().sum(0).mean()).sqrt()).T
    signed = torch.cat([filters, -filters]).view(-1, images.shape[1], PATCH, PATCH)

    def pool_responses(block: Tensor) -> Tensor:
        responses = functional.conv2d(_downscale_images(block), signed, stride=STRIDE).relu_()
        regions = functional.adaptive_avg_pool2d(responses, REGIONS)
        return functional.normalize(regions.flatten(1).sqrt())

    return _map_blocks(pool_responses, images)


def _downscale_images(images: Tensor) -> Tensor:
    images = images.to(torch.float32, memory_format=torch.channels_last)
    if max(images.shape[2:]) <= MAX_SIDE:
        return images
    return functional.adaptive_avg_pool2d(images, MAX_SIDE)


def _compute_principal_axes(centred: Tensor, count: int) -> tuple[Tensor, Tensor]:
    # Drawing from a GPU's global generator fails while another job captures a CUDA graph.
    host_rows = centred.cpu()
    with Streams(0).seed_globals(Purpose.COVERAGE, host_rows.device):
        # The last components of a randomised SVD are inaccurate, so it computes extra ones.
        _, scales, axes = torch.svd_lowrank(host_rows, min(count * 3 // 2, *centred.shape))
    # Whitening would amplify rounding noise along directions with no variance.
    kept = min(count, int((scales > 1e-4 * scales[0]).sum()))
    return scales[:kept].to(centred.device), axes[:, :kept].to(centred.device)


def _subsample_rows(rows: Tensor, count: int) -> Tensor:
    return rows[Streams(0).create_numpy_rng(Purpose.COVERAGE).permutation(len(rows))[:count]]


def _map_blocks(function: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return map_chunks(function, rows, -(-BLOCK_ELEMENTS // rows[0].numel()))
