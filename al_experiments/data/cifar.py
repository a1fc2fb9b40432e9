"""CIFAR-10 in its two official layouts, and its download."""

import io
import pickle
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pooch
from numpy.typing import NDArray

from al_experiments.runtime.hardware import get_cache_directory

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
IMAGE_SHAPE, VALUES_PER_IMAGE, CLASS_COUNT = (3, 32, 32), 3072, 10
MAX_BATCH_BYTES = 1 << 28


def download_archive() -> Path:
    """Return the archive's path in the cache directory, after downloading it if it is absent."""
    name = "cifar-10-binary.tar.gz"
    cache = pooch.create(get_cache_directory(), "", registry={name: SHA256}, urls={name: URL})
    advice = "nothing was cached; download it yourself and pass its path as the `data`"
    try:
        return Path(cache.fetch(name))
    except ValueError as error:
        raise ValueError(f"the download from {URL} fails the SHA-256 checksum; {advice}") from error
    except OSError as error:
        raise OSError(f"could not download {URL} ({type(error).__name__}); {advice}") from error


def is_batch(name: str) -> bool:
    return name.removesuffix(".bin") in BATCHES


def read_archive(path: Path) -> list[NDArray[np.integer]] | None:
    """Read the batches in memory, so that no member name is ever used as a path."""
    if not tarfile.is_tarfile(path):
        return None
    contents = {}
    with tarfile.open(path, "r|*") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if member.isfile() and is_batch(name) and (stream := archive.extractfile(member)):
                if member.size > MAX_BATCH_BYTES:
                    raise ValueError(
                        f"{name} has {member.size:,} bytes; a batch has at most {MAX_BATCH_BYTES:,}"
                    )
                contents[name] = stream.read()
    return read_batches(contents)


def read_batches(contents: Mapping[str, bytes]) -> list[NDArray[np.integer]]:
    """Parse the files' `contents` into train images and labels, and test images and labels."""
    parts = []
    for name in BATCHES:
        if f"{name}.bin" in contents:
            pixels, labels = _parse_binary_batch(name, contents[f"{name}.bin"])
        elif name in contents:
            pixels, labels = _parse_pickled_batch(name, contents[name])
        else:
            raise ValueError(f"the CIFAR-10 batch {name} is missing; expected {', '.join(BATCHES)}")
        if not np.isin(labels, range(CLASS_COUNT)).all():
            raise ValueError(f"{name} has labels outside 0 to {CLASS_COUNT - 1}")
        parts.append((pixels.reshape(len(labels), *IMAGE_SHAPE), labels))
    return [*(np.concatenate(column) for column in zip(*parts[:-1], strict=True)), *parts[-1]]


def _parse_binary_batch(
    name: str, content: bytes
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    if not content or len(content) % (1 + VALUES_PER_IMAGE):
        raise ValueError(
            f"{name}.bin is truncated: it has {len(content):,} bytes; expected a multiple of 3,073"
        )
    records = np.frombuffer(content, np.uint8).reshape(-1, 1 + VALUES_PER_IMAGE)
    return records[:, 1:], records[:, 0]


def _parse_pickled_batch(
    name: str, content: bytes
) -> tuple[NDArray[np.integer], NDArray[np.integer]]:
    try:
        batch = _InertUnpickler(io.BytesIO(content), encoding="latin1").load()
        fields = {_decode_text(key): value for key, value in batch.items()}
        return _decode_integers(fields["data"]), _decode_integers(fields["labels"])
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"{name} is not a CIFAR-10 batch of integer arrays: {error}") from error


class _RecordedCall:
    """A stub for every global that a pickle may load. It records the call and runs nothing."""

    def __init__(self, *arguments: object) -> None:
        self.arguments, self.state = arguments, ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    ARRAY_NAMES = frozenset({"_reconstruct", "_frombuffer", "ndarray", "dtype"})

    def find_class(self, module: str, name: str) -> type[_RecordedCall]:
        is_array = module.partition(".")[0] == "numpy" and name in self.ARRAY_NAMES
        if is_array or (module, name) == ("_codecs", "encode"):
            return _RecordedCall
        raise pickle.UnpicklingError(f"it names {module}.{name}, which is not allowed")


def _decode_text(value: Any) -> Any:
    """Old protocols store bytes as a Latin-1 string, or as a call that encodes one."""
    if isinstance(value, _RecordedCall):
        return value.arguments[0]
    return value.decode("latin1") if isinstance(value, bytes | bytearray) else value


def _decode_integers(value: Any) -> NDArray[np.integer]:
    if isinstance(value, list):
        return np.array(value, np.int64)
    state: tuple[Any, ...] = value.state
    if state:
        _, shape, dtype, is_fortran, content = state
        order = "F" if is_fortran else "C"
    else:
        content, dtype, shape, order = value.arguments
    element = np.dtype(dtype.state[1] + dtype.arguments[0])
    if element.kind not in "ui":
        raise ValueError(f"it holds an array of dtype {element}; expected integers")
    flat = np.frombuffer(_decode_text(content).encode("latin1"), element)
    return flat.reshape(shape, order="F" if order == "F" else "C")
