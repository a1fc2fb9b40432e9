"""Loading a `Dataset` by name or path."""

import gzip
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from al_experiments.data import cifar
from al_experiments.data.built_in import BUILT_IN
from al_experiments.data.datasets import Dataset, create_test_mask
from al_experiments.data.directories import read_directory
from al_experiments.data.encoding import encode_features
from al_experiments.data.image_formats import require_size_limit
from al_experiments.data.pretrained.embedding import embed_images, embed_texts
from al_experiments.data.pretrained.models import TEXT_MODEL
from analysis.files.labelled_table import read_labelled_table
from analysis.files.labels import require_discrete, require_no_pool_marker
from analysis.files.reading import ReadOptions
from analysis.files.reading.formats import load_arrays
from approx.backends.conversion import copy_to_host

DESCRIPTION = (
    "a CIFAR-10 archive or its directory, a directory of train and test Parquet or IDX files, "
    "an .npz, or a table with a `label` column"
)
READ_ERRORS = (
    ValueError,
    EOFError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    gzip.BadGzipFile,
)
ARRAY_NAMES = (("x_train", "y_train", "x_test", "y_test"), ("x", "y"), ("x_train", "y_train"))

Splits = Sequence[NDArray[np.number]]
"""Train inputs and labels, and optionally test inputs and labels."""


def load_data(
    source: str | Path | Dataset,
    label: str | int | None = None,
    *,
    features: str | Path | None = None,
    device: str = "auto",
    progress: Callable[[float], None] = lambda fraction: None,
    note: Callable[[str], None] | None = None,
    **options: Any,
) -> Dataset:
    """Load a built-in data set, `cifar10` (downloaded once) or a path.

    Parameters
    ----------
    source
        A name or a path, as in docs/studies.md. A `Dataset` is returned unchanged.
    label
        For a table, its column of labels, by name or by position from 1.
    features
        A pretrained model, whose features replace the images, or a table's column `text`.
    device, progress
        As in `embed_folder`.
    note
        Called with a summary of how a table was read. By default, conversions give a warning.
    **options
        For a table, those of docs/files.md, such as `ids=["name"]` or `header=False`.

    Returns
    -------
    Dataset
        The training and test sets.

    Examples
    --------
    >>> load_data("digits").classes
    10
    """
    read_options = ReadOptions(label=None if label is None else str(label), **options)
    if label is None and read_options != ReadOptions():
        raise ValueError("got reading options, which apply only to a table; name its `label`")
    if features is not None and not read_options.text:
        data = load_data(source, label, note=note, **options)
        return _embed_dataset(data, features, device, progress)
    if isinstance(source, Dataset):
        return source
    if label is None and isinstance(source, str) and source in BUILT_IN:
        return BUILT_IN[source](source)
    path = cifar.download_archive() if source == "cifar10" else Path(source).expanduser()
    if not path.exists():
        names = ", ".join([*BUILT_IN, "cifar10"])
        raise FileNotFoundError(f"no data at '{source}'; choose {names}, or {DESCRIPTION}")
    embed = partial(embed_texts, model=features or TEXT_MODEL, device=device, progress=progress)
    try:
        splits = (
            _read_splits(path) if label is None else _read_table(path, read_options, note, embed)
        )
        return Dataset.from_arrays(*splits, name=path.resolve().name)
    except READ_ERRORS as error:
        raise ValueError(f"{path}: {error}") from error


def _embed_dataset(
    data: Dataset, model: str | Path, device: str, progress: Callable[[float], None]
) -> Dataset:
    if data.train_inputs.ndim != 4:
        raise ValueError(f"`features` needs images or a column `text`, and {data.name} has neither")
    images = np.concatenate([data.train_inputs, data.test_inputs])
    features = embed_images(images, model, device=device, progress=progress)
    train, test = np.split(features, [len(data.train_inputs)])
    name = f"{data.name} by {Path(model).name}"
    return replace(data, name=name, train_inputs=train, test_inputs=test)


def _read_splits(path: Path) -> Splits:
    # Each reader returns None for a path in another format.
    for read in (read_directory, _read_arrays, cifar.read_archive):
        if (splits := read(path)) is not None:
            return splits
    raise ValueError(f"this is not {DESCRIPTION}")


def _read_table(
    path: Path,
    options: ReadOptions,
    note: Callable[[str], None] | None,
    embed: Callable[[Sequence[str]], NDArray[np.number]],
) -> Splits:
    table = read_labelled_table(path, options)
    table.require_labels()
    if options.unlabelled is None:
        require_no_pool_marker(table.classes)
    require_discrete(table.classes)
    if options.text:
        features = embed(table.texts)
    else:
        is_train = ~create_test_mask(len(table.row_numbers))
        features = encode_features(table, is_train).astype(np.float64, copy=False)
    if note is not None:
        note(table.summary)
    elif not table.is_unmodified:
        warnings.warn(table.summary, stacklevel=3)
    return features, table.classes.codes


def _read_arrays(path: Path) -> Splits | None:
    with ExitStack() as cleanup:
        if (arrays := load_arrays(path, cleanup)) is None:
            return None
        named = {name.lower(): array() for name, array in arrays.items()}
        for keys in ARRAY_NAMES:
            has_other_test = len(keys) == 2 and any("test" in name for name in named)
            if named.keys() >= set(keys) and not has_other_test:
                require_size_limit(max(named[name].nbytes for name in keys), path.name)
                return [np.array(copy_to_host(named[name])) for name in keys]
    available = ", ".join(arrays) or "one array"
    raise ValueError(f"expected x_train, y_train, x_test and y_test, or x and y; found {available}")
