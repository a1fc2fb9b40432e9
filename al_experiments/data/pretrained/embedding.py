"""Features of images and texts. Only cache misses go through the model."""

import reprlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from torch import Tensor

from al_experiments.data.arrays import check_inputs
from al_experiments.data.pretrained import cache, image_files, models
from al_experiments.runtime import hardware
from al_experiments.runtime.torch_state import configure_torch
from approx.backends.threads import CORES, map_ahead, split_range

type Features = NDArray[np.float32]
type Progress = Callable[[float], None]
type ImageLoader = Callable[[int, int | None], Image.Image]
"""Returns the image of a row, possibly downscaled to twice the given side length."""

IMAGE_BATCH_SIZES, TEXT_BATCH_SIZE = {"cpu": 4, "cuda": 32}, 64
MAX_THREADS, MAX_LISTED_FILES = 16, 10


class EmbeddedFolder(NamedTuple):
    """The readable images of a directory, and their features."""

    paths: list[str]
    """Sorted, and relative to the directory."""
    features: Features


def embed_folder(
    folder: str | Path,
    model: str | Path = models.IMAGE_MODEL,
    *,
    device: str = "auto",
    progress: Progress = lambda fraction: None,
) -> EmbeddedFolder:
    """Compute features of each image in a directory tree. It needs the extra `embed`.

    Other files are skipped, and a warning names each image that cannot be read.

    Parameters
    ----------
    folder
        The directory to search.
    model
        A model's name on the Hugging Face hub, or its directory.
    device
        `cpu`, `cuda` or `cuda:N`; by default CUDA when it is present.
    progress
        Called with the completed fraction of the work.

    Returns
    -------
    EmbeddedFolder
        A named tuple of the sorted relative `paths` and their float32 `features`.

    Examples
    --------
    >>> paths, features = embed_folder("photos")  # doctest: +SKIP
    """
    root = Path(folder).expanduser()
    return embed_files(root, image_files.find_images(root)[0], model, device, progress)


def embed_files(
    directory: Path, names: Sequence[str], model: str | Path, device: str, progress: Progress
) -> EmbeddedFolder:
    """As `embed_folder`, for the files `names`, which are relative to `directory`."""
    if not names:
        raise ValueError(f"{directory} holds no images")
    source, root = models.locate_model(model), directory.resolve()
    paths = [f"{root}/{name}" for name in names]

    def load_image(row: int, side: int | None) -> Image.Image:
        return image_files.load_rgb_image(paths[row], side)

    features, errors = _embed_cached_images(
        cache.compute_file_digests(paths), load_image, source, device, progress
    )
    if errors:
        listed = ", ".join(names[row] for row in list(errors)[:MAX_LISTED_FILES])
        more = f" and {len(errors) - MAX_LISTED_FILES:,} more" * (len(errors) > MAX_LISTED_FILES)
        if len(errors) == len(names):
            raise ValueError(f"no image of {directory} can be read: {listed}{more}")
        warnings.warn(f"skipped as broken or unsupported: {listed}{more}", stacklevel=3)
    return EmbeddedFolder([x for row, x in enumerate(names) if row not in errors], features)


def embed_images(
    images: ArrayLike,
    model: str | Path = models.IMAGE_MODEL,
    *,
    device: str = "auto",
    progress: Progress = lambda fraction: None,
) -> Features:
    """Compute features of each image in an array.

    Parameters
    ----------
    images
        Grey or RGB, with channels first or last, and values from 0 to 255 or from 0 to 1.
    model, device, progress
        As in `embed_folder`.

    Returns
    -------
    ndarray
        A float32 row for each image.

    Examples
    --------
    >>> features = embed_images(np.zeros((2, 32, 32, 3)))  # doctest: +SKIP
    """
    pixels = check_inputs(images, "image")
    if pixels.ndim != 4 or pixels.shape[1] not in (1, 3):
        raise ValueError(f"images must be grey or RGB; got the shape {pixels.shape}")
    scale = 255 if pixels.dtype.kind in "fb" and pixels.max() <= 1 else 1
    layout = f"{pixels.dtype}{pixels.shape[1:]}{scale}".encode()

    def load_image(row: int, _side: int | None) -> Image.Image:
        planes = pixels[row] * scale
        return image_files.convert_to_rgb_image(
            planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0)
        )

    keys = [cache.compute_digest(layout + image.tobytes()) for image in pixels]
    features, errors = _embed_cached_images(
        keys, load_image, models.locate_model(model), device, progress
    )
    for row, error in errors.items():
        raise ValueError(f"image {row}: {error}")
    return features


