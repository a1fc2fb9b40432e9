"""Images in Parquet, laid out as on Hugging Face, and in MNIST's IDX files."""

import gzip
import io
import math
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, features
lazy from pillow_heif import register_heif_opener

LABEL_COLUMNS = ("label", "labels", "fine_label")
FORMATS = ["JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "HEIF"]
FORMATS += ["AVIF"] if "avif" in features.modules else []
IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
CHUNK_ROW_COUNT = 128
MAX_BYTES = 8 << 30
"""The limit on one split's decoded inputs."""


def require_size_limit(size: int, source: object) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{source} needs {size / 2**30:,.0f} GiB; the limit is {MAX_BYTES >> 30}")


def read_parquet(shards: Sequence[Path]) -> tuple[NDArray[np.number], NDArray[np.number]]:
    files = map(pyarrow.parquet.ParquetFile, shards)
    table = pa.concat_tables(
        pa.Table.from_batches(file.iter_batches(CHUNK_ROW_COUNT), file.schema_arrow)
        for file in files
    )
    image_columns = [
        field.name
        for field in table.schema
        if pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
    ]
    labels = [name for name in LABEL_COLUMNS if name in table.column_names]
    if len(image_columns) != 1 or not labels or not len(table):
        raise ValueError(
            f"{shards[0].name} needs rows with one image column (a struct with `bytes`) and a "
            f"`label`; it has {len(table)} rows of {', '.join(table.column_names)}"
        )
    values = table[labels[0]].to_numpy()
    if values.dtype.kind == "i" and values.min() < 0 <= values.max():
        raise ValueError(
            f"row {values.argmin()} of {shards[0].name} is unlabelled ({values.min()}); "
            "expected a label on every row"
        )
    # One array of bytes holds at most 2 GiB, so the chunks stay apart.
    chunks = (
        chunk.flatten()[chunk.type.get_field_index("bytes")]
        for chunk in table[image_columns[0]].chunks
    )
    encoded = (content.as_py() for chunk in chunks for content in chunk)
    return _decode_images(encoded, len(table), shards[0].name), values


def _decode_images(encoded: Iterable[bytes], count: int, source: str) -> NDArray[np.number]:
    planes = []
    for row, content in enumerate(encoded):
        try:
            pixels = read_pixels(open_image(io.BytesIO(content)))
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"row {row} of {source} holds no readable image ({error})") from error
        planes.append(np.atleast_3d(pixels).transpose(2, 0, 1))
        require_size_limit(pixels.nbytes * count, source)
        if pixels.shape[:2] != planes[0].shape[1:]:
            sizes = f"{pixels.shape[:2]}, but row 0 is {planes[0].shape[1:]}"
            raise ValueError(f"images must be of one size: row {row} of {source} is {sizes}")
    # A greyscale image among colour images is broadcast over the channels.
    dtype = np.result_type(*{plane.dtype for plane in planes})
    images = np.empty((count, *max(plane.shape for plane in planes)), dtype)
    for row, plane in enumerate(planes):
        images[row] = plane
    return images


def open_image(file: str | Path | IO[bytes]) -> ImageFile.ImageFile:
    """Read the header of an image in one of `FORMATS`."""
    _register_heif()
    return Image.open(file, formats=FORMATS)


@cache
def _register_heif() -> None:
    register_heif_opener()


def load_upright(image: Image.Image) -> None:
    """Decode the pixels, and apply the EXIF orientation. Like viewers, ignore malformed EXIF."""
    image.load()
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)


def has_high_bit_depth(image: ImageFile.ImageFile) -> bool:
    return image.mode.startswith(("I", "F")) or _has_16_bit_colour(image)


def read_high_bit_depth(image: ImageFile.ImageFile) -> NDArray[np.number]:
    """Return the stored grey or RGB values, with the EXIF orientation applied."""
    if not _has_16_bit_colour(image):
        load_upright(image)
        return np.asarray(image)
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PlanarConfiguration) == 2:
        raise ValueError("16-bit colour in separate planes is not supported; save it interleaved")
    # Pillow keeps the high byte of each value. Decoding in the other byte order gives the low one.
    low_bytes = open_image(cast(IO[bytes], image.fp))
    low_bytes.tile = [tile._replace(args=_swap_byte_order(tile.args)) for tile in low_bytes.tile]
    load_upright(low_bytes)
    load_upright(image)
    pixels = np.asarray(image, np.uint16) << 8 | np.asarray(low_bytes)
    if image.mode == "RGB":
        return pixels
    colour, opacity = pixels[..., :3], pixels[..., 3:] / max(pixels[..., 3].max(), 1)
    return opacity * colour + (1 - opacity) * (colour.max() / 2)


def _has_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    if image.format == "PNG":
        return any(tile.args in ("RGB;16B", "RGBA;16B") for tile in image.tile)
    bit_depths = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, ())
    return image.mode in ("RGB", "RGBA") and 16 in bit_depths


def _swap_byte_order(arguments: Any) -> Any:
    """Swap the last letter of a decoder's raw mode, such as `RGB;16L`; `N` is the native order."""
    if not isinstance(arguments, str):
        return (_swap_byte_order(arguments[0]), *arguments[1:])
    is_little_endian = arguments[-1] == "L" or (arguments[-1] == "N" and sys.byteorder == "little")
    return arguments[:-1] + ("B" if is_little_endian else "L")


def read_pixels(image: ImageFile.ImageFile) -> NDArray[np.number]:
    """Return upright grey or RGB pixels in [0, 255], as floats if the bit depth exceeds 8."""
    if has_high_bit_depth(image):
        is_16_bit = image.mode not in ("I", "F") or image.format in ("PNG", "PPM")
        return read_high_bit_depth(image).astype(np.float32) / (257 if is_16_bit else 1)
    load_upright(image)
    if image.has_transparency_data:
        # A grey background keeps both black and white drawings visible.
        background = Image.new("RGBA", image.size, "grey")
        return np.asarray(Image.alpha_composite(background, image.convert("RGBA")).convert("RGB"))
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def read_idx(path: Path) -> NDArray[np.number]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in IDX_DTYPES:
            raise ValueError(f"{path.name} is not an IDX file: it begins with {magic!r}")
        shape = [int.from_bytes(stream.read(4)) for _ in range(magic[3])]
        dtype = np.dtype(IDX_DTYPES[magic[2]])
        size = math.prod(shape) * dtype.itemsize
        require_size_limit(size, path.name)
        content = stream.read(size + 1)
    if len(content) != size:
        raise ValueError(f"{path.name} does not hold the {size:,} bytes that its header declares")
    return np.frombuffer(content, dtype).reshape(shape)
