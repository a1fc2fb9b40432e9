"""Discovery and decoding of the images in a directory, and lookup of their paths."""

import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from al_experiments.data.image_formats import (
    has_high_bit_depth,
    open_image,
    read_high_bit_depth,
    read_pixels,
)
from analysis.files.label_files import Key

SUFFIXES = re.compile(
    r"\.(jpe?g|jfif|png|bmp|webp|tiff?|gif|avif|p[bgp]m|hei[cf]|jxl|dng|cr[23]|nef|arw)$", re.I
)
"""A file with such a suffix is reported if it cannot be decoded."""
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")
MAX_FILES = 2_000_000
FULL_SCALES, MAX_SCALE_RATIO = (1, 255, 4095, 65_535), 16
DECODE_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    Image.DecompressionBombError,
)


def find_images(directory: Path) -> tuple[list[str], int]:
    """Return the sorted relative POSIX paths of the images, and the count of other files."""
    images, other_count = [], 0
    for name in _walk_files(str(directory), "", set()):
        if SUFFIXES.search(name) or _has_image_header(directory / name):
            images.append(name)
        else:
            other_count += 1
        if len(images) + other_count > MAX_FILES:
            raise ValueError(f"{directory} has more than the limit of {MAX_FILES:,} files")
    return sorted(images), other_count


def load_rgb_image(path: str | Path, side: int | None = None) -> Image.Image:
    """Load an upright RGB image. A JPEG may be downscaled, to at least twice `side`."""
    with open_image(path) as image:
        if side:
            image.draft(None, (2 * side, 2 * side))
        if has_high_bit_depth(image):
            return convert_to_rgb_image(_rescale_pixels(read_high_bit_depth(image)))
        return convert_to_rgb_image(read_pixels(image))


def convert_to_rgb_image(pixels: NDArray[np.number]) -> Image.Image:
    """Convert pixel values in [0, 255] to an RGB image."""
    if pixels.dtype != np.uint8:
        low, high = float(pixels.min()), float(pixels.max())
        if not 0 <= low <= high <= 255:
            raise ValueError(f"pixels must lie in 0 to 1, or 0 to 255; got {low:g} to {high:g}")
        pixels = pixels.round().astype(np.uint8)
    return Image.fromarray(pixels).convert("RGB")


def index_paths(directory: Path, names: Sequence[str]) -> Callable[[Key], list[int]]:
    """A lookup of the row in `names` that a typed path refers to."""
    rows = {_normalize_path(name): row for row, name in enumerate(names)}
    rows |= {name: row for row, name in enumerate(names)}
    return lambda key: next(
        ([rows[x]] for x in _list_path_variants(key[0], directory) if x in rows), []
    )


def _rescale_pixels(pixels: NDArray[np.number]) -> NDArray[np.float64]:
    """Rescale to [0, 255]. A file declares its storage type, but not the sensor's range."""
    values = pixels.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
    for full_scale in FULL_SCALES:
        if low >= 0 and (full_scale / MAX_SCALE_RATIO <= high <= full_scale or high == 0):
            low, high = 0, full_scale
            break
    scaled = (values - low) / ((high - low) or 1)
    return 255 * np.nan_to_num(scaled).clip(0, 1)


def _walk_files(root: str, prefix: str, ancestors: set[str]) -> Iterator[str]:
    """Yield relative file paths. Symbolic links are followed, unless they form a cycle."""
    if (real := os.path.realpath(f"{root}/{prefix}")) in ancestors:
        return
    with os.scandir(real) as iterator:
        entries = [entry for entry in iterator if not entry.name.startswith(HIDDEN_PREFIXES)]
    for entry in entries:
        name = prefix + entry.name
        if entry.is_dir():
            yield from _walk_files(root, f"{name}/", ancestors | {real})
        elif name.encode(errors="replace").decode() != name:
            warnings.warn(f"skipped {name!a}, whose name is not UTF-8", stacklevel=2)
        elif entry.is_file():
            yield name
        elif SUFFIXES.search(name):
            warnings.warn(f"skipped {name}, which is a broken link", stacklevel=2)


def _has_image_header(path: Path) -> bool:
    try:
        with open_image(path):
            return True
    except DECODE_ERRORS:
        return False


def _normalize_path(path: str) -> str:
    """Normalise macOS's decomposed accents and Windows's backslashes."""
    return unicodedata.normalize("NFC", path.strip()).replace("\\", "/").removeprefix("./")


def _list_path_variants(path: str, directory: Path) -> Iterator[str]:
    """Yield `path` unchanged, without CSV escaping, and without the directory prefix."""
    normalized = _normalize_path(path)
    yield from (path, normalized, normalized.removeprefix("'"))
    for prefix in (directory, directory.absolute(), directory.resolve(), directory.resolve().name):
        yield normalized.removeprefix(f"{_normalize_path(str(prefix))}/")