def embed_texts(
    texts: Iterable[str],
    model: str | Path = models.TEXT_MODEL,
    *,
    device: str = "auto",
    progress: Progress = lambda fraction: None,
) -> Features:
    """Compute features of each text with a sentence model.

    Parameters
    ----------
    texts
        Strings. The model truncates long ones: the default model, at about 200 words.
    model, device, progress
        As in `embed_folder`.

    Returns
    -------
    ndarray
        A float32 row for each text.

    Examples
    --------
    >>> features = embed_texts(["a fine film", "a poor film"])  # doctest: +SKIP
    """
    strings = [] if isinstance(texts, str) else list(texts)
    if not strings or not all(isinstance(text, str) for text in strings):
        raise ValueError(
            "texts must be a list of one or more strings, with none missing; "
            f"got {reprlib.repr(texts)}"
        )
    source, device = models.locate_model(model), hardware.choose_device(device, remote=False)

    def compute_features(rows: list[int]) -> Iterator[tuple[int, Tensor | Exception]]:
        encode = models.load_text_encoder(source, device)
        # Sorting by length minimises padding.
        rows.sort(key=lambda row: -len(strings[row]))
        for part in (rows[block] for block in split_range(len(rows), TEXT_BATCH_SIZE)):
            with configure_torch(device, threads=CORES), torch.inference_mode():
                features = encode([strings[row] for row in part]).float().cpu()
            yield from zip(part, features, strict=True)

    keys = [cache.compute_digest(b"text " + text.encode(errors="replace")) for text in strings]
    return _compute_uncached(keys, compute_features, source, device, progress)[0]


def _embed_cached_images(
    keys: Sequence[bytes], load_image: ImageLoader, source: Path, device: str, progress: Progress
) -> tuple[Features, dict[int, Exception]]:
    device = hardware.choose_device(device, remote=False)

    def compute_features(rows: list[int]) -> Iterator[tuple[int, Tensor | Exception]]:
        # Unreadable files are never cached, so load the model only for a readable one.
        for skipped, row in enumerate(rows):
            if not isinstance(image := _try_load_image(load_image, row, 1), Exception):
                rows = rows[skipped:]
                break
            yield row, image
        else:
            return
        encode = partial(
            _encode_images, models.load_image_encoder(source, device), load_image, device
        )
        blocks = split_range(len(rows), IMAGE_BATCH_SIZES[torch.device(device).type])
        # Few batches are queued, so that Ctrl-C takes effect quickly.
        with configure_torch():
            for part in map_ahead(encode, (rows[x] for x in blocks), min(CORES, MAX_THREADS)):
                yield from part.items()

    return _compute_uncached(keys, compute_features, source, device, progress)


def _try_load_image(load_image: ImageLoader, row: int, side: int | None) -> Image.Image | Exception:
    try:
        return load_image(row, side)
    except image_files.DECODE_ERRORS as error:
        return error


def _encode_images(
    encoder: models.ImageEncoder, load_image: ImageLoader, device: str, rows: Sequence[int]
) -> dict[int, Tensor | Exception]:
    results, by_shape = dict[int, Tensor | Exception](), dict[torch.Size, dict[int, Tensor]]()
    with configure_torch(device), torch.inference_mode():
        for row in rows:
            if isinstance(image := _try_load_image(load_image, row, encoder.side), Exception):
                results[row] = image
            else:
                pixels = encoder.prepare(image)
                by_shape.setdefault(pixels.shape, {})[row] = pixels
        for batch in by_shape.values():
            features = encoder.encode(torch.stack(list(batch.values()))).float().cpu()
            results.update(zip(batch, features, strict=True))
    return results


def _compute_uncached(
    keys: Sequence[bytes],
    compute_features: Callable[[list[int]], Iterator[tuple[int, Tensor | Exception]]],
    source: Path,
    device: str,
    progress: Progress,
) -> tuple[Features, dict[int, Exception]]:
    """Return the features of the valid rows, and the error of each other row."""
    errors, unsaved = dict[bytes, Exception](), list[tuple[bytes, bytes]]()
    with cache.open_store(models.compute_cache_key(source, device)) as store:
        cached = store.get(keys)
        new = list({key: row for row, key in enumerate(keys) if key not in cached}.values())
        try:
            for done, (row, result) in enumerate(compute_features(new) if new else (), 1):
                if isinstance(result, Exception):
                    errors[keys[row]] = result
                else:
                    cached[keys[row]] = result.numpy().tobytes()
                    unsaved.append((keys[row], cached[keys[row]]))
                if len(unsaved) >= cache.KEY_BATCH_SIZE:
                    store.put(unsaved)
                    unsaved.clear()
                progress(done / len(new))
        finally:
            store.put(unsaved)
    cache.evict_to_limit()
    rows = [cached[key] for key in keys if key in cached]
    features = np.frombuffer(bytearray().join(rows), np.float32).reshape(len(rows) or 1, -1)
    return features, {row: errors[key] for row, key in enumerate(keys) if key in errors}
